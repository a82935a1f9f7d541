/* Between a tenant and the daemon, over a SOCK_SEQPACKET Unix socket: each request gets one reply.
 *
 * Everything that a tenant has is a hold, under an id that the tenant chooses. So it can release
 * what it never heard back about, and declare its holds to the daemon's next incarnation.
 *
 * Later versions add operations, and fields at the end whose zero means "as before". The hello
 * settles on the lower version of the two. */
#pragma once

#include <stdint.h>

#define DAEMON_PROTOCOL_VERSION 1

#define NAME_CAPACITY 256
#define NAMESPACE_CAPACITY 64
#define UUID_CAPACITY 48
#define JOB_CAPACITY 64

typedef enum daemon_operation {
    DAEMON_HELLO = 1, /* version, name (the job's) -> version, incarnation */
    DAEMON_ALLOC,     /* hold, device, size -> extent; fd */
    DAEMON_OPEN,      /* hold, names, newer_than, flags -> see hold_kind */
    DAEMON_RESERVE,   /* hold (a draft), size -> extent; fd */
    DAEMON_PUBLISH,   /* hold (a draft), mode, flags; table fd if any -> segment */
    DAEMON_RELEASE,   /* hold */
    DAEMON_DECLARE,   /* hold, kind, extent, size, names, flags; a draft's fd */
    DAEMON_REMOVE,    /* names */
    DAEMON_DEVICES,   /* -> fd of device_records */
    DAEMON_TENANTS,   /* -> fd of tenant_records */
    DAEMON_SEGMENTS,  /* name_space, flags -> fd of segment_records */
    DAEMON_STOP,      /* flags -> an fd that hangs up when the daemon has gone */
    DAEMON_ABANDON,   /* hold (a draft), which gives up its name and becomes a buffer */
} daemon_operation;

typedef enum hold_kind {
    HOLD_BUFFER = 1,
    HOLD_ATTACHMENT, /* an open gives segment and extent; fd, and table fd if any */
    HOLD_DRAFT,      /* an open gives segment (its names), and no memory yet */
    HOLD_WAIT,       /* an open gives the reason in text; an fd that hangs up on the next change */
} hold_kind;

enum daemon_flags {
    FLAG_WRITABLE = 1 << 0,  /* open: for writing; publish: do not require the seal */
    FLAG_CLAIM = 1 << 1,     /* open: become the creator if there is no segment and no draft */
    FLAG_EXCLUSIVE = 1 << 2, /* open, with FLAG_CLAIM: fail rather than attach or wait */
    FLAG_REPLACE = 1 << 3,   /* open, with FLAG_CLAIM: become a creator in any case */
    FLAG_WAIT = 1 << 4,      /* open: give HOLD_WAIT rather than fail */
    FLAG_ALL = 1 << 5,       /* segments: of every namespace; stop: although memory is held */
};

typedef struct daemon_request {
    uint32_t operation;
    uint32_t version;
    uint64_t sequence; /* echoed, so that a reply that comes too late is recognised */
    uint64_t hold;
    uint64_t extent;
    uint64_t size;
    uint64_t newer_than;
    uint32_t kind;
    uint32_t flags;
    uint32_t mode;
    uint32_t unused;
    char device[UUID_CAPACITY];          /* empty: any */
    char name_space[NAMESPACE_CAPACITY]; /* empty: the tenant's uid */
    char name[NAME_CAPACITY];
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

typedef struct daemon_reply {
    int32_t status;
    uint32_t version;
    uint64_t sequence;
    uint64_t incarnation;
    uint64_t extent; /* stable across incarnations */
    uint64_t token;  /* of the extent, on devices that share by token */
    uint32_t kind;
    uint32_t record_size; /* in a listing */
    segment_record segment;
    char text[512]; /* why it failed */
} daemon_reply;

typedef struct device_record {
    uint64_t capacity;
    uint64_t used;
    char uuid[UUID_CAPACITY];
} device_record;

typedef struct tenant_record {
    int32_t pid;
    uint32_t uid;
    uint64_t resident;
    uint64_t shared;
    char job[JOB_CAPACITY];
} tenant_record;

_Static_assert(sizeof(daemon_request) == 432 && sizeof(daemon_reply) == 960, "the wire layout");
