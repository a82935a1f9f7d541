/* OpenSHMEM inside OpenCL kernels. docs/kernels.md is the reference.
 *
 * These come after shmem_init(). Where one refuses, it says why on the standard error. */
#ifndef CARPOOL_SHMEMX_OPENCL_H
#define CARPOOL_SHMEMX_OPENCL_H

#include "shmemx.h"

#ifndef CL_TARGET_OPENCL_VERSION
#define CL_TARGET_OPENCL_VERSION 300
#endif
#include <CL/cl.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Builds source whose kernels take a shmem_ctx_t first. It supplies the declarations, the constants
 * and the language's version. NULL after a failure: CL_INVALID_DEVICE if kernels on that device
 * cannot share the host's memory. `options` and `error` may be NULL. */
cl_program shmemx_cl_build(cl_context context, cl_device_id device, const char *source,
                           const char *options, cl_int *error);

/* A pointer to or into a symmetric object, or NULL. Indices count the context. */
cl_int shmemx_cl_set_arg(cl_kernel kernel, cl_uint index, const void *symmetric);

/* Fills in argument 0, and enqueues. CL_INVALID_GLOBAL_WORK_SIZE if the kernel may wait, and has
 * more work-groups than shmemx_cl_max_groups(). */
cl_int shmemx_cl_launch(cl_command_queue queue, cl_kernel kernel, cl_uint dims,
                        const size_t *global, const size_t *local);

/* The most work-groups that the device keeps resident at once; 0 for an invalid one. */
size_t shmemx_cl_max_groups(cl_device_id device);

#ifdef __cplusplus
}
#endif

#endif
