#include "client/session/agent.h"

#include "base/error.h"
#include "base/fork.h"
#include "base/text.h"
#include "base/thread.h"
#include "client/session/charge.h"
#include "client/session/page.h"
#include "client/session/session.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>

#define FROM_DAEMON 0 /* the byte that it rings with */

/* Set under tables_lock(), before the thread starts. The daemon has the ringing end too. */
static int listening_end = -1, ringing_end = -1;
static _Atomic(deferred *) posted;
static _Atomic(order_handler *) handlers[ORDER_CHECK + 1]; /* relaxed: they point to code */

typedef struct group_order {
    daemon_request report;
    carpool_group *group;
} group_order;

void agent_set_handler(order_kind kind, order_handler *handler) {
    atomic_store_explicit(&handlers[kind], handler, memory_order_relaxed);
}

static order_handler *handler_of(order_kind kind) {
    return kind < COUNT_OF(handlers) ? atomic_load_explicit(&handlers[kind], memory_order_relaxed)
                                     : NULL;
}

static void report(const daemon_request *request, int status) {
    call call = {.request = *request, .passive = true};
    call.request.error_code = (uint32_t)-status;
    text_copy(call.request.failure, NAME_CAPACITY, status < 0 ? carpool_error() : "");
    session_call(&call, CARPOOL_FOREVER);
}

/* On a thread of its own: it is slow, and may itself need the agent to make room. The daemon may
 * have granted a turn that the program never heard of, so its word for that is not taken. */
static void *obey_for_group(void *context) {
    group_order *order = context;
    order_handler *handler = handler_of(order->report.order);
    bool can = handler && atomic_load_explicit(&order->group->takes_turns, memory_order_relaxed);
    report(&order->report,
           can ? handler(order->group) : fail(ENOTSUP, "has never had a turn of that group"));
    carpool_group_close(order->group);
    free(order);
    return NULL;
}

static int start_obeying(const daemon_request *report) {
    group_order *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    *fresh = (group_order){*report, group_find(report->group)};
    pthread_t thread;
    int status = fresh->group
                     ? thread_start_service(&thread, "carpool-order", obey_for_group, fresh)
                     : fail(ENOENT, "has closed the group");
    if (status != 0) {
        carpool_group_close(fresh->group);
        free(fresh);
        return status == -EAGAIN ? -ENOMEM : status;
    }
    pthread_detach(thread);
    return 0;
}

/* Gives 1 if there may be more. */
static int obey_next_order(void) {
    call call = {.request.operation = DAEMON_NEXT_ORDER, .passive = true};
    int status = session_call(&call, CARPOOL_FOREVER);
    if (status < 0 || call.reply.order == ORDER_NONE)
        return status;
    daemon_request order = {.operation = DAEMON_REPORT,
                            .order = call.reply.order,
                            .group = call.reply.group,
                            .order_serial = call.reply.order_serial};
    order_handler *trim = handler_of(ORDER_TRIM);
    if (order.order == ORDER_TRIM)
        charges_trim();
    status = order.order != ORDER_TRIM ? start_obeying(&order) : trim ? trim(NULL) : 0;
    if (order.order == ORDER_TRIM || status < 0)
        report(&order, status);
    return 1;
}

/* A daemon also rings for a tenant whose connection has gone. False if none can be made yet. */
static bool answer_ring(void) {
    int status = 1;
    while (status > 0)
        status = obey_next_order();
    return status == 0 || session_return();
}

static void *serve(void *unused) {
    for (bool rung = false;;) {
        bool work_left = session_retry_releases() || rung || atomic_load(&posted);
        wait_for_fd(listening_end, POLLIN, work_left ? clock_now() + SECOND : NEVER);
        char rings[256];
        ssize_t count = socket_receive(listening_end, rings, sizeof rings, NULL);
        if (count == 0 || count == -EBADF ||
            count == -ENOTSOCK) /* the program has closed our fds */
            return unused;
        deferred *each = atomic_exchange(&posted, NULL);
        for (deferred *next = NULL; each; each = next) {
            next = each->next;
            each->run(each);
        }
        rung |= count > 0 && memchr(rings, FROM_DAEMON, (size_t)count);
        rung = rung && !answer_ring();
    }
}

static int start_locked(void) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return fail_errno("cannot make a socket");
    listening_end = fd_keep_from_children(ends[0]);
    ringing_end = fd_keep_from_children(ends[1]);
    pthread_t thread;
    int page = page_open();
    int status = page < 0 ? page : thread_start_service(&thread, "carpool-agent", serve, NULL);
    if (status != 0) {
        fd_close(&page);
        fd_close(&listening_end);
        fd_close(&ringing_end);
        return status;
    }
    pthread_detach(thread);
    session_listen((fd_list){2, {ringing_end, page}, false});
    return 0;
}

static void reset_in_child(void) {
    listening_end = ringing_end = -1;
    atomic_init(&posted, NULL);
    page_forget_in_child();
}

int agent_start(void) {
    static fork_watcher forks = {.in_child = reset_in_child};
    tables_watch_forks(&forks);
    tables_lock();
    int status = listening_end < 0 ? start_locked() : 0;
    tables_unlock();
    return status;
}

void agent_nudge(void) {
    tables_lock();
    if (ringing_end >= 0)
        socket_send(ringing_end, &(char){!FROM_DAEMON}, 1, NULL);
    tables_unlock();
}

void agent_post_again(deferred *work) {
    STACK_PUSH(&posted, work, next);
}

void agent_post(deferred *work) {
    agent_post_again(work);
    agent_nudge();
}
