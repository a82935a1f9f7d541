/* One round of a data connection: what it sends next, and what it makes of what it receives. */
#include "transfer/link/limits.h"
#include "transfer/transports/tcp/data_connection.h"

#include <stdlib.h>
#include <string.h>

static void add_local_side(flow *flow, const tcp_access *access) {
    for (size_t i = 0; i < access->header.count; i++)
        flow_add(flow, access_local_address(access, i), access->ranges[i].length);
}

static void begin_access(data_connection *data, tcp_access *access) {
    bool write = access->header.kind == FRAME_WRITE;
    data->out_memory =
        (borrowing){write ? access->layer->local : NULL, .request = access->flight.request};
    flow_begin(&data->out, &access->header,
               sizeof access->header + access->header.count * sizeof(frame_range),
               write ? access->layer->local->card : NULL);
    if (write)
        add_local_side(&data->out, access);
}

/* A read is judged only now, since its region may have gone while it was queued. */
static void begin_reply(data_connection *data, tcp_access *reply) {
    const frame_header *header = &reply->header;
    carpool_region *region = NULL;
    if (header->kind == FRAME_READ && !reply->refusal)
        reply->refusal =
            access_judge(data->peer, header, false, reply->ranges, header->count, &region);
    data->reply = (frame_header){.kind = FRAME_REPLY,
                                 .status = reply->refusal,
                                 .size = region ? (uint32_t)reply->flight.size : 0};
    data->out_memory = (borrowing){.region = region};
    flow_begin(&data->out, &data->reply, sizeof data->reply, region ? region->card : NULL);
    for (size_t i = 0; region && i < header->count; i++)
        flow_add(&data->out, region->address + reply->ranges[i].offset, reply->ranges[i].length);
}

static void begin_sending(data_connection *data) {
    for (tcp_access *next = NULL; !data->sending && (next = access_take_first(&data->output));) {
        if (next->flight.request && !request_is_live(next->flight.request)) {
            data_connection_finish(data, next);
            link_schedule(data->peer);
            continue;
        }
        data->sending = next;
        (next->flight.request ? begin_access : begin_reply)(data, next);
    }
}

static void end_sending(data_connection *data) {
    tcp_access *sent = data->sending;
    int failure = data->out.failure;
    data->sending = NULL;
    data->out_memory.region = NULL;
    data_connection_settle_output(data);
    if (failure && !sent->flight.request) {
        sent->refusal = failure == -ESTALE || failure == -ECANCELED || failure == -EFAULT
                            ? (uint16_t)-failure
                            : EIO;
        STAILQ_INSERT_HEAD(&data->output, &sent->flight, link);
    } else if (sent->flight.request && !failure) {
        STAILQ_INSERT_TAIL(&data->flights, &sent->flight, link);
    } else {
        if (failure) {
            request_fail_copying(sent->flight.request, failure);
            link_schedule(data->peer);
        }
        data_connection_finish(data, sent);
    }
}

static void expect(data_connection *data, input_stage stage, void *head, size_t size,
                   const device *card) {
    data->stage = stage;
    flow_begin(&data->in, head, size, card);
}

static void expect_header(data_connection *data) {
    data->in_memory.region = NULL;
    staging_let_go(&data->in_permit);
    expect(data, INPUT_HEADER, &data->head.header, sizeof data->head.header, NULL);
}

static void expect_discarded(data_connection *data, uint64_t size) {
    expect(data, INPUT_PAYLOAD, NULL, size, NULL);
    data->in.discards = true;
}

static bool owe_reply(data_connection *data, uint64_t size) {
    const frame_header *header = &data->head.header;
    if (!link_charge(data->peer, owed_size(header)))
        return true;
    tcp_access *fresh = malloc(owed_size(header));
    if (!fresh) {
        link_refund(data->peer, owed_size(header));
        link_abandon(data->peer, OUT_OF_MEMORY);
        return true;
    }
    *fresh = (tcp_access){.flight.size = size, .refusal = data->refusal, .header = *header};
    memcpy(fresh->ranges, data->head.ranges, owed_size(header) - sizeof *fresh);
    STAILQ_INSERT_TAIL(&data->output, &fresh->flight, link);
    data->owed++;
    expect_header(data);
    return true;
}

static bool end_access(data_connection *data) {
    tcp_access *access = access_take_first(&data->flights);
    int failure = data->in.failure;
    expect_header(data);
    if (failure)
        request_fail_copying(access->flight.request, failure);
    data_connection_finish(data, access);
    if (!TAILQ_EMPTY(&tcp_link_of(data->peer)->bulk))
        link_schedule(data->peer);
    return true;
}

static bool take_reply(data_connection *data) {
    const frame_header *header = &data->head.header;
    const tcp_access *access = (const tcp_access *)STAILQ_FIRST(&data->flights);
    if (access)
        request_is_live(access->flight.request);
    if (!access || !access_take_reply(access, header))
        return false;
    if (!header->size)
        return end_access(data);
    if (!access->flight.request->status) {
        data->in_memory = (borrowing){access->layer->local, .request = access->flight.request};
        expect(data, INPUT_PAYLOAD, NULL, 0, access->layer->local->card);
        add_local_side(&data->in, access);
    } else {
        expect_discarded(data, access->flight.size);
    }
    return true;
}

static bool take_access(data_connection *data) {
    const frame_header *header = &data->head.header;
    const frame_range *ranges = data->head.ranges;
    carpool_region *region = NULL;
    uint64_t size = 0;
    data->refusal = 0;
    if (!access_measure(header, ranges, LARGE_ACCESS_LIMIT, &size))
        return false;
    if (header->kind == FRAME_READ)
        return owe_reply(data, size);
    data->refusal = access_judge(data->peer, header, true, ranges, header->count, &region);
    data->in_memory = (borrowing){.region = region};
    if (region)
        expect(data, INPUT_PAYLOAD, NULL, 0, region->card);
    else
        expect_discarded(data, size);
    for (size_t i = 0; region && i < header->count; i++)
        flow_add(&data->in, region->address + ranges[i].offset, ranges[i].length);
    return true;
}

/* What was expected has come. False if it breaks the protocol. */
static bool take_input(data_connection *data) {
    const frame_header *header = &data->head.header;
    if (data->stage == INPUT_RANGES)
        return take_access(data);
    if (data->stage == INPUT_PAYLOAD && header->kind == FRAME_REPLY)
        return end_access(data);
    if (data->stage == INPUT_PAYLOAD) {
        data->refusal = data->in.failure ? EIO : data->refusal;
        return owe_reply(data, 0);
    }
    if (header->kind == FRAME_REPLY)
        return take_reply(data);
    if ((header->kind != FRAME_READ && header->kind != FRAME_WRITE) || !access_has_ranges(header) ||
        data->owed > MAX_LARGE_ACCESSES)
        return false;
    expect(data, INPUT_RANGES, data->head.ranges, header->count * sizeof(frame_range), NULL);
    return true;
}

/* A peer that closes a data connection is ending the link too, whose socket may yet bring its last
 * replies and notifications. */
static void break_down(data_connection *data, ssize_t result) {
    carpool_peer *peer = data->peer;
    data->broken = true;
    if (result == 0 || result == -ECONNRESET || result == -EPIPE)
        link_expect_end(peer);
    else
        link_abandon(peer, connection_failure(result));
}

static bool may_move(const flow *flow, staging_permit *permit) {
    return !flow->card || flow->discards || staging_ask(permit);
}

bool data_connection_move(carpool_engine *engine, data_connection *data) {
    if (data->broken || data->peer->end_reason)
        return false;
    begin_sending(data);
    bool sends = data->sending && data->writable && may_move(&data->out, &data->out_permit);
    bool receives = data->readable && may_move(&data->in, &data->in_permit);
    ssize_t sent = -EAGAIN, received = -EAGAIN;
    if (!sends && !receives)
        return false;
    data->moving = true;
    engine_release(engine);
    uint64_t awaited = data->in.left;
    if (sends)
        sent = flow_send(&data->out, &data->connection);
    if (receives)
        received = flow_receive(&data->in, &data->connection);
    bool heard = data->in.left != awaited;
    engine_lock(engine);
    data->moving = false;
    if (data->out_memory.late || data->in_memory.late || data->peer->stage == LINK_ENDED)
        data_connection_catch_up(data);
    if (!data->peer)
        return true;
    data->peer->arrivals += heard;
    data->writable &= !sends || sent != -EAGAIN;
    data->readable &= !receives || received != -EAGAIN;
    if (sent > 0)
        end_sending(data);
    if (received > 0 && !take_input(data))
        link_abandon(data->peer, "it broke the protocol");
    if ((sent <= 0 && sent != -EAGAIN) || (received <= 0 && received != -EAGAIN))
        break_down(data, sent <= 0 && sent != -EAGAIN ? sent : received);
    return data->readable || (data->writable && (data->sending || !STAILQ_EMPTY(&data->output)));
}
