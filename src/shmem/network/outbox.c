/* An outbox is a ring of *flights*, each one request of the engine's. A small one goes through a
 * parcel of the outbox's own, so that a put returns at once.
 *
 * When puts to a PE come faster than they complete, they gather in a flight that is still *open*.
 * It leaves when it is full, before anything else for that PE, when this PE waits, or after a tenth
 * of a millisecond.
 *
 * A fence waits for nothing. What follows it waits, unless the engine keeps the two in order. */
#include "shmem/job/job.h"
#include "shmem/network/network.h"

#include <stdlib.h>
#include <string.h>

#define FLIGHTS 64
#define PARCEL ORDERED_BYTES
#define SPANS 256
#define BURST 4 /* flights to one PE, from which its puts gather */

typedef struct flight {
    const char *call; /* NULL once it has landed */
    int pe;
    route route;
    bool in_order;
    carpool_request *request; /* NULL while it is open */
    carpool_region *borrowed;
    movement delivery; /* from the parcel, or of an atomic's value if it has no spans */
    size_t filled, span_count;
    carpool_span spans[SPANS];
} flight;

struct outbox {
    pthread_mutex_t lock;
    LIST_ENTRY(outbox) link;
    bool batching;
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

outbox *outbox_create(const char *call) {
    outbox *box = require_memory(call, 1, sizeof *box);
    const char *base = NULL;
    pthread_mutex_init(&box->lock, NULL);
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
    free(box->pes);
    free(box);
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
    if (--box->open_count == 0)
        atomic_fetch_sub(&boxes_with_open_flights, 1);
}

static void send_all_open(outbox *box) {
    for (uint64_t i = box->oldest; i < box->next && box->open_count; i++)
        send_open(box, box->flights[i % FLIGHTS].pe);
}

static void land(outbox *box, flight *it) {
    if (!it->call)
        return;
    if (!it->request)
        send_open(box, it->pe);
    if (carpool_request_wait(it->request, CARPOOL_FOREVER) < 0)
        job_lose(it->call, it->pe);
    uint64_t value = carpool_request_value(it->request);
    const char *from = it->span_count ? box->parcels[it - box->flights] : (const char *)&value;
    const movement *to = &it->delivery;
    for (size_t i = 0; i < to->count; i++)
        memcpy(to->local + (ptrdiff_t)i * to->local_stride, from + i * to->block, to->block);
    carpool_request_close(it->request);
    carpool_region_close(it->borrowed);
    box->pes[it->pe].flying--;
    it->call = NULL;
}

static void clear_landed(outbox *box) {
    for (; box->oldest < box->next; box->oldest++) {
        flight *it = &box->flights[box->oldest % FLIGHTS];
        if (it->call && box->next - box->oldest < FLIGHTS &&
            !(it->request && carpool_private_request_has_ended(it->request)))
            return;
        land(box, it);
    }
}

static flight *board(outbox *box, const char *call, route route, int pe, bool in_order) {
    send_open(box, pe);
    clear_landed(box);
    for (uint64_t i = box->oldest; i < box->fenced; i++) {
        flight *earlier = &box->flights[i % FLIGHTS];
        if (earlier->pe == pe && !(in_order && earlier->in_order))
            land(box, earlier);
    }
    flight *fresh = &box->flights[box->next++ % FLIGHTS];
    memset(fresh, 0, offsetof(flight, spans));
    fresh->call = call;
    fresh->pe = pe;
    fresh->route = route;
    fresh->in_order = in_order;
    box->pes[pe].flying++;
    return fresh;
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
    if (box->open_count++ == 0)
        atomic_fetch_add(&boxes_with_open_flights, 1);
    job_plan_flush();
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
    if (may_gather && (box->batching || box->pes[pe].flying > BURST))
        keep_open(box, it);
    else
        post(it, box->region, what->put, signal);
    return !what->put;
}

void outbox_move(outbox *box, const char *call, const movement *what, const word_change *signal,
                 int pe, bool wait) {
    size_t size = 0;
    const char *low = extent_of(what->remote, what->block, what->count, what->remote_stride, &size);
    route route = route_to(call, low, size, pe);
    carpool_atomic atomic = {0};
    if (signal)
        atomic = atomic_for(signal, route_to(call, signal->word, signal->width, pe));
    pthread_mutex_lock(&box->lock);
    uint64_t first = box->next;
    bool unfinished = false;
    for (size_t done = 0; done < what->count; done += SPANS) {
        movement part = *what;
        part.local += (ptrdiff_t)done * what->local_stride;
        part.remote += (ptrdiff_t)done * what->remote_stride;
        part.count = MIN(what->count - done, SPANS);
        unfinished |= move_some(box, call, &part, route, signal ? &atomic : NULL, pe);
    }
    for (uint64_t i = MAX(first, box->oldest); wait && unfinished && i < box->next; i++)
        land(box, &box->flights[i % FLIGHTS]);
    pthread_mutex_unlock(&box->lock);
}

void outbox_atomic(outbox *box, const char *call, const word_change *change, void *fetch, int pe,
                   bool wait) {
    route route = route_to(call, change->word, change->width, pe);
    carpool_atomic atomic = atomic_for(change, route);
    pthread_mutex_lock(&box->lock);
    flight *it = board(box, call, route, pe, true);
    it->delivery = (movement){.local = fetch, .block = change->width, .count = fetch != NULL};
    if (carpool_peer_atomic(route.peer, &atomic, &no_deadline, &it->request) < 0)
        die(call, "%s", carpool_error());
    if (wait && fetch)
        land(box, it);
    pthread_mutex_unlock(&box->lock);
}

void outbox_fence(outbox *box) {
    pthread_mutex_lock(&box->lock);
    send_all_open(box);
    box->fenced = box->next;
    pthread_mutex_unlock(&box->lock);
}

void outbox_quiet(outbox *box, int pe) {
    pthread_mutex_lock(&box->lock);
    send_all_open(box);
    for (uint64_t i = box->oldest; i < box->next; i++)
        if (pe < 0 || box->flights[i % FLIGHTS].pe == pe)
            land(box, &box->flights[i % FLIGHTS]);
    clear_landed(box);
    pthread_mutex_unlock(&box->lock);
}

void outbox_set_batching(outbox *box, bool batching) {
    pthread_mutex_lock(&box->lock);
    box->batching = batching;
    if (!batching)
        send_all_open(box);
    pthread_mutex_unlock(&box->lock);
}

/* An outbox that is in use is tried again later. */
void outboxes_flush(void) {
    if (!atomic_load(&boxes_with_open_flights))
        return;
    outbox *box = NULL;
    pthread_mutex_lock(&list_lock);
    LIST_FOREACH(box, &outboxes, link) {
        if (pthread_mutex_trylock(&box->lock) == 0) {
            send_all_open(box);
            pthread_mutex_unlock(&box->lock);
        }
    }
    pthread_mutex_unlock(&list_lock);
    if (atomic_load(&boxes_with_open_flights))
        job_plan_flush();
}
