/* The daemon's whole state, and the tenants in it. Everything that a tenant has hangs off its
 * record, and tenant_destroy() is the only way out. */
#pragma once

#include "daemon/daemon.h"
#include "daemon/names.h"

typedef struct tenant tenant;
typedef struct tenant_group tenant_group;

typedef struct user {
    uint64_t uid; /* first, for compare_ids() */
    account *account;
} user;

typedef struct job {
    LIST_ENTRY(job) link; /* if it is named */
    char name[JOB_CAPACITY];
    bool named; /* other tenants can join it */
    uid_t uid;
    uint64_t run; /* those that join it must give the same */
    int32_t priority;
    uint32_t share, max_share;
    bool configured;
    bool described; /* a tenant has given the settings that it was started with */
    payers payers;
    LIST_HEAD(, tenant) tenants;
} job;

typedef struct state {
    const daemon_options *options;
    uint64_t incarnation;
    uint64_t restarts; /* how many incarnations have handed their state on to this one */
    ledger ledger;
    names names;
    TAILQ_HEAD(, tenant) tenants;
    LIST_HEAD(, job) named_jobs;
    void *users;
    LIST_HEAD(, tenant_group) turn_takers;
    TAILQ_HEAD(waiter_list, waiter) waiters; /* in the order of arrival */
    LIST_HEAD(, vehicle) vehicles;
    int seat_events, seat_timer; /* an epoll of the seats' sockets and the timer */
    instant seat_alarm;
    size_t holds, configured_jobs;
    uint64_t last_mark;
    bool stopping;
    int exit_pipe[2]; /* hangs up when the daemon has gone */
} state;

typedef struct tenant_hold {
    uint64_t id; /* first, for compare_ids() */
    hold_kind kind;
    tenant_group *group;
    LIST_ENTRY(tenant_hold) link; /* newest first, among the group's turns or its other holds */
    pool *pool;
    extent *extent;   /* NULL for a wait, a turn, or a draft without memory */
    name_entry *name; /* NULL for a buffer that was never a draft */
    bool replace;
    bool asleep;
    bool is_copy;
    uint64_t label, outer, thread; /* of a turn */
    instant began;
} tenant_hold;

/* Something that a tenant has been told to do. It lapses unless it is repeated. */
typedef struct order {
    order_kind kind;
    bool taken;
    bool outdated; /* the group has been given more memory since it was taken */
    uint64_t serial;
    instant given, repeated;
} order;

struct tenant_group {
    uint64_t id;
    tenant *tenant;
    LIST_ENTRY(tenant_group) link, taker_link;
    char name[GROUP_CAPACITY];
    int32_t priority;
    unsigned references;
    LIST_HEAD(, tenant_hold) holds, turns;
    bool takes_turns;
    instant idle_since, busy_since;

    order order;
    order_kind obeyed; /* the last order reported on, if nothing has woken since */
    instant obeyed_at, slept_at, woke_at;
    int refusal;
    char reason[NAME_CAPACITY];

    /* While rivals wait, a new entry may join the group's turn only after a grace. See queue.c. */
    tenant_hold *doorstop;
    instant door_closed_at;
    unsigned door_closings;

    bool stuck; /* a mark for room.c */
};

struct tenant {
    TAILQ_ENTRY(tenant) link;
    LIST_ENTRY(tenant) job_link;
    state *state;
    credentials who;
    uint32_t version; /* 0 before the hello */
    job *job;         /* NULL before the hello */
    void *holds;
    LIST_HEAD(, tenant_group) groups;
    int bell; /* -1 unless it listens for orders */
    const tenant_page *spares;
    order trim;
    bool has_taken_turns;
    bool anchored; /* see DAEMON_ANCHOR */
    LIST_HEAD(, passenger) passengers;
};

/* Takes over who->groups on success. */
int tenant_create(state *state, const credentials *who, tenant **created);
void tenant_destroy(tenant *tenant);

/* Gives a reference to the group that a request names, making it if need be. */
int tenant_acquire_group(tenant *tenant, const daemon_request *request, tenant_group **group);
void group_drop(tenant_group *group);
void group_takes_turns(tenant_group *group);

/* A new hold has nothing, and no kind. */
int group_add_hold(tenant_group *group, uint64_t id, tenant_hold **added);
tenant_hold *tenant_find_hold(const tenant *tenant, uint64_t id);
void hold_release(tenant_hold *hold);

/* Changes what a hold is. It takes over a reference to `extent`, if that is not the one that it has
 * already. */
void hold_set(tenant_hold *hold, hold_kind kind, extent *extent);
void hold_set_asleep(tenant_hold *hold, bool asleep);
void hold_set_turn(tenant_hold *hold, const daemon_request *request);

/* Whether it is of a kind that sleeps. */
bool hold_can_sleep(const tenant_hold *hold);

/* What a tenant says that it keeps for reuse. `of_copies` may be NULL. */
uint64_t tenant_spare(const tenant *tenant, const pool *pool, uint64_t *of_copies);

typedef struct title {
    char text[JOB_CAPACITY + GROUP_CAPACITY + 32];
} title;

/* For messages. `group` may be NULL. */
title title_of(const tenant *tenant, const tenant_group *group);

/* Jobs and users: see job.c. */
int job_join(tenant *tenant, const char *name, bool named, uint64_t run);
void job_leave(tenant *tenant);
/* Whether it is an anchor whose process has connected again. */
bool tenant_is_superseded(const tenant *tenant);
/* By name, or by the pid of a tenant; "" is the asker's. Fails unless that may control it. */
int job_find(const tenant *asker, const char *name, job **found);
void users_clear(state *state);

/* Adds the host's pool, and applies the options. See setup.c. */
int state_set_up(state *state, const daemon_options *options);
int state_reserve(state *state);
void state_clear(state *state);
