/* Memory by its address: copying it, and handing it to kernels. */
#include "extension.h"

static PyObject *memory_copy(MODULE, PyObject *arguments) {
    const char *device = NULL;
    void *to = NULL, *from = NULL;
    uint64_t size = 0;
    blocking call;
    if (!PyArg_ParseTuple(arguments, "sO&O&K", &device, as_address, &to, as_address, &from, &size))
        return NULL;
    return none_or_raise(BLOCKING(&call, carpool_memory_copy(device, to, from, size)));
}

static PyObject *address_or_raise(int status, void *address) {
    return status < 0 || PyErr_Occurred() ? none_or_raise(status) : PyLong_FromVoidPtr(address);
}

static PyObject *memory_device_address(MODULE, PyObject *arguments) {
    const char *device = NULL;
    void *address = NULL;
    blocking call;
    if (!PyArg_ParseTuple(arguments, "O&z", as_address, &address, &device))
        return NULL;
    int status = BLOCKING(&call, carpool_memory_device_address(address, device, &address));
    return address_or_raise(status, address);
}

static PyObject *memory_cl_mem(MODULE, PyObject *arguments) {
    void *address = NULL, *queue = NULL;
    uint64_t size = 0;
    struct _cl_mem *object = NULL;
    blocking call;
    if (!PyArg_ParseTuple(arguments, "O&KO&", as_address, &address, &size, as_address, &queue))
        return NULL;
    int status = BLOCKING(&call, carpool_memory_cl_mem(address, size, queue, &object));
    return address_or_raise(status, object);
}

static PyObject *memory_note_capture(MODULE, PyObject *arguments) {
    const char *device = NULL;
    void *stream = NULL;
    blocking call;
    if (!PyArg_ParseTuple(arguments, "sO&", &device, as_address, &stream))
        return NULL;
    return none_or_raise(WITHOUT_GIL(&call, carpool_private_capture(device, stream)));
}

static PyObject *memory_is_attached(MODULE, PyObject *number) {
    void *address = NULL;
    return as_address(number, &address) ? PyBool_FromLong(carpool_private_inspect(address).attached)
                                        : NULL;
}

static PyObject *memory_is_buffer(MODULE, PyObject *number) {
    void *address = NULL;
    return as_address(number, &address)
               ? PyBool_FromLong(carpool_private_inspect(address).is_buffer)
               : NULL;
}

static PyObject *memory_is_asleep(MODULE, PyObject *number) {
    void *address = NULL;
    return as_address(number, &address) ? PyBool_FromLong(carpool_private_inspect(address).asleep)
                                        : NULL;
}

static PyObject *memory_is_in_other_group(MODULE, PyObject *arguments) {
    void *address = NULL;
    carpool_group *group = NULL;
    if (!PyArg_ParseTuple(arguments, "O&O&", as_address, &address, as_group, &group))
        return NULL;
    memory_facts facts = carpool_private_inspect(address);
    return PyBool_FromLong(facts.is_buffer && facts.group != group);
}

PyMethodDef device_methods[] = {
    {"memory_copy", memory_copy, METH_VARARGS, NULL},
    {"memory_device_address", memory_device_address, METH_VARARGS, NULL},
    {"memory_cl_mem", memory_cl_mem, METH_VARARGS, NULL},
    {"memory_note_capture", memory_note_capture, METH_VARARGS, NULL},
    {"memory_is_attached", memory_is_attached, METH_O, NULL},
    {"memory_is_buffer", memory_is_buffer, METH_O, NULL},
    {"memory_is_asleep", memory_is_asleep, METH_O, NULL},
    {"memory_is_in_other_group", memory_is_in_other_group, METH_VARARGS, NULL},
    {0}};
