#include "daemon/rule.h"

#include "base/util.h"
#include "protocol/daemon_protocol.h"

#include <stdlib.h>

/* Riders of one priority. */
typedef struct rank {
    rider **first, **end;
} rank;

#define EACH(rider, rank)                                                                          \
    for (struct rider **at = (rank).first, *(rider); at < (rank).end && ((rider) = *at); at++)

static double weight_of(const rider *rider) {
    return rider->share ? rider->share : 1;
}

static bool is_capped(const rider *rider) {
    return rider->max_share && rider->max_share < MAX_SHARE;
}

static double cap_of(const rider *rider) {
    return (double)rider->max_share / MAX_SHARE;
}

/* The deficit that its part of a period runs up. */
static double burst_of(const rider *rider) {
    return CAP_PERIOD * cap_of(rider) * (1 - cap_of(rider));
}

static bool contends(const rider *rider) {
    return rider->busy && !rider->exhausted;
}

/* Up to a burst of unused time is kept, so that a late decision costs the job nothing. */
static void charge(rider *rider, instant now) {
    double passed = rider->decided ? (double)(now - rider->decided) : 0;
    double used = rider->occupies ? passed : 0;
    rider->decided = now;
    rider->lead += used / weight_of(rider);
    rider->deficit = is_capped(rider)
                         ? MAX(rider->deficit + used - passed * cap_of(rider), -burst_of(rider))
                         : 0;
    rider->exhausted =
        is_capped(rider) && rider->deficit > (rider->exhausted ? 0 : burst_of(rider));
}

static instant when_cap_turns(const rider *rider, instant now) {
    if (!is_capped(rider) || (!rider->exhausted && !rider->occupies))
        return NEVER;
    double wait = rider->exhausted ? rider->deficit / cap_of(rider)
                                   : (burst_of(rider) - rider->deficit) / (1 - cap_of(rider));
    return now + (instant)MIN(wait, 3600.0 * SECOND) + MICROSECOND;
}

static void set_open(rider *rider, bool open, instant now) {
    if (rider->open != open)
        rider->changed = now;
    rider->open = open;
}

static bool has_shares(rank rank) {
    bool any = false;
    EACH(rider, rank)
        any |= rider->share != 0;
    return any && rank.end - rank.first > 1;
}

/* By those that contended until now, so that one that was idle is owed at most two quanta. */
static void level_leads(rank rank) {
    const rider *least = NULL;
    EACH(rider, rank)
        if (rider->contended && (!least || rider->lead < least->lead))
            least = rider;
    double base = least ? least->lead : 0;
    EACH(rider, rank)
        rider->lead = MAX(rider->lead - base, -2.0 * QUANTUM / weight_of(rider));
}

static rider *choose_holder(rank rank, instant now) {
    rider *least = NULL, *holder = NULL;
    level_leads(rank);
    EACH(rider, rank) {
        if (contends(rider) && (!least || rider->lead < least->lead))
            least = rider;
        if (contends(rider) && rider->holds && rider->open && now < rider->changed + QUANTUM)
            holder = rider;
    }
    return holder ? holder : least;
}

/* The holder starts once the one before has left the device, or both would be charged for it. */
static instant take_turns(rank rank, instant now) {
    rider *holder = choose_holder(rank, now);
    instant clear_at = 0;
    size_t contenders = 0;
    EACH(rider, rank) {
        contenders += contends(rider);
        if (rider == holder)
            continue;
        rider->holds = false;
        set_open(rider, !holder && !rider->exhausted, now);
        if (rider->running)
            clear_at = MAX(clear_at, rider->changed + DRAIN_PATIENCE);
    }
    if (!holder)
        return NEVER;
    if (!holder->holds || now >= holder->changed + QUANTUM)
        holder->changed = now;
    holder->holds = true;
    set_open(holder, holder->open || now >= clear_at, now);
    return !holder->open ? clear_at : contenders > 1 ? holder->changed + QUANTUM : NEVER;
}

static instant decide_rank(rank rank, bool outranked, instant now) {
    bool shares = has_shares(rank);
    if (shares && !outranked)
        return take_turns(rank, now);
    EACH(rider, rank) {
        rider->holds = false;
        rider->lead = shares ? rider->lead : 0;
        set_open(rider, !outranked && !rider->exhausted, now);
    }
    return NEVER;
}

static int compare_priorities(const void *left, const void *right) {
    int32_t a = (*(rider *const *)left)->priority, b = (*(rider *const *)right)->priority;
    return (a < b) - (a > b);
}

instant rule_decide(rider **riders, size_t count, instant now) {
    qsort(riders, count, sizeof(rider *), compare_priorities);
    for (size_t i = 0; i < count; i++)
        charge(riders[i], now);
    instant next = NEVER;
    bool outranked = false;
    for (rank rank = {riders, riders}; rank.first < riders + count; rank.first = rank.end) {
        while (rank.end < riders + count && (*rank.end)->priority == (*rank.first)->priority)
            rank.end++;
        instant turn_ends = decide_rank(rank, outranked, now);
        next = MIN(next, turn_ends);
        bool gated = rank.first > riders || has_shares(rank);
        EACH(rider, rank) {
            rider->mode = gated || is_capped(rider)   ? SEAT_GATED
                          : rank.end < riders + count ? SEAT_WATCHED
                                                      : SEAT_ALONE;
            bool overstays = rider->running && now < rider->changed + LONGEST_CHARGE;
            rider->occupies = rider->busy && (rider->open || overstays);
            outranked |= rider->contended = contends(rider);
            next = MIN(next, when_cap_turns(rider, now));
        }
    }
    return next;
}
