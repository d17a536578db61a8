/* The frame hook (PEP 523). While a compiled call is running, CPython hands every Python frame
 * to `evaluate_frame` instead of running it.
 *
 * CPython has one hook for the whole interpreter, so it is installed while any thread is inside
 * a compiled call, and each thread keeps a list of the compiled calls that it is in.
 */
#include "cpython.h"
#include "runtime.h"

/* With a hook installed, each Python call nests a C call. Past this many hooked frames the hook
 * steps aside, so that deep recursion meets Python's limit and not the end of the C stack. */
#define MAX_HOOKED_DEPTH 200
/* The tracer recurses once for each inlined call. That is not the user's recursion. */
#define FRAMES_FOR_THE_COMPILER 3000
#define ARGUMENTS_ON_STACK 16

/* An outermost compiled call. Greenlets take turns on one thread and finish in any order, so each
 * has a scope, known by its stack of frames. It is on the heap, since they swap the C stack too. */
typedef struct Scope {
    const void *stack;
    Hooked *current; /* borrowed from the call that is running it; NULL while switched off */
    int hooked_depth;
    struct Scope *older;
} Scope;

static _Thread_local struct {
    Scope *newest;
    int claims; /* this thread's share of `all_claims` */
    _PyInterpreterFrame *passed_on;
} this_thread;

static Py_ssize_t all_claims; /* The hook is installed while there are any. */
static _PyFrameEvalFunction previous_evaluator = _PyEval_EvalFrameDefault;
static Py_ssize_t cache_slot;
static PyObject *cache_factory;
static PyObject *stance_module, *stance_name, *harmless_stance;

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

/* The scope that the running code is in, or NULL. */
static Scope *running_scope(PyThreadState *thread) {
    const void *stack = frame_stack(thread);
    Scope *scope = this_thread.newest;
    if (scope && !scope->stack) scope->stack = stack; /* The call came before the first frame. */
    while (scope && scope->stack != stack) scope = scope->older;
    return scope;
}

/* Make `hooked` (or with NULL, nothing) govern the frames of a scope. Returns what did before. */
static Hooked *switch_scope(Scope *scope, Hooked *hooked) {
    if (!scope) return NULL;
    Hooked *before = scope->current;
    scope->current = hooked;
    if (!before != !hooked) claim(hooked ? 1 : -1);
    return before;
}

Hooked *switch_hook(Hooked *hooked) {
    return switch_scope(running_scope(PyThreadState_Get()), hooked);
}

static Scope *open_scope(PyThreadState *thread) {
    Scope *scope = PyMem_New(Scope, 1);
    if (!scope) return (Scope *)PyErr_NoMemory();
    *scope = (Scope){.stack = frame_stack(thread), .older = this_thread.newest};
    return this_thread.newest = scope;
}

static void close_scope(Scope *scope) {
    Scope **link = &this_thread.newest;
    while (*link != scope) link = &(*link)->older;
    *link = scope->older;
    PyMem_Free(scope);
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
    if (result == RUN_UNCOMPILED || result == RUN_UNHOOKED) {
        Py_SETREF(result, result == RUN_UNHOOKED ? evaluate_unhooked(thread, frame) : pass_on(thread, frame, 0));
    } else {
        frame_discard(thread, frame);
    }
    return call.witness ? end_witness(call.witness, result) : result;
}

static bool is_call_of(PyObject *callable, _PyInterpreterFrame *frame) {
    if (!PyMethod_Check(callable)) return frame_function(frame) == callable;
    if (frame_function(frame) != PyMethod_GET_FUNCTION(callable)) return false;
    PyCodeObject *code = frame_code(frame);
    PyObject *first = NULL;
    if (code->co_argcount) {
        first = frame_argument(frame, 0);
    } else if (code->co_flags & CO_VARARGS) { /* as in a decorator's wrapper */
        PyObject *rest = frame_argument(frame, code->co_kwonlyargcount);
        if (PyTuple_GET_SIZE(rest)) first = PyTuple_GET_ITEM(rest, 0);
    }
    return first == PyMethod_GET_SELF(callable);
}

/* Whether its parameters are (self, *args, **kwargs), as those of `Module.__call__` are. */
static bool takes_anything(PyCodeObject *code) {
    int stars = CO_VARARGS | CO_VARKEYWORDS;
    return code->co_argcount == 1 && !code->co_kwonlyargcount && (code->co_flags & stars) == stars;
}

/* Under a method of a compiled module, frames run as they are, until one is the module's
 * `__call__` or its `forward`. */
static PyObject *evaluate_waiting(PyObject *awaited, PyThreadState *thread, _PyInterpreterFrame *frame) {
    PyObject *plain_call = PyTuple_GET_ITEM(awaited, 0), *compiled_call = PyTuple_GET_ITEM(awaited, 1);
    Hooked *forward = (Hooked *)PyTuple_GET_ITEM(awaited, 2);
    if (!is_plain_function(frame_code(frame))) return pass_on(thread, frame, 0);
    if (is_call_of(plain_call, frame) && takes_anything(frame_code(frame))) {
        PyObject *result = PyObject_Call(compiled_call, frame_argument(frame, 1), frame_argument(frame, 2));
        frame_discard(thread, frame);
        return result;
    }
    if (!is_call_of(forward->function, frame)) return pass_on(thread, frame, 0);
    Hooked *waiting = switch_hook(forward);
    PyObject *result = evaluate_hooked(forward, thread, frame);
    switch_hook(waiting);
    return result;
}

static PyObject *evaluate_frame(PyThreadState *thread, _PyInterpreterFrame *frame, int throwing) {
    if (all_claims == 0) claim(0); /* Another hook has put ours back, after we had left. */
    if (frame->owner == FRAME_OWNED_BY_THREAD && !stack_has_room()) { /* not a generator's */
        frame_discard(thread, frame);
        return NULL;
    }
    Scope *scope = running_scope(thread);
    Hooked *hooked = scope ? scope->current : NULL;
    /* `tracing` is set inside the callbacks of debuggers and profilers, which are not the user's. */
    if (!hooked || throwing || thread->tracing) return pass_on(thread, frame, throwing);
    if (scope->hooked_depth >= MAX_HOOKED_DEPTH) return evaluate_unhooked(thread, frame);
    scope->hooked_depth++;
    PyObject *result = PyTuple_Check(hooked->compiler) ? evaluate_waiting(hooked->compiler, thread, frame)
                                                       : evaluate_hooked(hooked, thread, frame);
    scope->hooked_depth--;
    return result;
}

/* The type Hooked. It is written in C so that it adds no frame to the user's stack. */

static PyObject *call_with_hook(Hooked *self, PyObject *const *args, size_t count, PyObject *keywords) {
    PyThreadState *thread = PyThreadState_Get();
    Scope *outer = running_scope(thread), *scope = outer;
    if (!outer && self->compiler != Py_None && !(scope = open_scope(thread))) return NULL;
    /* Under another hook, keep ours installed even while it is switched off. */
    _PyFrameEvalFunction present = installed();
    bool is_shielding = (present == evaluate_frame ? previous_evaluator : present) != _PyEval_EvalFrameDefault;
    if (is_shielding) claim(1);
    Hooked *before = switch_scope(scope, self->compiler == Py_None ? NULL : self);
    PyObject *result = PyObject_Vectorcall(self->function, args, count, keywords);
    switch_scope(scope, before);
    if (is_shielding) claim(-1);
    if (scope != outer) close_scope(scope);
    return result;
}

/* torch.compiler.set_stance tells nobody: it rebinds a global of Dynamo's. Borrowed, or NULL. */
static PyObject *torch_stance(void) {
    PyObject *dynamo = PyDict_GetItem(PyImport_GetModuleDict(), stance_module);
    return dynamo && PyModule_Check(dynamo) ? PyDict_GetItem(PyModule_GetDict(dynamo), stance_name) : NULL;
}

/* Python says what to call under a new stance, or None if that stance changes no cached call. */
static PyObject *hooked_call(PyObject *callable, PyObject *const *args, size_t count, PyObject *keywords) {
    if (!stack_has_room()) return NULL;
    PyObject *stance = torch_stance();
    if (!stance || stance == harmless_stance) return call_with_hook((Hooked *)callable, args, count, keywords);
    Py_INCREF(stance);
    PyObject *other = call_unhooked(this_module, "under_stance", "(OO)", callable, stance);
    if (other == Py_None) Py_XSETREF(harmless_stance, Py_NewRef(stance));
    Py_DECREF(stance);
    if (!other) return NULL;
    Hooked *chosen = (Hooked *)(PyObject_TypeCheck(other, &HookedType) ? other : callable);
    PyObject *result = call_with_hook(chosen, args, count, keywords);
    Py_DECREF(other);
    return result;
}

static PyObject *hooked_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *function, *compiler, *key, *root_code;
    if (!PyArg_ParseTuple(args, "OOOO", &function, &compiler, &key, &root_code)) return NULL;
    PyObject *part;
    if (PyTuple_Check(compiler) && !PyArg_ParseTuple(compiler, "OOO!", &part, &part, &HookedType, &part)) return NULL;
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

static PyMemberDef hooked_members[] = {
    {"_function", T_OBJECT_EX, offsetof(Hooked, function), READONLY, NULL},
    {"_compiler", T_OBJECT_EX, offsetof(Hooked, compiler), READONLY, NULL},
    {"_key", T_OBJECT_EX, offsetof(Hooked, key), READONLY, NULL},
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
    .tp_traverse = traverse_members,
    .tp_dealloc = dealloc_members,
    .tp_members = hooked_members,
};

PyObject *set_cache_factory(PyObject *Py_UNUSED(module), PyObject *factory) {
    Py_XSETREF(cache_factory, Py_NewRef(factory));
    Py_RETURN_NONE;
}

static void release_cache(void *cache) { Py_XDECREF((PyObject *)cache); }

int hook_init(void) {
    cache_factory = Py_NewRef(Py_None);
    stance_module = PyUnicode_InternFromString("torch._dynamo.eval_frame");
    if (!stance_module || !(stance_name = PyUnicode_InternFromString("_stance"))) return -1;
    cache_slot = PyUnstable_Eval_RequestCodeExtraIndex(release_cache);
    if (cache_slot >= 0) return 0;
    PyErr_SetString(PyExc_ImportError, "code objects have no free slot for minidynamo's cache");
    return -1;
}
