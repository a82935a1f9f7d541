/* What a peer is given of a region. One of the same user on this machine is trusted to copy by
 * itself. Any other gets only checked frames, or a whole segment that nobody can change. */
#include "base/error.h"
#include "base/file.h"
#include "base/fork.h"
#include "base/text.h"
#include "device/host.h"
#include "transfer/link/limits.h"
#include "transfer/region/region.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_GRANTS 16384      /* for one link */
#define FEW_UNSENT (16 * KIB) /* of offers, which hold their fds until they are sent */
#define USUAL_MAPPINGS 65530

typedef struct engine_grants {
    budget all;
    budget shared_gates; /* those that take a mapping */
} engine_grants;

static engine_grants *budgets_of(const carpool_engine *engine) {
    return STATE_OF(OF_ENGINE, engine, grant_service);
}

uint64_t grants_in_use(const carpool_engine *engine) {
    return budgets_of(engine)->all.used;
}

grant *grant_find(const carpool_peer *peer, uint64_t id) {
    return tree_find(&grants_of(peer)->by_id, &id, compare_ids);
}

static bool is_trusted(const carpool_peer *peer) {
    return peer->connection.local && peer->credentials.uid == geteuid();
}

void grant_enforce(grant *grant) {
    CALL_EACH(grant->peer->engine->services->transports, fence, grant);
}

void grant_destroy(grant *grant) {
    budgets_of(grant->peer->engine)->all.used--;
    budgets_of(grant->peer->engine)->shared_gates.used -= grant_has_shared_gate(grant);
    if (grant_has_shared_gate(grant))
        host_unmap_part(grant->gate, sizeof(gate));
    tdelete(grant, &grants_of(grant->peer)->by_id, compare_ids);
    grant_enforce(grant);
    grants_of(grant->peer)->count--;
    LIST_REMOVE(grant, peer_link);
    LIST_REMOVE(grant, region_link);
    region_retire_if_unused(grant->region);
    free(grant);
}

static int share_gate(grant *grant, fd_list *fds) {
    int fd = memfd_sized("carpool-gate", host_page_size());
    if (fd < 0)
        return fd;
    fd_list_add(fds, fd);
    void *page = NULL;
    int status = host_map_part(fd, 0, sizeof(gate), CARPOOL_READ_WRITE, &page);
    if (status < 0)
        return status;
    grant->gate = page;
    budgets_of(grant->peer->engine)->shared_gates.used++;
    return 0;
}

static int make_offer(grant *grant, grant_offer *offer, fd_list *fds) {
    const carpool_region *region = grant->region;
    const page_set *pages = &region->pin.pages;
    bool trusted = is_trusted(grant->peer) && (!pages->bits || grant->knows_elastic);
    *offer = (grant_offer){.size = region->size,
                           .address = trusted ? (uintptr_t)region->address : 0,
                           .misalignment = (uintptr_t)region->address % sizeof(uint64_t)};
    offer->flags = (region->peers_write ? OFFER_WRITABLE : 0) | (trusted ? OFFER_GATE : 0) |
                   (region->card ? OFFER_ON_CARD : 0) | (region->suspends ? OFFER_SUSPENDS : 0);
    int status = trusted && !grant_has_shared_gate(grant) ? share_gate(grant, fds) : 0;
    for (const transport *const *each = region->engine->services->transports; *each && status == 0;
         each++)
        status = (*each)->offer ? (*each)->offer(grant, offer, fds) : 0;
    if (pages->bits) {
        offer->flags |= OFFER_ELASTIC;
        offer->offset = pages->lead;
        offer->extent_size = pages->page_size;
        offer->extent = pin_page_set_offset(&region->pin);
    }
    return status;
}

static void refuse(carpool_peer *peer, frame_kind kind, uint64_t id, int status) {
    frame_header header = {.kind = kind,
                           .status = (uint16_t)-status,
                           .size = (uint32_t)strlen(carpool_error()),
                           .grant = id};
    link_send(peer, header, carpool_error());
}

int grant_send_offer(grant *grant, frame_kind kind) {
    const carpool_region *region = grant->region;
    grant_offer offer;
    fd_list fds = {0};
    frame_header header = {.kind = kind,
                           .size = (uint32_t)(sizeof offer + region->metadata_size),
                           .grant = grant->id,
                           .value = (uint64_t)grant->fenced_at << 32 | gate_ticket(grant->gate),
                           .count = region->metadata_size};
    int status = make_offer(grant, &offer, &fds);
    if (status == 0 && fds.count &&
        !fd_is_spare(fds.fds[fds.count - 1], grant->peer->buffered < FEW_UNSENT))
        status = fail(EMFILE, "too few files are left; raise 'ulimit -n'");
    frame *frame = status == 0 ? link_queue(grant->peer, header) : NULL;
    if (status < 0)
        refuse(grant->peer, kind, grant->id, fail_while(status, "on its side"));
    if (!frame) {
        fd_list_close(&fds);
        return status;
    }
    frame->fds = fds;
    memcpy(mempcpy(frame->body, &offer, sizeof offer), region->metadata, region->metadata_size);
    return 0;
}

static int create_grant(carpool_peer *peer, uint64_t id, const char *name, grant **created) {
    carpool_region *region = region_find(peer->engine, name);
    grants_of(peer)->awaits_change |= !region || region->suspended;
    if (!region || region->suspended)
        return fail(ENOENT, region ? "that region is asleep" : "it has no such region");
    if (grants_of(peer)->count == MAX_GRANTS)
        return fail(EMFILE, "%d of its regions are open already; close some", MAX_GRANTS);
    if (!budget_admits(&budgets_of(peer->engine)->all, grants_of(peer)->count, 1))
        return fail(EMFILE, "its peers have too many of its regions open in all; close some");
    if (is_trusted(peer) &&
        !budget_admits(&budgets_of(peer->engine)->shared_gates, grants_of(peer)->count, 1))
        return fail(EMFILE, "its peers on this machine have too many of its regions open in all; "
                            "close some, or raise vm.max_map_count");
    grant *fresh = calloc(1, sizeof *fresh + peer->engine->services->sizes[OF_GRANT]);
    if (fresh)
        *fresh = (grant){.id = id, .peer = peer, .region = region, .gate = &fresh->own_gate};
    if (!fresh || !tsearch(fresh, &grants_of(peer)->by_id, compare_ids)) {
        free(fresh);
        return fail(ENOMEM, "its process is out of memory");
    }
    grants_of(peer)->count++;
    budgets_of(peer->engine)->all.used++;
    LIST_INSERT_HEAD(&grants_of(peer)->list, fresh, peer_link);
    LIST_INSERT_HEAD(&region->grants, fresh, region_link);
    *created = fresh;
    return 0;
}

void grants_announce_change(carpool_engine *engine) {
    carpool_peer *peer = NULL;
    LIST_FOREACH(peer, &engine->peers, link) {
        if (grants_of(peer)->awaits_change)
            link_send(peer, (frame_header){.kind = FRAME_CHANGED}, NULL);
        grants_of(peer)->awaits_change = false;
    }
}

static bool on_lookup(carpool_peer *peer, frame *frame) {
    char name[REGION_NAME_CAPACITY] = "";
    if (frame->header.size >= sizeof name || grant_find(peer, frame->header.grant))
        return false;
    memcpy(name, frame->body, frame->header.size);
    grant *grant = NULL;
    int status = create_grant(peer, frame->header.grant, name, &grant);
    if (status != 0) {
        refuse(peer, FRAME_GRANT, frame->header.grant, status);
        return true;
    }
    grant->knows_elastic = frame->header.value & 1;
    if (grant_send_offer(grant, FRAME_GRANT) < 0)
        grant_destroy(grant);
    return true;
}

static bool on_release(carpool_peer *peer, frame *frame) {
    grant *grant = grant_find(peer, frame->header.grant);
    if (grant)
        grant_destroy(grant);
    return true;
}

static void tell(grant *grant, frame_kind kind) {
    frame_header header = {.kind = kind, .grant = grant->id, .value = gate_ticket(grant->gate)};
    grant->unconfirmed += link_send(grant->peer, header, NULL) != NULL;
    link_start_heartbeats(grant->peer);
}

void grant_fence(grant *grant, bool suspend) {
    gate_fence(grant->gate, suspend);
    if (!suspend)
        grant->fenced_at = gate_ticket(grant->gate) & TICKET_COUNT;
    grant_enforce(grant);
    if ((!grant_has_shared_gate(grant) || grant->ungated) &&
        !(gate_ticket(grant->gate) & TICKET_CLOSED))
        tell(grant, FRAME_FENCE);
}

/* A peer that has closed a shared gate will not answer, and what it had sent may still land. */
bool grant_is_drained(const grant *grant) {
    bool unsettled = grant->unconfirmed || (gate_ticket(grant->gate) & TICKET_CLOSED);
    return gate_is_drained(grant->gate) &&
           !(grant->ungated && grant->peer->ungated_by && unsettled);
}

static bool on_fenced(carpool_peer *peer, frame *frame) {
    grant *grant = grant_find(peer, frame->header.grant);
    if (grant && grant->unconfirmed) {
        grant->unconfirmed--;
        grant->silent = false;
    }
    return true;
}

void grant_revoke(grant *grant) {
    gate_set_ticket(grant->gate, TICKET_DEREGISTERED);
    grant_enforce(grant);
    tell(grant, FRAME_REVOKE);
}

/* No grant goes while the link is stopping. */
static bool release_link(carpool_peer *peer, bool gone) {
    grant *each = NULL, *next = NULL;
    LIST_FOREACH_SAFE(each, &grants_of(peer)->list, peer_link, next) {
        gate_set_ticket(each->gate, TICKET_DISCONNECTED);
        if (!peer->stopping && (gone || gate_is_drained(each->gate)))
            grant_destroy(each);
    }
    return LIST_EMPTY(&grants_of(peer)->list);
}

static bool is_waiting(const carpool_peer *peer) {
    const grant *each = LIST_FIRST(&grants_of(peer)->list);
    while (each && !each->unconfirmed && each->stage != GRANT_SUSPENDING)
        each = LIST_NEXT(each, peer_link);
    return each;
}

static uint64_t mapping_limit(void) {
    char text[32];
    uint64_t limit = file_read_text("/proc/sys/vm/max_map_count", text, sizeof text)
                         ? strtoull(text, NULL, 10)
                         : 0;
    return limit ? limit : USUAL_MAPPINGS;
}

static void start(carpool_engine *engine) {
    *budgets_of(engine) = (engine_grants){{.total = 1 << 21, .little = 256},
                                          {.total = mapping_limit() / 8 * 7, .little = 256}};
}

service grant_service = {
    .sizes = {[OF_ENGINE] = sizeof(engine_grants), [OF_LINK] = sizeof(link_grants)},
    .handlers =
        {[FRAME_LOOKUP] = on_lookup, [FRAME_RELEASE] = on_release, [FRAME_FENCED] = on_fenced},
    .start = start,
    .is_waiting = is_waiting,
    .release_link = release_link,
};
