/* Small operations go in bundles, through the PE's tray (trays.h). Whatever needs an answer is a
 * *flight* in a ring: the receipt of a bundle, or a request of the engine's. What is fetched, and a
 * small put that bundles cannot carry, goes through the flight's parcel.
 *
 * Such puts gather in a flight that is still *open*, when they come faster than they complete. It
 * leaves when a tray would, and before anything else for that PE.
 *
 * A fence waits for nothing. What follows it waits, unless the engine keeps the two in order. */
#include "shmem/job/job.h"
#include "shmem/network/trays.h"

#include <stdlib.h>
#include <string.h>

#define FLIGHTS 64
#define PARCEL ORDERED_BYTES
#define SPANS 256
#define BURST 4 /* flights to one PE, from which its puts gather */

#define AWAITED_BLOCK (32 * KIB)

typedef struct flight {
    const char *call; /* NULL once it has landed */
    int pe;
    route route;
    bool in_order;
    bool is_bundle;
    receipt receipt;
    carpool_request *request; /* NULL for a bundle, and while it is open */
    carpool_region *borrowed;
    movement delivery; /* from the parcel, or of the value of a request without spans */
    size_t filled, span_count;
    carpool_span spans[SPANS];
} flight;

struct outbox {
    pthread_mutex_t lock;
    LIST_ENTRY(outbox) link;
    trays trays;
    bool is_internal;
    bool is_counted; /* in boxes_with_open_flights */
    uint64_t fences;
    uint64_t oldest, next, fenced; /* flights from `fenced` on came after the last fence */
    unsigned open_count;
    struct {
        uint8_t flying;
        uint8_t open; /* its place in the ring, plus 1 */
    } * pes;
    carpool_region *region;
    flight flights[FLIGHTS];
    char parcels[FLIGHTS][PARCEL];
};

static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, outbox) outboxes;
static _Atomic unsigned boxes_with_open_flights; /* see job_plan_flush() */

static const carpool_request_options no_deadline = {.struct_size = sizeof no_deadline,
                                                    .deadline = CARPOOL_FOREVER};

outbox *outbox_create(const char *call, bool is_internal) {
    outbox *box = require_memory(call, 1, sizeof *box);
    const char *base = NULL;
    pthread_mutex_init(&box->lock, NULL);
    box->is_internal = is_internal;
    trays_set_up(&box->trays, call, !is_internal);
    box->pes = require_memory(call, world.size, sizeof *box->pes);
    region_over(call, *box->parcels, sizeof box->parcels, false, &base, &box->region);
    pthread_mutex_lock(&list_lock);
    LIST_INSERT_HEAD(&outboxes, box, link);
    pthread_mutex_unlock(&list_lock);
    return box;
}

void outbox_destroy(outbox *box) {
    if (!box)
        return;
    outbox_quiet(box, -1);
    pthread_mutex_lock(&list_lock);
    LIST_REMOVE(box, link);
    pthread_mutex_unlock(&list_lock);
    carpool_region_close(box->region);
    pthread_mutex_destroy(&box->lock);
    trays_clear(&box->trays);
    free(box->pes);
    free(box);
}

static void unlock(outbox *box) {
    bool has_open = box->open_count || !LIST_EMPTY(&box->trays.open);
    if (has_open != box->is_counted)
        atomic_fetch_add(&boxes_with_open_flights, has_open ? 1 : -1);
    box->is_counted = has_open;
    pthread_mutex_unlock(&box->lock);
    if (has_open)
        job_plan_flush();
}

static void post(flight *it, carpool_region *local, bool put, const carpool_atomic *signal) {
    carpool_request_options options = no_deadline;
    options.signal = signal;
    if ((put ? carpool_peer_write : carpool_peer_read)(it->route.peer, local, it->route.remote,
                                                       it->spans, it->span_count, &options,
                                                       &it->request) < 0)
        die(it->call, "%s", carpool_error());
}

static void send_open(outbox *box, int pe) {
    if (!box->pes[pe].open)
        return;
    post(&box->flights[box->pes[pe].open - 1], box->region, true, NULL);
    box->pes[pe].open = 0;
    box->open_count--;
}

static void send_all_open(outbox *box) {
    for (uint64_t i = box->oldest; i < box->next && box->open_count; i++)
        send_open(box, box->flights[i % FLIGHTS].pe);
}

static bool has_arrived(const flight *it) {
    return it->is_bundle ? atomic_load_explicit(&it->receipt.has_come, memory_order_acquire)
                         : it->request && carpool_private_request_has_ended(it->request);
}

/* The engine's own threads move a large request, and need the processor. */
static void await(outbox *box, flight *it) {
    if (it->is_bundle) {
        for (spin_wait wait = {0}; !has_arrived(it);)
            spin_wait_step(&wait);
        if (it->receipt.failure &&
            fail(ECONNRESET, "the connection has ended: %s", it->receipt.failure))
            job_lose(it->call, it->pe);
        return;
    }
    if (!it->request)
        send_open(box, it->pe);
    if (!has_arrived(it))
        carpool_private_engine_hand_back(network_engine);
    if (carpool_request_wait(it->request, CARPOOL_FOREVER) < 0)
        job_lose(it->call, it->pe);
}

static void land(outbox *box, flight *it) {
    if (!it->call)
        return;
    await(box, it);
    bool gives_value = it->request && !it->span_count;
    uint64_t value = gives_value ? carpool_request_value(it->request) : 0;
    const char *from = gives_value ? (const char *)&value : box->parcels[it - box->flights];
    const movement *to = &it->delivery;
    for (size_t i = 0; i < to->count; i++)
        memcpy(to->local + (ptrdiff_t)i * to->local_stride, from + i * to->block, to->block);
    carpool_request_close(it->request);
    carpool_region_close(it->borrowed);
    box->pes[it->pe].flying--;
    it->call = NULL;
}

static void land_all(outbox *box, int pe) {
    for (uint64_t i = box->oldest; i < box->next; i++)
        if (pe < 0 || box->flights[i % FLIGHTS].pe == pe)
            land(box, &box->flights[i % FLIGHTS]);
}

static void clear_landed(outbox *box) {
    for (; box->oldest < box->next; box->oldest++) {
        flight *it = &box->flights[box->oldest % FLIGHTS];
        if (it->call && box->next - box->oldest < FLIGHTS && !has_arrived(it))
            return;
        land(box, it);
    }
}

static flight *take_flight(outbox *box, const char *call, int pe) {
    clear_landed(box);
    flight *fresh = &box->flights[box->next++ % FLIGHTS];
    memset(fresh, 0, offsetof(flight, spans));
    fresh->call = call;
    fresh->pe = pe;
    box->pes[pe].flying++;
    return fresh;
}

/* Sends the tray, and asks for a receipt. `delivery` may be NULL; a large one is one block. */
static flight *send_tray(outbox *box, tray *tray, const movement *delivery) {
    flight *it = take_flight(box, tray->call, tray->pe);
    it->is_bundle = true;
    it->delivery = delivery ? *delivery : (movement){0};
    it->receipt.fetched = box->parcels[it - box->flights];
    it->receipt.size = it->delivery.block * it->delivery.count;
    if (it->receipt.size > PARCEL) {
        it->receipt.fetched = it->delivery.local;
        it->delivery.count = 0;
    }
    tray_send(&box->trays, tray, &it->receipt);
    return it;
}

/* Once its PE's flights have landed, the tray's updates are complete. */
static void confirm(outbox *box, tray *tray) {
    if (!tray || !tray->updates)
        return;
    if (tray->is_unconfirmed || tray->filled)
        send_tray(box, tray, NULL);
    tray->quiet_after = tray->updates;
    tray->updates = 0;
    LIST_REMOVE(tray, unquiet_link);
}

/* These two wait for what a fence has put ahead of the next bundle, or of the next request. */
static tray *prepare_tray(outbox *box, const char *call, const route *route, int pe) {
    for (uint64_t i = box->oldest; box->pes[pe].flying && i < box->fenced; i++) {
        flight *earlier = &box->flights[i % FLIGHTS];
        if (earlier->pe == pe && !earlier->is_bundle)
            land(box, earlier);
    }
    return tray_for(&box->trays, call, route, pe);
}

static flight *board(outbox *box, const char *call, route route, int pe, bool in_order) {
    send_open(box, pe);
    tray *tray = box->trays.by_pe[pe];
    if (tray && tray->updates && tray->fences != box->fences) {
        confirm(box, tray);
        land_all(box, pe);
    }
    for (uint64_t i = box->oldest; i < box->fenced; i++) {
        flight *earlier = &box->flights[i % FLIGHTS];
        if (earlier->pe == pe && !(in_order && earlier->in_order))
            land(box, earlier);
    }
    flight *fresh = take_flight(box, call, pe);
    fresh->route = route;
    fresh->in_order = in_order;
    return fresh;
}

/* A program tends to repeat itself, so the update after which the last quiet came asks for its
 * receipt at once. */
static void finish_update(outbox *box, tray *tray) {
    if (tray->updates++ == 0) {
        tray->fences = box->fences;
        LIST_INSERT_HEAD(&box->trays.unquiet, tray, unquiet_link);
    }
    if (tray->updates == tray->quiet_after && !tray->is_open && !box->trays.batching)
        send_tray(box, tray, NULL);
    else
        tray_send_or_gather(&box->trays, tray);
}

static void pack(outbox *box, flight *it, const movement *what) {
    size_t parcel = (size_t)(it - box->flights) * PARCEL;
    for (ptrdiff_t i = 0; i < (ptrdiff_t)what->count; i++, it->filled += what->block) {
        if (what->put)
            memcpy((char *)box->parcels + parcel + it->filled, what->local + i * what->local_stride,
                   what->block);
        it->spans[it->span_count++] = (carpool_span){
            parcel + it->filled,
            (uint64_t)(what->remote + i * what->remote_stride - it->route.base), what->block};
    }
}

static bool add_to_open(outbox *box, const movement *what, const route *route, int pe) {
    flight *it = box->pes[pe].open ? &box->flights[box->pes[pe].open - 1] : NULL;
    if (!it || it->route.remote != route->remote || it->span_count + what->count > SPANS ||
        it->filled + what->block * what->count > PARCEL)
        return false;
    pack(box, it, what);
    return true;
}

static void keep_open(outbox *box, const flight *it) {
    box->pes[it->pe].open = (uint8_t)(it - box->flights + 1);
    box->open_count++;
}

static void post_in_place(flight *it, const movement *what, const carpool_atomic *signal) {
    size_t size = 0;
    const char *base = NULL,
               *low = extent_of(what->local, what->block, what->count, what->local_stride, &size);
    carpool_region *local = region_over(it->call, low, size, what->put, &base, &it->borrowed);
    for (ptrdiff_t i = 0; i < (ptrdiff_t)what->count; i++)
        it->spans[it->span_count++] = (carpool_span){
            (uint64_t)(what->local + i * what->local_stride - base),
            (uint64_t)(what->remote + i * what->remote_stride - it->route.base), what->block};
    post(it, local, what->put, signal);
}

static carpool_atomic atomic_for(const word_change *change, route route) {
    return (carpool_atomic){route.remote,      (uint64_t)((const char *)change->word - route.base),
                            change->operation, change->width * 8,
                            change->value,     change->compare};
}

/* Gives whether local memory is still in use. */
static bool move_some(outbox *box, const char *call, const movement *what, route route,
                      const carpool_atomic *signal, int pe) {
    bool small = what->block * what->count <= PARCEL && what->place != LOCAL_ON_CARD;
    bool may_gather = small && what->put && !signal;
    if (may_gather && add_to_open(box, what, &route, pe))
        return false;
    flight *it = board(box, call, route, pe, small && route.in_order);
    if (!small) {
        post_in_place(it, what, signal);
        return true;
    }
    pack(box, it, what);
    if (!what->put)
        it->delivery = *what;
    if (may_gather && (box->trays.batching || box->pes[pe].flying > BURST))
        keep_open(box, it);
    else
        post(it, box->region, what->put, signal);
    return !what->put;
}

static movement blocks_of(const movement *what, size_t first, size_t most) {
    movement part = *what;
    part.local += (ptrdiff_t)first * what->local_stride;
    part.remote += (ptrdiff_t)first * what->remote_stride;
    part.count = MIN(what->count - first, most);
    return part;
}

static void land_from(outbox *box, uint64_t first) {
    for (uint64_t i = MAX(first, box->oldest); i < box->next; i++)
        land(box, &box->flights[i % FLIGHTS]);
}

static void move_by_requests(outbox *box, const char *call, const movement *what, route route,
                             const carpool_atomic *signal, int pe, bool wait) {
    uint64_t first = box->next;
    bool unfinished = false;
    for (size_t done = 0; done < what->count; done += SPANS) {
        movement part = blocks_of(what, done, SPANS);
        unfinished |= move_some(box, call, &part, route, signal, pe);
    }
    if (wait && unfinished)
        land_from(box, first);
}

static void ask_for(outbox *box, tray *tray, const route *route, const movement *part) {
    tray_add_blocks(&box->trays, tray, route, part);
    send_tray(box, tray, part);
}

static void get_by_bundles(outbox *box, tray *tray, const movement *what, const route *route,
                           bool wait) {
    uint64_t first = box->next;
    size_t step = what->block > PARCEL ? 1 : MIN(PARCEL / what->block, MOST_GET_BLOCKS);
    for (size_t done = 0; done < what->count; done += step) {
        movement part = blocks_of(what, done, step);
        for (size_t left = what->block; left; left -= part.block) {
            part.block = MIN(left, BUNDLE_PIECE);
            ask_for(box, tray, route, &part);
            part.local += part.block;
            part.remote += part.block;
        }
    }
    if (wait)
        land_from(box, first);
}

/* Larger blocks than a parcel go in bundles if a thread is going to wait for them, and so can move
 * them itself. A put is then spared the wait for a reply, and so is a signal behind it. */
static size_t largest_bundled(const outbox *box, bool signals, bool wait) {
    return box->is_internal || (wait && signals) ? LARGEST_BUNDLED : wait ? AWAITED_BLOCK : PARCEL;
}

void outbox_move(outbox *box, const char *call, const movement *what, const word_change *signal,
                 int pe, bool wait) {
    size_t size = 0;
    const char *low = extent_of(what->remote, what->block, what->count, what->remote_stride, &size);
    route way = route_to(call, low, size, pe);
    route signals_way = signal ? route_to(call, signal->word, signal->width, pe) : way;
    pthread_mutex_lock(&box->lock);
    if (what->block > largest_bundled(box, signal, wait) || what->place == LOCAL_ON_CARD ||
        !way.in_order || !way.grant || !signals_way.grant) {
        carpool_atomic atomic = signal ? atomic_for(signal, signals_way) : (carpool_atomic){0};
        move_by_requests(box, call, what, way, signal ? &atomic : NULL, pe, wait);
    } else if (what->put) {
        tray *tray = prepare_tray(box, call, &way, pe);
        tray_add_blocks(&box->trays, tray, &way, what);
        if (signal)
            tray_add_atomic(&box->trays, tray, &signals_way, signal, false);
        finish_update(box, tray);
    } else {
        get_by_bundles(box, prepare_tray(box, call, &way, pe), what, &way, wait);
    }
    unlock(box);
}

void outbox_atomic(outbox *box, const char *call, const word_change *change, void *fetch, int pe,
                   bool wait) {
    route route = route_to(call, change->word, change->width, pe);
    movement delivery = {.local = fetch, .block = change->width, .count = fetch != NULL};
    flight *it = NULL;
    pthread_mutex_lock(&box->lock);
    if (route.grant) {
        tray *tray = prepare_tray(box, call, &route, pe);
        tray_add_atomic(&box->trays, tray, &route, change, fetch);
        if (fetch)
            it = send_tray(box, tray, &delivery);
        else
            finish_update(box, tray);
    } else {
        carpool_atomic atomic = atomic_for(change, route);
        it = board(box, call, route, pe, true);
        it->delivery = delivery;
        if (carpool_peer_atomic(route.peer, &atomic, &no_deadline, &it->request) < 0)
            die(call, "%s", carpool_error());
    }
    if (wait && fetch)
        land(box, it);
    unlock(box);
}

void outbox_fence(outbox *box) {
    pthread_mutex_lock(&box->lock);
    send_all_open(box);
    box->fenced = box->next;
    box->fences++;
    unlock(box);
}

void outbox_quiet(outbox *box, int pe) {
    pthread_mutex_lock(&box->lock);
    send_all_open(box);
    if (pe >= 0)
        confirm(box, box->trays.by_pe[pe]);
    while (pe < 0 && !LIST_EMPTY(&box->trays.unquiet))
        confirm(box, LIST_FIRST(&box->trays.unquiet));
    land_all(box, pe);
    clear_landed(box);
    unlock(box);
}

static void flush(outbox *box) {
    send_all_open(box);
    trays_flush(&box->trays);
}

void outbox_set_batching(outbox *box, bool batching) {
    pthread_mutex_lock(&box->lock);
    box->trays.batching = batching;
    if (!batching)
        flush(box);
    unlock(box);
}

/* An outbox that is in use is tried again later. */
void outboxes_flush(void) {
    if (!atomic_load(&boxes_with_open_flights))
        return;
    outbox *box = NULL;
    pthread_mutex_lock(&list_lock);
    LIST_FOREACH(box, &outboxes, link) {
        if (pthread_mutex_trylock(&box->lock) == 0) {
            flush(box);
            unlock(box);
        }
    }
    pthread_mutex_unlock(&list_lock);
    if (atomic_load(&boxes_with_open_flights))
        job_plan_flush();
}
