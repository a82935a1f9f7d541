/* The daemon's whole state, and the tenants in it. Everything that a tenant has hangs off its
 * record, and tenant_destroy() is the only way out. */
#pragma once

#include "base/socket.h"
#include "base/util.h"
#include "daemon/names.h"

typedef struct state {
    uint64_t incarnation;
    ledger ledger;
    names names;
    TAILQ_HEAD(, tenant) tenants;
    size_t holds;
    bool stopping;
    int exit_pipe[2]; /* hangs up when the daemon has gone */
} state;

typedef struct tenant_hold {
    uint64_t id; /* first, for compare_ids() */
    hold_kind kind;
    pool *pool;
    extent *extent;   /* NULL for a wait, or a draft without memory */
    name_entry *name; /* NULL for a buffer that was never a draft */
    bool replace;
} tenant_hold;

typedef struct tenant {
    TAILQ_ENTRY(tenant) link;
    state *state;
    credentials who;
    uint32_t version; /* 0 before the hello */
    char job[JOB_CAPACITY];
    void *holds;
    uint64_t resident;
    uint64_t shared;
} tenant;

/* Takes over who->groups on success. */
int tenant_create(state *state, const credentials *who, tenant **created);
void tenant_destroy(tenant *tenant);

/* A new hold has nothing, and no kind. */
int tenant_add_hold(tenant *tenant, uint64_t id, tenant_hold **added);
tenant_hold *tenant_find_hold(const tenant *tenant, uint64_t id);
void tenant_release_hold(tenant *tenant, tenant_hold *hold);

/* Changes what a hold is, and the accounts with it. The hold takes over a reference to `extent`, if
 * that is not the one that it has already. */
void tenant_set_hold(tenant *tenant, tenant_hold *hold, hold_kind kind, extent *extent);

/* One request being served. */
typedef struct exchange {
    tenant *tenant;
    daemon_request request;
    fd_list request_fds;
    daemon_reply reply;
    fd_list reply_fds;
} exchange;

/* Checks the request, carries it out and fills in the reply. A refusal changes nothing. */
void request_serve(exchange *exchange);

int serve_devices(exchange *exchange);
int serve_tenants(exchange *exchange);
int serve_segments(exchange *exchange);

/* These find the request's hold already made, or looked up. */
int serve_alloc(exchange *exchange, tenant_hold *hold);
int serve_open(exchange *exchange, tenant_hold *hold);
int serve_reserve(exchange *exchange, tenant_hold *hold);
int serve_publish(exchange *exchange, tenant_hold *hold);
int serve_abandon(exchange *exchange, tenant_hold *hold);
int serve_declare(exchange *exchange, tenant_hold *hold);
int serve_remove(exchange *exchange);
