/* Between the streams and the threads that serve them. */
#pragma once

#include "transfer/transports/flow.h"

/* An access as it is on the wire, less its payload. */
typedef struct access_head {
    frame_header header;
    frame_range ranges[FRAME_RANGE_LIMIT];
} access_head;

typedef STAILQ_HEAD(parcel_queue, parcel) parcel_queue;

typedef enum input_stage {
    INPUT_HEADER,
    INPUT_RANGES,
    INPUT_PAYLOAD,
} input_stage;

typedef struct stream {
    struct pump *pump;
    int fd;
    TAILQ_ENTRY(stream) ready_link;
    bool ready;
    bool readable, writable; /* as far as the pump knows */

    /* A pump reads these under either lock, and others change them under both. */
    pthread_mutex_t lock;
    carpool_peer *peer; /* NULL once the link has ended; the pump then frees the stream */
    flow out, in;

    parcel_queue output;
    parcel_queue flights; /* this side's accesses that have been sent */
    unsigned asked;       /* this side's that have no reply, sent or not */
    uint64_t asked_bytes;
    unsigned owed; /* replies */
    bool broken;

    struct parcel *sending;
    frame_header reply; /* that is being sent */
    bool out_borrows;   /* `out` uses a region's memory */
    bool in_borrows;
    input_stage stage;
    uint16_t refusal; /* of the write that is coming in */
    access_head head;
} stream;

/* Gives the stream to one of the engine's pumps. */
int pump_add(carpool_engine *engine, unsigned index, stream *stream);

/* Has its pump give it a turn. */
void pump_attend(stream *stream);

/* Moves up to a frame each way, releasing the lock meanwhile. Gives whether it can move more. */
bool stream_take_turn(carpool_engine *engine, stream *stream);
void stream_free(stream *stream);
