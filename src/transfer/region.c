/* Registering, fencing and deregistering this engine's memory. */
#include "transfer/region.h"

#include "base/error.h"
#include "base/fork.h"
#include "base/text.h"
#include "transfer/request.h"

#include <stdlib.h>
#include <string.h>

/* How long to wait for a peer to hear of a fence. Safety does not depend on it; but until it has
 * heard, its new requests may be refused, and its mapping keeps a draft from being sealed. */
#define COURTESY (250 * MILLISECOND)

static int compare_names(const void *left, const void *right) {
    return strcmp(left, right);
}

carpool_region *region_find(carpool_engine *engine, const char *name) {
    return tree_find(&engine->regions_by_name, name, compare_names);
}

static int enlist(carpool_engine *engine, carpool_region *region) {
    int status = engine_check_open(engine);
    if (status < 0)
        return status;
    if (*region->name && region_find(engine, region->name))
        return fail(EEXIST, "the engine already has a region named \"%s\"", region->name);
    if (*region->name && !tsearch(region, &engine->regions_by_name, compare_names))
        return fail_no_memory();
    engine->references++;
    LIST_INSERT_HEAD(&engine->regions, region, link);
    carpool_peer *peer = NULL;
    LIST_FOREACH(peer, &engine->peers, link) {
        if (peer->awaits_change)
            link_send(peer, (frame_header){.kind = FRAME_CHANGED}, NULL);
        peer->awaits_change = false;
    }
    return 0;
}

static int check_arguments(const void *address, uint64_t size,
                           const carpool_region_options *options) {
    if (options->access != CARPOOL_READ && options->access != CARPOOL_READ_WRITE)
        return fail(EINVAL, "a region's access is CARPOOL_READ or CARPOOL_READ_WRITE");
    if ((size && !address) || !range_fits((uintptr_t)address, size, INTPTR_MAX))
        return fail(EINVAL, "the address and size are not a range of memory");
    return options->name ? name_check("the region's name", options->name, REGION_NAME_CAPACITY) : 0;
}

static int pin_memory(carpool_region *region, bool read_only) {
    pin *pin = &region->pin;
    text_format(pin->fixes, sizeof pin->fixes,
                *region->name ? "the registered region \"%s\"; deregister it first"
                              : "a registered region without a name%s; deregister it first",
                region->name);
    int status = pin_take(pin);
    hold *hold = pin->hold;
    if (hold && !device_on_host(hold->device))
        return fail(ENOTSUP, "transfers take host memory, and this is on %s", hold->device->name);
    fork_lock();
    region->read_only = read_only || (hold && hold->access == CARPOOL_READ);
    if (hold)
        hold->exported = true;
    fork_unlock();
    if (region->read_only && region->peers_write)
        return fail(EINVAL, "the memory is read-only, so peers cannot be allowed to write it");
    return status;
}

int carpool_region_register(carpool_engine *engine, void *address, uint64_t size,
                            const carpool_region_options *given, carpool_region **registered) {
    carpool_region_options options;
    int status = options_read(&options, sizeof options, given);
    if (status == 0)
        status = engine_check_process(engine);
    if (status == 0)
        status = check_arguments(address, size, &options);
    if (status < 0)
        return status;
    carpool_region *region = malloc(sizeof *region);
    if (!region)
        return fail_no_memory();
    *region = (carpool_region){.engine = engine,
                               .address = address,
                               .size = size,
                               .peers_write = options.access == CARPOOL_READ_WRITE,
                               .pin = {.address = address, .size = size},
                               .references = 2}; /* the handle, and the registration */
    text_copy(region->name, sizeof region->name, options.name ? options.name : "");
    status = pin_memory(region, options.read_only);
    if (status == 0) {
        engine_lock(engine);
        status = enlist(engine, region);
        engine_unlock(engine);
    }
    if (status < 0) {
        pin_release(&region->pin);
        free(region);
        return status;
    }
    *registered = region;
    return 0;
}

void region_drop(carpool_region *region) {
    if (--region->references)
        return;
    region->engine->references--;
    free(region);
}

static bool is_withdrawn(const carpool_region *region) {
    return gate_ticket(&region->gate) != 0;
}

void region_retire_if_unused(carpool_region *region) {
    if (!is_withdrawn(region) || region->retired || region->waiters || !LIST_EMPTY(&region->grants))
        return;
    region->retired = true;
    SLIST_INSERT_HEAD(&region->engine->regions_retired, region, retired_link);
}

void region_withdraw(carpool_region *region) {
    carpool_engine *engine = region->engine;
    if (is_withdrawn(region))
        return;
    LIST_REMOVE(region, link);
    if (*region->name)
        tdelete(region, &engine->regions_by_name, compare_names);
    grant *each = NULL;
    LIST_FOREACH(each, &region->grants, region_link)
        grant_revoke(each);
    gate_close_and_drain(&region->gate, TICKET_DEREGISTERED);
    requests_fail_on_region(region);
    region_retire_if_unused(region);
}

/* Engines may be joined by several links, so peers are compared by who is behind them. */
static bool is_for(const grant *grant, const carpool_peer *peer) {
    return !peer || grant->peer->incarnation == peer->incarnation;
}

static int await_copies(carpool_region *region, const carpool_peer *peer, instant deadline) {
    instant began = clock_now();
    for (unsigned round = 0;;) {
        grant *each = NULL, *busy = NULL;
        bool unheard = false;
        instant waited = clock_now() - began;
        LIST_FOREACH(each, &region->grants, region_link) {
            if (!is_for(each, peer))
                continue;
            busy = gate_is_drained(each->gate) ? busy : each;
            each->silent |= each->unconfirmed && waited >= COURTESY;
            unheard |= each->unconfirmed && !each->silent;
        }
        if (!busy && (!unheard || clock_now() >= deadline))
            return 0;
        if (busy && clock_now() >= deadline)
            return fail_mid_copy(busy->peer);
        if (engine_backoff(region->engine, &round, deadline) == -EINTR)
            return -EINTR;
    }
}

int carpool_region_fence(carpool_region *region, const carpool_peer *peer, double timeout) {
    int status = engine_check_process(region->engine);
    if (status < 0)
        return status;
    engine_lock(region->engine);
    grant *each = NULL;
    LIST_FOREACH(each, &region->grants, region_link)
        if (is_for(each, peer))
            grant_fence(each);
    status = await_copies(region, peer, deadline_after(timeout));
    engine_unlock(region->engine);
    return status < 0 ? fail_while(status, "cannot fence \"%s\"", region->name) : 0;
}

int carpool_region_deregister(carpool_region *region, double timeout) {
    if (engine_is_inherited(region->engine))
        return 0;
    engine_lock(region->engine);
    region->waiters++;
    region_withdraw(region);
    int status = await_copies(region, NULL, deadline_after(timeout));
    while (status == 0 && !LIST_EMPTY(&region->grants))
        grant_destroy(LIST_FIRST(&region->grants));
    region->waiters--;
    region_retire_if_unused(region);
    engine_unlock(region->engine);
    return status < 0 ? fail_while(status, "cannot deregister \"%s\"", region->name) : 0;
}

int carpool_region_close(carpool_region *region) {
    if (!region || engine_is_inherited(region->engine))
        return 0;
    carpool_engine *engine = region->engine;
    int status = carpool_region_deregister(region, CLOSE_TIMEOUT);
    engine_lock(engine);
    region_drop(region);
    engine_unlock(engine);
    return status;
}
