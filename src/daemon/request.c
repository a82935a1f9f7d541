/* Checks each request and hands it to the code that serves it. */
#include "base/error.h"
#include "base/text.h"
#include "daemon/tenant.h"

#include <fcntl.h>
#include <string.h>

static int serve_hello(exchange *exchange) {
    tenant *tenant = exchange->tenant;
    if (exchange->request.version == 0)
        return fail(EPROTO, "the hello has no protocol version");
    tenant->version = MIN(exchange->request.version, DAEMON_PROTOCOL_VERSION);
    text_copy(tenant->job, JOB_CAPACITY, exchange->request.name);
    text_make_printable(tenant->job);
    return 0;
}

static int serve_stop(exchange *exchange) {
    state *state = exchange->tenant->state;
    if (!may_administer(&exchange->tenant->who))
        return fail(EACCES, "only the daemon's user or root may stop it");
    if (state->names.published && !(exchange->request.flags & FLAG_ALL))
        return fail(EBUSY, "the daemon holds %zu segment%s; see 'carpool ls --all', or use --force",
                    state->names.published, state->names.published == 1 ? "" : "s");
    fd_list_add(&exchange->reply_fds, state->exit_pipe[0]);
    state->exit_pipe[0] = -1;
    state->stopping = true;
    return 0;
}

static int with_new_hold(exchange *exchange, int (*serve)(struct exchange *, tenant_hold *)) {
    tenant_hold *hold = NULL;
    int status = tenant_add_hold(exchange->tenant, exchange->request.hold, &hold);
    if (status < 0)
        return status;
    status = serve(exchange, hold);
    if (status < 0)
        tenant_release_hold(exchange->tenant, hold);
    return status;
}

static int with_draft(exchange *exchange, int (*serve)(struct exchange *, tenant_hold *)) {
    tenant_hold *hold = tenant_find_hold(exchange->tenant, exchange->request.hold);
    if (!hold || hold->kind != HOLD_DRAFT)
        return fail(EINVAL, "it is no longer a draft");
    return serve(exchange, hold);
}

static int serve_release(exchange *exchange) {
    tenant_hold *hold = tenant_find_hold(exchange->tenant, exchange->request.hold);
    if (hold)
        tenant_release_hold(exchange->tenant, hold);
    return 0;
}

static int dispatch(exchange *exchange) {
    switch (exchange->request.operation) {
    case DAEMON_HELLO:
        return serve_hello(exchange);
    case DAEMON_ALLOC:
        return with_new_hold(exchange, serve_alloc);
    case DAEMON_OPEN:
        return with_new_hold(exchange, serve_open);
    case DAEMON_DECLARE:
        return with_new_hold(exchange, serve_declare);
    case DAEMON_RESERVE:
        return with_draft(exchange, serve_reserve);
    case DAEMON_PUBLISH:
        return with_draft(exchange, serve_publish);
    case DAEMON_ABANDON:
        return with_draft(exchange, serve_abandon);
    case DAEMON_RELEASE:
        return serve_release(exchange);
    case DAEMON_REMOVE:
        return serve_remove(exchange);
    case DAEMON_DEVICES:
        return serve_devices(exchange);
    case DAEMON_TENANTS:
        return serve_tenants(exchange);
    case DAEMON_SEGMENTS:
        return serve_segments(exchange);
    case DAEMON_STOP:
        return serve_stop(exchange);
    default:
        return fail(ENOTSUP, "the daemon (Carpool %s) is too old for this; restart it",
                    CARPOOL_VERSION);
    }
}

static int check(exchange *exchange) {
    daemon_request *request = &exchange->request;
    if (request->device[UUID_CAPACITY - 1] || request->name_space[NAMESPACE_CAPACITY - 1] ||
        request->name[NAME_CAPACITY - 1])
        return fail(EPROTO, "a string in the request has no end");
    if (!exchange->tenant->version && request->operation != DAEMON_HELLO)
        return fail(EPROTO, "the first request must be a hello");
    if (exchange->request_fds.truncated)
        return fail(EMFILE, "the daemon has too many open files");
    if (!*request->name_space)
        text_format(request->name_space, NAMESPACE_CAPACITY, "%u", exchange->tenant->who.uid);
    return name_check("the namespace", request->name_space, NAMESPACE_CAPACITY);
}

void request_serve(exchange *exchange) {
    daemon_reply *reply = &exchange->reply;
    int status = check(exchange);
    if (status == 0)
        status = dispatch(exchange);
    if (status < 0) {
        fd_list_close(&exchange->reply_fds);
        text_copy(reply->text, sizeof reply->text, carpool_error());
    }
    reply->status = status;
    reply->version = exchange->tenant->version;
    reply->sequence = exchange->request.sequence;
    reply->incarnation = exchange->tenant->state->incarnation;
}
