/* The runtime's allocations, copies and fills. */
#include "base/util.h"
#include "runtime.h"

#include <stdlib.h>

#define POINTER(address) ((CUdeviceptr)(uintptr_t)(address))

cudaError_t cudaMalloc(void **address, size_t size) {
    *address = NULL;
    return size ? CALL(cuMemAlloc, (CUdeviceptr *)address, size) : cudaSuccess;
}

cudaError_t cudaFree(void *address) {
    return address ? cudaDeviceSynchronize() ?: CALL(cuMemFree, POINTER(address)) : runtime_enter();
}

cudaError_t cudaMallocAsync(void **address, size_t size, cudaStream_t stream) {
    return CALL(cuMemAllocAsync, (CUdeviceptr *)address, size, named(stream));
}

cudaError_t cudaFreeAsync(void *address, cudaStream_t stream) {
    return CALL(cuMemFreeAsync, POINTER(address), named(stream));
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *pool, int ordinal) {
    CUdevice device = 0;
    return runtime_device(ordinal, &device) ?: CALL(cuDeviceGetDefaultMemPool, pool, device);
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr name, void *value) {
    return CALL(cuMemPoolSetAttribute, pool, (CUmemPool_attribute)name, value);
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr name, void *value) {
    return CALL(cuMemPoolGetAttribute, pool, (CUmemPool_attribute)name, value);
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t least) {
    return CALL(cuMemPoolTrimTo, pool, least);
}

cudaError_t cudaDeviceGetGraphMemAttribute(int ordinal, enum cudaGraphMemAttributeType name,
                                           void *value) {
    CUdevice device = 0;
    return runtime_device(ordinal, &device)
               ?: CALL(cuDeviceGetGraphMemAttribute, device, (CUgraphMem_attribute)name, value);
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    return CALL(cuMemGetInfo, available, total);
}

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) {
    return CALL(cuMemHostAlloc, address, MAX(size, 1), flags);
}

cudaError_t cudaMallocHost(void **address, size_t size) {
    return cudaHostAlloc(address, size, 0);
}

cudaError_t cudaFreeHost(void *address) {
    return cudaDeviceSynchronize() ?: CALL(cuMemFreeHost, address);
}

cudaError_t cudaHostRegister(void *address, size_t size, unsigned flags) {
    return CALL(cuMemHostRegister, address, size, flags);
}

cudaError_t cudaHostUnregister(void *address) {
    return cudaDeviceSynchronize() ?: CALL(cuMemHostUnregister, address);
}

cudaError_t cudaHostGetDevicePointer(void **device_address, void *address, unsigned flags) {
    return CALL(cuMemHostGetDevicePointer, (CUdeviceptr *)device_address, address, flags);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *all, const void *address) {
    unsigned type = cudaMemoryTypeUnregistered;
    cudaError_t result = runtime_enter();
    *all = (struct cudaPointerAttributes){.device = cudaInvalidDeviceId};
    if (!result &&
        !DRIVER(cuPointerGetAttribute, &type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, POINTER(address)))
        result = DRIVER(cuPointerGetAttribute, &all->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                        POINTER(address));
    all->type = (enum cudaMemoryType)type;
    all->devicePointer = type == cudaMemoryTypeUnregistered ? NULL : (void *)address;
    all->hostPointer = type == cudaMemoryTypeDevice ? NULL : (void *)address;
    return runtime_note(result);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    (void)kind;
    return size ? CALL(cuMemcpyAsync, POINTER(to), POINTER(from), size, named(stream))
                : cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    return cudaMemcpyAsync(to, from, size, kind, NULL) ?: cudaStreamSynchronize(NULL);
}

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                              size_t width, size_t height, enum cudaMemcpyKind kind,
                              cudaStream_t stream) {
    cudaError_t result = cudaSuccess;
    for (size_t row = 0; row < height && !result; row++)
        result = cudaMemcpyAsync((char *)to + row * to_pitch, (const char *)from + row * from_pitch,
                                 width, kind, stream);
    return result;
}

/* Between cards that do not reach each other, the bytes pass through the host. */
cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device,
                                size_t size, cudaStream_t stream) {
    int current = 0;
    char *between = malloc(size + 1);
    if (!between)
        abort();
    cudaError_t result = cudaGetDevice(&current)
                             ?: cudaStreamSynchronize(stream)
                             ?: cudaSetDevice(from_device)
                             ?: cudaMemcpy(between, from, size, cudaMemcpyDefault)
                             ?: cudaSetDevice(to_device)
                             ?: cudaMemcpy(to, between, size, cudaMemcpyDefault);
    free(between);
    return cudaSetDevice(current) ?: result;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
    return size ? CALL(cuMemsetD8Async, POINTER(to), (unsigned char)value, size, named(stream))
                : cudaSuccess;
}

cudaError_t cudaMemset(void *to, int value, size_t size) {
    return cudaMemsetAsync(to, value, size, NULL);
}
