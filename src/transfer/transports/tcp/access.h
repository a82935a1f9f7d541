/* Reads and writes as they are on the wire, on the link and on data connections alike. */
#pragma once

#include "transfer/request/replies.h"

typedef struct tcp_access {
    flight flight; /* its request is NULL if the access is the peer's */
    const layer *layer;
    uint64_t *local_offsets;
    uint16_t refusal; /* of the peer's */
    frame_header header;
    frame_range ranges[];
} tcp_access;

/* Makes one of the request's next bytes, at most `limit`. Without memory, it fails the request and
 * gives NULL. */
tcp_access *access_take(carpool_request *request, uint64_t limit);

static inline char *access_local_address(const tcp_access *access, size_t range) {
    return access->layer->local->address + access->local_offsets[range];
}

/* False if the reply breaks the protocol. A refusal fails the request. Once that has failed in any
 * way its regions may be gone, so the reply's bytes must be dropped. */
bool access_take_reply(const tcp_access *access, const frame_header *reply);

/* The rest is for the region's owner. Whether a read's or a write's sizes agree, with at most
 * `limit` bytes, which it gives. Check access_has_ranges() before reading those. These need no
 * lock. */
bool access_has_ranges(const frame_header *header);
bool access_measure(const frame_header *header, const frame_range *ranges, uint64_t limit,
                    uint64_t *size);

/* These give an errno, or 0. The first checks only what can change meanwhile. */
uint16_t access_judge_again(const carpool_peer *peer, const frame_header *header,
                            const frame_range *ranges);
uint16_t access_judge(const carpool_peer *peer, const frame_header *header, bool write,
                      const frame_range *ranges, size_t count, carpool_region **region);
