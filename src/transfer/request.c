#include "transfer/request.h"

#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

/* From this size on, stores bypass the cache: such a batch would not stay in a core's own. */
#define STREAMING_BYTES MIB

carpool_request request_completed = {.ended = true};

static bool has_ended(const carpool_request *request) {
    /* Acquire, pairs with the release in end(). */
    return atomic_load_explicit(&request->ended, memory_order_acquire);
}

static void drop_reference(carpool_request *request) {
    if (--request->references)
        return;
    request->engine->references--;
    free(request);
}

static void end(carpool_request *request) {
    LIST_REMOVE(request, link);
    SLIST_INSERT_HEAD(&request->engine->requests_ended, request, ended_link);
    atomic_store_explicit(&request->ended, true, memory_order_release);
    bell_ring(&request->bell);
}

void request_let_go(carpool_request *request) {
    for (size_t i = 0; i < request->lane_count; i++) {
        region_drop(request->lanes[i].local);
        remote_drop(request->lanes[i].remote);
    }
    link_drop_user(request->peer);
    drop_reference(request);
}

static request_queue *next_queue(const carpool_request *request) {
    if (request->status)
        return NULL;
    if (request->item_count && request->next_lane < request->lane_count)
        return request->lanes[request->next_lane].remote->transport->move
                   ? &request->engine->work
                   : &request->peer->data_queue;
    return request->notify && !request->copying && !request->flying ? &request->peer->notify_queue
                                                                    : NULL;
}

static void requeue(carpool_request *request, request_queue *queue) {
    if (request->queue)
        TAILQ_REMOVE(request->queue, request, queue_link);
    if (queue)
        TAILQ_INSERT_TAIL(queue, request, queue_link);
    request->queue = queue;
    request->applied |= queue == &request->peer->notify_queue;
}

void request_advance(carpool_request *request) {
    if (has_ended(request))
        return;
    request_queue *queue = next_queue(request);
    bool moves = queue != request->queue;
    if (moves)
        requeue(request, queue);
    if (!queue && !request->copying && (request->status || !request->flying))
        end(request);
    else if (moves && queue == &request->engine->work)
        workers_summon(request);
    else if (moves && queue)
        link_attend(request->peer);
}

void request_start(carpool_request *request) {
    carpool_engine *engine = request->engine;
    engine_lock(engine);
    engine->references++;
    request->references = 2; /* the handle, and one until it ends */
    LIST_INSERT_HEAD(&engine->requests, request, link);
    link_add_user(request->peer);
    if (engine->closed)
        request_fail(request, ECANCELED, "the engine was closed");
    if (request->peer->end_reason)
        request_fail_disconnected(request);
    for (lane *each = request->lanes; each < request->lanes + request->lane_count; each++) {
        each->local->references++;
        each->remote->references++;
        each->ticket = gate_ticket(each->remote->gate);
        if ((each->ticket | gate_ticket(&each->local->gate)) & TICKET_CLOSED)
            request_fail_refused(request, each, 0);
    }
    if (request->size <= INLINE_BYTES && request->item_count * request->lane_count <= CHUNK_PIECES)
        while (next_queue(request) == &engine->work)
            worker_copy_chunk(request);
    request_advance(request);
    engine_unlock(engine);
}

bool request_is_live(carpool_request *request) {
    if (!has_ended(request) && !request->status && clock_now() >= request->deadline)
        request_fail(request, ETIME, "the request to %s has passed its deadline",
                     request->peer->address);
    return !has_ended(request) && !request->status;
}

carpool_request *request_first_live(request_queue *queue) {
    while (!TAILQ_EMPTY(queue) && !request_is_live(TAILQ_FIRST(queue)))
        continue;
    return TAILQ_FIRST(queue);
}

static void add_piece(chunk *chunk, carpool_span piece) {
    carpool_span *last = chunk->count ? &chunk->pieces[chunk->count - 1] : NULL;
    chunk->size += piece.length;
    if (last && last->local_offset + last->length == piece.local_offset &&
        last->remote_offset + last->length == piece.remote_offset)
        last->length += piece.length;
    else
        chunk->pieces[chunk->count++] = piece;
}

void request_take_chunk(carpool_request *request, uint64_t limit, chunk *chunk) {
    const lane *lane = chunk->lane = &request->lanes[request->next_lane];
    chunk->local = lane->local->address;
    chunk->remote = lane->remote;
    chunk->write = request->write;
    chunk->streaming = request->size >= STREAMING_BYTES;
    chunk->size = chunk->count = 0;
    while (chunk->size < limit && chunk->count < CHUNK_PIECES &&
           request->next_item < request->item_count) {
        const carpool_span *item = &request->items[request->next_item];
        uint64_t at = request->next_byte, left = item->length * lane->unit - at;
        uint64_t length = MIN(left, limit - chunk->size);
        add_piece(chunk, (carpool_span){
                             lane->local_offset + item->local_offset * lane->local_stride + at,
                             lane->remote_offset + item->remote_offset * lane->remote_stride + at,
                             length});
        request->next_byte = length < left ? at + length : 0;
        request->next_item += length == left;
    }
    if (request->next_item == request->item_count) {
        request->next_item = 0;
        request->next_lane++;
    }
}

void request_take_off(carpool_request *request) {
    request->flying++;
    request->references++;
}

void request_land(carpool_request *request) {
    request->flying--;
    request_advance(request);
    drop_reference(request);
}

void request_fail(carpool_request *request, int code, const char *format, ...) {
    if (has_ended(request) || request->status)
        return;
    request->status = -code;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(request->error, sizeof request->error, format, arguments);
    va_end(arguments);
    request_advance(request);
}

void request_fail_disconnected(carpool_request *request) {
    const carpool_peer *peer = request->peer;
    request_fail(request, ECONNRESET, "the connection to %s has ended: %s", peer->address,
                 peer->end_reason ? peer->end_reason : "it has closed the connection or died");
}

void request_fail_refused(carpool_request *request, const lane *lane, int code) {
    const char *address = request->peer->address, *name = lane->remote->name;
    uint32_t ticket = gate_ticket(lane->remote->gate);
    if (gate_ticket(&lane->local->gate))
        request_fail(request, ESTALE, "the local region has been deregistered");
    else if (ticket & TICKET_DISCONNECTED)
        request_fail_disconnected(request);
    else if (code == ESTALE || (ticket & TICKET_DEREGISTERED))
        request_fail(request, ESTALE, "%s has deregistered the region \"%s\"", address, name);
    else if (code == 0 || code == ECANCELED)
        request_fail(request, ECANCELED, "%s has fenced the region \"%s\"", address, name);
    else
        request_fail(request, code == EACCES ? EACCES : EPROTO,
                     "%s refuses this access to the region \"%s\"", address, name);
}

void requests_fail_on_region(const carpool_region *region) {
    carpool_request *request = NULL, *next = NULL;
    LIST_FOREACH_SAFE(request, &region->engine->requests, link, next) {
        for (size_t i = 0; !request->applied && i < request->lane_count; i++)
            if (request->lanes[i].local == region)
                request_fail_refused(request, &request->lanes[i], 0);
    }
}

/* Gives 0 once the request has ended. */
static int await_end(carpool_request *request, instant deadline) {
    for (bool overdue = false;;) {
        uint32_t seen = bell_read(&request->bell);
        if (has_ended(request))
            return 0;
        if (!overdue && clock_now() >= request->deadline) {
            overdue = true;
            engine_lock(request->engine);
            request_is_live(request);
            engine_unlock(request->engine);
            continue;
        }
        int status =
            bell_wait(&request->bell, seen, overdue ? deadline : MIN(deadline, request->deadline));
        if (status == -EINTR || (status < 0 && (overdue || deadline < request->deadline)))
            return status;
    }
}

int carpool_request_wait(carpool_request *request, double timeout) {
    if (!has_ended(request)) {
        int status = engine_check_process(request->engine);
        if (status == 0)
            status = await_end(request, deadline_after(timeout));
        if (status < 0)
            return status == -ETIMEDOUT ? fail(ETIMEDOUT, "the request is still running") : status;
    }
    return request->status ? fail(-request->status, "%s", request->error) : 0;
}

bool carpool_request_done(carpool_request *request) {
    return has_ended(request) || engine_is_inherited(request->engine) || await_end(request, 0) == 0;
}

void carpool_request_cancel(carpool_request *request) {
    if (has_ended(request) || engine_is_inherited(request->engine))
        return;
    engine_lock(request->engine);
    request_fail(request, ECANCELED, "the request was cancelled");
    engine_unlock(request->engine);
    wait_defer_interrupts(true);
    await_end(request, NEVER);
    wait_defer_interrupts(false);
}

void carpool_request_close(carpool_request *request) {
    if (!request || request == &request_completed || engine_is_inherited(request->engine))
        return;
    carpool_engine *engine = request->engine;
    engine_lock(engine);
    drop_reference(request);
    engine_unlock(engine);
}
