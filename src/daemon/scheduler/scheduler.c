/* Reads the seats, asks the rule, and writes its answer back: whenever a seat rings, and when the
 * rule or a possible silence asks for it. */
#include "daemon/scheduler/scheduler.h"

#include "base/error.h"
#include "base/text.h"

#include <sys/epoll.h>
#include <sys/timerfd.h>

#define SWAP(word, value) atomic_exchange_explicit(&(word), value, memory_order_relaxed)

int scheduler_set_up(scheduler *scheduler) {
    scheduler->events = epoll_create1(EPOLL_CLOEXEC);
    scheduler->timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    scheduler->alarm = NEVER;
    if (epoll_ctl(scheduler->events, EPOLL_CTL_ADD, scheduler->timer,
                  &(struct epoll_event){.events = EPOLLIN}))
        return fail_errno("cannot make the scheduler's timer");
    return 0;
}

static bool is_silent(const scheduled_process *process, instant now) {
    return READ(process->seat->beats) == process->beats && now - process->heard >= SEAT_SILENCE;
}

static void read_seat(scheduled_process *process, instant now) {
    uint32_t beats = READ(process->seat->beats);
    if (beats != process->beats)
        process->heard = now;
    process->beats = beats;
    if (!READ(process->seat->busy) || is_silent(process, now))
        return;
    process->job->rule.busy = true;
    process->job->rule.running |= READ(process->seat->running) != 0;
    process->device->due = MIN(process->device->due, now + SEAT_SILENCE / 2);
}

static void write_seat(const scheduled_process *process) {
    const rule_job *rule = &process->job->rule;
    seat *seat = process->seat;
    SWAP(seat->priority, rule->priority);
    atomic_store_explicit(&seat->has_quota, process_has_quota(process), memory_order_seq_cst);
    atomic_fetch_add_explicit(&seat->answers, 1, memory_order_relaxed);
    bool changed = SWAP(seat->mode, rule->mode) != rule->mode;
    SWAP(seat->rivals_idle, rule->rivals_idle);
    changed |= SWAP(seat->open, rule->open) != rule->open;
    if (changed)
        word_ring(&seat->rings);
}

static void decide(scheduled_device *device, instant now) {
    size_t count = 0;
    scheduled_job *job = NULL;
    LIST_FOREACH(job, &device->jobs, link) {
        rule_job *rule = device->rule_jobs[count++] = &job->rule;
        rule->priority = job->job->priority;
        rule->share = job->job->share;
        rule->max_share = job->job->max_share;
        rule->busy = rule->running = false;
    }
    device->due = NEVER;
    scheduled_process *each = NULL;
    LIST_FOREACH(each, &device->processes, link)
        read_seat(each, now);
    instant next = rule_decide(device->rule_jobs, count, now);
    device->due = MIN(device->due, next);
    LIST_FOREACH(each, &device->processes, link)
        write_seat(each);
}

/* The timer is only ever brought forward, which spares most decisions a system call. */
static void decide_what_is_due(scheduler *scheduler, bool all) {
    instant now = clock_now(), next = NEVER;
    scheduled_device *each = NULL;
    LIST_FOREACH(each, &scheduler->devices, link) {
        if (all || each->due <= now)
            decide(each, now);
        next = MIN(next, each->due);
    }
    if (next >= scheduler->alarm && scheduler->alarm > now)
        return;
    struct itimerspec alarm = {.it_value = {next / SECOND, next % SECOND}};
    timerfd_settime(scheduler->timer, TFD_TIMER_ABSTIME,
                    next == NEVER ? &(struct itimerspec){0} : &alarm, NULL);
    scheduler->alarm = next;
}

void scheduler_review(scheduler *scheduler) {
    decide_what_is_due(scheduler, true);
}

void scheduler_run(scheduler *scheduler) {
    struct epoll_event events[64];
    int count = epoll_wait(scheduler->events, events, COUNT_OF(events), 0);
    for (int i = 0; i < count; i++) {
        scheduled_process *process = events[i].data.ptr;
        if (!process)
            continue;
        char rings[256];
        ssize_t size = socket_receive(process->bell, rings, sizeof rings, NULL);
        process->device->due = 0;
        if (size <= 0 && size != -EAGAIN)
            seat_release(process);
    }
    decide_what_is_due(scheduler, false);
}

static tenant_state state_of(const scheduled_process *process) {
    const seat *seat = process->seat;
    if (!READ(seat->busy))
        return STATE_IDLE;
    if (is_silent(process, clock_now()))
        return STATE_SILENT;
    return READ(seat->open) ? STATE_RUNNING : STATE_HELD;
}

void scheduler_describe(const tenant *tenant, tenant_record *record) {
    record->state = record->asleep ? STATE_ASLEEP : STATE_IDLE;
    const scheduled_process *each = NULL;
    LIST_FOREACH(each, &tenant->seats, tenant_link) {
        const seat *seat = each->seat;
        uint32_t level = READ(seat->level), state = state_of(each);
        record->state = MAX(record->state, state);
        record->time += READ(seat->time);
        record->preemptions += READ(seat->preemptions);
        record->resident += READ(seat->allocated);
        if (!level || (record->level && record->level <= level))
            continue;
        record->level = level;
        text_format(record->reason, sizeof record->reason, "%.*s", REASON_CAPACITY, seat->reason);
        text_make_printable(record->reason);
    }
}
