/* Between the PEs of an OpenSHMEM job and its hub, over Unix or TCP stream sockets.
 *
 * The hub is in carpool-oshrun, or else in the process that made the job's id. Through it PEs
 * learn of each other at the start, and of the job's end. It carries no data.
 *
 * The hub greets; the PE joins, makes its offers, and at last leaves. A connection that closes in
 * between ends the job. If the id says so, TCP carries all that under TLS. Later versions add kinds
 * of message, and the greeting and the join settle on the lower version. Numbers are little-endian.
 */
#pragma once

#include <stdint.h>

#define HUB_PROTOCOL_VERSION 1
#define HUB_BODY_SIZE 64
#define MAX_PES 65536

typedef struct job_id {
    uint32_t version;
    uint16_t port; /* 0 if the hub serves only its own machine */
    uint8_t address_count : 7;
    uint8_t is_encrypted : 1; /* which the first release takes for a count that cannot be */
    uint8_t has_launcher;     /* which tells the user why the job ends */
    uint64_t name;            /* of the hub's Unix socket; not secret */
    uint8_t ticket[16];
    uint8_t key[32];           /* of the engines; never sent to the hub */
    uint8_t addresses[12][16]; /* IPv6, or IPv4 mapped into it */
} job_id;

typedef enum hub_kind {
    HUB_GREETING = 1, /* number (the name), status (a version) */
    HUB_JOIN,         /* pe, number (of PEs), status (a version); the ticket */
    HUB_REFUSAL,      /* why */
    HUB_OFFER,        /* any body -> HUB_TABLE, once every PE has made one */
    HUB_TABLE,        /* pe (the one in the hub's process, or -1); the hub's host as
                         other machines reach it. Each PE's offer follows. */
    HUB_LEAVE,        /* number (of collectives that it began on the world team) -> HUB_ALL_LEFT */
    HUB_SOME_LEFT,    /* pe, number: the one that left after fewest, when the others take long */
    HUB_ALL_LEFT,
    HUB_END, /* pe, status, number (an end_cause). The first that the hub hears goes to all. */
} hub_kind;

typedef enum end_cause {
    END_GLOBAL_EXIT = 1,
    END_EXIT, /* with a status other than 0, before it finalized */
    END_ERROR,
    END_LOST,
    END_LAUNCHER,
} end_cause;

typedef struct hub_message {
    uint32_t kind;
    int32_t pe;
    int32_t status;
    uint32_t unused;
    uint64_t number;
    char body[HUB_BODY_SIZE];
} hub_message;

enum card_flags {
    CARD_IS_LATER = 1 << 0, /* than the first release */
    CARD_ENCRYPTS = 1 << 1, /* it asks for that, so every PE does */
};

/* The first offer. The second, made if the job has several machines, is an engine's address. */
typedef struct pe_card {
    uint64_t machine; /* the same for PEs that can map each other */
    uint64_t kernel;  /* the same for PEs that share physical memory */
    uint64_t program;
    uint64_t heap;    /* the capacity that it asks for; 0 for the default */
    uint64_t memory;  /* of its machine */
    uint64_t largest; /* heap that its limits allow */
    uint64_t flags;
    uint64_t unused;
} pe_card;

_Static_assert(sizeof(job_id) == 256 && sizeof(hub_message) == 88 &&
                   sizeof(pe_card) == HUB_BODY_SIZE,
               "the wire layout");
