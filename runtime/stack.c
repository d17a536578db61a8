/* How much of this thread's C stack is left.
 *
 * Without a hook, CPython runs calls between Python functions in one C frame. With one, each
 * nests a few, in every thread, and Python's recursion limit no longer protects the C stack.
 */
#include "runtime.h"

#if defined(__linux__) || defined(__APPLE__)
#include <pthread.h>
#elif defined(_WIN32)
#include <windows.h>
#endif

#define RESERVE (256 * 1024)    /* for the C code that the last Python frame calls */
#define ASSUMED_SIZE (1024 * 1024) /* where the system does not tell */

static _Thread_local uintptr_t lowest, reserve;

static void measure(uintptr_t here) {
    uintptr_t size = ASSUMED_SIZE;
    lowest = here - size;
#if defined(__linux__)
    pthread_attr_t attributes;
    if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
        void *address;
        size_t length;
        if (pthread_attr_getstack(&attributes, &address, &length) == 0) lowest = (uintptr_t)address, size = length;
        pthread_attr_destroy(&attributes);
    }
#elif defined(__APPLE__)
    size = pthread_get_stacksize_np(pthread_self());
    lowest = (uintptr_t)pthread_get_stackaddr_np(pthread_self()) - size;
#elif defined(_WIN32)
    ULONG_PTR low, high;
    GetCurrentThreadStackLimits(&low, &high);
    lowest = low, size = high - low;
#endif
    reserve = size / 4 < RESERVE ? size / 4 : RESERVE;
}

/* Returns false, with a RecursionError set, if the stack is nearly used up. */
bool stack_has_room(void) {
#ifdef __GNUC__
    uintptr_t here = (uintptr_t)__builtin_frame_address(0); /* AddressSanitizer moves locals. */
#else
    uintptr_t here = (uintptr_t)&here;
#endif
    if (!reserve) measure(here);
    if (here - lowest > reserve) return true; /* Also on another stack, as a fiber has. */
    PyErr_SetString(PyExc_RecursionError, "maximum recursion depth exceeded: the C stack is full");
    return false;
}
