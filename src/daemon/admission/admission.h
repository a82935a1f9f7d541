/* Admission: which requests for memory and for turns are granted, and which wait. plan.h decides,
 * and admit.c carries the plan out. */
#pragma once

#include "daemon/exchange.h"

/* A waiter that has not asked for this long is passed by, and an order lapses. */
#define SILENCE (8 * MILLISECOND * ASK_AGAIN_MILLISECONDS)

#define MAX_NESTING 16

/* What a request needs, and on whose behalf. */
typedef struct claim {
    const struct admission *admission;
    tenant_group *group;
    uint64_t need[MAX_DEVICES];           /* bytes, by pool */
    uint64_t mark;                        /* on the extents that it needs */
    uint64_t outers[MAX_NESTING], thread; /* the labels of enclosing turns, and then zeros */
    bool blocks_process;
    bool gave_way; /* see FLAG_GAVE_WAY */
    bool enters;   /* a turn */
    bool inside;   /* a turn, which cannot end while it waits */
    instant since;

    /* For DAEMON_RESIZE. Past its minimum it `grows`, and its group's part would then be `part`. */
    bool resizes, grows;
    bool spares_groups; /* see FLAG_NO_SLEEP */
    uint64_t part;

    bool spares_ranks; /* its group's, since they all fit at once and may be waiting for it */

    /* For DAEMON_MAKE_ROOM: what the host lacks, and in which control group; "" is the machine. */
    uint64_t host_lack;
    char control_group[CONTROL_GROUP_CAPACITY];

    /* The pools that lack room, a bit each; and those in which only a quota does. */
    uint64_t short_pools, short_for_job, short_for_user, short_for_listener;
    bool short_of_several; /* limits */
    instant stalled_at;    /* when it was last found to need a turn to end */
    bool gathers;          /* others have been asked to give it memory */
    uint64_t sleeps_job;   /* for 'carpool sleep': the job's id, which is only compared */
} claim;

static inline bool claim_may_evict(const claim *claim) {
    return (claim->enters || claim->inside) && !claim->spares_groups;
}

typedef struct waiter {
    TAILQ_ENTRY(waiter) link;
    uint64_t wait_id;
    claim claim;
    instant heard;
    int alarm;                  /* closing it wakes the tenant */
    struct waiter *behind;      /* if not NULL, only that one's leaving can help */
    char reason[NAME_CAPACITY]; /* what it, or the first in its line, waits for */
    unsigned times_passed;      /* by ranks that began a new round; see precedence.c */
    bool stuck;                 /* a scratch mark for room.c */
} waiter;

typedef struct admission {
    accounts *accounts;
    const struct scheduler *scheduler;       /* for what intercepted programs have allocated */
    TAILQ_HEAD(waiter_list, waiter) waiters; /* in the order of arrival */
} admission;

/* Makes all of the extents resident, at the tenant's expense, or none. It may queue the request.
 * The caller then gives them holds that are awake. */
int admission_admit(exchange *exchange, extent **extents, size_t count);
int serve_make_room(exchange *exchange);

/* Gives 0 if an elastic buffer that is awake may have the request's size, and adds the slack to
 * `size` if it may have that too. It may queue the request. */
int admission_resize(exchange *exchange, const struct elastic *buffer, uint64_t *size);

/* Starts a claim for the request, which keeps its place if it has asked before. */
void claim_begin(const exchange *exchange, claim *claim, instant now);

/* Gives -EINPROGRESS, keeping the thread's message as the reason. `behind` may be NULL. */
int queue_wait(exchange *exchange, const claim *claim, waiter *behind);

/* Queues the request while explain_recovery() says to. */
int queue_await_recovery(exchange *exchange);

void queue_withdraw(const exchange *exchange);
/* Takes back what a claim has asked of turns and of elastic buffers. Gives whether there was any.
 */
bool queue_unask(accounts *accounts, instant since);
void queue_forget_tenant(admission *admission, const tenant *tenant);

/* Has waiters ask again, if the ledger says that something has changed for them. */
void queue_review(admission *admission);
