/* Spans, ids and shapes, between Python and C. A negative number becomes one too large for any
 * region, so the library refuses it. */
#include "extension.h"

int as_address(PyObject *number, void *pointer) {
    *(void **)pointer = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

PyObject *tuple_of_integers(const int64_t *numbers, size_t count) {
    PyObject *tuple = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; tuple && i < count; i++) {
        PyObject *number = PyLong_FromLongLong(numbers[i]);
        if (!number || PyTuple_SetItem(tuple, (Py_ssize_t)i, number) < 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

static bool refuse(const char *what, Py_ssize_t width) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_TypeError) &&
        !PyErr_ExceptionMatches(PyExc_OverflowError))
        return false;
    PyErr_Format(PyExc_ValueError,
                 width == 1 ? "%s must be a flat sequence of 64-bit integers"
                            : "%s must be rows of three 64-bit integers: local offset, remote "
                              "offset and length",
                 what);
    return false;
}

static bool allocate(Py_ssize_t count, Py_ssize_t width, uint64_t **numbers, size_t *rows) {
    *numbers = PyMem_Calloc((size_t)count + 1, (size_t)width * sizeof **numbers);
    *rows = (size_t)count;
    if (!*numbers)
        PyErr_NoMemory();
    return *numbers != NULL;
}

static bool read_array(const Py_buffer *array, const char *what, Py_ssize_t width,
                       uint64_t **numbers, size_t *rows) {
    const char *format = array->format + (array->format[0] && strchr("@=<", array->format[0]));
    if (array->len == 0)
        return allocate(0, width, numbers, rows);
    if (!format[0] || format[1] || !strchr("bBhHiIlLqQnN", format[0]) ||
        (width == 1 ? array->ndim != 1 : array->ndim != 2 || array->shape[1] != width))
        return refuse(what, width);
    if (!allocate(array->shape[0], width, numbers, rows))
        return false;
    if (array->itemsize == 8 && PyBuffer_IsContiguous(array, 'C'))
        return memcpy(*numbers, array->buf, (size_t)array->len);
    /* An exporter may leave the strides out of a contiguous array, whatever was asked. */
    Py_ssize_t row_stride = array->strides ? array->strides[0] : width * array->itemsize;
    Py_ssize_t stride = array->strides ? array->strides[array->ndim - 1] : array->itemsize;
    uint64_t sign = format[0] >= 'a' ? (uint64_t)1 << (array->itemsize * 8 - 1) : 0;
    for (Py_ssize_t i = 0; i < array->shape[0] * width; i++) {
        uint64_t value = 0;
        memcpy(&value, (const char *)array->buf + i / width * row_stride + i % width * stride,
               (size_t)array->itemsize);
        (*numbers)[i] = (value ^ sign) - sign;
    }
    return true;
}

/* `items` is a tuple, which no __index__ method can change under us. */
static bool read_flat(PyObject *items, Py_ssize_t count, uint64_t *numbers) {
    if (!items || PyTuple_Size(items) != count)
        return false;
    for (Py_ssize_t i = 0; i < count; i++) {
        long long value = PyLong_AsLongLong(PyTuple_GetItem(items, i));
        if (value == -1 && PyErr_Occurred())
            return false;
        numbers[i] = (uint64_t)value;
    }
    return true;
}

static bool read_sequence(PyObject *source, const char *what, Py_ssize_t width, uint64_t **numbers,
                          size_t *rows) {
    PyObject *items = PySequence_Tuple(source);
    bool good = items && allocate(PyTuple_Size(items), width, numbers, rows);
    if (good && width == 1)
        good = read_flat(items, (Py_ssize_t)*rows, *numbers);
    for (Py_ssize_t i = 0; good && width > 1 && i < (Py_ssize_t)*rows; i++) {
        PyObject *row = PySequence_Tuple(PyTuple_GetItem(items, i));
        good = read_flat(row, width, *numbers + i * width);
        Py_XDECREF(row);
    }
    Py_XDECREF(items);
    return good || refuse(what, width);
}

bool read_integers(PyObject *source, const char *what, Py_ssize_t width, uint64_t **numbers,
                   size_t *rows) {
    if (!PyObject_CheckBuffer(source))
        return read_sequence(source, what, width, numbers, rows);
    Py_buffer array;
    if (PyObject_GetBuffer(source, &array, PyBUF_RECORDS_RO) < 0)
        return false;
    bool good = read_array(&array, what, width, numbers, rows);
    PyBuffer_Release(&array);
    return good;
}
