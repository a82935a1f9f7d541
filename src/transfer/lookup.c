/* Looking up a peer's region. */
#include "base/fork.h"
#include "base/text.h"
#include "device/host.h"
#include "transfer/register.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LEAST_TIMEOUT SECOND /* for an answer, however short the caller's timeout */

static int map_gate(carpool_remote *remote) {
    if (!remote->peer->connection.local || remote->peer->credentials.uid != geteuid())
        return fail(EPROTO, "it offers memory that only a peer of the same user may");
    if (remote->fds.truncated)
        return fail(EMFILE, "too many open files; raise 'ulimit -n'");
    int page = fd_list_take(&remote->fds);
    void *address = NULL;
    int status = host_map_part(page, 0, sizeof(gate), CARPOOL_READ_WRITE, &address);
    fd_close(&page);
    if (status == 0)
        remote->gate = address;
    return status;
}

/* The extent's fd stays for the transport. */
static int map_page_set(carpool_remote *remote) {
    const grant_offer *offer = &remote->offer;
    if (!offer->extent_size || offer->extent_size > INT64_MAX / 2 || offer->extent > INT64_MAX ||
        offer->extent % sizeof(uint64_t) || !range_fits(offer->offset, offer->size, INT64_MAX))
        return fail(EPROTO, "it offers an elastic buffer that cannot be");
    remote->pages = (page_set){.page_size = offer->extent_size, .lead = offer->offset};
    if (!(offer->flags & OFFER_GATE) || !(offer->flags & OFFER_EXTENT))
        return 0;
    void *bits = NULL;
    int status = host_map_part(remote->fds.count ? remote->fds.fds[0] : -1, offer->extent,
                               remote_page_set_size(remote), CARPOOL_READ, &bits);
    remote->pages.bits = bits;
    return status;
}

static int take_offer(carpool_remote *remote, frame *frame) {
    size_t size = frame->header.count;
    memcpy(&remote->offer, frame->body, sizeof remote->offer);
    remote->offer.device[sizeof remote->offer.device - 1] = '\0';
    remote->fds = frame->fds;
    frame->fds = (fd_list){0};
    if (size && !(remote->metadata = malloc(size)))
        return fail_no_memory();
    if (size)
        memcpy(remote->metadata, frame->body + frame->header.size - size, size);
    remote->metadata_size = size;
    int status = remote->offer.flags & OFFER_GATE ? map_gate(remote) : 0;
    return status == 0 && remote->offer.flags & OFFER_ELASTIC ? map_page_set(remote) : status;
}

static bool on_grant(carpool_peer *peer, frame *frame) {
    const frame_header *header = &frame->header;
    carpool_remote *remote = remote_find(peer, frame->header.grant);
    if (!remote)
        return true; /* its caller gave up, and has released it */
    if (remote->answered || header->count > CARPOOL_MAX_METADATA ||
        (!header->status && header->size < sizeof remote->offer + header->count))
        return false;
    remote->answered = true;
    remote->refusal = header->status;
    if (remote->refusal)
        memcpy(remote->reason, frame->body, MIN(header->size, sizeof remote->reason - 1));
    else if ((remote->failure = take_offer(remote, frame)) < 0)
        text_copy(remote->reason, sizeof remote->reason, carpool_error());
    text_make_printable(remote->reason);
    bell_ring(&remotes_of(peer)->bell);
    return true;
}

static bool on_changed(carpool_peer *peer, frame *frame) {
    (void)frame;
    remotes_of(peer)->changes++;
    bell_ring(&remotes_of(peer)->bell);
    return true;
}

static bool on_revoke(carpool_peer *peer, frame *frame) {
    carpool_remote *remote = remote_find(peer, frame->header.grant);
    if (remote) {
        remote_close(remote, TICKET_DEREGISTERED);
        requests_review_parked(peer->engine);
    }
    return true;
}

service lookup_service = {
    .handlers = {
        [FRAME_GRANT] = on_grant, [FRAME_CHANGED] = on_changed, [FRAME_REVOKE] = on_revoke}};

static int accept_offer(carpool_remote *remote, instant deadline) {
    if (remote->refusal || remote->failure)
        return fail(remote->refusal ? remote->refusal : -remote->failure, "%s", remote->reason);
    int status = remote->listed && !remote->suspended ? remote_attach(remote, deadline) : -ENOENT;
    if (remote->peer->end_reason)
        return fail(ECONNRESET, "%s", remote->peer->end_reason);
    if (!remote->listed || status == -ENOENT)
        return fail(ENOENT, "it has just deregistered that region, or put it to sleep");
    return status;
}

/* Asks once. The result has a reference even after a failure, unless it is NULL. */
static int ask(carpool_peer *peer, const char *name, instant deadline, carpool_remote **asked) {
    int status = remote_create(peer, name, asked);
    if (status != 0)
        return status;
    carpool_remote *remote = *asked;
    link_send(
        peer,
        (frame_header){.kind = FRAME_LOOKUP, .size = strlen(name), .grant = remote->id, .value = 1},
        name);
    deadline = MAX(deadline, clock_now() + LEAST_TIMEOUT);
    while (status == 0 && !remote->answered && remote->listed && !peer->end_reason)
        status = engine_wait(peer->engine, &remotes_of(peer)->bell, deadline);
    if (status < 0)
        return status == -ETIMEDOUT ? fail(ETIMEDOUT, "it does not answer") : status;
    return peer->end_reason ? fail(ECONNRESET, "%s", peer->end_reason)
                            : accept_offer(remote, deadline);
}

static int look_up(carpool_peer *peer, const char *name, instant deadline, carpool_remote **found) {
    for (;;) {
        uint64_t changes = remotes_of(peer)->changes;
        int status = ask(peer, name, deadline, found);
        if (status == 0)
            return 0;
        bool just_missed = *found && (*found)->answered && !(*found)->refusal;
        saved_error refusal;
        error_save(&refusal);
        if (*found)
            remote_drop(*found);
        error_restore(&refusal);
        if (status != -ENOENT || clock_now() >= deadline)
            return status;
        for (status = 0;
             !status && !just_missed && remotes_of(peer)->changes == changes && !peer->end_reason;)
            status = engine_wait(peer->engine, &remotes_of(peer)->bell, deadline);
        if (status < 0)
            return status == -ETIMEDOUT ? fail(ENOENT, "after waiting, %s", refusal.text) : status;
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
    peer->waits++;
    link_start_heartbeats(peer);
    link_unmute(peer);
    status = look_up(peer, name, deadline_after(timeout), &remote);
    peer->waits--;
    if (status == 0) {
        remote_warm_up(remote);
        *opened = remote;
    }
    engine_unlock(peer->engine);
    return status != 0
               ? fail_while(status, "cannot open the region \"%s\" of %s", name, peer->address)
               : 0;
}
