/* The module minidynamo._tiles. minidynamo/_tiles.pyi describes it for Python.
 *
 * It trusts its caller, `codegen/tiles/tile_programs.py`, as a compiled kernel trusts its wrapper.
 */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <numpy/ufuncobject.h>

#include "tiles.h"

static PyObject *data_ptr_name;

/* Returns how many there were, or -1. */
static int read_numbers(PyObject *tuple, intptr_t *numbers, intptr_t factor) {
    if (!PyTuple_Check(tuple) || PyTuple_GET_SIZE(tuple) > MAX_AXES) {
        PyErr_SetString(PyExc_TypeError, "expected a tuple with a number for each axis");
        return -1;
    }
    int count = (int)PyTuple_GET_SIZE(tuple);
    for (int i = 0; i < count; i++) numbers[i] = PyLong_AsSsize_t(PyTuple_GET_ITEM(tuple, i)) * factor;
    return PyErr_Occurred() ? -1 : count;
}

static intptr_t address_of(PyObject *memory) {
    if (memory == Py_None) return 0;
    if (PyArray_Check(memory)) return (intptr_t)PyArray_DATA((PyArrayObject *)memory);
    PyObject *address = PyObject_CallMethodNoArgs(memory, data_ptr_name);
    intptr_t result = address ? (intptr_t)PyLong_AsVoidPtr(address) : 0;
    Py_XDECREF(address);
    return result;
}

/* `layout` is (memory, steps), perhaps with an offset, and then perhaps a step from part to part. */
static bool read_array(PyObject *layout, intptr_t itemsize, Array *array) {
    if (!PyTuple_Check(layout) || PyTuple_GET_SIZE(layout) < 2) {
        PyErr_SetString(PyExc_TypeError, "expected a tuple of memory and steps");
        return false;
    }
    PyObject *memory = PyTuple_GET_ITEM(layout, 0);
    array->start = (char *)address_of(memory);
    array->is_tensor = memory != Py_None && !PyArray_Check(memory);
    if (PyErr_Occurred() || read_numbers(PyTuple_GET_ITEM(layout, 1), array->steps, itemsize) < 0) return false;
    intptr_t rest[2] = {0};
    for (int i = 2; i < PyTuple_GET_SIZE(layout) && i < 4; i++) rest[i - 2] = PyLong_AsSsize_t(PyTuple_GET_ITEM(layout, i));
    array->start = (char *)((intptr_t)array->start + rest[0] * itemsize), array->part_step = rest[1] * itemsize;
    return !PyErr_Occurred();
}

/* run(program, threads, sizes, layouts) */
static PyObject *run(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 4 || !PyBytes_Check(args[0]) || !PyTuple_Check(args[3])) {
        return PyErr_Format(PyExc_TypeError, "expected a program, threads, sizes and a tuple of arrays");
    }
    const Program *program = (Program *)PyBytes_AS_STRING(args[0]);
    if (PyTuple_GET_SIZE(args[3]) != program->passed) {
        return PyErr_Format(PyExc_TypeError, "expected %d arrays", program->passed);
    }
    intptr_t sizes[MAX_AXES];
    int threads = (int)PyLong_AsLong(args[1]), axes = read_numbers(args[2], sizes, 1);
    if (axes < 0) return NULL;
    Array *arrays = PyMem_Calloc(program->arrays, sizeof(Array));
    if (!arrays) return PyErr_NoMemory();
    bool ok = true;
    for (int i = 0; ok && i < program->passed; i++) {
        ok = read_array(PyTuple_GET_ITEM(args[3], i), program->kinds[i].itemsize, &arrays[i]);
    }
    for (int i = program->passed; i < program->given; i++) arrays[i].start = (char *)program->kinds[i].constant;
    int errors = 0;
    if (ok) {
        Py_BEGIN_ALLOW_THREADS
        errors = run_program(program, axes, sizes, arrays, threads);
        Py_END_ALLOW_THREADS
    }
    PyMem_Free(arrays);
    return !ok ? NULL : errors < 0 ? PyErr_NoMemory() : PyLong_FromLong(errors);
}

static PyObject *ufunc_loop(PyObject *Py_UNUSED(module), PyObject *args) {
    PyUFuncObject *ufunc;
    int place;
    if (!PyArg_ParseTuple(args, "O!i", &PyUFunc_Type, &ufunc, &place)) return NULL;
    if (place < 0 || place >= ufunc->ntypes || !ufunc->functions || !ufunc->functions[place]) Py_RETURN_NONE;
    return Py_BuildValue("nn", (Py_ssize_t)ufunc->functions[place], (Py_ssize_t)(ufunc->data ? ufunc->data[place] : NULL));
}

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "minidynamo._tiles",
    .m_doc = "Runs NumPy's inner loops on tiles, without the GIL.",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){
        {"ufunc_loop", ufunc_loop, METH_VARARGS, NULL},
        {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL},
        {0},
    },
};

PyMODINIT_FUNC PyInit__tiles(void) {
    if (PyArray_ImportNumPyAPI() < 0 || PyUFunc_ImportUFuncAPI() < 0) return NULL;
    data_ptr_name = PyUnicode_InternFromString("data_ptr");
    return data_ptr_name ? PyModule_Create(&definition) : NULL;
}
