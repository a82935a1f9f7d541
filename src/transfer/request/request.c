#include "transfer/request/request.h"

#include "base/text.h"
#include "client/session/traffic.h"
#include "transfer/request/notification.h"
#include "transfer/request/pages.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define PICK_DEPTH 64
#define DEADLINE_GRAIN (5 * MILLISECOND)

carpool_request request_completed = {.ended = true};

bool request_is_over(void *request) {
    return request_has_ended(request);
}

void request_drop(carpool_request *request) {
    if (--request->references)
        return;
    if (request->connected)
        link_drop_user(request->connected);
    request->engine->references--;
    free(request->error);
    free(request);
}

static void set_active(carpool_request *request, bool active) {
    if (request->active == active)
        return;
    request->active = active;
    for (layer *each = request->layers; each < request->layers + request->all_layers; each++) {
        if (each->local)
            each->local->active += active ? 1 : -1;
        each->remote->active += active ? 1 : -1;
        if (each->remote->owes_suspension)
            remote_settle(each->remote);
    }
}

static void let_go(task *task) {
    carpool_request *request = CONTAINER_OF(task, carpool_request, ending);
    set_active(request, false);
    for (layer *each = request->layers; each < request->layers + request->all_layers; each++) {
        if (each->local)
            region_drop(each->local);
        remote_drop(each->remote);
    }
    if (request->peer) {
        if (request->status) /* it may have held up others, waiting for credit */
            link_schedule(request->peer);
        request->peer->waits--;
        link_drop_user(request->peer);
    }
    request_drop(request);
}

static void end(carpool_request *request) {
    if (request->status == 0)
        traffic_count(request->write, request->size);
    LIST_REMOVE(request, link);
    engine_defer(request->engine, &request->ending, let_go);
    atomic_store_explicit(&request->ended, true, memory_order_release);
    bell_ring(&request->bell);
    engine_announce(request->engine, true);
    for (request_watcher *each = request->watchers, *next = NULL; each; each = next) {
        next = each->next;
        each->ended(each);
    }
}

static bool must_park(const carpool_request *request) {
    for (const layer *each = request->layers; each < request->layers + request->all_layers; each++)
        if ((each->local && each->local->suspended) || each->remote->suspended ||
            (gate_ticket(each->remote->gate) & TICKET_SUSPENDED))
            return true;
    return false;
}

const transport *request_next_transport(carpool_request *request) {
    if (request->status || request->awaits_stream || !request->peer ||
        (!request->begun && must_park(request)))
        return NULL;
    if (!request->begun) {
        set_active(request, request->begun = true);
        if (request->is_elastic)
            request_check_pages(request);
    }
    if (request->status || request->asks_for_pages)
        return NULL;
    if (request_has_bytes_left(request))
        return request->layers[request->next.layer].remote->transport;
    return request->signals && !request->copying && !request->pending
               ? remote_atomics(request->layers[request->layer_count].remote)
               : NULL;
}

bool request_enqueue(carpool_request *request, request_queue *queue) {
    if (request->queue == queue)
        return false;
    if (request->queue)
        TAILQ_REMOVE(request->queue, request, queue_link);
    request->queue = queue;
    if (queue)
        TAILQ_INSERT_TAIL(queue, request, queue_link);
    return true;
}

void request_advance(carpool_request *request) {
    if (request_has_ended(request))
        return;
    const transport *next = request_next_transport(request);
    bool idle = request->peer && !request->status && !request->copying && !request->pending;
    if (next) {
        next->submit(request);
    } else if (request_has_ended(request)) { /* for want of a page */
        return;
    } else if (request->asks_for_pages && !request->status) {
        page_checks_submit(request);
    } else if (idle && !request->begun) {
        request_enqueue(request, &request->engine->parked);
    } else if (idle && request->notify) {
        request->applied = true;
        set_active(request, false);
        notifications_submit(request);
    } else {
        request_enqueue(request, NULL);
        if (!request->copying && (request->status || !request->pending))
            end(request);
    }
}

void request_check_gates(carpool_request *request) {
    if (request_has_ended(request))
        return;
    for (layer *each = request->layers; each < request->layers + request->all_layers; each++)
        if ((gate_ticket(each->remote->gate) & TICKET_CLOSED) ||
            (each->local && region_is_withdrawn(each->local)))
            request_fail_refused(request, each, 0);
}

void requests_review_parked(carpool_engine *engine) {
    for (carpool_request *each = TAILQ_FIRST(&engine->parked), *next = NULL; each; each = next) {
        next = TAILQ_NEXT(each, queue_link);
        request_check_gates(each);
        request_advance(each);
    }
}

void request_enlist(carpool_request *request) {
    request->engine->references++;
    request->references = 2;
    LIST_INSERT_HEAD(&request->engine->requests, request, link);
}

bool request_is_live(carpool_request *request) {
    if (!request_has_ended(request) && !request->status && clock_now() >= request->deadline)
        request_fail(request, ETIME, "the request to %s has passed its deadline%s",
                     request->peer ? request->peer->address : "connect",
                     request->queue == &request->engine->parked ? ", while a region was asleep"
                     : request->awaits_stream                   ? ", waiting for its stream"
                                                                : "");
    return !request_has_ended(request) && !request->status;
}

static instant review_deadlines(carpool_engine *engine, instant now) {
    instant next = NEVER;
    carpool_request *each = NULL, *following = NULL;
    LIST_FOREACH_SAFE(each, &engine->requests, link, following) {
        if (now >= each->deadline)
            request_is_live(each);
        if (!each->status)
            next = MIN(next, each->deadline);
    }
    return MAX(next, now + DEADLINE_GRAIN);
}

void request_watch_deadline(carpool_request *request) {
    carpool_engine *engine = request->engine;
    timer_set(engine, &engine->deadline_timer, review_deadlines, request->deadline);
}

carpool_request *request_first_live(request_queue *queue) {
    while (!TAILQ_EMPTY(queue) && !request_is_live(TAILQ_FIRST(queue)))
        continue;
    return TAILQ_FIRST(queue);
}

/* Every other chunk goes to the request with the least left. So equals end in order, a short one is
 * not stuck behind a long one, and a long one is not starved. */
carpool_request *request_pick(request_queue *queue) {
    carpool_request *first = request_first_live(queue), *least = first;
    if (!first || !TAILQ_NEXT(first, queue_link) || (first->picked = !first->picked))
        return first;
    carpool_request *each = TAILQ_NEXT(first, queue_link);
    for (int depth = 0; each && depth < PICK_DEPTH; depth++, each = TAILQ_NEXT(each, queue_link))
        least = each->left < least->left ? each : least;
    return request_is_live(least) ? least : request_first_live(queue);
}

void request_begin_step(carpool_request *request) {
    request->pending++;
    request->references++;
}

void request_end_step(carpool_request *request) {
    INVARIANT(request->pending && engine_is_locked(request->engine));
    request->pending--;
    request_advance(request);
    request_drop(request);
}

void request_fail(carpool_request *request, int code, const char *format, ...) {
    if (request_has_ended(request) || request->status)
        return;
    request->status = -code;
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&request->error, format, arguments) < 0)
        request->error = NULL;
    va_end(arguments);
    if (request->peer)
        CALL_EACH(request->engine->services->transports, cancel, request);
    request_advance(request);
}

void request_fail_disconnected(carpool_request *request) {
    const carpool_peer *peer = request->peer;
    request_fail(request, ECONNRESET, "the connection to %s has ended: %s", peer->address,
                 peer->end_reason ? peer->end_reason : "it has closed the connection or died");
}

void request_fail_refused(carpool_request *request, const layer *layer, int code) {
    const char *address = request->peer->address, *name = layer->remote->name;
    uint32_t ticket = gate_ticket(layer->remote->gate);
    if (layer->local && region_is_withdrawn(layer->local))
        request_fail(request, ESTALE, "the local region has been deregistered");
    else if (layer->remote->failure)
        request_fail(request, ESTALE, "the region \"%s\" of %s is lost since its wake: %s", name,
                     address, layer->remote->reason);
    else if (ticket & TICKET_DISCONNECTED)
        request_fail_disconnected(request);
    else if (code == ESTALE || (ticket & TICKET_DEREGISTERED))
        request_fail(request, ESTALE, "%s has deregistered the region \"%s\"", address, name);
    else if (code == 0 || code == ECANCELED)
        request_fail(request, ECANCELED, "%s has fenced the region \"%s\"%s", address, name,
                     layer->remote->offer.flags & OFFER_SUSPENDS
                         ? ", perhaps for a sleep or a discard"
                         : "");
    else if (code == EFAULT)
        request_fail(request, EFAULT, "a page of the region \"%s\" of %s is not committed", name,
                     address);
    else if (code == EIO)
        request_fail(request, EIO, "%s cannot copy to or from its card", address);
    else
        request_fail(request, code == EACCES ? EACCES : EPROTO,
                     "%s refuses this access to the region \"%s\"", address, name);
}

void request_fail_copying(carpool_request *request, int status) {
    if (status == -ECONNRESET)
        request_fail_disconnected(request);
    else
        request_fail(request, -status, "cannot copy to or from %s: %s", request->peer->address,
                     carpool_error());
}

void requests_fail_on_region(const carpool_region *region, bool parked_too, int code,
                             const char *reason) {
    carpool_request *request = NULL, *next = NULL;
    LIST_FOREACH_SAFE(request, &region->engine->requests, link, next) {
        bool concerned = !request->applied && (parked_too || request->begun);
        for (size_t i = 0; concerned && i < request->layer_count; i++)
            if (request->layers[i].local == region)
                request_fail(request, code, "%s", reason);
    }
}

static void end_link(carpool_peer *peer) {
    carpool_request *request = NULL, *next = NULL;
    LIST_FOREACH_SAFE(request, &peer->engine->requests, link, next)
        if (request->peer == peer)
            request_fail_disconnected(request);
}

service request_service = {.end_link = end_link};
