/* Bytes travel in frames on the link, and the region's owner checks each access. Registered memory
 * is touched only under the engine's lock, so a request or a grant can end between any two frames.
 */
#include "transfer/request.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* How much may await replies. It bounds what the peer must queue for us. */
#define WINDOW (4 * MIB)
#define FLIGHT_OVERHEAD (4 * KIB)

typedef struct flight {
    STAILQ_ENTRY(flight) link;
    carpool_request *request;
    const lane *lane; /* NULL for a notification */
    uint64_t size;
    size_t count; /* of the pieces that a reply fills */
    carpool_span pieces[];
} flight;

static int attach(carpool_remote *remote) {
    (void)remote;
    return 0;
}

const transport tcp_transport = {"tcp", attach, NULL, NULL};

bool flight_has_room(const carpool_peer *peer) {
    return peer->flight_cost < WINDOW;
}

void flight_begin(carpool_request *request, const chunk *chunk) {
    carpool_peer *peer = request->peer;
    size_t count = chunk && !chunk->write ? chunk->count : 0;
    request_take_off(request);
    flight *fresh = malloc(sizeof *fresh + count * sizeof(carpool_span));
    if (!fresh) {
        link_abandon(peer, "this process is out of memory");
        request_fail_disconnected(request);
        request_land(request);
        return;
    }
    *fresh = (flight){.request = request,
                      .lane = chunk ? chunk->lane : NULL,
                      .size = chunk ? chunk->size : 0,
                      .count = count};
    if (count)
        memcpy(fresh->pieces, chunk->pieces, count * sizeof(carpool_span));
    STAILQ_INSERT_TAIL(&peer->flights, fresh, link);
    peer->flight_cost += fresh->size + FLIGHT_OVERHEAD;
}

static void land_first(carpool_peer *peer) {
    flight *first = STAILQ_FIRST(&peer->flights);
    STAILQ_REMOVE_HEAD(&peer->flights, link);
    peer->flight_cost -= first->size + FLIGHT_OVERHEAD;
    request_land(first->request);
    free(first);
}

void flights_discard(carpool_peer *peer) {
    while (!STAILQ_EMPTY(&peer->flights))
        land_first(peer);
}

static void fill(frame *frame, const chunk *chunk) {
    char *data = frame->body + chunk->count * sizeof(frame_range);
    for (size_t i = 0; i < chunk->count; i++) {
        const carpool_span *piece = &chunk->pieces[i];
        ((frame_range *)frame->body)[i] = (frame_range){piece->remote_offset, piece->length};
        if (chunk->write)
            data = mempcpy(data, chunk->local + piece->local_offset, piece->length);
    }
}

bool tcp_frame_next(carpool_peer *peer) {
    carpool_request *request = request_first_live(&peer->data_queue);
    if (!request || !flight_has_room(peer))
        return false;
    chunk chunk;
    request_take_chunk(request, FRAME_DATA_LIMIT, &chunk);
    frame_header header = {
        .kind = chunk.write ? FRAME_WRITE : FRAME_READ,
        .size = (uint32_t)(chunk.count * sizeof(frame_range) + (chunk.write ? chunk.size : 0)),
        .grant = chunk.remote->id,
        .value = chunk.lane->ticket,
        .count = chunk.count};
    frame *frame = link_queue(peer, header);
    if (!frame) {
        request_fail_disconnected(request);
        return false;
    }
    frame->paced = peer->paced_queued = true;
    fill(frame, &chunk);
    flight_begin(request, &chunk);
    request_advance(request);
    return true;
}

bool on_reply(carpool_peer *peer, frame *frame) {
    const flight *flight = STAILQ_FIRST(&peer->flights);
    int refusal = frame->header.status;
    if (!flight || (refusal && !flight->lane) ||
        frame->header.size != (flight->count && !refusal ? flight->size : 0))
        return false;
    bool live = request_is_live(flight->request); /* else its regions may be gone */
    if (live && refusal)
        request_fail_refused(flight->request, flight->lane, refusal);
    const char *data = frame->body;
    for (size_t i = 0; live && !refusal && i < flight->count; i++) {
        const carpool_span *piece = &flight->pieces[i];
        memcpy(flight->lane->local->address + piece->local_offset, data, piece->length);
        data += piece->length;
    }
    land_first(peer);
    return true;
}

/* Gives an errno, or 0. */
static uint16_t judge(const grant *grant, const frame_header *header, const frame_range *ranges) {
    if (!grant || (gate_ticket(grant->gate) & TICKET_CLOSED))
        return ESTALE;
    if (header->value != gate_ticket(grant->gate))
        return ECANCELED;
    if (header->kind == FRAME_WRITE && !grant->region->peers_write)
        return EACCES;
    for (size_t i = 0; i < header->count; i++)
        if (!range_fits(ranges[i].offset, ranges[i].length, grant->region->size))
            return EINVAL;
    return 0;
}

/* Whether the frame's sizes agree. Gives the bytes to move. */
static bool measure(const frame *frame, uint64_t *size) {
    const frame_header *header = &frame->header;
    if (header->count > FRAME_RANGE_LIMIT || header->count * sizeof(frame_range) > header->size)
        return false;
    for (size_t i = 0; i < header->count; i++) {
        uint64_t length = ((const frame_range *)frame->body)[i].length;
        if (length == 0 || !range_fits(*size, length, FRAME_DATA_LIMIT))
            return false;
        *size += length;
    }
    return header->size ==
           header->count * sizeof(frame_range) + (header->kind == FRAME_WRITE ? *size : 0);
}

bool on_access(carpool_peer *peer, frame *frame) {
    const frame_range *ranges = (const frame_range *)frame->body;
    bool write = frame->header.kind == FRAME_WRITE;
    uint64_t size = 0;
    if (!measure(frame, &size))
        return false;
    const grant *grant = grant_find(peer, frame->header.grant);
    frame_header answer = {.kind = FRAME_REPLY, .status = judge(grant, &frame->header, ranges)};
    answer.size = write || answer.status ? 0 : (uint32_t)size;
    struct frame *reply = link_queue(peer, answer);
    if (!reply || answer.status)
        return true;
    char *data = write ? frame->body + frame->header.count * sizeof *ranges : reply->body;
    for (size_t i = 0; i < frame->header.count; i++) {
        char *memory = grant->region->address + ranges[i].offset;
        memcpy(write ? memory : data, write ? data : memory, ranges[i].length);
        data += ranges[i].length;
    }
    return true;
}
