/* A *tray* is where a context's next bundle to one PE is put together. It leaves at once, unless
 * operations come faster than they could be sent, or the context is batching. Then it stays *open*
 * until it is full, something needs an answer, this PE waits, or a tenth of a millisecond passes.
 *
 * The caller has the outbox's lock. Whatever sends may wait for room in the socket. */
#pragma once

#include "base/private.h"
#include "shmem/network/network.h"

#define TRAY_SIZE (16 * KIB)

typedef struct tray {
    LIST_ENTRY(tray) open_link, unquiet_link;
    const char *call; /* that last added to it */
    carpool_peer *peer;
    int pe;
    bool is_open;
    bool is_unconfirmed;  /* no receipt has been asked for since its last update */
    uint64_t updates;     /* puts and atomics without a reply, since the last quiet */
    uint64_t quiet_after; /* as many as came before that quiet */
    uint64_t fences;      /* of the outbox, at the first of the updates */
    size_t filled;
    char bytes[TRAY_SIZE];
} tray;

typedef struct trays {
    tray **by_pe;
    unsigned size;
    LIST_HEAD(, tray) open, unquiet;
    bool gathers, batching;
    unsigned streak; /* of updates that each came just after a send */
    instant sent_at;
} trays;

void trays_set_up(trays *all, const char *call, bool gathers);
void trays_clear(trays *all);

tray *tray_for(trays *all, const char *call, const route *route, int pe);

/* These send what is there if it leaves no room. A block that would not fit even then is sent from
 * where it is. A get has at most MOST_GET_BLOCKS; send it, or an atomic that fetches, at once. */
#define MOST_GET_BLOCKS (TRAY_SIZE / sizeof(bundle_entry))
void tray_add_blocks(trays *all, tray *tray, const route *route, const movement *what);
void tray_add_atomic(trays *all, tray *tray, const route *route, const word_change *change,
                     bool fetches);

/* Sends it, or leaves it open. */
void tray_send_or_gather(trays *all, tray *tray);

/* `wanted` may be NULL. */
void tray_send(trays *all, tray *tray, receipt *wanted);

/* Sends those that are open, as far as their sockets have room. */
void trays_flush(trays *all);
