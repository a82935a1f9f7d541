/* Sending a link's frames, without ever blocking. */
#include "transfer/link/limits.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define FRAMES_PER_SEND 64
#define SHORT_FRAME 256

static size_t wire_size(const frame *frame) {
    return sizeof frame->header + frame->header.size;
}

/* The header and the body lie together. */
static char *wire_cursor(frame *frame) {
    return (char *)frame + offsetof(struct frame, header) + frame->done;
}

void frame_free(frame *frame) {
    if (!frame)
        return;
    if (frame->on_gone)
        frame->on_gone(frame->context);
    fd_list_close(&frame->fds);
    free(frame);
}

__attribute__((cold, noinline)) static void lack_memory(carpool_peer *peer, size_t charged) {
    link_refund(peer, charged);
    link_abandon(peer, OUT_OF_MEMORY);
}

frame *link_queue(carpool_peer *peer, frame_header header) {
    if (peer->end_reason || !link_charge(peer, sizeof(frame) + header.size))
        return NULL;
    frame *fresh = malloc(sizeof *fresh + header.size);
    if (!fresh) {
        lack_memory(peer, sizeof(frame) + header.size);
        return NULL;
    }
    *fresh = (frame){.header = header};
    STAILQ_INSERT_TAIL(&peer->output, fresh, link);
    link_schedule(peer);
    return fresh;
}

frame *link_send(carpool_peer *peer, frame_header header, const void *body) {
    frame *frame = link_queue(peer, header);
    if (frame && body)
        memcpy(frame->body, body, header.size);
    return frame;
}

/* Joining a short frame's parts costs less than the kernel's reading of their list. */
static ssize_t send_parts(carpool_peer *peer, struct iovec *parts, size_t count, size_t size) {
    if (size > SHORT_FRAME)
        return connection_move(&peer->connection, true, parts, count);
    char joined[SHORT_FRAME], *at = joined;
    for (size_t i = 0; i < count; i++)
        at = mempcpy(at, parts[i].iov_base, parts[i].iov_len);
    return connection_send(&peer->connection, joined, size, NULL);
}

/* A failure shows again when the rest is sent from the queue. */
bool link_send_now(carpool_peer *peer, frame_header header, const struct iovec *body,
                   size_t count) {
    struct iovec parts[3] = {{&header, sizeof header}};
    header.size = 0;
    for (size_t i = 0; i < count; i++) {
        parts[1 + i] = body[i];
        header.size += (uint32_t)body[i].iov_len;
    }
    bool is_idle = STAILQ_EMPTY(&peer->output) && !peer->end_reason && !peer->send_failed;
    size_t size = sizeof header + header.size;
    ssize_t sent = is_idle ? send_parts(peer, parts, 1 + count, size) : 0;
    if (sent == (ssize_t)size)
        return true;
    frame *rest = link_queue(peer, header);
    if (!rest)
        return false;
    rest->done = (size_t)MAX(sent, 0);
    char *at = rest->body;
    for (size_t i = 0; i < count; i++)
        at = mempcpy(at, body[i].iov_base, body[i].iov_len);
    return true;
}

static void remove_first(carpool_peer *peer) {
    frame *first = STAILQ_FIRST(&peer->output);
    STAILQ_REMOVE_HEAD(&peer->output, link);
    link_refund(peer, sizeof *first + first->header.size);
    peer->paced_queued &= !first->paced;
    frame_free(first);
}

void link_answer_deferred(carpool_peer *peer, bool all) {
    __typeof__(peer->output) rest = STAILQ_HEAD_INITIALIZER(rest);
    STAILQ_CONCAT(&rest, &peer->output);
    for (bool more = true; more && !STAILQ_EMPTY(&rest); more = all) {
        frame *first = STAILQ_FIRST(&rest);
        STAILQ_REMOVE_HEAD(&rest, link);
        if (!first->deferred) {
            STAILQ_INSERT_TAIL(&peer->output, first, link);
            continue;
        }
        link_refund(peer, sizeof *first + first->header.size);
        peer->engine->services->handlers[first->header.kind](peer, first);
        peer->send_failed |= peer->end_reason != NULL; /* or later replies would take its place */
        frame_free(first);
    }
    STAILQ_CONCAT(&peer->output, &rest);
}

/* A frame with fds goes alone, so that they arrive with its header. */
static ssize_t send_some(carpool_peer *peer) {
    frame *first = STAILQ_FIRST(&peer->output);
    struct iovec parts[FRAMES_PER_SEND];
    size_t count = 0;
    for (frame *each = first;
         each && !each->fds.count && !each->deferred && count < COUNT_OF(parts);
         each = STAILQ_NEXT(each, link))
        parts[count++] = (struct iovec){wire_cursor(each), wire_size(each) - each->done};
    return count > 1 ? connection_move(&peer->connection, true, parts, count)
                     : connection_send(&peer->connection, wire_cursor(first),
                                       wire_size(first) - first->done, &first->fds);
}

/* False if the socket takes no more. After a failure, what the peer sent is still read. */
static bool send_queued(carpool_peer *peer, size_t *moved) {
    while (!STAILQ_EMPTY(&peer->output) && !peer->send_failed) {
        if (STAILQ_FIRST(&peer->output)->deferred) {
            link_answer_deferred(peer, false);
            continue;
        }
        ssize_t sent = send_some(peer);
        if (sent == -EAGAIN)
            return false;
        if (sent < 0) {
            peer->send_failed = true;
            if (sent != -EPIPE && sent != -ECONNRESET)
                link_abandon(peer, peer->connection.local ? "the kernel refused to send to it"
                                                          : connection_failure(sent));
            return false;
        }
        *moved += (size_t)sent + CALL_OVERHEAD;
        for (frame *first = NULL; sent && (first = STAILQ_FIRST(&peer->output));) {
            size_t part = MIN((size_t)sent, wire_size(first) - first->done);
            fd_list_close(&first->fds);
            first->done += part;
            sent -= (ssize_t)part;
            if (first->done == wire_size(first))
                remove_first(peer);
        }
    }
    return !peer->send_failed;
}

static bool queue_next(carpool_peer *peer) {
    const service *const *each = peer->engine->services->senders;
    while (*each && !((*each)->next_frame && (*each)->next_frame(peer)))
        each++;
    return *each;
}

void link_flush(carpool_peer *peer) {
    size_t moved = 0;
    bool idle = false;
    while (!idle && send_queued(peer, &moved) && moved < ROUND_BYTES)
        idle = peer->end_reason || !queue_next(peer);
    /* Replies must not starve this side's own requests. */
    if (!idle && !peer->paced_queued && !STAILQ_EMPTY(&peer->output) && !peer->end_reason)
        queue_next(peer);
    bool more = !idle && !peer->send_failed;
    if (more != peer->watching_output) {
        peer->watching_output = more;
        link_watch(peer);
    }
}

void link_discard_output(carpool_peer *peer) {
    while (!STAILQ_EMPTY(&peer->output))
        remove_first(peer);
}
