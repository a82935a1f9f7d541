/* A double of libascendcl.so. No registry has the vendor's header, so it is compiled against
 * Carpool's own declarations. Its pids differ from the kernel's, as they do in a container. */
#include "card.h"

#include "device/vendors/ascend_api.h"

#include <stdlib.h>
#include <unistd.h>

#define PID_OFFSET 5000000
#define READ_AND_WRITE 3
#define DECLARE(result, name, parameters) result name parameters;

ASCEND_CALLS(DECLARE)
ASCEND_OPTIONAL_CALLS(DECLARE)

static char contexts[CARDS];
static _Thread_local int current = -1;

static acl_result code(verdict result) {
    static const acl_result codes[] = {0, 107000, ASCEND_NO_MEMORY, 507899, 100001, 107002, 507033};
    return codes[result];
}

#define IN_CONTEXT(call) code(REQUIRE(current >= 0, call))

acl_result aclInit(const char *configuration) {
    int count = 0;
    (void)configuration;
    return card_count(&count) == CARD_OK ? ASCEND_ALREADY_STARTED
                                         : code(card_start("ascend", "ASCEND_RT_VISIBLE_DEVICES"));
}

const char *aclrtGetSocName(void) {
    return "Double";
}

acl_result aclrtGetDeviceCount(uint32_t *count) {
    return code(card_count((int *)count));
}

acl_result aclrtDeviceGetUuid(int32_t ordinal, acl_uuid *uuid) {
    return code(card_identify(ordinal, uuid->bytes));
}

acl_result aclrtSetDevice(int32_t ordinal) {
    current = ordinal;
    return code(CARD_CLEAN_UP(card_make_context(ordinal)));
}

acl_result aclrtGetCurrentContext(acl_context *context) {
    if (current >= 0)
        *context = contexts + current;
    return code(current < 0 ? CARD_NO_CONTEXT : CARD_OK);
}

acl_result aclrtSetCurrentContext(acl_context context) {
    if (context)
        current = (int)((char *)context - contexts);
    return code(CARD_CLEAN_UP(REQUIRE(context, CARD_OK)));
}

acl_result aclrtSynchronizeDevice(void) {
    return IN_CONTEXT(card_wait(NULL, current));
}

acl_result aclrtGetMemInfo(acl_memory_class memory, size_t *available, size_t *total) {
    return IN_CONTEXT(
        REQUIRE(memory == ASCEND_ALL_MEMORY, card_measure(current, available, total)));
}

/* With CARPOOL_DOUBLE_OLD set, it lacks the attribute. */
acl_result aclrtGetDeviceInfo(uint32_t ordinal, unsigned attribute, int64_t *value) {
    *value = (int64_t)card_size();
    return getenv("CARPOOL_DOUBLE_OLD")
               ? ASCEND_UNSUPPORTED
               : code(REQUIRE(card_at((int)ordinal) >= 0 && attribute == ASCEND_TOTAL_MEMORY,
                              CARD_OK));
}

acl_result aclrtMallocPhysical(acl_extent *extent, size_t size, const acl_properties *properties,
                               uint64_t flags) {
    return IN_CONTEXT(CARD_CALL(
        REQUIRE(properties->location.type == ASCEND_ON_DEVICE &&
                    properties->memory_class == ASCEND_LARGE_PAGES && !flags,
                card_create((int)properties->location.id, size, (card_extent **)extent))));
}

acl_result aclrtFreePhysical(acl_extent extent) {
    return IN_CONTEXT(CARD_CLEAN_UP(card_release(extent)));
}

acl_result aclrtMemExportToShareableHandle(acl_extent extent, acl_handle_type type, uint64_t flags,
                                           uint64_t *token) {
    return IN_CONTEXT(
        CARD_CALL(REQUIRE(type == ASCEND_BY_TOKEN && !flags, card_export_token(extent, token))));
}

acl_result aclrtDeviceGetBareTgid(int32_t *pid) {
    *pid = getpid() + PID_OFFSET;
    return IN_CONTEXT(CARD_CALL(CARD_OK));
}

acl_result aclrtMemSetPidToShareableHandle(uint64_t token, int32_t *pids, size_t count) {
    return IN_CONTEXT(CARD_CALL(REQUIRE(count == 1, card_allow(token, *pids))));
}

acl_result aclrtMemImportFromShareableHandle(uint64_t token, int32_t ordinal, acl_extent *extent) {
    return IN_CONTEXT(
        CARD_CALL(REQUIRE(ordinal == current, card_import_token(token, getpid() + PID_OFFSET,
                                                                (card_extent **)extent))));
}

acl_result aclrtReserveMemAddress(void **address, size_t size, size_t alignment, void *hint,
                                  uint64_t flags) {
    return IN_CONTEXT(
        CARD_CALL(REQUIRE(!alignment && !hint && !flags, card_reserve(size, address))));
}

acl_result aclrtReleaseMemAddress(void *address) {
    return IN_CONTEXT(CARD_CLEAN_UP(card_unreserve(address, 0)));
}

acl_result aclrtMapMem(void *address, size_t size, size_t offset, acl_extent extent,
                       uint64_t flags) {
    return IN_CONTEXT(
        CARD_CALL(REQUIRE(!offset && !flags, card_map(address, size, extent, READ_AND_WRITE))));
}

acl_result aclrtUnmapMem(void *address) {
    return IN_CONTEXT(CARD_CLEAN_UP(card_unmap(address, 0)));
}

acl_result aclrtMemSetAccess(void *address, size_t size, acl_access *access, size_t count) {
    return IN_CONTEXT(
        CARD_CALL(REQUIRE(count == 1 && access->location.type == ASCEND_ON_DEVICE,
                          card_protect(address, size, (int)access->location.id, access->flags))));
}

acl_result aclrtCreateStream(acl_stream *stream) {
    return IN_CONTEXT(CARD_CALL(card_stream_create(current, (card_stream **)stream)));
}

acl_result aclrtDestroyStream(acl_stream stream) {
    return IN_CONTEXT(CARD_CLEAN_UP(card_stream_destroy(stream)));
}

acl_result aclrtSynchronizeStream(acl_stream stream) {
    return IN_CONTEXT(REQUIRE(stream, card_wait(stream, 0)));
}

acl_result aclrtMemsetAsync(void *to, size_t room, int32_t value, size_t size, acl_stream stream) {
    return IN_CONTEXT(CARD_CALL(REQUIRE(size <= room, card_queue(stream, to, NULL, value, size))));
}

static verdict describe(const void *address, acl_pointer_facts *facts) {
    facts->location.type = card_place_of(address) ? ASCEND_ON_DEVICE : ASCEND_ON_HOST;
    return card_place_of(address) < 0 ? CARD_FAULT : CARD_OK;
}

acl_result aclrtPointerGetAttributes(const void *address, acl_pointer_facts *facts) {
    return IN_CONTEXT(CARD_CLEAN_UP(describe(address, facts)));
}

static bool goes(acl_direction direction, const void *to, const void *from) {
    return direction == (card_place_of(to) > 0 ? ASCEND_TO_DEVICE : 0U) +
                            (card_place_of(from) > 0 ? ASCEND_FROM_DEVICE : 0U);
}

acl_result aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t size,
                            acl_direction direction, acl_stream stream) {
    return IN_CONTEXT(CARD_CALL(REQUIRE(size <= room && goes(direction, to, from) &&
                                            card_place_of(to) >= 0 && card_place_of(from) >= 0,
                                        card_queue(stream, to, from, 0, size))));
}

static verdict copy_now(void *to, const void *from, size_t size) {
    card_stream *stream = NULL;
    card_stream_create(current, &stream);
    verdict result = card_queue(stream, to, from, 0, size);
    card_stream_destroy(stream);
    return result;
}

acl_result aclrtMemcpy(void *to, size_t room, const void *from, size_t size,
                       acl_direction direction) {
    return IN_CONTEXT(
        CARD_CALL(REQUIRE(size <= room && goes(direction, to, from), copy_now(to, from, size))));
}

static bool goes_one_way(void **to, void **from, size_t count, const acl_copy_attributes *way) {
    bool all = way->to.type != way->from.type;
    for (size_t i = 0; i < count; i++)
        all &= card_place_of(to[i]) == (int)way->to.type &&
               card_place_of(from[i]) == (int)way->from.type;
    return all;
}

acl_result aclrtMemcpyBatchAsync(void **to, size_t *rooms, void **from, size_t *sizes, size_t count,
                                 acl_copy_attributes *ways, size_t *starts, size_t way_count,
                                 size_t *failed, acl_stream stream) {
    return IN_CONTEXT(CARD_CALL(REQUIRE(rooms && failed && way_count == 1 && !*starts &&
                                            goes_one_way(to, from, count, ways),
                                        card_queue_batch(stream, to, from, sizes, count))));
}

acl_result aclrtMallocHost(void **address, size_t size) {
    return IN_CONTEXT(CARD_CALL(card_pin_new(size, address)));
}

acl_result aclrtFreeHost(void *address) {
    return IN_CONTEXT(CARD_CLEAN_UP(card_unpin(address, true)));
}

acl_result aclrtHostRegister(void *address, uint64_t size, acl_host_use use,
                             void **device_address) {
    return IN_CONTEXT(
        CARD_CALL(REQUIRE(use == ASCEND_HOST_MAPPED, card_pin(address, size, false, true))
                      ?: card_locate(address, device_address)));
}

acl_result aclrtHostUnregister(void *address) {
    return IN_CONTEXT(CARD_CLEAN_UP(card_unpin(address, false)));
}

acl_result aclrtCreateEventWithFlag(acl_event *event, uint32_t flags) {
    return IN_CONTEXT(CARD_CALL(
        REQUIRE(flags == ASCEND_FOLLOWS_STREAM, card_event_create((card_event **)event))));
}

acl_result aclrtRecordEvent(acl_event event, acl_stream stream) {
    return IN_CONTEXT(CARD_CALL(card_event_record(event, stream)));
}

acl_result aclrtQueryEventStatus(acl_event event, acl_event_state *state) {
    bool happened = false;
    acl_result result = IN_CONTEXT(CARD_CALL(card_event_query(event, &happened)));
    *state = happened ? ASCEND_COMPLETE : 0;
    return result;
}

acl_result aclrtDestroyEvent(acl_event event) {
    return IN_CONTEXT(CARD_CLEAN_UP(card_event_destroy(event)));
}

acl_result aclrtMalloc(void **address, size_t size, unsigned policy) {
    (void)policy;
    return IN_CONTEXT(CARD_CALL(card_allocate(current, size, address)));
}

acl_result aclrtFree(void *address) {
    return IN_CONTEXT(CARD_CLEAN_UP(card_free(address, false)));
}
