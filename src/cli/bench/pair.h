/* Two processes with a region each: this one, and a child that makes no call into its engine. */
#pragma once

#include "cli/bench/bench.h"

#define BLOCK_SIZE (16 * KIB)
#define BLOCKS_MOVED 8192
#define BLOCKS_HELD ((uint64_t)3 * BLOCKS_MOVED)
#define REGION_SIZE (BLOCKS_HELD * BLOCK_SIZE)

/* In memory that both processes see. */
typedef struct plan {
    char engine_address[64];
    char *child_memory;
    uint64_t local_ids[BLOCKS_HELD], remote_ids[BLOCKS_HELD];
    saved_error error;
} plan;

typedef struct pair {
    bool pooled;
    plan *plan;
    pid_t child;
    int socket;
    char *memory;
    carpool_buffer *buffer;   /* if pooled */
    carpool_segment *segment; /* if pooled: the child's memory, for bare copies */
    carpool_engine *engine;
    carpool_region *region;
    carpool_peer *peer;
    carpool_remote *remote;
} pair;

/* Close it even after a failure. */
int pair_open(pair *pair, bool pooled);
void pair_close(pair *pair);

/* Fills the side that a transfer takes from. */
int pair_fill_source(const pair *pair, bool write);

/* Has the process that received the planned blocks check each word of them. */
int pair_verify(const pair *pair, bool write);
