/* What can be set on a job; and how 'carpool run' hands that down, so that any process of the job
 * can describe it to a daemon that does not know it. */
#pragma once

#include "protocol/board.h"
#include "protocol/daemon_protocol.h"

#include <stddef.h>

#define MAX_JOB_QUOTAS 64
#define JOB_SETTINGS_CAPACITY 8192

typedef struct job_quota {
    char device[UUID_CAPACITY]; /* empty: each */
    quota_unit unit;
    uint64_t value;
} job_quota;

typedef struct job_settings {
    uint32_t given; /* which of the next three are: FLAG_PRIORITY, FLAG_SHARE and FLAG_MAX_SHARE */
    int32_t priority;
    uint32_t share;     /* 0: none */
    uint32_t max_share; /* in millionths; 0: none */
    size_t quota_count;
    job_quota quotas[MAX_JOB_QUOTAS];

    uint64_t run;        /* tells apart jobs that have one name by chance */
    preempt_level level; /* LEVEL_NONE: the default */
    bool swap;
} job_settings;

/* The value of CARPOOL_RUN: words of the form KEY=VALUE. Unknown ones are passed over. */
void job_settings_format(const job_settings *settings, char text[JOB_SETTINGS_CAPACITY]);
void job_settings_parse(const char *text, job_settings *settings);
