#include "shmem/network/trays.h"

#include "shmem/job/job.h"

#include <stdlib.h>
#include <string.h>

#define BURST 4
#define BURST_GAP (3 * MICROSECOND) /* less than a send takes */
#define STREAM_GAP (10 * MICROSECOND)

void trays_set_up(trays *all, const char *call, bool gathers) {
    *all = (trays){.by_pe = require_memory(call, world.size, sizeof(tray *)),
                   .size = world.size,
                   .gathers = gathers};
}

void trays_clear(trays *all) {
    for (unsigned pe = 0; pe < all->size; pe++)
        free(all->by_pe[pe]);
    free(all->by_pe);
}

tray *tray_for(trays *all, const char *call, const route *route, int pe) {
    if (!all->by_pe[pe]) {
        all->by_pe[pe] = require_memory(call, 1, sizeof(tray));
        all->by_pe[pe]->peer = route->peer;
        all->by_pe[pe]->pe = pe;
    }
    all->by_pe[pe]->call = call;
    return all->by_pe[pe];
}

/* Given what a send gave. False if the socket had no room. */
static bool has_sent(trays *all, tray *tray, int status, bool confirms) {
    if (status == -EAGAIN)
        return false;
    if (status < 0)
        job_lose(tray->call, tray->pe);
    if (tray->is_open)
        LIST_REMOVE(tray, open_link);
    tray->is_open = false;
    tray->is_unconfirmed = !confirms;
    tray->filled = 0;
    all->sent_at = confirms ? 0 : clock_now();
    return true;
}

static int send_entries(tray *tray, receipt *wanted) {
    return carpool_private_bundle_send(tray->peer, (struct iovec){tray->bytes, tray->filled},
                                       wanted);
}

void tray_send(trays *all, tray *tray, receipt *wanted) {
    for (spin_wait wait = {0}; !has_sent(all, tray, send_entries(tray, wanted), wanted);)
        spin_wait_step(&wait);
}

/* A failure is left to the next send, since this may be the thread that hears of the job's end. */
void trays_flush(trays *all) {
    tray *each = NULL, *next = NULL;
    LIST_FOREACH_SAFE(each, &all->open, open_link, next)
        if (send_entries(each, NULL) == 0)
            has_sent(all, each, 0, false);
}

static void make_room(trays *all, tray *tray, size_t size) {
    if (size > TRAY_SIZE - tray->filled)
        tray_send(all, tray, NULL);
}

static void add_bytes(tray *tray, const void *bytes, size_t size) {
    memcpy(tray->bytes + tray->filled, bytes, size);
    tray->filled += size;
}

static void add_entry(tray *tray, const route *route, const char *place, size_t length,
                      entry_kind kind, carpool_operation operation) {
    bundle_entry entry = {route->grant, (uint64_t)(place - route->base), (uint32_t)length,
                          .kind = (uint8_t)kind, .operation = (uint8_t)operation};
    add_bytes(tray, &entry, sizeof entry);
}

/* After each piece it keeps up with what peers have sent meanwhile. */
static void put_large(trays *all, tray *tray, const route *route, const char *to, char *from,
                      size_t size) {
    if (tray->filled)
        tray_send(all, tray, NULL);
    for (size_t at = 0; at < size; at += BUNDLE_PIECE) {
        struct iovec piece = {from + at, MIN(size - at, BUNDLE_PIECE)};
        uint64_t offset = (uint64_t)(to + at - route->base);
        for (spin_wait wait = {0};
             !has_sent(all, tray,
                       carpool_private_bundle_put(tray->peer, route->grant, offset, piece), false);)
            spin_wait_step(&wait);
        carpool_private_engine_drive(network_engine, 0);
    }
}

static void add_put(trays *all, tray *tray, const route *route, char *to, char *from, size_t size) {
    if (size > TRAY_SIZE - sizeof(bundle_entry)) {
        put_large(all, tray, route, to, from, size);
        return;
    }
    make_room(all, tray, sizeof(bundle_entry) + size);
    add_entry(tray, route, to, size, ENTRY_PUT, 0);
    add_bytes(tray, from, size);
}

void tray_add_blocks(trays *all, tray *tray, const route *route, const movement *what) {
    if (!what->put)
        make_room(all, tray, what->count * sizeof(bundle_entry));
    for (ptrdiff_t i = 0; i < (ptrdiff_t)what->count; i++) {
        char *place = what->remote + i * what->remote_stride;
        if (what->put)
            add_put(all, tray, route, place, what->local + i * what->local_stride, what->block);
        else
            add_entry(tray, route, place, what->block, ENTRY_GET, 0);
    }
}

void tray_add_atomic(trays *all, tray *tray, const route *route, const word_change *change,
                     bool fetches) {
    make_room(all, tray, sizeof(bundle_entry) + 2 * sizeof(uint64_t));
    add_entry(tray, route, change->word, change->width, fetches ? ENTRY_FETCH : ENTRY_UPDATE,
              change->operation);
    add_bytes(tray, &change->value, sizeof change->value);
    if (change->operation == CARPOOL_COMPARE_SWAP)
        add_bytes(tray, &change->compare, sizeof change->compare);
}

/* A stream outlasts a longer gap than it takes to begin one, since another thread may have sent. */
static bool should_gather(trays *all) {
    if (all->batching || !LIST_EMPTY(&all->open))
        return true;
    if (!all->gathers)
        return false;
    instant gap = all->streak < BURST ? BURST_GAP : STREAM_GAP;
    all->streak = clock_now() - all->sent_at < gap ? MIN(all->streak + 1, BURST) : 0;
    return all->streak == BURST;
}

void tray_send_or_gather(trays *all, tray *tray) {
    if (tray->is_open || !tray->filled)
        return;
    if (should_gather(all)) {
        tray->is_open = true;
        LIST_INSERT_HEAD(&all->open, tray, open_link);
    } else {
        tray_send(all, tray, NULL);
    }
}
