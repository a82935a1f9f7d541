/* Regions that sleep with their group.
 *
 * The owner asks each peer to suspend. A peer parks its new requests, lets the running ones end,
 * unmaps, and answers. One that is late is fenced, and finds its gate marked as suspended.
 * Only a peer that has answered is resumed, so none can use a mapping from before the sleep. */
#include "base/fork.h"
#include "base/text.h"
#include "transfer/register.h"

#include <string.h>

#define LEAST_TIMEOUT (250 * MILLISECOND)
#define TIME_TO_LEAVE SECOND /* for copies, once they have been fenced */
#define TIME_TO_ATTACH (10 * SECOND)
#define RESUMING_THREADS 64

/* A link's task that attaches its resumed remotes again. */
typedef struct resumption {
    task task;
    carpool_peer *peer; /* NULL unless it is at work */
} resumption;

static task_pool *pool_of(const carpool_engine *engine) {
    return STATE_OF(OF_ENGINE, engine, suspension_service);
}

static carpool_region *region_of(pin *pin) {
    return CONTAINER_OF(pin, carpool_region, pin);
}

static void keep(pin *pin) {
    atomic_fetch_add_explicit(&region_of(pin)->references, 1, memory_order_relaxed);
}

static void let_go(pin *pin) {
    carpool_engine *engine = region_of(pin)->engine;
    engine_lock(engine);
    region_drop(region_of(pin));
    engine_unlock(engine);
}

static void drain(pin *pin) {
    carpool_region *region = region_of(pin);
    engine_lock(region->engine);
    region->suspended = true;
    grant *each = NULL;
    LIST_FOREACH(each, &region->grants, region_link) {
        if (each->stage != GRANT_ACTIVE)
            continue;
        each->stage = GRANT_SUSPENDING;
        link_send(each->peer, (frame_header){.kind = FRAME_SUSPEND, .grant = each->id}, NULL);
        link_start_heartbeats(each->peer);
    }
    engine_release(region->engine);
}

static bool is_draining(const carpool_region *region) {
    const grant *each = LIST_FIRST(&region->grants);
    while (each && (each->stage != GRANT_SUSPENDING || each->silent))
        each = LIST_NEXT(each, region_link);
    return each || region->active;
}

static int fence_the_late(carpool_region *region) {
    grant *each = NULL;
    LIST_FOREACH(each, &region->grants, region_link) {
        if (each->stage == GRANT_SUSPENDING) {
            grant_fence(each, true);
            each->silent = true;
        }
    }
    requests_fail_on_region(region, false, ECANCELED, "the local region has gone to sleep");
    int status = region_await_copies(region, NULL, clock_now() + TIME_TO_LEAVE);
    for (unsigned round = 0; status == 0 && (region->active || region->ungated);)
        status = engine_backoff(region->engine, &round, NEVER);
    return status;
}

static int suspend(pin *pin, instant deadline) {
    carpool_region *region = region_of(pin);
    deadline = MAX(deadline, clock_now() + LEAST_TIMEOUT);
    engine_lock(region->engine);
    int status = 0;
    for (unsigned round = 0; status == 0 && is_draining(region);)
        status = engine_backoff(region->engine, &round, deadline);
    if (status != -EINTR)
        status = fence_the_late(region);
    if (status == 0)
        CALL_EACH(region->engine->services->transports, withdraw, region);
    engine_release(region->engine);
    return status < 0 ? fail_while(status, "the region \"%s\"", region->name) : 0;
}

static void resume_grant(grant *grant) {
    uint32_t ticket = gate_ticket(grant->gate);
    if (grant->stage != GRANT_SUSPENDED || grant->region->suspended || (ticket & TICKET_CLOSED))
        return;
    grant->stage = GRANT_ACTIVE;
    gate_set_ticket(grant->gate, ticket & TICKET_COUNT);
    grant_send_offer(grant, FRAME_RESUME);
}

static void resume(pin *pin, bool lost) {
    carpool_region *region = region_of(pin);
    engine_lock(region->engine);
    CALL_EACH(region->engine->services->transports, prepare,
              region); /* the daemon may be another */
    region->suspended = false;
    if (lost)
        requests_fail_on_region(region, true, ECANCELED,
                                "the local region was discarded in its sleep");
    grant *each = NULL;
    LIST_FOREACH(each, &region->grants, region_link) {
        if (lost)
            grant_fence(each, false);
        resume_grant(each);
    }
    grants_announce_change(region->engine);
    requests_review_parked(region->engine);
    wait_defer_interrupts(true);
    if (lost)
        region_await_copies(region, NULL, clock_now() + LEAST_TIMEOUT);
    wait_defer_interrupts(false);
    engine_release(region->engine);
}

static int leave_pages(pin *pin, instant deadline) {
    return region_leave_pages(region_of(pin), deadline);
}

const pin_suspender region_suspender = {keep, let_go, drain, suspend, resume, leave_pages};

static bool on_suspended(carpool_peer *peer, frame *frame) {
    grant *grant = grant_find(peer, frame->header.grant);
    if (!grant || grant->stage != GRANT_SUSPENDING)
        return true;
    grant->stage = GRANT_SUSPENDED;
    grant->silent = grant->ungated = false;
    gate_set_ticket(grant->gate, gate_ticket(grant->gate) | TICKET_SUSPENDED);
    grant_enforce(grant);
    resume_grant(grant);
    return true;
}

static bool on_suspend(carpool_peer *peer, frame *frame) {
    carpool_remote *remote = remote_find(peer, frame->header.grant);
    if (!remote)
        return true;
    if (!(remote->offer.flags & OFFER_SUSPENDS))
        return false;
    remote->suspended = remote->owes_suspension = true;
    remote->resumed = false;
    remote_settle(remote);
    return true;
}

static void give_up_on(carpool_remote *remote, int status, const char *reason) {
    remote->failure = status;
    text_copy(remote->reason, sizeof remote->reason, reason);
    remote_close(remote, TICKET_DEREGISTERED);
    requests_review_parked(remote->peer->engine);
}

static void attach_again(carpool_remote *remote) {
    remote->resumed = false;
    remote->references++;
    remote->active++; /* so that it is not answered for, and resumed once more, meanwhile */
    int status = remote_attach(remote, clock_now() + TIME_TO_ATTACH);
    remote->active--;
    remote->suspended = remote->owes_suspension || (gate_ticket(remote->gate) & TICKET_SUSPENDED);
    if (status < 0 && !remote->suspended)
        give_up_on(remote, status, carpool_error());
    remote_settle(remote);
    requests_review_parked(remote->peer->engine);
    if (status == 0)
        remote_warm_up(remote);
    remote_drop(remote);
}

/* Attaching can wait for the daemon, the driver or the peer, so a pool of threads does it. */
static void attach_resumed(task *task) {
    resumption *own = CONTAINER_OF(task, resumption, task);
    carpool_peer *peer = own->peer;
    for (;;) {
        carpool_remote *each = LIST_FIRST(&remotes_of(peer)->list);
        while (each && !each->resumed)
            each = LIST_NEXT(each, link);
        if (!each)
            break;
        attach_again(each);
    }
    own->peer = NULL;
    link_drop_reference(peer);
}

/* A sleep changes the ticket to cancel copies in progress. Requests that have not begun get the new
 * ticket, so they survive the wake. */
static void renew_tickets(const carpool_remote *remote, uint32_t oldest, uint32_t newest) {
    carpool_request *each = NULL;
    LIST_FOREACH(each, &remote->peer->engine->requests, link)
        for (layer *layer = each->layers; !each->begun && layer < each->layers + each->all_layers;
             layer++)
            if (layer->remote == remote &&
                ((layer->ticket - oldest) & TICKET_COUNT) <= ((newest - oldest) & TICKET_COUNT))
                layer->ticket = newest & TICKET_COUNT;
}

static bool on_resume(carpool_peer *peer, frame *frame) {
    carpool_remote *remote = remote_find(peer, frame->header.grant);
    if (!remote || !remote->transport) /* then its look-up starts afresh */
        return true;
    grant_offer offer;
    if (!remote->suspended || remote->owes_suspension || remote->resumed || remote->busy ||
        (!frame->header.status && frame->header.size < sizeof offer))
        return false;
    if (frame->header.status) {
        give_up_on(remote, -EIO, "it cannot offer it again");
        return true;
    }
    memcpy(&offer, frame->body, sizeof offer);
    remote->offer.extent = offer.extent;
    remote->offer.key = offer.key;
    fd_list_close(&remote->fds);
    remote->fds = frame->fds;
    frame->fds = (fd_list){0};
    remote->resumed = true;
    renew_tickets(remote, (uint32_t)(frame->header.value >> 32), (uint32_t)frame->header.value);
    resumption *own = STATE_OF(OF_LINK, peer, suspension_service);
    if (own->peer)
        return true;
    own->task.run = attach_resumed;
    if (task_pool_add(pool_of(peer->engine), &own->task)) {
        own->peer = peer;
        peer->references++;
    } else {
        link_abandon(peer, "this process cannot start a thread");
    }
    return true;
}

static void start(carpool_engine *engine) {
    task_pool_set_up(pool_of(engine), engine, "carpool-resume", RESUMING_THREADS);
}

service suspension_service = {
    .sizes = {[OF_ENGINE] = sizeof(task_pool), [OF_LINK] = sizeof(resumption)},
    .handlers = {[FRAME_SUSPEND] = on_suspend,
                 [FRAME_SUSPENDED] = on_suspended,
                 [FRAME_RESUME] = on_resume},
    .start = start,
};
