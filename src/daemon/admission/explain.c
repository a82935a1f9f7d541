/* Wording a wait, and a refusal: the numbers, who holds the memory, and why they keep it. */
#include "base/error.h"
#include "base/text.h"
#include "daemon/admission/orders.h"
#include "daemon/admission/plan.h"

#include <string.h>

#define HOLDERS_NAMED 3

typedef struct holder {
    uint64_t bytes;
    title title;
} holder;

typedef struct ranking {
    const limit *limit;
    const credentials *asker;
    uint64_t foreign;              /* in segments that the asker may not know of */
    holder holders[HOLDERS_NAMED]; /* the largest first */
} ranking;

/* Gives the title to fill in, or NULL if it is not among the largest. */
static title *rank(ranking *ranking, uint64_t bytes) {
    for (size_t i = 0; i < HOLDERS_NAMED; i++) {
        holder *place = &ranking->holders[i];
        if (bytes > place->bytes) {
            memmove(place + 1, place, (HOLDERS_NAMED - 1 - i) * sizeof *place);
            place->bytes = bytes;
            return &place->title;
        }
    }
    return NULL;
}

static void rank_segment(const name_entry *entry, void *context) {
    ranking *ranking = context;
    size_t index = ranking->limit->pool->index;
    const segment *segment = index < entry->segment_count ? &entry->segments[index] : NULL;
    if (!segment || !limit_covers(ranking->limit, segment->extent))
        return;
    if (!may_know_of(ranking->asker, segment)) {
        ranking->foreign += segment->extent->bytes;
        return;
    }
    title *title = rank(ranking, segment->extent->bytes);
    if (title) {
        text_format(title->text, sizeof title->text, "the segment \"%.60s\"", entry->name);
        text_make_printable(title->text);
    }
}

static void rank_as(ranking *ranking, uint64_t bytes, const char *text) {
    title *title = rank(ranking, bytes);
    if (title)
        text_copy(title->text, sizeof title->text, text);
}

static uint64_t bytes_in_children(const ledger *ledger, const limit *limit) {
    uint64_t bytes = 0;
    const extent *each = NULL;
    LIST_FOREACH(each, &ledger->in_children, children_link)
        bytes += limit_covers(limit, each) && each->references == 1 ? each->bytes : 0;
    return bytes;
}

static uint64_t bytes_held(const tenant_group *group, const limit *limit, bool with_names) {
    uint64_t bytes = 0;
    const tenant_hold *hold = NULL;
    LIST_FOREACH(hold, &group->holds, link)
        if (!hold->asleep && limit_covers(limit, hold->extent) &&
            (with_names || !hold->extent->named))
            bytes += hold->extent->bytes;
    return bytes;
}

static void append_holders(char *text, size_t capacity, const claim *claim, const limit *limit) {
    const accounts *accounts = claim->group->tenant->accounts;
    ranking ranking = {.limit = limit, .asker = &claim->group->tenant->who};
    names_walk(&accounts->names, rank_segment, &ranking);
    rank_as(&ranking, ranking.foreign, "other users' segments");
    rank_as(&ranking, bytes_in_children(&accounts->ledger, limit),
            "removed segments that forked children still have");
    const tenant *each = NULL;
    const tenant_group *group = NULL;
    TAILQ_FOREACH(each, &accounts->tenants, link) {
        LIST_FOREACH(group, &each->groups, link) {
            bool unbacked = limit->control_group && group == claim->group; /* in part */
            title *title = unbacked ? NULL : rank(&ranking, bytes_held(group, limit, false));
            if (title)
                *title = title_of(each, group);
        }
    }
    for (size_t i = 0; i < HOLDERS_NAMED && ranking.holders[i].bytes; i++)
        text_append(text, capacity, "%s %s with %s",
                    i ? "," : "; the largest holders:", ranking.holders[i].title.text,
                    size_format(ranking.holders[i].bytes).text);
}

static void append_obstacle(char *text, size_t capacity, const claim *claim, const limit *limit) {
    const tenant_group *each = NULL, *stuck = NULL;
    bool idle = false;
    LIST_FOREACH(each, &claim->group->tenant->accounts->turn_takers, taker_link) {
        if (each == claim->group || !bytes_held(each, limit, true))
            continue;
        if (group_has_obeyed(each, ORDER_SLEEP, claim->since) && each->refusal) {
            text_append(text, capacity, "; pid %d %s", each->tenant->who.pid, each->reason);
            return;
        }
        stuck = each->stuck ? each : stuck;
        idle |= LIST_EMPTY(&each->turns);
    }
    if (stuck)
        text_append(text, capacity,
                    "; the turn of %s cannot end while this waits, as far as Carpool can tell: see "
                    "\"nested\" in docs/groups.md",
                    title_of(stuck->tenant, stuck).text);
    else if (idle && !claim->enters && !claim->inside)
        text_append(text, capacity, "; only in a turn are idle groups put to sleep");
}

static void describe_limit(char *text, size_t capacity, const claim *claim, const limit *limit) {
    const job *job = claim->group->tenant->job;
    if (limit->control_group) {
        text_format(text, capacity, "Carpool cannot free the %s that is lacking",
                    size_format(limit->lack).text);
        return;
    }
    text_format(text, capacity, "%s free of ",
                size_format(limit->capacity - MIN(limit->used, limit->capacity)).text);
    if (limit->account == job->payers.job)
        text_append(text, capacity, "the job's quota of ");
    else if (limit->account == job->payers.listener)
        text_append(text, capacity, "this socket's quota of ");
    else if (limit->account)
        text_append(text, capacity, "uid %u's quota of ", job->uid);
    text_append(text, capacity, "%s, and %s is needed", size_format(limit->capacity).text,
                size_format(claim->need[limit->pool->index]).text);
}

int explain_refusal(const claim *claim, const limit *limit) {
    char text[sizeof((daemon_reply *)NULL)->text];
    describe_limit(text, sizeof text, claim, limit);
    if (limit->lack <= limit->used) { /* or it would not fit even alone */
        append_obstacle(text, sizeof text, claim, limit);
        append_holders(text, sizeof text, claim, limit);
        text_append(text, sizeof text, "; see 'carpool ps' and 'carpool ls'");
    }
    text_make_printable(text); /* it may have been cut inside a character */
    return fail(ENOMEM, "%s", text);
}

int explain_refusal_for(const waiter *rival) {
    const tenant_group *group = rival->claim.group;
    return fail(ENOMEM, "%s is waiting for that room", title_of(group->tenant, group).text);
}

int explain_wait(const plan *plan) {
    static const char *const endings[] = {
        [OBSTACLE_ASKED] = "has been asked for memory",
        [OBSTACLE_SILENT] = "does not answer; is it stopped?",
        [OBSTACLE_OBEYING] = "has yet to give back memory",
        [OBSTACLE_IN_TURN] = "is in its turn",
        [OBSTACLE_SHRINKING] = "has been asked to shrink",
        [OBSTACLE_NOT_SHRINKING] = "does not answer the request to shrink its elastic memory"};
    const obstacle *obstacle = &plan->obstacle;
    const tenant_group *rival = plan->rival ? plan->rival->claim.group : NULL;
    if (rival)
        return fail(EINPROGRESS, "it is behind %s, and %s", title_of(rival->tenant, rival).text,
                    plan->rival->reason);
    if (obstacle->kind == OBSTACLE_NONE)
        return fail(EINPROGRESS, "memory is being given back");
    if (obstacle->kind == OBSTACLE_ABSENT)
        return explain_absence(obstacle->tenant);
    return fail(EINPROGRESS, "%s %s", title_of(obstacle->tenant, obstacle->group).text,
                endings[obstacle->kind]);
}
