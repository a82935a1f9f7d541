/* Checks each request and hands it to the code that serves it. */
#include "daemon/requests/request.h"

#include "base/error.h"
#include "base/text.h"
#include "daemon/admission/orders.h"

#include <fcntl.h>
#include <string.h>

static int serve_release(exchange *exchange) {
    tenant_hold *hold = tenant_find_hold(exchange->tenant, exchange->request.hold);
    if (hold)
        hold_release(hold);
    return 0;
}

/* Any answer but "queued" withdraws a waiting request. */
static int serve_withdraw(exchange *exchange) {
    (void)exchange;
    return 0;
}

typedef enum hold_use {
    NEW_HOLD,
    ANY_HOLD,
    DRAFT_HOLD,
} hold_use;

/* Each has one of the two functions. */
typedef struct service {
    int (*serve)(exchange *);
    int (*serve_hold)(exchange *, tenant_hold *);
    hold_use use;
} service;

static const service services[] = {
    [DAEMON_HELLO] = {.serve = serve_hello},
    [DAEMON_ALLOC] = {NULL, serve_alloc, NEW_HOLD},
    [DAEMON_OPEN] = {NULL, serve_open, NEW_HOLD},
    [DAEMON_RESERVE] = {NULL, serve_reserve, DRAFT_HOLD},
    [DAEMON_PUBLISH] = {NULL, serve_publish, ANY_HOLD},
    [DAEMON_RELEASE] = {.serve = serve_release},
    [DAEMON_DECLARE] = {NULL, serve_declare, NEW_HOLD},
    [DAEMON_REMOVE] = {.serve = serve_remove},
    [DAEMON_DEVICES] = {.serve = serve_devices},
    [DAEMON_TENANTS] = {.serve = serve_tenants},
    [DAEMON_SEGMENTS] = {.serve = serve_segments},
    [DAEMON_STOP] = {.serve = serve_stop},
    [DAEMON_ABANDON] = {NULL, serve_abandon, DRAFT_HOLD},
    [DAEMON_SLEEP] = {.serve = serve_sleep},
    [DAEMON_WAKE] = {.serve = serve_wake},
    [DAEMON_TURN] = {NULL, serve_turn, NEW_HOLD},
    [DAEMON_FETCH] = {NULL, serve_fetch, ANY_HOLD},
    [DAEMON_COPY] = {NULL, serve_copy, ANY_HOLD},
    [DAEMON_FILLED] = {NULL, serve_filled, ANY_HOLD},
    [DAEMON_WITHDRAW] = {.serve = serve_withdraw},
    [DAEMON_LISTEN] = {.serve = serve_listen},
    [DAEMON_NEXT_ORDER] = {.serve = serve_next_order},
    [DAEMON_REPORT] = {.serve = serve_report},
    [DAEMON_SET] = {.serve = serve_set},
    [DAEMON_COMMAND] = {.serve = serve_command},
    [DAEMON_LEND] = {NULL, serve_lend, ANY_HOLD},
    [DAEMON_BORROW] = {.serve = serve_borrow},
    [DAEMON_ANCHOR] = {.serve = serve_anchor},
    [DAEMON_SEAT] = {.serve = serve_seat},
    [DAEMON_MEASURE] = {.serve = serve_measure},
    [DAEMON_RESTART] = {.serve = serve_restart},
    [DAEMON_EXAMINE] = {.serve = serve_examine},
    [DAEMON_OVERVIEW] = {.serve = serve_overview},
    [DAEMON_MAKE_ROOM] = {.serve = serve_make_room},
    [DAEMON_PEEK] = {.serve = serve_peek},
    [DAEMON_KERNELS] = {.serve = serve_kernels},
    [DAEMON_ELASTIC] = {NULL, serve_elastic, NEW_HOLD},
    [DAEMON_RESIZE] = {NULL, serve_resize, ANY_HOLD},
};

static int with_hold(exchange *exchange, const service *service) {
    tenant_hold *hold = tenant_find_hold(exchange->tenant, exchange->request.hold);
    if (service->use == DRAFT_HOLD && (!hold || hold->kind != HOLD_DRAFT))
        return fail(EINVAL, "it is no longer a draft");
    if (service->use != NEW_HOLD)
        return hold ? service->serve_hold(exchange, hold) : fail(EINVAL, "there is no such hold");
    int status = group_add_hold(exchange->group, exchange->request.hold, &hold);
    if (status != 0)
        return status;
    status = service->serve_hold(exchange, hold);
    if (status < 0)
        hold_release(hold);
    return status;
}

static int dispatch(exchange *exchange) {
    uint32_t operation = exchange->request.operation;
    if (operation == 0 || operation >= COUNT_OF(services))
        return fail(ENOTSUP, "the daemon (Carpool %s) is too old for this; restart it",
                    CARPOOL_VERSION);
    const service *service = &services[operation];
    int status = tenant_acquire_group(exchange->tenant, &exchange->request, &exchange->group);
    if (status == 0)
        status = service->serve ? service->serve(exchange) : with_hold(exchange, service);
    group_drop(exchange->group);
    return status;
}

/* Drivers are not touched until a request is about their devices' pools. */
static int await_survey(exchange *exchange) {
    ledger *ledger = &exchange->tenant->accounts->ledger;
    survey *survey = &ledger->survey;
    const daemon_request *request = &exchange->request;
    if (request->operation == DAEMON_SEAT || request->operation == DAEMON_MEASURE)
        return 0;
    bool is_listing = request->operation == DAEMON_DEVICES;
    if (!is_listing && !device_kind_of(request->device))
        return 0;
    /* Nobody waits for a second look but those whom it may help. */
    if (!is_listing && ledger_find_pool(ledger, request->device, &(pool *){NULL}) == 0)
        return 0;
    bool has_waited = exchange->tenant->awaits_survey;
    exchange->tenant->awaits_survey =
        !survey->done || (!has_waited && survey_is_stale(survey, !is_listing));
    if (!exchange->tenant->awaits_survey)
        return 0;
    int status = survey_look_again(survey);
    if (status < 0)
        return status;
    int fd = fcntl(survey->done_pipe[0], F_DUPFD_CLOEXEC, 0);
    fd_list_add(&exchange->reply_fds, fd);
    return fd < 0 ? fail_errno("in the daemon")
                  : fail(EAGAIN, "the daemon is still looking for devices");
}

static int check(exchange *exchange) {
    daemon_request *request = &exchange->request;
    if (request->device[UUID_CAPACITY - 1] || request->name_space[NAMESPACE_CAPACITY - 1] ||
        request->name[NAME_CAPACITY - 1] || request->group_name[GROUP_CAPACITY - 1])
        return fail(EPROTO, "a string in the request has no end");
    if (!exchange->tenant->version && request->operation != DAEMON_HELLO)
        return fail(EPROTO, "the first request must be a hello");
    if (exchange->request_fds.truncated)
        return fail(EMFILE, "the daemon has too many open files");
    if (!*request->name_space)
        text_format(request->name_space, NAMESPACE_CAPACITY, "%u", exchange->tenant->who.uid);
    return name_check("the namespace", request->name_space, NAMESPACE_CAPACITY);
}

void request_serve(state *state, exchange *exchange) {
    exchange->state = state;
    exchange->admission = &state->admission;
    exchange->scheduler = &state->scheduler;
    daemon_reply *reply = &exchange->reply;
    int status = check(exchange);
    if (status == 0)
        status = await_survey(exchange);
    if (status == 0)
        status = dispatch(exchange);
    if (status < 0)
        text_copy(reply->text, sizeof reply->text, carpool_error());
    if (status < 0 && status != -EAGAIN && status != -EINPROGRESS)
        fd_list_close(&exchange->reply_fds);
    if (status != -EINPROGRESS && exchange->request.wait_id)
        queue_withdraw(exchange);
    state_settle(state);
    reply->status = status;
    reply->version = exchange->tenant->version;
    reply->sequence = exchange->request.sequence;
    reply->incarnation = state->incarnation;
}
