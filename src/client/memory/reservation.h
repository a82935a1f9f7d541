/* A reservation is a range of this process's addresses, and a backing is an extent that is mapped
 * at an offset in it, with the hold that pays for that. Sleep unmaps the backings and keeps the
 * addresses. Buffers, segments and pins share a reservation by counting references.
 *
 * Fields that other threads or a forked child read change only under tables_lock(). */
#pragma once

#include "client/session/charge.h"
#include "device/paging.h"

#define TAG_CAPACITY 64
#define ASLEEP_ADVICE "the memory is asleep; wake it, or take a turn"

/* Where the contents are during a sleep: in a file, or in memory on the host. */
typedef struct saved_contents {
    int fd; /* -1 if there is none */
    struct reservation *copy;
    void *pinned; /* the file of a card's segment, if it is mapped and pinned for that card */
} saved_contents;

typedef struct backing {
    LIST_ENTRY(backing) link;
    struct reservation *reservation;
    uint64_t offset;
    hold *hold;
    extent_handle extent;
    bool exported; /* a peer may have mapped it */
    void *mark;    /* see inheritance.c */
    bool marked_for_fork;

    /* Under the group's lock. */
    saved_contents saved;
    struct change *changes; /* see changes.h */
} backing;

/* Host memory that is registered with a kind of accelerator. */
typedef struct exposure {
    const device *device; /* NULL if it is not */
    void *address;
    uint32_t others; /* a bit for each further device that has been given an address */
} exposure;

/* What an elastic buffer has in the place of an extent. Under the group's lock. */
typedef struct elastic_memory {
    charge *charge;  /* which has the backing's hold */
    paging paging;   /* once the reservation has addresses */
    page_runs saved; /* the pages whose contents were last saved, side by side */
} elastic_memory;

typedef struct reservation {
    LIST_ENTRY(reservation) link;
    unsigned references;
    carpool_group *group;
    const device *device;
    char *address; /* NULL until its first backing is mapped */
    uint64_t size;
    carpool_access access;
    void *scratch_view; /* see carpool_private_scratch_view() */
    bool asleep;        /* from the start of a sleep to the end of the wake */
    bool orphaned;      /* it stayed with the parent of this process */
    LIST_HEAD(, backing) backings;
    elastic_memory *elastic; /* NULL unless it is an elastic buffer's */
    LIST_HEAD(, pin) pins;
    deferred *parked; /* closings of buffers that are still pinned */

    /* Under the group's lock. A member is something that sleeps. */
    bool member;
    LIST_ENTRY(reservation) member_link;
    char tag[TAG_CAPACITY];
    carpool_on_sleep on_sleep;
    bool lost;   /* its contents were discarded, and the program has not been told */
    bool unused; /* an allocator has it, and has handed out none of it; so it is not saved */
    bool reusable;
    LIST_HEAD(, carpool_buffer) buffers;
    struct slab *slab;
    exposure exposures[DEVICE_KINDS];
    void **queues; /* of OpenCL, which may have work on it */
    size_t queue_count;
    deferred retirement;

    TAILQ_ENTRY(reservation) spare_link;
    instant spare_until;
} reservation;

#define EACH_BACKING(each, memory)                                                                 \
    for (backing * (each) = LIST_FIRST(&(memory)->backings); (each); (each) = LIST_NEXT(each, link))

/* Takes over a hold that the daemon has granted, even if it fails. That becomes the one backing,
 * not yet mapped. */
int reservation_create(hold *hold, reservation **created);

/* The same for an elastic buffer, which gets its addresses. It takes over the charge. */
int reservation_create_elastic(charge *charge, uint64_t size, uint64_t page_size,
                               reservation **created);

/* Segments, spares and saved copies have just one. */
static inline backing *reservation_backing(const reservation *memory) {
    return LIST_FIRST(&memory->backings);
}

static inline uint64_t reservation_span(const reservation *memory) {
    return device_extent_size(memory->device, memory->size);
}

/* How much memory it has while it is awake. */
static inline uint64_t reservation_weight(const reservation *memory) {
    return memory->elastic ? charge_committed(memory->elastic->charge) : memory->size;
}

/* Waits for every device that may be using it. */
int reservation_drain(const reservation *memory);

/* Under the group's lock. */
void reservation_join_group(reservation *memory);

void reservation_set_asleep(reservation *memory, bool asleep);
bool reservation_is_asleep(const reservation *memory);

/* Gives false if its last reference has gone. */
bool reservation_share(reservation *memory);

/* Drops a reference, keeping the thread's error message. After the last one it is kept as a spare,
 * or destroyed. Does nothing to NULL. */
void reservation_drop(reservation *memory);

/* Unmaps one that nothing refers to, and tells the daemon. */
void reservation_destroy(reservation *memory);

/* addresses.c: an ordered index, so a look-up takes logarithmic time. The last two are under
 * tables_lock(). Forgetting leaves the range itself alone, for a forked child. */
int addresses_reserve(reservation *memory, uint64_t size, carpool_access access);
void addresses_release(reservation *memory);
void addresses_forget(reservation *memory);
reservation *addresses_find(const char *address, uint64_t size);

/* backing.c */
static inline char *backing_address(const backing *backing) {
    return backing->reservation->address + backing->offset;
}

/* Takes over the handle and maps it, first reserving the addresses if there are none. */
int backing_map(backing *backing, extent_handle extent, carpool_access access);
/* The same for new memory, which is then filled and given its access. `filler` may be NULL. */
int backing_map_new(backing *backing, extent_handle extent, carpool_access access,
                    const filler *filler);
/* Gives up the memory, and keeps the addresses. Drain first. */
void backing_unmap(backing *backing);

bool backing_is_saved(const backing *backing);
void backing_drop_saved(backing *backing);

/* inheritance.c. The first lets children inherit a published segment on the host, unless it sleeps.
 * The others are under tables_lock(). */
void inheritance_allow(reservation *memory);
void inheritance_mark(backing *backing);
void inheritance_unmark(backing *backing);

/* pin.c. Fails if anything needs the very pages. Call under tables_lock() and the group's lock. */
int reservation_check_movable(const reservation *memory, bool for_sleep);

/* These go through the pins that have a suspender, under the group's lock. */
int pins_suspend(reservation *const *list, size_t count, double timeout);
void pins_resume(reservation *const *list, size_t count);
/* Returns once nothing uses the pages that are no longer marked as committed. */
int pins_leave_pages(reservation *memory, instant deadline);

/* Keeps the work until the pins on a range have gone, if there are any, and then submits it. */
bool pins_hold_up(reservation *memory, const char *address, uint64_t size, deferred *work);
