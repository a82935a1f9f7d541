/* What a peer is given of a region. One of the same user on this machine is trusted to copy by
 * itself. Any other gets only checked frames, or a whole segment that nobody can change. */
#include "base/error.h"
#include "base/file.h"
#include "base/fork.h"
#include "base/text.h"
#include "device/host.h"
#include "transfer/region.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_GRANTS 16384 /* for one link; each may take a mapping */

grant *grant_find(const carpool_peer *peer, uint64_t id) {
    return tree_find(&peer->grants, &id, compare_ids);
}

static bool has_shared_gate(const grant *grant) {
    return grant->gate != &grant->own_gate;
}

void grant_destroy(grant *grant) {
    if (has_shared_gate(grant))
        host_unmap_part(grant->gate, sizeof(gate));
    tdelete(grant, &grant->peer->grants, compare_ids);
    grant->peer->grant_count--;
    LIST_REMOVE(grant, peer_link);
    LIST_REMOVE(grant, region_link);
    region_retire_if_unused(grant->region);
    free(grant);
}

static int offer_gate(grant *grant, grant_offer *offer, fd_list *fds) {
    int fd = memfd_sized("carpool-gate", host_page_size());
    if (fd < 0)
        return fd;
    fd_list_add(fds, fd);
    void *page = NULL;
    int status = host_map_part(fd, 0, sizeof(gate), CARPOOL_READ_WRITE, &page);
    if (status < 0)
        return status;
    grant->gate = page;
    offer->flags |= OFFER_GATE;
    offer->thread = grant->peer->engine->progress_id;
    offer->address = (uintptr_t)grant->region->address;
    offer->probe = (uintptr_t)&grant->peer->engine->probe;
    return 0;
}

static int offer_extent(const grant *grant, grant_offer *offer, fd_list *fds) {
    const carpool_region *region = grant->region;
    hold *hold = region->pin.hold;
    extent_handle copy = NO_EXTENT;
    int status = host_operations.export(&host_device, &hold->extent, region->peers_write, 0, &copy);
    fd_list_add(fds, copy.fd);
    offer->flags |= OFFER_EXTENT;
    offer->offset = (uint64_t)(region->address - hold->address);
    offer->token = copy.token;
    text_copy(offer->device, sizeof offer->device, host_device.uuid);
    return status;
}

static int make_offer(grant *grant, grant_offer *offer, fd_list *fds) {
    const carpool_region *region = grant->region;
    const hold *hold = region->pin.hold;
    *offer = (grant_offer){.size = region->size, .flags = region->peers_write ? OFFER_WRITABLE : 0};
    if (!grant->peer->local)
        return 0;
    bool trusted = grant->peer->credentials.uid == geteuid();
    int status = trusted ? offer_gate(grant, offer, fds) : 0;
    if (status < 0 || !hold || hold->access == CARPOOL_COPY_ON_WRITE)
        return status;
    bool harmless = region->size == hold->size && host_is_sealed(hold->extent.fd);
    return trusted || harmless ? offer_extent(grant, offer, fds) : 0;
}

static int create_grant(carpool_peer *peer, uint64_t id, const char *name, grant_offer *offer,
                        fd_list *fds) {
    carpool_region *region = region_find(peer->engine, name);
    peer->awaits_change |= !region;
    if (!region)
        return fail(ENOENT, "it has no such region");
    if (peer->grant_count == MAX_GRANTS)
        return fail(EMFILE, "%d of its regions are open already; close some", MAX_GRANTS);
    grant *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    *fresh = (grant){.id = id, .peer = peer, .region = region, .gate = &fresh->own_gate};
    peer->grant_count++;
    LIST_INSERT_HEAD(&peer->grant_list, fresh, peer_link);
    LIST_INSERT_HEAD(&region->grants, fresh, region_link);
    int status = tsearch(fresh, &peer->grants, compare_ids) ? make_offer(fresh, offer, fds)
                                                            : fail_no_memory();
    if (status < 0)
        grant_destroy(fresh);
    return status < 0 ? fail_while(status, "on its side") : 0;
}

bool on_lookup(carpool_peer *peer, frame *frame) {
    char name[REGION_NAME_CAPACITY] = "";
    if (frame->header.size >= sizeof name || grant_find(peer, frame->header.grant))
        return false;
    memcpy(name, frame->body, frame->header.size);
    grant_offer offer;
    fd_list fds = {0};
    int status = create_grant(peer, frame->header.grant, name, &offer, &fds);
    frame_header header = {.kind = FRAME_GRANT,
                           .status = (uint16_t)-status,
                           .size = status < 0 ? (uint32_t)strlen(carpool_error()) : sizeof offer,
                           .grant = frame->header.grant};
    struct frame *reply =
        link_send(peer, header, status < 0 ? (const void *)carpool_error() : &offer);
    if (reply && status == 0)
        reply->fds = fds;
    else
        fd_list_close(&fds);
    return true;
}

bool on_release(carpool_peer *peer, frame *frame) {
    grant *grant = grant_find(peer, frame->header.grant);
    if (grant)
        grant_destroy(grant);
    return true;
}

static void tell(grant *grant, frame_kind kind) {
    frame_header header = {.kind = kind, .grant = grant->id, .value = gate_ticket(grant->gate)};
    grant->unconfirmed += link_send(grant->peer, header, NULL) != NULL;
}

void grant_fence(grant *grant) {
    gate_fence(grant->gate);
    if (!has_shared_gate(grant) && !(gate_ticket(grant->gate) & TICKET_CLOSED))
        tell(grant, FRAME_FENCE);
}

bool on_fenced(carpool_peer *peer, frame *frame) {
    grant *grant = grant_find(peer, frame->header.grant);
    if (grant && grant->unconfirmed) {
        grant->unconfirmed--;
        grant->silent = false;
    }
    return true;
}

void grant_revoke(grant *grant) {
    gate_set_ticket(grant->gate, TICKET_DEREGISTERED);
    tell(grant, FRAME_REVOKE);
}

void grants_close(carpool_peer *peer, bool gone) {
    grant *each = NULL, *next = NULL;
    LIST_FOREACH_SAFE(each, &peer->grant_list, peer_link, next) {
        gate_set_ticket(each->gate, TICKET_DISCONNECTED);
        if (gone || gate_is_drained(each->gate))
            grant_destroy(each);
    }
}
