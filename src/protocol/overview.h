/* An overview is the daemon's whole ledger at one instant, for ps, top and /metrics. It is a run of
 * parts, each a kind, a size and a record; so records may grow at their ends, and kinds be added.
 * Devices go by the daemon's names for them. */
#pragma once

#include "protocol/listings.h"

#include <stdbool.h>
#include <stdio.h>

#define NO_QUOTA UINT64_MAX

typedef enum overview_part {
    PART_DAEMON = 1, /* a daemon_record */
    PART_DEVICE,     /* a pool_record */
    PART_JOB,        /* no record: the tenants up to the next of these are one job */
    PART_TENANT,     /* a tenant_record */
    PART_STAKE,      /* a stake_record, of the last tenant */
    PART_SEGMENT,    /* a segment_record */
    PART_GROUP,      /* a group_record, of the last tenant */
} overview_part;

typedef struct daemon_record {
    uint64_t incarnation, restarts;
    int64_t taken;     /* an instant */
    uint64_t requests; /* that are queued */
} daemon_record;

typedef struct pool_record {
    char name[UUID_CAPACITY];
    uint64_t segments, segment_bytes; /* of every user; the bytes are those that are resident */
    uint32_t has_pool, unused;        /* a device whose time is scheduled need not have one */
    device_record device;
} pool_record;

/* What a tenant has on a device. A segment that several tenants of a job have awake counts as
 * attached for the first alone, so that the sum is the job's. */
typedef struct stake_record {
    char device[UUID_CAPACITY];
    uint64_t own;         /* buffers, drafts and saved copies, less the spare */
    uint64_t intercepted; /* from the vendor's allocator, so not of the pool */
    uint64_t attached, asleep;
    uint64_t time, preemptions;
    uint64_t quota;   /* the job's */
    uint64_t charged; /* the job's memory in the pool, which includes segments that it made */
    uint32_t has_own_quota, has_seat;
} stake_record;

typedef enum group_state {
    GROUP_IDLE,
    GROUP_ASLEEP, /* some of it, at least */
    GROUP_QUEUED,
    GROUP_IN_TURN,
    GROUP_STATES,
} group_state;

/* Its bytes include its spares, and count a segment once however many handles it has. The counters
 * start again with each daemon, and whenever the group has held nothing. */
typedef struct group_record {
    char name[GROUP_CAPACITY];
    int32_t priority;
    uint32_t state; /* a group_state */
    uint64_t resident, shared, asleep;
    uint64_t swaps;      /* times that it has gone to sleep */
    uint64_t waited;     /* nanoseconds for which it has had a request in the queue */
    uint32_t outdated;   /* segments of which it has an older version than the newest */
    uint32_t is_notable; /* for a table: it has a name or takes turns, or is asleep, outdated or
                            elastic */
    uint64_t elastics;   /* how many elastic buffers it has; the rest are their sums */
    uint64_t committed, minimum, wanted;
} group_record;

const char *group_state_name(uint32_t state);

typedef struct overview_group {
    group_record record;
    size_t tenant;
} overview_group;

typedef struct overview_tenant {
    tenant_record record;
    size_t job; /* from 0; the tenants of a job are adjacent, oldest first */
    stake_record *stakes;
    size_t stake_count;
    overview_group *groups; /* the newest first */
    size_t group_count;
} overview_tenant;

/* Every string in it is printable. */
typedef struct overview {
    daemon_record daemon;
    pool_record *devices;
    overview_tenant *tenants;
    stake_record *stakes;
    segment_record *segments;
    overview_group *groups;
    size_t device_count, job_count, tenant_count, stake_count, segment_count, group_count;
} overview;

/* A failure shows in ferror(). */
void overview_write(FILE *out, overview_part kind, const void *record, size_t size);

/* These leave the overview empty if they fail. The second closes the blob, or passes on the failure
 * that `fd` is. */
int overview_parse(const char *bytes, size_t size, overview *parsed);
int overview_read(int fd, overview *parsed);
void overview_clear(overview *overview);

/* What counts against the quota of a tenant's job on a device. */
uint64_t overview_quota_used(const overview *overview, const overview_tenant *tenant,
                             const char *device);

/* The same as a percentage of the quota, on the device where it is largest; negative if there is
 * no quota. */
double overview_quota_percent(const overview *overview, const overview_tenant *tenant);
