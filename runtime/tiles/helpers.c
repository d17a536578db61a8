/* Threads for the kernels of NumPy programs, which give way to any others.
 *
 * After `a @ b`, the threads of NumPy's BLAS spin for a while, and so do OpenMP's after a kernel.
 * Each team would then wait for a core that the other holds, for milliseconds on every call. These
 * helpers hold no core, and nobody waits for one that is late: the caller does its part instead.
 */
#include "tiles.h"

#ifdef _WIN32 /* Its own pool of threads does all that. */
#include <windows.h>

static void CALLBACK help(PTP_CALLBACK_INSTANCE instance, void *run, PTP_WORK work) {
    (void)instance, (void)work, run_parts(run);
}

void with_helpers(void *run, int threads) {
    PTP_WORK work = CreateThreadpoolWork(help, run, NULL);
    for (int helper = 1; work && helper < threads; helper++) SubmitThreadpoolWork(work);
    run_parts(run);
    if (!work) return;
    WaitForThreadpoolWorkCallbacks(work, TRUE); /* Those that have not begun are called off. */
    CloseThreadpoolWork(work);
}

#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>

#define PATIENCE 1000 /* About half a millisecond. */

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t has_work, is_done;
    void *run; /* not NULL while a caller has the helpers */
    int started;
    _Atomic int wanted, working;
} Helpers;

#define NO_HELPERS {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER, NULL, 0, 0, 0}

static Helpers helpers = NO_HELPERS;

static void forget_helpers(void) { helpers = (Helpers)NO_HELPERS; }

static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_helpers); }

/* With the lock held, wait until `*count` is 0, or is not. A sleeper is slow to wake, and often
 * wakes on the core of the thread that called it. So first stay awake a little, giving way to all. */
static void wait_until(_Atomic int *count, bool is_zero, pthread_cond_t *condition) {
    pthread_mutex_unlock(&helpers.lock);
    for (int turn = 0; turn < PATIENCE && (*count == 0) != is_zero; turn++) sched_yield();
    pthread_mutex_lock(&helpers.lock);
    while ((*count == 0) != is_zero) pthread_cond_wait(condition, &helpers.lock);
}

static void *help(void *unused) {
    pthread_mutex_lock(&helpers.lock);
    while (true) {
        wait_until(&helpers.wanted, false, &helpers.has_work);
        helpers.wanted--;
        helpers.working++;
        pthread_mutex_unlock(&helpers.lock);
        run_parts(helpers.run);
        pthread_mutex_lock(&helpers.lock);
        if (!--helpers.working) pthread_cond_signal(&helpers.is_done);
    }
    return unused;
}

/* Signals are for Python's threads. */
static void start_helpers(int count) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; helpers.started < count && !pthread_create(&thread, NULL, help, NULL); helpers.started++) {
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void with_helpers(void *run, int threads) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    pthread_mutex_lock(&helpers.lock);
    bool has_helpers = !helpers.run;
    if (has_helpers) {
        if (helpers.started < threads - 1) start_helpers(threads - 1);
        helpers.run = run, helpers.wanted = threads - 1;
    }
    pthread_mutex_unlock(&helpers.lock);
    if (has_helpers) pthread_cond_broadcast(&helpers.has_work);
    run_parts(run);
    if (!has_helpers) return;
    pthread_mutex_lock(&helpers.lock);
    helpers.wanted = 0;
    wait_until(&helpers.working, true, &helpers.is_done);
    helpers.run = NULL;
    pthread_mutex_unlock(&helpers.lock);
}
#endif
