/* What the shim itself uses of the CUDA driver's ABI. A test checks it against cuda.h. */
#pragma once

#include "device/vendors/cuda_api.h"

typedef void *cu_kernel, *cu_library, *cu_green_context, *cu_pool, *cu_executable;

typedef struct cu_launch_attribute {
    unsigned id;
    unsigned long long value[8];
} cu_launch_attribute;

typedef struct cu_launch {
    unsigned grid[3], block[3], shared;
    cu_stream stream;
    const cu_launch_attribute *attributes;
    unsigned attribute_count;
} cu_launch;

typedef struct cu_flat_array {
    size_t width, height;
    unsigned format, channels;
} cu_flat_array;

typedef struct cu_array {
    size_t width, height, depth;
    unsigned format, channels, flags;
} cu_array;

// clang-format off
#define SHIM_CONSTANTS(X)                                                                          \
    X(CUDA_NOT_FOUND, CUDA_ERROR_NOT_FOUND, 500)                                                   \
    X(CUDA_LEGACY_STREAM, CU_STREAM_LEGACY, 1)                                                     \
    X(CUDA_THREAD_STREAM, CU_STREAM_PER_THREAD, 2)                                                 \
    X(CUDA_FIND_LEGACY, CU_GET_PROC_ADDRESS_LEGACY_STREAM, 1)                                      \
    X(CUDA_FIND_PER_THREAD, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, 2)                      \
    X(CUDA_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                                \
    X(CUDA_MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                                \
    X(CUDA_PROCESSORS, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                               \
    X(CUDA_THREADS_OF_A_PROCESSOR, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 39)         \
    X(CUDA_BLOCKS_OF_A_PROCESSOR, CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, 106)          \
    X(CUDA_REGISTERS, CU_FUNC_ATTRIBUTE_NUM_REGS, 4)                                               \
    X(CUDA_DYNAMIC_SHARED, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)                     \
    X(CUDA_CARVEOUT, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 9)                        \
    X(CUDA_CLUSTER_WIDTH, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH, 11)                            \
    X(CUDA_IGNORED, CU_LAUNCH_ATTRIBUTE_IGNORE, 0)                                                 \
    X(CUDA_COOPERATIVE, CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 2)                                        \
    X(CUDA_PRIORITY, CU_LAUNCH_ATTRIBUTE_PRIORITY, 8)                                              \
    X(CUDA_BUFFER, CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT, 1)                                       \
    X(CUDA_BUFFER_SIZE, CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT, 2)                                     \
    X(CUDA_UNSIGNED_8, CU_AD_FORMAT_UNSIGNED_INT8, 1)                                              \
    X(CUDA_UNSIGNED_16, CU_AD_FORMAT_UNSIGNED_INT16, 2)                                            \
    X(CUDA_SIGNED_8, CU_AD_FORMAT_SIGNED_INT8, 8)                                                  \
    X(CUDA_SIGNED_16, CU_AD_FORMAT_SIGNED_INT16, 9)                                                \
    X(CUDA_HALF, CU_AD_FORMAT_HALF, 16)                                                            \
    X(CUDA_POOL_RESERVED, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, 5)                                 \
    X(CUDA_POOL_USED, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, 7)                                         \
    X(CUDA_GRAPHS_RESERVED, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, 2)                             \
    X(CUDA_ALLOCATION_NODE, CU_GRAPH_NODE_TYPE_MEM_ALLOC, 10)                                      \
    X(CUDA_ARRAY_UNBACKED, CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING, 0xc0)

#define SHIM_CALLS(X)                                                                              \
    X(cu_result, cuDeviceGet, (int *, int))                                                        \
    X(cu_result, cuDeviceGetCount, (int *))                                                        \
    X(cu_result, cuDeviceGetUuid_v2, (cu_uuid *, int))                                             \
    X(cu_result, cuDeviceGetAttribute, (int *, cu_attribute, int))                                 \
    X(cu_result, cuDeviceTotalMem_v2, (size_t *, int))                                             \
    X(cu_result, cuDevicePrimaryCtxGetState, (int, unsigned *, int *))                             \
    X(cu_result, cuDevicePrimaryCtxRetain, (cu_context *, int))                                    \
    X(cu_result, cuDevicePrimaryCtxRelease_v2, (int))                                              \
    X(cu_result, cuCtxGetCurrent, (cu_context *))                                                  \
    X(cu_result, cuCtxGetDevice, (int *))                                                          \
    X(cu_result, cuCtxFromGreenCtx, (cu_context *, cu_green_context))                              \
    X(cu_result, cuCtxPushCurrent_v2, (cu_context))                                                \
    X(cu_result, cuCtxPopCurrent_v2, (cu_context *))                                               \
    X(cu_result, cuCtxSynchronize, (void))                                                         \
    X(cu_result, cuThreadExchangeStreamCaptureMode, (cu_capture_mode *))                           \
    X(cu_result, cuStreamGetCtx, (cu_stream, cu_context *))                                        \
    X(cu_result, cuStreamIsCapturing, (cu_stream, unsigned *))                                     \
    X(cu_result, cuStreamCreate, (cu_stream *, unsigned))                                          \
    X(cu_result, cuStreamDestroy_v2, (cu_stream))                                                  \
    X(cu_result, cuStreamSynchronize, (cu_stream))                                                 \
    X(cu_result, cuEventCreate, (cu_event *, unsigned))                                            \
    X(cu_result, cuEventRecord, (cu_event, cu_stream))                                             \
    X(cu_result, cuEventQuery, (cu_event))                                                         \
    X(cu_result, cuEventElapsedTime_v2, (float *, cu_event, cu_event))                             \
    X(cu_result, cuEventDestroy_v2, (cu_event))                                                    \
    X(cu_result, cuMemAlloc_v2, (cu_pointer *, size_t))                                            \
    X(cu_result, cuMemFree_v2, (cu_pointer))                                                       \
    X(cu_result, cuMemFreeAsync, (cu_pointer, cu_stream))                                          \
    X(cu_result, cuDeviceGetMemPool, (cu_pool *, int))                                             \
    X(cu_result, cuDeviceGetDefaultMemPool, (cu_pool *, int))                                      \
    X(cu_result, cuMemPoolGetAttribute, (cu_pool, unsigned, void *))                               \
    X(cu_result, cuMemPoolTrimTo, (cu_pool, size_t))                                               \
    X(cu_result, cuDeviceGetGraphMemAttribute, (int, unsigned, void *))                            \
    X(cu_result, cuDeviceGraphMemTrim, (int))                                                      \
    X(cu_result, cuGraphUpload, (cu_executable, cu_stream))                                        \
    X(cu_result, cuMemsetD8Async, (cu_pointer, unsigned char, size_t, cu_stream))                  \
    X(cu_result, cuMemcpyAsync, (cu_pointer, cu_pointer, size_t, cu_stream))                       \
    X(cu_result, cuModuleLoadData, (cu_module *, const void *))                                    \
    X(cu_result, cuLibraryGetKernel, (cu_kernel *, cu_library, const char *))                      \
    X(cu_result, cuLibraryUnload, (cu_library))                                                    \
    X(cu_result, cuKernelGetFunction, (cu_function *, cu_kernel))                                  \
    X(cu_result, cuKernelGetAttribute, (int *, unsigned, cu_kernel, int))                          \
    X(cu_result, cuFuncGetAttribute, (int *, unsigned, cu_function))                               \
    X(cu_result, cuFuncSetAttribute, (cu_function, unsigned, int))                                 \
    X(cu_result, cuFuncGetParamInfo, (cu_function, size_t, size_t *, size_t *))
// clang-format on

enum {
    SHIM_CONSTANTS(CUDA_CONSTANT)
};
