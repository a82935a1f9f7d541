/* The life of a remote: attaching it, answering its owner, and letting go of it. */
#include "base/error.h"
#include "base/fork.h"
#include "base/log.h"
#include "base/text.h"
#include "device/host.h"
#include "transfer/region/region.h"

#include <stdlib.h>
#include <string.h>

int remote_create(carpool_peer *peer, const char *name, carpool_remote **created) {
    link_remotes *remotes = remotes_of(peer);
    carpool_remote *fresh = *created =
        calloc(1, sizeof *fresh + peer->engine->services->sizes[OF_REMOTE]);
    if (!fresh)
        return fail_no_memory();
    *fresh = (carpool_remote){
        .id = ++remotes->last_id, .peer = peer, .gate = &fresh->own_gate, .references = 1};
    text_copy(fresh->name, sizeof fresh->name, name);
    link_add_user(peer);
    if (!tsearch(fresh, &remotes->by_id, compare_ids))
        return fail_no_memory();
    fresh->listed = true;
    LIST_INSERT_HEAD(&remotes->list, fresh, link);
    return 0;
}

carpool_remote *remote_find(const carpool_peer *peer, uint64_t id) {
    return tree_find(&remotes_of(peer)->by_id, &id, compare_ids);
}

static void answer(const carpool_remote *remote, frame_kind kind) {
    link_send(remote->peer, (frame_header){.kind = kind, .grant = remote->id}, NULL);
}

/* Unmapping can be slow, so it is a task. */
static void detach(task *task) {
    carpool_remote *remote = CONTAINER_OF(task, carpool_remote, detaching);
    remote->transport->detach(remote);
    remote->attached = remote->busy = false;
    remote_settle(remote);
    remote_drop(remote);
}

void remote_settle(carpool_remote *remote) {
    if (remote->ungated || remote->stopping)
        return;
    for (; remote->fences_owed; remote->fences_owed--)
        answer(remote, FRAME_FENCED);
    if (remote->busy || (remote->listed && (!remote->owes_suspension || remote->active)))
        return;
    if (remote->attached && remote->transport->detach) {
        remote->busy = true;
        remote->references++;
        engine_defer_slow(remote->peer->engine, &remote->detaching, detach);
        return;
    }
    if (remote->listed || remote->owes_release)
        answer(remote, remote->listed ? FRAME_SUSPENDED : FRAME_RELEASE);
    remote->attached = remote->owes_suspension = remote->owes_release = false;
}

static int try_transport(carpool_remote *remote, const transport *transport, instant deadline,
                         char reasons[ERROR_CAPACITY]) {
    int status = transport->attach(remote, deadline);
    if (status != 0 && (remote->suspended || (gate_ticket(remote->gate) & TICKET_SUSPENDED)))
        return fail(ENOENT, "that region is asleep"); /* which is no reason for a slower one */
    remote->transport = status == 0 ? transport : NULL;
    remote->stays_mapped = transport->maps && !(remote->offer.flags &
                                                (OFFER_ON_CARD | OFFER_SUSPENDS | OFFER_ELASTIC));
    if (status == 0) {
        LOG(INFO, TRANSFER, "the region \"%s\" of %s gets %s", remote->name, remote->peer->address,
            transport->name);
        return 0;
    }
    LOG(WARNING, TRANSFER, "the region \"%s\" of %s cannot get %s: %s", remote->name,
        remote->peer->address, transport->name, carpool_error());
    text_append(reasons, ERROR_CAPACITY, "%s%s: %s", *reasons ? "\n" : "", transport->name,
                carpool_error());
    return status;
}

static int attach(carpool_remote *remote, instant deadline) {
    if (remote->transport)
        return remote->transport->attach(remote, deadline);
    const transport *forced = remote->peer->forced;
    const transport *const *all = remote->peer->engine->services->transports;
    char reasons[ERROR_CAPACITY] = "";
    if (forced && forced != *all)
        text_format(reasons, sizeof reasons, "%s was forced", forced->name);
    int status = -ENOTSUP;
    for (const transport *const *each = all; *each && (status == -ENOTSUP || status == -EPERM);
         each++)
        status =
            forced && *each != forced ? status : try_transport(remote, *each, deadline, reasons);
    if (status < 0 && forced)
        error_prepend("the transport \"%s\" was forced, but cannot serve", forced->name);
    if (status == 0 && *reasons)
        remote->transport_reason = strdup(reasons);
    return status;
}

int remote_attach(carpool_remote *remote, instant deadline) {
    remote->busy = true;
    int status = remote->fds.truncated ? fail(EMFILE, "too many open files; raise 'ulimit -n'")
                                       : attach(remote, deadline);
    remote->busy = false;
    remote->attached = status == 0;
    fd_list_close(&remote->fds);
    remote_settle(remote);
    return status;
}

void remote_warm_up(carpool_remote *remote) {
    if (remote->transport->warm_up && remote->listed && !remote->suspended)
        remote->transport->warm_up(remote);
}

static void await_own_copies(task *task) {
    carpool_remote *remote = CONTAINER_OF(task, carpool_remote, draining);
    engine_await_gate(remote->peer->engine, remote->gate);
    remote->stopping = false;
    link_finish_stopping(remote->peer);
    remote_settle(remote);
    remote_drop(remote);
}

void remote_close(carpool_remote *remote, uint32_t reason) {
    if (!remote->listed)
        return;
    carpool_peer *peer = remote->peer;
    remote->listed = false;
    remote->owes_release = !remote->refusal;
    gate_set_ticket(remote->gate, reason);
    if (!gate_is_drained(remote->gate)) {
        remote->stopping = true;
        remote->references++;
        link_begin_stopping(peer);
        engine_defer_slow(peer->engine, &remote->draining, await_own_copies);
    }
    tdelete(remote, &remotes_of(peer)->by_id, compare_ids);
    LIST_REMOVE(remote, link);
    bell_ring(&remotes_of(peer)->bell);
    remote_settle(remote);
}

void remote_drop(carpool_remote *remote) {
    if (remote->references == 1)
        remote_close(remote, TICKET_DEREGISTERED); /* which may take a reference */
    if (--remote->references)
        return;
    if (remote->gate != &remote->own_gate)
        host_unmap_part(remote->gate, sizeof(gate));
    if (remote->pages.bits)
        host_unmap_part((void *)remote->pages.bits, remote_page_set_size(remote));
    fd_list_close(&remote->fds);
    link_drop_user(remote->peer);
    free(remote->metadata);
    free(remote->transport_reason);
    free(remote);
}

static void end_link(carpool_peer *peer) {
    while (!LIST_EMPTY(&remotes_of(peer)->list))
        remote_close(LIST_FIRST(&remotes_of(peer)->list), TICKET_DISCONNECTED);
    bell_ring(&remotes_of(peer)->bell);
}

static bool on_fence(carpool_peer *peer, frame *frame) {
    carpool_remote *remote = remote_find(peer, frame->header.grant);
    if (!remote) {
        link_send(peer, (frame_header){.kind = FRAME_FENCED, .grant = frame->header.grant}, NULL);
        return true;
    }
    /* A shared gate is fenced in place. */
    gate_set_ticket(&remote->own_gate, (uint32_t)frame->header.value & TICKET_COUNT);
    remote->fences_owed++;
    remote_settle(remote);
    return true;
}

service remote_service = {.sizes[OF_LINK] = sizeof(link_remotes),
                          .handlers[FRAME_FENCE] = on_fence,
                          .end_link = end_link};

uint64_t carpool_remote_size(const carpool_remote *remote) {
    return remote->offer.size;
}

carpool_access carpool_remote_access(const carpool_remote *remote) {
    return remote->offer.flags & OFFER_WRITABLE ? CARPOOL_READ_WRITE : CARPOOL_READ;
}

const char *carpool_remote_transport(const carpool_remote *remote) {
    return remote->transport->name;
}

const char *carpool_remote_transport_reason(const carpool_remote *remote) {
    if (remote->transport == *remote->peer->engine->services->transports)
        return NULL;
    return remote->transport_reason ? remote->transport_reason : "the process was out of memory";
}

const void *carpool_remote_metadata(const carpool_remote *remote, size_t *size) {
    *size = remote->metadata_size;
    return remote->metadata ? remote->metadata : "";
}

void carpool_remote_close(carpool_remote *remote) {
    if (!remote || engine_is_inherited(remote->peer->engine))
        return;
    carpool_engine *engine = remote->peer->engine;
    engine_lock(engine);
    remote_drop(remote);
    engine_unlock(engine);
}
