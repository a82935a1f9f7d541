/* The life of a reservation, in this process and across a fork. */
#include "client/memory/reservation.h"

#include "base/error.h"
#include "client/memory/buffer.h"
#include "client/memory/changes.h"
#include "client/memory/exposure.h"
#include "client/memory/pin.h"
#include "client/memory/postponed.h"
#include "client/memory/spare.h"
#include "device/host.h"

#include <stdlib.h>

static LIST_HEAD(, reservation) reservations; /* but the orphans; under tables_lock() */

static void before_fork(void) {
    reservation *memory = NULL;
    LIST_FOREACH(memory, &reservations, link)
        inheritance_mark(reservation_backing(memory));
}

static void after_fork_in_parent(void) {
    reservation *memory = NULL;
    LIST_FOREACH(memory, &reservations, link)
        if (reservation_backing(memory)->marked_for_fork)
            inheritance_unmark(reservation_backing(memory));
}

/* A child's copies of regions and OpenCL objects never let go of their pins. The session's lock may
 * not have been reset yet, but releasing a hold that has been disowned does not take it. */
static void reset_in_child(reservation *memory) {
    bool inherited = reservation_backing(memory)->hold->inherited && memory->references;
    const pin *pin = NULL;
    LIST_FOREACH(pin, &memory->pins, link)
        memory->references--;
    LIST_INIT(&memory->pins);
    exposures_forget(memory);
    if (inherited && memory->references)
        return;
    EACH_BACKING(each, memory)
        session_disown(each->hold);
    if (inherited) {
        reservation_destroy(memory);
        return;
    }
    LIST_REMOVE(memory, link);
    addresses_forget(memory);
    memory->member = memory->reusable = false;
    memory->orphaned = true;
    EACH_BACKING(each, memory)
        each->extent = NO_EXTENT;
}

static void after_fork_in_child(void) {
    reservation *memory = NULL, *next = NULL;
    LIST_FOREACH_SAFE(memory, &reservations, link, next)
        reset_in_child(memory);
}

static int create(hold *hold, elastic_memory *elastic, reservation **created) {
    static fork_watcher forks = {
        .before = before_fork, .in_parent = after_fork_in_parent, .in_child = after_fork_in_child};
    tables_watch_forks(&forks);
    reservation *fresh = malloc(sizeof *fresh);
    backing *first = malloc(sizeof *first);
    if (!fresh || !first) {
        free(fresh);
        free(first);
        return fail_no_memory();
    }
    *fresh = (reservation){.references = 1,
                           .group = group_share(hold->group),
                           .device = hold->device,
                           .elastic = elastic};
    *first = (backing){.reservation = fresh, .hold = hold, .extent = NO_EXTENT, .saved.fd = -1};
    LIST_INSERT_HEAD(&fresh->backings, first, link);
    tables_lock();
    LIST_INSERT_HEAD(&reservations, fresh, link);
    tables_unlock();
    *created = fresh;
    return 0;
}

int reservation_create(hold *hold, reservation **created) {
    int status = create(hold, NULL, created);
    if (status != 0)
        session_release(hold);
    return status;
}

int reservation_create_elastic(charge *charge, uint64_t size, uint64_t page_size,
                               reservation **created) {
    reservation *fresh = NULL;
    elastic_memory *elastic = calloc(1, sizeof *elastic);
    int status = elastic ? create(charge_hold(charge), elastic, &fresh) : fail_no_memory();
    if (status != 0) {
        free(elastic);
        charge_end(charge);
        return status;
    }
    elastic->charge = charge;
    status = addresses_reserve(fresh, size, CARPOOL_READ_WRITE)
                 ?: paging_begin(&elastic->paging, fresh->device, fresh->address, size, page_size);
    if (status != 0)
        reservation_destroy(fresh);
    else
        *created = fresh;
    return status;
}

int reservation_drain(const reservation *memory) {
    int status = memory->device->operations->drain(memory->device);
    return status < 0 ? status : exposures_drain(memory);
}

void reservation_join_group(reservation *memory) {
    memory->member = true;
    LIST_INSERT_HEAD(&memory->group->members, memory, member_link);
}

void reservation_set_asleep(reservation *memory, bool asleep) {
    tables_lock();
    memory->asleep = asleep;
    tables_unlock();
}

bool reservation_is_asleep(const reservation *memory) {
    tables_lock();
    bool asleep = memory->asleep;
    tables_unlock();
    return asleep;
}

bool reservation_share(reservation *memory) {
    tables_lock();
    bool alive = memory->references;
    memory->references += alive;
    tables_unlock();
    return alive;
}

static void give_up_memory(reservation *memory) {
    /* A buffer was drained when it closed. Doing it again as its spare expires would break a graph
     * that is being captured. */
    if ((!memory->asleep || memory->elastic) && !memory->reusable)
        reservation_drain(memory);
    exposures_end(memory);
    EACH_BACKING(each, memory)
        if (!memory->asleep && !memory->elastic)
            backing_unmap(each);
    if (memory->elastic && memory->elastic->paging.device)
        paging_end(&memory->elastic->paging);
    if (memory->scratch_view)
        host_unmap_part(memory->scratch_view, reservation_span(memory));
    addresses_release(memory);
}

static void free_elastic(const reservation *memory) {
    elastic_memory *elastic = memory->elastic;
    if (memory->orphaned && elastic->paging.device)
        paging_forget(&elastic->paging);
    charge_end(elastic->charge);
    free(elastic->saved.all);
    free(elastic);
}

void reservation_destroy(reservation *memory) {
    saved_error error;
    error_save(&error);
    if (memory->address)
        give_up_memory(memory);
    tables_lock();
    if (!memory->orphaned)
        LIST_REMOVE(memory, link);
    tables_unlock();
    backing *each = NULL, *next = NULL;
    LIST_FOREACH_SAFE(each, &memory->backings, link, next) {
        if (!memory->orphaned) {
            backing_drop_saved(each);
            changes_drop(each);
        }
        if (!memory->elastic)
            session_release(each->hold);
        free(each);
    }
    if (memory->elastic)
        free_elastic(memory);
    carpool_group_close(memory->group);
    free(memory->queues);
    free(memory->slab);
    free(memory);
    error_restore(&error);
}

static void destroy_later(deferred *work) {
    reservation *memory = CONTAINER_OF(work, reservation, retirement);
    if (!postpone_if_captured(memory, work))
        reservation_destroy(memory);
}

static void give_up(reservation *memory) {
    if (spare_keep(memory))
        return;
    memory->retirement.run = destroy_later;
    destroy_later(&memory->retirement);
}

static void retire(deferred *work) {
    reservation *memory = CONTAINER_OF(work, reservation, retirement);
    LIST_REMOVE(memory, member_link);
    memory->member = false;
    slab_end(memory);
    give_up(memory);
}

void reservation_drop(reservation *memory) {
    if (!memory)
        return;
    tables_lock();
    bool last = --memory->references == 0;
    tables_unlock();
    if (last && memory->member) {
        memory->retirement.run = retire;
        group_submit(memory->group, &memory->retirement);
    } else if (last) {
        give_up(memory);
    }
}
