/* Acting on a job from outside: its settings, and putting it to sleep or waking it. */
#include "base/error.h"
#include "daemon/accounts/wanted.h"
#include "daemon/admission/orders.h"
#include "daemon/requests/request.h"

int serve_set(exchange *exchange) {
    const daemon_request *request = &exchange->request;
    accounts *accounts = exchange->tenant->accounts;
    job *job = NULL;
    pool *pool = NULL;
    int status = job_find(exchange->tenant, request->job, &job);
    if (status == 0 && *request->device)
        status = ledger_find_pool(&accounts->ledger, request->device, &pool);
    if (status == 0 && request->quota_unit > QUOTA_BILLIONTHS)
        status = fail(EINVAL, "the quota has an unknown unit");
    if (status == 0 && MAX(request->job_share, request->job_max_share) > MAX_SHARE)
        status = fail(EINVAL, "a share is out of range");
    int32_t ceiling = accounts->listeners[exchange->tenant->who.listener].max_priority;
    if (status == 0 && (request->flags & FLAG_PRIORITY) && request->job_priority > ceiling)
        status = fail(EACCES, "this socket of the daemon allows a priority of at most %d", ceiling);
    if (status != 0)
        return status;
    if (request->flags & FLAG_PRIORITY)
        job->priority = request->job_priority;
    if (request->flags & FLAG_SHARE)
        job->share = request->job_share;
    if (request->flags & FLAG_MAX_SHARE)
        job->max_share = request->job_max_share;
    job->described |= (request->flags & FLAG_DESCRIBED) != 0;
    if (request->quota_unit != QUOTA_UNSET)
        account_set_quota(job->payers.job, pool, (quota){request->quota_unit, request->quota});
    tenant *each = NULL;
    LIST_FOREACH(each, &job->tenants, job_link) { /* or spares would be reused past a lower quota */
        each->trim = (order){0}; /* one that is under way may miss the newest spares */
        order_trim(each, clock_now());
    }
    accounts->configured_jobs += !job->configured;
    job->configured = true;
    job_changed(accounts, job);
    accounts->ledger.all_changed = true;
    scheduler_review(exchange->scheduler);
    return 0;
}

static bool has_work(const tenant_group *group, order_kind kind) {
    const tenant_hold *hold = NULL;
    LIST_FOREACH(hold, &group->holds, link)
        if (hold_can_sleep(hold) && hold->asleep == (kind == ORDER_WAKE))
            return true;
    return false;
}

/* Gives 0 once the group has obeyed. A group that slept and has woken for a turn since then has.
 * None is woken twice, or groups that do not fit together would evict each other for ever. */
static int command_group(tenant_group *group, order_kind kind, const claim *claim, instant now) {
    instant since = claim->since;
    bool obeyed = group_has_obeyed(group, kind, since);
    if (obeyed && group->refusal)
        return fail(group->refusal == EAGAIN || group->refusal == EINPROGRESS ? EIO
                                                                              : group->refusal,
                    "pid %d %s", group->tenant->who.pid, group->reason);
    title title = title_of(group->tenant, group);
    if (kind == ORDER_WAKE && group->woke_at >= since && has_work(group, kind))
        return fail(ENOMEM, "%s was put back to sleep, for there is no room for all", title.text);
    if (obeyed || (kind == ORDER_SLEEP && group->slept_at >= since) ||
        !(has_work(group, kind) || group->order.taken))
        return 0;
    if (!LIST_EMPTY(&group->turns)) {
        wanted_mark(group, claim->since, kind == ORDER_SLEEP ? URGENCY_NOW : URGENCY_NONE);
        return fail(EINPROGRESS, "%s is in its turn", title.text);
    }
    order_group(group, kind, now);
    return group->order.taken ? fail(EINPROGRESS, "%s has not finished", title.text)
                              : fail(EINPROGRESS, "%s does not answer; is it stopped?", title.text);
}

static int command_job(const job *job, order_kind kind, const claim *claim, instant now) {
    bool takes_turns = false;
    int status = 0;
    const tenant *tenant = NULL;
    tenant_group *group = NULL;
    LIST_FOREACH(tenant, &job->tenants, job_link) /* its groups are not known */
        if (tenant_is_awaited(tenant))
            return explain_absence(tenant);
    LIST_FOREACH(tenant, &job->tenants, job_link) {
        takes_turns |= tenant->has_taken_turns;
        LIST_FOREACH(group, &tenant->groups, link) {
            int result = group->takes_turns ? command_group(group, kind, claim, now) : 0;
            if (result < 0 && result != -EINPROGRESS)
                return result;
            status = result ? result : status;
        }
    }
    return takes_turns ? status
                       : fail(ENOTSUP, "it has never taken a turn, so it could be using its memory "
                                       "at any time; for an unmodified program, see --swap");
}

int serve_command(exchange *exchange) {
    order_kind kind = exchange->request.order;
    if (kind != ORDER_SLEEP && kind != ORDER_WAKE)
        return fail(EINVAL, "a job can be told to sleep or to wake");
    job *job = NULL;
    int status = job_find(exchange->tenant, exchange->request.job, &job);
    if (status != 0)
        return status;
    instant now = clock_now();
    claim claim;
    claim_begin(exchange, &claim, now);
    claim.sleeps_job = kind == ORDER_SLEEP ? (uintptr_t)job : 0;
    status = command_job(job, kind, &claim, now);
    if (status != -EINPROGRESS)
        wanted_unmark_all(exchange->tenant->accounts, claim.since);
    return status == -EINPROGRESS ? queue_wait(exchange, &claim, NULL) : status;
}
