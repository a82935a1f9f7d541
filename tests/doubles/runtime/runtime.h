/* A stand-in for the documented CUDA runtime, and for the little of cuBLAS that PyTorch needs, so
 * that real programs run on the double of the driver. NVIDIA's own need an undocumented table from
 * the driver. Like them, it finds the driver's functions through cuGetProcAddress().
 *
 * Preload it. Copies and fills are carried out, and kernels are only recorded. A call that it lacks
 * prints its name, and fails. */
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdbool.h>

#pragma GCC visibility push(hidden)

void *runtime_find(_Atomic(void *) *place, const char *name, int version);

/* Calls the driver's function of a version of CUDA. The usual one matches most of the header's. */
#define DRIVER_AS(version, name, text, ...)                                                        \
    ({                                                                                             \
        static _Atomic(void *) entry_;                                                             \
        (cudaError_t)((__typeof__(name) *)runtime_find(&entry_, text, version))(__VA_ARGS__);      \
    })
#define DRIVER(name, ...) DRIVER_AS(12080, name, #name, __VA_ARGS__)

/* Keeps a failure for cudaGetLastError(), and gives it back. */
cudaError_t runtime_note(cudaError_t result);

/* Makes the thread's device current in the driver. */
cudaError_t runtime_enter(void);
cudaError_t runtime_device(int ordinal, CUdevice *device);
cudaError_t runtime_context(int ordinal, CUcontext *context);

#define CALL(name, ...) runtime_note(runtime_enter() ?: DRIVER_AS(12080, name, #name, __VA_ARGS__))

static inline CUstream named(cudaStream_t stream) {
    return stream ? stream : CU_STREAM_LEGACY;
}

/* Records a launch of a kernel that has no code. */
cudaError_t runtime_launch_named(const char *name, cudaStream_t stream);

#pragma GCC visibility pop
