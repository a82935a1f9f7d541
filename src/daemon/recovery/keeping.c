#include "daemon/recovery/keeping.h"

#include "base/error.h"
#include "base/fork.h"
#include "base/text.h"
#include "daemon/keeper/keeper.h"

#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

_Static_assert(MAX_DEVICES == KEPT_POOLS, "a job's quotas are kept by pool");

/* Where records go instead of to the keeper, for as long as all are being visited. */
typedef struct diversion {
    int socket; /* -1: they are only added to the digest */
    instant deadline;
    int status;
    uint64_t digest;
} diversion;

static diversion *diverted;

/* An fd may be -1. */
static void put(kept_kind kind, uint64_t id, const void *bytes, size_t size, int first,
                int second) {
    keeper_message message = {KEEPER_PUT, kind, id, {0}};
    fd_list fds = {0};
    fd_list_add(&fds, first);
    fd_list_add(&fds, second);
    memcpy(message.bytes, bytes, size = MIN(size, sizeof message.bytes));
    while (size >= 64 && memcmp(message.bytes + size - 64, (char[64]){0}, 64) == 0)
        size -= 64;
    while (size && !message.bytes[size - 1])
        size--;
    if (!diverted)
        line_put(&message, size, &fds);
    else if (diverted->socket < 0)
        diverted->digest += record_digest(kind, id, message.bytes, size, fds.count);
    else if (diverted->status == 0)
        diverted->status = keeper_send(diverted->socket, &message, size, &fds, diverted->deadline);
}

static uint32_t fd_flags(int first, int second) {
    return (first >= 0 ? KEPT_FIRST_FD : 0) | (second >= 0 ? KEPT_SECOND_FD : 0);
}

static kept_payers payers_as_kept(const payers *payers) {
    return (kept_payers){payers->job->id, (uint32_t)payers->user->id,
                         (uint32_t)payers->listener->id};
}

static void keep_device(uint64_t id, const finding *facts) {
    kept_device kept = {.total = facts->total,
                        .available = facts->available,
                        .granularity = facts->granularity,
                        .flags = facts->on_host ? KEPT_ON_HOST : 0};
    text_copy(kept.name, sizeof kept.name, facts->name);
    text_copy(kept.uuid, sizeof kept.uuid, facts->uuid);
    text_copy(kept.problem, sizeof kept.problem, facts->problem);
    put(KEPT_DEVICE, id, &kept, sizeof kept, -1, -1);
}

/* Other records name a pool by its index, so a survey that found any is kept. */
static void keep_devices(const accounts *accounts) {
    const ledger *ledger = &accounts->ledger;
    kept_daemon kept = {KEPT_FORMAT, ledger->pool_count > 1 ? (uint32_t)ledger->survey.count : 0,
                        accounts->restarts};
    keep_device(0, &ledger->pools[0].facts);
    for (size_t i = 0; i < kept.findings; i++)
        keep_device(i + 1, &ledger->survey.findings[i]);
    put(KEPT_DAEMON, 0, &kept, sizeof kept, -1, -1);
}

static void keep_job(const job *job) {
    const account *account = job->payers.job;
    kept_job kept = {.run = job->run,
                     .flags = (job->named ? KEPT_NAMED : 0) |
                              (job->configured ? KEPT_CONFIGURED : 0) |
                              (job->described ? KEPT_DESCRIBED : 0),
                     .priority = job->priority,
                     .share = job->share,
                     .max_share = job->max_share,
                     .each = {account->each.unit, account->each.value}};
    text_copy(kept.name, sizeof kept.name, job->name);
    for (size_t i = 0; i < KEPT_POOLS; i++)
        kept.quotas[i] = (kept_quota){account->quotas[i].unit, account->quotas[i].value};
    put(KEPT_JOB, account->id, &kept, sizeof kept, -1, -1);
}

static void keep_tenant(const tenant *tenant) {
    if (!tenant->id || !tenant->job)
        return;
    kept_tenant kept = {
        payers_as_kept(&tenant->job->payers), tenant->token,
        fd_flags(tenant->pidfd, tenant->bell) | (tenant->anchored ? KEPT_ANCHORED : 0) |
            (tenant->has_holds ? KEPT_HAS_HOLDS : 0) |
            (tenant->has_taken_turns ? KEPT_TAKES_TURNS : 0) | (tenant->opaque ? 0 : KEPT_ITEMISED),
        tenant->who.pid};
    put(KEPT_TENANT, tenant->id, &kept, sizeof kept, tenant->pidfd, tenant->bell);
}

static void keep_extent(const extent *extent) {
    const publication *publication = extent->publication;
    if (!publication)
        return;
    if (extent->copy) {
        kept_copy kept = {payers_as_kept(&extent->copy->payers), extent->saved ? KEPT_SAVED : 0, 0};
        put(KEPT_COPY, extent->id, &kept, sizeof kept, extent->copy->handle.fd, -1);
    } else if (extent->file >= 0) {
        put(KEPT_COPY, extent->id, &(kept_copy){.flags = KEPT_SAVED}, sizeof(kept_copy),
            extent->file, -1);
    }
    const segment *as = &publication->as;
    bool resident = extent->resident && !extent->empty;
    int fd = resident ? extent->handle.fd : -1;
    int table = extent->named ? publication->entry->segments[extent->pool->index].table_fd : -1;
    kept_extent kept = {.payers = resident ? payers_as_kept(&extent->payers) : (kept_payers){0},
                        .size = extent->size,
                        .version = as->version,
                        .key = extent->key,
                        .flags =
                            fd_flags(fd, table) | (resident ? KEPT_RESIDENT : 0) |
                            (extent->named ? KEPT_NAMED : 0) | (as->writable ? KEPT_WRITABLE : 0) |
                            (extent->movable && extent->pool->facts.on_host ? KEPT_MOVABLE : 0),
                        .pool = (uint32_t)extent->pool->index,
                        .owner = as->owner,
                        .group = as->group,
                        .mode = as->mode,
                        .listener = as->listener,
                        .published_at = as->published_at};
    text_copy(kept.name_space, sizeof kept.name_space, publication->entry->name_space);
    text_copy(kept.name, sizeof kept.name, publication->entry->name);
    put(KEPT_EXTENT, extent->id, &kept, sizeof kept, fd, table);
}

static void keep_listeners(const accounts *accounts) {
    for (size_t i = 0; i < accounts->listener_count; i++) {
        const listener *listener = &accounts->listeners[i];
        put(KEPT_LISTENER, i, listener->path, strlen(listener->path), listener->lock, listener->fd);
    }
    if (accounts->knocker >= 0)
        put(KEPT_KNOCKER, 0, "", 0, accounts->knocker, -1);
}

static void send_change(const accounts *accounts, const change *change) {
    if (change->ended_id) {
        line_drop(change->kind, change->ended_id);
        if (change->kind == KEPT_EXTENT)
            line_drop(KEPT_COPY, change->ended_id);
    }
    if (change->ended)
        free(change->object);
    else if (change->kind == KEPT_DEVICE)
        keep_devices(accounts);
    else if (change->kind == KEPT_LISTENER)
        keep_listeners(accounts);
    else if (change->kind == KEPT_JOB)
        keep_job(change->object);
    else if (change->kind == KEPT_TENANT)
        keep_tenant(change->object);
    else
        keep_extent(((const publication *)change->object)->as.extent);
}

void keeping_flush(accounts *accounts) {
    changes *changes = &accounts->ledger.changes;
    change *each = TAILQ_FIRST(&changes->list);
    TAILQ_INIT(&changes->list);
    for (change *next = NULL; each; each = next) {
        next = TAILQ_NEXT(each, link);
        each->listed = false;
        send_change(accounts, each);
    }
    if (changes->frees_card_memory)
        line_synchronise(NULL);
    changes->frees_card_memory = false;
}

static void keep_visited_extent(void *extent, void *unused) {
    (void)unused;
    keep_extent(extent);
}

static void keep_everything(const accounts *accounts, diversion *instead) {
    diverted = instead;
    keep_devices(accounts);
    keep_listeners(accounts);
    put(KEPT_HOLDS, 0, "", 0, accounts->holdings.fd, -1);
    const tenant *each = NULL;
    TAILQ_FOREACH(each, &accounts->tenants, link) {
        if (each->job && each == LIST_FIRST(&each->job->tenants))
            keep_job(each->job);
        keep_tenant(each);
    }
    tree_walk(accounts->ledger.extents, keep_visited_extent, NULL);
    diverted = NULL;
}

/* A record that is to be dropped is stored empty, and so is left out of the state. */
int keeping_receive(int socket, store *kept, pid_t *sender, bool *fell_back) {
    for (;;) {
        keeper_message message;
        size_t size = 0;
        fd_list fds = {0};
        if (keeper_receive(socket, &message, &size, &fds, NEVER) < 0)
            return fail(ECONNRESET, "the process that had the daemon's state has gone");
        if (message.verb == KEEPER_ALL_SENT) {
            *fell_back = message.kind;
            *sender = (pid_t)message.id;
            return 0;
        }
        int status = 0;
        if (fds.truncated)
            status = fail(EMFILE, "too many open files to take up the kept state");
        else if (message.verb == KEEPER_PUT || !store_find(kept, message.kind, message.id))
            status = store_put(kept, &message, size, &fds);
        fd_list_close(&fds);
        if (status < 0)
            return status;
    }
}

static int send_key(record *record, void *context) {
    const diversion *to = context;
    return keeper_send(to->socket, &(keeper_message){KEEPER_DROP, record->kind, record->id, {0}}, 0,
                       NULL, to->deadline);
}

int keeping_send(const accounts *accounts, int socket, instant deadline) {
    diversion to = {.socket = socket, .deadline = deadline};
    keep_everything(accounts, &to);
    if (to.status == 0 && line_is_behind())
        to.status = store_walk(line_records(), send_key, &to);
    keeper_message last = {KEEPER_ALL_SENT, false, (uint64_t)getpid(), {0}};
    return to.status < 0 ? to.status : keeper_send(socket, &last, 0, NULL, deadline);
}

void keeping_catch_up(const accounts *accounts) {
    if (!line_begin_catching_up())
        return;
    keep_everything(accounts, NULL);
    line_finish_catching_up();
}

int keeping_verify(const accounts *accounts) {
    uint64_t theirs = 0;
    if (!line_check())
        return fail(ESRCH, "there is no keeper, so the names would not outlive the daemon");
    keeping_catch_up(accounts);
    if (line_synchronise(&theirs) < 0)
        return fail(ETIMEDOUT,
                    "the keeper (pid %d) does not answer; is it stopped? Until it does, removed "
                    "segments may keep their memory, and a crash may lose recent changes",
                    line_keeper());
    diversion ours = {.socket = -1};
    keep_everything(accounts, &ours);
    return ours.digest == theirs ? 0 : fail(EIO, "the keeper's state differs from the daemon's");
}

int keeping_replace_keeper(const accounts *accounts) {
    if (line_keeper())
        waitpid(line_keeper(), NULL, 0); /* it may be this daemon's child */
    line_open(-1, 0, NULL, false);
    int socket = -1;
    pid_t pid = keeper_spawn(accounts->options, "keeper", &socket);
    if (pid < 0)
        return pid;
    line_open(socket, pid, NULL, false);
    keeping_catch_up(accounts);
    line_synchronise(NULL);
    if (!line_check())
        return fail(EIO, "the new keeper has ended at once");
    daemon_log("the keeper had died, and pid %d has taken its place", pid);
    return 0;
}
