/* The accounts: who is connected, and what each holds. Everything that a tenant has hangs off its
 * record. They call no other part of the daemon: they note what the keeper and the waiting requests
 * must hear, and state_settle() passes that on. */
#pragma once

#include "daemon/accounts/names.h"
#include "daemon/daemon.h"

#include <sys/stat.h>

typedef struct tenant tenant;
typedef struct tenant_group tenant_group;

typedef struct user {
    uint64_t uid; /* first, for compare_ids() */
    account *account;
    usage usages[MAX_LISTENERS];
} user;

/* A socket that the daemon listens on, and the limits of those who come by it. */
typedef struct listener {
    char path[PATH_MAX];
    int lock, fd;
    struct stat folder; /* as it was at the start, for making it again */
    int32_t max_priority;
    int32_t top_group_priority; /* of its tenants' groups, if it has a ceiling; at least 0 */
    account *account;
} listener;

typedef struct job {
    LIST_ENTRY(job) link; /* if it is named */
    char name[JOB_CAPACITY];
    bool named; /* other tenants can join it */
    uid_t uid;
    unsigned listener;
    uint64_t run; /* those that join it must give the same */
    int32_t priority;
    uint32_t share, max_share;
    bool configured;
    bool described; /* a tenant has given the settings that it was started with */
    payers payers;
    LIST_HEAD(, tenant) tenants;
    change change;
} job;

/* See holdings.h. Row 0 stays empty. */
typedef struct holdings {
    int fd;
    struct kept_hold *rows;
    uint32_t capacity, last, first_free;
} holdings;

typedef struct accounts {
    const daemon_options *options;
    uint64_t restarts; /* how many incarnations have handed their state on to this one */
    ledger ledger;
    names names;
    holdings holdings;
    TAILQ_HEAD(, tenant) tenants;
    LIST_HEAD(, job) named_jobs;
    void *users;
    LIST_HEAD(, tenant_group) turn_takers, elastic_groups;
    size_t holds, configured_jobs;
    uint64_t last_mark;
    bool wanted_changed, ceilings_changed; /* see wanted_publish() and ceilings_publish() */
    listener listeners[MAX_LISTENERS];
    size_t listener_count;
    int knocker; /* see protocol/knock.h; -1 if there is none */
    change listeners_change;
    unsigned file_limit;
    size_t user_count;

    size_t awaited; /* see tenant_is_awaited() */
    /* While recovery_is_blind(), each extent that was kept has a reference here. */
    SLIST_HEAD(, extent) recovering;
} accounts;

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
    bool fixed;     /* see FLAG_FIXED */
    bool sleeps;    /* although it is an attachment on the host */
    bool watches;   /* its name */
    bool was_draft; /* when it was declared, but an earlier daemon had published it */
    uint64_t label, outer, thread; /* of a turn */
    instant began;
    uint32_t row;            /* in the holdings; 0 if it has none */
    struct elastic *elastic; /* NULL unless it is an elastic buffer */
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
    LIST_ENTRY(tenant_group) link, taker_link, elastic_link;
    char name[GROUP_CAPACITY];
    int32_t priority;
    unsigned references;
    LIST_HEAD(, tenant_hold) holds, turns;
    LIST_HEAD(, elastic) elastics;
    bool takes_turns;
    instant idle_since, busy_since;

    order order;
    order_kind obeyed; /* the last order reported on, if nothing has woken since */
    instant obeyed_at, slept_at, woke_at, checked_at;
    int refusal;
    char reason[NAME_CAPACITY];

    /* While rivals wait, new entries join the group's turn only at times. See precedence.c. */
    tenant_hold *held_open_by;
    instant joining_ended_at;
    unsigned joining_periods;

    /* See ranks.h. */
    uint64_t round;
    instant ranks_busy_since, grew_at;

    bool is_leaving; /* it is giving up its memory piece by piece; see FLAG_GRADUAL */

    /* For reports. */
    uint64_t swaps;
    unsigned waiters;
    instant waiting_since, waited; /* the second, before the first */

    urgency urgency, shown_urgency; /* see wanted.h */
    instant wanted_by;

    bool stuck; /* the rest are scratch marks for admission */
    uint64_t counted_in;
    uint64_t part, offer; /* see shrinking.h */
};

struct tenant {
    TAILQ_ENTRY(tenant) link;
    LIST_ENTRY(tenant) job_link;
    accounts *accounts;
    uint64_t id;    /* under which it is kept; 0 if it is not */
    uint64_t token; /* its own choice, by which a later daemon knows it */
    credentials who;
    usage *usage;
    int pidfd; /* a child may keep the socket open, so only this tells of the tenant's death */
    struct client *client; /* the server's, and so is the socket */
    int socket;            /* -1 if it has no connection */
    uint32_t version;      /* 0 before the hello */
    job *job;              /* NULL before the hello */
    void *holds;
    LIST_HEAD(, tenant_group) groups;
    unsigned group_count;
    int bell; /* -1 unless it listens for orders */
    const tenant_page *spares;
    wanted_page *wanted;
    elastic_page *elastic_page; /* in the same mapping; it may be NULL */
    order trim;
    bool has_taken_turns;
    unsigned hold_count;
    bool has_holds;      /* here, or with an earlier daemon */
    bool absent;         /* known from an earlier daemon, and not yet back */
    bool opaque;         /* what it holds is not kept, or was not by an earlier daemon */
    bool place_taken;    /* absent, and its process has connected */
    bool returning;      /* absent, and its process has begun to declare */
    instant expected_by; /* if it is absent: until when others wait for it */
    bool anchored;       /* see DAEMON_ANCHOR */
    bool passes;         /* it visits in one of the last places: see usage.c */
    bool visits;         /* it was let in past a limit */
    bool awaits_survey;  /* it has been told to, and has not yet asked again */
    bool answers_checks;
    LIST_HEAD(, scheduled_process) seats;
    change change;
};

/* Takes over who->groups on success. */
int tenant_create(accounts *accounts, const credentials *who, tenant **created);
/* For state_remove_tenant(), once the tenant has no seats and no waiting requests. */
void tenant_destroy(tenant *tenant);

/* These have the keeper told. */
void tenant_changed(tenant *tenant);
void job_changed(accounts *accounts, job *job);

/* Has its agent, if it has one, ask for orders. One whose connection has gone makes another. */
void tenant_ring(const tenant *tenant);

#define TIME_TO_RETURN SECOND

/* Whether it is absent, and may have memory. No more is granted until it is back or has died, or
 * else, unless it is opaque, until its time to return has passed. */
bool tenant_is_awaited(const tenant *tenant);
/* Whether one that is awaited is opaque. */
bool recovery_is_blind(const accounts *accounts);
/* Lets go of the extents that were kept while it was. */
void recovery_end(accounts *accounts);
/* Both give -EINPROGRESS: the first only while an absent tenant holds up every grant. */
int explain_recovery(const accounts *accounts);
int explain_absence(const tenant *tenant);

/* Limits on what a user takes of the daemon. Each fails unless there is room for so many more. */
#define FILES_OF_A_CONNECTION 3 /* with the pidfd and the bell */
#define FILES_OF_A_WATCH 2
#define FILES_OF_A_SEAT 2

typedef struct welcome {
    bool visits, passes; /* as in a tenant */
    tenant *absent;      /* whose place it takes, or NULL */
    tenant *displaced;   /* which must be dismissed first, or NULL */
} welcome;

int usage_check_connection(accounts *accounts, const credentials *who, const usage *counted,
                           welcome *welcome);
int tenant_check_usage(tenant *tenant, usage more);

/* Gives a reference to the group that a request names, making it if need be. */
int tenant_acquire_group(tenant *tenant, const daemon_request *request, tenant_group **group);
void group_drop(tenant_group *group);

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
void job_admit(job *job, tenant *tenant);
int job_create(tenant *tenant, uint64_t id, const char *name, bool named, job **created);
void job_leave(tenant *tenant);
/* Whether it is an anchor, or absent, and its process has connected again. */
bool tenant_is_superseded(const tenant *tenant);
/* By name, or by the pid of a tenant; "" is the asker's. Fails unless that may control it. */
int job_find(const tenant *asker, const char *name, job **found);
/* Fills in all but the job. */
int payers_find(accounts *accounts, uid_t uid, unsigned listener, payers *found);
void users_clear(accounts *accounts);
