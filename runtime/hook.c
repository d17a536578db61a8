/* The frame hook (PEP 523). While a compiled call is running, CPython hands every Python frame
 * to `evaluate_frame` instead of running it.
 *
 * CPython has one hook for the whole interpreter, so it is installed while any thread is inside
 * a compiled call, and a thread-local says whether this thread is one of them.
 */
#include "cpython.h"
#include "runtime.h"

/* With a hook installed, each Python call nests a C call. Past this many hooked frames the hook
 * steps aside, so that deep recursion meets Python's limit and not the end of the C stack. */
#define MAX_HOOKED_DEPTH 200
/* The tracer recurses once for each inlined call. That is not the user's recursion. */
#define FRAMES_FOR_THE_COMPILER 3000
#define ARGUMENTS_ON_STACK 16

static _Thread_local struct {
    Hooked *current; /* borrowed from the call that is running it */
    int hooked_depth;
    int claims;      /* this thread's share of `all_claims` */
    _PyInterpreterFrame *passed_on;
} this_thread;

static Py_ssize_t all_claims; /* The hook is installed while there are any. */
static _PyFrameEvalFunction previous_evaluator = _PyEval_EvalFrameDefault;
static Py_ssize_t cache_slot;
static PyObject *cache_factory;

static PyObject *evaluate_frame(PyThreadState *, _PyInterpreterFrame *, int);

static _PyFrameEvalFunction installed(void) {
    return _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get());
}

/* Add to this thread's claims on the hook, or take from them. */
static void claim(int change) {
    this_thread.claims += change;
    all_claims += change;
    _PyFrameEvalFunction present = installed();
    if (change > 0 && present != evaluate_frame) {
        previous_evaluator = present;
        _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Get(), evaluate_frame);
    } else if (all_claims == 0 && present == evaluate_frame) {
        _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Get(), previous_evaluator);
        previous_evaluator = _PyEval_EvalFrameDefault;
    }
}

/* Make `hooked` (or with NULL, nothing) govern this thread's frames. Returns what did before. */
Hooked *switch_hook(Hooked *hooked) {
    Hooked *before = this_thread.current;
    this_thread.current = hooked;
    if (!before != !hooked) claim(hooked ? 1 : -1);
    return before;
}

/* The other threads do not exist in the child of a fork. */
PyObject *after_fork(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    all_claims = this_thread.claims;
    claim(0);
    Py_RETURN_NONE;
}

/* Run a frame as if there were no minidynamo. The hook that ours displaced, such as the real
 * torch.compile's, gets its turn, but not inside our calls: it would compile the compiler. That
 * hook may in turn remember ours, and hand the frame straight back. */
static PyObject *pass_on(PyThreadState *thread, _PyInterpreterFrame *frame, int throwing) {
    if (previous_evaluator == _PyEval_EvalFrameDefault || this_thread.claims || this_thread.passed_on == frame) {
        return _PyEval_EvalFrameDefault(thread, frame, throwing);
    }
    _PyInterpreterFrame *before = this_thread.passed_on;
    this_thread.passed_on = frame;
    PyObject *result = previous_evaluator(thread, frame, throwing);
    this_thread.passed_on = before;
    return result;
}

/* Call a method of minidynamo's own Python. `format` builds the tuple of its arguments. */
PyObject *call_unhooked(PyObject *object, const char *method, const char *format, ...) {
    va_list values;
    va_start(values, format);
    PyObject *arguments = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *callable = arguments ? PyObject_GetAttrString(object, method) : NULL;
    Hooked *hooked = switch_hook(NULL);
    extend_recursion_limit(PyThreadState_Get(), FRAMES_FOR_THE_COMPILER);
    PyObject *result = callable ? PyObject_Call(callable, arguments, NULL) : NULL;
    extend_recursion_limit(PyThreadState_Get(), -FRAMES_FOR_THE_COMPILER);
    Py_XDECREF(callable);
    Py_XDECREF(arguments);
    switch_hook(hooked);
    return result;
}

/* The cache that hangs on a code object (borrowed), made by Python the first time. */
Cache *cache_of(PyObject *code) {
    void *cache = NULL;
    if (PyUnstable_Code_GetExtra(code, cache_slot, &cache) < 0) return NULL;
    if (cache) return cache;

    PyObject *made = call_unhooked(cache_factory, "__call__", "(O)", code);
    if (!made) return NULL;
    if (!PyObject_TypeCheck(made, &CacheType)) {
        PyErr_SetString(PyExc_TypeError, "the cache factory must return a Cache");
    } else if (PyUnstable_Code_GetExtra(code, cache_slot, &cache) == 0 && !cache) {
        /* Still empty: no other thread got there while the factory ran. */
        if (PyUnstable_Code_SetExtra(code, cache_slot, made) == 0) return (Cache *)made;
    }
    Py_DECREF(made);
    return cache;
}

static bool is_plain_function(PyCodeObject *code) {
    int suspends = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR;
    return (code->co_flags & CO_OPTIMIZED) && !(code->co_flags & suspends);
}

/* Run compiled code in place of a fresh frame, whose arguments are its first locals. */
static PyObject *replace_frame(Call *call, Cache *cache, _PyInterpreterFrame *frame) {
    PyCodeObject *code = frame_code(frame);
    int count = code->co_argcount + code->co_kwonlyargcount + !!(code->co_flags & CO_VARARGS) +
                !!(code->co_flags & CO_VARKEYWORDS);
    PyObject *few[ARGUMENTS_ON_STACK];
    PyObject **arguments = count <= ARGUMENTS_ON_STACK ? few : PyMem_New(PyObject *, count);
    if (!arguments) return PyErr_NoMemory();
    for (int i = 0; i < count; i++) arguments[i] = frame_argument(frame, i);

    PyObject *result = run_segment(call, cache, (Inputs){call->function, arguments, count});
    if (arguments != few) PyMem_Free(arguments);
    if (!is_handoff(result)) return result;

    /* The hand-off now holds the locals. If this frame held them too, `del` would free nothing. */
    for (int i = 0; i < count; i++) frame_release_argument(frame, i);
    return follow_handoffs(call, result);
}

static PyObject *evaluate_unhooked(PyThreadState *thread, _PyInterpreterFrame *frame) {
    Hooked *hooked = switch_hook(NULL);
    PyObject *result = pass_on(thread, frame, 0);
    switch_hook(hooked);
    return result;
}

/* If somebody watches this thread, give the call a witness. Returns false on an error. */
static bool start_witness(Call *call, Cache *cache) {
    PyObject *watcher;
    if (PyContextVar_Get(observer, NULL, &watcher) < 0) return false;
    if (!watcher) return true;
    call->witness = call_unhooked(watcher, "__call__", "(O)", cache);
    Py_DECREF(watcher);
    return call->witness != NULL;
}

/* Passes on `result` and any pending exception, unless the witness is itself interrupted. */
static PyObject *end_witness(PyObject *witness, PyObject *result) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *done = call_unhooked(witness, "end", "(O)", type ? type : Py_None);
    Py_DECREF(witness);
    if (done) {
        Py_DECREF(done);
        PyErr_Restore(type, value, traceback);
        return result;
    }
    Py_XDECREF(type);
    Py_XDECREF(value);
    Py_XDECREF(traceback);
    Py_XDECREF(result);
    return NULL;
}

static PyObject *evaluate_hooked(Hooked *hooked, PyThreadState *thread, _PyInterpreterFrame *frame) {
    PyCodeObject *code = frame_code(frame);
    if (!is_plain_function(code)) return pass_on(thread, frame, 0);
    Cache *cache = cache_of((PyObject *)code);
    if (cache && (PyObject *)code != hooked->root_code) {
        if (cache->is_off_limits) return evaluate_unhooked(thread, frame);
        if (cache->is_library) return pass_on(thread, frame, 0);
    }
    Call call = {hooked, frame_function(frame), NULL};
    PyObject *result = cache && start_witness(&call, cache) ? replace_frame(&call, cache, frame) : NULL;
    if (result == RUN_UNCOMPILED) {
        Py_DECREF(result);
        result = pass_on(thread, frame, 0);
    } else {
        frame_discard(thread, frame);
    }
    return call.witness ? end_witness(call.witness, result) : result;
}

static PyObject *evaluate_frame(PyThreadState *thread, _PyInterpreterFrame *frame, int throwing) {
    if (all_claims == 0) claim(0); /* Another hook has put ours back, after we had left. */
    if (frame->owner == FRAME_OWNED_BY_THREAD && !stack_has_room()) { /* not a generator's */
        frame_discard(thread, frame);
        return NULL;
    }
    /* `tracing` is set inside the callbacks of debuggers and profilers, which are not the user's. */
    if (!this_thread.current || throwing || thread->tracing) return pass_on(thread, frame, throwing);
    if (this_thread.hooked_depth >= MAX_HOOKED_DEPTH) return evaluate_unhooked(thread, frame);
    this_thread.hooked_depth++;
    PyObject *result = evaluate_hooked(this_thread.current, thread, frame);
    this_thread.hooked_depth--;
    return result;
}

/* The type Hooked. It is written in C so that it adds no frame to the user's stack. */

static PyObject *hooked_call(PyObject *callable, PyObject *const *args, size_t count, PyObject *keywords) {
    Hooked *self = (Hooked *)callable;
    if (!stack_has_room()) return NULL;
    /* Under another hook, keep ours installed even while it is switched off. */
    _PyFrameEvalFunction present = installed();
    bool is_shielding = (present == evaluate_frame ? previous_evaluator : present) != _PyEval_EvalFrameDefault;
    if (is_shielding) claim(1);
    Hooked *before = switch_hook(self->compiler == Py_None ? NULL : self);
    PyObject *result = PyObject_Vectorcall(self->function, args, count, keywords);
    switch_hook(before);
    if (is_shielding) claim(-1);
    return result;
}

static PyObject *hooked_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *function, *compiler, *key, *root_code;
    if (!PyArg_ParseTuple(args, "OOOO", &function, &compiler, &key, &root_code)) return NULL;
    Hooked *self = (Hooked *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->function = Py_NewRef(function);
    self->compiler = Py_NewRef(compiler);
    self->key = Py_NewRef(key);
    self->root_code = Py_NewRef(root_code);
    self->vectorcall = hooked_call;
    /* Before 3.12, a subclass written in Python does not inherit the fast way of being called. */
    if (type->tp_call == PyVectorcall_Call) type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
    return (PyObject *)self;
}

static int hooked_traverse(Hooked *self, visitproc visit, void *arg) {
    Py_VISIT(self->function);
    Py_VISIT(self->compiler);
    Py_VISIT(self->key);
    Py_VISIT(self->root_code);
    return 0;
}

static void hooked_dealloc(Hooked *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->function);
    Py_XDECREF(self->compiler);
    Py_XDECREF(self->key);
    Py_XDECREF(self->root_code);
    Py_TYPE(self)->tp_free(self);
}

static PyMemberDef hooked_members[] = {
    {"_function", T_OBJECT_EX, offsetof(Hooked, function), READONLY, NULL},
    {"_compiler", T_OBJECT_EX, offsetof(Hooked, compiler), READONLY, NULL},
    {"_root_code", T_OBJECT_EX, offsetof(Hooked, root_code), READONLY, NULL},
    {0},
};

PyTypeObject HookedType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "minidynamo._runtime.Hooked",
    .tp_basicsize = sizeof(Hooked),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = hooked_new,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Hooked, vectorcall),
    .tp_traverse = (traverseproc)hooked_traverse,
    .tp_dealloc = (destructor)hooked_dealloc,
    .tp_members = hooked_members,
};

PyObject *set_cache_factory(PyObject *Py_UNUSED(module), PyObject *factory) {
    Py_XSETREF(cache_factory, Py_NewRef(factory));
    Py_RETURN_NONE;
}

static void release_cache(void *cache) { Py_XDECREF((PyObject *)cache); }

int hook_init(void) {
    cache_factory = Py_NewRef(Py_None);
    cache_slot = PyUnstable_Eval_RequestCodeExtraIndex(release_cache);
    if (cache_slot >= 0) return 0;
    PyErr_SetString(PyExc_ImportError, "code objects have no free slot for minidynamo's cache");
    return -1;
}
