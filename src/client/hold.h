/* A hold is this process's side of one entry in the daemon's ledger, with its mapping. Buffers,
 * segments and registered regions share holds by counting references. */
#pragma once

#include "base/util.h"
#include "device/device.h"
#include "protocol/daemon_protocol.h"

/* Fields that other threads or a forked child read change only under fork_lock(). */
typedef struct hold {
    uint64_t id;
    LIST_ENTRY(hold) link;
    SLIST_ENTRY(hold) release_link;
    bool listed;    /* the daemon may know of it */
    bool released;  /* it has no users, but the daemon has not been told */
    bool orphaned;  /* it stayed with the parent of this process */
    bool inherited; /* its mapping and handle pass to children */
    unsigned references;

    /* What a declaration repeats. */
    hold_kind kind; /* 0 until the daemon has answered */
    const device *device;
    uint64_t extent_id;
    uint64_t size;
    uint32_t flags;
    char name_space[NAMESPACE_CAPACITY];
    char name[NAME_CAPACITY];

    extent_handle extent;
    void *address;
    void *scratch_view;
    carpool_access access;
    unsigned regions; /* registered over it now */
    bool exported;    /* a peer may have mapped it */
} hold;

int hold_create(hold **created);

/* Takes over the handle, and maps it. A new extent is also backed; `filler` may be NULL. */
int hold_map(hold *hold, extent_handle extent, carpool_access access, const filler *filler);

/* Drops a reference, keeping the thread's error message. The last one unmaps and tells the daemon.
 * Does nothing to NULL. */
void hold_drop(hold *hold);

/* For a region: references the hold that maps all of a range, or gives NULL. */
hold *hold_pin_range(const void *address, uint64_t size);
void hold_unpin(hold *hold);

/* For a forked child, whose copies of regions are never deregistered. May free the hold. */
void hold_forget_regions(hold *hold);
