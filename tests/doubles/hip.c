/* A double of libamdhip64.so, compiled against the real header. CARPOOL_DOUBLE_HIP_VERSION makes it
 * another release, which before 7.1 takes the address of an fd. */
#include "card.h"

#include <hip/hip_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>

#define TAKES_FDS_BY_VALUE 70100000

static _Thread_local int current;
static _Thread_local hipError_t last_error;
static _Thread_local hipStreamCaptureMode capture_mode;

static hipError_t code(verdict result) {
    static const hipError_t codes[] = {hipSuccess,      hipErrorInvalidValue,   hipErrorOutOfMemory,
                                       hipErrorUnknown, hipErrorNotInitialized, hipErrorUnknown,
                                       hipErrorUnknown};
    last_error = result ? codes[result] : last_error;
    return codes[result];
}

static int version(void) {
    const char *given = getenv("CARPOOL_DOUBLE_HIP_VERSION");
    return given ? (int)strtol(given, NULL, 10) : HIP_VERSION;
}

static verdict start(void) {
    return card_start("hip", "HIP_VISIBLE_DEVICES");
}

hipError_t hipRuntimeGetVersion(int *number) {
    *number = version();
    return code(start());
}

const char *hipGetErrorString(hipError_t error) {
    return error == hipErrorOutOfMemory ? "out of memory" : "the double refuses";
}

hipError_t hipGetLastError(void) {
    hipError_t error = last_error;
    last_error = hipSuccess;
    return error;
}

hipError_t hipGetDeviceCount(int *count) {
    return code(start() ?: card_count(count));
}

hipError_t hipGetDevice(int *ordinal) {
    *ordinal = current;
    return code(start());
}

hipError_t hipSetDevice(int ordinal) {
    current = ordinal;
    return code(start() ?: card_make_context(ordinal));
}

hipError_t hipDeviceGetName(char *name, int capacity, hipDevice_t device) {
    snprintf(name, (size_t)capacity, "Double %d", card_at(device));
    return hipSuccess;
}

hipError_t hipDeviceGetUuid(hipUUID *uuid, hipDevice_t device) {
    return code(card_identify(device, uuid->bytes));
}

hipError_t hipDeviceSynchronize(void) {
    return code(card_wait(NULL, current));
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) {
    hipStreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return hipSuccess;
}

hipError_t hipDeviceTotalMem(size_t *size, hipDevice_t device) {
    *size = card_size();
    return code(REQUIRE(card_at(device) >= 0, CARD_OK));
}

hipError_t hipDevicePrimaryCtxGetState(hipDevice_t device, unsigned *flags, int *active) {
    *flags = 0;
    *active = card_has_context(device);
    return hipSuccess;
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *status) {
    *status = hipStreamCaptureStatusNone;
    return code(REQUIRE(stream, CARD_OK));
}

hipError_t hipMemGetInfo(size_t *available, size_t *total) {
    return code(card_measure(current, available, total));
}

static bool is_shareable(const hipMemAllocationProp *properties) {
    return properties->type == hipMemAllocationTypePinned &&
           properties->requestedHandleType == hipMemHandleTypePosixFileDescriptor &&
           properties->location.type == hipMemLocationTypeDevice;
}

hipError_t hipMemGetAllocationGranularity(size_t *granularity,
                                          const hipMemAllocationProp *properties,
                                          hipMemAllocationGranularity_flags option) {
    (void)option;
    *granularity = 4096;
    return code(REQUIRE(is_shareable(properties), CARD_OK));
}

hipError_t hipMemCreate(hipMemGenericAllocationHandle_t *handle, size_t size,
                        const hipMemAllocationProp *properties, unsigned long long flags) {
    return code(
        CARD_CALL(REQUIRE(is_shareable(properties) && properties->location.id == current && !flags,
                          card_create(current, size, (card_extent **)handle))));
}

hipError_t hipMemRelease(hipMemGenericAllocationHandle_t handle) {
    card_extent *extent = (card_extent *)handle;
    return code(CARD_CLEAN_UP(REQUIRE(!card_is_mapped(extent), card_release(extent))));
}

hipError_t hipMemExportToShareableHandle(void *fd, hipMemGenericAllocationHandle_t handle,
                                         hipMemAllocationHandleType type,
                                         unsigned long long flags) {
    return code(CARD_CALL(REQUIRE(type == hipMemHandleTypePosixFileDescriptor && !flags,
                                  card_export_fd((card_extent *)handle, fd))));
}

hipError_t hipMemImportFromShareableHandle(hipMemGenericAllocationHandle_t *handle, void *given,
                                           hipMemAllocationHandleType type) {
    int fd = version() < TAKES_FDS_BY_VALUE ? *(const int *)given : (int)(uintptr_t)given;
    return code(CARD_CALL(REQUIRE(type == hipMemHandleTypePosixFileDescriptor,
                                  card_import_fd(fd, (card_extent **)handle))));
}

hipError_t hipMemAddressReserve(void **address, size_t size, size_t alignment, void *hint,
                                unsigned long long flags) {
    (void)hint;
    return code(
        CARD_CALL(REQUIRE(!(alignment & (alignment - 1)) && !flags, card_reserve(size, address))));
}

hipError_t hipMemAddressFree(void *address, size_t size) {
    return code(CARD_CLEAN_UP(REQUIRE(size, card_unreserve(address, size))));
}

hipError_t hipMemMap(void *address, size_t size, size_t offset,
                     hipMemGenericAllocationHandle_t handle, unsigned long long flags) {
    return code(
        CARD_CALL(REQUIRE(!offset && !flags, card_map(address, size, (card_extent *)handle, 0))));
}

hipError_t hipMemUnmap(void *address, size_t size) {
    return code(CARD_CLEAN_UP(REQUIRE(size, card_unmap(address, size))));
}

static verdict set_access(void *address, size_t size, const hipMemAccessDesc *list, size_t count) {
    verdict result = REQUIRE(count && size, CARD_OK);
    for (const hipMemAccessDesc *each = list; each < list + count && !result; each++)
        result = REQUIRE(each->location.type == hipMemLocationTypeDevice,
                         card_protect(address, size, each->location.id, each->flags));
    return result;
}

hipError_t hipMemSetAccess(void *address, size_t size, const hipMemAccessDesc *access,
                           size_t count) {
    return code(CARD_CALL(set_access(address, size, access, count)));
}

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) {
    return code(CARD_CALL(REQUIRE(flags == hipStreamNonBlocking,
                                  card_stream_create(current, (card_stream **)stream))));
}

hipError_t hipStreamDestroy(hipStream_t stream) {
    return code(CARD_CLEAN_UP(card_stream_destroy((card_stream *)stream)));
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
    return code(REQUIRE(stream, card_wait((card_stream *)stream, 0)));
}

hipError_t hipMemsetAsync(void *to, int value, size_t size, hipStream_t stream) {
    return code(CARD_CALL(card_queue((card_stream *)stream, to, NULL, value, size)));
}

hipError_t hipMemcpyAsync(void *to, const void *from, size_t size, hipMemcpyKind kind,
                          hipStream_t stream) {
    return code(CARD_CALL(
        REQUIRE(kind == hipMemcpyDefault, card_queue((card_stream *)stream, to, from, 0, size))));
}

hipError_t hipMemcpyBatchAsync(void **to, void **from, size_t *sizes, size_t count,
                               hipMemcpyAttributes *attributes, size_t *starts,
                               size_t attribute_count, size_t *failed, hipStream_t stream) {
    return code(
        CARD_CALL(REQUIRE(!attributes && !starts && !attribute_count && failed,
                          card_queue_batch((card_stream *)stream, to, from, sizes, count))));
}

hipError_t hipHostMalloc(void **address, size_t size, unsigned flags) {
    (void)flags;
    return code(CARD_CALL(card_pin_new(size, address)));
}

hipError_t hipHostFree(void *address) {
    return code(CARD_CLEAN_UP(card_unpin(address, true)));
}

hipError_t hipHostRegister(void *address, size_t size, unsigned flags) {
    (void)flags; /* as the runtime does with hipHostRegisterReadOnly */
    return code(CARD_CALL(card_pin(address, size, false, true)));
}

hipError_t hipHostUnregister(void *address) {
    return code(CARD_CLEAN_UP(card_unpin(address, false)));
}

hipError_t hipHostGetDevicePointer(void **device_address, void *address, unsigned flags) {
    return code(CARD_CALL(REQUIRE(!flags, card_locate(address, device_address))));
}

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
    return code(CARD_CALL(
        REQUIRE(flags == hipEventDisableTiming, card_event_create((card_event **)event))));
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
    return code(CARD_CALL(card_event_record((card_event *)event, (card_stream *)stream)));
}

hipError_t hipEventQuery(hipEvent_t event) {
    bool happened = false;
    hipError_t result = code(CARD_CALL(card_event_query((card_event *)event, &happened)));
    return result || happened ? result : hipErrorNotReady;
}

hipError_t hipEventDestroy(hipEvent_t event) {
    return code(CARD_CLEAN_UP(card_event_destroy((card_event *)event)));
}

hipError_t hipDeviceCanAccessPeer(int *value, int from, int to) {
    *value = card_reaches(from, to);
    return hipSuccess;
}

hipError_t hipMalloc(void **address, size_t size) {
    return code(CARD_CALL(card_allocate(current, size, address)));
}

hipError_t hipFree(void *address) {
    return code(CARD_CLEAN_UP(card_free(address, false)));
}

hipError_t hipMemGetAddressRange(hipDeviceptr_t *base, size_t *size, hipDeviceptr_t address) {
    return code(CARD_CALL(card_find_allocation(address, base, size)));
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t *handle, void *base) {
    return code(CARD_CALL(card_ipc_export(base, handle->reserved)));
}

hipError_t hipIpcOpenMemHandle(void **base, hipIpcMemHandle_t handle, unsigned flags) {
    return code(CARD_CALL(REQUIRE(flags == hipIpcMemLazyEnablePeerAccess,
                                  card_ipc_open(current, handle.reserved, base))));
}

hipError_t hipIpcCloseMemHandle(void *base) {
    return code(CARD_CLEAN_UP(card_free(base, true)));
}
