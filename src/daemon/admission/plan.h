/* Deciding on a claim. This is a function of the accounts, the waiters and the given time alone. It
 * makes no system call, and changes only the claim's own notes and scratch marks. */
#pragma once

#include "daemon/admission/admission.h"

#include <stdlib.h>

/* One bound that a claim would exceed. */
typedef struct limit {
    pool *pool;
    const account *account; /* NULL for the pool's own size */
    uint64_t capacity, used, lack;
    const claim *control_group; /* if not NULL, the bound is that of this claim's control group */
} limit;

typedef struct step {
    enum step_kind {
        STEP_TRIM,     /* order the tenant to give back its spares */
        STEP_EVICT,    /* the extent, which is dormant */
        STEP_SHRINK,   /* give the elastic buffer a ceiling */
        STEP_CHECK,    /* ask the group whether it could sleep */
        STEP_SLEEP,    /* order the group to */
        STEP_WANT,     /* tell the group, and its ranks, that their turn is wanted */
        STEP_LET_JOIN, /* let entries, its ranks' too, join the group's turn while its oldest one
                          lasts */
    } kind;
    union {
        tenant *tenant;
        extent *extent;
        tenant_group *group;
        struct elastic *elastic;
    };
    urgency urgency;
    uint64_t ceiling;
    waiter *passed; /* by those that join a rank's turn; may be NULL */
} step;

/* What a claim waits for. */
typedef struct obstacle {
    enum obstacle_kind {
        OBSTACLE_NONE,
        OBSTACLE_ASKED,
        OBSTACLE_SILENT,
        OBSTACLE_OBEYING,
        OBSTACLE_IN_TURN,
        OBSTACLE_ABSENT,
        OBSTACLE_SHRINKING,
        OBSTACLE_NOT_SHRINKING,
    } kind;
    const tenant *tenant;
    const tenant_group *group; /* may be NULL */
} obstacle;

/* Take the steps whatever the verdict, and then free them. */
typedef struct plan {
    enum verdict {
        VERDICT_GRANT,
        VERDICT_PLAN_AGAIN,    /* the steps make room at once */
        VERDICT_WAIT,          /* behind the rival, or if that is NULL for the obstacle */
        VERDICT_REFUSE,        /* since the limit cannot be met */
        VERDICT_REFUSE_GROWTH, /* since the rival has asked the group to shrink */
    } verdict;
    instant now;
    waiter *rival;
    obstacle obstacle;
    limit limit;
    step *steps;
    size_t step_count, step_capacity;
    bool may_begin;     /* it waits only for groups that are leaving: see FLAG_GRADUAL */
    bool out_of_memory; /* so the plan is not whole */
} plan;

static inline void plan_add(plan *plan, step step) {
    if (plan->step_count == plan->step_capacity) {
        size_t capacity = 2 * plan->step_capacity + 8;
        struct step *grown = reallocarray(plan->steps, capacity, sizeof *grown);
        plan->out_of_memory |= !grown;
        if (!grown)
            return;
        plan->steps = grown;
        plan->step_capacity = capacity;
    }
    plan->steps[plan->step_count++] = step;
}

/* room.c. `full` is NULL, or a pool that has room although its card has just had none. */
plan plan_make(claim *claim, pool *full, instant now);

/* limits.c. Finds the next limit that the claim exceeds, from `*index` on. */
bool claim_next_limit(const claim *claim, size_t *index, limit *found);
bool claim_has_room(const claim *claim);
bool limit_is_paid_by(const limit *limit, payers payers);
bool limit_covers(const limit *limit, const extent *extent);

/* precedence.c. For a claim that enters a turn: the waiter that it must let go first, or NULL. It
 * gives `joining` a group if the claim needs that STEP_LET_JOIN to go on. */
waiter *claim_find_rival(const claim *claim, bool has_room, instant now, step *joining);

/* For a claim that grows: a waiter with a better right to the room that it is gathering, or NULL.
 */
waiter *claim_find_gatherer(const claim *claim, instant now);

/* Whether a claim is enclosed by one of the group's turns. */
bool claim_is_inside(const claim *claim, const tenant_group *group);

bool waiter_is_silent(const waiter *waiter, instant now);

/* The scheduler's order: positive if `a` is the more important. */
int group_compare_priority(const tenant_group *a, const tenant_group *b);

/* A bit for each pool. A group that has nothing yet may be about to allocate anywhere. */
uint64_t group_pools(const tenant_group *group);

/* explain.c. These word a wait, giving -EINPROGRESS; and a refusal, giving -ENOMEM. */
int explain_wait(const plan *plan);
int explain_refusal(const claim *claim, const limit *limit);
int explain_refusal_for(const waiter *rival);
