/* Between two engines, over TCP or Unix stream sockets. After the handshake the sides are equal.
 *
 * The side that connects sends a hello, gets one, sends its proof and gets one. Then either side
 * may look up the other's regions. Each look-up makes a grant, under an id that the asker chooses.
 * A side closes its half of the socket only after its own copies have stopped, so the end of the
 * stream says that the peer touches no memory any more.
 *
 * That first connection is the link. Large accesses go on its data connections, which carry
 * only writes, reads and their replies. Over TCP the connecting side opens them, each with a
 * handshake that names the link. Over a Unix socket either side passes them as fds.
 *
 * Later versions add kinds of frame, and fields at the end of bodies. The hellos settle on the
 * lower version of the two. Numbers are little-endian. */
#pragma once

#include <stdint.h>

#define PEER_PROTOCOL_VERSION 1
#define PEER_MAGIC "carpool"

#define PROOF_SIZE 32
#define REGION_NAME_CAPACITY 256

#define HANDSHAKE_BODY_LIMIT 1024
#define FRAME_RANGE_LIMIT 256
#define FRAME_DATA_LIMIT ((uint64_t)256 << 10)
#define FRAME_BODY_LIMIT (FRAME_DATA_LIMIT + FRAME_RANGE_LIMIT * sizeof(frame_range))
#define MAX_DATA_CONNECTIONS 8 /* that one side opens */
#define LARGE_ACCESS_LIMIT ((uint64_t)1 << 20)
#define MAX_LARGE_ACCESSES 64 /* accesses on one data connection that await their replies */
#define IPC_HANDLE_SIZE 64
/* What a bundle may fetch. Its last entry may get up to FRAME_DATA_LIMIT more. */
#define RECEIPT_LIMIT 4096
#define WINDOW_SLOTS 8
#define WINDOW_SLOT_SIZE ((uint64_t)1 << 20)

/* A side may have this much in notifications that the other's program has not taken. */
#define NOTIFICATION_CREDIT ((uint64_t)32 << 20)
#define NOTIFICATION_COST(size) ((uint64_t)(size) + 256)

typedef enum frame_kind {
    FRAME_HELLO = 1, /* a peer_hello */
    FRAME_PROOF,  /* status; an HMAC of the sender's role and both hellos. With both, the sender has
                     no room. */
    FRAME_LOOKUP, /* grant, value (1 if it knows OFFER_ELASTIC); a name -> FRAME_GRANT */
    FRAME_GRANT, /* grant, status; a grant_offer, `count` bytes of metadata last, fds; or why not */
    FRAME_CHANGED, /* a region was registered since a look-up failed */
    FRAME_RELEASE, /* grant: the asker has stopped using it, and unmapped it */
    FRAME_FENCE,   /* grant, value (the new ticket) -> FRAME_FENCED */
    FRAME_FENCED,  /* grant */
    FRAME_REVOKE,  /* grant -> FRAME_RELEASE */
    FRAME_WRITE,   /* grant, value (a ticket), count; frame_ranges, their bytes -> FRAME_REPLY */
    FRAME_READ,    /* grant, value (a ticket), count; frame_ranges -> FRAME_REPLY */
    FRAME_NOTIFY,  /* the data -> FRAME_REPLY, over TCP only; ENOBUFS if there is no room */
    FRAME_REPLY,   /* status, value (a word); the bytes read. Replies come in the order asked. */
    FRAME_CREDIT,  /* value: the cost of notifications that were taken */
    FRAME_IDLE,    /* the connecting side has no handles, after `value` notifications */
    FRAME_ATOMIC,  /* grant, value (a ticket); a frame_atomic -> FRAME_REPLY */
    FRAME_DATA_CONNECTION, /* an fd */
    FRAME_PING,            /* -> FRAME_PONG */
    FRAME_PONG,
    FRAME_SUSPEND,   /* grant: finish the requests that have begun, and unmap -> FRAME_SUSPENDED */
    FRAME_SUSPENDED, /* grant */
    FRAME_RESUME,    /* as FRAME_GRANT; value (the oldest ticket that may be renewed << 32 | the new
                        one) */
    FRAME_ASK_KEY,   /* grant, value (1 if it knows windows) -> FRAME_KEY or FRAME_WINDOW_KEY */
    FRAME_KEY, /* grant, status, value (an address); `count` bytes of a UCX worker's address, and a
                  key */
    FRAME_ASK_PIECE,  /* grant (with OFFER_PIECES), value (an index) -> FRAME_PIECE */
    FRAME_PIECE,      /* grant, status, value (its size); an fd, or why not */
    FRAME_WINDOW_KEY, /* as FRAME_KEY, but of WINDOW_SLOTS slots through which the region is reached
                       */
    FRAME_TO_WINDOW, /* grant, value (a ticket), count; a slot's index as 8 bytes, and frame_ranges,
                        whose bytes are to be put there -> FRAME_WINDOW_DONE */
    FRAME_FROM_WINDOW, /* the same, for bytes that are there */
    FRAME_WINDOW_DONE, /* status, value (the slot) */
    FRAME_CHECK_PAGES, /* grant (with OFFER_ELASTIC), count; frame_ranges -> FRAME_REPLY, with
                          EFAULT unless they are all committed */
    FRAME_BUNDLE,      /* with HELLO_BUNDLES: value (1 if it wants a receipt); bundle_entries */
    FRAME_LARGE_PUT,   /* the same as a bundle of one put: grant, value (an offset); the bytes */
    FRAME_RECEIPT, /* the bytes that a bundle fetched. With a status it refuses one, whether or not
                      that wanted a receipt, and the link ends. */
    FRAME_KINDS,
} frame_kind;

typedef struct frame_header {
    uint16_t kind;
    uint16_t status; /* a Linux errno */
    uint32_t size;   /* of the body */
    uint64_t grant;
    uint64_t value;
    uint64_t count;
} frame_header;

typedef struct frame_range {
    uint64_t offset;
    uint64_t length;
} frame_range;

typedef struct frame_atomic {
    uint64_t offset;
    uint64_t value;
    uint64_t compare;
    uint8_t operation; /* a carpool_operation */
    uint8_t width;     /* in bytes */
    uint8_t follows;   /* it is refused if the access before it on the link was */
    uint8_t unused[5];
} frame_atomic;

typedef enum entry_kind {
    ENTRY_PUT = 1, /* `length` bytes follow */
    ENTRY_GET,
    ENTRY_UPDATE, /* an atomic. Its value follows, and for a compare-and-swap what it expects, each
                     in 8 bytes. */
    ENTRY_FETCH,  /* the same, and the receipt has the old word */
} entry_kind;

/* One access of a bundle, through a grant that has never been fenced. It need not be aligned. */
typedef struct bundle_entry {
    uint64_t grant;
    uint64_t offset;
    uint32_t length;
    uint8_t kind;
    uint8_t operation; /* a carpool_operation */
    uint16_t unused;
} bundle_entry;

enum hello_flags {
    HELLO_DATA_CONNECTION = 1 << 0, /* of the link whose handshake had the transcript `link` */
    HELLO_RDMA = 1 << 1,
    HELLO_WANTS_UCX = 1 << 2,
    HELLO_REFUSES_UCX = 1 << 3,
    HELLO_BUNDLES = 1 << 4,
};

typedef struct peer_hello {
    char magic[8];
    uint32_t version;
    uint32_t
        local; /* on a Unix socket; so a handshake cannot be relayed from one kind to the other */
    uint64_t incarnation;
    uint8_t nonce[32];
    char address[272];
    uint32_t flags;
    uint32_t data_connections; /* the most that it wants */
    uint8_t link[PROOF_SIZE];
} peer_hello;

enum offer_flags {
    OFFER_WRITABLE = 1 << 0,
    OFFER_GATE = 1 << 1,   /* the first fd holds a gate; `thread`, `address` and `probe` are set */
    OFFER_EXTENT = 1 << 2, /* the next fd is an extent with the region at `offset` */
    OFFER_ON_CARD = 1 << 3,
    OFFER_LOAN = 1 << 4, /* the daemon lends `extent` for `key`, with the region at `offset` */
    OFFER_IPC = 1 << 5,  /* `ipc` is the vendor's handle of memory with the region at `offset` */
    OFFER_SUSPENDS = 1 << 6,
    OFFER_PIECES =
        1 << 7, /* `extent` pieces, of `extent_size` in all, have the region at `offset` */
    /* The region is at `offset` in an elastic buffer, whose pages have `extent_size`. With
     * OFFER_EXTENT, that fd has the bits of its page set at `extent`, and copies must be inside the
     * page gate too. */
    OFFER_ELASTIC = 1 << 8,
};

typedef struct grant_offer {
    uint64_t size;
    uint32_t flags;
    int32_t thread; /* one that lives as long as the link, and never calls exec */
    uint64_t address;
    uint64_t probe; /* a word that the asker may overwrite, to learn whether the kernel lets it */
    uint64_t offset;
    uint64_t misalignment; /* of the region's address, modulo 8 */
    char device[48];
    uint64_t extent, extent_size, key;
    uint8_t ipc[IPC_HANDLE_SIZE]; /* for a card's memory that cannot be mapped, why not, as text */
} grant_offer;

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(frame_header) == 32 &&
                   sizeof(peer_hello) == 368 && sizeof(grant_offer) == 184 &&
                   sizeof(frame_atomic) == 32 && sizeof(bundle_entry) == 24,
               "the wire layout");
