/* The requests that grant, name and declare memory. */
#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "daemon/tenant.h"
#include "protocol/table.h"

#include <fcntl.h>

static void describe_hold(exchange *exchange, const tenant_hold *hold) {
    exchange->reply.kind = hold->kind;
    exchange->reply.extent = hold->extent ? hold->extent->id : 0;
    exchange->reply.segment.size = hold->extent ? hold->extent->size : 0;
    text_copy(exchange->reply.segment.device, UUID_CAPACITY, hold->pool->device->uuid);
}

static int send_handle(exchange *exchange, const extent *extent, bool writable) {
    extent_handle copy = NO_EXTENT;
    int status =
        extent->pool->device->export(&extent->handle, writable, exchange->tenant->who.pid, &copy);
    fd_list_add(&exchange->reply_fds, copy.fd);
    exchange->reply.token = copy.token;
    return status < 0 ? fail_while(status, "in the daemon") : 0;
}

static int grant_new_extent(exchange *exchange, tenant_hold *hold, hold_kind kind) {
    ledger *ledger = &exchange->tenant->state->ledger;
    extent *extent = NULL;
    int status = ledger_allocate(ledger, hold->pool, exchange->request.size, &extent);
    if (status == 0)
        status = send_handle(exchange, extent, true);
    if (status < 0) {
        ledger_drop(ledger, extent);
        return status;
    }
    if (kind == HOLD_BUFFER) /* the tenant's mapping keeps it alive */
        hold->pool->device->release(&extent->handle);
    tenant_set_hold(exchange->tenant, hold, kind, extent);
    describe_hold(exchange, hold);
    return 0;
}

static int find_pool(exchange *exchange, pool **pool) {
    return ledger_find_pool(&exchange->tenant->state->ledger, exchange->request.device, pool);
}

int serve_alloc(exchange *exchange, tenant_hold *hold) {
    int status = find_pool(exchange, &hold->pool);
    return status < 0 ? status : grant_new_extent(exchange, hold, HOLD_BUFFER);
}

int serve_reserve(exchange *exchange, tenant_hold *hold) {
    /* An earlier grant that the tenant could not use, or never heard of, goes back first. */
    tenant_set_hold(exchange->tenant, hold, HOLD_DRAFT, NULL);
    return grant_new_extent(exchange, hold, HOLD_DRAFT);
}

static int acquire_name(exchange *exchange, name_entry **entry) {
    const daemon_request *request = &exchange->request;
    int status = name_check("the segment's name", request->name, NAME_CAPACITY);
    return status < 0 ? status
                      : names_acquire(&exchange->tenant->state->names, request->name_space,
                                      request->name, entry);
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
    int status = send_handle(exchange, segment->extent, writable);
    if (status < 0)
        return status;
    if (segment->table_fd >= 0) {
        int table = fcntl(segment->table_fd, F_DUPFD_CLOEXEC, 0);
        if (table < 0)
            return fail_errno("in the daemon");
        fd_list_add(&exchange->reply_fds, table);
    }
    segment->extent->references++;
    tenant_set_hold(exchange->tenant, hold, HOLD_ATTACHMENT, segment->extent);
    name_describe(hold->name, hold->pool, &exchange->reply.segment);
    describe_hold(exchange, hold);
    return 0;
}

static int check_namespace(const tenant *tenant, const tenant_hold *hold) {
    if (!may_create_in(&tenant->who, hold->name->name_space))
        return fail(EACCES, "the namespace %s is another user's", hold->name->name_space);
    return 0;
}

static int check_may_publish(const tenant *tenant, const tenant_hold *hold) {
    const segment *segment = &hold->name->segments[hold->pool->index];
    int status = check_namespace(tenant, hold);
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
    tenant_set_hold(exchange->tenant, hold, HOLD_DRAFT, NULL);
    segment_record *record = &exchange->reply.segment;
    record->owner = exchange->tenant->who.uid;
    record->writable = true;
    text_copy(record->name_space, NAMESPACE_CAPACITY, hold->name->name_space);
    text_copy(record->name, NAME_CAPACITY, hold->name->name);
    describe_hold(exchange, hold);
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
    tenant_set_hold(exchange->tenant, hold, HOLD_WAIT, NULL);
    describe_hold(exchange, hold);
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
    if (hold->pool->device->is_sealed(&hold->extent->handle) == writable)
        return fail(EINVAL, writable ? "it is already sealed" : "it is not sealed");
    if (fds->count && !blob_is_valid(fds->fds[0], TABLE_LIMIT))
        return fail(EINVAL, "its table is not sealed, or is too large");
    int status = check_may_publish(tenant, hold);
    if (status < 0)
        return status;
    names_publish(&tenant->state->names, hold->name, hold->extent, fd_list_take(fds), &tenant->who,
                  exchange->request.mode, writable);
    tenant_set_hold(tenant, hold, HOLD_ATTACHMENT, hold->extent);
    name_describe(hold->name, hold->pool, &exchange->reply.segment);
    describe_hold(exchange, hold);
    return 0;
}

int serve_abandon(exchange *exchange, tenant_hold *hold) {
    if (hold->extent)
        hold->pool->device->release(&hold->extent->handle);
    tenant_set_hold(exchange->tenant, hold, HOLD_BUFFER, hold->extent);
    describe_hold(exchange, hold);
    return 0;
}

/* The daemon reopens a draft's handle with its own rights, so it must not be just any file. */
static int check_declared_draft(const exchange *exchange, const tenant_hold *hold) {
    const device *device = hold->pool->device;
    const fd_list *fds = &exchange->request_fds;
    if (fds->count &&
        !device->is_genuine(&(extent_handle){.fd = fds->fds[0]}, exchange->request.size))
        return fail(EINVAL, "a declared draft is not pool memory");
    return check_namespace(exchange->tenant, hold);
}

int serve_declare(exchange *exchange, tenant_hold *hold) {
    const daemon_request *request = &exchange->request;
    ledger *ledger = &exchange->tenant->state->ledger;
    hold_kind kind = request->kind;
    if (kind != HOLD_BUFFER && kind != HOLD_ATTACHMENT && kind != HOLD_DRAFT)
        return fail(EINVAL, "that kind of hold cannot be declared");
    int status = find_pool(exchange, &hold->pool);
    if (status == 0 && kind != HOLD_BUFFER)
        status = acquire_name(exchange, &hold->name);
    if (status == 0 && kind == HOLD_DRAFT)
        status = check_declared_draft(exchange, hold);
    extent *extent = NULL;
    if (status == 0 && request->extent)
        status = ledger_adopt(ledger, hold->pool, request->extent, request->size, &extent);
    if (status < 0)
        return status;
    if (kind == HOLD_DRAFT && extent && extent->references > 1) {
        kind = HOLD_ATTACHMENT; /* it was published, and the reply was lost */
    } else if (kind == HOLD_DRAFT && extent) {
        extent->handle.fd = fd_list_take(&exchange->request_fds);
    }
    hold->replace = request->flags & FLAG_REPLACE;
    tenant_set_hold(exchange->tenant, hold, kind, extent);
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
