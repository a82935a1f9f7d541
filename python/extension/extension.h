/* carpool._native: the C API, one function for one, for the package's typed layer to wrap. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "base/private.h"

#include <string.h>

/* The first parameter of every function, which none needs. */
#define MODULE PyObject *Py_UNUSED(module)

/* Gives a failure if what the handle keeps must never be freed. */
typedef int handle_closer(void *pointer);

/* Owns one C handle, and closes it when the last reference goes. So a call in progress, a view or
 * an array keeps it open, whatever Python code closes. */
typedef struct handle {
    PyObject_HEAD void *pointer;
    handle_closer *close; /* also tells the kinds apart */
    PyObject *kept;       /* may be NULL */
} handle;

/* Raises if `status` is a failure. Closes `pointer` if the handle cannot be made. */
PyObject *handle_wrap(int status, void *pointer, handle_closer *close, PyObject *kept);

/* For "O&" converters. */
int handle_unwrap(PyObject *object, handle_closer *kind, void *pointer);

#define HANDLE_KIND(noun)                                                                          \
    static int close_##noun(void *pointer) {                                                       \
        carpool_##noun##_close(pointer);                                                           \
        return 0;                                                                                  \
    }                                                                                              \
    HANDLE_CONVERTER(noun)

#define HANDLE_CONVERTER(noun)                                                                     \
    static int as_##noun(PyObject *object, void *pointer) {                                        \
        return handle_unwrap(object, close_##noun, pointer);                                       \
    }

/* Raises the exception for a failure, and gives NULL; or else gives None. */
PyObject *none_or_raise(int status);

/* Brackets a call that may block: releases the GIL, and lets signal handlers interrupt it. */
typedef struct blocking {
    PyThreadState *python;
    bool (*outer_hook)(void *);
    void *outer_context;
} blocking;

void blocking_begin(blocking *call, bool interruptible);
int blocking_end(blocking *call, int status);

#define BLOCKING(call, expression) (blocking_begin(call, true), blocking_end(call, expression))
#define WITHOUT_GIL(call, expression) (blocking_begin(call, false), blocking_end(call, expression))

/* Reads integers from a sequence or an array; `width` in a row, or flat if that is 1. Free *numbers
 * with PyMem_Free(). False after raising. */
bool read_integers(PyObject *source, const char *what, Py_ssize_t width, uint64_t **numbers,
                   size_t *rows);

/* An "O&" converter from an int to a pointer. */
int as_address(PyObject *number, void *pointer);

PyObject *tuple_of_integers(const int64_t *numbers, size_t count);

PyObject *segment_info_to_tuple(const carpool_segment_info *info);

/* Takes over `item`, which may be NULL. False after raising. */
bool list_take(PyObject *list, PyObject *item);

PyTypeObject *add_type(PyObject *module, PyType_Spec *spec);
bool add_view_types(PyObject *module);

/* "O&" converters: from a group's handle or None, from a buffer's, and from BufferOptions in
 * _native.pyi. */
int as_group(PyObject *object, void *pointer);
int as_buffer(PyObject *object, void *pointer);
int as_buffer_options(PyObject *tuple, void *pointer);

/* As handle_wrap(), but gives a tuple of the handle, the device and the address. */
PyObject *buffer_wrap(int status, carpool_buffer *buffer);

extern PyMethodDef memory_methods[], array_methods[], transfer_methods[], group_methods[],
    device_methods[], allocator_methods[], listing_methods[], request_methods[], mailbox_methods[],
    job_methods[], log_methods[], elastic_methods[];

/* Memory with a layout. It has the buffer protocol, and makes DLPack capsules. */
typedef struct view {
    PyObject_HEAD PyObject *owner;
    char *address;
    bool read_only;
    char format[4];
    Py_ssize_t item_size;
    int dimensions;
    Py_ssize_t shape[CARPOOL_MAX_DIMENSIONS];
    Py_ssize_t strides[CARPOOL_MAX_DIMENSIONS]; /* in bytes */
} view;

PyObject *view_to_dlpack(PyObject *self, PyObject *arguments);
PyObject *describe_dlpack(PyObject *module, PyObject *capsule);
