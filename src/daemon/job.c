/* Jobs, which last as long as their tenants, and users, which last as long as the daemon. Memory
 * that outlives its job is still charged to its user. */
#include "base/error.h"
#include "base/text.h"
#include "daemon/tenant.h"

#include <stdlib.h>
#include <string.h>

/* The narrower rule wins, whatever their order: first those for everyone, and for each device. */
static void apply_quota_rules(state *state, const user *user) {
    const daemon_options *options = state->options;
    for (int narrowness = 0; narrowness < 4; narrowness++) {
        for (const size_rule *rule = options->quotas; rule < options->quotas + options->quota_count;
             rule++) {
            pool *pool = NULL;
            if (narrowness == 2 * (rule->user != EVERY_USER) + (*rule->device != '\0') &&
                (rule->user == EVERY_USER || rule->user == user->uid) &&
                (!*rule->device || ledger_find_pool(&state->ledger, rule->device, &pool) == 0))
                account_set_quota(user->account, pool, rule->size);
        }
    }
}

static int find_user(state *state, uint64_t uid, user **found) {
    *found = tree_find(&state->users, &uid, compare_ids);
    if (*found)
        return 0;
    user *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    *fresh = (user){.uid = uid};
    if (account_create(&fresh->account) != 0 || !tsearch(fresh, &state->users, compare_ids)) {
        account_drop(fresh->account);
        free(fresh);
        return fail_no_memory();
    }
    apply_quota_rules(state, fresh);
    *found = fresh;
    return 0;
}

static void destroy_user(void *node) {
    account_drop(((user *)node)->account);
    free(node);
}

void users_clear(state *state) {
    tdestroy(state->users, destroy_user);
}

static int job_create(tenant *tenant, const char *name, bool named, job **created) {
    user *user = NULL;
    int status = find_user(tenant->state, tenant->who.uid, &user);
    if (status != 0)
        return status;
    job *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    *fresh = (job){.named = named, .uid = tenant->who.uid, .payers.user = user->account};
    text_copy(fresh->name, sizeof fresh->name, name);
    if (account_create(&fresh->payers.job) != 0) {
        free(fresh);
        return -ENOMEM;
    }
    if (named)
        LIST_INSERT_HEAD(&tenant->state->named_jobs, fresh, link);
    *created = fresh;
    return 0;
}

int job_join(tenant *tenant, const char *name, bool named, uint64_t run) {
    job *found = named ? LIST_FIRST(&tenant->state->named_jobs) : NULL;
    while (found &&
           (found->uid != tenant->who.uid || found->run != run || strcmp(found->name, name) != 0))
        found = LIST_NEXT(found, link);
    int status = found ? 0 : job_create(tenant, name, named, &found);
    if (status != 0)
        return status;
    LIST_INSERT_HEAD(&found->tenants, tenant, job_link);
    found->run = run;
    tenant->job = found;
    return 0;
}

void job_leave(tenant *tenant) {
    job *job = tenant->job;
    if (!job)
        return;
    LIST_REMOVE(tenant, job_link);
    if (!LIST_EMPTY(&job->tenants))
        return;
    if (job->named)
        LIST_REMOVE(job, link);
    tenant->state->configured_jobs -= job->configured;
    account_drop(job->payers.job);
    free(job);
}

bool tenant_is_superseded(const tenant *anchor) {
    const tenant *later = anchor->anchored && anchor->who.pid ? TAILQ_NEXT(anchor, link) : NULL;
    while (later && !(later->job && later->who.pid == anchor->who.pid))
        later = TAILQ_NEXT(later, link);
    return later;
}

static bool answers_to(const tenant *tenant, const char *name) {
    char pid[16];
    text_format(pid, sizeof pid, "%d", tenant->who.pid);
    return tenant->job && (strcmp(pid, name) == 0 ? !tenant_is_superseded(tenant)
                                                  : strcmp(tenant->job->name, name) == 0);
}

int job_find(const tenant *asker, const char *name, job **found) {
    const tenant *each = NULL, *match = NULL, *foreign = NULL;
    if (!*name) {
        *found = asker->job;
        return 0;
    }
    TAILQ_FOREACH(each, &asker->state->tenants, link) {
        if (!answers_to(each, name))
            continue;
        if (each->who.uid != asker->who.uid && !may_administer(&asker->who))
            foreign = each;
        else if (match && match->job != each->job)
            return fail(EINVAL, "several jobs have that name, such as pids %d and %d; give a pid",
                        match->who.pid, each->who.pid);
        else
            match = each;
    }
    if (!match && foreign)
        return fail(EACCES, "it belongs to uid %u", foreign->who.uid);
    if (!match)
        return fail(ESRCH, "no such job or process uses the daemon; see 'carpool ps'");
    *found = match->job;
    return 0;
}
