/* The requests that grant and name memory. */
#include "base/error.h"
#include "base/file.h"
#include "base/fork.h"
#include "base/text.h"
#include "daemon/requests/request.h"
#include "device/host.h"
#include "protocol/table.h"

#include <fcntl.h>

static void reply_describe(exchange *exchange, const tenant_hold *hold) {
    exchange->reply.kind = hold->kind;
    exchange->reply.extent = hold->extent ? hold->extent->id : 0;
    if (hold->extent && hold->extent->publication)
        exchange->reply.published_at = (uint64_t)hold->extent->publication->as.published_at;
    exchange->reply.segment.size = hold->extent ? hold->extent->size : 0;
    text_copy(exchange->reply.segment.device, UUID_CAPACITY, hold->pool->facts.uuid);
}

int reply_with_handle(exchange *exchange, const tenant_hold *hold, bool writable) {
    pool *pool = hold->pool;
    extent *extent = hold->extent;
    extent_handle copy = NO_EXTENT;
    const device *device = NULL;
    if (extent->is_elastic) {
        reply_describe(exchange, hold);
        return 0;
    }
    if (pool->facts.on_host && extent->movable) /* it is sealed as soon as it has been filled */
        writable = extent->empty;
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
    ledger *ledger = &exchange->tenant->accounts->ledger;
    extent *extent = NULL;
    int status = ledger_new_extent(ledger, hold->pool, 0, exchange->request.size, &extent);
    if (status == 0)
        status = admission_admit(exchange, &extent, 1);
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
    return ledger_find_pool(&exchange->tenant->accounts->ledger, exchange->request.device, pool);
}

int serve_alloc(exchange *exchange, tenant_hold *hold) {
    int status = find_pool(exchange, &hold->pool);
    hold->is_copy = exchange->request.flags & FLAG_COPY;
    hold->fixed = exchange->request.flags & FLAG_FIXED;
    return status != 0 ? status : grant_new_extent(exchange, hold, HOLD_BUFFER);
}

int serve_reserve(exchange *exchange, tenant_hold *hold) {
    /* An earlier grant that the tenant could not use, or never heard of, goes back first. */
    hold_set(hold, HOLD_DRAFT, NULL);
    return grant_new_extent(exchange, hold, HOLD_DRAFT);
}

static int acquire_name(exchange *exchange, name_entry **entry) {
    const daemon_request *request = &exchange->request;
    return names_acquire(&exchange->tenant->accounts->names, request->name_space, request->name,
                         entry);
}

/* The request's device or, if it names none, the only one with such a segment that the tenant may
 * know of. */
static int choose_pool(exchange *exchange, const name_entry *entry, pool **chosen) {
    ledger *ledger = &exchange->tenant->accounts->ledger;
    if (*exchange->request.device)
        return find_pool(exchange, chosen);
    pool *found = NULL, *other = NULL;
    for (size_t i = 0; i < ledger->pool_count; i++) {
        const segment *each = &entry->segments[i];
        bool known = each->extent && may_know_of(&exchange->tenant->who, each);
        if (known && found)
            return fail(EINVAL, "it exists on several devices; name one");
        if (known)
            found = &ledger->pools[i];
        else if (!other && (each->extent || each->lost))
            other = &ledger->pools[i];
    }
    *chosen = found ?: other ?: &ledger->pools[0];
    return 0;
}

static int refuse_to_tell(void) {
    return fail(EACCES, "it is another user's, and its mode does not let you read it");
}

static bool sleeps_on_host(const tenant_hold *hold) {
    return hold->sleeps && hold->pool->facts.on_host;
}

/* Any reader may write its file, or fill it for the others. So they must all be one user. */
static int check_may_sleep_on_host(const segment *segment) {
    if (segment->writable)
        return fail(EINVAL, "a writable segment cannot sleep");
    if (segment->mode & 044)
        return fail(
            EINVAL,
            "on the host, a segment cannot sleep if other users may read it, and its mode is %04o",
            segment->mode);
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
    if (hold->pool->facts.on_host && (!extent->resident || extent->empty) &&
        !(exchange->request.flags & FLAG_REFILLS))
        return fail(ENOTSUP, "it is asleep, and this program's libcarpool is too old to wake it");
    int status = sleeps_on_host(hold) ? check_may_sleep_on_host(segment) : 0;
    if (status == 0 && !extent->resident)
        status = admission_admit(exchange, &extent, 1);
    if (status < 0)
        return status;
    if (sleeps_on_host(hold) && !extent->movable) {
        extent->movable = true;
        extent_changed(extent);
    }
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
    exchange->reply.flags |=
        may_trust(&exchange->tenant->who, segment) ? FLAG_TRUSTED : FLAG_FOREIGN;
    return reply_with_handle(exchange, hold, writable);
}

static int refuse_other_user(const tenant *tenant, const segment *segment, const char *verb) {
    if (!may_know_of(&tenant->who, segment))
        return fail(EACCES, "only its owner may %s it", verb);
    return tenant->who.uid == segment->owner
               ? fail(EACCES, "only those who come by its creator's socket may %s it", verb)
               : fail(EACCES, "only its owner, uid %u, may %s it", segment->owner, verb);
}

static int check_may_publish(tenant *tenant, const tenant_hold *hold) {
    const segment *segment = &hold->name->segments[hold->pool->index];
    int status = check_may_create_in(&tenant->who, hold->name->name_space);
    if (status < 0)
        return status;
    if (segment->extent && !hold->replace)
        return fail(EEXIST, "it exists already; remove or replace it");
    if (segment->extent && !may_remove(&tenant->who, segment))
        return refuse_other_user(tenant, segment, "replace");
    return tenant_check_usage(tenant, (usage){.names = 1});
}

static int begin_draft(exchange *exchange, tenant_hold *hold) {
    int status = check_may_publish(exchange->tenant, hold);
    if (status == 0) /* a tenant that is not yet back may be creating it */
        status = queue_await_recovery(exchange);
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
    const credentials *who = &exchange->tenant->who;
    if (segment->extent)
        error_set("its newest version is %llu",
                  (unsigned long long)segment->extent->publication->as.version);
    else if (segment->drafts && (segment->creator_uid == who->uid || may_administer(who)))
        error_set("process %d is still creating it", segment->creator);
    else if (segment->drafts && flags & FLAG_CLAIM)
        error_set("another user is still creating it");
    else if (segment->lost && may_remove(who, segment))
        error_set("it was lost when the daemon died, for its card's driver cannot keep memory");
    else
        error_set("there is no such segment in namespace %s; see 'carpool ls'",
                  hold->name->name_space);
    if (flags & FLAG_EXCLUSIVE)
        return -EEXIST;
    if (!(flags & FLAG_WAIT))
        return flags & FLAG_CLAIM ? -ETIMEDOUT : -ENOENT;
    text_copy(exchange->reply.text, sizeof exchange->reply.text, carpool_error());
    int fd = tenant_check_usage(exchange->tenant, (usage){.files = FILES_OF_A_WATCH});
    if (fd == 0)
        fd = name_watch(hold->name);
    if (fd < 0)
        return fd;
    hold->watches = true;
    exchange->tenant->usage->files += FILES_OF_A_WATCH;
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
    hold->sleeps = flags & FLAG_SLEEPS;
    exchange->reply.flags |= flags & FLAG_SLEEPS;
    bool creates = segment->extent ? flags & FLAG_EXCLUSIVE : !segment->drafts;
    if ((flags & FLAG_CLAIM) && (creates || hold->replace))
        return begin_draft(exchange, hold);
    if (segment->extent && !may_know_of(&exchange->tenant->who, segment))
        return refuse_to_tell();
    if (segment->extent && segment->extent->publication->as.version > exchange->request.newer_than)
        return attach(exchange, hold, segment);
    return wait_or_refuse(exchange, hold, segment);
}

/* An earlier daemon may have made it. This one reopens a memfd with its own rights, so that must
 * not be just any file. A card's fd is only passed on. */
static int ensure_handle(extent *extent, fd_list *fds) {
    if (extent_has_handle(extent))
        return extent_make_keepable(extent);
    if (!fds->count)
        return fail(ESTALE, "its memory was made by a daemon that has gone");
    if (extent->pool->facts.on_host && !host_is_genuine(fds->fds[0], extent->size))
        return fail(EINVAL, "it is not pool memory");
    extent_adopt_fd(extent, fd_list_take(fds));
    return 0;
}

static int charge_table(exchange *exchange, int table, table_charge *charge) {
    tenant *tenant = exchange->tenant;
    int status = table_charge_begin(&tenant->accounts->ledger, table, tenant->usage, charge);
    if (status < 0 || !charge->extent)
        return status;
    status = admission_admit(exchange, &charge->extent, 1);
    if (status < 0)
        return fail_while(status, "its table of tensors and metadata (%s) counts on the host",
                          size_format(charge->extent->size).text);
    extent_release_handle(charge->extent);
    return 0;
}

static int publish(exchange *exchange, tenant_hold *hold, int *table) {
    tenant *tenant = exchange->tenant;
    extent *extent = hold->extent;
    bool writable = exchange->request.flags & FLAG_WRITABLE;
    if (hold->kind != HOLD_DRAFT)
        return fail(EINVAL, "it is no longer a draft");
    if (!extent)
        return fail(EINVAL, "it has no memory yet");
    int status = ensure_handle(extent, &exchange->request_fds);
    if (status < 0)
        return status;
    if (hold->pool->facts.on_host && host_is_sealed(extent->handle.fd) == writable)
        return fail(EINVAL, writable ? "it is already sealed" : "it is not sealed");
    if (*table >= 0 && !blob_is_valid(*table, TABLE_LIMIT))
        return fail(EINVAL, "its table is not sealed, or is too large");
    segment as = {.extent = extent,
                  .table_fd = -1,
                  .version = hold->name->segments[hold->pool->index].version + 1,
                  .published_at = clock_now(),
                  .owner = tenant->who.uid,
                  .group = tenant->who.gid,
                  .mode = exchange->request.mode & 0777,
                  .listener = tenant->who.listener,
                  .writable = writable};
    status = check_may_publish(tenant, hold);
    if (status == 0 && sleeps_on_host(hold))
        status = check_may_sleep_on_host(&as);
    if (status == 0 && *table >= 0)
        status = tenant_check_usage(tenant, (usage){.files = 1});
    table_charge charge = {0};
    if (status == 0)
        status = charge_table(exchange, *table, &charge);
    if (status == 0)
        status = publication_begin(&tenant->accounts->names, hold->name, &as, tenant->usage);
    if (status != 0) {
        table_charge_end(&tenant->accounts->ledger, tenant->usage, &charge);
        return status;
    }
    extent->publication->table = charge;
    extent->movable |= sleeps_on_host(hold);
    names_publish(extent, *table);
    *table = -1;
    hold_set(hold, HOLD_ATTACHMENT, extent);
    return 0;
}

int serve_publish(exchange *exchange, tenant_hold *hold) {
    int table = exchange->request.flags & FLAG_TABLE ? fd_list_take(&exchange->request_fds) : -1;
    int status = hold->was_draft ? 0 : publish(exchange, hold, &table);
    fd_close(&table);
    if (status != 0)
        return status;
    hold->was_draft = false;
    publication_describe(hold->extent->publication, &exchange->reply.segment);
    reply_describe(exchange, hold);
    return 0;
}

int serve_abandon(exchange *exchange, tenant_hold *hold) {
    if (hold->extent)
        extent_release_handle(hold->extent);
    hold->fixed = true;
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
    if (!segment->extent && !(segment->lost && may_remove(&exchange->tenant->who, segment)))
        return exchange->request.flags & FLAG_REPEATED
                   ? 0
                   : fail(ENOENT, "there is no such segment in namespace %s%s", entry->name_space,
                          *exchange->request.device ? " on that device" : "");
    if (!may_remove(&exchange->tenant->who, segment))
        return refuse_other_user(exchange->tenant, segment, "remove");
    names_unpublish(&exchange->tenant->accounts->names, entry, segment);
    exchange->tenant->accounts->ledger.room_changed = true;
    return 0;
}

int serve_remove(exchange *exchange) {
    name_entry *entry = NULL;
    int status = acquire_name(exchange, &entry);
    if (status == 0)
        status = unpublish(exchange, entry);
    names_drop(&exchange->tenant->accounts->names, entry);
    return status;
}

static int peek(exchange *exchange, name_entry *entry) {
    pool *pool = NULL;
    int status = choose_pool(exchange, entry, &pool);
    if (status < 0)
        return status;
    const segment *segment = &entry->segments[pool->index];
    if (!segment->extent || !may_access(&exchange->tenant->who, segment, false))
        return fail(ENOENT, "there is no such segment that this user may read");
    if (segment->table_fd >= 0) {
        int table = fcntl(segment->table_fd, F_DUPFD_CLOEXEC, 0);
        if (table < 0)
            return fail_errno("in the daemon");
        fd_list_add(&exchange->reply_fds, table);
    }
    name_describe(entry, pool, &exchange->reply.segment);
    return 0;
}

int serve_peek(exchange *exchange) {
    name_entry *entry = NULL;
    int status = acquire_name(exchange, &entry);
    if (status == 0)
        status = peek(exchange, entry);
    names_drop(&exchange->tenant->accounts->names, entry);
    return status;
}
