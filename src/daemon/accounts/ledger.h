/* The ledger: a pool for each device, the accounts that have quotas, and the extents charged to
 * them. An extent is charged once, however many holds and names refer to it, and only while it is
 * resident. */
#pragma once

#include "base/wait.h"
#include "daemon/accounts/changes.h"
#include "daemon/accounts/survey.h"
#include "device/host.h"
#include "protocol/listings.h"

#define LARGEST_EXTENT ((uint64_t)1 << 50) /* beyond any pool */

typedef struct pool {
    finding facts;
    const device *device; /* NULL until its driver is needed */
    size_t index;
    uint64_t capacity;
    uint64_t used;
    TAILQ_HEAD(, extent) dormant; /* segments that could leave the device, longest idle first */
    bool reserves, is_sized;      /* by an option */
    uint64_t reserved;
    SLIST_HEAD(, ballast) ballast;
} pool;

typedef struct quota {
    quota_unit unit;
    uint64_t value;
} quota;

/* A job's, a user's or a listener's. */
typedef struct account {
    uint64_t id; /* the job's id, the uid, or the listener's index */
    unsigned references;
    quota each; /* for every pool that has none of its own */
    quota quotas[MAX_DEVICES];
    uint64_t used[MAX_DEVICES];
    char control_group[CONTROL_GROUP_CAPACITY]; /* a job's, when last looked at; or empty */
} account;

/* What a user takes of the daemon itself, through one listener. See usage.c. */
typedef struct usage {
    unsigned connections, names, holds, files;
    unsigned visits;      /* connections that were let in past a limit */
    uint64_t free_tables; /* bytes: see table_charge */
} usage;

#define PAYERS 3

typedef struct payers {
    union {
        struct {
            account *job, *user, *listener;
        };
        account *all[PAYERS];
    };
    usage *usage;
} payers;

static inline bool payers_include(const payers *payers, const account *account) {
    return account == payers->job || account == payers->user || account == payers->listener;
}

typedef struct extent {
    uint64_t id; /* first, for compare_ids() */
    pool *pool;
    uint64_t size;        /* as asked for */
    uint64_t bytes;       /* as charged */
    extent_handle handle; /* a buffer's on the host is not kept */
    unsigned references;
    unsigned awake; /* holds */
    bool resident;
    payers payers; /* while it is resident */
    uint64_t key;  /* 0 unless it has been lent */
    bool named;
    struct publication *publication; /* NULL unless it has been published */
    bool recovering;                 /* see accounts->recovering */
    SLIST_ENTRY(extent) recovery_link;
    instant in_children_since; /* 0 if it is not: see children.h */
    LIST_ENTRY(extent) children_link;
    bool declared;   /* an earlier daemon granted it to attachments, so this one has no handle */
    bool is_elastic; /* it never has a handle, and its size changes */

    /* A read-only segment on a card can leave it, once a tenant has filled a copy on the host. One
     * on the host can if an attachment has asked to sleep, once a tenant has written a file. */
    bool movable;
    struct extent *copy;
    int file; /* -1 if there is none */
    bool saved;
    bool empty; /* it is back on its device, but no tenant has filled it yet */
    bool dormant;
    TAILQ_ENTRY(extent) dormant_link;

    uint64_t wanted_in, tallied_in; /* scratch marks for admission */
    unsigned tally;
    uint64_t counted_in; /* a mark for census.c */
} extent;

typedef struct ledger {
    pool pools[MAX_DEVICES]; /* the host's is first */
    size_t pool_count;
    survey survey;
    bool reserves_cards;
    void *extents;
    LIST_HEAD(, extent) in_children;
    uint64_t last_id; /* starts at random, so that incarnations do not share ids */
    changes changes;
    change devices_change;

    /* Whether the first waiting request of each line, or every one, should ask again. */
    bool room_changed, all_changed;
} ledger;

/* Gives it all of a card, or what is free of the host, less a margin for everything else there. */
static inline uint64_t pool_default_size(uint64_t whole) {
    return (whole - whole / 10) / MIB * MIB;
}

void ledger_add_pool(ledger *ledger, const finding *facts);

/* Adds the pools that a finished survey has found. */
void ledger_add_found_pools(ledger *ledger);

/* Reads from the survey, and adds the pools once that is done. */
void ledger_read_survey(ledger *ledger);

/* By uuid, or by the daemon's own name for the device. */
int ledger_find_pool(ledger *ledger, const char *device, pool **found);

int pool_load_driver(pool *pool, const device **found);

/* Makes physical memory that nothing is charged for. */
int pool_create(pool *pool, uint64_t bytes, extent_handle *handle);

int account_create(uint64_t id, account **created);
void account_drop(account *account);

/* A NULL pool stands for each. */
void account_set_quota(account *account, const pool *pool, quota quota);
/* These give UINT64_MAX if there is none. */
uint64_t quota_bytes(quota quota, uint64_t whole);
uint64_t account_quota(const account *account, const pool *pool);

/* Gives a reference to an extent that is not resident. It has the id if that is not 0 and is free.
 */
int ledger_new_extent(ledger *ledger, pool *pool, uint64_t id, uint64_t size, extent **made);

/* Does nothing to NULL. */
void ledger_drop(ledger *ledger, extent *extent);

/* These charge without checking a limit: the first for memory that exists, the second for new. */
void extent_charge(extent *extent, payers payers);
int extent_realise(extent *extent, payers payers);
void extent_evict(extent *extent);

/* For an elastic one. It checks no limit either. */
void extent_resize(extent *extent, uint64_t bytes);

/* Takes over an fd as the handle of a resident extent that has none. */
void extent_adopt_fd(extent *extent, int fd);
bool extent_has_handle(const extent *extent);

/* Takes over an fd as the file of a published extent on the host. The second closes it, if any. */
void extent_adopt_file(extent *extent, int fd);
void extent_release_file(extent *extent);

/* Gives the handle an fd, which a keeper can hold, unless the driver shares by token. */
int extent_make_keepable(extent *extent);

/* Lets go of the daemon's own handle. */
void extent_release_handle(extent *extent);

/* Has the keeper told, if it has been published. */
void extent_changed(const extent *extent);

/* Follows a change of `awake` or `saved`. */
void extent_review(extent *extent);

/* With --reserve, ballast holds the part of a pool that is not in use. See ballast.c. */
bool ballast_is_short(const pool *pool);
uint64_t ballast_most_pieces(const pool *pool);
int ballast_add_piece(pool *pool);
/* Makes way for bytes that have just been charged. True if a piece can be their extent, and
 * `handle` is not NULL. */
bool ballast_make_way(pool *pool, uint64_t bytes, extent_handle *handle);
void ballast_visit_fds(const pool *pool, void (*visit)(int fd, void *), void *context);
void ballast_clear(pool *pool);
