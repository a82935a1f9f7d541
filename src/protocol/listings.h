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
    uint64_t id;            /* tells it from the other tenants of this incarnation */
    uint64_t written, read; /* bytes, by its own transfers */
    uint64_t quota_value;   /* the job's, on each device that has none of its own */
    uint32_t quota_unit;
    uint32_t flags;
} tenant_record;

enum tenant_flags {
    TENANT_IN_TURN = 1 << 0,
    TENANT_QUEUED = 1 << 1, /* for room, or for a turn */
};

const char *tenant_state_name(uint32_t state);

#define TRAFFIC_COUNTERS 16

/* What changes in a tenant without a message. The tenant alone writes it, and the daemon trusts
 * none of it. The counts are relaxed, except that the first store to an entry's `bytes` releases
 * its uuid. */
typedef struct tenant_page {
    /* What it keeps for reuse. It counts an extent until the daemon has released it. */
    struct spare_entry {
        _Atomic uint64_t bytes;
        _Atomic uint64_t of_copies; /* the part that held saved contents */
        char uuid[UUID_CAPACITY];
    } entries[48];
    /* What its transfers have moved: the sum of these, which keep threads off each other's cache
     * lines. */
    struct traffic_counter {
        _Atomic uint64_t written, read;
        char apart[48];
    } traffic[TRAFFIC_COUNTERS];
} tenant_page;

/* How urgently a waiting request needs a group's turn to end. */
typedef enum urgency {
    URGENCY_NONE,
    URGENCY_AFTER_LONG_SLICE, /* it has the same priority, and has itself given way */
    URGENCY_AFTER_SLICE,      /* it has the same priority */
    URGENCY_NOW,
} urgency;

#define WANTED_SLOTS 4096

/* It follows the tenant_page in its file, unless the tenant is too old. The daemon writes it, and
 * the tenant clears it when it connects. A group's slot is its id modulo WANTED_SLOTS, and groups
 * that share one see the greater urgency. Relaxed: it is advice, and publishes nothing. */
typedef struct wanted_page {
    _Atomic uint8_t urgencies[WANTED_SLOTS];
} wanted_page;

#define ELASTIC_SLOTS 4096

/* It follows the wanted_page, unless the tenant is too old. The tenant gives each elastic buffer a
 * slot. Relaxed, as that is. */
typedef struct elastic_page {
    _Atomic uint32_t changes; /* the daemon rings it when a ceiling has come or changed */
    uint32_t unused;
    struct elastic_slot {
        /* The daemon's: 1 more than the bytes that it asks the buffer to shrink to, or 0. */
        _Atomic uint64_t ceiling;
        /* The tenant's. The second is not 0 once the program has looked at the ceiling. */
        _Atomic uint64_t committed, listens;
    } slots[ELASTIC_SLOTS];
} elastic_page;

_Static_assert(sizeof(tenant_page) == 4096, "the shared layout");
