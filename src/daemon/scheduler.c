/* Reads the seats, asks the rule, and writes its answer back: whenever a seat rings, and when the
 * rule or a possible silence asks for it. */
#include "daemon/scheduler.h"

#include "base/error.h"
#include "base/text.h"

#include <sys/epoll.h>
#include <sys/timerfd.h>

#define SWAP(word, value) atomic_exchange_explicit(&(word), value, memory_order_relaxed)

int scheduler_set_up(state *state) {
    state->seat_events = epoll_create1(EPOLL_CLOEXEC);
    state->seat_timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    state->seat_alarm = NEVER;
    if (epoll_ctl(state->seat_events, EPOLL_CTL_ADD, state->seat_timer,
                  &(struct epoll_event){.events = EPOLLIN}))
        return fail_errno("cannot make the scheduler's timer");
    return 0;
}

static bool is_silent(const passenger *passenger, instant now) {
    return READ(passenger->seat->beats) == passenger->beats &&
           now - passenger->heard >= SEAT_SILENCE;
}

static void read_seat(passenger *passenger, instant now) {
    uint32_t beats = READ(passenger->seat->beats);
    if (beats != passenger->beats)
        passenger->heard = now;
    passenger->beats = beats;
    if (!READ(passenger->seat->busy) || is_silent(passenger, now))
        return;
    passenger->party->rider.busy = true;
    passenger->party->rider.running |= READ(passenger->seat->running) != 0;
    passenger->vehicle->due = MIN(passenger->vehicle->due, now + SEAT_SILENCE / 2);
}

static void write_seat(const passenger *passenger) {
    const rider *rider = &passenger->party->rider;
    seat *seat = passenger->seat;
    SWAP(seat->priority, rider->priority);
    atomic_store_explicit(&seat->has_quota, passenger_has_quota(passenger), memory_order_seq_cst);
    atomic_fetch_add_explicit(&seat->answers, 1, memory_order_relaxed);
    bool changed = SWAP(seat->mode, rider->mode) != rider->mode;
    changed |= SWAP(seat->open, rider->open) != rider->open;
    if (changed)
        word_ring(&seat->rings);
}

static void decide(vehicle *vehicle, instant now) {
    size_t count = 0;
    party *party = NULL;
    LIST_FOREACH(party, &vehicle->parties, link) {
        rider *rider = vehicle->riders[count++] = &party->rider;
        rider->priority = party->job->priority;
        rider->share = party->job->share;
        rider->max_share = party->job->max_share;
        rider->busy = rider->running = false;
    }
    vehicle->due = NEVER;
    passenger *each = NULL;
    LIST_FOREACH(each, &vehicle->passengers, link)
        read_seat(each, now);
    instant next = rule_decide(vehicle->riders, count, now);
    vehicle->due = MIN(vehicle->due, next);
    LIST_FOREACH(each, &vehicle->passengers, link)
        write_seat(each);
}

/* The timer is only ever brought forward, which spares most decisions a system call. */
static void decide_what_is_due(state *state, bool all) {
    instant now = clock_now(), next = NEVER;
    vehicle *each = NULL;
    LIST_FOREACH(each, &state->vehicles, link) {
        if (all || each->due <= now)
            decide(each, now);
        next = MIN(next, each->due);
    }
    if (next >= state->seat_alarm && state->seat_alarm > now)
        return;
    struct itimerspec alarm = {.it_value = {next / SECOND, next % SECOND}};
    timerfd_settime(state->seat_timer, TFD_TIMER_ABSTIME,
                    next == NEVER ? &(struct itimerspec){0} : &alarm, NULL);
    state->seat_alarm = next;
}

void scheduler_review(state *state) {
    decide_what_is_due(state, true);
}

void scheduler_run(state *state) {
    struct epoll_event events[64];
    int count = epoll_wait(state->seat_events, events, COUNT_OF(events), 0);
    for (int i = 0; i < count; i++) {
        passenger *passenger = events[i].data.ptr;
        if (!passenger)
            continue;
        char rings[256];
        ssize_t size = socket_receive(passenger->bell, rings, sizeof rings, NULL);
        passenger->vehicle->due = 0;
        if (size <= 0 && size != -EAGAIN)
            passenger_destroy(passenger);
    }
    decide_what_is_due(state, false);
}

static tenant_state state_of(const passenger *passenger) {
    const seat *seat = passenger->seat;
    if (!READ(seat->busy))
        return STATE_IDLE;
    if (is_silent(passenger, clock_now()))
        return STATE_SILENT;
    return READ(seat->open) ? STATE_RUNNING : STATE_HELD;
}

void scheduler_describe(const tenant *tenant, tenant_record *record) {
    record->state = record->asleep ? STATE_ASLEEP : STATE_IDLE;
    const passenger *each = NULL;
    LIST_FOREACH(each, &tenant->passengers, tenant_link) {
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
