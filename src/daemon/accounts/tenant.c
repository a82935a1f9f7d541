/* Tenants, their groups and their holds. */
#include "base/error.h"
#include "base/fork.h"
#include "base/socket.h"
#include "base/text.h"
#include "daemon/accounts/children.h"
#include "daemon/accounts/elastic.h"
#include "daemon/accounts/holdings.h"
#include "daemon/accounts/ranks.h"
#include "daemon/accounts/wanted.h"
#include "device/host.h"

#include <stdlib.h>
#include <string.h>

#define MAX_GROUPS 4096

int tenant_create(accounts *accounts, const credentials *who, tenant **created) {
    payers payers;
    int status = payers_find(accounts, who->uid, who->listener, &payers);
    if (status != 0)
        return status;
    tenant *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    *fresh = (tenant){.accounts = accounts,
                      .who = *who,
                      .usage = payers.usage,
                      .socket = -1,
                      .pidfd = -1,
                      .bell = -1};
    fresh->usage->connections++;
    TAILQ_INSERT_TAIL(&accounts->tenants, fresh, link);
    *created = fresh;
    return 0;
}

void tenant_changed(tenant *tenant) {
    change_note(&tenant->accounts->ledger.changes, &tenant->change, KEPT_TENANT, tenant);
}

void tenant_ring(const tenant *tenant) {
    /* If it is full, it has been rung. A shortage in the kernel is worth another try. */
    for (int tries = 0; tries < 3 && tenant->bell >= 0; tries++) {
        ssize_t sent = socket_send(tenant->bell, "", 1, NULL);
        if (sent != -ENOMEM && sent != -ENOBUFS)
            return;
    }
}

void tenant_destroy(tenant *tenant) {
    bool was_awaited = tenant_is_awaited(tenant);
    while (tenant->holds) // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): each leaves the tree
        hold_release(*(tenant_hold **)tenant->holds);
    change_note_end(&tenant->accounts->ledger.changes, &tenant->change, KEPT_TENANT, tenant,
                    tenant->id);
    job_leave(tenant);
    TAILQ_REMOVE(&tenant->accounts->tenants, tenant, link);
    INVARIANT(tenant->usage->connections && tenant->usage->visits >= tenant->visits);
    tenant->usage->connections--;
    tenant->usage->visits -= tenant->visits;
    tenant->accounts->awaited -= was_awaited;
    if (was_awaited && !recovery_is_blind(tenant->accounts))
        recovery_end(tenant->accounts);
    fd_close(&tenant->bell);
    fd_close(&tenant->pidfd);
    if (tenant->spares)
        host_unmap_part((void *)tenant->spares, sizeof *tenant->spares);
    wanted_close_page(tenant);
    free(tenant->who.groups);
}

static void group_takes_turns(tenant_group *group) {
    if (!group->takes_turns)
        LIST_INSERT_HEAD(&group->tenant->accounts->turn_takers, group, taker_link);
    group->takes_turns = true;
    if (group->tenant->has_taken_turns)
        return;
    group->tenant->has_taken_turns = true;
    tenant_changed(group->tenant);
}

/* Follows the coming or going of a group. See group_compare_priority(). */
static void review_top_priority(const tenant_group *changed) {
    accounts *accounts = changed->tenant->accounts;
    listener *listener = &accounts->listeners[changed->tenant->who.listener];
    if (changed->priority <= 0 || changed->priority < listener->top_group_priority ||
        listener->max_priority == INT32_MAX)
        return;
    listener->top_group_priority = 0;
    const tenant *each = NULL;
    const tenant_group *group = NULL;
    TAILQ_FOREACH(each, &accounts->tenants, link)
        if (each->who.listener == changed->tenant->who.listener)
            LIST_FOREACH(group, &each->groups, link)
                listener->top_group_priority = MAX(listener->top_group_priority, group->priority);
}

int tenant_acquire_group(tenant *tenant, const daemon_request *request, tenant_group **group) {
    tenant_group *found = LIST_FIRST(&tenant->groups);
    while (found && found->id != request->group)
        found = LIST_NEXT(found, link);
    if (!found) {
        if (tenant->group_count >= MAX_GROUPS && request->group)
            return fail(EMFILE, "a process may have at most %d groups", MAX_GROUPS);
        found = malloc(sizeof *found);
        if (!found)
            return fail_no_memory();
        *found = (tenant_group){.id = request->group,
                                .tenant = tenant,
                                .priority = request->priority,
                                .idle_since = clock_now()};
        text_copy(found->name, sizeof found->name, request->group_name);
        text_make_printable(found->name);
        LIST_INSERT_HEAD(&tenant->groups, found, link);
        tenant->group_count++;
        review_top_priority(found);
    }
    if (request->flags & FLAG_TAKES_TURNS)
        group_takes_turns(found);
    found->references++;
    *group = found;
    return 0;
}

void group_drop(tenant_group *group) {
    if (!group || --group->references)
        return;
    if (group->takes_turns)
        LIST_REMOVE(group, taker_link);
    LIST_REMOVE(group, link);
    INVARIANT(group->tenant->group_count);
    group->tenant->group_count--;
    review_top_priority(group);
    free(group);
}

static void count_hold(tenant *tenant, int by) {
    tenant->accounts->holds += by;
    tenant->usage->holds += by;
    tenant->hold_count += by;
    if (tenant->has_holds == (tenant->hold_count > 0))
        return;
    tenant->has_holds = tenant->hold_count > 0;
    tenant_changed(tenant);
}

int group_add_hold(tenant_group *group, uint64_t id, tenant_hold **added) {
    tenant *tenant = group->tenant;
    if (tenant_find_hold(tenant, id))
        return fail(EINVAL, "the hold's id is in use");
    int status = tenant->absent ? 0 : tenant_check_usage(tenant, (usage){.holds = 1});
    if (status < 0)
        return status;
    tenant_hold *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    *fresh = (tenant_hold){.id = id, .group = group};
    if (!tsearch(fresh, &tenant->holds, compare_ids)) {
        free(fresh);
        return fail_no_memory();
    }
    LIST_INSERT_HEAD(&group->holds, fresh, link);
    group->references++;
    count_hold(tenant, 1);
    *added = fresh;
    return 0;
}

tenant_hold *tenant_find_hold(const tenant *tenant, uint64_t id) {
    return tree_find(&tenant->holds, &id, compare_ids);
}

static void count_awake(tenant_hold *hold, bool joins) {
    if (!hold->extent || hold->asleep)
        return;
    hold->extent->awake += joins ? 1 : -1;
    extent_review(hold->extent);
    if (joins) {
        hold->group->obeyed = ORDER_NONE;
        hold->group->order.outdated = hold->group->order.taken;
    } else {
        hold->group->tenant->accounts->ledger.room_changed = true;
    }
}

void hold_set(tenant_hold *hold, hold_kind kind, extent *extent) {
    tenant *tenant = hold->group->tenant;
    if (hold->kind == HOLD_DRAFT && kind != HOLD_DRAFT) {
        hold->name->segments[hold->pool->index].drafts--;
        name_changed(hold->name);
    } else if (hold->kind != HOLD_DRAFT && kind == HOLD_DRAFT) {
        hold->name->segments[hold->pool->index].drafts++;
        hold->name->segments[hold->pool->index].creator = tenant->who.pid;
        hold->name->segments[hold->pool->index].creator_uid = tenant->who.uid;
    }
    hold->kind = kind;
    if (hold->extent != extent) {
        if (!hold->sleeps)
            children_look_for(&tenant->accounts->ledger, hold->extent);
        count_awake(hold, false);
        ledger_drop(&tenant->accounts->ledger, hold->extent);
        hold->extent = extent;
        count_awake(hold, true);
    }
    holdings_note(hold);
}

bool hold_can_sleep(const tenant_hold *hold) {
    const extent *extent = hold->extent;
    return extent && !hold->fixed &&
           (hold->kind == HOLD_BUFFER || ((extent->movable || extent->declared) &&
                                          (hold->sleeps || !extent->pool->facts.on_host)));
}

void hold_set_asleep(tenant_hold *hold, bool asleep) {
    if (hold->asleep == asleep)
        return;
    count_awake(hold, false);
    hold->asleep = asleep;
    count_awake(hold, true);
    if (asleep && hold->kind == HOLD_BUFFER)
        extent_evict(hold->extent);
    holdings_note(hold);
}

static void begin_busy(tenant_group *group) {
    const tenant_group *other = rank_in_turn(group);
    group->busy_since = clock_now();
    group->ranks_busy_since = other ? other->ranks_busy_since : group->busy_since;
    group->round = MAX(group->round + 1, other ? other->round : 0);
    if (other)
        wanted_mark(group, other->wanted_by, other->urgency);
}

void hold_set_turn(tenant_hold *hold, const daemon_request *request) {
    tenant_group *group = hold->group;
    if (LIST_EMPTY(&group->turns))
        begin_busy(group);
    hold->kind = HOLD_TURN;
    hold->began = clock_now();
    hold->label = request->label;
    hold->outer = request->outer;
    hold->thread = request->thread;
    LIST_REMOVE(hold, link);
    LIST_INSERT_HEAD(&group->turns, hold, link);
    group_takes_turns(group);
    group->order = (order){0};
    group->is_leaving = false;
    group->obeyed = ORDER_NONE;
}

static void end_turn(const tenant_hold *turn) {
    tenant_group *group = turn->group;
    if (group->held_open_by == turn) {
        group->held_open_by = NULL;
        group->joining_ended_at = clock_now();
        group->joining_periods++;
    }
    if (!LIST_EMPTY(&group->turns))
        return;
    wanted_unmark(group);
    group->joining_periods = 0;
    group->idle_since = clock_now();
    group->tenant->accounts->ledger.room_changed = true;
}

void hold_release(tenant_hold *hold) {
    tenant_group *group = hold->group;
    accounts *accounts = group->tenant->accounts;
    LIST_REMOVE(hold, link);
    if (hold->kind == HOLD_TURN)
        end_turn(hold);
    elastic_end(hold);
    hold_set(hold, HOLD_WAIT, NULL);
    names_drop(&accounts->names, hold->name);
    tdelete(hold, &group->tenant->holds, compare_ids);
    count_hold(group->tenant, -1);
    group->tenant->usage->files -= hold->watches ? FILES_OF_A_WATCH : 0;
    free(hold);
    group_drop(group);
}

uint64_t tenant_spare(const tenant *tenant, const pool *pool, uint64_t *of_copies) {
    for (size_t i = 0; tenant->spares && i < COUNT_OF(tenant->spares->entries); i++) {
        const struct spare_entry *entry = &tenant->spares->entries[i];
        /* Acquire, pairs with the tenant's first store to the entry. */
        uint64_t bytes = atomic_load_explicit(&entry->bytes, memory_order_acquire);
        if (!*entry->uuid)
            break;
        if (!bytes || strncmp(entry->uuid, pool->facts.uuid, UUID_CAPACITY) != 0)
            continue;
        if (of_copies)
            *of_copies = atomic_load_explicit(&entry->of_copies, memory_order_relaxed);
        return MIN(bytes, tenant->job->payers.job->used[pool->index]);
    }
    return 0;
}

title title_of(const tenant *tenant, const tenant_group *group) {
    title result;
    text_format(result.text, sizeof result.text, "%s (pid %d", tenant->job->name, tenant->who.pid);
    if (group && group->id)
        text_append(result.text, sizeof result.text, ", group \"%s\"", group->name);
    text_append(result.text, sizeof result.text, ")");
    return result;
}
