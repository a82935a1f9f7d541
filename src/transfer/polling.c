/* A thread that waits for a small request reads the reply from the link itself.
 *
 * The progress thread would still be woken by each reply, and take a processor. So in a run of such
 * waits the link is leased to the waiters, and out of that thread's sight. It comes back within a
 * lease's time, or at once if a waiter is going to sleep. A link on which the peer asks things too
 * is not leased, since those would wait. */
#include "transfer/request.h"

#define SPIN (100 * MICROSECOND)
#define LEASE MILLISECOND
#define RUN 4 /* waits, each within a lease's time of the last */
#define QUIET (100 * MILLISECOND)

void link_set_leased(carpool_peer *peer, bool leased) {
    if (peer->leased == leased)
        return;
    peer->leased = leased;
    peer->engine->leases += leased ? 1 : -1;
    link_watch(peer);
}

void link_end_lease(carpool_peer *peer) {
    peer->polled_run = 0;
    link_set_leased(peer, false);
}

void links_end_leases(carpool_engine *engine) {
    for (carpool_peer *each = LIST_FIRST(&engine->peers); each && engine->leases;
         each = LIST_NEXT(each, link))
        link_end_lease(each);
}

instant review_leases(carpool_engine *engine, instant now) {
    carpool_peer *each = NULL;
    LIST_FOREACH(each, &engine->peers, link)
        if (each->leased && each != engine->served && now - each->polled_at > LEASE / 4)
            link_end_lease(each);
    return engine->leases ? now + LEASE : NEVER;
}

static void consider_lease(carpool_peer *peer, instant now) {
    if (peer->asked)
        peer->asked_at = now;
    peer->asked = false;
    peer->polled_run = now - peer->polled_at < LEASE ? MIN(peer->polled_run + 1, RUN) : 0;
    peer->polled_at = now;
    link_set_leased(peer, peer->polled_run == RUN && !peer->local && now - peer->asked_at > QUIET);
    if (peer->leased)
        progress_plan(peer->engine, TIMER_LEASES, now + LEASE);
}

void request_poll(carpool_request *request, instant deadline) {
    carpool_engine *engine = request->engine;
    engine_lock(engine);
    instant now = clock_now(), until = MIN(deadline, now + SPIN);
    for (unsigned round = 0; !request_has_ended(request) && !request->peer->end_reason; round++) {
        if (round == 0)
            consider_lease(request->peer, now);
        link_receive(request->peer);
        if (request_has_ended(request))
            break;
        if (round % POLLS_PER_CLOCK == 0 && clock_now() >= until) {
            link_end_lease(request->peer);
            break;
        }
        engine_pause(engine);
    }
    engine_release(engine);
}
