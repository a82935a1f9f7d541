/* Sending and receiving a link's frames, without ever blocking. */
#include "transfer/link.h"
#include "transfer/notification.h"
#include "transfer/request.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#define OUTPUT_LIMIT (64 * MIB) /* a peer that keeps to the protocol never makes us reach it */

/* One turn at a link moves about this much, so that others get the lock and the thread. */
#define TURN_BYTES FRAME_DATA_LIMIT
#define FRAME_OVERHEAD (4 * KIB)

static frame_handler *const handlers[FRAME_KINDS] = {
    [FRAME_HELLO] = on_hello,  [FRAME_PROOF] = on_proof,     [FRAME_LOOKUP] = on_lookup,
    [FRAME_GRANT] = on_grant,  [FRAME_CHANGED] = on_changed, [FRAME_RELEASE] = on_release,
    [FRAME_FENCE] = on_fence,  [FRAME_FENCED] = on_fenced,   [FRAME_REVOKE] = on_revoke,
    [FRAME_WRITE] = on_access, [FRAME_READ] = on_access,     [FRAME_NOTIFY] = on_notify,
    [FRAME_REPLY] = on_reply,  [FRAME_CREDIT] = on_credit,   [FRAME_IDLE] = on_idle,
};

static size_t wire_size(const frame *frame) {
    return sizeof frame->header + frame->header.size;
}

/* The header and the body lie together. */
static char *wire_cursor(frame *frame) {
    return (char *)frame + offsetof(struct frame, header) + frame->done;
}

static void frame_free(frame *frame) {
    if (!frame)
        return;
    if (frame->request)
        request_land(frame->request);
    fd_list_close(&frame->fds);
    free(frame);
}

frame *link_queue(carpool_peer *peer, frame_header header) {
    if (peer->end_reason)
        return NULL;
    frame *fresh = peer->output_size < OUTPUT_LIMIT ? malloc(sizeof *fresh + header.size) : NULL;
    if (!fresh) {
        link_abandon(peer, "it left too much unread");
        return NULL;
    }
    *fresh = (frame){.header = header};
    STAILQ_INSERT_TAIL(&peer->output, fresh, link);
    peer->output_size += sizeof *fresh + header.size;
    link_attend(peer);
    return fresh;
}

frame *link_send(carpool_peer *peer, frame_header header, const void *body) {
    frame *frame = link_queue(peer, header);
    if (frame && body)
        memcpy(frame->body, body, header.size);
    return frame;
}

static void remove_first(carpool_peer *peer) {
    frame *first = STAILQ_FIRST(&peer->output);
    STAILQ_REMOVE_HEAD(&peer->output, link);
    peer->output_size -= sizeof *first + first->header.size;
    peer->paced_queued &= !first->paced;
    frame_free(first);
}

/* False if the socket takes no more. After a failure, what the peer sent is still read. */
static bool send_queued(carpool_peer *peer, size_t *moved) {
    while (!STAILQ_EMPTY(&peer->output) && !peer->send_failed) {
        frame *frame = STAILQ_FIRST(&peer->output);
        ssize_t sent = socket_send(peer->socket.fd, wire_cursor(frame),
                                   wire_size(frame) - frame->done, &frame->fds);
        if (sent == -EAGAIN)
            return false;
        if (sent < 0) {
            peer->send_failed = true;
            if (sent != -EPIPE && sent != -ECONNRESET)
                link_abandon(peer, "the kernel refused to send to it");
            return false;
        }
        fd_list_close(&frame->fds);
        frame->done += (size_t)sent;
        *moved += (size_t)sent + FRAME_OVERHEAD;
        if (frame->done == wire_size(frame))
            remove_first(peer);
    }
    return !peer->send_failed;
}

void link_flush(carpool_peer *peer) {
    size_t moved = 0;
    bool idle = false;
    while (!idle && send_queued(peer, &moved) && moved < TURN_BYTES)
        idle = peer->end_reason || !(notification_frame_next(peer) || tcp_frame_next(peer));
    /* Replies must not starve this side's own requests. */
    if (!idle && !peer->paced_queued && !STAILQ_EMPTY(&peer->output) && !peer->end_reason)
        (void)(notification_frame_next(peer) || tcp_frame_next(peer));
    bool more = !idle && !peer->send_failed;
    if (more != peer->watching_output)
        progress_watch(peer->engine, EPOLL_CTL_MOD, &peer->socket, EPOLLIN | (more ? EPOLLOUT : 0));
    peer->watching_output = more;
}

static bool is_expected(const carpool_peer *peer, const frame_header *header) {
    if (peer->state == LINK_OPEN)
        return header->kind > FRAME_PROOF && header->kind < FRAME_KINDS &&
               header->size <= FRAME_BODY_LIMIT;
    return header->kind == (peer->state == LINK_AWAITS_HELLO ? FRAME_HELLO : FRAME_PROOF) &&
           header->size <= HANDSHAKE_BODY_LIMIT;
}

/* The header is read alone, so that fds stay with their frame, and is judged before its body. */
static void take_in(carpool_peer *peer) {
    frame *input = peer->input;
    if (input->done == sizeof input->header) {
        if (!is_expected(peer, &input->header)) {
            link_abandon(peer, "it broke the protocol");
            return;
        }
        input = realloc(input, sizeof *input + input->header.size);
        if (!input) {
            link_abandon(peer, "this process is out of memory");
            return;
        }
        peer->input = input;
    }
    if (input->done < sizeof input->header || input->done < wire_size(input))
        return;
    peer->input = NULL;
    if (!handlers[input->header.kind](peer, input))
        link_abandon(peer, "it broke the protocol");
    frame_free(input);
}

void link_receive(carpool_peer *peer) {
    if (peer->state == LINK_ENDED) /* then only a hang-up is watched for */
        link_lose(peer);
    for (size_t moved = 0; moved < 4 * TURN_BYTES && !peer->end_reason;) {
        frame *input = peer->input = peer->input ? peer->input : calloc(1, sizeof *input);
        if (!input) {
            link_abandon(peer, "this process is out of memory");
            return;
        }
        bool in_header = input->done < sizeof input->header;
        size_t wanted = (in_header ? sizeof input->header : wire_size(input)) - input->done;
        bool takes_fds = in_header && peer->local && peer->state == LINK_OPEN;
        ssize_t count = socket_receive(peer->socket.fd, wire_cursor(input), wanted,
                                       takes_fds ? &input->fds : NULL);
        if (count == -EAGAIN)
            return;
        if (count == 0 || count == -ECONNRESET) {
            link_lose(peer);
        } else if (count < 0) {
            link_abandon(peer, "the network failed");
        } else {
            input->done += (size_t)count;
            moved += (size_t)count + FRAME_OVERHEAD;
            take_in(peer);
        }
    }
}

void link_discard_frames(carpool_peer *peer) {
    while (!STAILQ_EMPTY(&peer->output))
        remove_first(peer);
    frame_free(peer->input);
    peer->input = NULL;
}
