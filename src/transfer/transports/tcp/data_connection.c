/* The life of a link's data connections, and which of them gets which chunk. */
#include "transfer/transports/tcp/data_connection.h"

#include "transfer/link/limits.h"

#include <stdlib.h>

#define WINDOW (8 * MIB) /* on each data_connection */
#define LEAST_CHUNK (128 * KIB)
#define NO_ROOM "this process has no room for another connection"

void data_connection_adopt(carpool_peer *peer, connection connection) {
    carpool_engine *engine = peer->engine;
    data_connection *fresh = peer->end_reason ? NULL : calloc(1, sizeof *fresh);
    if (!peer->data_connections)
        tcp_link_of(peer)->first_thread = tcp_engine_of(engine)->next_thread++;
    if (fresh) {
        fresh->connection = connection;
        fresh->peer = peer;
        fresh->out_permit = (staging_permit){.data = fresh, .sends = true};
        fresh->in_permit = (staging_permit){.data = fresh};
        STAILQ_INIT(&fresh->output);
        STAILQ_INIT(&fresh->flights);
        flow_begin(&fresh->in, &fresh->head.header, sizeof fresh->head.header, NULL);
    }
    int status =
        fresh ? data_thread_add(engine, tcp_link_of(peer)->first_thread + peer->data_connections,
                                fresh)
              : -ENOMEM;
    if (status == 0) {
        tcp_link_of(peer)->connections[peer->data_connections++] = fresh;
        return;
    }
    free(fresh);
    connection_close(&connection);
    link_abandon(peer, status == -ENOMEM ? OUT_OF_MEMORY : NO_ROOM);
}

int data_connections_pass(carpool_peer *peer) {
    for (unsigned i = 0; i < peer->data_connection_limit && !peer->end_reason; i++) {
        int ends[2], status = unix_pair(ends);
        if (status < 0)
            return peer->data_connections ? 0 : status;
        frame *frame = link_queue(peer, (frame_header){.kind = FRAME_DATA_CONNECTION});
        if (frame)
            fd_list_add(&frame->fds, ends[1]);
        else
            fd_close(&ends[1]);
        data_connection_adopt(peer, (connection){.fd = ends[0], .local = true});
    }
    return 0;
}

bool on_data_connection(carpool_peer *peer, frame *frame) {
    if (frame->fds.truncated || (frame->fds.count && !fd_is_spare(frame->fds.fds[0], true)))
        link_abandon(peer, NO_ROOM);
    if (!frame->fds.count || peer->data_connections >= 2 * peer->data_connection_limit)
        return false;
    data_connection_adopt(peer, (connection){.fd = fd_list_take(&frame->fds), .local = true});
    return true;
}

static data_connection *least_loaded(const carpool_peer *peer) {
    data_connection *best = NULL;
    for (unsigned i = 0; i < peer->data_connections; i++) {
        data_connection *each = tcp_link_of(peer)->connections[i];
        if (each->asked < MAX_LARGE_ACCESSES && each->asked_bytes < WINDOW &&
            (!best || each->asked_bytes < best->asked_bytes))
            best = each;
    }
    return best;
}

static void deal(data_connection *data, carpool_request *request, uint64_t limit) {
    tcp_access *fresh = access_take(request, limit);
    if (!fresh)
        return;
    STAILQ_INSERT_TAIL(&data->output, &fresh->flight, link);
    data->asked++;
    data->asked_bytes += fresh->flight.size;
    request_begin_step(request);
    request_advance(request);
    data_connection_schedule(data);
}

void data_connections_feed(carpool_peer *peer) {
    if (TAILQ_EMPTY(&tcp_link_of(peer)->bulk))
        return;
    carpool_request *request = NULL;
    while (!peer->data_connections && (request = TAILQ_FIRST(&tcp_link_of(peer)->bulk)))
        request_fail(request, ENOTSUP, "%s has no connection for memory on a card", peer->address);
    for (data_connection *data = NULL;
         (data = least_loaded(peer)) && (request = request_pick(&tcp_link_of(peer)->bulk));) {
        uint64_t part = MIN(request->size / peer->data_connections, tcp_transport.chunk_limit);
        deal(data, request, MAX(round_up(part, 4 * KIB), LEAST_CHUNK));
    }
}

void data_connection_finish(data_connection *data, tcp_access *access) {
    if (access->flight.request) {
        data->asked--;
        data->asked_bytes -= access->flight.size;
        request_end_step(access->flight.request);
    } else {
        data->owed--;
        link_refund(data->peer, owed_size(&access->header));
    }
    free(access);
}

static void mark_late(borrowing *memory, uint16_t refusal) {
    if (!memory->region || memory->late)
        return;
    memory->late = refusal;
    memory->region->late++;
    if (memory->request)
        memory->request->copying++;
}

static void end_lateness(borrowing memory) {
    if (!memory.late)
        return;
    memory.region->late--;
    region_retire_if_unused(memory.region);
    if (memory.request) {
        memory.request->copying--;
        request_advance(memory.request);
    }
}

/* Why the memory may no longer be used for the access, or 0. */
static uint16_t objection(const data_connection *data, const borrowing *memory,
                          const frame_header *access, const frame_range *ranges) {
    if (!memory->region || memory->late)
        return memory->late;
    if (memory->request)
        return memory->request->status ? ECANCELED : 0;
    return access_judge_again(data->peer, access, ranges);
}

static void set_aside(data_connection *data) {
    size_t size = data->out.stager ? 0 : data->out.left;
    if (!link_charge(data->peer, size)) {
        data->out.discards = true;
        return;
    }
    data->set_aside = size;
    if (flow_set_aside(&data->out) < 0)
        link_abandon(data->peer, OUT_OF_MEMORY);
}

void data_connection_settle_output(data_connection *data) {
    link_refund(data->peer, data->set_aside);
    data->set_aside = 0;
    staging_let_go(&data->out_permit);
}

static void part_output(data_connection *data, uint16_t refusal) {
    data->out_memory.region = NULL;
    if (data->peer->stage == LINK_ENDED)
        data->out.discards = true;
    else if (data->out.card) /* then none of it has gone */
        flow_call_off(&data->out, -refusal);
    else
        set_aside(data);
    data_connection_schedule(data); /* it may have been waiting for staging */
}

static void part_input(data_connection *data, uint16_t refusal) {
    data->in_memory.region = NULL;
    data->in.discards = true;
    data->refusal = refusal;
    data_connection_schedule(data);
}

static void let_go(data_connection *data) {
    uint16_t out = data->sending ? objection(data, &data->out_memory, &data->sending->header,
                                             data->sending->ranges)
                                 : 0;
    uint16_t in = objection(data, &data->in_memory, &data->head.header, data->head.ranges);
    if (out && data->moving)
        mark_late(&data->out_memory, out);
    else if (out)
        part_output(data, out);
    if (in && data->moving)
        mark_late(&data->in_memory, in);
    else if (in)
        part_input(data, in);
}

void data_connections_let_go(carpool_peer *peer) {
    for (unsigned i = 0; i < peer->data_connections; i++)
        let_go(tcp_link_of(peer)->connections[i]);
}

static void finish_all(data_connection *data, flight_queue *queue) {
    for (tcp_access *first = NULL; (first = access_take_first(queue));)
        data_connection_finish(data, first);
}

static void end_one(data_connection *data) {
    if (data->sending)
        data_connection_finish(data, data->sending);
    finish_all(data, &data->output);
    finish_all(data, &data->flights);
    data_connection_settle_output(data);
    staging_let_go(&data->in_permit);
    data->peer = NULL;
    data_connection_schedule(data);
}

void data_connections_end(carpool_peer *peer) {
    while (peer->data_connections) {
        data_connection *data = tcp_link_of(peer)->connections[--peer->data_connections];
        connection_shut(&data->connection, SHUT_RDWR);
        if (!data->moving) {
            end_one(data);
            continue;
        }
        link_begin_stopping(peer);
        mark_late(&data->out_memory, ECONNRESET);
        mark_late(&data->in_memory, ECONNRESET);
    }
}

void data_connection_catch_up(data_connection *data) {
    carpool_peer *peer = data->peer;
    borrowing out = data->out_memory, in = data->in_memory;
    if (peer->stage == LINK_ENDED) {
        end_one(data);
        link_finish_stopping(peer);
    } else {
        let_go(data);
    }
    data->out_memory.late = data->in_memory.late = 0;
    end_lateness(out);
    end_lateness(in);
}

void data_connection_free(data_connection *data) {
    connection_close(&data->connection);
    flow_end(&data->out);
    flow_end(&data->in);
    free(data);
}
