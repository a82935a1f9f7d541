/* A double of libcuda.so.1, compiled against the real header. With CARPOOL_DOUBLE_STRICT set, every
 * call needs a context. */
#include "cuda_double.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DEPTH 8

static char contexts[CARDS];
static _Thread_local int stack[DEPTH], depth;
static _Thread_local CUstreamCaptureMode capture_mode;

CUresult code(verdict result) {
    static const CUresult codes[] = {CUDA_SUCCESS,
                                     CUDA_ERROR_INVALID_VALUE,
                                     CUDA_ERROR_OUT_OF_MEMORY,
                                     CUDA_ERROR_UNKNOWN,
                                     CUDA_ERROR_NOT_INITIALIZED,
                                     CUDA_ERROR_INVALID_CONTEXT,
                                     CUDA_ERROR_DEVICE_UNAVAILABLE};
    return codes[result];
}

int current(void) {
    return depth ? stack[depth - 1] : -1;
}

bool may_disturb(void) {
    return !capture_is_global() || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED;
}

#define CURRENT current()
#define ANYWHERE(call) code(depth || !getenv("CARPOOL_DOUBLE_STRICT") ? (call) : CARD_NO_CONTEXT)

/* The real driver looks itself up, and must find its own functions. */
CUresult cuInit(unsigned flags) {
    int count = 0;
    void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (dlsym(self, "cuMemAlloc_v2") != (void *)cuMemAlloc)
        return CUDA_ERROR_UNKNOWN;
    verdict result = REQUIRE(flags == 0, card_start("cuda", "CUDA_VISIBLE_DEVICES"));
    card_count(&count);
    return result || count ? code(result) : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_OUT_OF_MEMORY        ? "out of memory"
            : error == CUDA_ERROR_DEVICE_UNAVAILABLE ? "the device is busy or unavailable"
            : error == CUDA_ERROR_NO_DEVICE          ? "no CUDA-capable device is detected"
                                                     : "the double refuses";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    return code(card_count(count));
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = DEVICE_BASE + ordinal;
    return code(REQUIRE(card_at(ordinal) >= 0, CARD_OK));
}

CUresult cuDeviceGetName(char *name, int capacity, CUdevice device) {
    snprintf(name, (size_t)capacity, "Double %d", card_at(device - DEVICE_BASE));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    return code(card_identify(device - DEVICE_BASE, uuid->bytes));
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
#define IS(name) [CU_DEVICE_ATTRIBUTE_##name]
    /* An H100's, except that it runs four blocks at a time. */
    static const int values[CU_DEVICE_ATTRIBUTE_MAX] = {
        IS(MULTIPROCESSOR_COUNT) = 2,
        IS(MAX_BLOCKS_PER_MULTIPROCESSOR) = 2,
        IS(COMPUTE_CAPABILITY_MAJOR) = 9,
        IS(MAX_THREADS_PER_MULTIPROCESSOR) = 2048,
        IS(MAX_THREADS_PER_BLOCK) = 1024,
        IS(MAX_BLOCK_DIM_X) = 1024,
        IS(MAX_BLOCK_DIM_Y) = 1024,
        IS(MAX_BLOCK_DIM_Z) = 64,
        IS(MAX_GRID_DIM_X) = INT32_MAX,
        IS(MAX_GRID_DIM_Y) = 65535,
        IS(MAX_GRID_DIM_Z) = 65535,
        IS(WARP_SIZE) = 32,
        IS(MAX_REGISTERS_PER_BLOCK) = 65536,
        IS(MAX_REGISTERS_PER_MULTIPROCESSOR) = 65536,
        IS(MAX_SHARED_MEMORY_PER_BLOCK) = 48 << 10,
        IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) = 227 << 10,
        IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR) = 228 << 10,
        IS(L2_CACHE_SIZE) = 50 << 20,
        IS(UNIFIED_ADDRESSING) = 1,
        IS(CAN_MAP_HOST_MEMORY) = 1,
        IS(COOPERATIVE_LAUNCH) = 1,
        IS(MEMORY_POOLS_SUPPORTED) = 1,
        IS(HOST_REGISTER_SUPPORTED) = 1,
        IS(READ_ONLY_HOST_REGISTER_SUPPORTED) = 1,
        IS(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) = 1,
        IS(HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) = 1,
        IS(GPU_DIRECT_RDMA_SUPPORTED) = 1,
        IS(GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) = 1};
#undef IS
    *value = attribute < CU_DEVICE_ATTRIBUTE_MAX ? values[attribute] : 0;
    return code(REQUIRE(card_at(device - DEVICE_BASE) >= 0, CARD_OK));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    int ordinal = device - DEVICE_BASE;
    *context = (CUcontext)(contexts + ordinal);
    return code(CARD_CLEAN_UP(card_make_context(ordinal)));
}

CUresult cuCtxPushCurrent(CUcontext context) {
    verdict result = CARD_CLEAN_UP(REQUIRE(depth < DEPTH, CARD_OK));
    if (!result)
        stack[depth++] = (int)((char *)context - contexts);
    return code(result);
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    if (depth > 0)
        *context = (CUcontext)(contexts + stack[--depth]);
    else
        card_violation("there is a context to pop");
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    card_entries++;
    *context = depth ? (CUcontext)(contexts + CURRENT) : NULL;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    *device = DEVICE_BASE + CURRENT;
    return depth ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    depth -= depth > 0;
    return context ? cuCtxPushCurrent(context) : CUDA_SUCCESS;
}

/* A context stays once it has been made. */
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *flags = 0;
    *active = card_has_context(device - DEVICE_BASE);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    return code(REQUIRE(card_at(device - DEVICE_BASE) >= 0, CARD_OK));
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
    return cuDevicePrimaryCtxRelease(device);
}

CUresult cuCtxDestroy(CUcontext context) {
    return code(REQUIRE(context, CARD_OK));
}

CUresult cuDeviceTotalMem(size_t *size, CUdevice device) {
    *size = card_size();
    return cuDevicePrimaryCtxRelease(device);
}

CUresult cuCtxSynchronize(void) {
    return IN_CONTEXT(capture_check_wait(NULL) ?: card_wait(NULL, CURRENT));
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *available, size_t *total) {
    return IN_CONTEXT(card_measure(CURRENT, available, total));
}

static bool is_valid(const CUmemAllocationProp *properties) {
    return properties->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
           properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
           !properties->win32HandleMetaData;
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    (void)option;
    *granularity = CARD_PAGE;
    return code(REQUIRE(is_valid(properties), CARD_OK));
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    card_extent *extent = NULL;
    if (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) /* it has no IMEX channel */
        return CUDA_ERROR_NOT_PERMITTED;
    CUresult result = ANYWHERE(CARD_CALL(REQUIRE(
        is_valid(properties) && !flags, card_create(properties->location.id, size, &extent))));
    if (extent)
        extent->label->unshareable = !properties->requestedHandleTypes;
    *handle = (uintptr_t)extent;
    return result;
}

static verdict retain(CUmemGenericAllocationHandle *handle, const void *address) {
    card_mapping found;
    if (card_is_ordinary(address) || !card_find_mapping(address, &found) || !card_has(found.extent))
        return CARD_FORBIDDEN;
    ((card_extent *)found.extent)->references++;
    *handle = (uintptr_t)found.extent;
    return CARD_OK;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    return IN_CONTEXT(CARD_CALL(retain(handle, address)));
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    return ANYWHERE(CARD_CLEAN_UP(card_release(as_pointer(handle))));
}

CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    return ANYWHERE(CARD_CALL(REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !flags,
                                      card_export_fd(as_pointer(handle), fd))));
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *fd,
                                        CUmemAllocationHandleType type) {
    card_extent *extent = NULL;
    CUresult result = IN_CONTEXT(CARD_CALL(REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                                   card_import_fd((int)(uintptr_t)fd, &extent))));
    *handle = (uintptr_t)extent;
    return result;
}

CUresult cuMemAddressReserve(CUdeviceptr *pointer, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    (void)hint;
    void *address = NULL;
    CUresult result = ANYWHERE(
        CARD_CALL(REQUIRE(!(alignment & (alignment - 1)) && !flags, card_reserve(size, &address))));
    *pointer = (uintptr_t)address;
    return result;
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t size) {
    return ANYWHERE(CARD_CLEAN_UP(REQUIRE(size, card_unreserve(as_pointer(pointer), size))));
}

CUresult cuMemMap(CUdeviceptr pointer, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    return ANYWHERE(CARD_CALL(
        REQUIRE(!offset && !flags, card_map(as_pointer(pointer), size, as_pointer(handle), 0))));
}

CUresult cuMemUnmap(CUdeviceptr pointer, size_t size) {
    return ANYWHERE(CARD_CLEAN_UP(REQUIRE(size, card_unmap(as_pointer(pointer), size))));
}

static verdict set_access(void *address, size_t size, const CUmemAccessDesc *list, size_t count) {
    verdict result = REQUIRE(count && size, CARD_OK);
    for (const CUmemAccessDesc *each = list; each < list + count && !result; each++)
        result = REQUIRE(each->location.type == CU_MEM_LOCATION_TYPE_DEVICE,
                         card_protect(address, size, each->location.id, each->flags));
    return result;
}

CUresult cuMemSetAccess(CUdeviceptr pointer, size_t size, const CUmemAccessDesc *access,
                        size_t count) {
    return ANYWHERE(CARD_CALL(set_access(as_pointer(pointer), size, access, count)));
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    return IN_CONTEXT(CARD_CALL(REQUIRE(flags == CU_STREAM_NON_BLOCKING,
                                        card_stream_create(CURRENT, (card_stream **)stream))));
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
    (void)priority;
    return cuStreamCreate(stream, flags);
}

CUresult cuStreamDestroy(CUstream stream) {
    return IN_CONTEXT(CARD_CLEAN_UP(card_stream_destroy((card_stream *)stream)));
}

static verdict wait_for_stream(CUstream stream) {
    verdict result = card_begin(false);
    if (result)
        return result;
    card_stream *own = stream_for(stream);
    card_entries--; /* the wait counts */
    card_end(CARD_OK);
    return capture_check_wait(own) ?: card_wait(own, 0);
}

CUresult cuStreamSynchronize(CUstream stream) {
    return IN_CONTEXT(REQUIRE(stream, wait_for_stream(stream)));
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
    command fill = {COMMAND_COPY, .to = as_pointer(to), .value = value, .size = size};
    return IN_CONTEXT(CARD_CALL(command_give(stream_for(stream), &fill)));
}

static verdict copy(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    command order = {COMMAND_COPY, .to = as_pointer(to), .from = as_pointer(from), .size = size};
    return command_give(stream_for(stream), &order);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    return IN_CONTEXT(CARD_CALL(copy(to, from, size, stream)));
}

CUresult cuMemcpyBatchAsync(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count,
                            CUmemcpyAttributes *attributes, size_t *starts, size_t attribute_count,
                            CUstream stream) {
    return IN_CONTEXT(CARD_CALL(
        REQUIRE(attribute_count == 1 && !*starts && stream && stream != CU_STREAM_LEGACY &&
                    attributes->srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
                card_queue_batch(stream_for(stream), (void **)to, (void **)from, sizes, count))));
}

/* Attention kernels describe their tensors so. Only the address is looked at. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *sizes, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    (void)map, (void)type, (void)rank, (void)sizes, (void)strides, (void)box, (void)steps;
    (void)interleave, (void)swizzle, (void)promotion, (void)fill;
    return IN_CONTEXT(
        CARD_CALL(REQUIRE(card_resolve(card_at(current()), address, 1, false), CARD_OK)));
}

CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) {
    (void)flags;
    return IN_CONTEXT(CARD_CALL(card_pin_new(size, address)));
}

CUresult cuMemFreeHost(void *address) {
    return IN_CONTEXT(CARD_CLEAN_UP(card_unpin(address, true)));
}

CUresult cuMemHostRegister(void *address, size_t size, unsigned flags) {
    return IN_CONTEXT(
        CARD_CALL(card_pin(address, size, flags & CU_MEMHOSTREGISTER_READ_ONLY, false)));
}

CUresult cuMemHostUnregister(void *address) {
    return IN_CONTEXT(CARD_CLEAN_UP(card_unpin(address, false)));
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *pointer, void *address, unsigned flags) {
    void *found = NULL;
    CUresult result = IN_CONTEXT(CARD_CALL(REQUIRE(!flags, card_locate(address, &found))));
    *pointer = (uintptr_t)found;
    return result;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    return IN_CONTEXT(
        CARD_CALL(REQUIRE(!(flags & ~(CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC)),
                          card_event_create((card_event **)event))));
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    return IN_CONTEXT(CARD_CALL(capture_record(stream_for(stream), (card_event *)event)));
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    (void)flags;
    return IN_CONTEXT(CARD_CALL(capture_follow(stream_for(stream), (card_event *)event)));
}

CUresult cuEventSynchronize(CUevent event) {
    return IN_CONTEXT(REQUIRE(may_disturb(), card_event_wait((card_event *)event)));
}

CUresult cuEventQuery(CUevent event) {
    bool happened = false;
    CUresult result = IN_CONTEXT(
        CARD_CALL(REQUIRE(may_disturb(), card_event_query((card_event *)event, &happened))));
    return result || happened ? result : CUDA_ERROR_NOT_READY;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    return IN_CONTEXT(
        CARD_CALL(card_event_interval((card_event *)start, (card_event *)end, milliseconds)));
}

CUresult cuEventDestroy(CUevent event) {
    return IN_CONTEXT(CARD_CLEAN_UP(card_event_destroy((card_event *)event)));
}

/* As over NVLink. */
CUresult cuDeviceGetP2PAttribute(int *value, CUdevice_P2PAttribute attribute, CUdevice from,
                                 CUdevice to) {
    *value = attribute != CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK &&
             card_reaches(from - DEVICE_BASE, to - DEVICE_BASE);
    return code(REQUIRE(from != to, CARD_OK));
}

CUresult cuDeviceCanAccessPeer(int *value, CUdevice from, CUdevice to) {
    *value = card_reaches(from - DEVICE_BASE, to - DEVICE_BASE);
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    int other = (int)((char *)peer - contexts);
    return IN_CONTEXT(REQUIRE(!flags, card_wait(NULL, other) ?: card_wait(NULL, CURRENT)
                                          ?: CARD_CALL(card_allow_peer(CURRENT, other))));
}

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t size) {
    return IN_CONTEXT(CARD_CALL(card_allocate(CURRENT, size, (void **)pointer)));
}

CUresult cuMemAllocManaged(CUdeviceptr *pointer, size_t size, unsigned flags) {
    return flags ? cuMemAlloc(pointer, size) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAllocPitch(CUdeviceptr *pointer, size_t *pitch, size_t width, size_t height,
                         unsigned element) {
    *pitch = round_up(width, (size_t)128 * element);
    return cuMemAlloc(pointer, *pitch * height);
}

CUresult cuArrayCreate(CUarray *array, const CUDA_ARRAY_DESCRIPTOR *layout) {
    return cuMemAlloc((CUdeviceptr *)array, layout->Width * layout->Height);
}

CUresult cuArrayDestroy(CUarray array) {
    return cuMemFree((uintptr_t)array);
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr pointer) {
    return IN_CONTEXT(CARD_CALL(card_find_allocation(as_pointer(pointer), (void **)base, size)));
}

static verdict describe(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
    card_mapping mapping = {0};
    int ordinal = 0;
    bool on_card = card_find_mapping(as_pointer(pointer), &mapping);
    if (!on_card && card_place_of(as_pointer(pointer)) != 0)
        return CARD_FORBIDDEN;
    while (ordinal < CARDS - 1 && card_at(ordinal) != mapping.card)
        ordinal++;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *(unsigned *)value = on_card ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
        return CARD_OK;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        *(int *)value = on_card ? ordinal : CURRENT;
        return CARD_OK;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        *(CUdeviceptr *)value = pointer;
        return card_resolve(card_at(CURRENT), as_pointer(pointer), 1, false) ? CARD_OK
                                                                             : CARD_FORBIDDEN;
    default:
        return card_violation("the double knows the attribute of a pointer");
    }
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
    return IN_CONTEXT(CARD_CALL(describe(value, attribute, pointer)));
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr base) {
    return IN_CONTEXT(CARD_CALL(card_ipc_export(as_pointer(base), handle->reserved)));
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *base, CUipcMemHandle handle, unsigned flags) {
    return IN_CONTEXT(CARD_CALL(REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS,
                                        card_ipc_open(CURRENT, handle.reserved, (void **)base))));
}

CUresult cuIpcCloseMemHandle(CUdeviceptr base) {
    return IN_CONTEXT(CARD_CLEAN_UP(card_free(as_pointer(base), true)));
}

/* The rest are for scripts/gpu-check's questions, which they only let run. */

CUresult cuStreamQuery(CUstream stream) {
    return cuStreamSynchronize(stream);
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr word, cuuint32_t value, unsigned flags) {
    (void)stream, (void)value, (void)flags;
    return IN_CONTEXT(CARD_CALL(card_locate(as_pointer(word), &(void *){NULL})));
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr word, cuuint32_t value, unsigned flags) {
    (void)flags;
    return cuMemcpyAsync(word, (uintptr_t)&value, sizeof value, stream);
}
