/* Who may use a device: the larger priority first; among equals, weighted shares if any has one;
 * and nobody past their maximum share. It is a function of these records and the time alone. */
#pragma once

#include "protocol/board.h"

#include <stddef.h>

#define QUANTUM (10 * MILLISECOND)    /* of a job that shares */
#define CAP_PERIOD (40 * MILLISECOND) /* in which a capped job runs and rests once */
#define DRAIN_TIMEOUT SECOND          /* for an equal's last command to end */

/* A job that is held pays for a command for no longer: that may be waiting for the job's next. */
#define LONGEST_CHARGE (5 * SECOND)

/* One job on one device. All zeros is a valid start. */
typedef struct rule_job {
    /* Given. */
    int32_t priority;
    uint32_t share, max_share; /* as in job_settings */
    bool busy, running;        /* as in a seat */

    /* Decided. */
    bool open;
    seat_mode mode;
    bool rivals_idle; /* as in a seat */

    /* Kept from one decision to the next. */
    bool occupies;  /* time is charged to it */
    bool contended; /* it was busy, and not exhausted */
    bool exhausted; /* it rests until it has no deficit */
    bool holds;     /* among those that share, it is the one to run */
    double lead;    /* its time over its weight, less that of the contender with the least */
    double deficit; /* time that it has had beyond its maximum share */
    instant decided, changed; /* the second: when `open` did */
} rule_job;

/* Sorts the array. Gives when to decide again if nothing that is given changes. */
instant rule_decide(rule_job **jobs, size_t count, instant now);
