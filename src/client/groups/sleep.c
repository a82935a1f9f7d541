/* Putting a group to sleep. Everything is saved before anything is unmapped, so a failure leaves
 * the group as it was. On the daemon's order, though, each member goes as soon as its copy has
 * landed, so that the rival wakes meanwhile. Only the driver can fail by then, which leaves a part
 * asleep. */
#include "client/groups/sleep.h"

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "client/groups/saving.h"
#include "client/memory/changes.h"
#include "client/memory/exposure.h"
#include "client/memory/spare.h"
#include "device/captures.h"

#include <stdlib.h>

#define PARTS_OF_A_SWAP 32
#define POLL_INTERVAL (100 * MICROSECOND)

/* From here on, nothing new can pin them. */
static int begin_sleep(const selection *chosen) {
    int status = 0;
    tables_lock();
    for (size_t i = 0; i < chosen->member_count && status == 0; i++)
        status = reservation_check_movable(chosen->members[i], true);
    for (size_t i = 0; i < chosen->member_count && status == 0; i++)
        chosen->members[i]->asleep = true;
    tables_unlock();
    return status;
}

static int drain_all(const selection *chosen) {
    const device *drained = NULL;
    int status = 0;
    for (size_t i = 0; i < chosen->member_count && status == 0; i++) {
        const reservation *memory = chosen->members[i];
        status = memory->device == drained ? exposures_drain(memory) : reservation_drain(memory);
        drained = memory->device;
    }
    return status;
}

/* Only buffers are ever discarded. */
static bool is_discarded(const reservation *memory, const char *const *discard) {
    return !LIST_EMPTY(&memory->buffers) &&
           (memory->on_sleep == CARPOOL_DISCARD || (discard && tags_include(discard, memory)));
}

typedef struct sleeping {
    carpool_group *group;
    const selection *chosen;
    const carpool_sleep_options *options;
    double timeout;
    bool is_gradual;
    copy_queue queue;
    struct copying {
        bool is_written;
        void *event; /* behind its copy, if that is in the queue and the sleep is gradual */
    } * copies;      /* for each backing */
    instant once;    /* the time spent on contents that will not be saved again */
} sleeping;

/* The host's room comes soon or not at all, so that wait is bounded. */
static int save(sleeping *job, backing *each, struct copying *copy) {
    const reservation *memory = each->reservation;
    copy->is_written =
        !backing_is_saved(each) && !memory->unused && !is_discarded(memory, job->options->discard);
    instant began = clock_now();
    int status = copy->is_written ? saved_write(each, &job->queue, MAX(job->timeout, 0)) : 0;
    if (copy->is_written && memory->on_sleep == CARPOOL_CONSTANT) {
        status = reach_finish(&job->queue, status);
        job->once += clock_now() - began;
    }
    if (status == 0 && job->is_gradual && copy->is_written && job->queue.card == memory->device)
        status = reach_mark(&job->queue, &copy->event);
    return status == 0 && hold_sleeps_on_host(each->hold) ? changes_save(each) : status;
}

static int await_copy(const backing *backing, void *event) {
    int status = !event;
    while (!status && !(status = reach_event_query(backing->reservation->device, event)))
        wait_for_fd(-1, 0, clock_now() + POLL_INTERVAL);
    return MIN(status, 0);
}

/* Unmaps the members in order, and counts them. The last part is left for the caller to declare. */
static int leave_gradually(const sleeping *job, size_t *left) {
    const selection *chosen = job->chosen;
    size_t declared = 0;
    for (uint64_t size = 0; *left < chosen->backing_count; ++*left) {
        backing *next = chosen->backings[*left];
        void *event = job->copies[*left].event;
        if (event && size && size >= chosen->size / PARTS_OF_A_SWAP) {
            selection part = selection_slice(chosen, declared, *left);
            selection_declare_part(&part);
            declared = *left;
            size = 0;
        }
        int status = await_copy(next, event);
        if (status < 0)
            return status;
        backing_unmap(next);
        size += reservation_weight(next->reservation);
    }
    return 0;
}

/* Gives how many of the backings have been unmapped: after a success, all. */
static int save_and_unmap(sleeping *job, size_t *left) {
    const selection *chosen = job->chosen;
    size_t count = chosen->backing_count;
    if (!(job->copies = calloc(count + 1, sizeof *job->copies)))
        return fail_no_memory();
    int status = 0;
    for (size_t i = 0; i < count && status == 0; i++)
        status = save(job, chosen->backings[i], &job->copies[i]);
    if (status == 0 && job->is_gradual && job->queue.card)
        status = leave_gradually(job, left);
    status = reach_finish(&job->queue, status);
    for (size_t i = 0; i < count; i++) {
        backing *each = chosen->backings[i];
        if (job->copies[i].event)
            reach_event_destroy(each->reservation->device, job->copies[i].event);
        if (i >= *left && status == 0) {
            backing_unmap(each);
        } else if (i >= *left) {
            if (job->copies[i].is_written)
                backing_drop_saved(each);
            changes_drop(each);
        }
    }
    *left = status == 0 ? count : *left;
    free(job->copies);
    return status;
}

static void discard_all(carpool_group *group, const carpool_sleep_options *options) {
    reservation *each = NULL;
    LIST_FOREACH(each, &group->members, member_link) {
        if (each->asleep && tags_include(options->tags, each) &&
            is_discarded(each, options->discard)) {
            EACH_BACKING(part, each)
                backing_drop_saved(part);
            each->lost = true;
            /* It may sleep again before the program has refilled it. */
            if (each->on_sleep == CARPOOL_CONSTANT)
                each->on_sleep = CARPOOL_SAVE;
        }
    }
}

static void stay_awake(selection staying) {
    for (size_t i = 0; i < staying.member_count; i++)
        reservation_set_asleep(staying.members[i], false);
    pins_resume(staying.members, staying.member_count);
}

static int sleep_selection(sleeping *job) {
    const selection *chosen = job->chosen;
    instant began = clock_now();
    size_t left = 0;
    int status = begin_sleep(chosen);
    if (status < 0)
        return status;
    status = pins_suspend(chosen->members, chosen->member_count, job->timeout);
    if (status == 0)
        status = drain_all(chosen);
    if (status == 0)
        status = save_and_unmap(job, &left);
    if (status < 0)
        stay_awake(selection_slice(chosen, left, chosen->member_count));
    if (status < 0 && !left)
        return status;
    selection gone = selection_slice(chosen, 0, left);
    discard_all(job->group, job->options);
    selection_declare_asleep(job->group, &gone);
    if (status == 0 && left) {
        note_cost(job->group->sleeps_took, clock_now() - began - job->once);
        LOG(INFO, MEMORY, "%s of the group \"%s\" went to sleep in %.1f ms",
            size_format(chosen->size).text, group_name(job->group),
            IN_MILLISECONDS(clock_now() - began));
    }
    return status;
}

static int put_to_sleep(carpool_group *group, double timeout, const carpool_sleep_options *given,
                        bool is_gradual) {
    carpool_sleep_options options;
    selection chosen = {0};
    group = group_or_default(group);
    int status = options_read(&options, sizeof options, given);
    if (status == 0)
        status = tags_check(options.tags);
    if (status == 0)
        status = tags_check(options.discard);
    if (status == 0)
        status = group_lock(group, deadline_after(timeout));
    if (status != 0)
        return group_fail(group, status, "put", " to sleep");
    status = atomic_load_explicit(&group->turns, memory_order_acquire) /* see end_turn() */
                 ? fail(EBUSY, "it is in a turn")
                 : select_members(group, options.tags, false, &chosen);
    if (status == 0)
        status = sleep_selection(
            &(sleeping){group, &chosen, &options, timeout, .is_gradual = is_gradual});
    selection_clear(&chosen);
    group_unlock(group);
    if (status == 0)
        spare_release(group, NEVER);
    return status < 0 ? group_fail(group, status, "put", " to sleep") : 0;
}

int carpool_group_sleep(carpool_group *group, double timeout,
                        const carpool_sleep_options *options) {
    return put_to_sleep(group, timeout, options, false);
}

int group_make_way(carpool_group *group) {
    return put_to_sleep(group, CARPOOL_FOREVER, NULL, true);
}

bool group_is_captured(carpool_group *group) {
    bool any = false;
    if (group_lock(group, NEVER) < 0)
        return false;
    for (const reservation *each = LIST_FIRST(&group->members), *last = NULL; each && !any;
         last = each, each = LIST_NEXT(each, member_link))
        any = (!last || last->device != each->device) && captures_involve(each->device);
    group_unlock(group);
    return any;
}

int group_check_movable(carpool_group *group) {
    int status = group_lock(group, NEVER);
    if (status < 0)
        return status;
    tables_lock();
    for (const reservation *each = LIST_FIRST(&group->members); each && status == 0;
         each = LIST_NEXT(each, member_link))
        status = !each->asleep ? reservation_check_movable(each, true) : 0;
    tables_unlock();
    group_unlock(group);
    return status < 0 ? group_fail(group, status, "put", " to sleep") : 0;
}
