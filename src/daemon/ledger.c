#include "daemon/ledger.h"

#include "base/error.h"
#include "base/text.h"
#include "base/util.h"

#include <stdlib.h>
#include <string.h>

void ledger_add_pool(ledger *ledger, const device *device, uint64_t capacity) {
    size_t index = ledger->pool_count++;
    ledger->pools[index] = (pool){.device = device, .index = index, .capacity = capacity};
}

uint64_t ledger_default_capacity(const device *device) {
    uint64_t total = 0, available = 0;
    device->measure(&total, &available);
    return (available - available / 10) / MIB * MIB;
}

int ledger_find_pool(ledger *ledger, const char *uuid, pool **found) {
    for (size_t i = 0; i < ledger->pool_count; i++) {
        if (strcmp(ledger->pools[i].device->uuid, uuid) == 0) {
            *found = &ledger->pools[i];
            return 0;
        }
    }
    return fail(ENODEV, "the daemon has no device \"%s\"", uuid);
}

static int charge(ledger *ledger, pool *pool, uint64_t id, uint64_t size, extent **made) {
    extent *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    *fresh = (extent){.id = id, .pool = pool, .size = size, .handle = NO_EXTENT, .references = 1};
    if (!tsearch(fresh, &ledger->extents, compare_ids)) {
        free(fresh);
        return fail_no_memory();
    }
    pool->used += device_extent_size(pool->device, size);
    *made = fresh;
    return 0;
}

int ledger_allocate(ledger *ledger, pool *pool, uint64_t size, extent **made) {
    uint64_t unused = pool->capacity - MIN(pool->used, pool->capacity);
    if (size > unused || device_extent_size(pool->device, size) > unused)
        return fail(ENOMEM, "%s free of %s; see 'carpool ps' and 'carpool ls'",
                    size_format(unused).text, size_format(pool->capacity).text);
    do
        ledger->last_id++;
    while (!ledger->last_id || tree_find(&ledger->extents, &ledger->last_id, compare_ids));
    extent *fresh = NULL;
    int status = charge(ledger, pool, ledger->last_id, size, &fresh);
    if (status == 0)
        status = pool->device->create(device_extent_size(pool->device, size), &fresh->handle);
    if (status < 0) {
        ledger_drop(ledger, fresh);
        return fail_while(status, "in the daemon");
    }
    *made = fresh;
    return 0;
}

int ledger_adopt(ledger *ledger, pool *pool, uint64_t id, uint64_t size, extent **adopted) {
    extent *known = tree_find(&ledger->extents, &id, compare_ids);
    if (known ? known->pool != pool || known->size != size : size > UINT64_MAX / 2 - pool->used)
        return fail(EINVAL, "a declared extent contradicts the ledger");
    if (!known)
        return charge(ledger, pool, id, size, adopted);
    known->references++;
    *adopted = known;
    return 0;
}

void ledger_drop(ledger *ledger, extent *extent) {
    if (!extent || --extent->references)
        return;
    const device *device = extent->pool->device;
    device->release(&extent->handle);
    extent->pool->used -= device_extent_size(device, extent->size);
    tdelete(extent, &ledger->extents, compare_ids);
    free(extent);
}
