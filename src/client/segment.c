/* Opening, creating, publishing and removing segments. */
#include "client/segment.h"

#include "base/error.h"
#include "base/file.h"
#include "base/fork.h"
#include "base/settings.h"
#include "base/text.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>

carpool_segment_info segment_info_from(const segment_record *record) {
    const device *device = device_by_uuid(record->device);
    return (carpool_segment_info){.name = record->name,
                                  .name_space = record->name_space,
                                  .device = device ? device->name : record->device,
                                  .size = record->size,
                                  .version = record->version,
                                  .owner = record->owner,
                                  .mode = record->mode,
                                  .attached = record->attached,
                                  .writable = record->writable};
}

static void describe(carpool_segment *segment, const segment_record *record) {
    segment->record = *record;
    segment->info = segment_info_from(&segment->record);
}

int request_set_namespace(daemon_request *request) {
    const char *name_space = setting_get(SETTING_NAMESPACE);
    if (!name_space)
        return 0;
    text_copy(request->name_space, NAMESPACE_CAPACITY, name_space);
    return name_check("CARPOOL_NAMESPACE", name_space, NAMESPACE_CAPACITY);
}

/* A NULL device stands for any. */
static int request_set_names(daemon_request *request, const char *name, const char *device_name) {
    const device *device = NULL;
    int status = name_check("the segment's name", name, NAME_CAPACITY);
    if (status == 0 && device_name)
        status = device_find(device_name, &device);
    if (status < 0)
        return status;
    text_copy(request->name, NAME_CAPACITY, name);
    text_copy(request->device, UUID_CAPACITY, device ? device->uuid : "");
    return request_set_namespace(request);
}

static int read_table(carpool_segment *segment, int fd) {
    void *bytes = NULL;
    size_t size = 0;
    int status = blob_read(fd, &bytes, &size);
    if (status == 0)
        status = table_decode(&segment->table, bytes, size, segment->record.size);
    free(bytes);
    return status;
}

static int attach(carpool_segment *segment, call *call, const carpool_segment_options *options) {
    int status = hold_map(segment->hold, call_take_extent(call), options->access, NULL);
    if (status == 0 && call->reply_fds.count)
        status = read_table(segment, call->reply_fds.fds[0]);
    const char *key = segment->table.key;
    if (status == 0 && options->key && (!key || strcmp(key, options->key) != 0))
        status = fail(EEXIST, "it has the key \"%s\", not \"%s\"; replace it or use another name",
                      key ? key : "", options->key);
    return status;
}

/* The daemon does not keep us waiting: it gives an fd that hangs up when asking again is
 * worthwhile. */
static int await_change(const call *call, instant deadline) {
    int status = wait_for_fd(call->reply_fds.fds[0], POLLIN, deadline);
    if (status == 0 && clock_now() < deadline)
        return 0;
    if (status == -EINTR)
        return status;
    int code = call->request.flags & FLAG_CLAIM ? ETIMEDOUT : ENOENT;
    return fail(code, "after waiting, %.*s", (int)sizeof call->reply.text, call->reply.text);
}

/* Asks until the answer is an attachment or a draft. Leaves a hold in `call` in any case. */
static int ask(call *call, double timeout) {
    instant deadline = deadline_after(timeout);
    hold *waiting = NULL; /* kept until the next answer, so that version numbers carry on */
    int status = 0;
    while (status == 0) {
        status = hold_create(&call->hold);
        if (status < 0)
            break;
        call->hold->flags = call->request.flags;
        text_copy(call->hold->name, NAME_CAPACITY, call->request.name);
        text_copy(call->hold->name_space, NAMESPACE_CAPACITY, call->request.name_space);
        double left = (double)MAX(deadline - clock_now(), 1) / SECOND;
        status = connection_call(call, timeout > 0 ? left : timeout);
        if (status < 0 || call->reply.kind != HOLD_WAIT)
            break;
        hold_drop(waiting);
        waiting = call->hold;
        call->hold = NULL;
        status = await_change(call, deadline);
        fd_list_close(&call->reply_fds);
    }
    hold_drop(waiting);
    return status;
}

static int check_options(carpool_segment_options *options, const carpool_segment_options *given) {
    int status = options_read(options, sizeof *options, given);
    if (status == 0 && (unsigned)options->access > CARPOOL_COPY_ON_WRITE)
        return fail(EINVAL, "the access is not one of carpool_access");
    if (status == 0 && options->mode > 0777)
        return fail(EINVAL, "the mode %#o has bits beyond 0777", options->mode);
    return status;
}

static int acquire(const char *name, const carpool_segment_options *given, uint32_t flags,
                   carpool_segment **acquired) {
    carpool_segment_options options;
    call call = {.request = {.operation = DAEMON_OPEN}};
    int status = check_options(&options, given);
    if (status < 0)
        return status;
    if (flags & FLAG_CLAIM) {
        options.device = options.device ? options.device : host_device.name;
        flags |= options.replace ? FLAG_REPLACE : 0;
    }
    flags |= options.access == CARPOOL_READ_WRITE ? FLAG_WRITABLE : 0;
    call.request.flags = flags | (options.timeout != 0 ? FLAG_WAIT : 0);
    call.request.newer_than = options.newer_than;
    status = request_set_names(&call.request, name, options.device);
    if (status < 0)
        return status;
    carpool_segment *segment = calloc(1, sizeof *segment);
    if (!segment)
        return fail_no_memory();
    status = ask(&call, options.timeout);
    segment->hold = call.hold;
    segment->timeout = options.timeout;
    if (status == 0 && call.reply.kind == HOLD_DRAFT)
        call.reply.segment.mode = options.mode ? options.mode : 0600;
    describe(segment, &call.reply.segment);
    if (status == 0)
        status = call.reply.kind == HOLD_DRAFT ? table_set_key(&segment->table, options.key)
                                               : attach(segment, &call, &options);
    fd_list_close(&call.reply_fds);
    if (status < 0) {
        carpool_segment_close(segment);
        const char *verb = flags & FLAG_EXCLUSIVE ? "create" : "open";
        return fail_while(status, "cannot %s \"%s\"", verb, name);
    }
    *acquired = segment;
    return 0;
}

int carpool_segment_open(const char *name, const carpool_segment_options *options,
                         carpool_segment **segment) {
    return acquire(name, options, 0, segment);
}

int carpool_segment_claim(const char *name, const carpool_segment_options *options,
                          carpool_segment **segment) {
    return acquire(name, options, FLAG_CLAIM, segment);
}

int carpool_segment_create(const char *name, uint64_t size, const carpool_segment_options *options,
                           carpool_segment **draft) {
    carpool_segment *segment = NULL;
    int status = acquire(name, options, FLAG_CLAIM | FLAG_EXCLUSIVE, &segment);
    if (status == 0)
        status = carpool_segment_reserve(segment, size);
    if (status < 0) {
        carpool_segment_close(segment);
        return status;
    }
    *draft = segment;
    return 0;
}

int segment_require_draft(const carpool_segment *segment) {
    if (segment->hold->orphaned)
        return fail(EINVAL, "the draft of \"%s\" stayed with this process's parent",
                    segment->info.name);
    if (segment->info.version)
        return fail(EINVAL, "\"%s\" is already published", segment->info.name);
    return 0;
}

int carpool_segment_reserve(carpool_segment *draft, uint64_t size) {
    return carpool_private_reserve_and_fill(draft, size, NULL);
}

int carpool_private_reserve_and_fill(carpool_segment *draft, uint64_t size, const filler *filler) {
    int status = segment_require_draft(draft);
    if (status < 0)
        return status;
    if (draft->hold->address)
        return fail(EINVAL, "the draft of \"%s\" already has memory", draft->info.name);
    call call = {.request = {.operation = DAEMON_RESERVE, .size = size}, .hold = draft->hold};
    status = connection_call(&call, draft->timeout);
    if (status == 0)
        status = hold_map(draft->hold, call_take_extent(&call), CARPOOL_READ_WRITE, filler);
    if (status < 0)
        return fail_while(status, "cannot create \"%s\" (%s) on %s", draft->info.name,
                          size_format(size).text, draft->info.device);
    draft->info.size = draft->record.size = size;
    return 0;
}

static int encode_table(const table *table, fd_list *fds) {
    char *bytes = NULL;
    size_t size = 0;
    int status = table_encode(table, &bytes, &size);
    if (status == 0 && size) {
        int fd = blob_create(bytes, size);
        fd_list_add(fds, fd);
        status = MIN(fd, 0);
    }
    free(bytes);
    return status;
}

/* Sealing under a region would turn its next transfer into a segmentation fault. */
static int seal(hold *hold) {
    fork_lock();
    carpool_access before = hold->access;
    bool registered = hold->regions && before != CARPOOL_READ;
    if (!registered)
        hold->access = CARPOOL_READ;
    fork_unlock();
    if (registered)
        return fail(EBUSY, "it is registered with a transfer engine; deregister it first");
    int status = hold->device->seal(&hold->extent, hold->address,
                                    device_extent_size(hold->device, hold->size));
    fork_lock();
    hold->access = status < 0 ? before : CARPOOL_READ;
    fork_unlock();
    return status;
}

/* Lets children inherit what was a draft. */
static void open_to_children(hold *hold) {
    fork_lock();
    fd_leave_to_children(hold->extent.fd);
    hold->device->inherit(hold->address, device_extent_size(hold->device, hold->size));
    hold->inherited = true;
    fork_unlock();
}

int carpool_segment_publish(carpool_segment *draft, bool writable) {
    int status = segment_require_draft(draft);
    if (status < 0)
        return status;
    call call = {.request = {.operation = DAEMON_PUBLISH,
                             .mode = draft->info.mode,
                             .flags = writable ? FLAG_WRITABLE : 0},
                 .hold = draft->hold};
    if (!draft->hold->address)
        status = fail(EINVAL, "it has no memory yet");
    if (status == 0)
        status = encode_table(&draft->table, &call.request_fds);
    if (status == 0 && !writable)
        status = seal(draft->hold);
    if (status == 0)
        status = connection_call(&call, draft->timeout);
    fd_list_close(&call.request_fds);
    draft->info.writable = draft->hold->access == CARPOOL_READ_WRITE;
    if (status < 0)
        return fail_while(status, "cannot publish \"%s\"", draft->info.name);
    open_to_children(draft->hold);
    describe(draft, &call.reply.segment);
    return 0;
}

void *carpool_segment_address(const carpool_segment *segment) {
    return segment->hold->address;
}

const carpool_segment_info *carpool_segment_describe(const carpool_segment *segment) {
    return &segment->info;
}

int carpool_private_scratch_view(carpool_segment *segment, void **address) {
    hold *hold = segment->hold;
    int status = 0;
    fork_lock();
    if (!hold->scratch_view)
        status = hold->device->map(&hold->extent, 0, device_extent_size(hold->device, hold->size),
                                   CARPOOL_COPY_ON_WRITE, true, &hold->scratch_view);
    if (status == 0)
        *address = hold->scratch_view;
    fork_unlock();
    return status;
}

int carpool_private_abandon_draft(carpool_segment *segment) {
    call call = {.request.operation = DAEMON_ABANDON, .hold = segment->hold};
    fork_lock();
    bool is_draft = segment->hold->kind == HOLD_DRAFT && !segment->hold->orphaned;
    fork_unlock();
    return is_draft ? connection_call(&call, 1) : 0;
}

void carpool_segment_close(carpool_segment *segment) {
    if (!segment)
        return;
    hold_drop(segment->hold);
    table_clear(&segment->table);
    free(segment);
}

int carpool_segment_remove(const char *name, const char *device_name) {
    call call = {.request = {.operation = DAEMON_REMOVE}};
    int status = request_set_names(&call.request, name, device_name);
    if (status < 0)
        return status;
    status = connection_call(&call, 0);
    return status < 0 ? fail_while(status, "cannot remove \"%s\"", name) : 0;
}
