#include "daemon/reports/census.h"

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "daemon/accounts/elastic.h"

#include <sodium.h>
#include <string.h>

typedef struct census {
    const state *state;
    FILE *out;
    void *queued;     /* a set of tenants */
    void *counted[2]; /* sets of the extents that this job has been seen to attach: awake, asleep */
    bool failed;
} census;

static int compare_pointers(const void *left, const void *right) {
    return ((uintptr_t)left > (uintptr_t)right) - ((uintptr_t)left < (uintptr_t)right);
}

/* False if it was there already. */
static bool set_add(census *census, void **set, const void *member) {
    if (tfind(member, set, compare_pointers))
        return false;
    census->failed |= !tsearch(member, set, compare_pointers);
    return true;
}

static void leave_alone(void *member) {
    (void)member;
}

static void set_clear(void **set) {
    tdestroy(*set, leave_alone);
    *set = NULL;
}

void census_describe_pool(const state *state, const pool *pool, device_record *record) {
    *record = (device_record){.capacity = pool->capacity, .reserved = pool->reserved};
    const tenant *each = NULL;
    TAILQ_FOREACH(each, &state->accounts.tenants, link)
        record->spare += tenant_spare(each, pool, NULL);
    record->spare = MIN(record->spare, pool->used);
    record->used = pool->used - record->spare;
    text_copy(record->uuid, UUID_CAPACITY, pool->facts.uuid);
}

/* Sums of holds, in which each extent counts once. */
typedef struct sums {
    uint64_t mark;
    uint64_t resident, shared, asleep, saved;
    uint32_t outdated;
} sums;

static sums sums_begin(void) {
    static uint64_t last_mark;
    return (sums){.mark = ++last_mark};
}

static bool is_outdated(const extent *extent) {
    const publication *published = extent->publication;
    return published && !extent->named && published->entry->segments[extent->pool->index].extent;
}

/* Add what is awake first, so that a segment is asleep only if all its handles are. */
static void sums_add(sums *sums, const tenant_group *group, bool asleep) {
    const tenant_hold *hold = NULL;
    LIST_FOREACH(hold, &group->holds, link) {
        extent *extent = hold->extent;
        if (!extent || hold->asleep != asleep || extent->counted_in == sums->mark)
            continue;
        extent->counted_in = sums->mark;
        *(asleep ? &sums->asleep : hold->is_copy ? &sums->saved : &sums->resident) += extent->size;
        sums->shared += hold->kind == HOLD_ATTACHMENT && !asleep ? extent->size : 0;
        sums->outdated += is_outdated(extent);
    }
}

static void count_holds(const tenant *tenant, tenant_record *record) {
    sums sums = sums_begin();
    const tenant_group *group = NULL;
    LIST_FOREACH(group, &tenant->groups, link)
        sums_add(&sums, group, false);
    LIST_FOREACH(group, &tenant->groups, link) {
        sums_add(&sums, group, true);
        record->flags |= LIST_EMPTY(&group->turns) ? 0 : TENANT_IN_TURN;
    }
    record->resident = sums.resident;
    record->shared = sums.shared;
    record->asleep = sums.asleep;
    record->saved = sums.saved;
}

/* From its address, which must not show. */
static uint64_t identify(const tenant *tenant) {
    static unsigned char key[crypto_shorthash_KEYBYTES];
    static bool has_key;
    if (!has_key)
        has_key = random_fill(key, sizeof key) == 0;
    uint64_t facts[] = {(uintptr_t)tenant, (uint64_t)tenant->who.pid}, id = 0;
    if (has_key)
        crypto_shorthash((unsigned char *)&id, (const unsigned char *)facts, sizeof facts, key);
    return id;
}

void census_describe_tenant(const tenant *tenant, tenant_record *record) {
    const ledger *ledger = &tenant->accounts->ledger;
    const job *job = tenant->job;
    *record = (tenant_record){.pid = tenant->who.pid,
                              .uid = tenant->who.uid,
                              .priority = job->priority,
                              .share = job->share,
                              .max_share = job->max_share,
                              .id = identify(tenant),
                              .quota_unit = job->payers.job->each.unit,
                              .quota_value = job->payers.job->each.value};
    text_copy(record->job, JOB_CAPACITY, job->name);
    count_holds(tenant, record);
    for (size_t i = 0; i < ledger->pool_count; i++) {
        uint64_t copies = 0, spare = tenant_spare(tenant, &ledger->pools[i], &copies);
        record->resident -= MIN(spare - MIN(copies, spare), record->resident);
        record->saved -= MIN(copies, record->saved);
    }
    for (size_t i = 0; tenant->spares && i < TRAFFIC_COUNTERS; i++) {
        record->written += READ(tenant->spares->traffic[i].written);
        record->read += READ(tenant->spares->traffic[i].read);
    }
    scheduler_describe(tenant, record);
    if (record->flags & TENANT_IN_TURN && record->state <= STATE_ASLEEP) /* a seat knows better */
        record->state = LIST_EMPTY(&tenant->seats) ? STATE_RUNNING : STATE_IDLE;
}

static const pool *pool_of(const state *state, const scheduled_device *device) {
    for (size_t i = 0; i < state->accounts.ledger.pool_count; i++)
        if (strcmp(state->accounts.ledger.pools[i].facts.uuid, device->uuid) == 0)
            return &state->accounts.ledger.pools[i];
    return NULL;
}

/* One that has no pool may still have been found, with a problem. */
static const char *name_of(const state *state, const scheduled_device *device) {
    const survey *survey = &state->accounts.ledger.survey;
    for (size_t i = 0; i < survey->count; i++)
        if (strcmp(survey->findings[i].uuid, device->uuid) == 0)
            return survey->findings[i].name;
    return device->uuid;
}

static void write_kernels(const state *state, const scheduled_process *seated, FILE *out) {
    const pool *pool = pool_of(state, seated->device);
    kernel_listing listed = {0};
    text_copy(listed.device, UUID_CAPACITY,
              pool ? pool->facts.name : name_of(state, seated->device));
    uint32_t count = atomic_load_explicit(&seated->kernels->count, memory_order_acquire);
    for (uint32_t i = 0; i < MIN(count, KERNEL_ROWS); i++) {
        listed.kernel = seated->kernels->rows[i];
        kernel_record_tidy(&listed.kernel);
        if (listed.kernel.launches)
            fwrite(&listed, sizeof listed, 1, out);
    }
}

void census_write_kernels(const state *state, uint64_t id, FILE *out) {
    const tenant *found = TAILQ_FIRST(&state->accounts.tenants);
    while (found && (LIST_EMPTY(&found->seats) || identify(found) != id))
        found = TAILQ_NEXT(found, link);
    for (const scheduled_process *each = found ? LIST_FIRST(&found->seats) : NULL; each;
         each = LIST_NEXT(each, tenant_link))
        if (each->kernels)
            write_kernels(state, each, out);
}

static void count_segments(const name_entry *entry, void *context) {
    pool_record *records = context;
    for (size_t i = 0; i < entry->segment_count; i++) {
        const extent *extent = entry->segments[i].extent;
        records[i].segments += extent != NULL;
        records[i].segment_bytes += extent && extent->resident ? extent->bytes : 0;
    }
}

static void write_devices(const census *census) {
    const state *state = census->state;
    pool_record records[MAX_DEVICES] = {0};
    names_walk(&state->accounts.names, count_segments, records);
    for (size_t i = 0; i < state->accounts.ledger.pool_count; i++) {
        records[i].has_pool = true;
        text_copy(records[i].name, UUID_CAPACITY, state->accounts.ledger.pools[i].facts.name);
        census_describe_pool(state, &state->accounts.ledger.pools[i], &records[i].device);
        overview_write(census->out, PART_DEVICE, &records[i], sizeof *records);
    }
    const scheduled_device *each = NULL;
    LIST_FOREACH(each, &state->scheduler.devices, link) {
        if (pool_of(state, each))
            continue;
        pool_record record = {0};
        text_copy(record.name, UUID_CAPACITY, name_of(state, each));
        text_copy(record.device.uuid, UUID_CAPACITY, each->uuid);
        overview_write(census->out, PART_DEVICE, &record, sizeof record);
    }
}

static void stake_holds(census *census, const tenant_group *group, stake_record *stakes) {
    const tenant_hold *hold = NULL;
    LIST_FOREACH(hold, &group->holds, link) {
        const extent *extent = hold->extent;
        bool attached = hold->kind == HOLD_ATTACHMENT;
        if (!extent || (attached && !set_add(census, &census->counted[hold->asleep], extent)))
            continue;
        stake_record *stake = &stakes[extent->pool->index];
        *(hold->asleep ? &stake->asleep
          : attached   ? &stake->attached
                       : &stake->own) += extent->bytes;
    }
}

static void stake_seat(const seat *seat, stake_record *stake) {
    uint64_t allocated = READ(seat->allocated);
    stake->has_seat = true;
    stake->intercepted += MIN(allocated, LARGEST_EXTENT);
    stake->time += READ(seat->time);
    stake->preemptions += READ(seat->preemptions);
}

static void write_stakes(census *census, const tenant *tenant) {
    const ledger *ledger = &census->state->accounts.ledger;
    const account *account = tenant->job->payers.job;
    stake_record stakes[MAX_DEVICES];
    memset(stakes, 0, ledger->pool_count * sizeof *stakes);
    const tenant_group *group = NULL;
    LIST_FOREACH(group, &tenant->groups, link)
        stake_holds(census, group, stakes);
    const scheduled_process *each = NULL;
    LIST_FOREACH(each, &tenant->seats, tenant_link) {
        const pool *pool = pool_of(census->state, each->device);
        stake_record apart = {.quota = account->each.unit == QUOTA_BYTES ? account->each.value
                                                                         : NO_QUOTA};
        stake_seat(each->seat, pool ? &stakes[pool->index] : &apart);
        if (pool)
            continue;
        text_copy(apart.device, UUID_CAPACITY, name_of(census->state, each->device));
        overview_write(census->out, PART_STAKE, &apart, sizeof apart);
    }
    for (size_t i = 0; i < ledger->pool_count; i++) {
        stake_record *stake = &stakes[i];
        uint64_t spare = tenant_spare(tenant, &ledger->pools[i], NULL);
        stake->own -= MIN(spare, stake->own);
        stake->charged = account->used[i];
        stake->quota = account_quota(account, &ledger->pools[i]);
        stake->has_own_quota = account->quotas[i].unit != QUOTA_UNSET;
        text_copy(stake->device, UUID_CAPACITY, ledger->pools[i].facts.name);
        if (stake->own || stake->attached || stake->asleep || stake->charged || stake->has_seat ||
            stake->quota != NO_QUOTA || stake->has_own_quota)
            overview_write(census->out, PART_STAKE, stake, sizeof *stake);
    }
}

/* Saved copies are the tenant's, though the library keeps them in a group of their own. */
static void write_group(const census *census, const tenant_group *group) {
    sums sums = sums_begin();
    sums_add(&sums, group, false);
    sums_add(&sums, group, true);
    if (sums.saved)
        return;
    group_record record = {
        .priority = group->priority,
        .state = !LIST_EMPTY(&group->turns) ? GROUP_IN_TURN
                 : group->waiters           ? GROUP_QUEUED
                 : sums.asleep              ? GROUP_ASLEEP
                                            : GROUP_IDLE,
        .resident = sums.resident,
        .shared = sums.shared,
        .asleep = sums.asleep,
        .swaps = group->swaps,
        .waited = group->waited + (group->waiters ? clock_now() - group->waiting_since : 0),
        .outdated = sums.outdated,
        .is_notable = group->id || group->takes_turns || sums.asleep || sums.outdated};
    EACH_ELASTIC(each, group) {
        record.is_notable = true;
        record.elastics++;
        record.committed += elastic_committed(each);
        record.minimum += each->minimum;
        record.wanted += elastic_wanted(each);
    }
    text_copy(record.name, sizeof record.name, group->id ? group->name : "default");
    overview_write(census->out, PART_GROUP, &record, sizeof record);
}

/* A job's list has the newest first, and libc cannot walk it backwards. */
static const tenant *next_to_join(const tenant *each) {
    return each == LIST_FIRST(&each->job->tenants)
               ? NULL
               : CONTAINER_OF(each->job_link.le_prev, tenant, job_link.le_next);
}

static void write_job(census *census, const tenant *oldest, const tenant *omitted) {
    bool begun = false;
    for (const tenant *each = oldest; each; each = next_to_join(each)) {
        if (each == omitted || tenant_is_superseded(each))
            continue;
        if (!begun)
            overview_write(census->out, PART_JOB, NULL, 0);
        begun = true;
        tenant_record record;
        census_describe_tenant(each, &record);
        record.flags |= tfind(each, &census->queued, compare_pointers) ? TENANT_QUEUED : 0;
        overview_write(census->out, PART_TENANT, &record, sizeof record);
        write_stakes(census, each);
        const tenant_group *group = NULL;
        LIST_FOREACH(group, &each->groups, link)
            write_group(census, group);
    }
    set_clear(&census->counted[false]);
    set_clear(&census->counted[true]);
}

int census_write(const state *state, const tenant *omitted, FILE *out) {
    census census = {.state = state, .out = out};
    daemon_record record = {state->incarnation, state->accounts.restarts, clock_now(), 0};
    const waiter *waiter = NULL;
    TAILQ_FOREACH(waiter, &state->admission.waiters, link) {
        set_add(&census, &census.queued, waiter->claim.group->tenant);
        record.requests++;
    }
    overview_write(out, PART_DAEMON, &record, sizeof record);
    write_devices(&census);
    const tenant *each = NULL;
    TAILQ_FOREACH(each, &state->accounts.tenants, link)
        if (each->job && !LIST_NEXT(each, job_link))
            write_job(&census, each, omitted);
    set_clear(&census.queued);
    return census.failed ? fail_no_memory() : 0;
}
