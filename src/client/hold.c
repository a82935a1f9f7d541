#include "client/hold.h"

#include "base/error.h"
#include "base/fork.h"
#include "client/connection.h"

#include <stdlib.h>

int hold_create(hold **created) {
    static uint64_t last_id;
    hold *fresh = calloc(1, sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    fork_lock();
    fresh->id = ++last_id;
    fork_unlock();
    fresh->references = 1;
    fresh->extent = NO_EXTENT;
    *created = fresh;
    return 0;
}

int hold_map(hold *hold, extent_handle extent, carpool_access access, const filler *filler) {
    const device *device = hold->device;
    uint64_t size = device_extent_size(device, hold->size);
    bool attachment = hold->kind == HOLD_ATTACHMENT;
    void *address = NULL;
    int status = device->map(&extent, 0, size, access, attachment, &address);
    if (status == 0 && !attachment) {
        status = device->back(&extent, address, size, filler);
        if (status < 0)
            device->unmap(address, size);
    }
    if (status < 0) {
        device->release(&extent);
        return status;
    }
    fork_lock();
    if (attachment)
        fd_leave_to_children(extent.fd);
    hold->inherited = attachment;
    hold->extent = extent;
    hold->address = address;
    hold->access = access;
    fork_unlock();
    return 0;
}

static void unmap(hold *hold) {
    const device *device = hold->device;
    uint64_t size = device_extent_size(device, hold->size);
    if (hold->exported && hold->kind == HOLD_BUFFER)
        device->discard(&hold->extent, size);
    device->release(&hold->extent);
    if (hold->scratch_view)
        device->unmap(hold->scratch_view, size);
    device->unmap(hold->address, size);
}

void hold_drop(hold *hold) {
    if (!hold)
        return;
    fork_lock();
    bool last = --hold->references == 0;
    hold->released = last;
    fork_unlock();
    if (!last)
        return;
    if (hold->address)
        unmap(hold);
    saved_error error;
    error_save(&error);
    connection_release(hold);
    error_restore(&error);
}

hold *hold_pin_range(const void *address, uint64_t size) {
    hold *found = NULL;
    fork_lock();
    LIST_FOREACH(found, &connection_holds, link) {
        uintptr_t start = (uintptr_t)found->address;
        uintptr_t offset = (uintptr_t)address - start;
        if (start && !found->released && offset < MAX(found->size, 1) &&
            range_fits(offset, size, found->size)) {
            found->references++;
            found->regions++;
            found->exported = true;
            break;
        }
    }
    fork_unlock();
    return found;
}

void hold_unpin(hold *hold) {
    if (!hold)
        return;
    fork_lock();
    hold->regions--;
    fork_unlock();
    hold_drop(hold);
}

void hold_forget_regions(hold *hold) {
    hold->references -= hold->regions;
    hold->regions = 0;
    if (hold->references)
        return;
    unmap(hold);
    LIST_REMOVE(hold, link);
    free(hold);
}
