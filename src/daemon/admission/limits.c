/* The bounds that a claim would exceed: its pools, its quotas and its control group. */
#include "daemon/admission/control_groups.h"
#include "daemon/admission/plan.h"
#include "daemon/scheduler/scheduler.h"

#define LIMITS_OF_A_POOL (PAYERS + 1)

bool claim_next_limit(const claim *claim, size_t *index, limit *found) {
    ledger *ledger = &claim->group->tenant->accounts->ledger;
    payers payers = claim->group->tenant->job->payers;
    const account *const payer_list[LIMITS_OF_A_POOL] = {payers.job, payers.user, payers.listener,
                                                         NULL};
    while (*index < ledger->pool_count * LIMITS_OF_A_POOL) {
        pool *pool = &ledger->pools[*index / LIMITS_OF_A_POOL];
        const account *account = payer_list[(*index)++ % LIMITS_OF_A_POOL];
        uint64_t need = claim->need[pool->index];
        if (!need)
            continue;
        uint64_t capacity = account ? account_quota(account, pool) : pool->capacity;
        uint64_t used = account ? account->used[pool->index] : pool->used;
        if (account && capacity != UINT64_MAX)
            used += allocated_by(claim->admission->scheduler, account, pool->facts.uuid);
        if (used + need > capacity) {
            *found = (limit){pool, account, capacity, used, used + need - capacity, NULL};
            return true;
        }
    }
    if (!claim->host_lack || (*index)++ > ledger->pool_count * LIMITS_OF_A_POOL)
        return false;
    *found = (limit){.pool = ledger->pools,
                     .used = ledger->pools->used,
                     .lack = claim->host_lack,
                     .control_group = claim};
    return true;
}

bool claim_has_room(const claim *claim) {
    return !claim_next_limit(claim, &(size_t){0}, &(limit){0});
}

bool limit_is_paid_by(const limit *limit, payers payers) {
    if (limit->control_group)
        return claim_shares_control_group(limit->control_group, &payers);
    return !limit->account || payers_include(&payers, limit->account);
}

bool limit_covers(const limit *limit, const extent *extent) {
    return extent && extent->pool == limit->pool && extent->resident &&
           limit_is_paid_by(limit, extent->payers);
}
