/* What the files of the CUDA driver's double share. */
#pragma once

#include "card.h"
#include "ptx/interpreter.h"

#include <cuda.h>
#include <stdlib.h>

/* A CUdevice is not promised to be the ordinal. But PyTorch and Triton count on that, so it can be
 * asked for. */
#define DEVICE_BASE (getenv("CARPOOL_DOUBLE_ORDINALS") ? 0 : 40)

#pragma GCC visibility push(hidden)

CUresult code(verdict result);

/* The ordinal of the thread's context, or -1. */
int current(void);
#define IN_CONTEXT(call) code(REQUIRE(current() >= 0, call))

/* Between card_begin() and card_end(). NULL stays NULL, for Carpool's library must not use it. */
card_stream *stream_for(CUstream stream);

/* Whether the thread may make calls that could disturb a capture. */
bool may_disturb(void);

/* What a stream or a graph is given. */
typedef struct command {
    enum {
        COMMAND_COPY,
        COMMAND_LAUNCH,
        COMMAND_ALLOCATE
    } kind;
    void *to; /* the first three are as for card_queue(); an allocation has `to` and `size` */
    const void *from;
    int value;
    uint64_t size;
    CUfunction function;
    geometry shape;
    char parameters[PARAMETER_BYTES];
} command;

/* cuda_graphs.c. These do what the stream's being captured, or not, calls for. */
verdict command_give(card_stream *stream, const command *command);
verdict capture_record(card_stream *stream, card_event *event);
verdict capture_follow(card_stream *stream, const card_event *event);
bool capture_has(const card_stream *stream);

/* These two need no lock. A wait for a captured stream, or for its card (NULL), ends the capture.
 */
verdict capture_check_wait(const card_stream *stream);
bool capture_is_global(void);

/* cuda_kernels.c and cuda_pools.c */
verdict kernel_start(card_stream *stream, const command *launch);
verdict graph_memory_map(const command *allocation);

#pragma GCC visibility pop
