/* The CUDA driver's entry points that are intercepted, for the preloaded library and the shim.
 *
 * Every parameter of every one is an integer, a pointer or a struct of at most 8 bytes, which the
 * x86-64 and arm64 conventions all pass as one word. So they have one signature here, that of the
 * longest; the words past a function's own are read, passed on and ignored. */
#pragma once

#include <stdint.h>

#define DRIVER_LIBRARY "libcuda.so.1"
#define HOOK_WORDS 16

typedef uintptr_t word;

#define HOOK_PARAMETERS                                                                            \
    word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k,        \
        word l, word m, word n, word o, word p
#define SPREAD(w)                                                                                  \
    (w)[0], (w)[1], (w)[2], (w)[3], (w)[4], (w)[5], (w)[6], (w)[7], (w)[8], (w)[9], (w)[10],       \
        (w)[11], (w)[12], (w)[13], (w)[14], (w)[15]

typedef unsigned entry_point(HOOK_PARAMETERS);

/* Each X(symbol, name, version, per thread, handler, stream, size). The name and the version are
 * what cuGetProcAddress() knows it by. The last two are places among its arguments, or -1.
 * New ones go at the end, since a running program may load a later shim than its stubs'. */
#define ONE(X, name, suffix, version, handler, stream, size)                                       \
    X(name##suffix, name, version, false, handler, stream, size)
#define TWO(X, name, suffix, other, version, handler, stream, size)                                \
    X(name##suffix, name, version, false, handler, stream, size)                                   \
    X(name##suffix##other, name, (version) < 7000 ? 7000 : (version), true, handler, stream, size)
#define PTDS(X, name, suffix, ...) TWO(X, name, suffix, _ptds, __VA_ARGS__)
#define PTSZ(X, name, suffix, ...) TWO(X, name, suffix, _ptsz, __VA_ARGS__)

// clang-format off
#define HOOKS(X)                                                                                   \
    ONE(X, cuGetProcAddress, , 11030, look_up, -1, -1)                                             \
    ONE(X, cuGetProcAddress, _v2, 12000, look_up, -1, -1)                                          \
    PTSZ(X, cuLaunchKernel, , 4000, launch, 8, -1)                                                 \
    PTSZ(X, cuLaunchKernelEx, , 11060, launch_configured, -1, -1)                                  \
    PTSZ(X, cuLaunchCooperativeKernel, , 9000, launch_cooperative, 8, -1)                          \
    ONE(X, cuLaunchCooperativeKernelMultiDevice, , 9000, work, -1, -1)                             \
    ONE(X, cuLaunch, , 2000, work, -1, -1)                                                         \
    ONE(X, cuLaunchGrid, , 2000, work, -1, -1)                                                     \
    ONE(X, cuLaunchGridAsync, , 2000, work, 3, -1)                                                 \
    PTSZ(X, cuGraphLaunch, , 10000, launch_graph, 1, -1)                                           \
    PTDS(X, cuMemcpy, , 4000, work, -1, 2)                                                         \
    PTSZ(X, cuMemcpyAsync, , 4000, work, 3, 2)                                                     \
    PTDS(X, cuMemcpyPeer, , 4000, work, -1, 4)                                                     \
    PTSZ(X, cuMemcpyPeerAsync, , 4000, work, 5, 4)                                                 \
    PTDS(X, cuMemcpyHtoD, _v2, 3020, work, -1, 2)                                                  \
    PTSZ(X, cuMemcpyHtoDAsync, _v2, 3020, work, 3, 2)                                              \
    PTDS(X, cuMemcpyDtoH, _v2, 3020, work, -1, 2)                                                  \
    PTSZ(X, cuMemcpyDtoHAsync, _v2, 3020, work, 3, 2)                                              \
    PTDS(X, cuMemcpyDtoD, _v2, 3020, work, -1, 2)                                                  \
    PTSZ(X, cuMemcpyDtoDAsync, _v2, 3020, work, 3, 2)                                              \
    PTDS(X, cuMemcpyDtoA, _v2, 3020, work, -1, 3)                                                  \
    PTDS(X, cuMemcpyAtoD, _v2, 3020, work, -1, 3)                                                  \
    PTDS(X, cuMemcpyHtoA, _v2, 3020, work, -1, 3)                                                  \
    PTSZ(X, cuMemcpyHtoAAsync, _v2, 3020, work, 4, 3)                                              \
    PTDS(X, cuMemcpyAtoH, _v2, 3020, work, -1, 3)                                                  \
    PTSZ(X, cuMemcpyAtoHAsync, _v2, 3020, work, 4, 3)                                              \
    PTDS(X, cuMemcpyAtoA, _v2, 3020, work, -1, 4)                                                  \
    PTDS(X, cuMemcpy2D, _v2, 3020, work, -1, -1)                                                   \
    PTSZ(X, cuMemcpy2DAsync, _v2, 3020, work, 1, -1)                                               \
    PTDS(X, cuMemcpy2DUnaligned, _v2, 3020, work, -1, -1)                                          \
    PTDS(X, cuMemcpy3D, _v2, 3020, work, -1, -1)                                                   \
    PTSZ(X, cuMemcpy3DAsync, _v2, 3020, work, 1, -1)                                               \
    PTDS(X, cuMemcpy3DPeer, , 4000, work, -1, -1)                                                  \
    PTSZ(X, cuMemcpy3DPeerAsync, , 4000, work, 1, -1)                                              \
    PTSZ(X, cuMemcpyBatchAsync, , 12080, work, 8, -1)                                              \
    PTSZ(X, cuMemcpyBatchAsync, _v2, 13000, work, 7, -1)                                           \
    PTSZ(X, cuMemcpy3DBatchAsync, , 12080, work, 4, -1)                                            \
    PTSZ(X, cuMemcpy3DBatchAsync, _v2, 13000, work, 3, -1)                                         \
    PTSZ(X, cuMemcpyWithAttributesAsync, , 13020, work, 4, 2)                                      \
    PTSZ(X, cuMemcpy3DWithAttributesAsync, , 13020, work, 2, -1)                                   \
    PTDS(X, cuMemsetD8, _v2, 3020, work, -1, 2)                                                    \
    PTSZ(X, cuMemsetD8Async, , 3020, work, 3, 2)                                                   \
    PTDS(X, cuMemsetD2D8, _v2, 3020, work, -1, -1)                                                 \
    PTSZ(X, cuMemsetD2D8Async, , 3020, work, 5, -1)                                                \
    PTDS(X, cuMemsetD16, _v2, 3020, work, -1, 2)                                                   \
    PTSZ(X, cuMemsetD16Async, , 3020, work, 3, 2)                                                  \
    PTDS(X, cuMemsetD2D16, _v2, 3020, work, -1, -1)                                                \
    PTSZ(X, cuMemsetD2D16Async, , 3020, work, 5, -1)                                               \
    PTDS(X, cuMemsetD32, _v2, 3020, work, -1, 2)                                                   \
    PTSZ(X, cuMemsetD32Async, , 3020, work, 3, 2)                                                  \
    PTDS(X, cuMemsetD2D32, _v2, 3020, work, -1, -1)                                                \
    PTSZ(X, cuMemsetD2D32Async, , 3020, work, 5, -1)                                               \
    PTSZ(X, cuMemPrefetchAsync, , 8000, work, 3, 1)                                                \
    PTSZ(X, cuMemPrefetchAsync, _v2, 12020, work, 4, 1)                                            \
    PTSZ(X, cuMemPrefetchBatchAsync, , 13000, work, 7, -1)                                         \
    PTSZ(X, cuMemDiscardAndPrefetchBatchAsync, , 13000, work, 7, -1)                               \
    PTSZ(X, cuMemBatchDecompressAsync, , 12060, work, 4, -1)                                       \
    PTSZ(X, cuStreamWaitValue32, , 8000, touch, 0, -1)                                             \
    PTSZ(X, cuStreamWaitValue32, _v2, 11070, touch, 0, -1)                                         \
    PTSZ(X, cuStreamWaitValue64, , 9000, touch, 0, -1)                                             \
    PTSZ(X, cuStreamWaitValue64, _v2, 11070, touch, 0, -1)                                         \
    PTSZ(X, cuStreamWriteValue32, , 8000, touch, 0, -1)                                            \
    PTSZ(X, cuStreamWriteValue32, _v2, 11070, touch, 0, -1)                                        \
    PTSZ(X, cuStreamWriteValue64, , 9000, touch, 0, -1)                                            \
    PTSZ(X, cuStreamWriteValue64, _v2, 11070, touch, 0, -1)                                        \
    PTSZ(X, cuStreamBatchMemOp, , 8000, touch, 0, -1)                                              \
    PTSZ(X, cuStreamBatchMemOp, _v2, 11070, touch, 0, -1)                                          \
    ONE(X, cuPointerGetAttribute, , 4000, touch, -1, -1)                                           \
    ONE(X, cuPointerGetAttributes, , 7000, touch, -1, -1)                                          \
    ONE(X, cuMemGetAddressRange, _v2, 3020, touch, -1, -1)                                         \
    ONE(X, cuTensorMapEncodeTiled, , 12000, touch, -1, -1)                                         \
    ONE(X, cuTensorMapEncodeIm2col, , 12000, touch, -1, -1)                                        \
    ONE(X, cuTensorMapReplaceAddress, , 12000, touch, -1, -1)                                      \
    ONE(X, cuGraphAddMemcpyNode, , 10000, touch, -1, -1)                                           \
    ONE(X, cuGraphAddMemsetNode, , 10000, touch, -1, -1)                                           \
    ONE(X, cuGraphInstantiateWithFlags, , 11040, touch, -1, -1)                                    \
    ONE(X, cuGraphExecUpdate, _v2, 12000, touch, -1, -1)                                           \
    PTSZ(X, cuGraphInstantiateWithParams, , 12000, touch, -1, -1)                                  \
    PTSZ(X, cuGraphUpload, , 11010, upload_graph, 1, -1)                                           \
    PTSZ(X, cuStreamBeginCapture, _v2, 10010, begin_capture, -1, -1)                               \
    PTSZ(X, cuStreamBeginCaptureToGraph, , 12030, begin_capture, -1, -1)                           \
    PTSZ(X, cuStreamEndCapture, , 10000, end_capture, 0, -1)                                       \
    ONE(X, cuDeviceCanAccessPeer, , 4000, can_reach, -1, -1)                                       \
    ONE(X, cuDeviceTotalMem, _v2, 3020, total_memory, -1, -1)                                      \
    ONE(X, cuMemGetInfo, _v2, 3020, free_memory, -1, -1)                                           \
    ONE(X, cuMemAlloc, _v2, 3020, allocate, -1, -1)                                                \
    ONE(X, cuMemAllocPitch, _v2, 3020, allocate_rows, -1, -1)                                      \
    ONE(X, cuMemAllocManaged, , 6000, allocate_managed, -1, -1)                                    \
    PTSZ(X, cuMemAllocAsync, , 11020, allocate_ordered, 2, -1)                                     \
    PTSZ(X, cuMemAllocFromPoolAsync, , 11020, allocate_ordered, 3, -1)                             \
    ONE(X, cuMemFree, _v2, 3020, free, -1, -1)                                                     \
    PTSZ(X, cuMemFreeAsync, , 11020, free, 1, -1)                                                  \
    ONE(X, cuArrayCreate, _v2, 3020, create_array, -1, -1)                                         \
    ONE(X, cuArray3DCreate, _v2, 3020, create_array, -1, -1)                                       \
    ONE(X, cuMipmappedArrayCreate, , 5000, create_array, -1, -1)                                   \
    ONE(X, cuArrayDestroy, , 2000, free, -1, -1)                                                   \
    ONE(X, cuMipmappedArrayDestroy, , 5000, free, -1, -1)                                          \
    ONE(X, cuMemCreate, , 10020, create_extent, -1, -1)                                            \
    ONE(X, cuMemRetainAllocationHandle, , 11000, retain_extent, -1, -1)                            \
    ONE(X, cuMemRelease, , 10020, release_extent, -1, -1)                                          \
    ONE(X, cuMemMap, , 10020, map, -1, -1)                                                         \
    ONE(X, cuMemUnmap, , 10020, unmap, -1, -1)                                                     \
    ONE(X, cuCtxDestroy, , 2000, destroy_context, -1, -1)                                          \
    ONE(X, cuCtxDetach, , 2000, destroy_context, -1, -1)                                           \
    ONE(X, cuGreenCtxDestroy, , 12040, destroy_context, -1, -1)                                    \
    ONE(X, cuCtxDestroy, _v2, 4000, destroy_context, -1, -1)                                       \
    ONE(X, cuDevicePrimaryCtxRelease, , 7000, release_primary, -1, -1)                             \
    ONE(X, cuDevicePrimaryCtxRelease, _v2, 11000, release_primary, -1, -1)                         \
    ONE(X, cuDevicePrimaryCtxReset, , 7000, reset_primary, -1, -1)                                 \
    ONE(X, cuDevicePrimaryCtxReset, _v2, 11000, reset_primary, -1, -1)                             \
    ONE(X, cuModuleLoad, , 2000, load, -1, -1)                                                     \
    ONE(X, cuModuleLoadData, , 2000, load, -1, -1)                                                 \
    ONE(X, cuModuleLoadDataEx, , 2010, load, -1, -1)                                               \
    ONE(X, cuModuleLoadFatBinary, , 2000, load, -1, -1)                                            \
    ONE(X, cuLibraryLoadData, , 12000, load, -1, -1)                                               \
    ONE(X, cuLibraryLoadFromFile, , 12000, load, -1, -1)                                           \
    ONE(X, cuModuleUnload, , 2000, unload, -1, -1)                                                 \
    ONE(X, cuLibraryUnload, , 12000, unload, -1, -1)                                               \
    ONE(X, cuModuleGetFunction, , 2000, get_function, -1, -1)                                      \
    ONE(X, cuLibraryGetKernel, , 12000, get_function, -1, -1)                                      \
    ONE(X, cuKernelGetFunction, , 12000, convert_kernel, -1, -1)                                   \
    ONE(X, cuLibraryGetModule, , 12000, convert_library, -1, -1)                                   \
    ONE(X, cuMemPoolCreate, , 11020, create_pool, -1, -1)                                          \
    ONE(X, cuMemPoolDestroy, , 11020, destroy_pool, -1, -1)                                        \
    ONE(X, cuGraphAddMemAllocNode, , 11040, add_node, -1, -1)                                      \
    ONE(X, cuGraphAddNode, , 12020, add_node, -1, -1)                                              \
    ONE(X, cuGraphAddNode, _v2, 12030, add_node, -1, -1)
// clang-format on

#define HOOK_ENUMERATOR(symbol, ...) HOOK_##symbol,
typedef enum hook_id {
    HOOKS(HOOK_ENUMERATOR) HOOK_COUNT
} hook_id;

#define NO_SUCH_SYMBOL 500 /* CUDA_ERROR_NOT_FOUND */

/* The shim's entry for the driver's calls. `stubs` are the preloaded functions, by id. */
typedef unsigned shim_entry(hook_id id, word *arguments, entry_point *const *stubs);
#define SHIM_LIBRARY "libcarpool-cuda.so.1"
#define SHIM_ENTRY "carpool_cuda_call"

/* Its other export. It lowers a card's bytes, as NVML gave them, to what the job may have. */
typedef void shim_shrinker(const char *nvml_uuid, uint64_t *unused, uint64_t *total);
#define SHIM_SHRINKER "carpool_cuda_shrink"
