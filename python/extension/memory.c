/* Buffers and segments. */
#include "extension.h"

#include "base/file.h"
#include "formats/checkpoint.h"
#include "loader/loader.h"

HANDLE_KIND(segment)

static int close_buffer(void *pointer) {
    carpool_buffer_close(pointer);
    return 0;
}

int as_buffer(PyObject *object, void *pointer) {
    return handle_unwrap(object, close_buffer, pointer);
}

PyObject *buffer_wrap(int status, carpool_buffer *buffer) {
    PyObject *wrapped = handle_wrap(status, buffer, close_buffer, NULL);
    return wrapped ? Py_BuildValue("NsK", wrapped, carpool_buffer_device(buffer),
                                   (uintptr_t)carpool_buffer_address(buffer))
                   : NULL;
}

/* From a tuple: see SegmentOptions in _native.pyi. */
static int as_segment_options(PyObject *tuple, void *pointer) {
    carpool_segment_options *options = pointer;
    *options = (carpool_segment_options){.struct_size = sizeof *options};
    int access = 0, replace = 0, sleeps = 0;
    int parsed = PyArg_ParseTuple(tuple, "zzdKiIpO&zp", &options->device, &options->key,
                                  &options->timeout, &options->newer_than, &access, &options->mode,
                                  &replace, as_group, &options->group, &options->tag, &sleeps);
    options->sleeps = sleeps;
    options->access = (carpool_access)access;
    options->replace = replace;
    return parsed;
}

int as_buffer_options(PyObject *tuple, void *pointer) {
    carpool_buffer_options *options = pointer;
    *options = (carpool_buffer_options){.struct_size = sizeof *options};
    int on_sleep = 0;
    int parsed = PyArg_ParseTuple(tuple, "O&zzi", as_group, &options->group, &options->device,
                                  &options->tag, &on_sleep);
    options->on_sleep = (carpool_on_sleep)on_sleep;
    return parsed;
}

static PyObject *buffer_check(MODULE, PyObject *tuple) {
    carpool_buffer_options options;
    blocking call;
    return as_buffer_options(tuple, &options)
               ? none_or_raise(WITHOUT_GIL(&call, carpool_private_buffer_check(&options)))
               : NULL;
}

static PyObject *buffer_alloc(MODULE, PyObject *arguments) {
    carpool_buffer_options options;
    uint64_t size = 0;
    if (!PyArg_ParseTuple(arguments, "KO&", &size, as_buffer_options, &options))
        return NULL;
    blocking call;
    carpool_buffer *buffer = NULL;
    int status = BLOCKING(&call, carpool_buffer_alloc(size, &options, &buffer));
    return buffer_wrap(status, buffer);
}

static PyObject *buffer_asleep(MODULE, PyObject *object) {
    carpool_buffer *buffer = NULL;
    return as_buffer(object, &buffer) ? PyBool_FromLong(carpool_buffer_asleep(buffer)) : NULL;
}

static PyObject *buffer_address(MODULE, PyObject *object) {
    carpool_buffer *buffer = NULL;
    return as_buffer(object, &buffer) ? PyLong_FromVoidPtr(carpool_buffer_address(buffer)) : NULL;
}

static PyObject *segment_open(MODULE, PyObject *arguments) {
    const char *name = NULL;
    carpool_segment_options options;
    int claim = 0;
    if (!PyArg_ParseTuple(arguments, "sO&p", &name, as_segment_options, &options, &claim))
        return NULL;
    blocking call;
    carpool_segment *segment = NULL;
    int status = BLOCKING(
        &call, (claim ? carpool_segment_claim : carpool_segment_open)(name, &options, &segment));
    return handle_wrap(status, segment, close_segment, NULL);
}

static PyObject *segment_create(MODULE, PyObject *arguments) {
    const char *name = NULL;
    uint64_t size = 0;
    carpool_segment_options options;
    if (!PyArg_ParseTuple(arguments, "sKO&", &name, &size, as_segment_options, &options))
        return NULL;
    blocking call;
    carpool_segment *draft = NULL;
    int status = BLOCKING(&call, carpool_segment_create(name, size, &options, &draft));
    return handle_wrap(status, draft, close_segment, NULL);
}

static PyObject *segment_load(MODULE, PyObject *arguments) {
    const char *name = NULL, *path = NULL;
    carpool_segment_options options;
    int progress = 0;
    if (!PyArg_ParseTuple(arguments, "syO&p", &name, &path, as_segment_options, &options,
                          &progress))
        return NULL;
    blocking call;
    carpool_segment *segment = NULL;
    bool loaded = false;
    char expanded[PATH_MAX], remark[ERROR_CAPACITY] = "";
    path = path_expand(path, expanded);
    int status = BLOCKING(&call, loader_load(name, path, &options, progress, &segment, &loaded));
    PyObject *wrapped = handle_wrap(status, segment, close_segment, NULL);
    if (!wrapped)
        return NULL;
    if (loaded)
        checkpoint_remark(path, remark);
    return Py_BuildValue("NNs", wrapped,
                         PyBool_FromLong(loaded && loader_took_bytes(segment, path)), remark);
}

static PyObject *segment_reserve(MODULE, PyObject *arguments) {
    carpool_segment *draft = NULL;
    uint64_t size = 0;
    blocking call;
    if (!PyArg_ParseTuple(arguments, "O&K", as_segment, &draft, &size))
        return NULL;
    return none_or_raise(BLOCKING(&call, carpool_segment_reserve(draft, size)));
}

static PyObject *segment_publish(MODULE, PyObject *arguments) {
    carpool_segment *draft = NULL;
    int writable = 0;
    blocking call;
    if (!PyArg_ParseTuple(arguments, "O&p", as_segment, &draft, &writable))
        return NULL;
    return none_or_raise(BLOCKING(&call, carpool_segment_publish(draft, writable)));
}

static PyObject *segment_refresh(MODULE, PyObject *arguments) {
    carpool_segment *segment = NULL;
    double timeout = 0;
    blocking call;
    if (!PyArg_ParseTuple(arguments, "O&d", as_segment, &segment, &timeout))
        return NULL;
    return none_or_raise(BLOCKING(&call, carpool_segment_refresh(segment, timeout)));
}

static PyObject *segment_asleep(MODULE, PyObject *object) {
    carpool_segment *segment = NULL;
    return as_segment(object, &segment) ? PyBool_FromLong(carpool_segment_asleep(segment)) : NULL;
}

static PyObject *segment_trusted(MODULE, PyObject *object) {
    carpool_segment *segment = NULL;
    return as_segment(object, &segment)
               ? PyBool_FromLong(carpool_private_segment_is_trusted(segment))
               : NULL;
}

static PyObject *segment_abandon(MODULE, PyObject *object) {
    carpool_segment *segment = NULL;
    blocking call;
    if (as_segment(object, &segment))
        WITHOUT_GIL(&call, carpool_private_abandon_draft(segment));
    return none_or_raise(0);
}

static PyObject *segment_peek(MODULE, PyObject *arguments) {
    const char *name = NULL, *device = NULL;
    if (!PyArg_ParseTuple(arguments, "sz", &name, &device))
        return NULL;
    blocking call;
    carpool_segment *segment = NULL;
    int status = BLOCKING(&call, carpool_private_segment_peek(name, device, &segment));
    return handle_wrap(status, segment, close_segment, NULL);
}

static PyObject *segment_remove(MODULE, PyObject *arguments) {
    const char *name = NULL, *device = NULL;
    blocking call;
    if (!PyArg_ParseTuple(arguments, "sz", &name, &device))
        return NULL;
    return none_or_raise(BLOCKING(&call, carpool_segment_remove(name, device)));
}

static PyObject *segment_address(MODULE, PyObject *arguments) {
    carpool_segment *segment = NULL;
    int scratch = 0;
    if (!PyArg_ParseTuple(arguments, "O&p", as_segment, &segment, &scratch))
        return NULL;
    void *address = carpool_segment_address(segment);
    int status = scratch && address ? carpool_private_scratch_view(segment, &address) : 0;
    return status < 0 ? none_or_raise(status) : PyLong_FromVoidPtr(address);
}

PyObject *segment_info_to_tuple(const carpool_segment_info *info) {
    return Py_BuildValue("sssKKIIIN", info->name, info->name_space, info->device, info->size,
                         info->version, info->owner, info->mode, info->attached,
                         PyBool_FromLong(info->writable));
}

static PyObject *segment_describe(MODULE, PyObject *object) {
    carpool_segment *segment = NULL;
    if (!as_segment(object, &segment))
        return NULL;
    const char *key = carpool_segment_key(segment); /* it may hold a path that is not UTF-8 */
    return Py_BuildValue("NN", segment_info_to_tuple(carpool_segment_describe(segment)),
                         key ? PyUnicode_DecodeFSDefault(key) : Py_NewRef(Py_None));
}

static PyObject *segment_tensors(MODULE, PyObject *object) {
    carpool_segment *segment = NULL;
    PyObject *list = as_segment(object, &segment) ? PyList_New(0) : NULL;
    for (size_t i = 0; list && carpool_segment_tensor(segment, i); i++) {
        const carpool_tensor *tensor = carpool_segment_tensor(segment, i);
        if (!list_take(list, Py_BuildValue("ssKKNN", tensor->name, tensor->dtype, tensor->offset,
                                           tensor->size,
                                           tuple_of_integers(tensor->shape, tensor->dimensions),
                                           tuple_of_integers(tensor->strides, tensor->dimensions))))
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *segment_metadata(MODULE, PyObject *object) {
    carpool_segment *segment = NULL;
    PyObject *list = as_segment(object, &segment) ? PyList_New(0) : NULL;
    for (size_t i = 0; list && carpool_segment_metadata(segment, i, NULL); i++) {
        const char *name = NULL, *value = carpool_segment_metadata(segment, i, &name);
        if (!list_take(list, Py_BuildValue("ss", name, value)))
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *segment_add_tensor(MODULE, PyObject *arguments) {
    carpool_segment *draft = NULL;
    carpool_tensor tensor = {.struct_size = sizeof tensor};
    PyObject *layout = NULL; /* the shape, and then the strides */
    uint64_t *numbers = NULL;
    size_t count = 0;
    int status = 0;
    if (PyArg_ParseTuple(arguments, "O&ssKO", as_segment, &draft, &tensor.name, &tensor.dtype,
                         &tensor.offset, &layout) &&
        read_integers(layout, "a shape", 1, &numbers, &count)) {
        tensor.dimensions = (uint32_t)(count / 2);
        tensor.shape = (const int64_t *)numbers;
        tensor.strides = tensor.shape + tensor.dimensions;
        status = carpool_segment_add_tensor(draft, &tensor);
    }
    PyMem_Free(numbers);
    return none_or_raise(status);
}

static PyObject *segment_add_metadata(MODULE, PyObject *arguments) {
    carpool_segment *draft = NULL;
    const char *name = NULL, *value = NULL;
    if (!PyArg_ParseTuple(arguments, "O&ss", as_segment, &draft, &name, &value))
        return NULL;
    return none_or_raise(carpool_segment_add_metadata(draft, name, value));
}

PyMethodDef memory_methods[] = {{"buffer_alloc", buffer_alloc, METH_VARARGS, NULL},
                                {"buffer_address", buffer_address, METH_O, NULL},
                                {"buffer_check", buffer_check, METH_O, NULL},
                                {"buffer_asleep", buffer_asleep, METH_O, NULL},
                                {"segment_asleep", segment_asleep, METH_O, NULL},
                                {"segment_trusted", segment_trusted, METH_O, NULL},
                                {"segment_refresh", segment_refresh, METH_VARARGS, NULL},
                                {"segment_open", segment_open, METH_VARARGS, NULL},
                                {"segment_create", segment_create, METH_VARARGS, NULL},
                                {"segment_load", segment_load, METH_VARARGS, NULL},
                                {"segment_reserve", segment_reserve, METH_VARARGS, NULL},
                                {"segment_publish", segment_publish, METH_VARARGS, NULL},
                                {"segment_abandon", segment_abandon, METH_O, NULL},
                                {"segment_peek", segment_peek, METH_VARARGS, NULL},
                                {"segment_remove", segment_remove, METH_VARARGS, NULL},
                                {"segment_address", segment_address, METH_VARARGS, NULL},
                                {"segment_describe", segment_describe, METH_O, NULL},
                                {"segment_tensors", segment_tensors, METH_O, NULL},
                                {"segment_metadata", segment_metadata, METH_O, NULL},
                                {"segment_add_tensor", segment_add_tensor, METH_VARARGS, NULL},
                                {"segment_add_metadata", segment_add_metadata, METH_VARARGS, NULL},
                                {0}};
