/* Runs a frame as a chain of segments, each from one graph break to the next.
 *
 * A segment's rewritten frame returns the function's result, or a hand-off: a list of the live
 * values that ends in a BreakStub. That runs one instruction natively, and returns the live values
 * and the number of the way out that it took. Each way out has a cache of its own. This loop
 * makes the calls, so a million breaks need no more stack than one.
 */
#include "cpython.h"
#include "runtime.h"

/* Both the compiler and a witness take (hooked, cache, function, values). */
static PyObject *ask(PyObject *object, const char *method, Hooked *hooked, Cache *cache, Inputs inputs) {
    PyObject *values = PyTuple_New(inputs.count);
    if (!values) return NULL;
    for (Py_ssize_t i = 0; i < inputs.count; i++) {
        PyTuple_SET_ITEM(values, i, Py_NewRef(inputs.values[i]));
    }
    return call_unhooked(object, method, "(OOON)", hooked, cache, inputs.function, values);
}

static PyObject *compile_and_run(Hooked *hooked, Cache *cache, Inputs inputs) {
    PyObject *entry = ask(hooked->compiler, "__call__", hooked, cache, inputs);
    if (!entry) return NULL;

    PyObject *result = NULL;
    if (!Py_IS_TYPE(entry, &EntryType) || !run_if_guards_pass((Entry *)entry, inputs, &result)) {
        result = Py_NewRef(RUN_UNCOMPILED);
    }
    Py_DECREF(entry);
    return result;
}

/* Run the first entry whose guards pass, or else compile one. Returns the function's result, a
 * hand-off or RUN_UNCOMPILED. The hook is off meanwhile: none of this is the user's code. */
PyObject *run_segment(Call *call, Cache *cache, Inputs inputs) {
    Hooked *hooked = call->hooked;
    if (call->witness) return ask(call->witness, "run_segment", hooked, cache, inputs);
    PyObject *result = NULL;
    bool found = false;
    switch_hook(NULL);
    /* A guard can let another thread run, which may change the list: index it afresh each turn. */
    for (Py_ssize_t i = 0; !found && i < PyList_GET_SIZE(cache->entries); i++) {
        Entry *entry = (Entry *)PyList_GET_ITEM(cache->entries, i);
        if (!Py_IS_TYPE(entry, &EntryType) || entry->key != hooked->key) continue;
        Py_INCREF(entry);
        found = run_if_guards_pass(entry, inputs, &result);
        Py_DECREF(entry);
    }
    if (!found) result = compile_and_run(hooked, cache, inputs);
    switch_hook(hooked);
    return result;
}

static PyObject *last_item(PyObject *list) {
    return PyList_GET_ITEM(list, PyList_GET_SIZE(list) - 1);
}

bool is_handoff(PyObject *result) {
    return result && PyList_CheckExact(result) && PyList_GET_SIZE(result) > 0 &&
           PyObject_TypeCheck(last_item(result), &BreakStubType);
}

/* Generated code has the parameters of the original, for callees that look at its frame. It reads
 * only the first, so `value` will do for them all. */
static PyObject *call_with_each(PyObject *function, PyCodeObject *code, PyObject *value) {
    int count = code->co_argcount + code->co_kwonlyargcount;
    PyObject *few[16], *keywords = NULL, *result = NULL;
    PyObject **arguments = count <= (int)Py_ARRAY_LENGTH(few) ? few : PyMem_New(PyObject *, count);
    if (!arguments) return PyErr_NoMemory();
    for (int i = 0; i < count; i++) arguments[i] = value;
    if (code->co_kwonlyargcount) keywords = PyTuple_GetSlice(code->co_localsplusnames, code->co_argcount, count);
    if (keywords || !code->co_kwonlyargcount) result = PyObject_Vectorcall(function, arguments, code->co_argcount, keywords);
    Py_XDECREF(keywords);
    if (arguments != few) PyMem_Free(arguments);
    return result;
}

/* Call generated code with the globals and closure of `function`. The code empties `values`. */
static PyObject *call_as(PyObject *function, PyObject *code, PyObject *values) {
    PyObject *callable = PyFunction_New(code, PyFunction_GET_GLOBALS(function));
    if (!callable) return NULL;
    PyFunctionObject *copy = (PyFunctionObject *)callable, *original = (PyFunctionObject *)function;
    copy->func_closure = Py_XNewRef(original->func_closure);
    Py_SETREF(copy->func_builtins, Py_NewRef(original->func_builtins));
    PyObject *result = call_with_each(callable, (PyCodeObject *)code, values);
    Py_DECREF(callable);
    return result;
}

/* Run the rest of the function natively, in its resume function. A pending exception is raised
 * in there: raised here, it would skip the `finally` and `with` blocks that are open. */
static PyObject *finish_uncompiled(Cache *cache, PyObject *function, PyObject *values) {
    PyObject *code = NULL;
    for (int attempt = 0; !code && attempt < 3; attempt++) { /* Making it can be interrupted too. */
        bool throwing = PyErr_Occurred();
        if (throwing) PyList_SetItem(values, PyList_GET_SIZE(values) - 1, PyErr_GetRaisedException());
        code = call_unhooked((PyObject *)cache, "resume_code", "(N)", PyBool_FromLong(throwing));
        if (code && !cache_of(code)) Py_CLEAR(code); /* See `stub_new`. */
    }
    if (!code) return NULL;
    PyObject *result = call_as(function, code, values);
    Py_DECREF(code);
    return result;
}

/* Takes over the reference to `result`. */
PyObject *follow_handoffs(Call *call, PyObject *result) {
    PyObject *function = call->function;
    while (is_handoff(result)) {
        BreakStub *stub = (BreakStub *)Py_NewRef(last_item(result));
        Hooked *paused = stub->is_unhooked ? switch_hook(NULL) : NULL;
        PyObject *values = call_as(function, stub->code, result);
        if (paused) switch_hook(paused);
        Py_CLEAR(result);
        if (PyTuple_GET_SIZE(stub->exits) == 0) {
            result = values; /* The instruction was a `return` or a `raise`. */
        } else if (values) {
            Cache *cache = (Cache *)PyTuple_GET_ITEM(stub->exits, PyLong_AsLong(last_item(values)));
            Inputs inputs = {function, PySequence_Fast_ITEMS(values), PyList_GET_SIZE(values) - 1};
            result = run_segment(call, cache, inputs);
            if (!result || result == RUN_UNCOMPILED) {
                Py_XSETREF(result, finish_uncompiled(cache, function, values));
            } else if (result == RUN_UNHOOKED) {
                Hooked *hooked = switch_hook(NULL);
                Py_SETREF(result, finish_uncompiled(cache, function, values));
                switch_hook(hooked);
            }
            Py_DECREF(values);
        }
        Py_DECREF(stub);
    }
    return result;
}

/* The type Cache. Python subclasses it to keep what the compiler knows about the place. */

static PyObject *cache_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(kwargs)) {
    Cache *self = (Cache *)type->tp_alloc(type, 0);
    if (self && !(self->entries = PyList_New(0))) Py_CLEAR(self);
    return (PyObject *)self;
}

static PyMemberDef cache_members[] = {
    {"entries", T_OBJECT_EX, offsetof(Cache, entries), READONLY, NULL},
    {"is_library", T_BOOL, offsetof(Cache, is_library), 0, NULL},
    {"is_off_limits", T_BOOL, offsetof(Cache, is_off_limits), 0, NULL},
    {0},
};

PyTypeObject CacheType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "minidynamo._runtime.Cache",
    .tp_basicsize = sizeof(Cache),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = cache_new,
    .tp_traverse = traverse_members,
    .tp_dealloc = dealloc_members,
    .tp_members = cache_members,
};

/* The type BreakStub. Python subclasses it to give it a name. */

static PyObject *stub_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *code, *exits;
    if (!PyArg_ParseTuple(args, "O!O!", &PyCode_Type, &code, &PyTuple_Type, &exits)) return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(exits); i++) {
        if (!PyObject_TypeCheck(PyTuple_GET_ITEM(exits, i), &CacheType)) {
            PyErr_SetString(PyExc_TypeError, "each exit of a stub must be a Cache");
            return NULL;
        }
    }
    /* Made now, and not when the stub first runs: an interrupt then would skip open handlers. */
    if (!cache_of(code)) return NULL;
    BreakStub *self = (BreakStub *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->code = Py_NewRef(code);
    self->exits = Py_NewRef(exits);
    return (PyObject *)self;
}

static PyMemberDef stub_members[] = {
    {"code", T_OBJECT_EX, offsetof(BreakStub, code), READONLY, NULL},
    {"exits", T_OBJECT_EX, offsetof(BreakStub, exits), READONLY, NULL},
    {"is_unhooked", T_BOOL, offsetof(BreakStub, is_unhooked), 0, NULL},
    {0},
};

PyTypeObject BreakStubType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "minidynamo._runtime.BreakStub",
    .tp_basicsize = sizeof(BreakStub),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = stub_new,
    .tp_traverse = traverse_members,
    .tp_dealloc = dealloc_members,
    .tp_members = stub_members,
};
