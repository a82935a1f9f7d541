/* The life of a link's streams, and which of them gets which chunk. */
#include "transfer/transports/stream.h"

#include "base/fork.h"
#include "transfer/access.h"
#include "transfer/transports/parcel.h"

#include <stdlib.h>

#define WINDOW (8 * MIB) /* on each stream */
#define LEAST_CHUNK (128 * KIB)

void stream_adopt(carpool_peer *peer, int fd) {
    carpool_engine *engine = peer->engine;
    stream *fresh = peer->end_reason ? NULL : calloc(1, sizeof *fresh);
    if (!peer->stream_count)
        peer->first_pump = engine->next_pump++;
    if (fresh) {
        fresh->fd = fd;
        fresh->peer = peer;
        pthread_mutex_init(&fresh->lock, NULL);
        STAILQ_INIT(&fresh->output);
        STAILQ_INIT(&fresh->flights);
        flow_begin(&fresh->in, &fresh->head.header, sizeof fresh->head.header, NULL);
    }
    if (fresh && pump_add(engine, peer->first_pump + peer->stream_count, fresh) == 0) {
        peer->streams[peer->stream_count++] = fresh;
        return;
    }
    free(fresh);
    fd_close(&fd);
    link_abandon(peer, "this process has no room for another connection");
}

int streams_pass(carpool_peer *peer) {
    for (unsigned i = 0; i < peer->stream_limit && !peer->end_reason; i++) {
        int ends[2], status = unix_pair(ends);
        if (status < 0)
            return peer->stream_count ? 0 : status;
        frame *frame = link_queue(peer, (frame_header){.kind = FRAME_STREAM});
        if (frame)
            fd_list_add(&frame->fds, ends[1]);
        else
            fd_close(&ends[1]);
        stream_adopt(peer, ends[0]);
    }
    return 0;
}

bool on_stream(carpool_peer *peer, frame *frame) {
    if (frame->fds.truncated)
        link_abandon(peer, "this process has no room for another connection");
    if (!frame->fds.count || peer->stream_count >= 2 * peer->stream_limit)
        return false;
    stream_adopt(peer, fd_list_take(&frame->fds));
    return true;
}

static stream *least_loaded(const carpool_peer *peer) {
    stream *best = NULL;
    for (unsigned i = 0; i < peer->stream_count; i++) {
        stream *each = peer->streams[i];
        if (each->asked < STREAM_FLIGHT_LIMIT && each->asked_bytes < WINDOW &&
            (!best || each->asked_bytes < best->asked_bytes))
            best = each;
    }
    return best;
}

static void deal(stream *stream, carpool_request *request, const chunk *chunk) {
    parcel *fresh = malloc(sizeof *fresh + chunk->count * (sizeof(frame_range) + sizeof(uint64_t)));
    if (!fresh) {
        request_fail(request, ENOMEM, "the process is out of memory");
        return;
    }
    size_t size = chunk->count * sizeof(frame_range) + (chunk->write ? chunk->size : 0);
    *fresh = (parcel){.request = request,
                      .lane = chunk->lane,
                      .size = chunk->size,
                      .local_offsets = (uint64_t *)(fresh->ranges + chunk->count),
                      .header = {.kind = chunk->write ? FRAME_WRITE : FRAME_READ,
                                 .size = (uint32_t)size,
                                 .grant = chunk->remote->id,
                                 .value = chunk->lane->ticket,
                                 .count = chunk->count}};
    for (size_t i = 0; i < chunk->count; i++) {
        fresh->ranges[i] = (frame_range){chunk->pieces[i].remote_offset, chunk->pieces[i].length};
        fresh->local_offsets[i] = chunk->pieces[i].local_offset;
    }
    STAILQ_INSERT_TAIL(&stream->output, fresh, link);
    stream->asked++;
    stream->asked_bytes += fresh->size;
    request_take_off(request);
    request_advance(request);
    pump_attend(stream);
}

void streams_feed(carpool_peer *peer) {
    carpool_request *request = NULL;
    while (!peer->stream_count && (request = TAILQ_FIRST(&peer->bulk_queue)))
        request_fail(request, ENOTSUP, "%s has no connection for memory on a card", peer->address);
    for (stream *stream = NULL;
         (stream = least_loaded(peer)) && (request = request_pick(&peer->bulk_queue));) {
        chunk chunk;
        uint64_t share =
            round_up(MIN(request->size / peer->stream_count, STREAM_DATA_LIMIT), 4 * KIB);
        request_take_chunk(request, MAX(share, LEAST_CHUNK), &chunk);
        deal(stream, request, &chunk);
    }
}

void parcel_finish(stream *stream, parcel *parcel) {
    if (parcel->request) {
        stream->asked--;
        stream->asked_bytes -= parcel->size;
        request_land(parcel->request);
    } else {
        stream->owed--;
    }
    free(parcel);
}

static void let_go(stream *stream) {
    const parcel *sending = stream->sending, *awaited = STAILQ_FIRST(&stream->flights);
    carpool_peer *peer = stream->peer;
    bool out =
        stream->out_borrows &&
        (sending->request ? sending->request->status : access_check_ticket(peer, &sending->header));
    uint16_t refusal = !stream->in_borrows ? 0
                       : stream->head.header.kind == FRAME_WRITE
                           ? access_check_ticket(peer, &stream->head.header)
                       : awaited->request->status ? ECANCELED
                                                  : 0;
    if (!out && !refusal)
        return;
    saved_error error;
    error_save(&error);
    pthread_mutex_lock(&stream->lock);
    if (out && peer->state == LINK_ENDED)
        stream->out.discards = true;
    else if (out && flow_set_aside(&stream->out) < 0)
        link_abandon(peer, "this process is out of memory");
    stream->out_borrows &= !out;
    if (refusal) {
        stream->in.discards = true;
        stream->in_borrows = false;
        stream->refusal = refusal;
    }
    pthread_mutex_unlock(&stream->lock);
    error_restore(&error);
}

void streams_let_go(carpool_peer *peer) {
    for (unsigned i = 0; i < peer->stream_count; i++)
        let_go(peer->streams[i]);
}

static void finish_all(stream *stream, parcel_queue *queue) {
    for (parcel *first = NULL; (first = STAILQ_FIRST(queue));) {
        STAILQ_REMOVE_HEAD(queue, link);
        parcel_finish(stream, first);
    }
}

void streams_end(carpool_peer *peer) {
    while (peer->stream_count) {
        stream *stream = peer->streams[--peer->stream_count];
        pthread_mutex_lock(&stream->lock);
        stream->peer = NULL;
        pthread_mutex_unlock(&stream->lock);
        shutdown(stream->fd, SHUT_RDWR); /* even if a child has a copy of the fd */
        if (stream->sending)
            parcel_finish(stream, stream->sending);
        finish_all(stream, &stream->output);
        finish_all(stream, &stream->flights);
        pump_attend(stream);
    }
}

void stream_free(stream *stream) {
    fd_close(&stream->fd);
    flow_end(&stream->out);
    flow_end(&stream->in);
    pthread_mutex_destroy(&stream->lock);
    free(stream);
}
