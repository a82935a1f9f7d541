/* The requests that wait. Each asks again when its alarm hangs up. */
#include "base/error.h"
#include "base/fork.h"
#include "base/text.h"
#include "daemon/accounts/elastic.h"
#include "daemon/accounts/wanted.h"
#include "daemon/admission/plan.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define MAX_WAITERS_OF_A_TENANT 4096

static waiter *find(const exchange *exchange) {
    waiter *each = TAILQ_FIRST(&exchange->admission->waiters);
    while (each && (each->claim.group->tenant != exchange->tenant ||
                    each->wait_id != exchange->request.wait_id))
        each = TAILQ_NEXT(each, link);
    return each;
}

static uint64_t outer_of(const tenant *tenant, uint64_t label) {
    const tenant_group *group = NULL;
    const tenant_hold *turn = NULL;
    LIST_FOREACH(group, &tenant->groups, link)
        LIST_FOREACH(turn, &group->turns, link)
            if (turn->label == label)
                return turn->outer;
    return 0;
}

bool queue_unask(accounts *accounts, instant since) {
    bool had_ceilings = ceilings_lift(accounts, since);
    return wanted_unmark_all(accounts, since) || had_ceilings;
}

void claim_begin(const exchange *exchange, claim *claim, instant now) {
    const daemon_request *request = &exchange->request;
    const waiter *earlier = find(exchange);
    bool enters = request->operation == DAEMON_TURN;
    *claim = (struct claim){.admission = exchange->admission,
                            .group = exchange->group,
                            .mark = ++exchange->tenant->accounts->last_mark,
                            .outers = {request->outer},
                            /* An entry that is awaited does not block its thread. */
                            .thread = enters && (request->flags & FLAG_WAIT) ? 0 : request->thread,
                            .blocks_process = request->flags & FLAG_BLOCKS_PROCESS,
                            .gave_way = request->flags & FLAG_GAVE_WAY,
                            .enters = enters,
                            .since = earlier ? earlier->claim.since : now};
    if (earlier) { /* room that has been made for it in one pool must last until it has it all */
        claim->short_pools = earlier->claim.short_pools;
        claim->short_for_job = earlier->claim.short_for_job;
        claim->short_for_user = earlier->claim.short_for_user;
        claim->short_for_listener = earlier->claim.short_for_listener;
        queue_unask(exchange->tenant->accounts, claim->since);
    }
    for (size_t i = 1; i < MAX_NESTING && claim->outers[i - 1]; i++)
        claim->outers[i] = outer_of(exchange->tenant, claim->outers[i - 1]);
    const tenant_group *each = NULL;
    LIST_FOREACH(each, &exchange->tenant->groups, link)
        claim->inside |= claim_is_inside(claim, each);
}

static int enqueue(exchange *exchange, waiter **added) {
    struct waiter_list *waiters = &exchange->admission->waiters;
    size_t count = 0;
    const waiter *each = NULL;
    TAILQ_FOREACH(each, waiters, link)
        count += each->claim.group->tenant == exchange->tenant;
    if (count >= MAX_WAITERS_OF_A_TENANT)
        return fail(EMFILE, "this process has %d requests waiting", MAX_WAITERS_OF_A_TENANT);
    int status = tenant_check_usage(exchange->tenant, (usage){.files = 1});
    if (status < 0)
        return status;
    waiter *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    *fresh = (waiter){.wait_id = exchange->request.wait_id, .alarm = -1};
    TAILQ_INSERT_TAIL(waiters, fresh, link);
    exchange->tenant->usage->files++;
    *added = fresh;
    return 0;
}

/* A waiter has a reference to its group. `by` is 1 or -1. */
static void count_waiter(tenant_group *group, int by) {
    if (!group)
        return;
    instant now = clock_now();
    group->waited += group->waiters ? now - group->waiting_since : 0;
    group->waiting_since = now;
    group->waiters += by;
    if (by > 0)
        group->references++;
    else
        group_drop(group);
}

int queue_wait(exchange *exchange, const claim *claim, waiter *behind) {
    queue_review(exchange->admission); /* what it has itself changed is no reason to ask again */
    waiter *waiter = find(exchange);
    int ends[2], status = waiter ? 0 : enqueue(exchange, &waiter);
    if (status != 0)
        return status;
    count_waiter(claim->group, 1);
    count_waiter(waiter->claim.group, -1);
    waiter->claim = *claim;
    waiter->heard = clock_now();
    waiter->behind = behind;
    text_copy(waiter->reason, sizeof waiter->reason, behind ? behind->reason : carpool_error());
    if (behind) { /* so that later rivals queue behind this one in turn */
        waiter->claim.short_pools |= behind->claim.short_pools & group_pools(claim->group);
        waiter->claim.stalled_at = behind->claim.stalled_at;
    }
    fd_close(&waiter->alarm);
    if (pipe2(ends, O_CLOEXEC))
        return fail_errno("in the daemon");
    waiter->alarm = ends[1];
    fd_list_add(&exchange->reply_fds, ends[0]);
    return -EINPROGRESS;
}

int queue_await_recovery(exchange *exchange) {
    if (explain_recovery(exchange->tenant->accounts) == 0)
        return 0;
    claim claim;
    claim_begin(exchange, &claim, clock_now());
    return queue_wait(exchange, &claim, NULL);
}

static void dequeue(admission *admission, waiter *leaving) {
    waiter *each = NULL;
    TAILQ_FOREACH(each, &admission->waiters, link) {
        // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it does not follow TAILQ_REMOVE
        if (each->behind == leaving || each->claim.group == leaving->claim.group)
            fd_close(&each->alarm);
        if (each->behind == leaving)
            each->behind = NULL;
    }
    TAILQ_REMOVE(&admission->waiters, leaving, link);
    if (queue_unask(admission->accounts, leaving->claim.since)) /* others may want the same */
        admission->accounts->ledger.room_changed = true;
    leaving->claim.group->tenant->usage->files--;
    count_waiter(leaving->claim.group, -1);
    free(leaving);
}

void queue_withdraw(const exchange *exchange) {
    waiter *waiter = find(exchange);
    if (waiter)
        dequeue(exchange->admission, waiter);
}

void queue_forget_tenant(admission *admission, const tenant *tenant) {
    for (waiter *each = TAILQ_FIRST(&admission->waiters), *next = NULL; each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (each->claim.group->tenant == tenant)
            dequeue(admission, each);
    }
}

/* A process that is stopped while it waits must not keep others' buffers small. */
static void lift_stale_ceilings(admission *admission) {
    waiter *each = NULL;
    TAILQ_FOREACH(each, &admission->waiters, link) {
        if (!each->claim.gathers || !waiter_is_silent(each, clock_now()))
            continue;
        each->claim.gathers = false;
        ceilings_lift(admission->accounts, each->claim.since);
    }
}

void queue_review(admission *admission) {
    ledger *ledger = &admission->accounts->ledger;
    lift_stale_ceilings(admission);
    for (waiter *each = TAILQ_FIRST(&admission->waiters);
         each && (ledger->room_changed || ledger->all_changed); each = TAILQ_NEXT(each, link))
        if (ledger->all_changed || !each->behind)
            fd_close(&each->alarm);
    ledger->room_changed = ledger->all_changed = false;
}
