/* Between a tenant and the daemon, over a SOCK_SEQPACKET Unix socket: each request gets one reply.
 *
 * Everything that a tenant has is a hold, under an id that the tenant chooses. So it can release
 * what it never heard back about, and declare its holds to the daemon's next incarnation. Each hold
 * is in a group, which the daemon knows for as long as it has a hold.
 *
 * Its hello has a random token, the same each time, by which that one knows it. It listens for
 * orders once it has declared everything. A reply with the sequence 0 refuses the connection.
 *
 * The daemon never makes a tenant wait for a reply. Two statuses mean "ask again", and come with an
 * fd that hangs up when that is worthwhile: -EAGAIN while it looks for devices, and -EINPROGRESS
 * while the request is queued under its wait_id. A queued request is repeated at least every
 * ASK_AGAIN_MILLISECONDS, or the queue passes it by.
 *
 * Later versions add operations, and fields at the end whose zero means "as before". The hello
 * settles on the lower version of the two. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#define DAEMON_PROTOCOL_VERSION 1

#define NAME_CAPACITY 256
#define NAMESPACE_CAPACITY 64
#define UUID_CAPACITY 48
#define JOB_CAPACITY 64
#define GROUP_CAPACITY 64
#define ASK_AGAIN_MILLISECONDS 250
#define MAX_LISTED_HOLDS 1048576
#define MAX_SHARE 1000000 /* the largest weight, and all of a device's time */

/* "ids" is a blob of the ids of holds. */
typedef enum daemon_operation {
    DAEMON_HELLO = 1, /* version, job, run, token, flags -> flags */
    DAEMON_ALLOC,     /* hold, device, size -> extent; fd */
    DAEMON_OPEN,      /* hold, names, newer_than, flags -> see hold_kind */
    DAEMON_RESERVE,   /* hold (a draft), size -> extent; fd */
    DAEMON_PUBLISH,   /* hold (a draft), mode, flags; table fd if any, and its own -> segment */
    DAEMON_RELEASE,   /* hold */
    DAEMON_DECLARE,   /* hold, kind, extent, size, names, flags, segment_version, published_at ->
                         extent */
    DAEMON_REMOVE,    /* names */
    DAEMON_DEVICES,   /* -> fd of device_records */
    DAEMON_TENANTS,   /* -> fd of tenant_records */
    DAEMON_SEGMENTS,  /* name_space, flags -> fd of segment_records */
    DAEMON_STOP,      /* flags -> an fd that hangs up when the daemon has gone */
    DAEMON_ABANDON,   /* hold (a draft), which gives up its name and becomes a buffer */
    DAEMON_SLEEP,     /* ids, which the tenant has unmapped */
    DAEMON_WAKE,      /* ids, which all get memory, or none -> host_bytes (to be backed) */
    DAEMON_TURN,      /* hold; ids if any, as for a wake */
    DAEMON_FETCH,     /* hold, once woken -> extent, flags; fd */
    DAEMON_COPY,     /* hold (an attachment), flags -> flags; fd of the segment's copy; see below */
    DAEMON_FILLED,   /* hold (an attachment), flags: the segment or its copy has its contents */
    DAEMON_WITHDRAW, /* wait_id */
    DAEMON_LISTEN,   /* a socket, which is sent a byte when there are orders; a tenant_page */
    DAEMON_NEXT_ORDER, /* -> order, group, order_serial */
    DAEMON_REPORT,     /* those three; error_code (EAGAIN: repeat it), failure */
    DAEMON_SET,        /* job (a name, a pid or none), flags, job_*, device, quota_unit, quota */
    DAEMON_COMMAND,    /* job (a name or a pid), order; queued until it is obeyed */
    DAEMON_LEND,       /* hold -> extent, loan_key (valid for as long as the extent) */
    DAEMON_BORROW,     /* device, extent, loan_key -> fd; nothing is held or charged */
    DAEMON_ANCHOR,     /* the tenant outlasts its socket, until its process ends */
    DAEMON_SEAT,       /* device -> seat; fds of the board and a socket */
    DAEMON_MEASURE,    /* device, size (the device's) -> allowance */
    DAEMON_RESTART,    /* as for a stop */
    DAEMON_EXAMINE,    /* -> fd of problems, a line each; and see below */
    DAEMON_OVERVIEW,   /* flags -> fd of an overview; FLAG_ALL: with segments, and look for cards */
    DAEMON_MAKE_ROOM,  /* size, levels: the host lacks that much; see host_room. Then look again.
                          Or device, size: the card has refused that much. */
    DAEMON_PEEK,       /* names -> segment; table fd if any; nothing is held or woken */
    DAEMON_KERNELS,    /* tenant (a tenant_record's id) -> fd of kernel_listings */
    DAEMON_ELASTIC,    /* hold, device, slot -> extent, of no bytes yet */
    DAEMON_RESIZE,     /* hold (elastic), size, minimum, slack, flags -> the size, in segment */
} daemon_operation;

/* An elastic buffer is a charge without a handle: its tenant makes the memory. A resize asks for
 * `size`, and gets `slack` more only if nobody waits for room. It is declared as a buffer with
 * FLAG_ELASTIC, its minimum and its slot in the elastic_page. */

/* A request for a seat may come with the memfd of a kernel_table, in whole pages. */

/* A refusal to make room has FLAG_WAIT if another group's turn is waiting for the asker's. */

/* The reply for a turn has ranks_busy_for: how many nanoseconds before the group's own turn began
 * that of the job's other processes did. */

/* A swap overlaps by FLAG_GRADUAL. A group that obeys an order has it in each sleep but the last,
 * as it gives up its memory piece by piece. A turn or a wake that then waits only for such groups
 * has it in its replies. That tenant may fetch with it, which fails at once if there is no room
 * yet. It lists only the rest when it asks again, and puts all back to sleep unless it is granted.
 */

/* The reply for a segment has published_at, by the daemon's clock. A declaration gives it back. */

/* An examination's reply has daemon_pid, keeper_pid, restarts, release, FLAG_WAIT while tenants are
 * awaited, and FLAG_HARMLESS. */

/* A segment on a card has its copy in the host's pool. One on the host has a file, which a tenant
 * writes and then sends with DAEMON_COPY; until then the reply has FLAG_EMPTY and no fd. */

typedef enum hold_kind {
    HOLD_BUFFER = 1,
    HOLD_ATTACHMENT, /* an open gives segment, extent and flags; table fd if any, and then fd */
    HOLD_DRAFT,      /* an open gives segment (its names), and no memory yet */
    HOLD_WAIT,       /* an open gives the reason in text; an fd that hangs up on the next change */
    HOLD_TURN,
} hold_kind;

typedef enum order_kind {
    ORDER_NONE,
    ORDER_TRIM, /* release every spare extent */
    ORDER_SLEEP,
    ORDER_WAKE,
    ORDER_CHECK, /* report what would make a sleep fail; see FLAG_CHECKS */
} order_kind;

typedef enum quota_unit {
    QUOTA_UNSET,
    QUOTA_UNLIMITED,
    QUOTA_BYTES,
    QUOTA_BILLIONTHS, /* of the device */
} quota_unit;

enum daemon_flags {
    FLAG_WRITABLE = 1 << 0,    /* open: for writing; publish: do not require the seal */
    FLAG_CLAIM = 1 << 1,       /* open: become the creator if there is no segment and no draft */
    FLAG_EXCLUSIVE = 1 << 2,   /* open, with FLAG_CLAIM: fail rather than attach or wait */
    FLAG_REPLACE = 1 << 3,     /* open, with FLAG_CLAIM: become a creator in any case */
    FLAG_WAIT = 1 << 4,        /* open: give HOLD_WAIT rather than fail; turn: `thread` goes on */
    FLAG_ALL = 1 << 5,         /* segments: of every namespace; stop: although memory is held */
    FLAG_NAMED_JOB = 1 << 6,   /* hello: join this user's job of that name */
    FLAG_TAKES_TURNS = 1 << 7, /* the group may be put to sleep when it is idle */
    FLAG_BLOCKS_PROCESS = 1 << 8, /* none of the tenant's turns can end while this is queued */
    FLAG_ASLEEP = 1 << 9,         /* declare */
    FLAG_COPY = 1 << 10,          /* alloc, declare: for saved contents; filled: the copy */
    FLAG_EMPTY = 1 << 11,         /* in a reply: the memory lacks its contents; see DAEMON_FILLED */
    FLAG_TABLE = 1 << 12,         /* publish, or in a reply: there is a table fd */
    FLAG_PRIORITY = 1 << 13,      /* set */
    FLAG_SHARE = 1 << 14,         /* set */
    FLAG_MAX_SHARE = 1 << 15,     /* set */
    FLAG_DESCRIBED = 1 << 16,     /* set: the last of the job's own settings; hello: it has those */
    FLAG_REPEATED = 1 << 17,      /* a daemon that has died may have carried it out */
    FLAG_SLEEPS = 1 << 18,   /* open, declare: on the host too; in the reply: the daemon agrees */
    FLAG_REFILLS = 1 << 19,  /* open: the tenant can bring back a segment that has left the host */
    FLAG_GAVE_WAY = 1 << 20, /* turn: the group's last one ended while it was wanted */
    FLAG_TRUSTED = 1 << 21, /* in a reply: the asker's principal or an administrator published it */
    FLAG_FOREIGN = 1 << 22, /* in a reply: another did */
    FLAG_FIXED = 1 << 23,   /* alloc, declare: the buffer does not sleep with its group */
    FLAG_CHECKS = 1 << 24,  /* listen: the tenant knows ORDER_CHECK */
    FLAG_HARMLESS = 1 << 25, /* in a reply: none of the problems keeps anyone from being served */
    FLAG_GRADUAL = 1 << 26,  /* sleep, fetch, and in a reply: see above */
    FLAG_ELASTIC = 1 << 27,  /* declare */
    FLAG_NO_SLEEP = 1 << 28, /* resize: put no group to sleep */
    FLAG_IF_FREE = 1 << 29,  /* resize: nor ask anyone for anything */
};

/* A union gives a field a name for each thing that it means, and the operation says which holds. */
#define ONE_OF(type, ...)                                                                          \
    union {                                                                                        \
        type __VA_ARGS__;                                                                          \
    }

typedef struct daemon_request {
    uint32_t operation;
    uint32_t version;
    uint64_t sequence; /* echoed, so that a reply that comes too late is recognised */
    ONE_OF(uint64_t, hold, token);
    ONE_OF(uint64_t, extent, order_serial, tenant);
    ONE_OF(uint64_t, size, quota);
    ONE_OF(uint64_t, newer_than, segment_version, slack);
    ONE_OF(uint32_t, kind, order, quota_unit);
    uint32_t flags;
    ONE_OF(uint32_t, mode, error_code, slot);
    int32_t importer;                    /* as the device identifies the tenant */
    char device[UUID_CAPACITY];          /* empty: any */
    char name_space[NAMESPACE_CAPACITY]; /* empty: the tenant's uid */
    ONE_OF(char, name[NAME_CAPACITY], job[NAME_CAPACITY], failure[NAME_CAPACITY]);
    uint64_t wait_id;
    ONE_OF(uint64_t, label, run, published_at, loan_key, levels, minimum);
    /* A request is enclosed by the turns that were begun on its thread, by the one whose label is
     * its `outer`, and by whatever that one named so. 0 matches nothing. */
    uint64_t outer, thread;
    uint64_t group; /* 0: the default group */
    int32_t priority;
    uint32_t unused;
    char group_name[GROUP_CAPACITY];
    int32_t job_priority;
    uint32_t job_share, job_max_share;
    uint32_t padding;
} daemon_request;

typedef struct segment_record {
    uint64_t size;
    uint64_t version;
    uint32_t owner;
    uint32_t mode;
    uint32_t attached;
    uint32_t writable;
    char device[UUID_CAPACITY];
    char name_space[NAMESPACE_CAPACITY];
    char name[NAME_CAPACITY];
} segment_record;

/* What the quotas of a job, its user and its socket allow on a device. */
typedef struct allowance {
    uint64_t limit; /* the lowest; UINT64_MAX if there is none */
    int64_t left;   /* negative if one is exceeded */
    uint64_t pool;  /* the pool's size; 0 if that is not known */
} allowance;

typedef struct daemon_reply {
    int32_t status;
    uint32_t version;
    uint64_t sequence;
    uint64_t incarnation;
    ONE_OF(uint64_t, extent, order_serial, seat, daemon_pid); /* an extent's id survives restarts */
    ONE_OF(uint64_t, token, host_bytes, loan_key, keeper_pid); /* some devices share by token */
    ONE_OF(uint32_t, kind, order);
    uint32_t record_size; /* in a listing */
    segment_record segment;
    ONE_OF(char, text[512], release[512]); /* the text says why it failed, or is queued */
    ONE_OF(uint64_t, group, published_at, restarts, ranks_busy_for);
    uint32_t flags;
    uint32_t unused;
    allowance allowance;
} daemon_reply;

_Static_assert(sizeof(daemon_request) == 560 && sizeof(daemon_reply) == 1000, "the wire layout");
