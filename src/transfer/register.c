/* Registering, fencing and deregistering this engine's memory. */
#include "transfer/register.h"

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

/* How long to wait for a peer to hear of a fence. Safety does not depend on it; but until it has
 * heard, its new requests may be refused, and its mapping keeps a draft from being sealed. */
#define ACKNOWLEDGEMENT_TIMEOUT (250 * MILLISECOND)

static int enlist(carpool_engine *engine, carpool_region *region) {
    int status = engine_check_open(engine);
    if (status < 0)
        return status;
    if (*region->name && region_find(engine, region->name))
        return fail(EEXIST, "the engine already has a region named \"%s\"", region->name);
    if (*region->name && !tsearch(region, &engine->regions_by_name, region_compare_names))
        return fail_no_memory();
    engine->references++;
    LIST_INSERT_HEAD(&engine->regions, region, link);
    grants_announce_change(engine);
    return 0;
}

static int check_arguments(const void *address, uint64_t size,
                           const carpool_region_options *options) {
    if (options->access != CARPOOL_READ && options->access != CARPOOL_READ_WRITE)
        return fail(EINVAL, "a region's access is CARPOOL_READ or CARPOOL_READ_WRITE");
    if ((size && !address) || !range_fits((uintptr_t)address, size, INTPTR_MAX))
        return fail(EINVAL, "the address and size are not a range of memory");
    if (options->metadata_size > (options->metadata ? CARPOOL_MAX_METADATA : 0))
        return fail(EINVAL, "a region's metadata has at most %d bytes", CARPOOL_MAX_METADATA);
    return options->name ? name_check("the region's name", options->name, REGION_NAME_CAPACITY) : 0;
}

/* The kernel may refuse to say. */
static bool is_unreadable(const char *address) {
    char byte = 0;
    return process_vm_readv(getpid(), &(struct iovec){&byte, 1}, 1,
                            &(struct iovec){(void *)address, 1}, 1, 0) < 0 &&
           errno == EFAULT;
}

static int find_card(carpool_region *region, const char *name) {
    const device *device = region->pin.device;
    bool pooled = device;
    int status = pooled ? 0 : device_find(name, &device);
    if (status != 0 || !device)
        return status;
    region->card = device_on_host(device) ? NULL : device;
    if (!pooled && !region->card && region->size && is_unreadable(region->address))
        return fail(EINVAL, "that is not host memory; if it is on a card, name the device");
    status = !pooled && region->card ? reach_check_range(device, region->address, region->size) : 0;
    return status < 0 ? fail_while(-EINVAL, "that is not memory on %s", device->name) : 0;
}

static int pin_memory(carpool_region *region, const carpool_region_options *options) {
    pin *pin = &region->pin;
    text_format(pin->purpose, sizeof pin->purpose,
                *region->name ? "the registered region \"%s\"; deregister it first"
                              : "a registered region without a name%s; deregister it first",
                region->name);
    int status = pin_take(pin);
    bool pooled = pin->device;
    region->read_only = options->read_only || (pooled && pin->access == CARPOOL_READ);
    if (region->read_only && region->peers_write)
        return fail(EINVAL, "the memory is read-only, so peers cannot be allowed to write it");
    region->suspends = options->suspend && pooled;
    if (region->suspends && region->peers_write && pin->on_sleep == CARPOOL_CONSTANT)
        return fail(EINVAL, "the memory is constant, so each sleep would undo what peers wrote");
    if (status == 0)
        status = find_card(region, options->device);
    if (status == 0 && region->card)
        reach_prepare_scatter(region->card);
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
    size_t state_size = engine->services->sizes[OF_REGION];
    carpool_region *region = calloc(1, sizeof *region + state_size + options.metadata_size);
    if (!region)
        return fail_no_memory();
    *region = (carpool_region){.engine = engine,
                               .address = address,
                               .size = size,
                               .peers_write = options.access == CARPOOL_READ_WRITE,
                               .pin = {.address = address, .size = size, .for_peers = true},
                               .references = 2, /* the handle, and the registration */
                               .metadata_size = options.metadata_size,
                               .metadata = (char *)region->state + state_size};
    if (options.metadata)
        memcpy(region->metadata, options.metadata, options.metadata_size);
    text_copy(region->name, sizeof region->name, options.name ? options.name : "");
    status = pin_memory(region, &options);
    if (status == 0) {
        engine_lock(engine);
        CALL_EACH(engine->services->transports, prepare, region);
        status = enlist(engine, region);
        if (status < 0)
            CALL_EACH(engine->services->transports, withdraw, region);
        if (status == 0 && (region->suspends || region->pin.pages.bits))
            pin_set_suspender(&region->pin, &region_suspender, region->suspends);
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

static void await_own_copies(task *task) {
    carpool_region *region = CONTAINER_OF(task, carpool_region, draining);
    engine_await_gate(region->engine, &region->gate);
    region_retire_if_unused(region);
    region_drop(region);
}

void region_withdraw(carpool_region *region) {
    carpool_engine *engine = region->engine;
    if (region_is_withdrawn(region))
        return;
    LIST_REMOVE(region, link);
    if (*region->name)
        tdelete(region, &engine->regions_by_name, region_compare_names);
    grant *each = NULL;
    LIST_FOREACH(each, &region->grants, region_link)
        grant_revoke(each);
    gate_set_ticket(&region->gate, TICKET_DEREGISTERED);
    if (!gate_is_drained(&region->gate)) {
        atomic_fetch_add_explicit(&region->references, 1, memory_order_relaxed);
        engine_defer_slow(engine, &region->draining, await_own_copies);
    }
    requests_fail_on_region(region, true, ESTALE, "the local region has been deregistered");
    region_retire_if_unused(region);
}

/* Engines may be joined by several links, so peers are compared by who is behind them. */
static bool is_for(const grant *grant, const carpool_peer *peer) {
    return !peer || grant->peer->incarnation == peer->incarnation;
}

int region_await_copies(carpool_region *region, const carpool_peer *peer, instant deadline) {
    instant began = clock_now();
    for (unsigned round = 0;;) {
        grant *each = NULL, *busy = NULL;
        bool unheard = false;
        instant waited = clock_now() - began;
        LIST_FOREACH(each, &region->grants, region_link) {
            if (!is_for(each, peer))
                continue;
            busy = grant_is_drained(each) ? busy : each;
            each->silent |= each->unconfirmed && waited >= ACKNOWLEDGEMENT_TIMEOUT;
            unheard |= each->unconfirmed && !each->silent;
        }
        if (!busy && !region->late && (!unheard || clock_now() >= deadline)) {
            if (round)
                LOG(INFO, TRANSFER, "waited %.1f ms for peers to leave the region \"%s\"",
                    IN_MILLISECONDS(waited), region->name);
            return 0;
        }
        if (busy && clock_now() >= deadline)
            return fail_mid_copy(busy->peer);
        if (engine_backoff(region->engine, &round, region->late ? NEVER : deadline) == -EINTR)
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
            grant_fence(each, false);
    status = region_await_copies(region, peer, deadline_after(timeout));
    engine_unlock(region->engine);
    return status < 0 ? fail_while(status, "cannot fence \"%s\"", region->name) : 0;
}

int carpool_region_deregister(carpool_region *region, double timeout) {
    if (engine_is_inherited(region->engine))
        return 0;
    engine_lock(region->engine);
    region->waiters++;
    region_withdraw(region);
    int status = region_await_copies(region, NULL, deadline_after(timeout));
    wait_defer_interrupts(true);
    /* A transport bounds its ungated uses; see `cancel`. */
    for (unsigned round = 0;
         region->ungated || region->late || region->retiring || !gate_is_drained(&region->gate);)
        engine_backoff(region->engine, &round, NEVER);
    wait_defer_interrupts(false);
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
