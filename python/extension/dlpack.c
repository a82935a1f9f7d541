/* DLPack capsules, of both kinds and in both directions. The structs follow its version 1 ABI. */
#include "extension.h"

#include <stdlib.h>

#define FLAG_READ_ONLY 1
#define FLAG_COPIED 2

typedef struct dl_tensor {
    void *data;
    int32_t device_type, device_id;
    int32_t dimensions;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides; /* strides count elements; NULL means row-major */
    uint64_t byte_offset;
} dl_tensor;

typedef struct dl_legacy {
    dl_tensor tensor;
    void *context;
    void (*deleter)(struct dl_legacy *);
} dl_legacy;

typedef struct dl_versioned {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct dl_versioned *);
    uint64_t flags;
    dl_tensor tensor;
} dl_versioned;

static const char legacy_name[] = "dltensor", versioned_name[] = "dltensor_versioned";

typedef struct exported {
    dl_legacy legacy;
    dl_versioned versioned;
    PyObject *owner;
    int64_t numbers[];
} exported;

/* A consumer may do this on any thread, and after Python has ended. */
static void release(exported *dying) {
    if (Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF(dying->owner);
        PyGILState_Release(state);
    }
    free(dying);
}

static void delete_legacy(dl_legacy *managed) {
    release(managed->context);
}

static void delete_versioned(dl_versioned *managed) {
    release(managed->context);
}

/* A consumer renames the capsule, and then owns the tensor. */
static void destroy_capsule(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, legacy_name))
        delete_legacy(PyCapsule_GetPointer(capsule, legacy_name));
    else if (PyCapsule_IsValid(capsule, versioned_name))
        delete_versioned(PyCapsule_GetPointer(capsule, versioned_name));
}

PyObject *view_to_dlpack(PyObject *self, PyObject *arguments) {
    const view *source = (const view *)self;
    dl_tensor tensor = {.data = source->address, .dimensions = source->dimensions};
    int versioned = 0, copied = 0;
    if (!PyArg_ParseTuple(arguments, "bbHiipp", &tensor.code, &tensor.bits, &tensor.lanes,
                          &tensor.device_type, &tensor.device_id, &versioned, &copied))
        return NULL;
    exported *fresh = malloc(sizeof *fresh + 2 * sizeof(int64_t) * (size_t)source->dimensions);
    if (!fresh)
        return PyErr_NoMemory();
    tensor.shape = fresh->numbers;
    tensor.strides = fresh->numbers + source->dimensions;
    for (int i = 0; i < source->dimensions; i++) {
        tensor.shape[i] = source->shape[i];
        tensor.strides[i] = source->strides[i] / source->item_size;
    }
    uint64_t flags = (source->read_only ? FLAG_READ_ONLY : 0) | (copied ? FLAG_COPIED : 0);
    fresh->legacy = (dl_legacy){tensor, fresh, delete_legacy};
    fresh->versioned = (dl_versioned){1, 1, fresh, delete_versioned, flags, tensor};
    fresh->owner = Py_NewRef(source->owner);
    PyObject *capsule = versioned
                            ? PyCapsule_New(&fresh->versioned, versioned_name, destroy_capsule)
                            : PyCapsule_New(&fresh->legacy, legacy_name, destroy_capsule);
    if (!capsule)
        release(fresh);
    return capsule;
}

/* Describes a capsule's tensor without consuming it: the capsule stays its owner. */
PyObject *describe_dlpack(MODULE, PyObject *capsule) {
    bool versioned = PyCapsule_IsValid(capsule, versioned_name);
    const void *managed = PyCapsule_GetPointer(capsule, versioned ? versioned_name : legacy_name);
    if (!managed)
        return NULL;
    const dl_versioned *modern = versioned ? managed : NULL;
    if (modern && modern->major != 1)
        return PyErr_Format(PyExc_ValueError, "DLPack version %u is not supported", modern->major);
    const dl_tensor *tensor = modern ? &modern->tensor : &((const dl_legacy *)managed)->tensor;
    size_t count = (size_t)tensor->dimensions;
    return Py_BuildValue(
        "K(ii)N(iii)NN", (uintptr_t)tensor->data + tensor->byte_offset, tensor->device_type,
        tensor->device_id, PyBool_FromLong(modern && (modern->flags & FLAG_READ_ONLY)),
        tensor->code, tensor->bits, tensor->lanes, tuple_of_integers(tensor->shape, count),
        tensor->strides ? tuple_of_integers(tensor->strides, count) : Py_NewRef(Py_None));
}
