/* Looking up a peer's region, and letting go of it. */
#include "base/error.h"
#include "base/fork.h"
#include "base/text.h"
#include "device/host.h"
#include "transfer/transport.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LEAST_PATIENCE SECOND /* for an answer, however short the caller's timeout */
#define POPULATE_STEP (32 * MIB)

static carpool_remote *find(const carpool_peer *peer, const frame *frame) {
    return tree_find(&peer->remotes, &frame->header.grant, compare_ids);
}

/* Stops copies, unmaps, and tells the peer. The gate stays, to refuse later requests. */
static void release(carpool_remote *remote, uint32_t reason) {
    if (!remote->listed)
        return;
    remote->listed = false;
    gate_close_and_drain(remote->gate, reason);
    if (remote->transport && remote->transport->detach)
        remote->transport->detach(remote);
    fd_list_close(&remote->fds);
    tdelete(remote, &remote->peer->remotes, compare_ids);
    LIST_REMOVE(remote, link);
    if (!remote->refusal)
        link_send(remote->peer, (frame_header){.kind = FRAME_RELEASE, .grant = remote->id}, NULL);
}

void remote_drop(carpool_remote *remote) {
    if (--remote->references)
        return;
    release(remote, TICKET_DEREGISTERED);
    if (remote->gate != &remote->own_gate)
        host_unmap_part(remote->gate, sizeof(gate));
    link_drop_user(remote->peer);
    free(remote);
}

void remotes_disconnect(carpool_peer *peer) {
    while (!LIST_EMPTY(&peer->remote_list))
        release(LIST_FIRST(&peer->remote_list), TICKET_DISCONNECTED);
    bell_ring(&peer->lookup_bell);
}

bool on_grant(carpool_peer *peer, frame *frame) {
    carpool_remote *remote = find(peer, frame);
    if (!remote)
        return true; /* its caller gave up, and has released it */
    if (remote->answered || (!frame->header.status && frame->header.size < sizeof remote->offer))
        return false;
    remote->answered = true;
    remote->refusal = frame->header.status;
    if (remote->refusal)
        memcpy(remote->reason, frame->body, MIN(frame->header.size, sizeof remote->reason - 1));
    else
        memcpy(&remote->offer, frame->body, sizeof remote->offer);
    remote->offer.device[sizeof remote->offer.device - 1] = '\0';
    remote->fds = frame->fds;
    frame->fds = (fd_list){0};
    bell_ring(&peer->lookup_bell);
    return true;
}

bool on_changed(carpool_peer *peer, frame *frame) {
    (void)frame;
    peer->changes++;
    bell_ring(&peer->lookup_bell);
    return true;
}

bool on_fence(carpool_peer *peer, frame *frame) {
    carpool_remote *remote = find(peer, frame);
    if (remote) /* a shared gate is fenced in place */
        gate_set_ticket(&remote->own_gate, (uint32_t)frame->header.value & ~TICKET_CLOSED);
    link_send(peer, (frame_header){.kind = FRAME_FENCED, .grant = frame->header.grant}, NULL);
    return true;
}

bool on_revoke(carpool_peer *peer, frame *frame) {
    carpool_remote *remote = find(peer, frame);
    if (remote)
        release(remote, TICKET_DEREGISTERED);
    return true;
}

static int check_connected(const carpool_peer *peer) {
    return peer->end_reason ? fail(ECONNRESET, "%s", peer->end_reason) : 0;
}

static int map_gate(carpool_remote *remote) {
    if (!remote->peer->local || remote->peer->credentials.uid != geteuid())
        return fail(EPROTO, "it offers memory that only a peer of the same user may");
    int page = fd_list_take(&remote->fds);
    void *address = NULL;
    int status = host_map_part(page, 0, sizeof(gate), CARPOOL_READ_WRITE, &address);
    fd_close(&page);
    if (status == 0)
        remote->gate = address;
    return status;
}

static int accept_offer(carpool_remote *remote) {
    if (remote->refusal)
        return fail(remote->refusal, "%s", remote->reason);
    if (!remote->listed)
        return fail(ENOENT, "it has just deregistered that region");
    if (remote->fds.truncated)
        return fail(EMFILE, "too many open files; raise 'ulimit -n'");
    int status = remote->offer.flags & OFFER_GATE ? map_gate(remote) : 0;
    if (status == 0)
        status = transport_attach(remote);
    fd_list_close(&remote->fds);
    return status;
}

/* Asks once. The result has a reference even after a failure, unless it is NULL. */
static int ask(carpool_peer *peer, const char *name, instant deadline, carpool_remote **asked) {
    carpool_remote *remote = *asked = malloc(sizeof *remote);
    if (!remote)
        return fail_no_memory();
    *remote = (carpool_remote){
        .id = ++peer->last_grant, .peer = peer, .gate = &remote->own_gate, .references = 1};
    text_copy(remote->name, sizeof remote->name, name);
    link_add_user(peer);
    if (!tsearch(remote, &peer->remotes, compare_ids))
        return fail_no_memory();
    remote->listed = true;
    LIST_INSERT_HEAD(&peer->remote_list, remote, link);
    link_send(peer, (frame_header){.kind = FRAME_LOOKUP, .size = strlen(name), .grant = remote->id},
              name);
    deadline = MAX(deadline, clock_now() + LEAST_PATIENCE);
    int status = 0;
    while (status == 0 && !remote->answered && !peer->end_reason)
        status = engine_wait(peer->engine, &peer->lookup_bell, deadline);
    if (status < 0)
        return status == -ETIMEDOUT ? fail(ETIMEDOUT, "it does not answer") : status;
    status = check_connected(peer);
    return status < 0 ? status : accept_offer(remote);
}

static int look_up(carpool_peer *peer, const char *name, instant deadline, carpool_remote **found) {
    for (;;) {
        uint64_t changes = peer->changes;
        int status = ask(peer, name, deadline, found);
        if (status == 0)
            return 0;
        bool just_missed = *found && (*found)->answered && !(*found)->refusal;
        if (*found)
            remote_drop(*found);
        if (status != -ENOENT || clock_now() >= deadline)
            return status;
        for (status = 0; !status && !just_missed && peer->changes == changes && !peer->end_reason;)
            status = engine_wait(peer->engine, &peer->lookup_bell, deadline);
        if (status < 0)
            return status == -ETIMEDOUT ? fail(ENOENT, "after waiting, it has no such region")
                                        : status;
    }
}

/* So that the first transfer is as fast as later ones. In steps, because a fence waits for each. */
static void populate(const carpool_remote *remote) {
    for (uint64_t at = 0; remote->mapped && at < remote->offer.size; at += POPULATE_STEP) {
        uint32_t ticket = gate_ticket(remote->gate);
        if (!gate_enter(remote->gate, ticket))
            return;
        host_populate(remote->address + at, MIN(POPULATE_STEP, remote->offer.size - at));
        gate_leave(remote->gate, ticket);
    }
}

int carpool_remote_open(carpool_peer *peer, const char *name, double timeout,
                        carpool_remote **opened) {
    int status = engine_check_process(peer->engine);
    if (status == 0)
        status = name_check("the region's name", name, REGION_NAME_CAPACITY);
    if (status < 0)
        return status;
    carpool_remote *remote = NULL;
    engine_lock(peer->engine);
    status = look_up(peer, name, deadline_after(timeout), &remote);
    engine_unlock(peer->engine);
    if (status != 0)
        return fail_while(status, "cannot open the region \"%s\" of %s", name, peer->address);
    populate(remote);
    *opened = remote;
    return 0;
}

uint64_t carpool_remote_size(const carpool_remote *remote) {
    return remote->offer.size;
}

carpool_access carpool_remote_access(const carpool_remote *remote) {
    return remote->offer.flags & OFFER_WRITABLE ? CARPOOL_READ_WRITE : CARPOOL_READ;
}

const char *carpool_remote_transport(const carpool_remote *remote) {
    return remote->transport->name;
}

void carpool_remote_close(carpool_remote *remote) {
    if (!remote || engine_is_inherited(remote->peer->engine))
        return;
    carpool_engine *engine = remote->peer->engine;
    engine_lock(engine);
    remote_drop(remote);
    engine_unlock(engine);
}
