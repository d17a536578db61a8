/* The module minidynamo._runtime. minidynamo/_runtime.pyi describes it for Python. */
#include "runtime.h"

PyObject *MISSING, *RUN_UNCOMPILED, *RUN_UNHOOKED, *observer, *this_module;

/* Hooked, Cache and BreakStub list all that they hold as members. Python's subclasses see to their own. */
static PyMemberDef *members_of(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    while (type->tp_flags & Py_TPFLAGS_HEAPTYPE) type = type->tp_base;
    return type->tp_members;
}

#define HELD(self, member) (member->type == T_OBJECT_EX ? *(PyObject **)((char *)self + member->offset) : NULL)

int traverse_members(PyObject *self, visitproc visit, void *arg) {
    for (PyMemberDef *member = members_of(self); member->name; member++) Py_VISIT(HELD(self, member));
    return 0;
}

void dealloc_members(PyObject *self) {
    PyObject_GC_UnTrack(self);
    for (PyMemberDef *member = members_of(self); member->name; member++) Py_XDECREF(HELD(self, member));
    Py_TYPE(self)->tp_free(self);
}

/* What PUSH_EXC_INFO saves. Unlike sys.exception(), it does not look past a generator. */
static PyObject *handled_exception(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *exception = PyThreadState_Get()->exc_info->exc_value;
    return Py_NewRef(exception ? exception : Py_None);
}

/* What sys.exception() gives when that is None: one handled outside the running generator. */
static PyObject *outer_exception(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    _PyErr_StackItem *item = PyThreadState_Get()->exc_info->previous_item;
    while (item && (!item->exc_value || item->exc_value == Py_None)) item = item->previous_item;
    return Py_NewRef(item ? item->exc_value : Py_None);
}

static PyObject *set_handled_exception(PyObject *Py_UNUSED(module), PyObject *exception) {
    if (exception != Py_None && !PyExceptionInstance_Check(exception)) {
        return PyErr_Format(PyExc_TypeError, "expected an exception or None, not %R", exception);
    }
    PyErr_SetHandledException(exception);
    Py_RETURN_NONE;
}

/* Like vars(), but no `__getattribute__` hears of it. */
static PyObject *instance_dict(PyObject *Py_UNUSED(module), PyObject *owner) {
    return PyObject_GenericGetDict(owner, NULL);
}

static PyMethodDef functions[] = {
    {"set_cache_factory", set_cache_factory, METH_O, NULL},
    {"set_tensor_type", set_tensor_type, METH_VARARGS, NULL},
    {"after_fork", after_fork, METH_NOARGS, NULL},
    {"commit", commit, METH_VARARGS, NULL},
    {"hold_interrupts", hold_interrupts, METH_NOARGS, NULL},
    {"instance_dict", instance_dict, METH_O, NULL},
    {"handled_exception", handled_exception, METH_NOARGS, NULL},
    {"outer_exception", outer_exception, METH_NOARGS, NULL},
    {"set_handled_exception", set_handled_exception, METH_O, NULL},
    {0},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "minidynamo._runtime",
    .m_doc = "The frame hook, the cache, the guard machine and the trampoline.",
    .m_size = -1,
    .m_methods = functions,
};

static int add_sentinel(PyObject *module, const char *name, PyObject **sentinel) {
    *sentinel = PyObject_CallNoArgs((PyObject *)&PyBaseObject_Type);
    return PyModule_AddObjectRef(module, name, *sentinel);
}

PyMODINIT_FUNC PyInit__runtime(void) {
    PyObject *module = this_module = PyModule_Create(&definition);
    if (!module || hook_init() < 0 ||
        PyModule_AddType(module, &HookedType) < 0 || PyModule_AddType(module, &CacheType) < 0 ||
        PyModule_AddType(module, &EntryType) < 0 || PyModule_AddType(module, &BreakStubType) < 0 ||
        !(observer = PyContextVar_New("minidynamo observer", NULL)) ||
        PyModule_AddObjectRef(module, "observer", observer) < 0 ||
        add_sentinel(module, "MISSING", &MISSING) < 0 ||
        add_sentinel(module, "RUN_UNCOMPILED", &RUN_UNCOMPILED) < 0 ||
        add_sentinel(module, "RUN_UNHOOKED", &RUN_UNHOOKED) < 0) {
        Py_XDECREF(module);
        return NULL;
    }
    return module;
}
