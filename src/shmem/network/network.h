/* PEs that are not neighbours, through the transfer engine. Whatever fails here ends the job. */
#pragma once

#include "base/word.h"
#include "protocol/peer_protocol.h"
#include "shmem/memory/memory.h"

/* NULL in a job without a network. */
extern carpool_engine *network_engine;

/* Makes the engine, and exchanges addresses. Connections are made when first needed. */
int network_open(void);

/* Makes one for a job that has none, since a card's memory is mapped through it, and gives its
 * address; or else NULL. The second then takes over every PE's, each of HUB_BODY_SIZE. */
const char *network_open_among_neighbours(const char *call);
void network_take_addresses(void *all);

int network_offer_fixed_zones(void);
void network_close(void);

/* These do nothing in a job without a network. */
int zone_offer(zone *zone);
void zone_withdraw(zone *zone);

typedef struct route {
    carpool_peer *peer;
    carpool_remote *remote;
    const char *base; /* our address of the remote's first byte */
    bool in_order;    /* see ORDERED_BYTES */
    uint64_t grant;   /* if not 0, bundles reach it */
} route;

route route_to(const char *call, const void *address, size_t size, int pe);

/* A region that has this PE's own range. If it is not a zone's, the caller closes `borrowed`. */
carpool_region *region_over(const char *call, const char *address, size_t size, bool read_only,
                            const char **base, carpool_region **borrowed);

/* `count` blocks, a stride of bytes apart on each side. */
typedef struct movement {
    char *local, *remote; /* the second is symmetric */
    size_t block, count;
    ptrdiff_t local_stride, remote_stride;
    bool put;
    enum {
        LOCAL_AS_REMOTE, /* perhaps on a card if the remote memory is, and else on the host */
        LOCAL_ON_HOST,
        LOCAL_ON_CARD, /* perhaps */
    } place;
} movement;

/* The lowest address of such blocks, and the bytes from there to their end: SIZE_MAX if too many.
 */
static inline char *extent_of(char *first, size_t block, size_t count, ptrdiff_t stride,
                              size_t *size) {
    size_t reach = bytes_of(count - 1, stride < 0 ? -(size_t)stride : (size_t)stride);
    *size = reach + block < reach ? SIZE_MAX : reach + block;
    return as_pointer((uintptr_t)first - (stride < 0 ? reach : 0));
}

/* The largest block that may go the way of bundles, and the pieces in which it does. */
#define LARGEST_BUNDLED MIB
#define BUNDLE_PIECE FRAME_DATA_LIMIT

/* A context's operations in flight. Any thread may use one. With `wait`, a call returns once its
 * local memory is done with. */
typedef struct outbox outbox;

/* In the library's own, each operation leaves at once, and is soon waited for. */
outbox *outbox_create(const char *call, bool is_internal);
void outbox_destroy(outbox *box);

/* `signal` may be NULL, and is for a put of one block. */
void outbox_move(outbox *box, const char *call, const movement *what, const word_change *signal,
                 int pe, bool wait);

/* `fetch` may be NULL. */
void outbox_atomic(outbox *box, const char *call, const word_change *change, void *fetch, int pe,
                   bool wait);

void outbox_fence(outbox *box);

/* For every PE, if that is -1. */
void outbox_quiet(outbox *box, int pe);

/* Whether small puts and atomics are to wait for more, even if they come slowly. */
void outbox_set_batching(outbox *box, bool batching);

/* Sends the operations that wait for more, without blocking. */
void outboxes_flush(void);
