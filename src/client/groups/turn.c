/* Turns, their time slices, and the daemon's orders to the groups that take them. */
#include "base/error.h"
#include "base/log.h"
#include "client/groups/sleep.h"
#include "client/session/agent.h"
#include "client/session/page.h"

#include <stdlib.h>

/* A rival with new work waits for a short slice, so that it answers soon. One that has itself given
 * way waits for a long one, so that groups that are always busy spend a 13th of their time on
 * swaps. */
#define SWAPS_IN_A_SLICE 3
#define SLICES_IN_A_LONG_ONE 4
#define SHORTEST_SLICE (100 * MILLISECOND)
#define WAKE_TIMEOUT 60.0

struct carpool_turn {
    hold *hold;
    instant slice_end, long_slice_end;
};

static int try_turn(waking *job, const turn_origin *origin) {
    call *call = &job->call;
    *call = (struct call){.request = {.operation = DAEMON_TURN,
                                      .flags = origin->awaited ? FLAG_WAIT : 0,
                                      .label = origin->label,
                                      .outer = origin->outer,
                                      .thread = origin->thread},
                          .anonymous = true};
    if (atomic_load_explicit(&job->group->gave_way, memory_order_relaxed))
        call->request.flags |= FLAG_GAVE_WAY;
    job->crowded = false;
    int status = hold_create(job->group, &call->hold);
    if (status != 0)
        return status;
    call->hold->origin = *origin;
    status = group_wake(job);
    if (status != 0)
        session_release(call->hold);
    return status;
}

/* A turn that was crowded out has given all back, and enters again once the other has had a moment
 * to take that. After a success the job's call has the turn's hold. */
static int begin_turn(waking *job, const turn_origin *origin) {
    instant last_try = deadline_for_daemon(job->timeout);
    job->deadline = deadline_after(job->timeout);
    int status = try_turn(job, origin);
    while (status == -ENOMEM && job->crowded && clock_now() < last_try) {
        status = wait_for_fd(-1, 0, clock_now() + 20 * MILLISECOND);
        if (status != -EINTR)
            status = try_turn(job, origin);
    }
    return status != 0 ? group_fail(job->group, status, "begin a turn of", "") : 0;
}

static carpool_turn make_turn(const waking *job, double slice) {
    if (slice == 0) {
        instant length = MAX(SWAPS_IN_A_SLICE * job->swap_took, SHORTEST_SLICE);
        return (carpool_turn){job->call.hold, job->busy_since + length,
                              job->busy_since + SLICES_IN_A_LONG_ONE * length};
    }
    instant end = deadline_after(slice);
    end = end == NEVER ? NEVER : end - (clock_now() - job->busy_since);
    return (carpool_turn){job->call.hold, end, end};
}

bool carpool_turn_wanted(const carpool_turn *turn) {
    urgency urgency = turn->hold->orphaned ? URGENCY_NONE : page_urgency(turn->hold->group->id);
    if (urgency == URGENCY_AFTER_LONG_SLICE)
        return clock_now() >= turn->long_slice_end;
    return urgency == URGENCY_AFTER_SLICE ? clock_now() >= turn->slice_end
                                          : urgency != URGENCY_NONE;
}

static void end_turn(const carpool_turn *turn) {
    carpool_group *group = turn->hold->group;
    if (!turn->hold->orphaned) {
        atomic_store_explicit(&group->gave_way, carpool_turn_wanted(turn), memory_order_relaxed);
        /* Release, pairs with the acquire before a sleep: what the turn wrote is then saved. */
        atomic_fetch_sub_explicit(&group->turns, 1, memory_order_release);
    }
    session_release(turn->hold);
}

/* It wakes the group as a turn would, and leaves what was lost for the program to hear of. */
static int wake_on_order(carpool_group *group) {
    waking job = {group, .timeout = WAKE_TIMEOUT, .keeps_losses = true};
    int status = begin_turn(&job, &(turn_origin){0});
    if (status == 0) {
        carpool_turn turn = make_turn(&job, 0);
        end_turn(&turn);
    }
    return status;
}

/* Memory that the daemon has granted but that has not joined the group yet would be missed. */
static int sleep_on_order(carpool_group *group) {
    bool incomplete = atomic_load_explicit(&group->arrivals, memory_order_acquire);
    LOG(INFO, MEMORY, "the daemon has asked the group \"%s\" to sleep", group_name(group));
    if (group_is_captured(group)) {
        wait_for_fd(-1, 0, clock_now() + 10 * MILLISECOND);
        return fail(EAGAIN, "is capturing a graph");
    }
    int status = group_make_way(group);
    if (status < 0)
        LOG(WARNING, MEMORY, "%s", carpool_error());
    if (status < 0 || !incomplete)
        return status;
    wait_for_fd(-1, 0, clock_now() + 10 * MILLISECOND);
    return fail(EAGAIN, "is still allocating");
}

static void take_orders(void) {
    agent_set_handler(ORDER_CHECK, group_check_movable);
    agent_set_handler(ORDER_SLEEP, sleep_on_order);
    agent_set_handler(ORDER_WAKE, wake_on_order);
}

int carpool_private_turn_begin(carpool_group *group, double timeout,
                               const carpool_turn_options *given, const turn_origin *origin,
                               carpool_turn **turn) {
    carpool_turn_options options;
    int status = options_read(&options, sizeof options, given);
    if (status < 0)
        return status;
    carpool_turn *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    take_orders();
    waking job = {group_or_default(group), .timeout = timeout, .on_lost = options.on_lost,
                  .context = options.context};
    status = begin_turn(&job, origin);
    if (status != 0) {
        free(fresh);
        return status;
    }
    *fresh = make_turn(&job, options.time_slice);
    *turn = fresh;
    return 0;
}

int carpool_turn_begin(carpool_group *group, double timeout, const carpool_turn_options *options,
                       carpool_turn **turn) {
    turn_origin origin = {.thread = carpool_private_thread()->id};
    return carpool_private_turn_begin(group, timeout, options, &origin, turn);
}

void carpool_turn_close(carpool_turn *turn) {
    if (turn)
        end_turn(turn);
    free(turn);
}

bool carpool_private_keep_awake(carpool_group *group, bool keep) {
    if (!keep) /* release, as in end_turn() */
        return atomic_fetch_sub_explicit(&group->turns, 1, memory_order_release);
    if (group_lock(group, NEVER) < 0)
        return false;
    const reservation *each = LIST_FIRST(&group->members);
    while (each && !each->asleep)
        each = LIST_NEXT(each, member_link);
    if (atomic_fetch_add_explicit(&group->turns, !each, memory_order_relaxed) == 0)
        group->busy_since = clock_now();
    group_unlock(group);
    return !each;
}
