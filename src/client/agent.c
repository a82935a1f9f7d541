#include "client/agent.h"

#include "base/error.h"
#include "base/fork.h"
#include "base/text.h"
#include "base/thread.h"
#include "client/connection.h"
#include "client/sleep.h"
#include "client/spare.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>

#define FROM_DAEMON 0 /* the byte that it rings with */
#define WAKE_PATIENCE 60.0

/* Set under fork_lock(), before the thread starts. The daemon has the ringing end too. */
static int listening_end = -1, ringing_end = -1;
static _Atomic(chore *) posted; /* release by the poster, acquire by the agent */

typedef struct errand {
    order_kind kind;
    carpool_group *group;
} errand;

static void report(order_kind kind, uint64_t group, int status) {
    call call = {
        .request = {.operation = DAEMON_REPORT, .kind = kind, .group = group, .mode = -status},
        .passive = true};
    text_copy(call.request.name, NAME_CAPACITY, status < 0 ? carpool_error() : "");
    connection_call(&call, CARPOOL_FOREVER);
}

/* On a thread of its own: it is slow, and may itself need the agent to make room. */
static void *run_errand(void *context) {
    errand *errand = context;
    int status = errand->kind == ORDER_SLEEP
                     ? carpool_group_sleep(errand->group, CARPOOL_FOREVER, NULL)
                     : turn_pass_through(errand->group, WAKE_PATIENCE);
    report(errand->kind, errand->group->id, status);
    carpool_group_close(errand->group);
    free(errand);
    return NULL;
}

static int start_errand(order_kind kind, uint64_t id) {
    errand *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    *fresh = (errand){kind, group_find(id)};
    pthread_t thread;
    int status = fresh->group ? thread_start(&thread, "carpool-errand", run_errand, fresh)
                              : fail(ENOENT, "has closed the group");
    if (status != 0) {
        carpool_group_close(fresh->group);
        free(fresh);
        return status;
    }
    pthread_detach(thread);
    return 0;
}

static bool obey_next_order(void) {
    call call = {.request.operation = DAEMON_NEXT_ORDER, .passive = true};
    if (connection_call(&call, CARPOOL_FOREVER) < 0 || call.reply.kind == ORDER_NONE)
        return false;
    order_kind kind = call.reply.kind;
    if (kind == ORDER_TRIM)
        spare_release(NULL, NEVER);
    int status = kind == ORDER_TRIM ? 0 : start_errand(kind, call.reply.group);
    if (kind == ORDER_TRIM || status < 0)
        report(kind, call.reply.group, status);
    return true;
}

static void *serve(void *unused) {
    for (;;) {
        bool spares_left = spare_release(NULL, clock_now());
        wait_for_fd(listening_end, POLLIN, spares_left ? clock_now() + SECOND : NEVER);
        char rings[256];
        ssize_t count = socket_receive(listening_end, rings, sizeof rings, NULL);
        if (count <= 0 && count != -EAGAIN) /* the program has closed our fds */
            return unused;
        chore *each = atomic_exchange_explicit(&posted, NULL, memory_order_acquire);
        for (chore *next = NULL; each; each = next) {
            next = each->next;
            each->run(each);
        }
        while (count > 0 && memchr(rings, FROM_DAEMON, (size_t)count) && obey_next_order())
            continue;
    }
}

static int start_locked(void) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return fail_errno("cannot make a socket");
    listening_end = fd_keep_from_children(ends[0]);
    ringing_end = fd_keep_from_children(ends[1]);
    pthread_t thread;
    int page = spare_open_page();
    int status = page < 0 ? page : thread_start(&thread, "carpool-agent", serve, NULL);
    if (status != 0) {
        fd_close(&page);
        fd_close(&listening_end);
        fd_close(&ringing_end);
        return status;
    }
    pthread_detach(thread);
    connection_listen((fd_list){2, {ringing_end, page}, false});
    return 0;
}

int agent_start(void) {
    connection_watch_forks();
    fork_lock();
    int status = listening_end < 0 ? start_locked() : 0;
    fork_unlock();
    return status;
}

void agent_nudge(void) {
    socket_send(ringing_end, &(char){!FROM_DAEMON}, 1, NULL);
}

void agent_post(chore *chore) {
    chore->next = atomic_load_explicit(&posted, memory_order_relaxed);
    while (!atomic_compare_exchange_weak_explicit(&posted, &chore->next, chore,
                                                  memory_order_release, memory_order_relaxed))
        continue;
    agent_nudge();
}

void agent_reset_in_child(void) {
    listening_end = ringing_end = -1;
    atomic_init(&posted, NULL);
}
