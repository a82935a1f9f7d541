#include "client/memory/exposure.h"

#include "base/error.h"
#include "device/opencl.h"

#include <string.h>

int exposure_begin(reservation *memory, const device *device, void **address) {
    if (device_on_host(device))
        return device->operations->locate(device, memory->address, address);
    if (memory->elastic)
        return fail(ENOTSUP, "an elastic buffer's pages come and go, so they cannot be pinned");
    size_t kind = 0;
    while (device_kind_at(kind) != device->kind)
        kind++;
    exposure *use = &memory->exposures[kind];
    if (use->device && use->device != device) {
        int status = device->operations->locate(device, memory->address, address);
        use->others |= status == 0 ? (uint32_t)1 << device->ordinal : 0;
        return status;
    }
    int status = use->device
                     ? 0
                     : device->operations->expose(device, memory->address, reservation_span(memory),
                                                  memory->access == CARPOOL_READ, &use->address);
    if (status == 0) {
        use->device = device;
        *address = use->address;
    }
    return status;
}

/* The devices of a kind lie in one array, in the order of their ordinals. */
static int drain_exposure(const exposure *use) {
    const device *first = use->device - use->device->ordinal;
    int status = use->device->operations->drain(use->device);
    for (uint32_t left = use->others; left && status == 0; left &= left - 1)
        status = first->operations->drain(first + __builtin_ctz(left));
    return status;
}

int exposures_drain(const reservation *memory) {
    int status = 0;
    for (size_t i = 0; i < DEVICE_KINDS && status == 0; i++)
        status = memory->exposures[i].device ? drain_exposure(&memory->exposures[i]) : 0;
    for (size_t i = 0; i < memory->queue_count && status == 0; i++)
        status = opencl_finish(memory->queues[i]);
    return status;
}

void exposures_end(reservation *memory) {
    for (const exposure *use = memory->exposures; use < memory->exposures + DEVICE_KINDS; use++)
        if (use->device)
            use->device->operations->conceal(use->device, memory->address);
    for (size_t i = 0; i < memory->queue_count; i++)
        opencl_release(memory->queues[i]);
    exposures_forget(memory);
}

void exposures_forget(reservation *memory) {
    memset(memory->exposures, 0, sizeof memory->exposures);
    memory->queue_count = 0;
}
