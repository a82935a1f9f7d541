#include "daemon/accounts/elastic.h"

#include "base/error.h"
#include "daemon/accounts/holdings.h"

#include <stdlib.h>

#define TIME_TO_SHRINK SECOND

static accounts *accounts_of(const elastic *buffer) {
    return buffer->hold->group->tenant->accounts;
}

static struct elastic_slot *slot_of(const elastic *buffer) {
    elastic_page *page = buffer->hold->group->tenant->elastic_page;
    return page ? &page->slots[buffer->slot] : NULL;
}

int elastic_begin(tenant_hold *hold, uint32_t slot) {
    tenant_group *group = hold->group;
    accounts *accounts = group->tenant->accounts;
    if (slot >= ELASTIC_SLOTS)
        return fail(EINVAL, "an elastic buffer's slot is out of range");
    extent *extent = NULL;
    elastic *fresh = malloc(sizeof *fresh);
    int status =
        fresh ? ledger_new_extent(&accounts->ledger, hold->pool, 0, 0, &extent) : fail_no_memory();
    if (status != 0) {
        free(fresh);
        return status;
    }
    *fresh = (elastic){.hold = hold, .slot = slot, .ceiling = NO_CEILING};
    if (LIST_EMPTY(&group->elastics))
        LIST_INSERT_HEAD(&accounts->elastic_groups, group, elastic_link);
    LIST_INSERT_HEAD(&group->elastics, fresh, link);
    hold->elastic = fresh;
    extent->is_elastic = true;
    extent_resize(extent, 0);
    if (!hold->asleep)
        extent_charge(extent, group->tenant->job->payers);
    hold_set(hold, HOLD_BUFFER, extent);
    return 0;
}

void elastic_end(tenant_hold *hold) {
    tenant_group *group = hold->group;
    if (!hold->elastic)
        return;
    if (hold->elastic->is_shown)
        atomic_store_explicit(&slot_of(hold->elastic)->ceiling, 0, memory_order_relaxed);
    LIST_REMOVE(hold->elastic, link);
    free(hold->elastic);
    hold->elastic = NULL;
    if (!LIST_EMPTY(&group->elastics))
        return;
    LIST_REMOVE(group, elastic_link);
    group->offer = 0;
}

void elastic_resize(elastic *buffer, uint64_t bytes, uint64_t minimum) {
    extent *extent = buffer->hold->extent;
    bool shrinks = bytes < extent->bytes;
    accounts_of(buffer)->ledger.room_changed |= shrinks || minimum != buffer->minimum;
    if (shrinks && bytes <= buffer->ceiling && buffer->ceiling != NO_CEILING)
        buffer->asked_at = buffer->late_at = 0;
    buffer->minimum = minimum;
    extent_resize(extent, bytes);
    holdings_note(buffer->hold);
}

uint64_t elastic_excess(const elastic *buffer) {
    return buffer->hold->asleep ? 0 : buffer->hold->extent->bytes - buffer->minimum;
}

uint64_t elastic_committed(const elastic *buffer) {
    const struct elastic_slot *slot = slot_of(buffer);
    return MIN(slot ? atomic_load_explicit(&slot->committed, memory_order_relaxed) : UINT64_MAX,
               buffer->hold->extent->bytes);
}

uint64_t elastic_wanted(const elastic *buffer) {
    uint64_t committed = elastic_committed(buffer);
    return committed - MIN(committed, MAX(buffer->ceiling, buffer->minimum));
}

static bool is_overdue(const elastic *buffer, instant now) {
    return buffer->asked_at &&
           now - MAX(buffer->asked_at, buffer->hold->group->idle_since) >= TIME_TO_SHRINK;
}

bool elastic_is_prompt(const elastic *buffer, instant now) {
    const struct elastic_slot *slot = slot_of(buffer);
    return slot && atomic_load_explicit(&slot->listens, memory_order_relaxed) &&
           buffer->late_at <= buffer->hold->group->idle_since && !is_overdue(buffer, now);
}

void ceiling_set(elastic *buffer, instant since, uint64_t ceiling, instant now) {
    if (ceiling >= buffer->ceiling)
        return;
    buffer->ceiling = ceiling;
    buffer->asked_by = since;
    buffer->asked_at = buffer->asked_at ?: now;
    accounts_of(buffer)->ceilings_changed = true;
}

bool ceilings_lift(accounts *accounts, instant since) {
    bool any = false;
    const tenant_group *group = NULL;
    LIST_FOREACH(group, &accounts->elastic_groups, elastic_link) {
        EACH_ELASTIC(each, group) {
            if (each->ceiling == NO_CEILING || each->asked_by != since)
                continue;
            instant now = clock_now();
            each->late_at = is_overdue(each, now) ? now : each->late_at;
            each->ceiling = NO_CEILING;
            any = true;
        }
    }
    accounts->ceilings_changed |= any;
    return any;
}

static void show(elastic *buffer) {
    struct elastic_slot *slot = slot_of(buffer);
    uint64_t shown = buffer->ceiling + 1; /* 0 for none */
    if (!shown)
        buffer->asked_at = 0;
    if (!slot || (!shown && !buffer->is_shown))
        return;
    buffer->is_shown = shown;
    if (atomic_exchange_explicit(&slot->ceiling, shown, memory_order_relaxed) != shown && shown)
        word_ring(&buffer->hold->group->tenant->elastic_page->changes);
}

void ceilings_publish(accounts *accounts) {
    for (const tenant_group *group = LIST_FIRST(&accounts->elastic_groups);
         group && accounts->ceilings_changed; group = LIST_NEXT(group, elastic_link))
        EACH_ELASTIC(each, group)
            show(each);
    accounts->ceilings_changed = false;
}
