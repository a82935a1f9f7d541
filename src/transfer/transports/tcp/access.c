#include "transfer/transports/tcp/access.h"

#include "transfer/request/pages.h"

#include <stdlib.h>

tcp_access *access_take(carpool_request *request, uint64_t limit) {
    chunk chunk;
    request_take_chunk(request, limit, &chunk);
    size_t ranges_size = chunk.count * sizeof(frame_range);
    tcp_access *fresh = malloc(sizeof *fresh + ranges_size + chunk.count * sizeof(uint64_t));
    if (!fresh) {
        request_fail(request, ENOMEM, "the process is out of memory");
        return NULL;
    }
    *fresh =
        (tcp_access){.flight = {.request = request, .size = chunk.size},
                     .layer = chunk.layer,
                     .local_offsets = (uint64_t *)(fresh->ranges + chunk.count),
                     .header = {.kind = chunk.write ? FRAME_WRITE : FRAME_READ,
                                .size = (uint32_t)(ranges_size + (chunk.write ? chunk.size : 0)),
                                .grant = chunk.remote->id,
                                .value = chunk.layer->ticket,
                                .count = chunk.count}};
    for (size_t i = 0; i < chunk.count; i++) {
        fresh->ranges[i] = (frame_range){chunk.pieces[i].remote_offset, chunk.pieces[i].length};
        fresh->local_offsets[i] = chunk.pieces[i].local_offset;
    }
    return fresh;
}

bool access_take_reply(const tcp_access *access, const frame_header *reply) {
    bool has_bytes = access->header.kind == FRAME_READ && !reply->status;
    if (reply->size != (has_bytes ? access->flight.size : 0))
        return false;
    if (reply->status && !access->flight.request->status)
        request_fail_refused(access->flight.request, access->layer, reply->status);
    return true;
}

bool access_has_ranges(const frame_header *header) {
    return header->count && header->count <= FRAME_RANGE_LIMIT &&
           header->count * sizeof(frame_range) <= header->size;
}

bool access_measure(const frame_header *header, const frame_range *ranges, uint64_t limit,
                    uint64_t *size) {
    *size = 0;
    for (size_t i = 0; i < header->count; i++) {
        if (ranges[i].length == 0 || !range_fits(*size, ranges[i].length, limit))
            return false;
        *size += ranges[i].length;
    }
    return header->size ==
           header->count * sizeof(frame_range) + (header->kind == FRAME_WRITE ? *size : 0);
}

static uint16_t check_ticket(const grant *grant, const frame_header *header) {
    uint32_t ticket = grant ? gate_ticket(grant->gate) : TICKET_CLOSED;
    if (ticket & TICKET_CLOSED)
        return ESTALE;
    return header->value != ticket || (ticket & TICKET_SUSPENDED) ? ECANCELED : 0;
}

uint16_t access_judge_again(const carpool_peer *peer, const frame_header *header,
                            const frame_range *ranges) {
    const grant *grant = grant_find(peer, header->grant);
    return check_ticket(grant, header)
               ?: (grant && region_has_pages(grant->region, ranges, header->count) ? 0 : EFAULT);
}

uint16_t access_judge(const carpool_peer *peer, const frame_header *header, bool write,
                      const frame_range *ranges, size_t count, carpool_region **region) {
    const grant *grant = grant_find(peer, header->grant);
    uint16_t refusal = check_ticket(grant, header);
    if (refusal || !grant)
        return refusal ? refusal : ESTALE;
    if (write && !grant->region->peers_write)
        return EACCES;
    for (size_t i = 0; i < count; i++)
        if (!range_fits(ranges[i].offset, ranges[i].length, grant->region->size))
            return EINVAL;
    if (!region_has_pages(grant->region, ranges, count))
        return EFAULT;
    *region = grant->region;
    return 0;
}
