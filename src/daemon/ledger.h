/* The ledger: a pool for each device, and the extents charged to it. An extent is charged once,
 * however many holds and names refer to it. */
#pragma once

#include "device/device.h"

typedef struct pool {
    const device *device;
    size_t index;
    uint64_t capacity;
    uint64_t used;
} pool;

typedef struct extent {
    uint64_t id; /* first, for compare_ids() */
    pool *pool;
    uint64_t size;        /* as asked for */
    extent_handle handle; /* kept only while it may yet be handed out */
    unsigned references;
} extent;

typedef struct ledger {
    pool pools[MAX_DEVICES];
    size_t pool_count;
    void *extents;
    uint64_t last_id; /* starts at random, so that incarnations do not share ids */
} ledger;

void ledger_add_pool(ledger *ledger, const device *device, uint64_t capacity);

/* What is free now, less a margin for everything else on the machine. */
uint64_t ledger_default_capacity(const device *device);

int ledger_find_pool(ledger *ledger, const char *uuid, pool **found);

/* These give a reference. */
int ledger_allocate(ledger *ledger, pool *pool, uint64_t size, extent **made);
/* An extent that an earlier connection was granted. It exists, so it is charged even past capacity.
 */
int ledger_adopt(ledger *ledger, pool *pool, uint64_t id, uint64_t size, extent **adopted);

/* Does nothing to NULL. */
void ledger_drop(ledger *ledger, extent *extent);
