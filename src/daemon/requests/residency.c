/* The requests that put holds to sleep and wake them, and that begin turns. */
#include "base/error.h"
#include "base/file.h"
#include "daemon/requests/request.h"
#include "device/host.h"

#include <fcntl.h>
#include <stdlib.h>

typedef struct hold_list {
    tenant_hold **holds;
    extent **extents;
    size_t count;
} hold_list;

static void list_clear(hold_list *list) {
    free(list->holds);
    free(list->extents);
}

/* An attachment that was granted by an earlier daemon cannot be handed out again. Its tenant has
 * saved the contents, so it goes on as a buffer. */
static void make_private(tenant_hold *hold) {
    extent *own = NULL;
    if (hold->kind == HOLD_ATTACHMENT && !hold->extent->movable &&
        ledger_new_extent(&hold->group->tenant->accounts->ledger, hold->pool, 0, hold->extent->size,
                          &own) == 0)
        hold_set(hold, HOLD_BUFFER, own);
}

/* Holds that have been released meanwhile are left out. Clear the list after a failure too. */
static int list_read(exchange *exchange, hold_list *list) {
    const fd_list *fds = &exchange->request_fds;
    if (!fds->count)
        return 0;
    if (!blob_is_valid(fds->fds[0], MAX_LISTED_HOLDS * sizeof(uint64_t)))
        return fail(EINVAL, "the list of holds is not sealed, or is too long");
    void *ids = NULL;
    size_t size = 0;
    int status = blob_read(fds->fds[0], &ids, &size);
    if (status != 0)
        return status;
    size_t count = size / sizeof(uint64_t);
    list->holds = calloc(count + 1, sizeof(tenant_hold *));
    list->extents = calloc(count + 1, sizeof(extent *));
    for (size_t i = 0; i < count && list->holds && list->extents; i++) {
        tenant_hold *hold = tenant_find_hold(exchange->tenant, ((const uint64_t *)ids)[i]);
        if (hold && hold_can_sleep(hold))
            make_private(hold);
        if (hold && hold_can_sleep(hold)) {
            list->holds[list->count] = hold;
            list->extents[list->count++] = hold->extent;
        }
    }
    free(ids);
    return list->holds && list->extents ? 0 : fail_no_memory();
}

int serve_sleep(exchange *exchange) {
    hold_list list = {0};
    int status = list_read(exchange, &list);
    bool any = false;
    for (size_t i = 0; i < list.count; i++) {
        any |= !list.holds[i]->asleep;
        hold_set_asleep(list.holds[i], true);
    }
    if (any) { /* the holds are all of one group */
        tenant_group *group = list.holds[0]->group;
        group->swaps += !group->is_leaving;
        group->is_leaving |= exchange->request.flags & FLAG_GRADUAL && group->order.taken;
    }
    list_clear(&list);
    return status;
}

static uint64_t host_bytes_to_back(accounts *accounts, const hold_list *list) {
    uint64_t bytes = 0, mark = ++accounts->last_mark;
    for (size_t i = 0; i < list->count; i++) {
        extent *each = list->extents[i];
        if (each->pool->facts.on_host && !each->resident && each->tallied_in != mark)
            bytes += each->bytes;
        each->tallied_in = mark;
    }
    return bytes;
}

int serve_wake(exchange *exchange) {
    hold_list list = {0};
    int status = list_read(exchange, &list);
    /* They are asleep already, unless word of that, or of a failed wake, was lost. */
    for (size_t i = 0; i < list.count; i++)
        hold_set_asleep(list.holds[i], true);
    exchange->reply.host_bytes = host_bytes_to_back(exchange->tenant->accounts, &list);
    if (status == 0)
        status = admission_admit(exchange, list.extents, list.count);
    for (size_t i = 0; i < list.count && status == 0; i++)
        hold_set_asleep(list.holds[i], false);
    list_clear(&list);
    return status;
}

int serve_turn(exchange *exchange, tenant_hold *hold) {
    int status = serve_wake(exchange);
    if (status < 0)
        return status;
    hold_set_turn(hold, &exchange->request);
    exchange->reply.kind = HOLD_TURN;
    exchange->reply.ranks_busy_for =
        (uint64_t)(hold->group->busy_since - hold->group->ranks_busy_since);
    return 0;
}

int serve_fetch(exchange *exchange, tenant_hold *hold) {
    if (!hold_can_sleep(hold) || (hold->kind == HOLD_ATTACHMENT && !hold->extent->movable))
        return fail(EINVAL, "the hold has no memory that sleeps");
    /* It is still asleep only if another daemon granted the wake, or with FLAG_GRADUAL. */
    int status = hold->asleep ? admission_admit(exchange, &hold->extent, 1) : 0;
    if (status < 0)
        return status;
    hold_set_asleep(hold, false);
    return reply_with_handle(exchange, hold, true);
}

static int make_copy(exchange *exchange, extent *original) {
    ledger *ledger = &exchange->tenant->accounts->ledger;
    extent *copy = NULL;
    int status = ledger_new_extent(ledger, &ledger->pools[0], 0, original->bytes, &copy);
    if (status == 0)
        status = admission_admit(exchange, &copy, 1);
    if (status < 0)
        ledger_drop(ledger, copy);
    else
        original->copy = copy;
    extent_changed(original); /* before it is filled, so that no other can be taken for filled */
    return status;
}

/* The first file to come is the segment's. The daemon never reads it. */
static int serve_file(exchange *exchange, extent *extent) {
    if (extent->file < 0 && exchange->request_fds.count) {
        int status = tenant_check_usage(exchange->tenant, (usage){.files = 1});
        if (status < 0)
            return status;
        extent_adopt_file(extent, fd_list_take(&exchange->request_fds));
        extent_changed(extent);
    }
    if (extent->file < 0) {
        exchange->reply.flags = FLAG_EMPTY;
        return 0;
    }
    int fd = fcntl(extent->file, F_DUPFD_CLOEXEC, 0);
    fd_list_add(&exchange->reply_fds, fd);
    return fd < 0 ? fail_errno("in the daemon") : 0;
}

/* Tenants that fill the same copy, or the same segment, write the same bytes. So none of them waits
 * for another. */
int serve_copy(exchange *exchange, tenant_hold *hold) {
    extent *extent = hold->extent;
    if (hold->kind != HOLD_ATTACHMENT || !extent || !extent->movable)
        return fail(ESTALE, "the daemon that could move the segment has gone");
    if (extent->pool->facts.on_host)
        return serve_file(exchange, extent);
    int status = extent->copy ? 0 : make_copy(exchange, extent);
    extent_handle handle = NO_EXTENT;
    if (status == 0)
        status = host_device.operations->export(&host_device, &extent->copy->handle, !extent->saved,
                                                0, &handle);
    fd_list_add(&exchange->reply_fds, handle.fd);
    exchange->reply.flags = extent->saved ? 0 : FLAG_EMPTY;
    return status;
}

int serve_filled(exchange *exchange, tenant_hold *hold) {
    extent *extent = hold->extent;
    if (!extent || hold->asleep)
        return 0;
    /* On the host the seal is the proof. It fails while another tenant is still filling it. */
    if (exchange->request.flags & FLAG_COPY)
        extent->saved |= extent->copy != NULL;
    else if (!extent->pool->facts.on_host || host_is_sealed(extent->handle.fd))
        extent->empty = false;
    if (extent->publication)
        extent_make_keepable(extent); /* failing that, it comes back from its copy */
    extent_changed(extent);
    return 0;
}
