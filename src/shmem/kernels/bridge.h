/* A *bridge* joins the kernels of one kind of device to this PE: it has their carpool_world, and
 * the rings that the proxy serves. See carpool_shmem/kernel/layout.h. */
#pragma once

#include "device/device.h"
#include "shmem/kernels/kernels.h"

#define RINGS (1 + CARPOOL_POOLED_CONTEXTS)

/* In the host's memory, which kernels reach. */
typedef struct ring_memory {
    carpool_ring rings[RINGS];
    carpool_word failed;
} ring_memory;

typedef struct bridge {
    ring_memory *memory;
    const device *card; /* NULL if its kernels use the host's memory */
    carpool_world *world;
    double tick;    /* seconds; 0 for the processor's counter */
    struct cursor { /* the proxy's */
        uint64_t served, freed;
        uint64_t answered;   /* no ticket from this one on has asked for a reply */
        unsigned unanswered; /* requests in a row that wanted no reply */
    } cursors[RINGS];
} bridge;

enum {
    HOST_BRIDGE,
    CARD_BRIDGE,
    BRIDGES
};

/* NULL unless it is open. Any thread may ask. */
bridge *bridge_at(int which);

bool proxy_is_forced(void);

/* Bytes for the world and the tables after it. */
size_t bridge_size(void);

/* `made` has `card`, `world` and `tick`. `draft` has the zones and the areas. */
int bridge_open(int which, bridge made, carpool_world *draft, const carpool_window *windows);

/* Bracket a launch on the host's bridge, which the first opens. The second may be called from any
 * thread. The context is for the kernel. `solo_queue` is NULL unless the launch is one work-group
 * on an in-order queue of a processor. */
__attribute__((visibility("default"))) int
carpool_private_kernel_begin(bool may_wait, const void *solo_queue, carpool_context **context);
__attribute__((visibility("default"))) void carpool_private_kernel_end(void);

/* Copies between the host and the bridge's memory. */
void bridge_copy(const bridge *bridge, void *to, const void *from, size_t size);

/* proxy.c. It serves a bridge from when it is added, and sleeps while no kernel is counted. */
int proxy_add(bridge *bridge);
int proxy_count_kernels(int change); /* gives the count before */
void proxy_await_kernels(void);
void proxy_stop(void);

/* solo.c. Before each launch on the host's bridge, one call at a time. */
void solo_note_launch(carpool_lane *lane, const void *solo_queue, bool is_only_launch);

/* card.c */
void card_drain(void);
void card_close(void);

/* statistics.c */
bool statistics_are_on(void);
void statistics_report(void);
