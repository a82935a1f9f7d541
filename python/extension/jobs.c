/* A job's settings. */
#include "extension.h"

#define JOB_SETTER(name, type, format)                                                             \
    static PyObject *job_set_##name(MODULE, PyObject *arguments) {                                 \
        const char *job = NULL;                                                                    \
        type value = 0;                                                                            \
        blocking call;                                                                             \
        if (!PyArg_ParseTuple(arguments, "z" format, &job, &value))                                \
            return NULL;                                                                           \
        return none_or_raise(BLOCKING(&call, carpool_job_set_##name(job, value)));                 \
    }

JOB_SETTER(priority, int32_t, "i")
JOB_SETTER(share, uint32_t, "I")
JOB_SETTER(max_share, double, "d")

PyMethodDef job_methods[] = {{"job_set_priority", job_set_priority, METH_VARARGS, NULL},
                             {"job_set_share", job_set_share, METH_VARARGS, NULL},
                             {"job_set_max_share", job_set_max_share, METH_VARARGS, NULL},
                             {0}};
