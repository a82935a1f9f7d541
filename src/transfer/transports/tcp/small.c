/* Small requests and atomics, in frames on the link. Here registered memory is touched only under
 * the engine's lock, so a request or a grant can end between any two frames. */
#include "base/copy.h"
#include "transfer/link/limits.h"
#include "transfer/link/progress.h"
#include "transfer/transports/tcp/tcp.h"

#include <stdlib.h>
#include <string.h>

static bool take_reply(const flight *flight, const frame *reply) {
    const tcp_access *access = (const tcp_access *)flight;
    if (!access_take_reply(access, &reply->header))
        return false;
    if (flight->request->status)
        return true;
    if (access->header.kind == FRAME_ATOMIC)
        flight->request->value = reply->header.value;
    const char *data = reply->body;
    for (size_t i = 0; reply->header.size && i < access->header.count; i++) {
        memcpy(access_local_address(access, i), data, access->ranges[i].length);
        data += access->ranges[i].length;
    }
    return true;
}

/* Takes over the access, and gives its frame to fill in. If the link is ending, the request fails.
 */
static frame *queue(tcp_access *access) {
    carpool_request *request = access->flight.request;
    frame *frame = link_queue(request->peer, access->header);
    if (!frame) {
        free(access);
        request_fail_disconnected(request);
        return NULL;
    }
    frame->paced = request->peer->paced_queued = true;
    access->flight.take_reply = take_reply;
    replies_await(&access->flight);
    return frame;
}

static void send_bytes(carpool_request *request) {
    tcp_access *access = access_take(request, FRAME_DATA_LIMIT);
    frame *frame = access ? queue(access) : NULL;
    if (!frame)
        return;
    char *data = mempcpy(frame->body, access->ranges, access->header.count * sizeof(frame_range));
    for (size_t i = 0; request->write && i < access->header.count; i++)
        data = mempcpy(data, access_local_address(access, i), access->ranges[i].length);
}

static void send_atomic(carpool_request *request, bool follows) {
    const layer *layer = &request->layers[request->layer_count];
    tcp_access *access = malloc(sizeof *access);
    if (!access) {
        request_fail(request, ENOMEM, "the process is out of memory");
        return;
    }
    *access = (tcp_access){.flight.request = request,
                           .layer = layer,
                           .header = {.kind = FRAME_ATOMIC,
                                      .size = sizeof request->atomic,
                                      .grant = layer->remote->id,
                                      .value = layer->ticket}};
    request->atomic.follows = follows;
    request->signals = false;
    frame *frame = queue(access);
    if (frame)
        memcpy(frame->body, &request->atomic, sizeof request->atomic);
}

/* A signal need not wait for the reply if one frame held all the bytes. */
bool small_next_frame(carpool_peer *peer) {
    carpool_request *request = TAILQ_FIRST(&tcp_link_of(peer)->small);
    if (!request || !replies_have_room(peer))
        return false;
    bool untouched = request->left == request->size, copies = request_has_bytes_left(request);
    if (copies)
        send_bytes(request);
    if (!copies ||
        (untouched && !request->status && request->signals && !request_has_bytes_left(request) &&
         remote_atomics(request->layers[request->layer_count].remote) == &tcp_transport))
        send_atomic(request, copies);
    request_advance(request);
    return !peer->end_reason;
}

/* Only a read of one span on an idle link, which overtakes nothing, and has no signal to follow. */
void small_send_early(carpool_request *request) {
    carpool_peer *peer = request->peer;
    if (request->write || !request->polled || request->item_count * request->layer_count != 1 ||
        !request->left || request->signals || peer->waits != 1 || !replies_have_room(peer))
        return;
    tcp_access *access = access_take(request, FRAME_DATA_LIMIT);
    if (!access)
        return;
    struct iovec ranges = {access->ranges, access->header.size};
    if (link_send_now(peer, access->header, &ranges, 1)) {
        access->flight.take_reply = take_reply;
        replies_await(&access->flight);
    } else {
        free(access);
        request_fail_disconnected(request);
    }
}

/* A card's memory is reached only through data connections, whose threads may wait for the driver.
 */
static uint16_t judge(carpool_peer *peer, const frame_header *header, bool write,
                      const frame_range *ranges, size_t count, char **memory) {
    carpool_region *region = NULL;
    uint16_t refusal = access_judge(peer, header, write, ranges, count, &region);
    if (refusal || !region || region->card)
        return refusal ? refusal : ENOTSUP;
    *memory = region->address;
    return 0;
}

static void copy_ranges(frame *frame, char *memory, char *fetched) {
    const frame_range *ranges = (const frame_range *)frame->body;
    bool write = frame->header.kind == FRAME_WRITE;
    char *data = write ? frame->body + frame->header.count * sizeof *ranges : fetched;
    for (size_t i = 0; memory && i < frame->header.count; i++) {
        char *place = memory + ranges[i].offset;
        copy_once(write ? place : data, write ? data : place, ranges[i].length);
        data += ranges[i].length;
    }
}

static inline void apply(carpool_peer *peer, frame *frame, uint64_t size) {
    const frame_header *header = &frame->header;
    const frame_range *ranges = (const frame_range *)frame->body;
    bool write = header->kind == FRAME_WRITE;
    char *memory = NULL, fetched[64];
    frame_header answer = {.kind = FRAME_REPLY,
                           .status = judge(peer, header, write, ranges, header->count, &memory)};
    answer.size = write || answer.status ? 0 : (uint32_t)size;
    tcp_link_of(peer)->access_applied = !answer.status;
    if (peer->came_alone && !frame->deferred && answer.size <= sizeof fetched) {
        copy_ranges(frame, memory, fetched);
        link_send_now(peer, answer, &(struct iovec){fetched, answer.size}, 1);
        return;
    }
    struct frame *reply = link_queue(peer, answer);
    if (reply)
        copy_ranges(frame, memory, reply->body);
}

/* When peers ask faster than their sockets take the replies, a read waits as it came, and its bytes
 * are fetched when it is next to be sent. Gives whether this one does. */
static bool defer(carpool_peer *peer, const frame *read) {
    bool backed_up = link_is_backed_up(peer);
    tcp_link_of(peer)->interleaves &= backed_up;
    if (!tcp_link_of(peer)->deferred_reads && (!backed_up || tcp_link_of(peer)->interleaves))
        return false;
    frame *waiting = link_send(peer, read->header, read->body);
    if (waiting)
        waiting->deferred = true;
    tcp_link_of(peer)->deferred_reads += waiting != NULL;
    return true;
}

void small_catch_up_on_reads(carpool_peer *peer) {
    if (!tcp_link_of(peer)->deferred_reads)
        return;
    link_answer_deferred(peer, true);
    tcp_link_of(peer)->interleaves = true;
}

bool on_access(carpool_peer *peer, frame *frame) {
    const frame_header *header = &frame->header;
    uint64_t size = 0;
    if (!access_has_ranges(header) ||
        !access_measure(header, (const frame_range *)frame->body, FRAME_DATA_LIMIT, &size))
        return false;
    if (frame->deferred) {
        tcp_link_of(peer)->deferred_reads--;
    } else {
        progress_expect_more(peer);
        if (header->kind == FRAME_WRITE)
            small_catch_up_on_reads(peer);
        else if (defer(peer, frame))
            return true;
    }
    apply(peer, frame, size);
    return true;
}

bool on_atomic(carpool_peer *peer, frame *frame) {
    const frame_atomic *atomic = (const frame_atomic *)frame->body;
    if (frame->header.size < sizeof *atomic || atomic->operation > CARPOOL_XOR ||
        (atomic->width != sizeof(uint32_t) && atomic->width != sizeof(uint64_t)))
        return false;
    small_catch_up_on_reads(peer);
    char *memory = NULL;
    frame_header answer = {.kind = FRAME_REPLY};
    progress_expect_more(peer);
    answer.status = judge(peer, &frame->header, atomic->operation != CARPOOL_FETCH,
                          &(frame_range){atomic->offset, atomic->width}, 1, &memory);
    if (!answer.status && ((uintptr_t)memory + atomic->offset) % atomic->width)
        answer.status = EINVAL;
    if (!answer.status && atomic->follows && !tcp_link_of(peer)->access_applied)
        answer.status = ECANCELED;
    if (!answer.status) {
        word_change change = word_change_of(atomic, memory);
        answer.value = word_apply(&change);
    }
    if (peer->came_alone)
        link_send_now(peer, answer, NULL, 0);
    else
        link_send(peer, answer, NULL);
    return true;
}
