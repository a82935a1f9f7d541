/* Elastic buffers, and asking them to shrink. A waiter sets their ceilings anew each time that it
 * asks, and is known here by its claim's `since`. */
#pragma once

#include "daemon/accounts/accounts.h"

#define NO_CEILING UINT64_MAX

typedef struct elastic {
    LIST_ENTRY(elastic) link; /* in its group */
    tenant_hold *hold;
    uint64_t minimum;
    uint32_t slot;
    uint64_t ceiling;
    instant asked_by;
    instant asked_at; /* since when it has had a ceiling that it has not met; or 0 */
    instant late_at;  /* when it was last found to have taken too long; or 0 */
    bool is_shown;
} elastic;

#define EACH_ELASTIC(each, group)                                                                  \
    for (elastic * (each) = LIST_FIRST(&(group)->elastics); (each); (each) = LIST_NEXT(each, link))

/* Makes an elastic buffer of a hold that has no extent yet. Nothing is charged for it. */
int elastic_begin(tenant_hold *hold, uint32_t slot);
void elastic_end(tenant_hold *hold);

/* Checks no limit. The minimum is at most `bytes`. */
void elastic_resize(elastic *buffer, uint64_t bytes, uint64_t minimum);

/* What it is charged above its minimum, while it is awake. */
uint64_t elastic_excess(const elastic *buffer);

/* By its tenant's word. */
uint64_t elastic_committed(const elastic *buffer);
uint64_t elastic_wanted(const elastic *buffer);

/* Whether it can be expected to shrink soon: its program has looked at its ceiling at some time,
 * and has not let one stand for long since it last met one or ended a turn. */
bool elastic_is_prompt(const elastic *buffer, instant now);

/* A buffer keeps its lowest ceiling. */
void ceiling_set(elastic *buffer, instant since, uint64_t ceiling, instant now);

/* Gives whether the waiter had set any. */
bool ceilings_lift(accounts *accounts, instant since);

/* Shows them to the tenants. Once for a request, so that a renewed ceiling does not flicker. */
void ceilings_publish(accounts *accounts);
