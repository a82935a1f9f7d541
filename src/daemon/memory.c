/* The requests that grant and name memory. */
#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "daemon/room.h"
#include "device/host.h"
#include "protocol/table.h"

#include <fcntl.h>

void reply_describe(exchange *exchange, const tenant_hold *hold) {
    exchange->reply.kind = hold->kind;
    exchange->reply.extent = hold->extent ? hold->extent->id : 0;
    exchange->reply.segment.size = hold->extent ? hold->extent->size : 0;
    text_copy(exchange->reply.segment.device, UUID_CAPACITY, hold->pool->facts.uuid);
}

int reply_with_handle(exchange *exchange, const tenant_hold *hold, bool writable) {
    pool *pool = hold->pool;
    extent *extent = hold->extent;
    extent_handle copy = NO_EXTENT;
    const device *device = NULL;
    int status = pool_load_driver(pool, &device);
    if (status == 0)
        status = device->operations->export(device, &extent->handle, writable,
                                            exchange->request.importer, &copy);
    if (status != 0)
        return fail_while(status, "in the daemon");
    if (hold->kind == HOLD_BUFFER && pool->facts.on_host) /* the tenant's mapping keeps it alive */
        extent_release_handle(extent);
    fd_list_add(&exchange->reply_fds, copy.fd);
    exchange->reply.token = copy.token;
    exchange->reply.flags |= extent->empty ? FLAG_EMPTY : 0;
    reply_describe(exchange, hold);
    return 0;
}

static int grant_new_extent(exchange *exchange, tenant_hold *hold, hold_kind kind) {
    ledger *ledger = &exchange->tenant->state->ledger;
    extent *extent = NULL;
    int status = ledger_new_extent(ledger, hold->pool, 0, exchange->request.size, &extent);
    if (status == 0)
        status = room_admit(exchange, &extent, 1);
    if (status < 0) {
        ledger_drop(ledger, extent);
        return status;
    }
    hold_set(hold, kind, extent);
    status = reply_with_handle(exchange, hold, true);
    if (status < 0)
        hold_set(hold, kind, NULL);
    return status;
}

static int find_pool(exchange *exchange, pool **pool) {
    return ledger_find_pool(&exchange->tenant->state->ledger, exchange->request.device, pool);
}

int serve_alloc(exchange *exchange, tenant_hold *hold) {
    int status = find_pool(exchange, &hold->pool);
    hold->is_copy = exchange->request.flags & FLAG_COPY;
    return status != 0 ? status : grant_new_extent(exchange, hold, HOLD_BUFFER);
}

int serve_reserve(exchange *exchange, tenant_hold *hold) {
    /* An earlier grant that the tenant could not use, or never heard of, goes back first. */
    hold_set(hold, HOLD_DRAFT, NULL);
    return grant_new_extent(exchange, hold, HOLD_DRAFT);
}

static int acquire_name(exchange *exchange, name_entry **entry) {
    const daemon_request *request = &exchange->request;
    return names_acquire(&exchange->tenant->state->names, request->name_space, request->name,
                         entry);
}

/* The request's device or, if it names none, the only one that has such a segment. */
static int choose_pool(exchange *exchange, const name_entry *entry, pool **chosen) {
    ledger *ledger = &exchange->tenant->state->ledger;
    if (*exchange->request.device)
        return find_pool(exchange, chosen);
    pool *found = NULL;
    for (size_t i = 0; i < ledger->pool_count; i++) {
        if (entry->segments[i].extent && found)
            return fail(EINVAL, "it exists on several devices; name one");
        if (entry->segments[i].extent)
            found = &ledger->pools[i];
    }
    *chosen = found ? found : &ledger->pools[0];
    return 0;
}

static int attach(exchange *exchange, tenant_hold *hold, const segment *segment) {
    bool writable = exchange->request.flags & FLAG_WRITABLE;
    if (writable && !segment->writable)
        return fail(EACCES, "it is read-only; open it copy-on-write for private changes");
    if (!may_access(&exchange->tenant->who, segment, writable))
        return fail(EACCES, "it belongs to uid %u and has mode %04o", segment->owner,
                    segment->mode);
    extent *extent = segment->extent;
    int status = extent->resident ? 0 : room_admit(exchange, &extent, 1);
    if (status < 0)
        return status;
    extent->references++;
    hold_set(hold, HOLD_ATTACHMENT, extent);
    if (segment->table_fd >= 0) {
        int table = fcntl(segment->table_fd, F_DUPFD_CLOEXEC, 0);
        if (table < 0)
            return fail_errno("in the daemon");
        fd_list_add(&exchange->reply_fds, table);
        exchange->reply.flags |= FLAG_TABLE;
    }
    name_describe(hold->name, hold->pool, &exchange->reply.segment);
    return reply_with_handle(exchange, hold, writable);
}

static int check_may_publish(const tenant *tenant, const tenant_hold *hold) {
    const segment *segment = &hold->name->segments[hold->pool->index];
    int status = check_may_create_in(&tenant->who, hold->name->name_space);
    if (status < 0)
        return status;
    if (segment->extent && !hold->replace)
        return fail(EEXIST, "it exists already; remove or replace it");
    if (segment->extent && !may_remove(&tenant->who, segment))
        return fail(EACCES, "only its owner, uid %u, may replace it", segment->owner);
    return 0;
}

static int begin_draft(exchange *exchange, tenant_hold *hold) {
    int status = check_may_publish(exchange->tenant, hold);
    if (status < 0)
        return status;
    hold_set(hold, HOLD_DRAFT, NULL);
    segment_record *record = &exchange->reply.segment;
    record->owner = exchange->tenant->who.uid;
    record->writable = true;
    text_copy(record->name_space, NAMESPACE_CAPACITY, hold->name->name_space);
    text_copy(record->name, NAME_CAPACITY, hold->name->name);
    reply_describe(exchange, hold);
    return 0;
}

static int wait_or_refuse(exchange *exchange, tenant_hold *hold, const segment *segment) {
    uint32_t flags = exchange->request.flags;
    if (segment->extent)
        error_set("its newest version is %llu", (unsigned long long)segment->version);
    else if (segment->drafts)
        error_set("process %d is still creating it", segment->creator);
    else
        error_set("there is no such segment in namespace %s; see 'carpool ls'",
                  hold->name->name_space);
    if (flags & FLAG_EXCLUSIVE)
        return -EEXIST;
    if (!(flags & FLAG_WAIT))
        return flags & FLAG_CLAIM ? -ETIMEDOUT : -ENOENT;
    text_copy(exchange->reply.text, sizeof exchange->reply.text, carpool_error());
    int fd = name_watch(hold->name);
    if (fd < 0)
        return fd;
    fd_list_add(&exchange->reply_fds, fd);
    hold_set(hold, HOLD_WAIT, NULL);
    reply_describe(exchange, hold);
    return 0;
}

int serve_open(exchange *exchange, tenant_hold *hold) {
    uint32_t flags = exchange->request.flags;
    int status = acquire_name(exchange, &hold->name);
    if (status == 0)
        status = choose_pool(exchange, hold->name, &hold->pool);
    if (status < 0)
        return status;
    const segment *segment = &hold->name->segments[hold->pool->index];
    hold->replace = flags & FLAG_REPLACE;
    bool creates = segment->extent ? flags & FLAG_EXCLUSIVE : !segment->drafts;
    if ((flags & FLAG_CLAIM) && (creates || hold->replace))
        return begin_draft(exchange, hold);
    if (segment->extent && segment->version > exchange->request.newer_than)
        return attach(exchange, hold, segment);
    return wait_or_refuse(exchange, hold, segment);
}

int serve_publish(exchange *exchange, tenant_hold *hold) {
    tenant *tenant = exchange->tenant;
    fd_list *fds = &exchange->request_fds;
    if (!hold->extent)
        return fail(EINVAL, "it has no memory yet");
    bool writable = exchange->request.flags & FLAG_WRITABLE;
    const extent_handle *handle = &hold->extent->handle;
    if (handle->fd < 0 && !handle->has_native)
        return fail(ESTALE, "its memory was made by a daemon that has gone");
    if (hold->pool->facts.on_host && host_is_sealed(handle->fd) == writable)
        return fail(EINVAL, writable ? "it is already sealed" : "it is not sealed");
    if (fds->count && !blob_is_valid(fds->fds[0], TABLE_LIMIT))
        return fail(EINVAL, "its table is not sealed, or is too large");
    int status = check_may_publish(tenant, hold);
    if (status < 0)
        return status;
    names_publish(&tenant->state->names, hold->name, hold->extent, fd_list_take(fds), &tenant->who,
                  exchange->request.mode, writable);
    hold_set(hold, HOLD_ATTACHMENT, hold->extent);
    name_describe(hold->name, hold->pool, &exchange->reply.segment);
    reply_describe(exchange, hold);
    return 0;
}

int serve_abandon(exchange *exchange, tenant_hold *hold) {
    if (hold->extent)
        extent_release_handle(hold->extent);
    hold_set(hold, HOLD_BUFFER, hold->extent);
    reply_describe(exchange, hold);
    return 0;
}

static int unpublish(exchange *exchange, name_entry *entry) {
    pool *pool = NULL;
    int status = choose_pool(exchange, entry, &pool);
    if (status < 0)
        return status;
    segment *segment = &entry->segments[pool->index];
    if (!segment->extent)
        return fail(ENOENT, "there is no such segment in namespace %s", entry->name_space);
    if (!may_remove(&exchange->tenant->who, segment))
        return fail(EACCES, "only its owner, uid %u, may remove it", segment->owner);
    names_unpublish(&exchange->tenant->state->names, entry, segment);
    queue_notice_change(exchange->tenant->state);
    return 0;
}

int serve_remove(exchange *exchange) {
    name_entry *entry = NULL;
    int status = acquire_name(exchange, &entry);
    if (status == 0)
        status = unpublish(exchange, entry);
    names_drop(&exchange->tenant->state->names, entry);
    return status;
}
