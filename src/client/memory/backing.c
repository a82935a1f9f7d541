/* Mapping an extent into a reservation, and letting go of it and of its saved contents. */
#include "base/fork.h"
#include "client/memory/reservation.h"
#include "client/memory/shortage.h"
#include "client/memory/spill.h"
#include "device/host.h"

/* `filler` matters only if `is_new`. */
static int map_extent(backing *backing, extent_handle *extent, carpool_access access, bool is_new,
                      const filler *filler) {
    const device *device = backing->reservation->device;
    uint64_t size = hold_extent_size(backing->hold);
    void *address = backing_address(backing);
    int status = device->operations->map(device, extent, address, size,
                                         is_new ? CARPOOL_READ_WRITE : access);
    if (status < 0 || !is_new)
        return status;
    status = device_on_host(device)
                 ? shortage_back(backing->hold, extent->fd, address, false, filler)
                 : device->operations->back(device, extent, address, size, filler);
    if (status == 0 && access == CARPOOL_READ)
        status = device->operations->seal(device, extent, address, size);
    if (status < 0)
        device->operations->unmap(device, address, size);
    return status;
}

static int map(backing *backing, extent_handle extent, carpool_access access, bool is_new,
               const filler *filler) {
    reservation *memory = backing->reservation;
    hold *hold = backing->hold;
    bool is_first = !memory->address;
    int status = is_first ? addresses_reserve(memory, hold->size, access) : 0;
    if (status == 0)
        status = map_extent(backing, &extent, access, is_new, filler);
    if (status < 0) {
        if (is_first && memory->address)
            addresses_release(memory);
        memory->device->operations->release(memory->device, &extent);
        return status;
    }
    tables_lock();
    hold->was_mapped = true;
    if ((!device_on_host(memory->device) || hold->flags & FLAG_COPY) && hold->kind == HOLD_BUFFER &&
        memory->access == CARPOOL_READ_WRITE)
        fd_close(&extent.fd); /* PyTorch takes thousands of these, and each may have a copy */
    backing->extent = extent;
    if (memory->scratch_view)
        status = host_map_at(memory->scratch_view, hold_extent_size(hold), extent.fd, 0,
                             CARPOOL_COPY_ON_WRITE);
    tables_unlock();
    if (status < 0)
        backing_unmap(backing);
    return status;
}

int backing_map(backing *backing, extent_handle extent, carpool_access access) {
    return map(backing, extent, access, false, NULL);
}

int backing_map_new(backing *backing, extent_handle extent, carpool_access access,
                    const filler *filler) {
    return map(backing, extent, access, true, filler);
}

/* The fd goes first on the host, so that the pages are freed outside fork_lock(). */
void backing_unmap(backing *backing) {
    elastic_memory *elastic = backing->reservation->elastic;
    if (elastic) {
        paging_sleep(&elastic->paging);
        charge_settle(elastic->charge);
        return;
    }
    const device *device = backing->reservation->device;
    uint64_t size = hold_extent_size(backing->hold);
    tables_lock();
    extent_handle extent = backing->extent;
    bool discards = backing->exported && backing->hold->kind == HOLD_BUFFER;
    backing->extent = NO_EXTENT;
    backing->exported = backing->hold->inherited = false;
    inheritance_unmark(backing);
    void *scratch_view = backing->reservation->scratch_view;
    tables_unlock();
    if (scratch_view)
        device->operations->unmap(device, scratch_view, size);
    if (device_on_host(device) && discards)
        host_discard(extent.fd, 0, size);
    if (device_on_host(device))
        device->operations->release(device, &extent);
    device->operations->unmap(device, backing_address(backing), size);
    device->operations->release(device, &extent);
}

bool backing_is_saved(const backing *backing) {
    return backing->saved.fd >= 0 || backing->saved.copy;
}

void backing_drop_saved(backing *backing) {
    const device *device = backing->reservation->device;
    saved_contents *saved = &backing->saved;
    if (saved->pinned) {
        device->operations->conceal(device, saved->pinned);
        host_unmap_part(saved->pinned, hold_extent_size(backing->hold));
    }
    if (saved->fd >= 0 && device_on_host(device))
        spill_close(&saved->fd);
    fd_close(&saved->fd);
    reservation_drop(saved->copy);
    *saved = (saved_contents){.fd = -1};
}
