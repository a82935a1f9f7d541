#include "shmem/job/hub.h"

#include "base/error.h"
#include "base/file.h"
#include "base/fork.h"
#include "base/text.h"
#include "base/thread.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#define SEND_LIMIT (60 * SECOND)
#define LEAVING_TIMEOUT SECOND
#define SPARE_CONNECTIONS 128 /* beyond one for each PE that is yet to join */
#define JOINING_TIMEOUT                                                                            \
    (5 * SECOND) /* for a connection that has not joined whose place another wants */
#define ACCEPT_PAUSE (10 * MILLISECOND)

typedef struct member {
    LIST_ENTRY(member) link;
    TAILQ_ENTRY(member) unjoined_link;
    instant unjoined_since;
    connection connection;
    int pe; /* -1 until it has joined, and once all have left */
    bool is_own_process, greeted, offered, left;
    hub_message input;
    size_t received;
} member;

static bool watch(hub *hub, int fd, void *what) {
    return epoll_ctl(hub->epoll_fd, EPOLL_CTL_ADD, fd,
                     &(struct epoll_event){EPOLLIN, {.ptr = what}}) == 0;
}

/* Closing is not enough while a child that is about to exec has a copy. */
static void unwatch(hub *hub, int *fd) {
    epoll_ctl(hub->epoll_fd, EPOLL_CTL_DEL, *fd, NULL);
    fd_close(fd);
}

static int set_size(hub *hub, int size) {
    hub->members = calloc((size_t)size, sizeof(member *));
    hub->offers = calloc((size_t)size, HUB_BODY_SIZE);
    if (!hub->members || !hub->offers) {
        free(hub->members);
        free(hub->offers);
        hub->members = NULL;
        hub->offers = NULL;
        return fail_no_memory();
    }
    hub->size = size;
    allow_more_fds((uint64_t)size + SPARE_CONNECTIONS);
    return 0;
}

void hub_close(hub *hub) {
    for (member *each = LIST_FIRST(&hub->connections), *next = NULL; each; each = next) {
        next = LIST_NEXT(each, link);
        connection_close(&each->connection);
        free(each);
    }
    fd_close(&hub->listeners[0]);
    fd_close(&hub->listeners[1]);
    fd_close(&hub->epoll_fd);
    free(hub->members);
    free(hub->offers);
}

int hub_open(hub *hub, int size, bool for_other_machines) {
    *hub = (struct hub){
        .listeners = {-1, -1}, .earliest_at = NEVER, .accept_at = NEVER, .tell_at = NEVER};
    TAILQ_INIT(&hub->unjoined);
    hub->epoll_fd = fd_keep_from_children(epoll_create1(EPOLL_CLOEXEC));
    job_id *id = &hub->id;
    id->version = HUB_PROTOCOL_VERSION;
    int status = random_fill(&id->name, offsetof(job_id, addresses) - offsetof(job_id, name));
    if (status == 0 && size)
        status = set_size(hub, size);
    char address[ADDRESS_CAPACITY];
    id_name_socket(id, address);
    for (int i = 0; i <= for_other_machines && status == 0; i++) {
        int fd = i ? id_listen(id) : unix_listen(address, SOCK_STREAM);
        hub->listeners[i] = MAX(fd, -1);
        status = fd < 0                               ? fd
                 : watch(hub, fd, &hub->listeners[i]) ? 0
                                                      : fail_errno("cannot watch a socket");
    }
    if (status < 0)
        hub_close(hub);
    return status;
}

/* A failure shows when the connection is next read. */
static void tell(member *whom, const void *bytes, size_t size) {
    if (connection_move_fully(&whom->connection, true, (void *)bytes, size,
                              clock_now() + SEND_LIMIT) < 0)
        connection_shut(&whom->connection, SHUT_RDWR);
}

/* A PE in this process hears last, since it may exit at once. */
static void tell_all(const hub *hub, const hub_message *message) {
    for (int own = 0; own < 2; own++) {
        for (int pe = 0; pe < hub->size; pe++) {
            member *each = hub->members[pe];
            if (!each || each->is_own_process != own)
                continue;
            tell(each, message, sizeof *message);
            if (message->kind == HUB_TABLE)
                tell(each, hub->offers, (size_t)hub->size * HUB_BODY_SIZE);
        }
    }
}

void hub_end(hub *hub, int pe, int status, end_cause cause) {
    if (hub->end.kind)
        return;
    hub->end = (hub_message){.kind = HUB_END, .pe = pe, .status = status, .number = cause};
    hub->earliest_at = NEVER;
    tell_all(hub, &hub->end);
}

bool hub_has(const hub *hub, int pe) {
    return hub->members[pe];
}

static void add_unjoined(hub *hub, member *who) {
    who->pe = -1;
    who->unjoined_since = clock_now();
    TAILQ_INSERT_TAIL(&hub->unjoined, who, unjoined_link);
    hub->unjoined_count++;
}

static void remove_unjoined(hub *hub, member *who) {
    TAILQ_REMOVE(&hub->unjoined, who, unjoined_link);
    hub->unjoined_count--;
}

static void set_accepting(hub *hub, bool accepting) {
    hub->accept_at = accepting ? NEVER : clock_now() + ACCEPT_PAUSE;
    for (size_t i = 0; i < COUNT_OF(hub->listeners); i++)
        epoll_ctl(hub->epoll_fd, EPOLL_CTL_MOD, hub->listeners[i],
                  &(struct epoll_event){accepting ? EPOLLIN : 0, {.ptr = &hub->listeners[i]}});
}

/* Newcomers wait in the kernel's queue. Unjoined connections are freed when their sockets are next
 * read.
 */
static void make_room(hub *hub) {
    instant now = clock_now();
    for (member *each = TAILQ_FIRST(&hub->unjoined);
         each && now - each->unjoined_since >= JOINING_TIMEOUT;
         each = TAILQ_NEXT(each, unjoined_link))
        connection_shut(&each->connection, SHUT_RD);
    set_accepting(hub, false);
}

static void greet(const hub *hub, member *who) {
    hub_message greeting = {HUB_GREETING, .status = HUB_PROTOCOL_VERSION, .number = hub->id.name};
    who->greeted = true;
    tell(who, &greeting, sizeof greeting);
}

static void welcome(hub *hub, connection fresh) {
    member *who = malloc(sizeof *who);
    if (!who ||
        (!fresh.local && hub->id.is_encrypted && connection_accept_tls(&fresh, hub->tls_key) < 0) ||
        !watch(hub, fresh.fd, who)) {
        connection_close(&fresh);
        free(who);
        return;
    }
    struct ucred whose = {0};
    *who = (member){.connection = fresh};
    add_unjoined(hub, who);
    if (fresh.local)
        who->is_own_process = unix_credentials(fresh.fd, &whose) == 0 && whose.pid == getpid();
    else
        tcp_tune(fresh.fd, SILENCE_LIMIT);
    LIST_INSERT_HEAD(&hub->connections, who, link);
    if (!fresh.tls)
        greet(hub, who);
}

static void admit(hub *hub, int listener) {
    bool crowded = hub->unjoined_count >= hub->size - hub->joined + SPARE_CONNECTIONS;
    int fd = crowded ? -EBUSY : socket_accept(listener);
    bool lacks_pes = !hub->size || hub->joined < hub->size;
    if ((fd == -EMFILE || fd == -ENFILE) && lacks_pes && !hub->unjoined_count) {
        hub_end(hub, -1, 1, END_ERROR);
        unwatch(hub, &hub->listeners[listener == hub->listeners[1]]);
    } else if (fd < 0 && fd != -EAGAIN && fd != -ECONNABORTED) {
        make_room(hub);
    }
    if (fd >= 0)
        welcome(hub, (connection){.fd = fd, .local = listener == hub->listeners[0]});
}

static bool has_ticket(const hub *hub, const hub_message *join) {
    uint8_t difference = 0;
    for (size_t i = 0; i < sizeof hub->id.ticket; i++)
        difference |= hub->id.ticket[i] ^ (uint8_t)join->body[i];
    return join->kind == HUB_JOIN && !difference;
}

static bool join(hub *hub, member *who, const hub_message *join) {
    if (!has_ticket(hub, join) || join->number > MAX_PES || (uint32_t)join->pe >= join->number)
        return false;
    hub_message refusal = {.kind = HUB_REFUSAL};
    if (!hub->size && set_size(hub, (int)join->number) < 0)
        text_copy(refusal.body, HUB_BODY_SIZE, "the process that started it is out of memory");
    else if (join->number != (uint64_t)hub->size)
        text_format(refusal.body, HUB_BODY_SIZE, "others say that the job has %d PEs", hub->size);
    else if (hub->members[join->pe])
        text_format(refusal.body, HUB_BODY_SIZE, "another process is PE %d", join->pe);
    if (*refusal.body || hub->end.kind || !hub->members) {
        who->left = true; /* so it is answered only once */
        tell(who, *refusal.body ? &refusal : &hub->end, sizeof refusal);
        if (hub->joined < hub->size)
            hub_end(hub, join->pe, 1, END_ERROR);
        return true;
    }
    remove_unjoined(hub, who);
    hub->members[who->pe = join->pe] = who;
    if (!who->connection.local && !*hub->host)
        tcp_own_host(who->connection.fd, hub->host, sizeof hub->host);
    if (++hub->joined == hub->size && hub->listeners[1] >= 0)
        shutdown(hub->listeners[1], SHUT_RDWR); /* hub_serve() closes it */
    return true;
}

static void take_offer(hub *hub, member *who, const hub_message *offer) {
    memcpy(hub->offers + (size_t)who->pe * HUB_BODY_SIZE, offer->body, HUB_BODY_SIZE);
    who->offered = true;
    if (++hub->offered < hub->size)
        return;
    hub_message table = {HUB_TABLE, .pe = -1};
    memcpy(table.body, hub->host, HUB_BODY_SIZE);
    for (int pe = 0; pe < hub->size; pe++) {
        hub->members[pe]->offered = false;
        table.pe = hub->members[pe]->is_own_process ? pe : table.pe;
    }
    hub->offered = 0;
    tell_all(hub, &table);
}

static void take_leave(hub *hub, member *who, uint64_t collectives) {
    who->left = true;
    if (!hub->left || collectives < hub->earliest.number) {
        hub->earliest = (hub_message){HUB_SOME_LEFT, .pe = who->pe, .number = collectives};
        hub->earliest_at = MIN(hub->earliest_at, clock_now() + LEAVING_TIMEOUT);
    }
    if (++hub->left < hub->size)
        return;
    tell_all(hub, &(hub_message){.kind = HUB_ALL_LEFT});
    for (int pe = 0; pe < hub->size; pe++) {
        add_unjoined(hub, hub->members[pe]);
        hub->members[pe] = NULL;
    }
    hub->joined = hub->left = 0;
    hub->earliest_at = NEVER;
    hub->completed++;
}

/* False if it breaks the protocol. */
static bool handle(hub *hub, member *who, const hub_message *message) {
    if (who->pe < 0)
        return !who->left && join(hub, who, message);
    if (hub->end.kind)
        return true;
    if (message->kind == HUB_OFFER && !who->offered)
        take_offer(hub, who, message);
    else if (message->kind == HUB_LEAVE && !who->left)
        take_leave(hub, who, message->number);
    else if (message->kind == HUB_END)
        hub_end(hub, who->pe, message->status, (end_cause)message->number);
    else
        return false;
    return true;
}

/* False if the connection is to end. */
static bool hear(hub *hub, member *who) {
    int status = connection_shake(&who->connection);
    if (status < 0)
        return status == -EAGAIN;
    if (!who->greeted)
        greet(hub, who);
    ssize_t count = connection_receive(&who->connection, (char *)&who->input + who->received,
                                       sizeof who->input - who->received, NULL);
    if (count > 0)
        who->received = (who->received + (size_t)count) % sizeof who->input;
    return count == -EAGAIN || (count > 0 && (who->received || handle(hub, who, &who->input)));
}

static void listen_to(hub *hub, member *who) {
    while (hear(hub, who))
        if (!connection_has_read_ahead(&who->connection))
            return;
    if (who->pe >= 0) {
        hub->members[who->pe] = NULL;
        hub_end(hub, who->pe, 1, END_LOST);
    } else {
        remove_unjoined(hub, who);
    }
    LIST_REMOVE(who, link);
    unwatch(hub, &who->connection.fd);
    connection_close(&who->connection);
    free(who);
}

void hub_serve(hub *hub) {
    struct epoll_event events[64];
    int count = epoll_wait(hub->epoll_fd, events, COUNT_OF(events), 0);
    for (int i = 0; i < count; i++) {
        int *listener = events[i].data.ptr;
        if (listener != &hub->listeners[0] && listener != &hub->listeners[1])
            listen_to(hub, events[i].data.ptr);
        else if (events[i].events & EPOLLHUP)
            unwatch(hub, listener);
        else
            admit(hub, *listener);
    }
    if (clock_now() >= hub->earliest_at) {
        hub->earliest_at = NEVER;
        tell_all(hub, &hub->earliest);
    }
    if (clock_now() >= hub->accept_at)
        set_accepting(hub, true);
    hub->tell_at = MIN(hub->earliest_at, hub->accept_at);
}

static void *run(void *context) {
    hub *hub = context;
    while (!hub->completed && !(hub->end.kind && LIST_EMPTY(&hub->connections))) {
        wait_for_fd(hub->epoll_fd, POLLIN, hub->tell_at);
        hub_serve(hub);
    }
    hub_close(hub);
    free(hub);
    return NULL;
}

int hub_run(hub *hub) {
    pthread_t thread;
    int status = thread_start_service(&thread, "carpool-hub", run, hub);
    if (status == 0)
        pthread_detach(thread);
    return status;
}

void end_describe(const hub_message *end, char *text, size_t capacity) {
    if (end->number == END_GLOBAL_EXIT)
        text_format(text, capacity, "PE %d called shmem_global_exit(%d)", end->pe, end->status);
    else if (end->number == END_EXIT)
        text_format(text, capacity, "PE %d exited with status %d", end->pe, end->status);
    else if (end->number == END_LOST && end->pe >= 0)
        text_format(text, capacity, "PE %d has died or been cut off", end->pe);
    else if (end->number == END_LOST)
        text_format(text, capacity, "the process that started the job has died or been cut off");
    else if (end->pe >= 0)
        text_format(text, capacity, "PE %d failed", end->pe);
    else
        text_format(text, capacity, "the process that started the job has run out of fds");
}
