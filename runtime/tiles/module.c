/* The module minidynamo._tiles. minidynamo/_tiles.pyi describes it for Python.
 *
 * It trusts its caller, `codegen/support/tiles.py`, as a compiled kernel trusts its wrapper.
 */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <numpy/ufuncobject.h>

#include "tiles.h"

static PyObject *data_ptr_name;

typedef struct {
    PyObject_HEAD
    Program program;
    PyObject *constants; /* a tuple of arrays, which follow those that a run is given */
} ProgramObject;

static void program_dealloc(ProgramObject *self) {
    PyMem_Free(self->program.kinds);
    PyMem_Free(self->program.instructions);
    Py_XDECREF(self->constants);
    Py_TYPE(self)->tp_free(self);
}

static bool read_instruction(PyObject *description, Instruction *instruction) {
    Py_ssize_t loop, data;
    int *operands = instruction->operands;
    if (!PyArg_ParseTuple(description, "nni|iii", &loop, &data, operands, operands + 1, operands + 2, operands + 3)) {
        return false;
    }
    instruction->loop = (Loop *)loop, instruction->data = (void *)data;
    instruction->count = (int)PyTuple_GET_SIZE(description) - 2;
    return true;
}

static PyObject *program_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"kinds", "given", "constants", "instructions", "whole", "tile", "grain", NULL};
    PyObject *kinds, *constants, *instructions;
    Program program = {0};
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!iO!O!Inn", names, &PyList_Type, &kinds, &program.given,
                                     &PyTuple_Type, &constants, &PyList_Type, &instructions, &program.whole,
                                     &program.tile, &program.grain)) {
        return NULL;
    }
    ProgramObject *self = (ProgramObject *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    program.given += (int)PyTuple_GET_SIZE(constants);
    program.arrays = (int)PyList_GET_SIZE(kinds), program.length = (int)PyList_GET_SIZE(instructions);
    program.kinds = PyMem_Calloc(program.arrays, sizeof(Kind));
    program.instructions = PyMem_Calloc(program.length, sizeof(Instruction));
    self->program = program, self->constants = Py_NewRef(constants);
    bool ok = (program.kinds && program.instructions) || PyErr_NoMemory();
    for (int i = 0; ok && i < program.arrays; i++) {
        ok = PyArg_ParseTuple(PyList_GET_ITEM(kinds, i), "nI", &program.kinds[i].itemsize, &program.kinds[i].axes);
    }
    for (int i = 0; ok && i < program.length; i++) {
        ok = read_instruction(PyList_GET_ITEM(instructions, i), &program.instructions[i]);
    }
    if (!ok) Py_CLEAR(self);
    return (PyObject *)self;
}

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
    array->start = (char *)address_of(PyTuple_GET_ITEM(layout, 0));
    if (PyErr_Occurred() || read_numbers(PyTuple_GET_ITEM(layout, 1), array->steps, itemsize) < 0) return false;
    intptr_t rest[2] = {0};
    for (int i = 2; i < PyTuple_GET_SIZE(layout) && i < 4; i++) rest[i - 2] = PyLong_AsSsize_t(PyTuple_GET_ITEM(layout, i));
    array->start = (char *)((intptr_t)array->start + rest[0] * itemsize), array->part_step = rest[1] * itemsize;
    return !PyErr_Occurred();
}

/* run(threads, sizes, layouts) */
static PyObject *program_run(ProgramObject *self, PyObject *const *args, Py_ssize_t count) {
    const Program *program = &self->program;
    int given = program->given - (int)PyTuple_GET_SIZE(self->constants);
    if (count != 3 || !PyTuple_Check(args[2]) || PyTuple_GET_SIZE(args[2]) != given) {
        return PyErr_Format(PyExc_TypeError, "expected threads, sizes and a tuple of %d arrays", given);
    }
    intptr_t sizes[MAX_AXES];
    int threads = (int)PyLong_AsLong(args[0]), axes = read_numbers(args[1], sizes, 1);
    if (axes < 0) return NULL;
    Array *arrays = PyMem_Calloc(program->arrays, sizeof(Array));
    if (!arrays) return PyErr_NoMemory();
    bool ok = true, has_tensors = false;
    for (int i = 0; ok && i < program->given; i++) {
        if (i < given) ok = read_array(PyTuple_GET_ITEM(args[2], i), program->kinds[i].itemsize, &arrays[i]);
        else arrays[i].start = (char *)address_of(PyTuple_GET_ITEM(self->constants, i - given));
        PyObject *memory = ok && i < given ? PyTuple_GET_ITEM(PyTuple_GET_ITEM(args[2], i), 0) : Py_None;
        has_tensors |= memory != Py_None && !PyArray_Check(memory);
    }
    int errors = 0;
    if (ok) {
        Py_BEGIN_ALLOW_THREADS
        errors = run_program(program, axes, sizes, arrays, threads, has_tensors);
        Py_END_ALLOW_THREADS
    }
    PyMem_Free(arrays);
    return !ok ? NULL : errors < 0 ? PyErr_NoMemory() : PyLong_FromLong(errors);
}

static PyTypeObject ProgramType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "minidynamo._tiles.Program",
    .tp_basicsize = sizeof(ProgramObject),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = program_new,
    .tp_dealloc = (destructor)program_dealloc,
    .tp_methods = (PyMethodDef[]){{"run", (PyCFunction)(void (*)(void))program_run, METH_FASTCALL, NULL}, {0}},
};

static PyObject *ufunc_loop(PyObject *Py_UNUSED(module), PyObject *args) {
    PyUFuncObject *ufunc;
    int place;
    if (!PyArg_ParseTuple(args, "O!i", &PyUFunc_Type, &ufunc, &place)) return NULL;
    if (place < 0 || place >= ufunc->ntypes || !ufunc->functions || !ufunc->functions[place]) Py_RETURN_NONE;
    return Py_BuildValue("nn", (Py_ssize_t)ufunc->functions[place], (Py_ssize_t)(ufunc->data ? ufunc->data[place] : NULL));
}

static PyObject *own_loop(PyObject *Py_UNUSED(module), PyObject *argument) {
    const char *name = PyUnicode_AsUTF8(argument);
    if (!name) return NULL;
    const NamedLoop *entry = own_loops;
    while (entry->name && strcmp(entry->name, name) != 0) entry++;
    Loop *loop = entry->versions[best_version()];
    return loop ? PyLong_FromSsize_t((Py_ssize_t)loop) : Py_NewRef(Py_None);
}

static PyObject *use_openmp(PyObject *Py_UNUSED(module), PyObject *address) {
    parallel = (Parallel *)PyLong_AsVoidPtr(address);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "minidynamo._tiles",
    .m_doc = "Runs NumPy's inner loops on tiles, without the GIL.",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){
        {"ufunc_loop", ufunc_loop, METH_VARARGS, NULL},
        {"own_loop", own_loop, METH_O, NULL},
        {"use_openmp", use_openmp, METH_O, NULL},
        {0},
    },
};

PyMODINIT_FUNC PyInit__tiles(void) {
    if (PyArray_ImportNumPyAPI() < 0 || PyUFunc_ImportUFuncAPI() < 0) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (!module || !(data_ptr_name = PyUnicode_InternFromString("data_ptr")) ||
        PyModule_AddType(module, &ProgramType) < 0 || PyModule_AddIntMacro(module, MAX_AXES) < 0 ||
        PyModule_AddIntConstant(module, "HAS_AVX512", best_version() == 2) < 0) {
        Py_XDECREF(module);
        return NULL;
    }
    return module;
}
