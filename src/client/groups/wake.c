/* Waking a group. The daemon grants all the memory at once, and the group stays locked
 * from that request to the end of the wake. While the request is queued, it is unlocked, except
 * while it begins in the room that a rival is leaving: see FLAG_GRADUAL. */
#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "client/groups/saving.h"
#include "client/groups/sleep.h"
#include "client/memory/buffer.h"
#include "client/memory/changes.h"
#include "client/memory/shortage.h"

/* It is queued only if the daemon has restarted since it granted the memory. */
static int wake_one(backing *backing, copy_queue *queue, uint32_t flags, double timeout) {
    call call = {.request = {.operation = DAEMON_FETCH, .flags = flags}, .hold = backing->hold};
    int status = call_set_device(&call, backing->reservation->device);
    if (status == 0)
        status = session_call(&call, timeout);
    return status < 0 ? status
                      : backing_receive(backing, &call, backing->reservation->access, queue, 0);
}

/* Groups that each woke a part of themselves would wait for each other's memory. */
static int await_host_room(const selection *chosen, uint64_t bytes, double timeout) {
    if (chosen->backing_count < 2 || !bytes)
        return 0;
    hold *first = chosen->backings[0]->hold;
    first->timeout = timeout;
    first->asked_with = 0;
    return shortage_check(first, bytes);
}

/* The backings up to `woken` are mapped, and their copies are in the queue. */
typedef struct progress {
    const selection *chosen;
    size_t woken;
    copy_queue queue;
    bool has_fetched;
    instant began;
} progress;

static double time_left(instant deadline) {
    return deadline == NEVER
               ? CARPOOL_FOREVER
               : (double)(MAX(deadline, deadline_for_daemon(0)) - clock_now()) / SECOND;
}

static int wake_the_rest(progress *done, uint64_t host_bytes, instant deadline) {
    const selection *chosen = done->chosen;
    double left = time_left(deadline);
    int status = await_host_room(chosen, host_bytes, left);
    while (status == 0 && done->woken < chosen->backing_count &&
           (status = wake_one(chosen->backings[done->woken], &done->queue, 0, left)) == 0)
        done->woken++;
    return status;
}

/* Gives 0 unless one that had room has failed. */
static int wake_what_fits(progress *done, instant deadline) {
    int status = 0;
    done->began = done->has_fetched ? done->began : clock_now();
    done->has_fetched = true;
    while (status == 0 && done->woken + 1 < done->chosen->backing_count) {
        backing *next = done->chosen->backings[done->woken];
        if (device_on_host(next->reservation->device))
            break;
        status = wake_one(next, &done->queue, FLAG_GRADUAL, time_left(deadline));
        done->woken += status == 0;
    }
    return status == -EBUSY || status == -ENOMEM ? 0 : status;
}

/* Any status but 0 undoes the wake. */
static int finish_wake(progress *done, int status) {
    const selection *chosen = done->chosen;
    status = reach_finish(&done->queue, status);
    for (size_t i = 0; i < done->woken; i++) {
        backing *each = chosen->backings[i];
        if (status < 0) {
            backing_unmap(each);
            continue;
        }
        if (each->reservation->on_sleep != CARPOOL_CONSTANT)
            backing_drop_saved(each);
        changes_drop(each);
    }
    for (size_t i = 0; i < chosen->member_count && status == 0; i++)
        reservation_set_asleep(chosen->members[i], false);
    if (status == 0)
        pins_resume(chosen->members, chosen->member_count);
    return status;
}

static void report_losses(const waking *job) {
    reservation *each = NULL;
    LIST_FOREACH(each, &job->group->members, member_link) {
        if (!each->lost || each->asleep || !tags_include(job->tags, each))
            continue;
        each->lost = false;
        for (const carpool_buffer *buffer = LIST_FIRST(&each->buffers); buffer && job->on_lost;
             buffer = LIST_NEXT(buffer, link))
            job->on_lost(&(carpool_buffer_info){each->address + buffer->offset, buffer->size,
                                                each->device->name, *each->tag ? each->tag : NULL},
                         job->context);
    }
}

/* The lesser of two, so that one slow swap does not make a rival wait many times as long. */
static instant usual(const instant costs[2]) {
    return MIN(costs[0], costs[1]);
}

static void count_turn(waking *job) {
    if (atomic_fetch_add_explicit(&job->group->turns, 1, memory_order_relaxed) == 0)
        job->group->busy_since = clock_now();
    job->busy_since = job->group->busy_since - (instant)job->call.reply.ranks_busy_for;
    job->swap_took = usual(job->group->sleeps_took) + usual(job->group->wakes_took);
    atomic_store_explicit(&job->group->takes_turns, true, memory_order_relaxed);
    atomic_store_explicit(&job->group->timeout, job->timeout, memory_order_relaxed);
}

static int ask(waking *job, const progress *done) {
    call *call = &job->call;
    selection rest = selection_slice(done->chosen, done->woken, done->chosen->backing_count);
    int status = selection_encode(&rest, &call->request_fds);
    if (status == 0 && (rest.backing_count || call->hold))
        status = session_attempt(call, job->timeout == 0 ? deadline_for_daemon(0) : job->deadline);
    fd_list_close(&call->request_fds);
    return status;
}

static int ask_and_begin(waking *job, progress *done) {
    call *call = &job->call;
    int status = ask(job, done);
    while (status == -EINPROGRESS && call->reply.flags & FLAG_GRADUAL) {
        if ((status = wake_what_fits(done, job->deadline)) < 0)
            fd_list_close(&call->reply_fds);
        status = status ?: session_await(call, job->deadline) ?: ask(job, done);
    }
    return status;
}

/* Under the group's lock. */
static int attempt(waking *job) {
    selection chosen;
    progress done = {.chosen = &chosen};
    call *call = &job->call;
    int status = select_members(job->group, job->tags, true, &chosen) ?: ask_and_begin(job, &done);
    bool refused = status < 0 && status == call->reply.status && !done.has_fetched;
    instant began = done.has_fetched ? done.began : clock_now();
    if (status == 0)
        status = wake_the_rest(&done, call->reply.host_bytes, job->deadline);
    status = finish_wake(&done, status);
    for (size_t i = 0; i < chosen.backing_count; i++) {
        job->crowded |= chosen.backings[i]->hold->crowded;
        chosen.backings[i]->hold->crowded = false;
    }
    if (status == 0 && chosen.backing_count) {
        note_cost(job->group->wakes_took, clock_now() - began);
        LOG(INFO, MEMORY, "%s of the group \"%s\" woke in %.1f ms", size_format(chosen.size).text,
            group_name(job->group), IN_MILLISECONDS(clock_now() - began));
    }
    if (status < 0 && !refused &&
        chosen.backing_count) /* the daemon has granted the memory, or yet may */
        selection_declare_asleep(job->group, &chosen);
    selection_clear(&chosen);
    if (status == 0 && call->hold)
        count_turn(job);
    if (status == 0 && !job->keeps_losses)
        report_losses(job);
    return status;
}

int group_wake(waking *job) {
    job->call.group = job->group;
    int status = 0;
    do {
        status = group_lock(job->group, job->deadline);
        if (status < 0)
            break;
        status = attempt(job);
        group_unlock(job->group);
    } while (status == -EINPROGRESS && (status = session_await(&job->call, job->deadline)) == 0);
    session_withdraw(&job->call);
    return status;
}

int carpool_group_wake(carpool_group *group, double timeout, const carpool_wake_options *given) {
    carpool_wake_options options;
    waking job = {group_or_default(group), {.request.operation = DAEMON_WAKE}, .timeout = timeout};
    int status = options_read(&options, sizeof options, given);
    if (status == 0)
        status = tags_check(options.tags);
    if (status == 0) {
        job.tags = options.tags;
        job.on_lost = options.on_lost;
        job.context = options.context;
        job.deadline = deadline_after(timeout);
        status = group_wake(&job);
    }
    return status < 0 ? group_fail(job.group, status, "wake", "") : 0;
}
