/* The guard on a tensor's dtype, device, sizes, strides and requires_grad.
 *
 * We are not linked against libtorch. But torch exports a C function that describes a tensor in
 * the DLPack format, five times faster than reading its attributes. DLPack knows nothing of
 * subclasses or of the negative bit: an earlier guard checks the exact type, and we ask for the bit.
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

static PyObject *dtype_name, *device_name, *requires_grad_name, *is_neg_name, *size_name, *stride_name;
static int (*describe)(void *, DLTensor *);

static void find_exchange(PyObject *tensor) {
    static bool looked;
    if (looked) return;
    looked = true;
    PyObject *capsule = PyObject_GetAttrString((PyObject *)Py_TYPE(tensor), "__dlpack_c_exchange_api__");
    DLPackExchange *exchange = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    if (exchange && exchange->major == 1) describe = exchange->describe;
    Py_XDECREF(capsule);
    PyErr_Clear();
}

/* `description` is (dtype, device, requires_grad, sizes, strides), with None for ANY. */
TensorSpec *tensor_spec_new(PyObject *description) {
    PyObject *dtype, *device, *requires_grad, *sizes, *strides;
    if (!PyArg_ParseTuple(description, "OOOO!O!", &dtype, &device, &requires_grad, &PyTuple_Type,
                          &sizes, &PyTuple_Type, &strides)) {
        return NULL;
    }
    Py_ssize_t ndim = PyTuple_GET_SIZE(sizes);
    TensorSpec *spec = PyMem_Calloc(1, sizeof(TensorSpec) + 2 * ndim * sizeof(int64_t));
    if (!spec) return (TensorSpec *)PyErr_NoMemory();
    spec->dtype = dtype, spec->device = device, spec->requires_grad = requires_grad, spec->ndim = ndim;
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
    bool result = actual && PyObject_RichCompareBool(actual, expected, Py_EQ) == 1;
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

/* Returns 0, perhaps with an exception set, if the tensor does not match. */
int tensor_matches(TensorSpec *spec, PyObject *tensor) {
    DLTensor actual;
    find_exchange(tensor);
    /* `describe` raises on sparse, meta and vmapped tensors, none of which is ever traced. */
    if (describe && describe(tensor, &actual) != 0) return 0;
    if (spec->has_codes ? !description_matches(spec, &actual) : !attributes_match(spec, tensor)) return 0;
    if (describe && !spec->has_codes) spec->codes = actual, spec->has_codes = true;
    return equals(PyObject_GetAttr(tensor, requires_grad_name), spec->requires_grad) &&
           equals(PyObject_CallMethodNoArgs(tensor, is_neg_name), Py_False);
}

int tensor_init(void) {
    bool ok = (dtype_name = PyUnicode_InternFromString("dtype")) &&
              (device_name = PyUnicode_InternFromString("device")) &&
              (requires_grad_name = PyUnicode_InternFromString("requires_grad")) &&
              (is_neg_name = PyUnicode_InternFromString("is_neg")) &&
              (size_name = PyUnicode_InternFromString("size")) &&
              (stride_name = PyUnicode_InternFromString("stride"));
    return ok ? 0 : -1;
}
