/* What kernels and the host share, in OpenCL C, CUDA, HIP and C. Addresses are numbers.
 *
 * CUDA and HIP programs have this compiled in, and tell the library its version. */
#ifndef CARPOOL_SHMEM_KERNEL_LAYOUT_H
#define CARPOOL_SHMEM_KERNEL_LAYOUT_H

#define CARPOOL_LAYOUT_VERSION 1
#define CARPOOL_RING_SLOTS 1024
#define CARPOOL_POOLED_CONTEXTS 16
#define CARPOOL_TEAMS 256
#define CARPOOL_ZONES 3
#define CARPOOL_SCRATCH 2048

typedef unsigned long carpool_word;

/* A request of the proxy's. Whoever draws ticket t has slot t modulo the ring's size, once the ring
 * has freed the ticket before it there. `sequence` then goes through these, each stored with
 * release and loaded with acquire:
 *
 *   t + 1    the request is there
 *   t + 2    the reply is there, if one was asked for
 *   t + 3    the reply has been taken
 *
 * The host only loads and stores, so the ring works over a bus without atomics. A kernel that wants
 * no reply seldom has to read across it. */
typedef struct carpool_slot {
    carpool_word sequence;
    unsigned char kind, flags;
    unsigned char operation; /* of an atomic or a signal */
    unsigned char width;     /* of an atomic */
    int pe;
    carpool_word remote;
    carpool_word own;  /* an address; or the bytes themselves, or an atomic's operand */
    carpool_word size; /* or what an atomic compares with */
    carpool_word signal, signal_value;
    carpool_word reply;
} carpool_slot;

typedef struct carpool_ring {
    carpool_slot slots[CARPOOL_RING_SLOTS];
    carpool_word freed; /* all the tickets below it are done with; release and acquire */
    carpool_word apart[15];
} carpool_ring;

enum {
    CARPOOL_ASK_PUT = 1,
    CARPOOL_ASK_GET,
    CARPOOL_ASK_ATOMIC,
    CARPOOL_ASK_FENCE,
    CARPOOL_ASK_QUIET,
    CARPOOL_ASK_EXIT, /* `pe` is the status */
    CARPOOL_BAD_PE,   /* in these, `pe` is the bad number, and `size` the limit */
    CARPOOL_BAD_TEAM,
    CARPOOL_BAD_CHOICE,
    CARPOOL_BAD_WAIT,
};

enum {
    CARPOOL_WANTS_REPLY = 1,
    CARPOOL_BY_VALUE = 2, /* up to 8 bytes, which travel in `own` or `reply` */
};

/* As carpool_operation numbers them. */
enum {
    CARPOOL_DO_FETCH,
    CARPOOL_DO_ADD,
    CARPOOL_DO_SWAP,
    CARPOOL_DO_COMPARE_SWAP,
    CARPOOL_DO_AND,
    CARPOOL_DO_OR,
    CARPOOL_DO_XOR,
    CARPOOL_DO_MAX, /* these three only in reductions */
    CARPOOL_DO_MIN,
    CARPOOL_DO_MULTIPLY,
};

/* As in shmemx_stats_t. Times are in the ticks of the device's clock. */
enum {
    CARPOOL_PUTS,
    CARPOOL_GETS,
    CARPOOL_ATOMICS,
    CARPOOL_SIGNALS,
    CARPOOL_WAITS,
    CARPOOL_FENCES,
    CARPOOL_QUIETS,
    CARPOOL_COLLECTIVES,
    CARPOOL_REQUESTS,
    CARPOOL_SLOT_TIME,
    CARPOOL_PACKING_TIME,
    CARPOOL_FENCING_TIME,
    CARPOOL_HOST_TIME,
    CARPOOL_COUNTERS,
};

/* A ring's tickets, which only kernels draw. */
typedef struct carpool_lane {
    carpool_word ticket;
    carpool_word fenced, completed; /* all the tickets below these are */
    carpool_word freed;             /* as last read from the ring */
    carpool_word
        mixed; /* it has served a PE that is also reached directly, so fences must complete */
    carpool_word ring;
    carpool_word solo;    /* the host's promise that only one thread of a processor draws tickets */
    carpool_word drawing; /* that thread may be acting on the promise just now */
} carpool_lane;

typedef struct carpool_context {
    carpool_word world, lane;
    int team;     /* a slot */
    int may_wait; /* the launch's work-groups are all resident */
} carpool_context;

/* Member i is number start + i * stride, in the world or among this PE's neighbours. */
typedef struct carpool_team {
    int size; /* 0 if there is no such team */
    int me, start, stride, of_neighbours;
} carpool_team;

/* A team's symmetric words, apart from those of the host's collectives. */
typedef struct carpool_area {
    carpool_word arrivals[16]; /* by step: the latest sync that the sender has reached */
    carpool_word syncs, contribution;
    carpool_word unused[14];
    carpool_word sum[CARPOOL_SCRATCH / 8], theirs[CARPOOL_SCRATCH / 8];
} carpool_area;

/* Where a kernel finds a PE's zones, for data and for atomics; 0 if through the proxy. */
typedef struct carpool_window {
    carpool_word data[CARPOOL_ZONES], words[CARPOOL_ZONES];
} carpool_window;

/* In the device's memory. */
typedef struct carpool_world {
    carpool_word zone_start[CARPOOL_ZONES], zone_size[CARPOOL_ZONES];
    carpool_word windows;    /* by PE */
    carpool_word neighbours; /* their numbers, as ints */
    carpool_word areas, area_stride;
    carpool_word failed; /* a word of the host's, which is not 0 once the job is ending */
    int me;
    int unused;
    carpool_word measuring;
    carpool_word apart[3];
    carpool_word taken; /* a bit for each of the pool's contexts */
    carpool_word counters[15];
    carpool_lane lanes[1 + CARPOOL_POOLED_CONTEXTS];
    carpool_context launched[2]; /* by `may_wait` */
    carpool_context pooled[CARPOOL_POOLED_CONTEXTS];
    carpool_team teams[CARPOOL_TEAMS];
} carpool_world;

#endif
