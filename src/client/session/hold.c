#include "client/session/hold.h"

#include "base/error.h"
#include "base/text.h"

#include <stdlib.h>

int hold_create(carpool_group *group, hold **created) {
    static uint64_t last_id;
    hold *fresh = calloc(1, sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    tables_lock();
    fresh->id = ++last_id;
    tables_unlock();
    fresh->group = group_share(group);
    *created = fresh;
    return 0;
}

void hold_free(hold *hold) {
    carpool_group_close(hold->group);
    free(hold);
}

void hold_describe(const hold *hold, daemon_request *request) {
    *request = (daemon_request){.operation = DAEMON_DECLARE,
                                .hold = hold->id,
                                .kind = hold->kind,
                                .extent = hold->extent_id,
                                .size = hold->size,
                                .segment_version = hold->version,
                                .flags = hold->flags | (hold->asleep ? FLAG_ASLEEP : 0),
                                .published_at = hold->published_at,
                                .outer = hold->origin.outer,
                                .thread = hold->origin.thread};
    if (hold->kind == HOLD_TURN)
        request->label = hold->origin.label;
    if (hold->flags & FLAG_ELASTIC) {
        request->minimum = hold->minimum;
        request->slot = hold->slot;
    }
    group_describe(hold->group, request);
    text_copy(request->device, UUID_CAPACITY, hold->device ? hold->device->uuid : "");
    text_copy(request->name_space, NAMESPACE_CAPACITY, hold->name_space);
    text_copy(request->name, NAME_CAPACITY, hold->name);
}

uint64_t hold_extent_size(const hold *hold) {
    return device_extent_size(hold->device, hold->size);
}

bool hold_sleeps_on_host(const hold *hold) {
    return hold->flags & FLAG_SLEEPS && device_on_host(hold->device);
}
