/* Elastic buffers. */
#include "extension.h"

_Static_assert(sizeof(carpool_range) == 2 * sizeof(uint64_t), "a row of integers is a range");

static PyObject *elastic_create(MODULE, PyObject *arguments) {
    carpool_buffer_options common;
    uint64_t size = 0, minimum = 0, page_size = 0;
    if (!PyArg_ParseTuple(arguments, "KO&KK", &size, as_buffer_options, &common, &minimum,
                          &page_size))
        return NULL;
    carpool_elastic_options options = {sizeof options, common.device, common.timeout,
                                       common.group,   common.tag,    common.on_sleep,
                                       minimum,        page_size};
    blocking call;
    carpool_buffer *buffer = NULL;
    int status = BLOCKING(&call, carpool_elastic_create(size, &options, &buffer));
    return buffer_wrap(status, buffer);
}

/* Without a `room`, it decommits. */
static PyObject *elastic_change(MODULE, PyObject *arguments) {
    carpool_buffer *buffer = NULL;
    PyObject *given = NULL;
    carpool_commit_options options = {.struct_size = sizeof options};
    int room = -1, status = 0;
    uint64_t *numbers = NULL;
    size_t count = 0;
    if (PyArg_ParseTuple(arguments, "O&Od|i", as_buffer, &buffer, &given, &options.timeout,
                         &room) &&
        read_integers(given, "the ranges", 2, &numbers, &count)) {
        const carpool_range *ranges = (const carpool_range *)numbers;
        options.room = (carpool_room)room;
        blocking call;
        status = BLOCKING(
            &call, room < 0 ? carpool_elastic_decommit(buffer, ranges, count, options.timeout)
                            : carpool_elastic_commit(buffer, ranges, count, &options));
    }
    PyMem_Free(numbers);
    return none_or_raise(status);
}

static PyObject *elastic_set_minimum(MODULE, PyObject *arguments) {
    carpool_buffer *buffer = NULL;
    uint64_t minimum = 0;
    carpool_commit_options options = {.struct_size = sizeof options};
    blocking call;
    if (!PyArg_ParseTuple(arguments, "O&Kd", as_buffer, &buffer, &minimum, &options.timeout))
        return NULL;
    return none_or_raise(BLOCKING(&call, carpool_elastic_set_minimum(buffer, minimum, &options)));
}

static PyObject *elastic_sizes(MODULE, PyObject *object) {
    carpool_buffer *buffer = NULL;
    return as_buffer(object, &buffer)
               ? Py_BuildValue("KKK", carpool_elastic_page_size(buffer),
                               carpool_elastic_committed(buffer), carpool_elastic_minimum(buffer))
               : NULL;
}

static PyObject *elastic_wanted(MODULE, PyObject *object) {
    carpool_buffer *buffer = NULL;
    return as_buffer(object, &buffer) ? PyLong_FromUnsignedLongLong(carpool_elastic_wanted(buffer))
                                      : NULL;
}

static PyObject *elastic_wait(MODULE, PyObject *arguments) {
    carpool_buffer *buffer = NULL;
    double timeout = 0;
    blocking call;
    if (!PyArg_ParseTuple(arguments, "O&d", as_buffer, &buffer, &timeout))
        return NULL;
    return none_or_raise(BLOCKING(&call, carpool_elastic_wait(buffer, timeout)));
}

PyMethodDef elastic_methods[] = {{"elastic_create", elastic_create, METH_VARARGS, NULL},
                                 {"elastic_change", elastic_change, METH_VARARGS, NULL},
                                 {"elastic_set_minimum", elastic_set_minimum, METH_VARARGS, NULL},
                                 {"elastic_sizes", elastic_sizes, METH_O, NULL},
                                 {"elastic_wanted", elastic_wanted, METH_O, NULL},
                                 {"elastic_wait", elastic_wait, METH_VARARGS, NULL},
                                 {0}};
