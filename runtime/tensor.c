/* The guard on a tensor's dtype, device, sizes, strides and requires_grad.
 *
 * We are not linked against libtorch. But torch exports a C function that describes a tensor in
 * the DLPack format, five times faster than reading its attributes. DLPack knows nothing of
 * subclasses, or of a tensor that is only lazily negated, conjugated or zero: an earlier guard
 * checks the exact type, and we ask about the rest.
 */
#include "runtime.h"

/* The parts of DLPack 1.x that we read. Its layout is fixed within a major version. */
typedef struct {
    void *data;
    int32_t device[2];
    int32_t ndim;
    uint8_t dtype[4];
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DLTensor;

typedef struct {
    uint32_t major, minor;
    void *previous, *allocate, *to_managed, *from_managed;
    int (*describe)(void *tensor, DLTensor *out);
} DLPackExchange;

#define ANY (-1) /* a symbolic size or stride, which other guards look after */

struct TensorSpec {
    PyObject *dtype, *device, *requires_grad; /* borrowed from the entry's program */
    bool has_codes; /* whether `codes` holds DLPack's spelling of that dtype and device yet */
    DLTensor codes;
    Py_ssize_t ndim;
    int64_t numbers[]; /* the sizes, then the strides */
};

#define DLPACK_COMPLEX 5

static PyObject *dtype_name, *device_name, *size_name, *stride_name;

/* Descriptors of torch's C base class. No attribute of a tensor's own can hide them. */
static PyTypeObject *tensor_base;
static PyObject *requires_grad, *is_neg, *is_conj, *is_zero, *has_names;
static int (*describe)(void *, DLTensor *);

static PyObject *descriptor(const char *name, PyTypeObject *kind) {
    PyObject *found = PyDict_GetItemString(tensor_base->tp_dict, name);
    if (found && Py_IS_TYPE(found, kind)) return Py_NewRef(found);
    return PyErr_Format(PyExc_ImportError, "minidynamo needs torch._C.TensorBase.%s, written in C", name);
}

/* Takes torch._C.TensorBase, and the capsule with DLPack's functions or else None. */
PyObject *set_tensor_type(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule, *base;
    if (!PyArg_ParseTuple(args, "O!O", &PyType_Type, &base, &capsule)) return NULL;
    tensor_base = (PyTypeObject *)Py_NewRef(base);
    bool knows_names = PyDict_GetItemString(tensor_base->tp_dict, "has_names");
    if (!(dtype_name = PyUnicode_InternFromString("dtype")) || !(device_name = PyUnicode_InternFromString("device")) ||
        !(size_name = PyUnicode_InternFromString("size")) || !(stride_name = PyUnicode_InternFromString("stride")) ||
        !(requires_grad = descriptor("requires_grad", &PyGetSetDescr_Type)) ||
        !(is_neg = descriptor("is_neg", &PyMethodDescr_Type)) ||
        !(is_conj = descriptor("is_conj", &PyMethodDescr_Type)) ||
        !(is_zero = descriptor("_is_zerotensor", &PyMethodDescr_Type)) ||
        (knows_names && !(has_names = descriptor("has_names", &PyMethodDescr_Type)))) {
        tensor_base = NULL;
        return NULL;
    }
    bool is_valid = PyCapsule_IsValid(capsule, "dlpack_exchange_api");
    DLPackExchange *exchange = is_valid ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    describe = exchange && exchange->major == 1 ? exchange->describe : NULL;
    return PyBool_FromLong(describe != NULL);
}

/* `description` is (dtype, device, requires_grad, sizes, strides), with None for ANY. */
TensorSpec *tensor_spec_new(PyObject *description) {
    PyObject *dtype, *device, *wants_grad, *sizes, *strides;
    if (!PyArg_ParseTuple(description, "OOOO!O!", &dtype, &device, &wants_grad, &PyTuple_Type,
                          &sizes, &PyTuple_Type, &strides)) {
        return NULL;
    }
    Py_ssize_t ndim = PyTuple_GET_SIZE(sizes);
    TensorSpec *spec = PyMem_Calloc(1, sizeof(TensorSpec) + 2 * ndim * sizeof(int64_t));
    if (!spec) return (TensorSpec *)PyErr_NoMemory();
    spec->dtype = dtype, spec->device = device, spec->requires_grad = wants_grad, spec->ndim = ndim;
    for (Py_ssize_t i = 0; i < 2 * ndim && !PyErr_Occurred(); i++) {
        PyObject *number = i < ndim ? PyTuple_GetItem(sizes, i) : PyTuple_GetItem(strides, i - ndim);
        if (number) spec->numbers[i] = number == Py_None ? ANY : PyLong_AsLongLong(number);
    }
    if (!PyErr_Occurred()) return spec;
    PyMem_Free(spec);
    return NULL;
}

/* These two take over the reference to `actual`. */
static bool equals(PyObject *actual, PyObject *expected) {
    bool result = actual == expected || (actual && PyObject_RichCompareBool(actual, expected, Py_EQ) == 1);
    Py_XDECREF(actual);
    return result;
}

static bool tuple_matches(PyObject *actual, int64_t *expected, Py_ssize_t count) {
    bool result = actual && PyTuple_Check(actual) && PyTuple_GET_SIZE(actual) == count;
    for (Py_ssize_t i = 0; result && i < count; i++) {
        result = expected[i] == ANY || expected[i] == PyLong_AsLongLong(PyTuple_GET_ITEM(actual, i));
    }
    Py_XDECREF(actual);
    return result;
}

static bool attributes_match(TensorSpec *spec, PyObject *tensor) {
    return equals(PyObject_GetAttr(tensor, dtype_name), spec->dtype) &&
           equals(PyObject_GetAttr(tensor, device_name), spec->device) &&
           tuple_matches(PyObject_CallMethodNoArgs(tensor, size_name), spec->numbers, spec->ndim) &&
           tuple_matches(PyObject_CallMethodNoArgs(tensor, stride_name), spec->numbers + spec->ndim, spec->ndim);
}

static bool description_matches(TensorSpec *spec, DLTensor *actual) {
    bool result = actual->ndim == spec->ndim &&
                  memcmp(actual->dtype, spec->codes.dtype, sizeof actual->dtype) == 0 &&
                  memcmp(actual->device, spec->codes.device, sizeof actual->device) == 0;
    for (Py_ssize_t i = 0; result && i < spec->ndim; i++) {
        int64_t size = spec->numbers[i], stride = spec->numbers[spec->ndim + i];
        result = (size == ANY || size == actual->shape[i]) && (stride == ANY || stride == actual->strides[i]);
    }
    return result;
}

static bool answers_no(PyObject *method, PyObject *tensor) {
    PyMethodDef *definition = ((PyMethodDescrObject *)method)->d_method;
    bool is_direct = definition->ml_flags == METH_NOARGS;
    return equals(is_direct ? definition->ml_meth(tensor, NULL) : PyObject_CallOneArg(method, tensor), Py_False);
}

/* Returns 0, perhaps with an exception set, if the tensor does not match. */
int tensor_matches(TensorSpec *spec, PyObject *tensor) {
    if (!tensor_base || !PyObject_TypeCheck(tensor, tensor_base)) return 0;
    DLTensor actual = {.dtype = {DLPACK_COMPLEX}}; /* Without a description, ask about everything. */
    /* `describe` raises on sparse, meta and vmapped tensors, and on dtypes that DLPack lacks. */
    bool has_description = describe && describe(tensor, &actual) == 0;
    if (!has_description) PyErr_Clear();
    bool is_described = has_description && spec->has_codes;
    if (is_described ? !description_matches(spec, &actual) : !attributes_match(spec, tensor)) return 0;
    /* torch gives its integers of 1 to 7 bits the codes of those of 8. */
    if (actual.dtype[1] == 8 && !equals(PyObject_GetAttr(tensor, dtype_name), spec->dtype)) return 0;
    if (has_description && !is_described) spec->codes = actual, spec->has_codes = true;

    PyGetSetDef *getter = ((PyGetSetDescrObject *)requires_grad)->d_getset;
    return equals(getter->get(tensor, getter->closure), spec->requires_grad) && answers_no(is_neg, tensor) &&
           (actual.dtype[0] != DLPACK_COMPLEX || answers_no(is_conj, tensor)) &&
           (actual.data || answers_no(is_zero, tensor)) && (!has_names || answers_no(has_names, tensor));
}
