/* A hold is this process's side of one entry in the daemon's accounts: an extent, a draft, a wait
 * for a name, or a turn. It has no addresses; see client/memory/reservation.h. */
#pragma once

#include "client/session/group.h"
#include "device/device.h"

/* Fields that other threads or a forked child read change only under tables_lock(). */
typedef struct hold {
    uint64_t id;
    LIST_ENTRY(hold) link;
    SLIST_ENTRY(hold) release_link;
    bool listed;     /* the daemon may know of it */
    bool released;   /* but the daemon has not been told yet */
    bool orphaned;   /* it stayed with the parent of this process */
    bool inherited;  /* it passes to forked children */
    bool stranded;   /* it asked to sleep, but is now with a daemon that is too old */
    bool declared;   /* to a daemon that did not grant it, and may have other limits */
    bool was_mapped; /* so its device and size are final */

    /* What a declaration repeats. */
    hold_kind kind; /* 0 until the daemon has answered */
    carpool_group *group;
    const device *device;
    uint64_t extent_id, size;
    uint64_t version, published_at; /* of a segment */
    uint32_t flags;
    bool asleep;
    turn_origin origin; /* of a turn */
    uint64_t minimum;   /* these two of an elastic buffer */
    uint32_t slot;
    char name_space[NAMESPACE_CAPACITY];
    char name[NAME_CAPACITY];

    /* Of the last request for it: they apply to backing its memory too. */
    double timeout;
    uint32_t asked_with;
    bool crowded; /* the host had no room for it, only because another turn was waiting too */
} hold;

int hold_create(carpool_group *group, hold **created);
void hold_free(hold *hold);

/* Makes the request that declares it to a new daemon, under tables_lock(). */
void hold_describe(const hold *hold, daemon_request *request);

uint64_t hold_extent_size(const hold *hold);

/* Whether it is an attachment on the host that sleeps, or a draft of one. */
bool hold_sleeps_on_host(const hold *hold);
