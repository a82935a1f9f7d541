#include "client/groups/saving.h"

#include "base/error.h"
#include "client/elastic/pages.h"
#include "client/groups/host_segment.h"
#include "client/memory/buffer.h"
#include "client/memory/exposure.h"
#include "client/memory/shortage.h"
#include "client/memory/spill.h"
#include "device/host.h"

/* The parts lie side by side in the copy. */
static int save_to_host(backing *backing, const page_runs *parts, copy_queue *queue,
                        double timeout) {
    extent_wish wish = {&copies_group, &host_device, parts->size, FLAG_COPY, false, timeout};
    reservation *copy = NULL;
    int status = buffer_obtain_memory(&wish, &copy);
    if (status != 0)
        return fail_while(status, "on the host");
    /* Where the driver will not pin it, the driver stages the copy itself. */
    exposure_begin(copy, backing->reservation->device, &(void *){NULL});
    char *to = copy->address;
    for (size_t i = 0; i < parts->count && status == 0; to += parts->all[i++].size)
        status = reach_enqueue(
            queue, backing->reservation->device,
            (copy_order){to, backing_address(backing) + parts->all[i].offset, parts->all[i].size});
    if (status < 0) {
        status = reach_finish(queue, status);
        reservation_drop(copy);
    } else {
        backing->saved.copy = copy;
    }
    return status;
}

int saved_report_filled(backing *backing, uint32_t flags, double timeout) {
    call call = {
        .request = {.operation = DAEMON_FILLED, .hold = backing->hold->id, .flags = flags}};
    return session_call(&call, timeout);
}

/* If the driver will not pin it, a wake reads the file through staging. */
static bool pin_file(backing *backing, void *address, bool read_only) {
    const device *card = backing->reservation->device;
    if (card->operations->expose(card, address, hold_extent_size(backing->hold), read_only,
                                 &(void *){NULL}) == 0)
        backing->saved.pinned = address;
    return backing->saved.pinned;
}

/* Maps the file, to fill it if it is empty, and keeps it pinned for the wakes to come. */
static int use_shared_copy(backing *backing, bool is_empty, double timeout) {
    uint64_t size = hold_extent_size(backing->hold);
    void *address = NULL;
    int fd = backing->saved.fd;
    int status = host_map_part(fd, 0, size, is_empty ? CARPOOL_READ_WRITE : CARPOOL_READ, &address);
    if (status != 0)
        return status;
    if (is_empty)
        status = shortage_back(backing->hold, fd, address, true, NULL);
    bool pinned = status == 0 && pin_file(backing, address, !is_empty);
    if (status == 0 && is_empty)
        status = backing->reservation->device->operations->copy(
            backing->reservation->device, address, backing_address(backing), size);
    if (!pinned)
        host_unmap_part(address, size);
    return status < 0 || !is_empty ? status : saved_report_filled(backing, FLAG_COPY, timeout);
}

/* A segment has one copy, whoever has it open. Pinning takes longer than reading it once, so only
 * a holder that sleeps does that. */
static int open_shared_copy(backing *backing, bool for_sleep, double timeout) {
    call call = {.request = {.operation = DAEMON_COPY, .hold = backing->hold->id},
                 .anonymous = true};
    int status = session_call(&call, timeout);
    if (status < 0)
        return fail_while(status, "on the host");
    bool is_empty = call.reply.flags & FLAG_EMPTY;
    backing->saved.fd = fd_list_take(&call.reply_fds);
    if (is_empty || for_sleep)
        status = use_shared_copy(backing, is_empty, timeout);
    if (status < 0)
        backing_drop_saved(backing);
    return status;
}

static int save_privately(backing *backing, const page_runs *parts, copy_queue *queue,
                          double timeout) {
    if (!parts->size)
        return 0;
    return device_on_host(backing->reservation->device)
               ? spill_write(backing_address(backing), parts->all, parts->count, &backing->saved.fd)
               : save_to_host(backing, parts, queue, timeout);
}

int saved_write(backing *backing, copy_queue *queue, double timeout) {
    reservation *memory = backing->reservation;
    if (memory->elastic)
        return pages_list_for_saving(memory)
                   ?: save_privately(backing, &memory->elastic->saved, queue, timeout);
    if (hold_sleeps_on_host(backing->hold))
        return host_segment_save(backing, timeout);
    tables_lock();
    bool shared = backing->hold->kind == HOLD_ATTACHMENT && !device_on_host(memory->device);
    tables_unlock();
    int status = shared ? open_shared_copy(backing, true, timeout) : -ESTALE;
    carpool_range whole = {0, hold_extent_size(backing->hold)};
    return status == -ESTALE
               ? save_privately(backing, &(page_runs){&whole, 1, 1, whole.size}, queue, timeout)
               : status;
}

/* What is to be read-only must be whole first. The rest is copied while the next backing is mapped.
 */
static int restore_in_queue(backing *backing, extent_handle extent, carpool_access access,
                            copy_queue *queue) {
    const device *device = backing->reservation->device;
    const void *from = backing->saved.copy ? backing->saved.copy->address : backing->saved.pinned;
    uint64_t size = hold_extent_size(backing->hold);
    int status = backing_map(backing, extent, CARPOOL_READ_WRITE);
    if (status < 0)
        return status;
    status = reach_enqueue(queue, device, (copy_order){backing_address(backing), from, size});
    if (access == CARPOOL_READ)
        status = reach_finish(queue, status);
    if (status == 0 && access == CARPOOL_READ)
        status = device->operations->seal(device, &backing->extent, backing_address(backing), size);
    if (status < 0)
        backing_unmap(backing);
    return status;
}

static int restore(backing *backing, extent_handle extent, carpool_access access,
                   copy_queue *queue) {
    bool is_zeroed_later =
        queue && !backing_is_saved(backing) && !device_on_host(backing->reservation->device);
    if (backing->saved.copy || backing->saved.pinned || is_zeroed_later)
        return restore_in_queue(backing, extent, access, queue);
    filler from_file = {spill_read_piece, NULL, &backing->saved.fd};
    int status =
        backing_map_new(backing, extent, access, backing_is_saved(backing) ? &from_file : NULL);
    if (status < 0 || !backing_is_saved(backing) || !device_on_host(backing->reservation->device))
        return status;
    status = spill_check(backing->saved.fd);
    if (status < 0)
        backing_unmap(backing);
    return status;
}

int backing_receive(backing *backing, call *call, carpool_access access, copy_queue *queue,
                    double timeout) {
    if (backing->reservation->elastic) {
        fd_list_close(&call->reply_fds); /* an older daemon takes it for a plain buffer */
        return pages_restore(backing->reservation, queue);
    }
    if (hold_sleeps_on_host(backing->hold) ||
        (device_on_host(backing->reservation->device) && call->reply.flags & FLAG_EMPTY))
        return host_segment_receive(backing, call, access, timeout);
    extent_handle extent = call_take_extent(call);
    if (call->reply.kind == HOLD_BUFFER)
        return restore(backing, extent, access, queue);
    if (!(call->reply.flags & FLAG_EMPTY) || access == CARPOOL_COPY_ON_WRITE)
        return backing_map(backing, extent, access);
    int status = backing_is_saved(backing) ? 0 : open_shared_copy(backing, false, timeout);
    if (status < 0) {
        backing->reservation->device->operations->release(backing->reservation->device, &extent);
        return status;
    }
    status = restore(backing, extent, access, queue);
    if (status == 0) /* if this is lost, the next tenant fills it again */
        saved_report_filled(backing, 0, timeout);
    return status;
}
