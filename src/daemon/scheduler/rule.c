#include "daemon/scheduler/rule.h"

#include "base/util.h"
#include "protocol/daemon_protocol.h"

#include <stdlib.h>

/* Jobs of one priority. */
typedef struct rank {
    rule_job **first, **end;
} rank;

#define EACH(job, rank)                                                                            \
    for (struct rule_job **at = (rank).first, *(job); at < (rank).end && ((job) = *at); at++)

static double weight_of(const rule_job *job) {
    return job->share ? job->share : 1;
}

static bool is_capped(const rule_job *job) {
    return job->max_share && job->max_share < MAX_SHARE;
}

static double cap_of(const rule_job *job) {
    return (double)job->max_share / MAX_SHARE;
}

/* The deficit that its part of a period runs up. */
static double burst_of(const rule_job *job) {
    return CAP_PERIOD * cap_of(job) * (1 - cap_of(job));
}

static bool contends(const rule_job *job) {
    return job->busy && !job->exhausted;
}

/* Up to a burst of unused time is kept, so that a late decision costs the job nothing. */
static void charge(rule_job *job, instant now) {
    double passed = job->decided ? (double)(now - job->decided) : 0;
    double used = job->occupies ? passed : 0;
    job->decided = now;
    job->lead += used / weight_of(job);
    job->deficit =
        is_capped(job) ? MAX(job->deficit + used - passed * cap_of(job), -burst_of(job)) : 0;
    job->exhausted = is_capped(job) && job->deficit > (job->exhausted ? 0 : burst_of(job));
}

static instant when_cap_changes(const rule_job *job, instant now) {
    if (!is_capped(job) || (!job->exhausted && !job->occupies))
        return NEVER;
    double wait = job->exhausted ? job->deficit / cap_of(job)
                                 : (burst_of(job) - job->deficit) / (1 - cap_of(job));
    return now + (instant)MIN(wait, 3600.0 * SECOND) + MICROSECOND;
}

static void set_open(rule_job *job, bool open, instant now) {
    if (job->open != open)
        job->changed = now;
    job->open = open;
}

static bool has_shares(rank rank) {
    bool any = false;
    EACH(job, rank)
        any |= job->share != 0;
    return any && rank.end - rank.first > 1;
}

/* By those that contended until now, so that one that was idle is owed at most two quanta. */
static void level_leads(rank rank) {
    const rule_job *least = NULL;
    EACH(job, rank)
        if (job->contended && (!least || job->lead < least->lead))
            least = job;
    double base = least ? least->lead : 0;
    EACH(job, rank)
        job->lead = MAX(job->lead - base, -2.0 * QUANTUM / weight_of(job));
}

static rule_job *choose_holder(rank rank, instant now) {
    rule_job *least = NULL, *holder = NULL;
    level_leads(rank);
    EACH(job, rank) {
        if (contends(job) && (!least || job->lead < least->lead))
            least = job;
        if (contends(job) && job->holds && job->open && now < job->changed + QUANTUM)
            holder = job;
    }
    return holder ? holder : least;
}

/* The holder starts once the one before has left the device, or both would be charged for it. */
static instant share_out(rank rank, instant now) {
    rule_job *holder = choose_holder(rank, now);
    instant clear_at = 0;
    size_t contenders = 0;
    EACH(job, rank) {
        contenders += contends(job);
        if (job == holder)
            continue;
        job->holds = false;
        set_open(job, !holder && !job->exhausted, now);
        if (job->running)
            clear_at = MAX(clear_at, job->changed + DRAIN_TIMEOUT);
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
        return share_out(rank, now);
    EACH(job, rank) {
        job->holds = false;
        job->lead = shares ? job->lead : 0;
        set_open(job, !outranked && !job->exhausted, now);
    }
    return NEVER;
}

static int compare_priorities(const void *left, const void *right) {
    int32_t a = (*(rule_job *const *)left)->priority, b = (*(rule_job *const *)right)->priority;
    return (a < b) - (a > b);
}

instant rule_decide(rule_job **jobs, size_t count, instant now) {
    qsort(jobs, count, sizeof(rule_job *), compare_priorities);
    rule_job **busy_end = jobs; /* past the last that is busy */
    for (size_t i = 0; i < count; i++) {
        charge(jobs[i], now);
        busy_end = jobs[i]->busy ? &jobs[i + 1] : busy_end;
    }
    instant next = NEVER;
    bool outranked = false;
    for (rank rank = {jobs, jobs}; rank.first < jobs + count; rank.first = rank.end) {
        while (rank.end < jobs + count && (*rank.end)->priority == (*rank.first)->priority)
            rank.end++;
        instant quantum_ends = decide_rank(rank, outranked, now);
        next = MIN(next, quantum_ends);
        bool gated = rank.first > jobs || has_shares(rank);
        EACH(job, rank) {
            job->rivals_idle = rank.end >= busy_end;
            job->mode = gated || is_capped(job)   ? SEAT_GATED
                        : rank.end < jobs + count ? SEAT_WATCHED
                                                  : SEAT_ALONE;
            bool overstays = job->running && now < job->changed + LONGEST_CHARGE;
            job->occupies = job->busy && (job->open || overstays);
            outranked |= job->contended = contends(job);
            next = MIN(next, when_cap_changes(job, now));
        }
    }
    return next;
}
