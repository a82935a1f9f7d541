/* Regions; the grants through which peers reach them; and remotes, which are the other end of a
 * grant. */
#pragma once

#include "client/memory/pin.h"
#include "transfer/transport.h"

struct carpool_region {
    /* These never change. */
    char name[REGION_NAME_CAPACITY]; /* first, for the tree; empty if it has none */
    carpool_engine *engine;
    char *address;
    uint64_t size;
    const device *card; /* NULL for host memory */
    bool peers_write;
    bool read_only;
    bool suspends;
    pin pin; /* it keeps pool memory until the region is retired */

    gate gate;      /* for this engine's own copies; closed by deregistering */
    gate page_gate; /* for what a transport copies on a peer's behalf; see page_gate_after() */
    LIST_ENTRY(carpool_region) link;
    task draining, retirement;
    _Atomic unsigned references; /* relaxed: they fall only under the lock; see pin_suspender */
    unsigned waiters; /* threads that are deregistering it, and will retire it themselves */
    unsigned active;  /* requests that have begun to use it */
    unsigned ungated; /* a transport's uses that no gate can stop */
    unsigned late;    /* a transport's uses that were told to stop, and will by themselves */
    bool retired, retiring;
    bool suspended; /* from the start of a sleep until the wake */
    LIST_HEAD(, grant) grants;
    size_t metadata_size;
    char *metadata;

    max_align_t state[]; /* see STATE_OF() */
};

typedef enum grant_stage {
    GRANT_ACTIVE,
    GRANT_SUSPENDING, /* the peer has been asked to */
    GRANT_SUSPENDED,
} grant_stage;

typedef struct grant {
    uint64_t id; /* first, for compare_ids() */
    carpool_peer *peer;
    carpool_region *region;
    LIST_ENTRY(grant) peer_link;
    LIST_ENTRY(grant) region_link;
    gate *gate; /* shared with a peer that may copy by itself; else `own_gate` */
    gate own_gate;
    grant_stage stage;
    uint32_t fenced_at;   /* the ticket from the last fence that was not for a sleep */
    bool knows_elastic;   /* the peer does */
    unsigned unconfirmed; /* fences and revocations that the peer has not answered */
    bool silent;          /* it let a wait for that run out, so it is not waited for again */
    bool ungated; /* the peer can bypass the gate, so only its answer says that it has stopped */
    uint64_t state[]; /* see STATE_OF() */
} grant;

struct carpool_remote {
    uint64_t id; /* first, for compare_ids() */
    carpool_peer *peer;
    char name[REGION_NAME_CAPACITY];

    /* These do not change once it is open, except for the offer's extent and key. */
    grant_offer offer;
    const struct transport *transport;
    bool has_card_atomics;
    bool stays_mapped; /* on the host, until its gate closes */
    void *metadata;
    size_t metadata_size;
    gate *gate; /* as in the grant */
    gate own_gate;
    page_set pages; /* with no bits unless the owner shares them */

    /* While it is attached. A mapping may be used only inside the gate, and if the region suspends,
     * only while counted in `active`. */
    char *address;
    const device *card; /* that it is mapped for; NULL for host memory */

    LIST_ENTRY(carpool_remote) link;
    task draining, detaching;
    unsigned references;
    unsigned active; /* as for a region */
    unsigned ungated;
    bool listed; /* the peer may have a grant for it */
    bool answered;
    bool attached;
    bool busy;      /* attaching or detaching, outside the lock */
    bool stopping;  /* it is closed, but our own copies are still inside its gate */
    bool suspended; /* until it has been attached again */
    bool resumed;
    unsigned fences_owed; /* answers; see remote_settle() */
    bool owes_suspension, owes_release;
    int refusal; /* the peer's, so that it has no grant */
    int failure; /* ours, to take its offer or to attach again */
    fd_list fds;
    char reason[160];
    char *transport_reason; /* NULL if it got the fastest */

    max_align_t state[]; /* see STATE_OF() */
};

extern service grant_service, remote_service;

/* What this side has given a peer. */
typedef struct link_grants {
    void *by_id;
    LIST_HEAD(, grant) list;
    size_t count;
    bool awaits_change;
} link_grants;

/* What this side has of a peer's regions. */
typedef struct link_remotes {
    void *by_id;
    LIST_HEAD(, carpool_remote) list;
    uint64_t last_id;
    uint64_t changes; /* FRAME_CHANGEDs received */
    bell bell;        /* for whoever waits to look one up, or to attach it */
} link_remotes;

static inline link_grants *grants_of(const carpool_peer *peer) {
    return STATE_OF(OF_LINK, peer, grant_service);
}

static inline link_remotes *remotes_of(const carpool_peer *peer) {
    return STATE_OF(OF_LINK, peer, remote_service);
}

void region_drop(carpool_region *region);

bool region_is_withdrawn(const carpool_region *region);

/* Lets go of a withdrawn region's memory if no grant is left. */
void region_retire_if_unused(carpool_region *region);

int region_compare_names(const void *left, const void *right);
carpool_region *region_find(carpool_engine *engine, const char *name);

/* Has the peers that wait for a name look again. */
void grants_announce_change(carpool_engine *engine);

/* On all links. */
uint64_t grants_in_use(const carpool_engine *engine);

grant *grant_find(const carpool_peer *peer, uint64_t id);
void grant_fence(grant *grant, bool suspend);
void grant_revoke(grant *grant);
void grant_destroy(grant *grant);
bool grant_is_drained(const grant *grant);

static inline bool grant_has_shared_gate(const grant *grant) {
    return grant->gate != &grant->own_gate;
}

/* Has the transports stop the accesses that the grant no longer allows. */
void grant_enforce(grant *grant);

/* Sends an offer of the region as it is now, as a FRAME_GRANT or a FRAME_RESUME. */
int grant_send_offer(grant *grant, frame_kind kind);

/* Makes one for a look-up. The result has a reference even after a failure, unless it is NULL. */
int remote_create(carpool_peer *peer, const char *name, carpool_remote **created);
carpool_remote *remote_find(const carpool_peer *peer, uint64_t id);
void remote_drop(carpool_remote *remote);

/* Nothing new touches it; it is then unmapped, and the peer is told. The gate stays, to refuse
 * later requests. */
void remote_close(carpool_remote *remote, uint32_t reason);

/* Detaches and answers the peer, as far as what still uses the remote allows. Call after a change.
 */
void remote_settle(carpool_remote *remote);

/* These may release the lock. It gets the transport that it had, or the link's forced one, or else
 * the first that can serve it. */
int remote_attach(carpool_remote *remote, instant deadline);
void remote_warm_up(carpool_remote *remote);

/* Of the bits, as far as they are the region's. */
static inline uint64_t remote_page_set_size(const carpool_remote *remote) {
    return page_set_size(remote->offer.offset + remote->offer.size, remote->offer.extent_size);
}

/* The transport for its atomics. */
static inline const transport *remote_atomics(const carpool_remote *remote) {
    return remote->transport->maps ? remote->transport : remote->peer->engine->services->fallback;
}
