/* A cache entry, and the machine that checks its guards.
 *
 * minidynamo/guards/program.py flattens the tree of guards into a list of instructions. A load
 * puts an object into the register that has the instruction's own number, so a path that many
 * guards share is walked once. A check looks at registers. When all checks pass, some registers
 * become the arguments of the rewritten frame, which therefore never looks anything up.
 */
#include "cpython.h"
#include "runtime.h"

typedef enum {
    ARGUMENT, FUNCTION, CONSTANT, WEAK, TYPE, ITEM, FIELD, INSTANCE_DICT, CLASS_ATTRIBUTE, LENGTH,
    CALL, SAME, DISTINCT, EQUAL, TENSOR, OPERATION_COUNT
} Operation;
#define FIRST_CHECK SAME

static const struct { const char *name; int fewest_operands; } operations[OPERATION_COUNT] = {
    {"argument", 0}, {"function", 0}, {"constant", 0}, {"weak", 0}, {"type", 1}, {"item", 2},
    {"field", 1}, {"instance_dict", 1}, {"class_attribute", 1}, {"length", 1}, {"call", 1},
    {"same", 2}, {"distinct", 2}, {"equal", 1}, {"tensor", 1},
};

struct Instruction {
    Operation operation;
    Py_ssize_t *operands; /* numbers of earlier instructions */
    Py_ssize_t count;
    PyObject *constant;
    TensorSpec *tensor;
};

#define SMALL 64 /* arrays up to this size live on the C stack */
#define OPERAND(n) (registers[instruction->operands[n]])

/* Turn "there is no such thing" into MISSING, so that a guard can ask for absence. */
static PyObject *or_missing(PyObject *found, PyObject *absence) {
    if (found || !PyErr_ExceptionMatches(absence)) return found;
    PyErr_Clear();
    return Py_NewRef(MISSING);
}

/* These loads read what is stored, and ignore what a subclass overrides: the tracer inlines that. */

static PyObject *load_item(PyObject *container, PyObject *key) {
    if (PyDict_Check(container)) {
        PyObject *found = PyDict_GetItemWithError(container, key);
        return found ? Py_NewRef(found) : PyErr_Occurred() ? NULL : Py_NewRef(MISSING);
    }
    if (PyList_Check(container) || PyTuple_Check(container)) {
        Py_ssize_t index = PyLong_AsSsize_t(key);
        if (index < 0 && !PyErr_Occurred()) index += Py_SIZE(container);
        if (index < 0 || index >= Py_SIZE(container)) return NULL;
        return Py_NewRef(PySequence_Fast_ITEMS(container)[index]);
    }
    if (!Py_IS_TYPE(container, &PyDictProxy_Type)) return NULL;
    return or_missing(PyObject_GetItem(container, key), PyExc_KeyError);
}

static PyObject *load_length(PyObject *container) {
    if (PyDict_Check(container)) return PyLong_FromSsize_t(PyDict_GET_SIZE(container));
    if (PyAnySet_Check(container)) return PyLong_FromSsize_t(PySet_GET_SIZE(container));
    if (!PyList_Check(container) && !PyTuple_Check(container)) return NULL;
    return PyLong_FromSsize_t(Py_SIZE(container));
}

/* A field is what a descriptor written in C gives: a slot, `__code__`, a cell's contents. */
static PyObject *load_field(PyObject *owner, PyObject *name) {
    if (PyCell_Check(owner)) return Py_NewRef(PyCell_GET(owner) ? PyCell_GET(owner) : MISSING);
    PyObject *descriptor = _PyType_Lookup(Py_TYPE(owner), name);
    if (!descriptor) return NULL;
    if (!Py_IS_TYPE(descriptor, &PyMemberDescr_Type) && !Py_IS_TYPE(descriptor, &PyGetSetDescr_Type)) {
        return NULL;
    }
    PyObject *found = Py_TYPE(descriptor)->tp_descr_get(descriptor, owner, (PyObject *)Py_TYPE(owner));
    return or_missing(found, PyExc_AttributeError);
}

static PyObject *call_registers(PyObject *callable, PyObject **registers, Py_ssize_t *numbers,
                                Py_ssize_t count) {
    PyObject *few[SMALL];
    PyObject **arguments = count <= SMALL ? few : PyMem_New(PyObject *, count);
    if (!arguments) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) arguments[i] = registers[numbers[i]];
    PyObject *result = PyObject_Vectorcall(callable, count ? arguments : NULL, count, NULL);
    if (arguments != few) PyMem_Free(arguments);
    return result;
}

/* A new reference, or NULL (with or without an exception) if the path no longer exists. */
static PyObject *load(Instruction *instruction, PyObject **registers, Inputs inputs) {
    PyObject *constant = instruction->constant;
    switch (instruction->operation) {
    case ARGUMENT: {
        Py_ssize_t index = PyLong_AsSsize_t(constant);
        return index >= 0 && index < inputs.count ? Py_NewRef(inputs.values[index]) : NULL;
    }
    case FUNCTION: return Py_NewRef(inputs.function);
    case CONSTANT: return Py_NewRef(constant);
    case WEAK: return PyWeakref_Check(constant) ? weak_target(constant) : NULL;
    case TYPE: return Py_NewRef(Py_TYPE(OPERAND(0)));
    case ITEM: return load_item(OPERAND(0), OPERAND(1));
    case FIELD: return load_field(OPERAND(0), constant);
    case INSTANCE_DICT: return PyObject_GenericGetDict(OPERAND(0), NULL);
    case CLASS_ATTRIBUTE: {
        if (!PyType_Check(OPERAND(0))) return NULL;
        PyObject *found = _PyType_Lookup((PyTypeObject *)OPERAND(0), constant);
        return Py_NewRef(found ? found : MISSING);
    }
    case LENGTH: return load_length(OPERAND(0));
    default: return call_registers(OPERAND(0), registers, instruction->operands + 1, instruction->count - 1);
    }
}

static bool same_float(double a, double b) {
    return isnan(a) ? isnan(b) : a == b && !signbit(a) == !signbit(b);
}

/* Stricter than ==: 1, 1.0 and True differ, and so do 0.0 and -0.0. NaN equals NaN. */
static int equal(PyObject *actual, PyObject *expected) {
    if (actual == expected) return 1;
    if (Py_TYPE(actual) != Py_TYPE(expected)) return 0;
    if (PyFloat_Check(actual)) return same_float(PyFloat_AS_DOUBLE(actual), PyFloat_AS_DOUBLE(expected));
    if (!PyTuple_Check(actual)) return PyObject_RichCompareBool(actual, expected, Py_EQ);
    int result = PyTuple_GET_SIZE(actual) == PyTuple_GET_SIZE(expected);
    for (Py_ssize_t i = 0; result == 1 && i < PyTuple_GET_SIZE(actual); i++) {
        result = equal(PyTuple_GET_ITEM(actual, i), PyTuple_GET_ITEM(expected, i));
    }
    return result;
}

/* Whether no two operands are one object, by way of a hash set of their addresses. */
static int distinct(Instruction *instruction, PyObject **registers) {
    if (instruction->count == 2) return OPERAND(0) != OPERAND(1);
    size_t size = 8;
    while (size < 2 * (size_t)instruction->count) size *= 2;
    PyObject **seen = PyMem_Calloc(size, sizeof(PyObject *));
    if (!seen) return 0;
    int result = 1;
    for (Py_ssize_t i = 0; result && i < instruction->count; i++) {
        size_t slot = (size_t)(((uint64_t)(uintptr_t)OPERAND(i) * 0x9E3779B97F4A7C15u) >> 32) & (size - 1);
        while (seen[slot] && seen[slot] != OPERAND(i)) slot = (slot + 1) & (size - 1);
        result = !seen[slot];
        seen[slot] = OPERAND(i);
    }
    PyMem_Free(seen);
    return result;
}

/* Run one instruction: 1 if all is well, 0 if a guard fails, -1 on an interrupt. */
static inline int execute(Entry *entry, Py_ssize_t number, PyObject **registers, Inputs inputs) {
    Instruction *instruction = &entry->instructions[number];
    int result;
    registers[number] = NULL;
    switch (instruction->operation) {
    case SAME: result = OPERAND(0) == OPERAND(1); break;
    case DISTINCT: result = distinct(instruction, registers); break;
    case EQUAL: result = equal(OPERAND(0), instruction->constant); break;
    case TENSOR: result = tensor_matches(instruction->tensor, OPERAND(0)); break;
    default: result = (registers[number] = load(instruction, registers, inputs)) != NULL;
    }
    if (result == 1) return 1;
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return -1;
    PyErr_Clear();
    return 0;
}

/* Returns 0 if a guard fails. Else `*result` is what the rewritten frame returned, or NULL. */
int run_if_guards_pass(Entry *entry, Inputs inputs, PyObject **result) {
    Py_ssize_t count = entry->instruction_count, done = 0;
    PyObject *few[SMALL];
    PyObject **registers = count <= SMALL ? few : PyMem_New(PyObject *, count);
    int status = registers ? 1 : (PyErr_NoMemory(), -1);
    while (status == 1 && done < count) status = execute(entry, done++, registers, inputs);
    *result = NULL;
    if (status == 1) {
        *result = entry->rewritten == Py_None
                      ? Py_NewRef(RUN_UNCOMPILED)
                      : call_registers(entry->rewritten, registers, entry->outputs, entry->output_count);
    }
    while (done > 0) Py_XDECREF(registers[--done]);
    if (registers != few) PyMem_Free(registers);
    return status != 0;
}

/* Entry.run(function, values) is for a witness, which searches the cache itself. */
static PyObject *entry_run(Entry *self, PyObject *args) {
    PyObject *function, *values, *result;
    if (!PyArg_ParseTuple(args, "OO!", &function, &PyTuple_Type, &values)) return NULL;
    Inputs inputs = {function, PySequence_Fast_ITEMS(values), PyTuple_GET_SIZE(values)};
    return run_if_guards_pass(self, inputs, &result) ? result : Py_NewRef(RUN_UNCOMPILED);
}

/* Entry.diagnose(function, values) goes on past failures, to explain a miss. It returns a dict
 * of the instructions that could run: for a load its value, and for a check whether it passed. */
static PyObject *entry_diagnose(Entry *self, PyObject *args) {
    PyObject *function, *values;
    if (!PyArg_ParseTuple(args, "OO!", &function, &PyTuple_Type, &values)) return NULL;
    Inputs inputs = {function, PySequence_Fast_ITEMS(values), PyTuple_GET_SIZE(values)};
    PyObject **registers = PyMem_Calloc(self->instruction_count + 1, sizeof(PyObject *));
    PyObject *report = registers ? PyDict_New() : PyErr_NoMemory();
    for (Py_ssize_t number = 0; report && number < self->instruction_count; number++) {
        Instruction *instruction = &self->instructions[number];
        bool can_run = true, is_check = instruction->operation >= FIRST_CHECK;
        for (Py_ssize_t i = 0; i < instruction->count; i++) can_run = can_run && OPERAND(i);
        int status = can_run ? execute(self, number, registers, inputs) : 0;
        if (status == 0 && !(can_run && is_check)) continue;

        PyObject *key = status < 0 ? NULL : PyLong_FromSsize_t(number);
        PyObject *outcome = !is_check ? registers[number] : status ? Py_True : Py_False;
        if (!key || PyDict_SetItem(report, key, outcome) < 0) Py_CLEAR(report);
        Py_XDECREF(key);
        if (status == 0 && instruction->operation == SAME) {
            /* What lies behind an object of the wrong type must not be read. */
            Instruction *subject = &self->instructions[instruction->operands[0]];
            if (subject->operation == TYPE) Py_CLEAR(registers[subject->operands[0]]);
        }
    }
    for (Py_ssize_t i = 0; registers && i < self->instruction_count; i++) Py_XDECREF(registers[i]);
    PyMem_Free(registers);
    return report;
}

/* Read a tuple of register numbers. Each must name a load among the first `limit` instructions. */
static Py_ssize_t *parse_registers(Entry *entry, PyObject *numbers, Py_ssize_t limit) {
    Py_ssize_t *parsed = PyMem_New(Py_ssize_t, PyTuple_GET_SIZE(numbers) + 1);
    if (!parsed) return (Py_ssize_t *)PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(numbers); i++) {
        parsed[i] = PyLong_AsSsize_t(PyTuple_GET_ITEM(numbers, i));
        if (parsed[i] < 0 || parsed[i] >= limit || entry->instructions[parsed[i]].operation >= FIRST_CHECK) {
            PyErr_SetString(PyExc_ValueError, "an operand must be the number of an earlier load");
            PyMem_Free(parsed);
            return NULL;
        }
    }
    return parsed;
}

static bool parse_instruction(Entry *entry, Py_ssize_t number) {
    Instruction *instruction = &entry->instructions[number];
    PyObject *item = PyTuple_GET_ITEM(entry->program, number), *operands;
    const char *name;
    if (!PyArg_ParseTuple(item, "sO!O", &name, &PyTuple_Type, &operands, &instruction->constant)) return false;
    int found = 0;
    while (found < OPERATION_COUNT && strcmp(name, operations[found].name) != 0) found++;
    instruction->count = PyTuple_GET_SIZE(operands);
    if (found == OPERATION_COUNT || instruction->count < operations[found].fewest_operands) {
        PyErr_Format(PyExc_ValueError, "bad guard instruction %R", item);
        return false;
    }
    instruction->operation = found;
    if (!(instruction->operands = parse_registers(entry, operands, number))) return false;
    return found != TENSOR || (instruction->tensor = tensor_spec_new(instruction->constant));
}

static PyObject *entry_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *key, *program, *outputs, *rewritten;
    if (!PyArg_ParseTuple(args, "OO!O!O", &key, &PyTuple_Type, &program, &PyTuple_Type, &outputs, &rewritten)) {
        return NULL;
    }
    Entry *self = (Entry *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->key = Py_NewRef(key);
    self->program = Py_NewRef(program);
    self->rewritten = Py_NewRef(rewritten);
    self->instructions = PyMem_Calloc(PyTuple_GET_SIZE(program) + 1, sizeof(Instruction));
    bool ok = self->instructions || PyErr_NoMemory();
    while (ok && self->instruction_count < PyTuple_GET_SIZE(program)) {
        ok = parse_instruction(self, self->instruction_count++);
    }
    self->output_count = PyTuple_GET_SIZE(outputs);
    if (!ok || !(self->outputs = parse_registers(self, outputs, self->instruction_count))) Py_CLEAR(self);
    return (PyObject *)self;
}

static int entry_traverse(Entry *self, visitproc visit, void *arg) {
    Py_VISIT(self->key);
    Py_VISIT(self->program);
    Py_VISIT(self->rewritten);
    return 0;
}

static void entry_dealloc(Entry *self) {
    PyObject_GC_UnTrack(self);
    for (Py_ssize_t i = 0; i < self->instruction_count; i++) {
        PyMem_Free(self->instructions[i].operands);
        PyMem_Free(self->instructions[i].tensor);
    }
    PyMem_Free(self->instructions);
    PyMem_Free(self->outputs);
    Py_XDECREF(self->key);
    Py_XDECREF(self->program);
    Py_XDECREF(self->rewritten);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef entry_methods[] = {
    {"run", (PyCFunction)entry_run, METH_VARARGS, NULL},
    {"diagnose", (PyCFunction)entry_diagnose, METH_VARARGS, NULL},
    {0},
};

PyTypeObject EntryType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "minidynamo._runtime.Entry",
    .tp_basicsize = sizeof(Entry),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = entry_new,
    .tp_traverse = (traverseproc)entry_traverse,
    .tp_dealloc = (destructor)entry_dealloc,
    .tp_methods = entry_methods,
};
