/* Regions; the grants through which peers reach them; and remotes, which are the other end of a
 * grant. */
#pragma once

#include "client/hold.h"
#include "transfer/link.h"

struct carpool_region {
    /* These never change. */
    char name[REGION_NAME_CAPACITY]; /* first, for the tree; empty if it has none */
    carpool_engine *engine;
    char *address;
    uint64_t size;
    bool peers_write;
    bool read_only;
    pin pin; /* it has a hold if it is pool memory, until it is retired */

    gate gate; /* for this engine's own copies; closed by deregistering */
    LIST_ENTRY(carpool_region) link;
    SLIST_ENTRY(carpool_region) retired_link;
    unsigned references;
    unsigned waiters; /* threads that are deregistering it, and will retire it themselves */
    bool retired;
    LIST_HEAD(, grant) grants;
};

typedef struct grant {
    uint64_t id; /* first, for compare_ids() */
    carpool_peer *peer;
    carpool_region *region;
    LIST_ENTRY(grant) peer_link;
    LIST_ENTRY(grant) region_link;
    gate *gate; /* shared with a peer that may copy by itself; else `own_gate` */
    gate own_gate;
    unsigned unconfirmed; /* fences and revocations that the peer has not answered */
    bool silent;          /* it let a wait for that run out, so it is not waited for again */
} grant;

struct carpool_remote {
    uint64_t id; /* first, for compare_ids() */
    carpool_peer *peer;
    char name[REGION_NAME_CAPACITY];

    /* These do not change once it is open; but `address` is valid only inside the gate. */
    grant_offer offer;
    const struct transport *transport;
    bool mapped;
    char *address;
    gate *gate; /* as in the grant */
    gate own_gate;

    LIST_ENTRY(carpool_remote) link;
    unsigned references;
    bool listed; /* the peer may have a grant for it */
    bool answered;
    int refusal;
    fd_list fds;
    char reason[160];
};

void region_drop(carpool_region *region);

/* Begins to deregister: nothing new touches the region, and this engine's own copies have ended. */
void region_withdraw(carpool_region *region);

/* Lets go of a withdrawn region's memory if no grant is left. */
void region_retire_if_unused(carpool_region *region);

carpool_region *region_find(carpool_engine *engine, const char *name);

grant *grant_find(const carpool_peer *peer, uint64_t id);
void grant_fence(grant *grant);
void grant_revoke(grant *grant);
void grant_destroy(grant *grant);

/* Closes the gates of a link that has ended, and destroys the grants that are drained. If the peer
 * is `gone`, all are. */
void grants_close(carpool_peer *peer, bool gone);

void remote_drop(carpool_remote *remote);
void remotes_disconnect(carpool_peer *peer);

frame_handler on_lookup, on_release, on_fenced;
frame_handler on_grant, on_changed, on_fence, on_revoke;
