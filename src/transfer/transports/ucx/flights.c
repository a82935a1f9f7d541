/* Giving chunks to UCX, and seeing them finish. A side that UCX cannot reach passes through its
 * engine's window. */
#include "transfer/transports/ucx/ucx.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

#define MOST_BYTES (8 * MIB)
#define MOST_FLIGHTS 64
#define GRACE (500 * MILLISECOND) /* for a failed request's transfers to end by themselves */
#define DRAIN_TIMEOUT (200 * MILLISECOND)

/* What a flight has if either side is staged. A write to the owner's window is put there, and then
 * asked about; a read is asked for, and then got. */
typedef struct detour {
    uint64_t slot;
    bool here;
    enum {
        TO_ASK,
        ASKED,
        ANSWERED,
        SETTLED
    } stage;                          /* of the owner's part */
    chunk chunk;                      /* as UCX is to move it */
    struct iovec parts[CHUNK_PIECES]; /* where this side's bytes belong */
    frame_range ranges[CHUNK_PIECES]; /* and where the owner's do */
} detour;

typedef struct ucx_flight {
    STAILQ_ENTRY(ucx_flight) link;
    carpool_request *request;
    const layer *layer;
    const ucx_memory *memory;
    ucx_batch *batch; /* NULL while UCX has nothing of it */
    uint64_t size;
    instant give_up_at; /* 0 until the request has failed */
    detour *detour;     /* may be NULL */
} ucx_flight;

static void count(const ucx_flight *flight, int change) {
    flight->request->copying += change;
    flight->layer->local->ungated += change;
    flight->layer->remote->ungated += change;
}

static void finish(ucx_flight *flight) {
    count(flight, -1);
    region_retire_if_unused(flight->layer->local);
    remote_settle(flight->layer->remote);
    request_advance(flight->request);
    free(flight->detour);
    free(flight);
}

static ucx_flight *take_first(ucx_session *session) {
    ucx_flight *first = STAILQ_FIRST(&session->flights);
    STAILQ_REMOVE_HEAD(&session->flights, link);
    session->flight_bytes -= first->size;
    session->flight_count--;
    session->slots_freed += first->detour != NULL;
    return first;
}

static instant review_failed(carpool_engine *engine, instant now) {
    instant next = NEVER;
    carpool_peer *peer = NULL;
    LIST_FOREACH(peer, &engine->peers, link) {
        const ucx_session *session = ucx_link_of(peer)->session;
        for (const ucx_flight *each = session ? STAILQ_FIRST(&session->flights) : NULL; each;
             each = STAILQ_NEXT(each, link)) {
            if (each->give_up_at > now)
                next = MIN(next, each->give_up_at);
            else if (each->give_up_at)
                link_abandon(peer, "a request failed, and UCX could not finish its transfers");
        }
    }
    return next;
}

void ucx_cancel(carpool_request *request) {
    carpool_engine *engine = request->engine;
    const ucx_session *session = ucx_link_of(request->peer)->session;
    for (ucx_flight *each = session ? STAILQ_FIRST(&session->flights) : NULL; each;
         each = STAILQ_NEXT(each, link)) {
        if (each->request != request)
            continue;
        each->give_up_at = clock_now() + GRACE;
        timer_set(engine, &ucx_engine_of(engine)->give_up_timer, review_failed, each->give_up_at);
    }
}

/* Closing under a write makes the software transports of UCX 1.13 abort at the other end. So a peer
 * that is still there gets a moment to finish. The requests have failed, so each `give_up_at` is
 * final. */
void ucx_drain_flights(const ucx_session *session) {
    instant limit = clock_now() + DRAIN_TIMEOUT;
    const char *failure = NULL;
    for (const ucx_flight *each = STAILQ_FIRST(&session->flights);
         each && !failure && clock_now() < MIN(limit, each->give_up_at);) {
        if (!each->batch || session->plugin->finish(each->batch))
            each = STAILQ_NEXT(each, link);
        else if (!session->plugin->progress(session->worker, &failure))
            sched_yield();
    }
}

void ucx_drop_flights(ucx_session *session) {
    while (!STAILQ_EMPTY(&session->flights))
        finish(take_first(session));
}

/* Releases the lock. Being counted, the flight keeps its memory meanwhile. */
static void stage(ucx_session *session, const ucx_flight *flight) {
    const detour *detour = flight->detour;
    ucx_step_out(session);
    int status = window_copy(flight->layer->local->card, detour->parts, detour->chunk.count,
                             detour->chunk.local, detour->chunk.write);
    ucx_step_in(session);
    if (status < 0)
        request_fail_copying(flight->request, status);
}

static void give_to_ucx(const ucx_session *session, ucx_flight *flight, const chunk *chunk) {
    if (flight->request->status)
        return;
    const ucx_remote *far = *attachment_of(flight->layer->remote);
    ucx_transfer transfer = {chunk->write, chunk->local,  flight->memory, far->address,
                             far->key,     chunk->pieces, chunk->count};
    if (!(flight->batch = session->plugin->post(session->worker, &transfer)))
        request_fail(flight->request, ENOMEM, "the process is out of memory");
}

static bool ask_owner(carpool_peer *peer, const ucx_flight *flight) {
    const detour *detour = flight->detour;
    size_t size = detour->chunk.count * sizeof(frame_range);
    frame_header header = {.kind = detour->chunk.write ? FRAME_FROM_WINDOW : FRAME_TO_WINDOW,
                           .size = (uint32_t)(sizeof detour->slot + size),
                           .grant = flight->layer->remote->id,
                           .value = flight->layer->ticket,
                           .count = detour->chunk.count};
    frame *frame = flight->request->status ? NULL : link_queue(peer, header);
    if (frame)
        memcpy(mempcpy(frame->body, &detour->slot, sizeof detour->slot), detour->ranges, size);
    else /* unless it has failed */
        request_fail(flight->request, ENOMEM, "the process is out of memory");
    return frame;
}

bool on_window_done(carpool_peer *peer, frame *frame) {
    const ucx_session *session = ucx_link_of(peer)->session;
    ucx_flight *each = session ? STAILQ_FIRST(&session->flights) : NULL;
    while (each && !(each->detour && each->detour->stage == ASKED &&
                     each->detour->slot == frame->header.value))
        each = STAILQ_NEXT(each, link);
    if (!each)
        return false;
    each->detour->stage = ANSWERED;
    if (frame->header.status && !each->request->status)
        request_fail_refused(each->request, each->layer, frame->header.status);
    ucx_schedule(peer);
    return true;
}

/* Takes the steps that are due, and gives whether there was one. */
static bool advance(ucx_session *session, ucx_flight *flight) {
    detour *detour = flight->detour;
    bool has_landed = flight->batch && session->plugin->finish(flight->batch);
    flight->batch = has_landed ? NULL : flight->batch;
    if (flight->batch || !detour || detour->stage == ASKED || detour->stage == SETTLED)
        return has_landed;
    if (detour->stage == ANSWERED && !detour->chunk.write)
        give_to_ucx(session, flight, &detour->chunk);
    detour->stage = detour->stage == TO_ASK && ask_owner(session->peer, flight) ? ASKED : SETTLED;
    return true;
}

static bool finish_first(ucx_session *session) {
    ucx_flight *first = STAILQ_FIRST(&session->flights);
    if (first)
        advance(session, first);
    if (!first || first->batch || (first->detour && first->detour->stage != SETTLED))
        return false;
    take_first(session);
    if (first->detour && first->detour->here && !first->request->write && !first->request->status)
        stage(session, first);
    finish(first);
    return true;
}

/* Lays the chunk's bytes side by side in the slot of each window that they pass through. */
static void plan_detour(ucx_session *session, detour *detour, bool here, bool there) {
    chunk *chunk = &detour->chunk;
    detour->slot = session->slots_taken++ % WINDOW_SLOTS;
    detour->here = here;
    detour->stage = there ? TO_ASK : SETTLED;
    if (here)
        chunk_redirect(chunk, window_own_slot(session, detour->slot), detour->parts);
    for (uint64_t i = 0, at = detour->slot * WINDOW_SLOT_SIZE; there && i < chunk->count; i++) {
        detour->ranges[i] = (frame_range){chunk->pieces[i].remote_offset, chunk->pieces[i].length};
        chunk->pieces[i].remote_offset = at;
        at += chunk->pieces[i].length;
    }
}

static void post(ucx_session *session, carpool_request *request, const ucx_exposure *exposure) {
    const layer *layer = &request->layers[request->next.layer];
    bool here = !exposure->memory, there = (*attachment_of(layer->remote))->has_window;
    ucx_flight *flight = malloc(sizeof *flight);
    detour *detour = flight && (here || there) ? malloc(sizeof *detour) : NULL;
    if (!flight || (!detour && (here || there))) {
        free(flight);
        request_fail(request, ENOMEM, "the process is out of memory");
        return;
    }
    chunk direct, *chunk = detour ? &detour->chunk : &direct;
    request_take_chunk(request, ucx_transport.chunk_limit, chunk);
    *flight = (ucx_flight){.request = request,
                           .layer = layer,
                           .memory = here ? session->window_memory : exposure->memory,
                           .size = chunk->size,
                           .detour = detour};
    if (detour)
        plan_detour(session, detour, here, there);
    count(flight, 1);
    STAILQ_INSERT_TAIL(&session->flights, flight, link);
    session->flight_bytes += flight->size;
    session->flight_count++;
    request_advance(request);
    if (here && chunk->write)
        stage(session, flight);
    if (ucx_link_of(session->peer)->session && (chunk->write || !there))
        give_to_ucx(session, flight, chunk);
}

static void open_window_for(ucx_session *session, carpool_request *request) {
    request_begin_step(request);
    if (window_open(session) < 0)
        request_fail(request, ENOMEM, "%s", carpool_error());
    request_end_step(request);
}

/* A fence is answered once the remote has no flights, so new ones wait for that. */
static bool post_next(carpool_peer *peer) {
    ucx_session *session = ucx_link_of(peer)->session;
    if (session->flight_bytes >= MOST_BYTES || session->flight_count >= MOST_FLIGHTS ||
        session->slots_taken - session->slots_freed == WINDOW_SLOTS)
        return false;
    carpool_request *request = request_pick(&ucx_link_of(peer)->queue);
    const layer *layer = request ? &request->layers[request->next.layer] : NULL;
    if (!layer || layer->remote->fences_owed)
        return false;
    carpool_region *local = layer->local;
    const ucx_exposure *exposure = exposures_of(local)[ucx_is_asked_for(peer)];
    if (gate_ticket(layer->remote->gate) != layer->ticket || region_is_withdrawn(local))
        request_fail_refused(request, layer, 0);
    else if (exposure && !exposure->memory && !session->window)
        open_window_for(session, request);
    else if (exposure)
        post(session, request, exposure);
    else if (!ucx_expose(peer, local))
        request_fail(request, ENOMEM, "the process is out of memory");
    return true;
}

bool ucx_serve_flights(carpool_peer *peer) {
    ucx_link *link = ucx_link_of(peer);
    bool busy = false;
    while (link->session && finish_first(link->session))
        busy = true;
    for (ucx_flight *each = link->session ? STAILQ_FIRST(&link->session->flights) : NULL;
         each && link->session; each = STAILQ_NEXT(each, link))
        busy |= each->detour && advance(link->session, each);
    return (link->session && post_next(peer)) || busy;
}
