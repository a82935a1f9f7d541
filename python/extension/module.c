/* The module, its handles, and how it raises and blocks. */
#include "extension.h"

#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

static PyTypeObject *handle_type;
static PyObject *make_error; /* carpool._errors.from_errno */

PyObject *none_or_raise(int status) {
    if (PyErr_Occurred()) /* by a signal handler */
        return NULL;
    if (status >= 0)
        Py_RETURN_NONE;
    const char *text = carpool_error();
    PyObject *error = PyObject_CallFunction(
        make_error, "iN", -status, PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace"));
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}

static bool run_signal_handlers(void *context) {
    blocking *call = context;
    PyEval_RestoreThread(call->python);
    bool raised = PyErr_Occurred() || PyErr_CheckSignals() < 0;
    call->python = PyEval_SaveThread();
    return raised;
}

/* Only the main thread runs signal handlers, and another could be ended for taking the GIL. */
void blocking_begin(blocking *call, bool interruptible) {
    thread_state *thread = carpool_private_thread();
    call->outer_hook = thread->interrupted;
    call->outer_context = thread->interrupt_context;
    bool hooked = interruptible && syscall(SYS_gettid) == getpid();
    thread->interrupted = hooked ? run_signal_handlers : NULL;
    thread->interrupt_context = call;
    call->python = PyEval_SaveThread();
}

int blocking_end(blocking *call, int status) {
    thread_state *thread = carpool_private_thread();
    thread->interrupted = call->outer_hook;
    thread->interrupt_context = call->outer_context;
    PyEval_RestoreThread(call->python);
    return status;
}

PyObject *handle_wrap(int status, void *pointer, handle_closer *close, PyObject *kept) {
    if (status < 0)
        return none_or_raise(status);
    handle *fresh = PyErr_Occurred() ? NULL : PyObject_New(handle, handle_type);
    if (!fresh) {
        close(pointer);
        return NULL;
    }
    fresh->pointer = pointer;
    fresh->close = close;
    fresh->kept = Py_XNewRef(kept);
    return (PyObject *)fresh;
}

int handle_unwrap(PyObject *object, handle_closer *kind, void *pointer) {
    if (Py_TYPE(object) != handle_type || ((handle *)object)->close != kind) {
        PyErr_SetString(PyExc_TypeError, "a Carpool object of the wrong kind");
        return 0;
    }
    memcpy(pointer, &((handle *)object)->pointer, sizeof(void *));
    return 1;
}

static void handle_dealloc(PyObject *self) {
    handle *dying = (handle *)self;
    blocking call;
    if (WITHOUT_GIL(&call, dying->close(dying->pointer)) == 0)
        Py_XDECREF(dying->kept);
    PyObject_Free(self);
    Py_DECREF(handle_type);
}

PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    if (type && PyModule_AddType(module, type) < 0)
        Py_CLEAR(type);
    return type;
}

bool list_take(PyObject *list, PyObject *item) {
    bool added = list && item && PyList_Append(list, item) == 0;
    Py_XDECREF(item);
    return added;
}

static bool fill(PyObject *module) {
    static PyType_Slot slots[] = {{Py_tp_dealloc, handle_dealloc}, {0}};
    static PyType_Spec spec = {"carpool._native.Handle", sizeof(handle), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    PyObject *errors = PyImport_ImportModule("carpool._errors");
    make_error = errors ? PyObject_GetAttrString(errors, "from_errno") : NULL;
    Py_XDECREF(errors);
    handle_type = make_error ? add_type(module, &spec) : NULL;
    PyMethodDef *tables[] = {memory_methods,
                             array_methods,
                             transfer_methods,
                             group_methods,
                             device_methods,
                             allocator_methods,
                             listing_methods,
                             request_methods,
                             mailbox_methods,
                             job_methods,
                             log_methods,
                             elastic_methods,
                             NULL};
    bool good = handle_type && add_view_types(module);
    for (PyMethodDef **table = tables; good && *table; table++)
        good = PyModule_AddFunctions(module, *table) == 0;
    return good && PyModule_AddStringConstant(module, "version", carpool_version()) == 0;
}

PyMODINIT_FUNC PyInit__native(void) { // NOLINT(bugprone-reserved-identifier): Python's choice
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "carpool._native",
                                     .m_size = -1};
    PyObject *module = PyModule_Create(&definition);
    if (module && !fill(module))
        Py_CLEAR(module);
    return module;
}
