/* Receiving a link's frames, without ever blocking. */
#include "transfer/link/limits.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define LARGE_INPUT (OWN_BUFFERS / 2) /* smaller frames that are coming in are not charged */
#define FIRST_READ (33 * KIB) /* more might be of a body that can go straight to its place */
#define LAST_READS 1024       /* enough for a full socket; a flood must not keep the lock */

static bool is_expected(const carpool_peer *peer, const frame_header *header) {
    if (peer->stage == LINK_OPEN)
        return header->kind > FRAME_PROOF && header->kind < FRAME_KINDS &&
               header->size <= FRAME_BODY_LIMIT;
    return header->kind == (peer->stage == LINK_AWAITS_HELLO ? FRAME_HELLO : FRAME_PROOF) &&
           header->size <= HANDSHAKE_BODY_LIMIT;
}

static void refund_input(carpool_peer *peer, const frame_header *header) {
    if (header->size > LARGE_INPUT)
        link_refund(peer, header->size);
}

static frame_placer *placer_of(const carpool_peer *peer, const frame_header *header) {
    return header->size ? peer->engine->services->placers[header->kind] : NULL;
}

/* The header is judged before room is made for its body. */
static size_t take_header(carpool_peer *peer, const char *bytes, size_t size) {
    size = MIN(size, sizeof peer->header - peer->header_done);
    memcpy((char *)&peer->header + peer->header_done, bytes, size);
    peer->header_done += size;
    if (peer->header_done < sizeof peer->header)
        return size;
    peer->header_done = 0;
    if (!is_expected(peer, &peer->header)) {
        link_abandon(peer, "it broke the protocol");
    } else if (placer_of(peer, &peer->header)) {
        peer->unplaced = peer->header.size;
        fd_list_close(&peer->header_fds);
    } else if (peer->header.size > LARGE_INPUT && !link_charge(peer, peer->header.size)) {
        return size;
    } else if (!(peer->input = malloc(sizeof(frame) + peer->header.size))) {
        refund_input(peer, &peer->header);
        link_abandon(peer, OUT_OF_MEMORY);
    } else {
        *peer->input = (frame){.fds = peer->header_fds, .header = peer->header};
        peer->header_fds = (fd_list){0};
    }
    return size;
}

static void handle(carpool_peer *peer, frame *input) {
    peer->asked |= input->header.kind != FRAME_REPLY;
    if (!peer->engine->services->handlers[input->header.kind](peer, input))
        link_abandon(peer, "it broke the protocol");
}

/* Bytes are received where this frame has its header. */
static frame *inbox_of(carpool_engine *engine) {
    _Static_assert(offsetof(frame, header) <= FRAME_HEAD_ROOM, "the inbox has room");
    return (frame *)engine->inbox;
}

static char *inbox_bytes(carpool_engine *engine) {
    return (char *)engine->inbox + offsetof(frame, header);
}

/* A frame that has come whole needs no memory of its own: it moves to the front of the inbox, over
 * those that have been handled. Gives its size, or 0. */
static size_t take_whole(carpool_peer *peer, const char *bytes, size_t size) {
    frame_header header;
    if (peer->input || peer->unplaced || peer->header_done || peer->connection.local ||
        size < sizeof header)
        return 0;
    memcpy(&header, bytes, sizeof header);
    if (header.size > size - sizeof header || !is_expected(peer, &header) ||
        placer_of(peer, &header))
        return 0;
    peer->came_alone = bytes == inbox_bytes(peer->engine) && size == sizeof header + header.size;
    if (bytes != inbox_bytes(peer->engine))
        memmove(inbox_bytes(peer->engine), bytes, sizeof header + header.size);
    handle(peer, inbox_of(peer->engine));
    peer->came_alone = false;
    return sizeof header + header.size;
}

/* Where the next bytes of the body go, or NULL. */
static char *next_place(carpool_peer *peer) {
    char *place = placer_of(peer, &peer->header)(peer, &peer->header);
    if (!place)
        link_abandon(peer, "it broke the protocol");
    return place ? place + peer->header.size - peer->unplaced : NULL;
}

static void note_placed(carpool_peer *peer, size_t size) {
    peer->unplaced -= size;
    if (!peer->unplaced)
        handle(peer, &(frame){.header = peer->header});
}

static size_t place_part(carpool_peer *peer, const char *bytes, size_t size) {
    char *place = next_place(peer);
    size = MIN(size, peer->unplaced);
    if (place) {
        memcpy(place, bytes, size);
        note_placed(peer, size);
    }
    return size;
}

static size_t take_part(carpool_peer *peer, const char *bytes, size_t size) {
    if (peer->unplaced)
        return place_part(peer, bytes, size);
    size_t taken = peer->input ? 0 : take_header(peer, bytes, size);
    frame *input = peer->input;
    if (!input)
        return taken;
    size_t part = MIN(size - taken, input->header.size - input->done);
    memcpy(input->body + input->done, bytes + taken, part);
    input->done += part;
    if (input->done == input->header.size) {
        peer->input = NULL;
        refund_input(peer, &input->header);
        handle(peer, input);
        frame_free(input);
    }
    return taken + part;
}

static void take_in(carpool_peer *peer, size_t size) {
    const char *bytes = inbox_bytes(peer->engine);
    for (size_t at = 0; at < size && !peer->end_reason;)
        at += take_whole(peer, bytes + at, size - at) ?: take_part(peer, bytes + at, size - at);
}

/* On a Unix socket a header is read alone, so that fds stay with their frame. */
static size_t room_for_input(const carpool_peer *peer, bool is_first) {
    if (!peer->connection.local)
        return is_first ? FIRST_READ : INBOX_SIZE;
    size_t left = peer->input ? peer->input->header.size - peer->input->done : peer->unplaced;
    return left ? MIN(left, INBOX_SIZE) : sizeof peer->header - peer->header_done;
}

/* These give what the connection gave, and the most that it could have. */
static ssize_t receive_in_inbox(carpool_peer *peer, bool is_first, size_t *room) {
    bool takes_fds =
        !peer->input && !peer->unplaced && peer->connection.local && peer->stage == LINK_OPEN;
    *room = room_for_input(peer, is_first);
    ssize_t count = connection_receive(&peer->connection, inbox_bytes(peer->engine), *room,
                                       takes_fds ? &peer->header_fds : NULL);
    if (count > 0)
        take_in(peer, (size_t)count);
    return count;
}

/* It takes the next header too, in case that body has a place as well. */
static ssize_t receive_in_place(carpool_peer *peer, size_t *room) {
    size_t left = peer->unplaced;
    struct iovec parts[] = {{next_place(peer), left},
                            {inbox_bytes(peer->engine), sizeof(frame_header)}};
    *room = left + sizeof(frame_header);
    ssize_t count = parts->iov_base ? connection_move(&peer->connection, false, parts, 2) : -EAGAIN;
    if (count > 0)
        note_placed(peer, MIN((size_t)count, left));
    if (count > (ssize_t)left)
        take_in(peer, (size_t)count - left);
    return count;
}

/* A peer that does not encrypt is told, in the clear, that it must. */
static void fail_to_receive(carpool_peer *peer, ssize_t result) {
    frame_header refusal = {FRAME_HELLO, .status = EPROTONOSUPPORT};
    if (result == -EPROTONOSUPPORT)
        socket_send(peer->connection.fd, &refusal, sizeof refusal, NULL);
    link_abandon(peer, connection_failure(result));
}

/* The last read of a round has all of the inbox; see connection_receive(). */
bool link_receive(carpool_peer *peer) {
    if (peer->stage == LINK_ENDED) /* then only a hang-up is watched for */
        link_lose(peer);
    size_t moved = 0, room = 0;
    bool local = peer->connection.local;
    for (bool more = true; more && !peer->end_reason && !(local && peer->paused);) {
        bool is_last = moved >= 4 * ROUND_BYTES;
        ssize_t count = peer->unplaced && !local && !is_last
                            ? receive_in_place(peer, &room)
                            : receive_in_inbox(peer, !moved, &room);
        more = count == (ssize_t)room && !is_last;
        if (count == 0 || count == -ECONNRESET) {
            link_lose(peer);
        } else if (count < 0 && count != -EAGAIN) {
            fail_to_receive(peer, count);
        } else if (count > 0) {
            peer->arrivals++;
            moved += (size_t)count + CALL_OVERHEAD;
        }
    }
    return moved;
}

void link_read_all(carpool_peer *peer) {
    for (int reads = 0; reads < LAST_READS && !peer->end_reason && link_receive(peer); reads++)
        continue;
}

void link_discard_input(carpool_peer *peer) {
    if (peer->input)
        refund_input(peer, &peer->input->header);
    frame_free(peer->input);
    fd_list_close(&peer->header_fds);
    peer->input = NULL;
}
