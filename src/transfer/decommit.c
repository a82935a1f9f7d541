/* Pages that leave a registered elastic buffer. */
#include "transfer/register.h"
#include "transfer/request/pages.h"

#define LEAST_TIMEOUT (250 * MILLISECOND) /* for a peer's copy, however short the caller's */

static bool uses(const carpool_request *request, const carpool_region *region) {
    for (size_t i = 0; request->active && i < request->layer_count; i++)
        if (request->layers[i].local == region)
            return true;
    return false;
}

/* No peer can hold these up. A request that has failed is listed until its copies have stopped. */
static bool has_own_copies(const carpool_region *region) {
    const carpool_request *each = LIST_FIRST(&region->engine->requests);
    while (each && !(each->status && uses(each, region)))
        each = LIST_NEXT(each, link);
    return each || region->late || !gate_is_drained(&region->page_gate);
}

static const grant *find_busy_grant(const carpool_region *region) {
    const grant *each = LIST_FIRST(&region->grants);
    while (each && !(grant_has_shared_gate(each) && !gate_is_drained(page_gate_after(each->gate))))
        each = LIST_NEXT(each, region_link);
    return each;
}

static void stop_users(carpool_region *region) {
    carpool_request *request = NULL, *next = NULL;
    LIST_FOREACH_SAFE(request, &region->engine->requests, link, next)
        if (uses(request, region))
            request_check_local_pages(request);
    gate_fence(&region->page_gate, false);
    grant *each = NULL;
    LIST_FOREACH(each, &region->grants, region_link) {
        if (grant_has_shared_gate(each))
            gate_fence(page_gate_after(each->gate), false);
        grant_enforce(each);
    }
}

int region_leave_pages(carpool_region *region, instant deadline) {
    deadline = MAX(deadline, clock_now() + LEAST_TIMEOUT);
    engine_lock(region->engine);
    stop_users(region);
    int status = 0;
    for (unsigned round = 0; status == 0;) {
        const grant *busy = find_busy_grant(region);
        if (!busy && !has_own_copies(region))
            break;
        status = busy && clock_now() >= deadline ? fail_mid_copy(busy->peer)
                                                 : engine_backoff(region->engine, &round, NEVER);
    }
    engine_release(region->engine);
    return status < 0 ? fail_while(status, "the region \"%s\"", region->name) : 0;
}
