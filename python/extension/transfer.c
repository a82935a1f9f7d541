/* Engines, peers, regions and requests. */
#include "extension.h"

#include <errno.h>

HANDLE_KIND(engine)
HANDLE_KIND(peer)
HANDLE_KIND(remote)
HANDLE_KIND(request)

/* If this fails, a stopped peer may yet write to the memory, so the handle never frees its owner.
 */
static int close_region(void *region) {
    return carpool_region_close(region);
}

HANDLE_CONVERTER(region)

static PyObject *engine_create(MODULE, PyObject *arguments) {
    carpool_engine_options options = {.struct_size = sizeof options};
    if (!PyArg_ParseTuple(arguments, "zzI", &options.listen, &options.advertise, &options.threads))
        return NULL;
    blocking call;
    carpool_engine *engine = NULL;
    int status = WITHOUT_GIL(&call, carpool_engine_create(&options, &engine));
    PyObject *wrapped = handle_wrap(status, engine, close_engine, NULL);
    return wrapped ? Py_BuildValue("Ns", wrapped, carpool_engine_address(engine)) : NULL;
}

static PyObject *engine_shutdown(MODULE, PyObject *arguments) {
    carpool_engine *engine = NULL;
    double timeout = 0;
    blocking call;
    if (!PyArg_ParseTuple(arguments, "O&d", as_engine, &engine, &timeout))
        return NULL;
    return none_or_raise(BLOCKING(&call, carpool_engine_shutdown(engine, timeout)));
}

static PyObject *wrap_peer(int status, carpool_peer *peer) {
    PyObject *wrapped = handle_wrap(status, peer, close_peer, NULL);
    return wrapped ? Py_BuildValue("NsK", wrapped, carpool_peer_address(peer),
                                   carpool_peer_incarnation(peer))
                   : NULL;
}

static PyObject *peer_connect(MODULE, PyObject *arguments) {
    carpool_engine *engine = NULL;
    const char *address = NULL;
    carpool_peer_options options = {.struct_size = sizeof options};
    if (!PyArg_ParseTuple(arguments, "O&szd", as_engine, &engine, &address, &options.transport,
                          &options.timeout))
        return NULL;
    blocking call;
    carpool_peer *peer = NULL;
    int status = BLOCKING(&call, carpool_peer_connect(engine, address, &options, &peer));
    return wrap_peer(status, peer);
}

static PyObject *peer_disconnect(MODULE, PyObject *object) {
    carpool_peer *peer = NULL;
    blocking call;
    if (!as_peer(object, &peer))
        return NULL;
    return none_or_raise(WITHOUT_GIL(&call, (carpool_peer_disconnect(peer), 0)));
}

static PyObject *notification_receive(MODULE, PyObject *arguments) {
    carpool_engine *engine = NULL;
    double timeout = 0;
    if (!PyArg_ParseTuple(arguments, "O&d", as_engine, &engine, &timeout))
        return NULL;
    blocking call;
    carpool_notification *received = NULL;
    int status = BLOCKING(&call, carpool_notification_receive(engine, timeout, &received));
    if (status != 0)
        return none_or_raise(status == -ETIMEDOUT ? 0 : status);
    PyObject *result = Py_BuildValue("y#N", received->data, (Py_ssize_t)received->size,
                                     wrap_peer(0, received->peer));
    received->peer = NULL;
    carpool_notification_close(received);
    return result;
}

static PyObject *region_register(MODULE, PyObject *arguments) {
    carpool_engine *engine = NULL;
    PyObject *owner = NULL;
    void *address = NULL;
    uint64_t size = 0;
    int writable = 0, read_only = 0;
    carpool_region_options options = {.struct_size = sizeof options};
    if (!PyArg_ParseTuple(arguments, "O&OO&Kzpp", as_engine, &engine, &owner, as_address, &address,
                          &size, &options.name, &writable, &read_only))
        return NULL;
    options.access = writable ? CARPOOL_READ_WRITE : CARPOOL_READ;
    options.read_only = read_only;
    blocking call;
    carpool_region *region = NULL;
    int status =
        WITHOUT_GIL(&call, carpool_region_register(engine, address, size, &options, &region));
    return handle_wrap(status, region, close_region, owner);
}

static PyObject *region_fence(MODULE, PyObject *arguments) {
    carpool_region *region = NULL;
    carpool_peer *peer = NULL;
    double timeout = 0;
    blocking call;
    if (!PyArg_ParseTuple(arguments, "O&d|O&", as_region, &region, &timeout, as_peer, &peer))
        return NULL;
    return none_or_raise(BLOCKING(&call, carpool_region_fence(region, peer, timeout)));
}

static PyObject *region_deregister(MODULE, PyObject *arguments) {
    carpool_region *region = NULL;
    double timeout = 0;
    if (!PyArg_ParseTuple(arguments, "O&d", as_region, &region, &timeout))
        return NULL;
    blocking call;
    int status = BLOCKING(&call, carpool_region_deregister(region, timeout));
    if (status == 0)
        Py_CLEAR(((handle *)PyTuple_GetItem(arguments, 0))->kept);
    return none_or_raise(status);
}

static PyObject *remote_open(MODULE, PyObject *arguments) {
    carpool_peer *peer = NULL;
    const char *name = NULL;
    double timeout = 0;
    if (!PyArg_ParseTuple(arguments, "O&sd", as_peer, &peer, &name, &timeout))
        return NULL;
    blocking call;
    carpool_remote *remote = NULL;
    int status = BLOCKING(&call, carpool_remote_open(peer, name, timeout, &remote));
    PyObject *wrapped = handle_wrap(status, remote, close_remote, NULL);
    if (!wrapped)
        return NULL;
    return Py_BuildValue("NKss", wrapped, carpool_remote_size(remote),
                         carpool_remote_access(remote) == CARPOOL_READ ? "r" : "rw",
                         carpool_remote_transport(remote));
}

/* From a tuple: the notification's bytes or None, and the deadline. */
static int as_request_options(PyObject *tuple, void *pointer) {
    carpool_request_options *options = pointer;
    *options = (carpool_request_options){.struct_size = sizeof *options};
    Py_ssize_t size = 0;
    int parsed = PyArg_ParseTuple(tuple, "z#d", &options->notify, &size, &options->deadline);
    options->notify_size = (size_t)size;
    return parsed;
}

static PyObject *post_notification(MODULE, PyObject *arguments) {
    carpool_peer *peer = NULL;
    carpool_request_options options;
    if (!PyArg_ParseTuple(arguments, "O&O&", as_peer, &peer, as_request_options, &options))
        return NULL;
    blocking call;
    carpool_request *request = NULL;
    int status = WITHOUT_GIL(&call, carpool_peer_notify(peer, &options, &request));
    return handle_wrap(status, request, close_request, NULL);
}

static PyObject *post_spans(MODULE, PyObject *arguments) {
    carpool_peer *peer = NULL;
    carpool_region *local = NULL;
    carpool_remote *remote = NULL;
    carpool_request_options options;
    carpool_request *request = NULL;
    PyObject *spans = NULL;
    uint64_t *numbers = NULL;
    size_t count = 0;
    int write = 0, status = -EINVAL;
    blocking call;
    if (PyArg_ParseTuple(arguments, "O&pO&O&OO&", as_peer, &peer, &write, as_region, &local,
                         as_remote, &remote, &spans, as_request_options, &options) &&
        read_integers(spans, "spans", 3, &numbers, &count))
        status = WITHOUT_GIL(&call, (write ? carpool_peer_write : carpool_peer_read)(
                                        peer, local, remote, (const carpool_span *)numbers, count,
                                        &options, &request));
    PyMem_Free(numbers);
    return handle_wrap(status, request, close_request, NULL);
}

/* From a tuple of tuples: see Layer in _native.pyi. Free *layers with PyMem_Free(). */
static bool read_layers(PyObject *tuples, carpool_layer **layers) {
    Py_ssize_t count = PyTuple_Size(tuples);
    *layers = PyMem_Calloc((size_t)count + 1, sizeof **layers);
    if (!*layers)
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) {
        carpool_layer *layer = *layers + i;
        carpool_blocks *local = &layer->local_blocks, *remote = &layer->remote_blocks;
        if (!PyArg_ParseTuple(PyTuple_GetItem(tuples, i), "K(O&KKK)(O&KKK)", &layer->block_size,
                              as_region, &layer->local, &local->offset, &local->stride,
                              &local->count, as_remote, &layer->remote, &remote->offset,
                              &remote->stride, &remote->count))
            return false;
    }
    return true;
}

static PyObject *post_blocks(MODULE, PyObject *arguments) {
    carpool_peer *peer = NULL;
    carpool_request_options options;
    carpool_request *request = NULL;
    PyObject *tuples = NULL, *local = NULL, *remote = NULL;
    carpool_layer *layers = NULL;
    uint64_t *local_ids = NULL, *remote_ids = NULL;
    size_t count = 0, remote_count = 0;
    int write = 0, status = -EINVAL;
    bool good = PyArg_ParseTuple(arguments, "O&pO!OOO&", as_peer, &peer, &write, &PyTuple_Type,
                                 &tuples, &local, &remote, as_request_options, &options) &&
                read_layers(tuples, &layers) &&
                read_integers(local, "the local block ids", 1, &local_ids, &count) &&
                read_integers(remote, "the remote block ids", 1, &remote_ids, &remote_count);
    if (good && count != remote_count) {
        PyErr_Format(PyExc_ValueError, "there are %zu local block ids, but %zu remote ones", count,
                     remote_count);
    } else if (good) {
        blocking call;
        size_t layer_count = (size_t)PyTuple_Size(tuples);
        status = WITHOUT_GIL(&call, (write ? carpool_peer_write_blocks : carpool_peer_read_blocks)(
                                        peer, layers, layer_count, local_ids, remote_ids, count,
                                        &options, &request));
    }
    PyMem_Free(layers);
    PyMem_Free(local_ids);
    PyMem_Free(remote_ids);
    return handle_wrap(status, request, close_request, NULL);
}

static PyObject *request_wait(MODULE, PyObject *arguments) {
    carpool_request *request = NULL;
    double timeout = 0;
    if (!PyArg_ParseTuple(arguments, "O&d", as_request, &request, &timeout))
        return NULL;
    blocking call;
    return none_or_raise(carpool_request_done(request)
                             ? carpool_request_wait(request, 0)
                             : BLOCKING(&call, carpool_request_wait(request, timeout)));
}

static PyObject *request_done(MODULE, PyObject *object) {
    carpool_request *request = NULL;
    return as_request(object, &request) ? PyBool_FromLong(carpool_request_done(request)) : NULL;
}

static PyObject *request_cancel(MODULE, PyObject *object) {
    carpool_request *request = NULL;
    blocking call;
    if (!as_request(object, &request))
        return NULL;
    return none_or_raise(WITHOUT_GIL(&call, (carpool_request_cancel(request), 0)));
}

PyMethodDef transfer_methods[] = {
    {"engine_create", engine_create, METH_VARARGS, NULL},
    {"engine_shutdown", engine_shutdown, METH_VARARGS, NULL},
    {"peer_connect", peer_connect, METH_VARARGS, NULL},
    {"peer_disconnect", peer_disconnect, METH_O, NULL},
    {"notification_receive", notification_receive, METH_VARARGS, NULL},
    {"region_register", region_register, METH_VARARGS, NULL},
    {"region_fence", region_fence, METH_VARARGS, NULL},
    {"region_deregister", region_deregister, METH_VARARGS, NULL},
    {"remote_open", remote_open, METH_VARARGS, NULL},
    {"post_notification", post_notification, METH_VARARGS, NULL},
    {"post_spans", post_spans, METH_VARARGS, NULL},
    {"post_blocks", post_blocks, METH_VARARGS, NULL},
    {"request_wait", request_wait, METH_VARARGS, NULL},
    {"request_done", request_done, METH_O, NULL},
    {"request_cancel", request_cancel, METH_O, NULL},
    {0}};
