/* The runtime's devices and errors. Its codes and attributes have the driver's numbers. */
#include "runtime.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

static _Thread_local cudaError_t last_error;

static __typeof__(cuGetProcAddress) *look_up(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver)
        abort();
    return (__typeof__(cuGetProcAddress) *)dlsym(driver, "cuGetProcAddress_v2");
}

void *runtime_find(_Atomic(void *) *place, const char *name, int version) {
    void *function = *place;
    if (!function && (look_up()(name, &function, version, 0, NULL) || !function))
        abort();
    *place = function;
    return function;
}

cudaError_t runtime_note(cudaError_t result) {
    if (result && result != cudaErrorNotReady)
        last_error = result;
    return result;
}

static cudaError_t start(void) {
    static _Atomic bool started;
    cudaError_t result = started ? cudaSuccess : DRIVER(cuInit, 0);
    started = !result;
    return result;
}

cudaError_t runtime_device(int ordinal, CUdevice *device) {
    int count = 0;
    cudaError_t result = cudaGetDeviceCount(&count);
    return result                            ? result
           : ordinal < 0 || ordinal >= count ? cudaErrorInvalidDevice
                                             : DRIVER(cuDeviceGet, device, ordinal);
}

cudaError_t runtime_context(int ordinal, CUcontext *context) {
    CUdevice device = 0;
    return runtime_device(ordinal, &device) ?: DRIVER(cuDevicePrimaryCtxRetain, context, device);
}

cudaError_t runtime_enter(void) {
    CUcontext context = NULL;
    return start() ?: DRIVER(cuCtxGetCurrent, &context) ?: context ? cudaSuccess : cudaSetDevice(0);
}

cudaError_t cudaGetDeviceCount(int *count) {
    return runtime_note(start() ?: DRIVER(cuDeviceGetCount, count));
}

cudaError_t cudaSetDevice(int ordinal) {
    CUcontext context = NULL;
    return runtime_note(runtime_context(ordinal, &context) ?: DRIVER(cuCtxSetCurrent, context));
}

cudaError_t cudaGetDevice(int *ordinal) {
    CUdevice current = 0, each = 0;
    cudaError_t result = start();
    *ordinal = 0;
    if (!result && !DRIVER(cuCtxGetDevice, &current))
        while (!(result = runtime_device(*ordinal, &each)) && each != current)
            ++*ordinal;
    return runtime_note(result);
}

cudaError_t cudaDeviceSynchronize(void) {
    return CALL(cuCtxSynchronize);
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int ordinal) {
    CUdevice device = 0;
    return runtime_note(
        runtime_device(ordinal, &device)
            ?: DRIVER(cuDeviceGetAttribute, value, (CUdevice_attribute)attribute, device));
}

static int attribute_of(int ordinal, enum cudaDeviceAttr attribute) {
    int value = 0;
    cudaDeviceGetAttribute(&value, attribute, ordinal);
    return value;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *all, int ordinal) {
    CUdevice device = 0;
    cudaError_t result = runtime_device(ordinal, &device);
    if (result)
        return runtime_note(result);
#define GET(name) attribute_of(ordinal, cudaDevAttr##name)
    *all = (struct cudaDeviceProp){
        .major = GET(ComputeCapabilityMajor),
        .minor = GET(ComputeCapabilityMinor),
        .multiProcessorCount = GET(MultiProcessorCount),
        .warpSize = GET(WarpSize),
        .maxThreadsPerBlock = GET(MaxThreadsPerBlock),
        .maxThreadsPerMultiProcessor = GET(MaxThreadsPerMultiProcessor),
        .maxBlocksPerMultiProcessor = GET(MaxBlocksPerMultiprocessor),
        .maxThreadsDim = {GET(MaxBlockDimX), GET(MaxBlockDimY), GET(MaxBlockDimZ)},
        .maxGridSize = {GET(MaxGridDimX), GET(MaxGridDimY), GET(MaxGridDimZ)},
        .regsPerBlock = GET(MaxRegistersPerBlock),
        .regsPerMultiprocessor = GET(MaxRegistersPerMultiprocessor),
        .sharedMemPerBlock = (size_t)GET(MaxSharedMemoryPerBlock),
        .sharedMemPerBlockOptin = (size_t)GET(MaxSharedMemoryPerBlockOptin),
        .sharedMemPerMultiprocessor = (size_t)GET(MaxSharedMemoryPerMultiprocessor),
        .l2CacheSize = GET(L2CacheSize),
        .unifiedAddressing = GET(UnifiedAddressing),
        .canMapHostMemory = GET(CanMapHostMemory),
        .cooperativeLaunch = GET(CooperativeLaunch)};
#undef GET
    return runtime_note(DRIVER(cuDeviceGetName, all->name, sizeof all->name, device)
                            ?: DRIVER(cuDeviceGetUuid, &all->uuid, device)
                            ?: DRIVER(cuDeviceTotalMem, &all->totalGlobalMem, device));
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int ordinal, int other) {
    CUdevice from = 0, to = 0;
    return runtime_note(runtime_device(ordinal, &from)
                            ?: runtime_device(other, &to)
                            ?: DRIVER(cuDeviceCanAccessPeer, can, from, to));
}

cudaError_t cudaDeviceEnablePeerAccess(int other, unsigned flags) {
    CUcontext peer = NULL;
    return runtime_note(runtime_context(other, &peer)) ?: CALL(cuCtxEnablePeerAccess, peer, flags);
}

cudaError_t cudaDriverGetVersion(int *version) {
    return DRIVER(cuDriverGetVersion, version);
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *outcome) {
    return start()
               ?: (cudaError_t)look_up()(name, function, (int)version, flags,
                                         (CUdriverProcAddressQueryResult *)outcome);
}

cudaError_t cudaPeekAtLastError(void) {
    return last_error;
}

cudaError_t cudaGetLastError(void) {
    cudaError_t result = last_error;
    last_error = cudaSuccess;
    return result;
}

const char *cudaGetErrorString(cudaError_t error) {
    const char *text = NULL;
    DRIVER(cuGetErrorString, (CUresult)error, &text);
    return text;
}

const char *cudaGetErrorName(cudaError_t error) {
    return cudaGetErrorString(error);
}

/* For the functions that entry_points.py writes. */
int runtime_refuse(const char *name) {
    fprintf(stderr, "the stand-in for CUDA's runtime has no %s\n", name);
    return runtime_note(cudaErrorNotSupported);
}
