/* The daemon's listings. */
#include "extension.h"

#include <errno.h>

/* A listing is fetched without the GIL, which each visit takes. */
typedef struct collection {
    blocking call;
    PyObject *list;
} collection;

static void visit_begin(collection *collection) {
    PyEval_RestoreThread(collection->call.python);
}

static int visit_end(collection *collection, PyObject *item) {
    bool added = list_take(collection->list, item);
    collection->call.python = PyEval_SaveThread();
    return added ? 0 : -ENOMEM;
}

static int visit_device(const carpool_device_info *info, void *collection) {
    if (info->problem)
        return 0;
    visit_begin(collection);
    return visit_end(collection, Py_BuildValue("sKK", info->name, info->capacity, info->used));
}

static int visit_segment(const carpool_segment_info *info, void *collection) {
    visit_begin(collection);
    return visit_end(collection, segment_info_to_tuple(info));
}

static PyObject *collected(collection *collection, int status) {
    if (status == 0)
        return collection->list;
    Py_XDECREF(collection->list);
    return none_or_raise(status);
}

static PyObject *device_list(MODULE, PyObject *Py_UNUSED(nothing)) {
    collection all = {.list = PyList_New(0)};
    return collected(&all, BLOCKING(&all.call, carpool_device_list(visit_device, &all)));
}

static PyObject *segment_list(MODULE, PyObject *everywhere) {
    collection all = {.list = PyList_New(0)};
    return collected(&all, BLOCKING(&all.call, carpool_segment_list(everywhere == Py_True,
                                                                    visit_segment, &all)));
}

PyMethodDef listing_methods[] = {{"segment_list", segment_list, METH_O, NULL},
                                 {"device_list", device_list, METH_NOARGS, NULL},
                                 {0}};
