#include "client/session/session.h"

#include "base/error.h"
#include "base/file.h"
#include "base/fork.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/text.h"
#include "client/session/agent.h"
#include "client/session/job.h"
#include "client/session/page.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>

#define SURVEY_TIMEOUT (70 * SECOND)
#define RELEASE_TIMEOUT SECOND
#define MAX_ATTEMPTS 32   /* restarts can follow each other closely */
#define MAX_UNANSWERED 32 /* the daemon drops a tenant whose socket has no room for a reply */

/* Holds join and leave the list under both `lock` and tables_lock(), so either is enough to walk
 * it.
 */
static LIST_HEAD(, hold) holds;
static SLIST_HEAD(, hold) unreleased; /* under tables_lock() */

/* Error-checking, because an interrupt hook may come back into the library. */
static pthread_mutex_t lock = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
static int daemon_fd = -1;
/* The daemon on daemon_fd has been told of every hold. Relaxed: it orders nothing. */
static atomic_bool settled;
static uint64_t sequence;
static unsigned unanswered;
static fd_list listening_fds; /* under tables_lock() */
static bool listening;
static uint64_t token;             /* by which each daemon knows this process */
static char socket_path[PATH_MAX]; /* of the last connection */

void session_disown(hold *hold) {
    if (hold->listed)
        LIST_REMOVE(hold, link);
    hold->listed = false;
    hold->orphaned = true;
}

static void reset_in_child(void) {
    memcpy(&lock, &(pthread_mutex_t[]){PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP}, sizeof lock);
    daemon_fd = -1;
    atomic_init(&settled, false);
    token = 0;
    listening_fds = (fd_list){0};
    SLIST_INIT(&unreleased);
    hold *each = NULL, *next = NULL;
    LIST_FOREACH_SAFE(each, &holds, link, next)
        if (!each->inherited)
            session_disown(each);
}

static fork_watcher forks = {.in_child = reset_in_child};

void session_listen(fd_list fds) {
    listening_fds = fds;
}

static int refused(const daemon_reply *reply) {
    return fail(-reply->status, "%.*s", (int)sizeof reply->text, reply->text);
}

static void hang_up(void) {
    atomic_store_explicit(&settled, false, memory_order_relaxed);
    fd_close(&daemon_fd);
}

/* A daemon that refuses a connection says why. The first look may give only the reset. */
static int lost(void) {
    daemon_reply last = {0};
    for (int i = 0; i < 2 && daemon_fd >= 0 && !last.status; i++)
        socket_receive(daemon_fd, &last, sizeof last, NULL);
    if (daemon_fd >= 0)
        LOG(WARNING, DAEMON, "the daemon on %s has closed the connection", socket_path);
    hang_up();
    return last.status < 0 && !last.sequence ? refused(&last)
                                             : fail(ECONNRESET, "the daemon closed the connection");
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
    if (!call->reply.sequence && call->reply.status < 0) {
        hang_up();
        return refused(&call->reply);
    }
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
        call->sent = sent > 0;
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

static int ask(call *call, instant deadline) {
    int status = send_request(call, deadline);
    return status < 0 ? status : receive_reply(call, deadline);
}

/* One request and its reply, whose verdict is the result. Drivers can be slow to start, so the time
 * that the daemon spends looking for devices is not counted. */
static int exchange(call *call, instant deadline) {
    int status = ask(call, deadline);
    if (status == 0 && call->reply.status == -EAGAIN && call->reply_fds.count) {
        instant began = clock_now();
        status = not_answering(wait_for_fd(call->reply_fds.fds[0], POLLIN, began + SURVEY_TIMEOUT));
        if (status == 0)
            status = ask(call, MAX(deadline, deadline_for_daemon(0)));
    }
    if (status == 0 && call->reply_fds.truncated)
        status = fail(EMFILE, "too many open files; raise 'ulimit -n'");
    if (status == 0 && call->reply.status < 0)
        status = refused(&call->reply);
    if (status < 0 && status != -EINPROGRESS)
        fd_list_close(&call->reply_fds);
    return status;
}

/* A daemon that lacks the device has nothing to charge. */
static int declare(hold *hold, instant deadline) {
    call call = {0};
    tables_lock();
    bool wanted = hold->kind && hold->kind != HOLD_WAIT && !hold->released;
    hold->declared |= wanted;
    if (wanted)
        hold_describe(hold, &call.request);
    tables_unlock();
    int status = wanted ? exchange(&call, deadline) : 0;
    tables_lock();
    if (status == 0 && call.reply.extent)
        hold->extent_id = call.reply.extent;
    if (status == 0 && wanted)
        hold->stranded = hold_sleeps_on_host(hold) && !(call.reply.flags & FLAG_SLEEPS);
    tables_unlock();
    return status == -ENODEV ? 0 : status;
}

static int say_hello(instant deadline) {
    call hello = {.request = {.operation = DAEMON_HELLO, .version = DAEMON_PROTOCOL_VERSION}};
    int status = token ? 0 : random_fill(&token, sizeof token);
    hello.request.token = token;
    if (status == 0)
        status = job_introduce(&hello.request);
    if (status == 0)
        status = exchange(&hello, deadline);
    return status < 0 || (hello.reply.flags & FLAG_DESCRIBED) ? status
                                                              : job_describe(exchange, deadline);
}

/* The agent reads no settings to look for a daemon: the program may be changing them. */
static int reconnect(const call *call, instant deadline) {
    int fd = call->returns ? unix_connect(socket_path, SOCK_SEQPACKET, deadline)
                           : daemon_dial(!call->starts_none, socket_path, deadline);
    if (fd < 0)
        return fd;
    daemon_fd = fd;
    unanswered = 0;
    listening = false;
    page_clear_requests();
    int status = say_hello(deadline);
    for (hold *each = LIST_FIRST(&holds); each && status == 0; each = LIST_NEXT(each, link))
        status = declare(each, MAX(deadline, clock_now() + SECOND));
    if (status < 0)
        hang_up();
    else
        LOG(INFO, DAEMON, "connected to the daemon on %s", socket_path);
    atomic_store_explicit(&settled, status == 0, memory_order_relaxed);
    return status;
}

static int listen_for_orders(instant deadline) {
    call call = {.request = {.operation = DAEMON_LISTEN, .flags = FLAG_CHECKS}};
    tables_lock();
    call.request_fds = listening_fds;
    tables_unlock();
    int status = call.request_fds.count ? exchange(&call, deadline) : 0;
    listening = call.request_fds.count && status == 0;
    return status;
}

/* Repeating is safe. A connection's holds end with it, and the daemon recognises a publication or a
 * removal that it has kept. Whoever holds anything needs an agent, to come back after a restart. */
static int exchange_reconnecting(call *call, instant deadline) {
    if (call->passive && daemon_fd < 0)
        return lost();
    int status = call->hold || !LIST_EMPTY(&holds) ? agent_start() : 0;
    for (int attempt = 0;
         attempt < (call->passive ? 1 : MAX_ATTEMPTS) && status == (attempt ? -ECONNRESET : 0);
         attempt++) {
        status = daemon_fd < 0 ? reconnect(call, deadline) : 0;
        if (status == 0 && !listening)
            status = listen_for_orders(deadline);
        if (status == 0)
            status = exchange(call, deadline);
        call->request.flags |= status == -ECONNRESET && call->sent ? FLAG_REPEATED : 0;
    }
    return status;
}

static hold *next_unreleased(void) {
    tables_lock();
    hold *first = SLIST_FIRST(&unreleased);
    if (first)
        SLIST_REMOVE_HEAD(&unreleased, release_link);
    tables_unlock();
    return first;
}

static void defer_release(hold *hold) {
    tables_lock();
    SLIST_INSERT_HEAD(&unreleased, hold, release_link);
    tables_unlock();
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
        instant deadline = clock_now() + (slow ? 0 : RELEASE_TIMEOUT);
        if (daemon_fd >= 0 && send_request(&call, deadline) == -ETIMEDOUT) {
            defer_release(each);
            break;
        }
        if (daemon_fd >= 0)
            slow = receive_reply(&call, deadline) == -ETIMEDOUT;
        tables_lock();
        LIST_REMOVE(each, link);
        tables_unlock();
        hold_free(each);
    }
    error_restore(&error);
}

static bool has_unreleased(void) {
    tables_lock();
    bool any = !SLIST_EMPTY(&unreleased);
    tables_unlock();
    return any;
}

bool session_retry_releases(void) {
    wait_defer_interrupts(true);
    if (has_unreleased() && wait_for_mutex(&lock, clock_now() + RELEASE_TIMEOUT) == 0) {
        flush_releases(false);
        pthread_mutex_unlock(&lock);
    }
    wait_defer_interrupts(false);
    return has_unreleased();
}

/* It does not wait for the answer. If it is lost, the queue passes the request by. */
void session_withdraw(const call *queued) {
    if (queued->waiting_since)
        LOG(INFO, MEMORY, "the wait has ended after %.1f ms",
            IN_MILLISECONDS(clock_now() - queued->waiting_since));
    if (!queued->queued)
        return;
    saved_error error;
    error_save(&error);
    wait_defer_interrupts(true);
    call call = {.request = {.operation = DAEMON_WITHDRAW, .wait_id = queued->request.wait_id}};
    if (wait_for_mutex(&lock, clock_now() + RELEASE_TIMEOUT) == 0) {
        if (daemon_fd >= 0)
            send_request(&call, 0);
        pthread_mutex_unlock(&lock);
    }
    wait_defer_interrupts(false);
    error_restore(&error);
}

void session_release(hold *hold) {
    if (!hold)
        return;
    tables_lock();
    bool listed = hold->listed;
    hold->released = true;
    hold->inherited = false;
    tables_unlock();
    if (!listed) {
        hold_free(hold);
        return;
    }
    saved_error error;
    error_save(&error);
    defer_release(hold);
    if (session_retry_releases())
        agent_nudge();
    error_restore(&error);
}

/* Lists the hold even after a failure, since a late reply may still grant it. */
static int update_hold(const call *call, int status) {
    hold *hold = call->hold;
    const daemon_reply *reply = &call->reply;
    const device *device = NULL;
    if (status == 0 && reply->kind != HOLD_WAIT && reply->kind != HOLD_TURN)
        status = device_by_uuid(reply->segment.device, &device);
    tables_lock();
    if (!hold->listed)
        LIST_INSERT_HEAD(&holds, hold, link);
    hold->listed = true;
    if (status == 0) {
        hold->kind = reply->kind;
        hold->extent_id = reply->extent;
    }
    if (status == 0 && reply->segment.version) {
        hold->version = reply->segment.version;
        hold->published_at = reply->published_at;
    }
    if (status == 0 && call->request.operation == DAEMON_FETCH) /* before anyone can declare it */
        hold->asleep = false;
    if (status == 0 && !hold->was_mapped) {
        hold->device = device;
        hold->size = reply->segment.size;
    }
    tables_unlock();
    return status;
}

static int lock_connection(instant deadline) {
    tables_watch_forks(&forks);
    int status = wait_for_mutex(&lock, deadline);
    if (status == -EDEADLK)
        return fail(EDEADLK, "a signal handler called Carpool while it waited for the daemon");
    return not_answering(status);
}

/* Even with no holds, since the daemon may not have heard of the last release. */
bool session_return(void) {
    int status = session_call(&(call){.request.operation = DAEMON_WITHDRAW, .returns = true}, 0);
    tables_lock();
    bool has_holds = !LIST_EMPTY(&holds);
    tables_unlock();
    return status == 0 || (!has_holds && (status == -ENOENT || status == -ECONNREFUSED));
}

bool session_is_alive(void) {
    static instant seen; /* the look costs more than a small allocation does */
    if (pthread_mutex_trylock(&lock))
        return atomic_load_explicit(&settled, memory_order_relaxed);
    instant now = clock_now();
    bool recent = now - seen < 100 * MICROSECOND;
    bool alive = daemon_fd >= 0 && (recent || poll(&(struct pollfd){.fd = daemon_fd}, 1, 0) <= 0);
    if (alive && !recent)
        seen = now;
    pthread_mutex_unlock(&lock);
    return alive;
}

uint64_t carpool_private_message_count(void) {
    pthread_mutex_lock(&lock);
    uint64_t count = sequence;
    pthread_mutex_unlock(&lock);
    return count;
}

static void complete_request(call *call) {
    static uint64_t last_wait_id;
    const carpool_group *group = call->hold ? call->hold->group : call->group;
    if (group)
        group_describe(group, &call->request);
    if (call->hold)
        call->request.hold = call->hold->id;
    if (!call->anonymous)
        call->request.thread = carpool_private_thread()->id;
    if (!call->request.wait_id)
        call->request.wait_id = ++last_wait_id;
}

int session_attempt(call *call, instant deadline) {
    deadline = MAX(deadline, clock_now() + SECOND);
    call->reply.status = 0;
    int status = lock_connection(deadline);
    if (status < 0)
        return status;
    complete_request(call);
    if (call->before)
        call->before(call);
    status = exchange_reconnecting(call, deadline);
    if (call->after)
        call->after(call, status);
    bool answered = unanswered == 0;
    call->queued = status == -EINPROGRESS || !answered;
    if (call->hold)
        status = update_hold(call, status);
    if (status < 0 && status != -EINPROGRESS)
        fd_list_close(&call->reply_fds);
    wait_defer_interrupts(true);
    flush_releases(answered);
    wait_defer_interrupts(false);
    pthread_mutex_unlock(&lock);
    return status;
}
