/* Attaching a remote: asking the owner for its worker's address and the region's key. */
#include "base/text.h"
#include "transfer/transports/ucx/ucx.h"

#include <stdlib.h>
#include <string.h>

#define TIME_TO_SET_UP (10 * SECOND) /* however short the caller's timeout */

void ucx_detach(carpool_remote *remote) {
    ucx_remote *own = *attachment_of(remote);
    if (own->key && ucx_link_of(remote->peer)->session)
        ucx_link_of(remote->peer)->session->plugin->forget(own->key);
    *attachment_of(remote) = NULL;
    free(own->body);
    free(own);
}

int ucx_attach(carpool_remote *remote, instant deadline) {
    carpool_peer *peer = remote->peer;
    if (peer->engine->encrypts)
        return fail(ENOTSUP, "it cannot encrypt");
    if (!peer->forced && !(peer->flags_of_both & HELLO_RDMA))
        return fail(ENOTSUP, "it is for two machines that both have an active RDMA port");
    if (!ucx_is_allowed(peer))
        return fail(ENOTSUP,
                    "the peer refuses it: it is another user, encrypts, or is set to another "
                    "transport");
    ucx_remote *own = *attachment_of(remote) = calloc(1, sizeof *own);
    if (!own)
        return fail_no_memory();
    link_send(peer, (frame_header){.kind = FRAME_ASK_KEY, .grant = remote->id, .value = 1}, NULL);
    deadline = MAX(deadline, clock_now() + TIME_TO_SET_UP);
    int status = 0;
    while (status == 0 && !own->done && remote->listed)
        status = engine_wait(peer->engine, &remotes_of(peer)->bell, deadline);
    if (status == -ETIMEDOUT)
        status = own->arrived ? fail(ENOTSUP, "UCX gets no answer from it")
                              : fail(ETIMEDOUT, "it does not answer");
    if (status == 0 && (!own->done || own->status))
        status = fail(ENOTSUP, "%s", own->done ? own->reason : "the region has gone");
    if (status < 0)
        ucx_detach(remote);
    return status;
}

bool on_ask_key(carpool_peer *peer, frame *frame) {
    grant *grant = grant_find(peer, frame->header.grant);
    if (!ucx_is_allowed(peer))
        return false;
    if (grant) { /* else it has been revoked, and the peer will hear */
        *ucx_grant_of(grant) = (ucx_grant){true, frame->header.value & 1};
        ucx_link_of(peer)->has_keys = true;
        ucx_schedule(peer);
    }
    return true;
}

static void conclude(carpool_remote *remote, int status, const char *reason) {
    (*attachment_of(remote))->done = true;
    (*attachment_of(remote))->status = status;
    text_copy((*attachment_of(remote))->reason, sizeof(*attachment_of(remote))->reason, reason);
    text_make_printable((*attachment_of(remote))->reason);
    bell_ring(&remotes_of(remote->peer)->bell);
}

static void conclude_unreachable(carpool_remote *remote, const char *problem) {
    char text[128];
    text_format(text, sizeof text, "UCX cannot reach it: %s", problem);
    conclude(remote, -ENOTSUP, text);
}

bool on_key(carpool_peer *peer, frame *frame) {
    const frame_header *header = &frame->header;
    carpool_remote *remote = remote_find(peer, frame->header.grant);
    ucx_remote *own = remote ? *attachment_of(remote) : NULL;
    if (!own)
        return true;
    if (own->arrived || (!header->status && (!header->count || header->count >= header->size)))
        return false;
    own->arrived = true;
    own->has_window = header->kind == FRAME_WINDOW_KEY;
    own->address = header->value;
    own->address_size = header->count;
    own->body = calloc(1, (size_t)header->size + 1);
    if (own->body)
        memcpy(own->body, frame->body, header->size);
    if (!own->body || header->status) {
        conclude(remote, -ENOTSUP, own->body ? own->body : "the process is out of memory");
    } else {
        ucx_link_of(peer)->has_keys = true;
        ucx_schedule(peer);
    }
    return true;
}

static bool may_give(const grant *grant) {
    return grant->stage == GRANT_ACTIVE && !(gate_ticket(grant->gate) & TICKET_CLOSED);
}

static void refuse_key(grant *grant, const char *reason) {
    char text[192];
    text_format(text, sizeof text, "on its side: %s", reason);
    ucx_grant_of(grant)->asks_key = false;
    link_send(grant->peer,
              (frame_header){
                  .kind = FRAME_KEY, .status = ENOTSUP, .size = strlen(text), .grant = grant->id},
              text);
}

static void send_key(grant *grant, frame_kind kind, const void *start, ucx_bytes key) {
    ucx_bytes address = ucx_link_of(grant->peer)->session->address;
    frame *frame = link_queue(grant->peer, (frame_header){.kind = kind,
                                                          .size = address.size + key.size,
                                                          .grant = grant->id,
                                                          .value = (uintptr_t)start,
                                                          .count = address.size});
    if (frame)
        memcpy(mempcpy(frame->body, address.bytes, address.size), key.bytes, key.size);
    ucx_grant_of(grant)->asks_key = false;
    grant->ungated = true;
}

/* Takes one step, since the grant may go while the lock is released. */
static void give_key(carpool_peer *peer, grant *grant) {
    const ucx_exposure *exposure = exposures_of(grant->region)[ucx_is_asked_for(peer)];
    ucx_session *session = ucx_link_of(peer)->session;
    uint64_t id = grant->id;
    if (!may_give(grant)) {
        refuse_key(grant, "the region has gone, or is asleep");
    } else if (!session) {
        if (ucx_open_session(peer) < 0 && (grant = grant_find(peer, id)))
            refuse_key(grant, carpool_error());
    } else if (!exposure) {
        if (!ucx_expose(peer, grant->region))
            refuse_key(grant, "the process is out of memory");
    } else if (exposure->memory) {
        send_key(grant, FRAME_KEY, grant->region->address, exposure->key);
    } else if (!ucx_grant_of(grant)->takes_window) {
        refuse_key(grant, exposure->problem);
    } else if (session->window) {
        send_key(grant, FRAME_WINDOW_KEY, session->window, session->window_key);
    } else if (window_open(session) < 0 && (grant = grant_find(peer, id))) {
        refuse_key(grant, carpool_error());
    }
}

/* The remote may be detached while the lock is released, so the frame's body is taken from it. */
static void unpack_first_key(carpool_peer *peer, carpool_remote *remote) {
    uint64_t id = remote->id;
    char *body = (*attachment_of(remote))->body;
    (*attachment_of(remote))->body = NULL;
    ucx_key *key = NULL;
    const char *problem =
        ucx_connect(ucx_link_of(peer)->session, body, (*attachment_of(remote))->address_size, &key);
    free(body);
    remote = remote_find(peer, id);
    const ucx_remote *own = remote ? *attachment_of(remote) : NULL;
    bool wanted = own && own->arrived && !own->done && !own->body;
    if (wanted && problem)
        conclude_unreachable(remote, problem);
    else if (wanted)
        (*attachment_of(remote))->key = key;
    else if (key && ucx_link_of(peer)->session)
        ucx_link_of(peer)->session->plugin->forget(key);
}

static void unpack_key(carpool_peer *peer, carpool_remote *remote) {
    uint64_t id = remote->id;
    if (!ucx_link_of(peer)->session) {
        if (ucx_open_session(peer) < 0 && (remote = remote_find(peer, id)) &&
            *attachment_of(remote))
            conclude(remote, -ENOTSUP, carpool_error());
        return;
    }
    ucx_session *session = ucx_link_of(peer)->session;
    if (!session->has_unpacked) {
        unpack_first_key(peer, remote);
        return;
    }
    ucx_remote *own = *attachment_of(remote);
    const char *problem = session->unreachable;
    if (!problem && !own->key)
        problem = session->plugin->unpack(session->worker, own->body, own->body + own->address_size,
                                          &own->key);
    if (!problem && !session->connected) {
        session->first_write =
            session->plugin->post(session->worker, &(ucx_transfer){.write = true, .key = own->key});
        problem = session->first_write ? NULL : "the process is out of memory";
    }
    if (problem)
        conclude_unreachable(remote, problem);
    else if (session->connected)
        conclude(remote, 0, "");
}

bool ucx_serve_key(carpool_peer *peer) {
    grant *grant = LIST_FIRST(&grants_of(peer)->list);
    while (grant && !ucx_grant_of(grant)->asks_key)
        grant = LIST_NEXT(grant, peer_link);
    carpool_remote *remote = ucx_link_of(peer)->session && ucx_link_of(peer)->session->first_write
                                 ? NULL
                                 : LIST_FIRST(&remotes_of(peer)->list);
    while (remote && !(*attachment_of(remote) && (*attachment_of(remote))->arrived &&
                       !(*attachment_of(remote))->done))
        remote = LIST_NEXT(remote, link);
    if (grant)
        give_key(peer, grant);
    else if (remote)
        unpack_key(peer, remote);
    return grant || remote;
}
