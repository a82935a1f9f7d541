#include "client/connection.h"

#include "base/error.h"
#include "base/fork.h"
#include "base/text.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_PATIENCE 10.0
#define RELEASE_PATIENCE SECOND
#define MAX_UNANSWERED 32 /* the daemon drops a tenant whose socket has no room for a reply */

/* Holds join and leave the list under both `lock` and fork_lock(), so either is enough to walk it.
 */
struct hold_list connection_holds;
static SLIST_HEAD(, hold) unreleased; /* under fork_lock() */

/* Error-checking, because an interrupt hook may come back into the library. */
static pthread_mutex_t lock = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
static int daemon_fd = -1;
static uint64_t sequence;
static unsigned unanswered;

static void reset_in_child(void) {
    memcpy(&lock, &(pthread_mutex_t[]){PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP}, sizeof lock);
    daemon_fd = -1;
    SLIST_INIT(&unreleased);
    hold *each = NULL, *next = NULL;
    LIST_FOREACH_SAFE(each, &connection_holds, link, next) {
        if (each->inherited && !each->released) {
            hold_forget_regions(each);
            continue;
        }
        LIST_REMOVE(each, link);
        each->listed = false;
        each->orphaned = true;
        each->address = NULL;
        each->extent = NO_EXTENT;
    }
}

static int lost(void) {
    fd_close(&daemon_fd);
    return fail(ECONNRESET, "the daemon closed the connection");
}

static int not_answering(int status) {
    return status == -ETIMEDOUT ? fail(ETIMEDOUT, "the daemon does not answer; is it stopped?")
                                : status;
}

static int receive_next(call *call, instant deadline) {
    fd_list_close(&call->reply_fds);
    int status = wait_for_fd(daemon_fd, POLLIN, deadline);
    if (status < 0)
        return not_answering(status);
    memset(&call->reply, 0, sizeof call->reply);
    ssize_t size = socket_receive(daemon_fd, &call->reply, sizeof call->reply, &call->reply_fds);
    if (size <= 0)
        return size == -EAGAIN ? 0 : lost();
    unanswered--;
    return 0;
}

static int send_request(call *call, instant deadline) {
    while (unanswered >= MAX_UNANSWERED) {
        int status = receive_next(call, deadline);
        fd_list_close(&call->reply_fds);
        if (status < 0)
            return status;
    }
    call->request.sequence = ++sequence;
    for (;;) {
        ssize_t sent =
            socket_send(daemon_fd, &call->request, sizeof call->request, &call->request_fds);
        unanswered += sent > 0;
        if (sent != -EAGAIN)
            return sent < 0 ? lost() : 0;
        int status = wait_for_fd(daemon_fd, POLLOUT, deadline);
        if (status < 0)
            return not_answering(status);
    }
}

static int receive_reply(call *call, instant deadline) {
    int status = 0;
    while (status == 0 && call->reply.sequence != call->request.sequence)
        status = receive_next(call, deadline);
    return status;
}

/* One request and its reply, whose verdict is the result. */
static int exchange(call *call, instant deadline) {
    int status = send_request(call, deadline);
    if (status == 0)
        status = receive_reply(call, deadline);
    if (status == 0 && call->reply.status < 0)
        status = fail(-call->reply.status, "%.*s", (int)sizeof call->reply.text, call->reply.text);
    if (status == 0 && call->reply_fds.truncated)
        status = fail(EMFILE, "too many open files; raise 'ulimit -n'");
    if (status < 0)
        fd_list_close(&call->reply_fds);
    return status;
}

static int declare(const hold *hold, instant deadline) {
    if (!hold->kind || hold->kind == HOLD_WAIT)
        return 0;
    call call = {.request = {.operation = DAEMON_DECLARE,
                             .hold = hold->id,
                             .kind = hold->kind,
                             .extent = hold->extent_id,
                             .size = hold->size,
                             .flags = hold->flags}};
    text_copy(call.request.device, UUID_CAPACITY, hold->device->uuid);
    text_copy(call.request.name_space, NAMESPACE_CAPACITY, hold->name_space);
    text_copy(call.request.name, NAME_CAPACITY, hold->name);
    extent_handle copy = NO_EXTENT;
    int status = 0;
    fork_lock();
    bool released = hold->released;
    if (!released && hold->kind == HOLD_DRAFT && hold->address)
        status = hold->device->export(&hold->extent, true, 0, &copy);
    fork_unlock();
    fd_list_add(&call.request_fds, copy.fd);
    if (status == 0 && !released)
        status = exchange(&call, deadline);
    fd_list_close(&call.request_fds);
    return status;
}

static int reconnect(bool may_start, instant deadline) {
    int fd = daemon_dial(may_start, deadline);
    if (fd < 0)
        return fd;
    daemon_fd = fd;
    unanswered = 0;
    call hello = {.request = {.operation = DAEMON_HELLO, .version = DAEMON_PROTOCOL_VERSION}};
    text_copy(hello.request.name, JOB_CAPACITY, program_invocation_short_name);
    int status = exchange(&hello, deadline);
    for (hold *each = LIST_FIRST(&connection_holds); each && status == 0;
         each = LIST_NEXT(each, link))
        status = declare(each, deadline);
    if (status < 0)
        fd_close(&daemon_fd);
    return status;
}

/* A daemon that closes the connection has undone all that it did for us, so repeating is safe. */
static int exchange_reconnecting(call *call, instant deadline) {
    bool may_start = call->request.operation != DAEMON_STOP;
    int status = -ECONNRESET;
    for (int attempt = 0; attempt < 4 && status == -ECONNRESET; attempt++) {
        status = daemon_fd < 0 ? reconnect(may_start, deadline) : 0;
        if (status == 0)
            status = exchange(call, deadline);
    }
    return status;
}

static hold *next_unreleased(void) {
    fork_lock();
    hold *first = SLIST_FIRST(&unreleased);
    if (first)
        SLIST_REMOVE_HEAD(&unreleased, release_link);
    fork_unlock();
    return first;
}

static void defer_release(hold *hold) {
    fork_lock();
    SLIST_INSERT_HEAD(&unreleased, hold, release_link);
    fork_unlock();
}

/* Waiting for the reply means that the ledger is right by the time close() returns. A daemon that
 * missed one reply is not waited for again until it has answered something. */
static void flush_releases(bool daemon_answered) {
    static bool slow;
    slow &= !daemon_answered;
    saved_error error;
    error_save(&error);
    for (hold *each = next_unreleased(); each; each = next_unreleased()) {
        call call = {.request = {.operation = DAEMON_RELEASE, .hold = each->id}};
        instant deadline = clock_now() + (slow ? 0 : RELEASE_PATIENCE);
        if (daemon_fd >= 0 && send_request(&call, deadline) == -ETIMEDOUT) {
            defer_release(each);
            break;
        }
        if (daemon_fd >= 0)
            slow = receive_reply(&call, deadline) == -ETIMEDOUT;
        fork_lock();
        LIST_REMOVE(each, link);
        fork_unlock();
        free(each);
    }
    error_restore(&error);
}

void connection_release(hold *hold) {
    fork_lock();
    bool listed = hold->listed;
    fork_unlock();
    if (!listed) {
        free(hold);
        return;
    }
    defer_release(hold);
    wait_defer_interrupts(true);
    if (wait_for_mutex(&lock, clock_now() + RELEASE_PATIENCE) == 0) {
        flush_releases(false);
        pthread_mutex_unlock(&lock);
    }
    wait_defer_interrupts(false);
}

/* Lists the hold even after a failure, since a late reply may still grant it. */
static int update_hold(hold *hold, const daemon_reply *reply, int status) {
    const device *device = status == 0 ? device_by_uuid(reply->segment.device) : NULL;
    if (status == 0 && !device && reply->kind != HOLD_WAIT)
        status = fail(ENODEV, "this process cannot use the device %s", reply->segment.device);
    fork_lock();
    if (!hold->listed)
        LIST_INSERT_HEAD(&connection_holds, hold, link);
    hold->listed = true;
    if (status == 0) {
        hold->kind = reply->kind;
        hold->device = device;
        hold->extent_id = reply->extent;
        hold->size = reply->segment.size;
    }
    fork_unlock();
    return status;
}

int connection_call(call *call, double timeout) {
    instant deadline = deadline_after(timeout == 0 ? DEFAULT_PATIENCE : timeout);
    deadline = MAX(deadline, clock_now() + SECOND);
    fork_on_child(reset_in_child);
    int status = wait_for_mutex(&lock, deadline);
    if (status == -EDEADLK)
        return fail(EDEADLK, "a signal handler called Carpool while it waited for the daemon");
    if (status < 0)
        return not_answering(status);
    call->request.hold = call->hold ? call->hold->id : 0;
    status = exchange_reconnecting(call, deadline);
    bool answered = unanswered == 0;
    if (call->hold)
        status = update_hold(call->hold, &call->reply, status);
    if (status < 0)
        fd_list_close(&call->reply_fds);
    wait_defer_interrupts(true);
    flush_releases(answered);
    wait_defer_interrupts(false);
    pthread_mutex_unlock(&lock);
    return status;
}

extent_handle call_take_extent(call *call) {
    return (extent_handle){fd_list_take(&call->reply_fds), call->reply.token};
}
