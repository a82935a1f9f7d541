/* OpenSHMEM inside CUDA and HIP kernels. docs/kernels.md is the reference.
 *
 * Kernels call the routines of shmem.h under their own names. With `shmemx` in place of `shmem`,
 * the suffixes _warp and _block make forms that all the threads of one call together. */
#ifndef CARPOOL_SHMEMX_GPU_H
#define CARPOOL_SHMEMX_GPU_H

/* clang-format off */
#ifdef __HIP__
#include <hip/hip_runtime.h>
#define CARPOOL_GPU(name) hip##name
#define CARPOOL_GPU_KIND "hip"
#define CARPOOL_GPU_UNITS hipDeviceAttributeMultiprocessorCount
#else
#include <cuda_runtime.h>
#define CARPOOL_GPU(name) cuda##name
#define CARPOOL_GPU_KIND "cuda"
#define CARPOOL_GPU_UNITS cudaDevAttrMultiProcessorCount
#endif

#include "shmemx.h"

#include "carpool_shmem/kernel/layout.h"
#include "carpool_shmem/kernel/builtins.h"
#include "carpool_shmem/kernel/gpu_layer.h"
#include "carpool_shmem/kernel/ring.h"
#include "carpool_shmem/kernel/operations.h"
#include "carpool_shmem/kernel/collectives.h"
#include "carpool_shmem/kernel/gpu_names.h"
#include "carpool_shmem/kernel/routines.h"
#include "carpool_shmem/kernel/gpu_entry.h"
/* clang-format on */

typedef CARPOOL_GPU(Error_t) shmemx_gpu_error_t;
typedef CARPOOL_GPU(Stream_t) shmemx_gpu_stream_t;

#if !defined(__HIP__) && CUDART_VERSION >= 12050
static __global__ void carpool_mark_of_file() {
}

/* Calls the driver's function of that name, without linking the driver. */
template <typename... Arguments>
static bool carpool_driver_does(const char *name, Arguments... arguments) {
    void *found = nullptr;
    return cudaGetDriverEntryPointByVersion(name, &found, 12040, cudaEnableDefault) ==
               cudaSuccess &&
           found && ((int (*)(Arguments...))found)(arguments...) == 0;
}

/* CUDA loads a kernel at its first launch, and waits there for the kernels that are running. Those
 * may be waiting for this one, or for the proxy. So all of the file's are loaded beforehand. */
static void carpool_load_kernels() {
    cudaFunction_t mark = nullptr;
    void *module = nullptr;
    unsigned count = 0;
    int version = 0;
    if (cudaDriverGetVersion(&version) != cudaSuccess || version < 12040 ||
        cudaGetFuncBySymbol(&mark, (const void *)carpool_mark_of_file) != cudaSuccess ||
        !carpool_driver_does("cuFuncGetModule", &module, mark) ||
        !carpool_driver_does("cuModuleGetFunctionCount", &count, module))
        return;
    void **kernels = new void *[count];
    if (carpool_driver_does("cuModuleEnumerateFunctions", kernels, count, module))
        for (unsigned i = 0; i < count; i++)
            carpool_driver_does("cuFuncLoad", kernels[i]);
    delete[] kernels;
}
#else
/* HIP loads a file's kernels together, as soon as one of its variables is used. An older CUDA needs
 * CUDA_MODULE_LOADING=EAGER. */
static void carpool_load_kernels() {
}
#endif

/* Each source file has its own copy of the default context's address. */
static int carpool_tell_kernels(void *context) {
    carpool_load_kernels();
    return CARPOOL_GPU(MemcpyToSymbol)(carpool_default_context, &context, sizeof context) !=
           CARPOOL_GPU(Success);
}

static struct carpool_listener_of_file : carpool_gpu_listener {
    carpool_listener_of_file() : carpool_gpu_listener{nullptr, carpool_tell_kernels} {
        carpool_shmem_gpu_listen(this, 1);
    }
    ~carpool_listener_of_file() {
        carpool_shmem_gpu_listen(this, 0);
    }
} carpool_listener;

/* Collective, after shmem_init(). Takes a symmetric heap on the current device from the pool. Gives
 * 0 on every PE, or on none. shmem_finalize() waits for the device, and gives the heap back. */
static inline int shmemx_gpu_init(size_t heap_size) {
    int ordinal = -1;
    if (CARPOOL_GPU(GetDevice)(&ordinal) != CARPOOL_GPU(Success))
        ordinal = 0; /* for the library to say why there is none */
    return carpool_shmem_gpu_open(CARPOOL_LAYOUT_VERSION, CARPOOL_GPU_KIND, ordinal, heap_size,
                                  CARPOOL_TICK);
}

/* The most blocks of a kernel that are resident at once, in this PE's part of the device. One
 * multiprocessor is left for the library's own atomics and copies. 0 if that
 * cannot be found out. */
static inline int shmemx_gpu_max_blocks(const void *kernel, dim3 block, size_t shared_bytes) {
    int ordinal = 0, units = 0, each = 0;
    if (CARPOOL_GPU(GetDevice)(&ordinal) != CARPOOL_GPU(Success) ||
        CARPOOL_GPU(DeviceGetAttribute)(&units, CARPOOL_GPU_UNITS, ordinal) !=
            CARPOOL_GPU(Success) ||
        CARPOOL_GPU(OccupancyMaxActiveBlocksPerMultiprocessor)(
            &each, kernel, (int)(block.x * block.y * block.z), shared_bytes) !=
            CARPOOL_GPU(Success))
        return 0;
    return (units > 1 ? units - 1 : units) * each / carpool_shmem_gpu_sharers();
}

/* For a kernel that waits or takes part in collectives. A grid of more blocks than that is refused
 * with ErrorCooperativeLaunchTooLarge. */
static inline shmemx_gpu_error_t shmemx_gpu_launch(const void *kernel, dim3 grid, dim3 block,
                                                   void **arguments, size_t shared_bytes,
                                                   shmemx_gpu_stream_t stream) {
    int most = shmemx_gpu_max_blocks(kernel, block, shared_bytes);
    if (most && (double)grid.x * grid.y * grid.z > most)
        return CARPOOL_GPU(ErrorCooperativeLaunchTooLarge);
    return CARPOOL_GPU(LaunchCooperativeKernel)(kernel, grid, block, arguments,
                                                (unsigned)shared_bytes, stream);
}

#include "carpool_shmem/kernel/gpu_streams.h"

#endif
