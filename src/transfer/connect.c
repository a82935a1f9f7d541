/* The side that connects. It blocks, without the lock, until the link and its data connections are
 * open. */
#include "base/address.h"
#include "base/log.h"
#include "base/text.h"
#include "transfer/handshake.h"
#include "transfer/request/request.h"

#include <stdlib.h>
#include <string.h>

#define DEFAULT_TIMEOUT 10.0
#define JOINING_TIME SECOND /* for the data connections of a link that was accepted */

typedef struct message {
    frame_header header;
    char body[HANDSHAKE_BODY_LIMIT];
} message;

typedef struct attempt {
    carpool_engine *engine;
    char address[ADDRESS_CAPACITY];
    const transport *forced;
    instant deadline;
    carpool_request *request; /* if it runs on a thread of its own */
} attempt;

/* A connection that has had its handshake. */
typedef struct dialled {
    connection connection;
    peer_hello ours, theirs;
    uint8_t transcript[PROOF_SIZE];
    unsigned data_connections;
    connection data[MAX_DATA_CONNECTIONS];
} dialled;

static int move_fully(connection *own, bool sending, void *bytes, size_t size, instant deadline) {
    int status = connection_move_fully(own, sending, bytes, size, deadline);
    if (status == -ECONNRESET)
        return fail(ECONNRESET, "it closed the connection; is it a Carpool engine?");
    if (status == -EBADMSG)
        return fail(ECONNRESET, "%s", connection_failure(status));
    return status == -ETIMEDOUT ? fail(ETIMEDOUT, "it does not answer") : status;
}

static int not_an_engine(void) {
    return fail(ECONNABORTED, "it is not a Carpool engine");
}

static int turned_away(int code) {
    if (code == EMFILE)
        return fail(EMFILE, "it has too few files left for another connection; close some, or "
                            "raise 'ulimit -n' there");
    if (code == ENOBUFS)
        return fail(ENOBUFS, "it takes no connection until its program takes its notifications");
    return fail(EUSERS, "it has as many connections as it takes; close some");
}

/* Sends a message, and replaces it with the answer, which is of the same kind. */
static int converse(connection *own, message *message, instant deadline) {
    frame_header *header = &message->header;
    uint16_t kind = header->kind;
    int status = move_fully(own, true, message, sizeof *header + header->size, deadline);
    if (status == 0)
        status = move_fully(own, false, header, sizeof *header, deadline);
    if (status == 0 && header->kind == FRAME_HELLO && header->status == EPROTONOSUPPORT)
        return fail(ECONNABORTED,
                    "it takes only encrypted connections; set CARPOOL_ENCRYPT=1 here");
    if (status == 0 && (header->kind != kind || header->size > sizeof message->body))
        return not_an_engine();
    return status < 0 ? status : move_fully(own, false, message->body, header->size, deadline);
}

/* `link` is NULL unless this is one of its data connections. */
static int shake_hands(const attempt *job, dialled *made, const dialled *link) {
    message message = {.header = {.kind = FRAME_HELLO, .size = sizeof made->ours}};
    if (!made->connection.local)
        tcp_tune(made->connection.fd, job->engine->peer_timeout);
    int status = hello_make(job->engine, &made->connection, job->forced, &made->ours);
    if (status == 0 && job->engine->encrypts && !made->connection.local)
        status = connection_connect_tls(&made->connection, job->engine->tls_key, job->deadline);
    if (link) {
        made->ours.flags = HELLO_DATA_CONNECTION;
        memcpy(made->ours.link, link->transcript, PROOF_SIZE);
    }
    memcpy(message.body, &made->ours, sizeof made->ours);
    if (status == 0)
        status = converse(&made->connection, &message, job->deadline);
    if (status < 0)
        return status;
    if (!hello_read(message.body, message.header.size, made->connection.local, &made->theirs))
        return not_an_engine();
    if (link && link->theirs.incarnation != made->theirs.incarnation)
        return fail(ECONNRESET, "a further connection led to another engine");
    hellos_digest(&made->ours, sizeof made->ours, message.body, message.header.size,
                  made->transcript);
    message.header = (frame_header){.kind = FRAME_PROOF, .size = PROOF_SIZE};
    proof_make(job->engine, made->transcript, true, message.body);
    status = converse(&made->connection, &message, job->deadline);
    if (status == 0 &&
        !proof_is_valid(job->engine, made->transcript, false, message.body, message.header.size))
        return fail(EACCES, "it has another secret; set CARPOOL_SECRET_FILE on both sides to "
                            "copies of one file");
    return status == 0 && message.header.status ? turned_away(message.header.status) : status;
}

static int dial(const attempt *job, const char *address, dialled *made) {
    made->connection.local = address[0] == '@';
    int fd = made->connection.local ? unix_connect(address, SOCK_STREAM, job->deadline)
                                    : tcp_connect(address, job->deadline);
    made->connection.fd = MAX(fd, -1);
    if (fd == -ECONNREFUSED)
        return fail(ECONNREFUSED, made->connection.local
                                      ? "no such engine is on this machine; to be reached from "
                                        "others, an engine must listen on an address"
                                      : "no engine listens there");
    int status = fd < 0 ? fd : shake_hands(job, made, NULL);
    if (status < 0)
        connection_close(&made->connection);
    return status;
}

/* Only a Unix socket carries fds and credentials, so it replaces TCP if the engine is this near. */
static int try_local(const attempt *job, dialled *far) {
    dialled near = {.connection.fd = -1};
    char address[ADDRESS_CAPACITY];
    engine_local_address(far->theirs.incarnation, address);
    int status = dial(job, address, &near);
    if (status == 0 && near.theirs.incarnation == far->theirs.incarnation) {
        connection_close(&far->connection);
        *far = near;
        return 0;
    }
    connection_close(&near.connection);
    return status == -ECONNREFUSED || status == -EACCES || status == -ECONNABORTED ? 0 : status;
}

static int dial_data_connections(const attempt *job, dialled *link) {
    int status = 0;
    while (status == 0 && link->data_connections <
                              MIN(link->ours.data_connections, link->theirs.data_connections)) {
        dialled further = {.connection.fd = tcp_connect_again(link->connection.fd, job->deadline)};
        if (further.connection.fd < 0)
            return further.connection.fd;
        status = shake_hands(job, &further, link);
        link->data[link->data_connections++] = further.connection;
    }
    return status;
}

static int adopt(const attempt *job, dialled *made, carpool_peer **adopted) {
    carpool_peer *peer = NULL;
    engine_lock(job->engine);
    int status = engine_check_open(job->engine);
    if (status == 0)
        status = link_create(job->engine, connection_take(&made->connection), &peer);
    if (status == 0) {
        hellos_apply(peer, &made->ours, &made->theirs);
        peer->outgoing = true;
        peer->forced = job->forced;
        peer->stage = LINK_OPEN;
        LOG(INFO, TRANSFER, "connected to %s", peer->address);
        link_add_user(peer);
        for (unsigned i = 0; i < made->data_connections; i++)
            job->engine->services->fallback->adopt(peer, made->data[i]);
        made->data_connections = 0;
        if (peer->end_reason)
            status = fail(strcmp(peer->end_reason, OUT_OF_MEMORY) == 0 ? ENOMEM : EMFILE, "%s",
                          peer->end_reason);
    }
    if (status == 0)
        *adopted = peer;
    else if (peer)
        link_drop_user(peer);
    engine_unlock(job->engine);
    return status;
}

static int connect_now(const attempt *job, carpool_peer **peer) {
    dialled made = {.connection.fd = -1};
    int status = dial(job, job->address, &made);
    if (status == 0 && !made.connection.local && !(job->forced && job->forced->keeps_tcp))
        status = try_local(job, &made);
    if (status == 0 && !made.connection.local && job->forced && job->forced->stays_on_machine)
        status =
            fail(ENOTSUP, "the transport \"%s\" cannot reach another machine or network namespace",
                 job->forced->name);
    if (status == 0 && !made.connection.local)
        status = dial_data_connections(job, &made);
    if (status == 0)
        status = adopt(job, &made, peer);
    connection_close(&made.connection);
    while (made.data_connections)
        connection_close(&made.data[--made.data_connections]);
    return status < 0 ? fail_while(status, "cannot connect to %s", job->address) : 0;
}

/* The name of an engine's Unix socket is in lower case. */
static int take_address(const char *typed, char address[ADDRESS_CAPACITY]) {
    bool whole = typed_text_copy(address, ADDRESS_CAPACITY, typed ? typed : "");
    if (address[0] == '@')
        for (char *at = address; *at; at++)
            *at = (char)(*at >= 'A' && *at <= 'Z' ? *at - 'A' + 'a' : *at);
    return name_check("the address", whole ? address : typed, ADDRESS_CAPACITY);
}

static int plan(carpool_engine *engine, const char *address, const carpool_peer_options *given,
                attempt *job) {
    carpool_peer_options options;
    *job = (attempt){.engine = engine, .forced = engine->forced};
    int status = options_read(&options, sizeof options, given);
    if (status == 0)
        status = engine_check_process(engine);
    if (status == 0)
        status = take_address(address, job->address);
    if (status == 0 && options.transport)
        status = transport_find(options.transport, &job->forced);
    if (status == 0)
        status = transport_check(engine, job->forced);
    if (status != 0)
        return status;
    job->deadline = deadline_after(options.timeout != 0 ? options.timeout : DEFAULT_TIMEOUT);
    return 0;
}

int carpool_peer_connect(carpool_engine *engine, const char *address,
                         const carpool_peer_options *options, carpool_peer **peer) {
    attempt job;
    int status = plan(engine, address, options, &job);
    return status < 0 ? status : connect_now(&job, peer);
}

static void connect_in_background(void *context) {
    attempt *job = context;
    carpool_request *request = job->request;
    carpool_peer *peer = NULL;
    carpool_private_thread()->interrupted = request_is_over;
    carpool_private_thread()->interrupt_context = request;
    engine_release(job->engine);
    int status = connect_now(job, &peer);
    carpool_private_thread()->interrupted = NULL;
    engine_lock(job->engine);
    request->connected = peer;
    if (status < 0)
        request_fail(request, status == -ETIMEDOUT ? ETIME : -status, "%s", carpool_error());
    request_end_step(request);
    free(job);
}

int carpool_peer_connect_async(carpool_engine *engine, const char *address,
                               const carpool_peer_options *options, carpool_request **posted) {
    attempt *job = malloc(sizeof *job);
    carpool_request *request = malloc(sizeof *request);
    int status = job && request ? plan(engine, address, options, job) : fail_no_memory();
    if (status == 0) {
        /* The thread words its own timeout, unless it is held up in resolving a name. */
        instant deadline = job->deadline == NEVER ? NEVER : job->deadline + 100 * MILLISECOND;
        *request = (carpool_request){.engine = engine, .deadline = deadline};
        job->request = request;
        engine_lock(engine);
        status = engine_spawn(engine, "carpool-connect", false, connect_in_background, job);
        if (status == 0) {
            request_enlist(request);
            request_begin_step(request);
            request_watch_deadline(request);
            *posted = request;
        }
        engine_unlock(engine);
    }
    if (status != 0) {
        free(job);
        free(request);
    }
    return status;
}

carpool_peer *carpool_request_peer(carpool_request *request) {
    if (!request_has_ended(request) || request->status || !request->connected ||
        engine_is_inherited(request->engine))
        return NULL;
    engine_lock(request->engine);
    link_add_user(request->connected);
    engine_unlock(request->engine);
    return request->connected;
}

static carpool_peer *find_accepted(const carpool_engine *engine, const char *address) {
    carpool_peer *each = NULL;
    LIST_FOREACH(each, &engine->peers, link)
        if (each->accepted && !each->end_reason && !each->connection.local &&
            strcmp(each->address, address) == 0)
            return each;
    return NULL;
}

carpool_peer *carpool_private_peer_accepted(carpool_engine *engine, const char *address) {
    instant deadline = clock_now() + JOINING_TIME;
    carpool_peer *found = NULL;
    engine_lock(engine);
    for (unsigned round = 0; (found = find_accepted(engine, address));) {
        if (found->data_connections == found->data_connection_limit) {
            link_add_user(found);
            break;
        }
        found = NULL;
        if (engine_backoff(engine, &round, deadline) < 0)
            break;
    }
    engine_release(engine);
    return found;
}
