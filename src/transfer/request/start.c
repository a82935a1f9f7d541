/* A request's first step, on the thread that posts it. */
#include "transfer/request/request.h"

#define POLLED_BYTES (32 * KIB) /* up to this, a waiter polls the link for the reply */

static void take_layers(carpool_request *request) {
    const carpool_peer *peer = request->peer;
    bool on_link = false;
    for (layer *each = request->layers; each < request->layers + request->all_layers; each++) {
        carpool_remote *remote = each->remote;
        if (each->local)
            atomic_fetch_add_explicit(&each->local->references, 1, memory_order_relaxed);
        remote->references++;
        each->ticket = gate_ticket(remote->gate) & TICKET_COUNT;
        const transport *transport = each->local ? remote->transport : remote_atomics(remote);
        on_link |= transport->small_limit != NULL;
        request->is_elastic |=
            remote->offer.flags & OFFER_ELASTIC || (each->local && each->local->pin.pages.bits);
        request->bulk |= each->local &&
                         (each->local->card || (remote->offer.flags & OFFER_ON_CARD) ||
                          (transport->small_limit && request->size > transport->small_limit(peer)));
    }
    request->polled = !request->bulk && request->size <= POLLED_BYTES &&
                      (on_link || (request->notify && !peer->connection.local));
    request->left = request->size;
}

static bool is_for_a_worker(carpool_request *request) {
    const transport *next = request_next_transport(request);
    return next && next->move;
}

void request_start(carpool_request *request, struct stream_event *event) {
    carpool_engine *engine = request->engine;
    carpool_peer *peer = request->peer;
    engine_lock(engine);
    request_enlist(request);
    link_add_user(peer);
    peer->waits++;
    take_layers(request);
    if (event)
        stream_event_await(event, request);
    if (engine->closed)
        request_fail(request, ECANCELED, "the engine was closed");
    if (peer->end_reason)
        request_fail_disconnected(request);
    request_check_gates(request);
    const transport *first = request->polled ? request_next_transport(request) : NULL;
    if (first && first->send_early)
        first->send_early(request);
    else if (request->size <= INLINE_BYTES &&
             request->item_count * request->layer_count <= CHUNK_PIECES)
        for (int steps = 0; steps <= CHUNK_PIECES && is_for_a_worker(request); steps++)
            worker_step(request);
    request_advance(request);
    if (!request_has_ended(request)) {
        request_watch_deadline(request);
        link_start_heartbeats(peer);
    }
    engine_unlock(engine);
}
