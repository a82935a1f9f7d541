/* Engines, peers and regions. */
#include "transfer.h"

#include <errno.h>

HANDLE_KIND(engine)

#define SHARED_KIND(noun)                                                                          \
    int close_##noun(void *pointer) {                                                              \
        carpool_##noun##_close(pointer);                                                           \
        return 0;                                                                                  \
    }                                                                                              \
    int as_##noun(PyObject *object, void *pointer) {                                               \
        return handle_unwrap(object, close_##noun, pointer);                                       \
    }

SHARED_KIND(peer)
SHARED_KIND(remote)
SHARED_KIND(request)

/* If this fails, a stopped peer may yet write to the memory, so the handle never frees its owner.
 */
static int close_region(void *region) {
    return carpool_region_close(region);
}

int as_region(PyObject *object, void *pointer) {
    return handle_unwrap(object, close_region, pointer);
}

static PyObject *engine_create(MODULE, PyObject *arguments) {
    carpool_engine_options options = {.struct_size = sizeof options};
    int encrypt = 0;
    if (!PyArg_ParseTuple(arguments, "zzIdp", &options.listen, &options.advertise, &options.threads,
                          &options.peer_timeout, &encrypt))
        return NULL;
    options.encrypt = encrypt;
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

static PyObject *engine_fd(MODULE, PyObject *object) {
    carpool_engine *engine = NULL;
    int fd = -1;
    blocking call;
    if (!as_engine(object, &engine))
        return NULL;
    int status = WITHOUT_GIL(&call, carpool_engine_fd(engine, &fd));
    return status < 0 ? none_or_raise(status) : PyLong_FromLong(fd);
}

static PyObject *wrap_peer(int status, carpool_peer *peer) {
    PyObject *wrapped = handle_wrap(status, peer, close_peer, NULL);
    return wrapped ? Py_BuildValue("NsKN", wrapped, carpool_peer_address(peer),
                                   carpool_peer_incarnation(peer),
                                   PyBool_FromLong(carpool_peer_is_encrypted(peer)))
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

static PyObject *peer_connect_async(MODULE, PyObject *arguments) {
    carpool_engine *engine = NULL;
    const char *address = NULL;
    carpool_peer_options options = {.struct_size = sizeof options};
    if (!PyArg_ParseTuple(arguments, "O&szd", as_engine, &engine, &address, &options.transport,
                          &options.timeout))
        return NULL;
    blocking call;
    carpool_request *request = NULL;
    int status =
        WITHOUT_GIL(&call, carpool_peer_connect_async(engine, address, &options, &request));
    return handle_wrap(status, request, close_request, NULL);
}

static PyObject *request_peer(MODULE, PyObject *object) {
    carpool_request *request = NULL;
    carpool_peer *peer = NULL;
    blocking call;
    if (!as_request(object, &request))
        return NULL;
    WITHOUT_GIL(&call, (peer = carpool_request_peer(request), 0));
    return peer
               ? wrap_peer(0, peer)
               : PyErr_Format(PyExc_ValueError, "the connection stayed with this process's parent");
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
    int writable = 0, read_only = 0, suspend = 0;
    Py_ssize_t metadata_size = 0;
    carpool_region_options options = {.struct_size = sizeof options};
    if (!PyArg_ParseTuple(arguments, "O&OO&Kzpppsy#", as_engine, &engine, &owner, as_address,
                          &address, &size, &options.name, &writable, &read_only, &suspend,
                          &options.device, &options.metadata, &metadata_size))
        return NULL;
    options.access = writable ? CARPOOL_READ_WRITE : CARPOOL_READ;
    options.read_only = read_only;
    options.suspend = suspend;
    options.metadata_size = (size_t)metadata_size;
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
    size_t size = 0;
    const void *metadata = carpool_remote_metadata(remote, &size);
    return Py_BuildValue("NKsszy#", wrapped, carpool_remote_size(remote),
                         carpool_remote_access(remote) == CARPOOL_READ ? "r" : "rw",
                         carpool_remote_transport(remote), carpool_remote_transport_reason(remote),
                         metadata, (Py_ssize_t)size);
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
    {"engine_fd", engine_fd, METH_O, NULL},
    {"peer_connect_async", peer_connect_async, METH_VARARGS, NULL},
    {"request_peer", request_peer, METH_O, NULL},
    {0}};
