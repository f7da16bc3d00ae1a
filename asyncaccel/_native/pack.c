/* Flattens a kernel's arguments into a signature to look its code up by, and the words that the code reads. */
#include "binding.h"

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#include <numpy/arrayobject.h>
#include <string.h>

/* CUDA passes at most 4 KiB to a kernel; one limit keeps programs portable. */
#define MAX_WORDS 512
#define MAX_SIGNATURE 1024

enum { C_CONTIGUOUS = 1, F_CONTIGUOUS = 2, READ_ONLY = 4, UNALIGNED = 8 };

typedef struct {
    PyObject *describe;
    int word_count, signature_length;
    int64_t words[MAX_WORDS];
    PyObject *signature[MAX_SIGNATURE];
} packer;

int aa_pack_init(void) { return PyArray_ImportNumPyAPI(); }

static int too_many(void) {
    PyErr_Format(PyExc_ValueError, "a kernel's arguments may take %d bytes at most; put scalars into an array", MAX_WORDS * 8);
    return -1;
}

/* Takes over the reference to `entry`. */
static int add_entry(packer *packer, PyObject *entry) {
    if (!entry) return -1;
    if (packer->signature_length == MAX_SIGNATURE) {
        Py_DECREF(entry);
        return too_many();
    }
    packer->signature[packer->signature_length++] = entry;
    return 0;
}

static int add_type(packer *packer, PyObject *value) { return add_entry(packer, Py_NewRef((PyObject *)Py_TYPE(value))); }

static int add_bytes(packer *packer, const void *bytes, size_t size) {
    int words = (int)((size + 7) / 8);
    if (!words) return 0;
    if (packer->word_count + words > MAX_WORDS) return too_many();
    packer->words[packer->word_count + words - 1] = 0;
    memcpy(packer->words + packer->word_count, bytes, size);
    packer->word_count += words;
    return 0;
}

static int add_word(packer *packer, int64_t word) { return add_bytes(packer, &word, sizeof word); }

static int add_integer(packer *packer, PyObject *value) {
    int overflow;
    int64_t word = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow) PyErr_Format(PyExc_ValueError, "the argument %R does not fit in an int64; pass a float or a numpy.uint64", value);
    return word == -1 && PyErr_Occurred() ? -1 : add_word(packer, word);
}

static int add_integers(packer *packer, PyObject *tuple) {
    for (Py_ssize_t k = 0; k < PyTuple_Size(tuple); k++)
        if (add_integer(packer, PyTuple_GetItem(tuple, k))) return -1;
    return 0;
}

static int add_numpy_array(packer *packer, PyArrayObject *array) {
    int ndim = PyArray_NDIM(array);
    long flags = (PyArray_IS_C_CONTIGUOUS(array) ? C_CONTIGUOUS : 0) | (PyArray_IS_F_CONTIGUOUS(array) ? F_CONTIGUOUS : 0) |
                 (PyArray_ISWRITEABLE(array) ? 0 : READ_ONLY) | (PyArray_ISALIGNED(array) ? 0 : UNALIGNED);
    _Static_assert(sizeof(npy_intp) == sizeof(int64_t), "asyncaccel needs a 64-bit platform");
    return add_entry(packer, Py_NewRef((PyObject *)PyArray_DESCR(array))) || add_entry(packer, PyLong_FromLong(ndim)) ||
           add_entry(packer, PyLong_FromLong(flags)) || add_word(packer, (int64_t)(intptr_t)PyArray_DATA(array)) ||
           add_bytes(packer, PyArray_DIMS(array), 8 * (size_t)ndim) || add_bytes(packer, PyArray_STRIDES(array), 8 * (size_t)ndim);
}

static int add_described_array(packer *packer, PyObject *array) {
    PyObject *dtype, *flags, *pointer, *shape, *strides;
    PyObject *parts = PyObject_CallFunctionObjArgs(packer->describe, array, NULL);
    if (!parts) return -1;
    int failed = !PyArg_ParseTuple(parts, "OOOO!O!", &dtype, &flags, &pointer, &PyTuple_Type, &shape, &PyTuple_Type, &strides) ||
                 add_entry(packer, Py_NewRef(dtype)) || add_entry(packer, PyLong_FromSsize_t(PyTuple_Size(shape))) ||
                 add_entry(packer, Py_NewRef(flags)) || add_integer(packer, pointer) || add_integers(packer, shape) ||
                 add_integers(packer, strides);
    Py_DECREF(parts);
    return failed;
}

static int add_numpy_scalar(packer *packer, PyObject *value) {
    _Alignas(16) char bytes[32];
    PyArray_Descr *dtype = PyArray_DescrFromScalar(value);
    if (!dtype) return -1;
    size_t size = (size_t)PyDataType_ELSIZE(dtype);
    Py_DECREF(dtype);
    PyArray_ScalarAsCtype(value, bytes);
    return add_type(packer, value) || add_bytes(packer, bytes, size);
}

static int add_items(packer *packer, PyObject *tuple);

static int add_value(packer *packer, PyObject *value) {
    if (PyArray_CheckExact(value) && !packer->describe) return add_numpy_array(packer, (PyArrayObject *)value);
    if (PyLong_Check(value)) {
        PyTypeObject *type = PyBool_Check(value) ? &PyBool_Type : &PyLong_Type;
        return add_entry(packer, Py_NewRef((PyObject *)type)) || add_integer(packer, value);
    }
    if (PyFloat_CheckExact(value)) return add_type(packer, value) || add_bytes(packer, &(double){PyFloat_AsDouble(value)}, 8);
    if (PyTuple_Check(value))
        return add_type(packer, value) || add_entry(packer, PyLong_FromSsize_t(PyTuple_Size(value))) || add_items(packer, value);
    if (value == Py_None) return add_type(packer, value);
    if (PyArray_IsScalar(value, Number) || PyArray_IsScalar(value, Bool)) return add_numpy_scalar(packer, value);
    if (PyComplex_CheckExact(value)) {
        double parts[] = {PyComplex_RealAsDouble(value), PyComplex_ImagAsDouble(value)};
        return add_type(packer, value) || add_bytes(packer, parts, sizeof parts);
    }
    if (packer->describe) return add_described_array(packer, value);
    if (PyArray_Check(value)) return add_numpy_array(packer, (PyArrayObject *)value);
    PyErr_SetString(PyExc_LookupError, "neither a scalar, a NumPy array nor a tuple");
    return -1;
}

static int add_items(packer *packer, PyObject *tuple) {
    for (Py_ssize_t k = 0, size = PyTuple_Size(tuple); k < size; k++)
        if (add_value(packer, PyTuple_GetItem(tuple, k))) return -1;
    return 0;
}

/* The `leading` words come first, and leave no trace in the signature. */
bool aa_pack_after(const int64_t *leading, int leading_count, PyObject *values, PyObject *describe, PyObject **signature,
                   PyObject **words) {
    packer packer;
    packer.describe = describe;
    packer.word_count = packer.signature_length = 0;
    add_bytes(&packer, leading, 8 * (size_t)leading_count);
    *signature = add_items(&packer, values) ? NULL : PyTuple_New(packer.signature_length);
    for (int k = 0; k < packer.signature_length; k++) {
        if (*signature) PyTuple_SetItem(*signature, k, packer.signature[k]);
        else Py_DECREF(packer.signature[k]);
    }
    *words = *signature ? PyBytes_FromStringAndSize((const char *)packer.words, 8 * (Py_ssize_t)packer.word_count) : NULL;
    if (!*words) Py_CLEAR(*signature);
    return *words != NULL;
}

PyObject *aa_pack(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (count < 1 || count > 2 || !PyTuple_Check(args[0])) return PyErr_Format(PyExc_TypeError, "expected pack(tuple, describe=None)");
    PyObject *signature, *words;
    if (!aa_pack_after(NULL, 0, args[0], count == 2 && args[1] != Py_None ? args[1] : NULL, &signature, &words)) return NULL;
    PyObject *result = PyTuple_Pack(2, signature, words);
    Py_DECREF(signature);
    Py_DECREF(words);
    return result;
}

PyObject *aa_address(PyObject *module, PyObject *array) {
    (void)module;
    if (!PyArray_Check(array)) return PyErr_Format(PyExc_TypeError, "expected a NumPy array");
    return PyLong_FromVoidPtr(PyArray_DATA((PyArrayObject *)array));
}
