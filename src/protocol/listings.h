/* What the daemon tells of itself, in blobs of records that may grow at their ends, and what a
 * tenant tells of itself without a message. */
#pragma once

#include "protocol/daemon_protocol.h"

typedef struct device_record {
    uint64_t capacity;
    uint64_t used;            /* less the spare */
    char uuid[UUID_CAPACITY]; /* or the name of a kind that has no devices */
    uint64_t spare;
    uint64_t reserved;
    char problem[256];
} device_record;

/* Of a tenant with several seats, the last that applies. */
typedef enum tenant_state {
    STATE_IDLE,
    STATE_ASLEEP,
    STATE_HELD,
    STATE_RUNNING,
    STATE_SILENT,
} tenant_state;

typedef struct tenant_record {
    int32_t pid;
    uint32_t uid;
    uint64_t resident;
    uint64_t shared;
    char job[JOB_CAPACITY];
    uint64_t asleep;
    uint64_t saved;
    int32_t priority;
    uint32_t state; /* a tenant_state */
    uint32_t share, max_share;
    uint64_t time, preemptions;
    uint32_t level, unused;
    char reason[256];
} tenant_record;

/* What a tenant keeps for reuse, which changes without a message. The tenant alone writes it, and
 * counts an extent until the daemon has released it. The counts are relaxed, except that the first
 * store to an entry's `bytes` releases its uuid. */
typedef struct spare_page {
    struct spare_entry {
        _Atomic uint64_t bytes;
        _Atomic uint64_t of_copies; /* the part that held saved contents */
        char uuid[UUID_CAPACITY];
    } entries[64];
} spare_page;
