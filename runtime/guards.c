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
    CALL, SAME, DISTINCT, EQUAL, TENSOR, HAS_TYPE, HAS_LENGTH, OPERATION_COUNT
} Operation;
#define FIRST_CHECK SAME

static const struct { const char *name; int operand_count; } operations[OPERATION_COUNT] = {
    {"argument", 0}, {"function", 0}, {"constant", 0}, {"weak", 0}, {"type", 1}, {"item", 2},
    {"field", 1}, {"instance_dict", 1}, {"class_attribute", 1}, {"length", 1}, {"call", 1},
    {"same", 2}, {"distinct", 2}, {"equal", 1}, {"tensor", 1}, {"has_type", 2}, {"has_length", 1},
};

/* A model has ten thousand, so they are kept small. Operands are numbers of earlier instructions. */
struct Instruction {
    Operation operation;
    Register count, first, second;
    union {
        PyObject *constant;
        Register *operands; /* CALL and DISTINCT: all of them, as there may be more than two */
        TensorSpec *tensor; /* TENSOR */
        Py_ssize_t length;  /* HAS_LENGTH */
        Py_ssize_t place;   /* ITEM: where it first found its key in a dict, UNKNOWN or NOWHERE */
    };
};

static bool is_variadic(Operation operation) { return operation == CALL || operation == DISTINCT; }

#define UNKNOWN (-1)
#define NOWHERE (-2)
#define SMALL 64 /* arrays up to this size live on the C stack */
#define FIRST (registers[instruction->first])
#define SECOND (registers[instruction->second])
#define OPERAND(n) \
    (is_variadic(instruction->operation) ? registers[instruction->operands[n]] : (n) ? SECOND : FIRST)

/* Turn "there is no such thing" into MISSING, so that a guard can ask for absence. */
static PyObject *or_missing(PyObject *found, PyObject *absence) {
    if (found || !PyErr_ExceptionMatches(absence)) return found;
    PyErr_Clear();
    return Py_NewRef(MISSING);
}

/* These loads read what is stored, and ignore what a subclass overrides: the tracer inlines that. */

/* A key is nearly always where it was the first time, and looking there is faster than hashing.
 * CPython calls that position opaque, but checks its range, and we check the key that it gives. */
static inline PyObject *load_from_dict(PyObject *dict, PyObject *key, Py_ssize_t *place) {
    PyObject *stored, *found;
    Py_ssize_t next = *place;
    if (next >= 0 && PyDict_Next(dict, &next, &stored, &found) && stored == key) return Py_NewRef(found);
    if (*place == UNKNOWN) {
        *place = NOWHERE;
        for (next = 0; next < 200 && PyDict_Next(dict, &next, &stored, &found);) {
            if (stored == key) *place = next - 1;
        }
    }
    found = PyDict_GetItemWithError(dict, key);
    return found ? Py_NewRef(found) : PyErr_Occurred() ? NULL : Py_NewRef(MISSING);
}

static PyObject *load_item(PyObject *container, PyObject *key) {
    if (PyList_Check(container) || PyTuple_Check(container)) {
        Py_ssize_t index = PyLong_AsSsize_t(key);
        if (index < 0 && !PyErr_Occurred()) index += Py_SIZE(container);
        if (index < 0 || index >= Py_SIZE(container)) return NULL;
        return Py_NewRef(PySequence_Fast_ITEMS(container)[index]);
    }
    if (!Py_IS_TYPE(container, &PyDictProxy_Type)) return NULL;
    return or_missing(PyObject_GetItem(container, key), PyExc_KeyError);
}

static inline Py_ssize_t length_of(PyObject *container) {
    if (PyDict_Check(container)) return PyDict_GET_SIZE(container);
    if (PyList_Check(container) || PyTuple_Check(container)) return Py_SIZE(container);
    return PyAnySet_Check(container) ? PySet_GET_SIZE(container) : -1;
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

/* Most calls ask a builtin for a switch, such as grad mode. That needs none of a call's ceremony. */
static PyObject *call_without_arguments(PyObject *callable) {
    if (PyCFunction_CheckExact(callable) && PyCFunction_GET_FLAGS(callable) == METH_NOARGS) {
        return PyCFunction_GET_FUNCTION(callable)(PyCFunction_GET_SELF(callable), NULL);
    }
    return PyObject_CallNoArgs(callable);
}

static PyObject *call_registers(PyObject *callable, PyObject **registers, Register *numbers,
                                Py_ssize_t count) {
    if (count < 1) return PyObject_CallNoArgs(callable);
    PyObject *few[SMALL];
    PyObject **arguments = count <= SMALL ? few : PyMem_New(PyObject *, count);
    if (!arguments) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) arguments[i] = registers[numbers[i]];
    PyObject *result = PyObject_Vectorcall(callable, arguments, count, NULL);
    if (arguments != few) PyMem_Free(arguments);
    return result;
}

/* A new reference, or NULL (with or without an exception) if the path no longer exists. */
static inline Py_ALWAYS_INLINE PyObject *load(Instruction *instruction, PyObject **registers, Inputs *inputs) {
    PyObject *constant = instruction->constant; /* for those that have one */
    switch (instruction->operation) {
    case ARGUMENT: {
        Py_ssize_t index = PyLong_AsSsize_t(constant);
        return index >= 0 && index < inputs->count ? Py_NewRef(inputs->values[index]) : NULL;
    }
    case FUNCTION: return Py_NewRef(inputs->function);
    case CONSTANT: return Py_NewRef(constant);
    case WEAK: return PyWeakref_Check(constant) ? weak_target(constant) : NULL;
    case TYPE: return Py_NewRef(Py_TYPE(FIRST));
    case ITEM:
        return PyDict_Check(FIRST) ? load_from_dict(FIRST, SECOND, &instruction->place) : load_item(FIRST, SECOND);
    case FIELD: return load_field(FIRST, constant);
    case INSTANCE_DICT: return PyObject_GenericGetDict(FIRST, NULL);
    case CLASS_ATTRIBUTE: {
        if (!PyType_Check(FIRST)) return NULL;
        PyObject *found = _PyType_Lookup((PyTypeObject *)FIRST, constant);
        return Py_NewRef(found ? found : MISSING);
    }
    case LENGTH: return length_of(FIRST) < 0 ? NULL : PyLong_FromSsize_t(length_of(FIRST));
    default:
        if (instruction->count == 1) return call_without_arguments(FIRST);
        return call_registers(FIRST, registers, instruction->operands + 1, instruction->count - 1);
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
    if (instruction->count == 2) return FIRST != SECOND;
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
static inline Py_ALWAYS_INLINE int execute(Instruction *instruction, PyObject **own, PyObject **registers,
                                           Inputs *inputs) {
    int result;
    *own = NULL;
    switch (instruction->operation) {
    case SAME: result = FIRST == SECOND; break;
    case HAS_TYPE: result = (PyObject *)Py_TYPE(FIRST) == SECOND; break;
    case HAS_LENGTH: result = length_of(FIRST) == instruction->length; break;
    case DISTINCT: result = distinct(instruction, registers); break;
    case EQUAL: result = FIRST == instruction->constant ? 1 : equal(FIRST, instruction->constant); break;
    case TENSOR: result = tensor_matches(instruction->tensor, FIRST); break;
    default: result = (*own = load(instruction, registers, inputs)) != NULL;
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
    for (Instruction *next = entry->instructions; status == 1 && done < count; done++) {
        status = execute(next++, &registers[done], registers, &inputs);
    }
    *result = NULL;
    if (status == 1) {
        bool were_held = interrupts_held_by && interrupts_held_by == PyThread_get_thread_ident();
        *result = entry->rewritten == Py_None
                      ? Py_NewRef(RUN_UNCOMPILED)
                      : call_registers(entry->rewritten, registers, entry->outputs, entry->output_count);
        if (interrupts_held_by && !were_held) release_interrupts();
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
        int status = can_run ? execute(instruction, &registers[number], registers, &inputs) : 0;
        if (status == 0 && !(can_run && is_check)) continue;

        PyObject *key = status < 0 ? NULL : PyLong_FromSsize_t(number);
        PyObject *outcome = !is_check ? registers[number] : status ? Py_True : Py_False;
        if (!key || PyDict_SetItem(report, key, outcome) < 0) Py_CLEAR(report);
        Py_XDECREF(key);
        /* What lies behind an object of the wrong type must not be read. */
        if (status == 0 && instruction->operation == HAS_TYPE) Py_CLEAR(FIRST);
    }
    for (Py_ssize_t i = 0; registers && i < self->instruction_count; i++) Py_XDECREF(registers[i]);
    PyMem_Free(registers);
    return report;
}

/* Read a tuple of register numbers. Each must name a load among the first `limit` instructions. */
static Register *parse_registers(Entry *entry, PyObject *numbers, Py_ssize_t limit) {
    Register *parsed = PyMem_New(Register, PyTuple_GET_SIZE(numbers) + 1);
    if (!parsed) return (Register *)PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(numbers); i++) {
        Py_ssize_t number = PyLong_AsSsize_t(PyTuple_GET_ITEM(numbers, i));
        parsed[i] = (Register)number;
        if (number < 0 || number >= limit || entry->instructions[number].operation >= FIRST_CHECK) {
            PyErr_SetString(PyExc_ValueError, "an operand must be the number of an earlier load");
            PyMem_Free(parsed);
            return NULL;
        }
    }
    return parsed;
}

static bool parse_instruction(Entry *entry, Py_ssize_t number) {
    PyObject *item = PyTuple_GET_ITEM(entry->program, number), *numbers, *constant;
    const char *name;
    if (!PyArg_ParseTuple(item, "sO!O", &name, &PyTuple_Type, &numbers, &constant)) return false;
    int found = 0;
    while (found < OPERATION_COUNT && strcmp(name, operations[found].name) != 0) found++;
    Register count = (Register)PyTuple_GET_SIZE(numbers);
    bool lacks_a_name = (found == FIELD || found == CLASS_ATTRIBUTE) && !PyUnicode_CheckExact(constant);
    if (found == OPERATION_COUNT || lacks_a_name || count < operations[found].operand_count ||
        (count > operations[found].operand_count && !is_variadic(found))) {
        PyErr_Format(PyExc_ValueError, "bad guard instruction %R", item);
        return false;
    }
    Register *operands = parse_registers(entry, numbers, number);
    if (!operands) return false;
    Instruction *instruction = &entry->instructions[number];
    *instruction = (Instruction){found, count, count > 0 ? operands[0] : 0, count > 1 ? operands[1] : 0, {constant}};
    if (is_variadic(found)) {
        instruction->operands = operands;
        return true;
    }
    PyMem_Free(operands);
    if (found == HAS_LENGTH) {
        instruction->length = (Py_ssize_t)PyLong_AsSize_t(constant);
        return !PyErr_Occurred();
    }
    if (found == ITEM) instruction->place = UNKNOWN;
    return found != TENSOR || (instruction->tensor = tensor_spec_new(constant));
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
        Instruction *instruction = &self->instructions[i];
        if (is_variadic(instruction->operation)) PyMem_Free(instruction->operands);
        if (instruction->operation == TENSOR) PyMem_Free(instruction->tensor);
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
