#include "rig.h"

#include "base/file.h"
#include "base/fork.h"
#include "base/printout.h"
#include "base/text.h"
#include "daemon/reports/audit.h"
#include "fuzz.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PICK(input, ...)                                                                           \
    ((const uint64_t[]){__VA_ARGS__}[input_take(input) % COUNT_OF(((uint64_t[]){__VA_ARGS__}))])
#define TENANTS 4

static int fds_at_start;

static int count_fds(void) {
    int count = 0;
    for (int fd = 0; fd < 200; fd++)
        count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

int rig_start(const sample_record records[SAMPLE_RECORDS], state **started) {
    /* Sockets that were not kept cannot be opened either. */
    static const listener_rule second = {.path = "/dev/null/second", .max_priority = 1};
    static const daemon_options options = {.listeners = &second, .listener_count = 1};
    setenv("CARPOOL_SOCKET", "/dev/null/first", 1);
    fds_at_start = count_fds();
    store kept = {0};
    for (const sample_record *each = records; each < records + SAMPLE_RECORDS; each++) {
        fd_list fds = {0};
        for (int i = 0; i < each->fd_count && each->message.kind; i++)
            fd_list_add(&fds, memfd_sized("kept", 2 * MIB));
        REQUIRE(!each->message.kind || store_put(&kept, &each->message, each->size, &fds) == 0);
    }
    REQUIRE(*started = calloc(1, sizeof **started));
    state_begin(*started, &options);
    int status = state_set_up(*started, &kept);
    store_clear(&kept);
    return status;
}

/* Few values, so that requests often meet each other's holds and names. */
static void read_field(const state *state, input *input, daemon_request *request) {
    static const char *const devices[] = {"", "host", "GPU-sample", "cuda:0", "opencl", "x"};
    static const char *const names[] = {"", "weights", "a", "batch", "7", "\n\377"};
    const char *name = names[input->size ? *input->bytes % COUNT_OF(names) : 0];
    switch (input_take(input) / COUNT_OF(names) % 14) {
    case 0:
        request->flags ^= 1u << input_take(input) % 30;
        break;
    case 1:
        request->size = PICK(input, 0, 1, 4096, 3 * MIB, 1ull << 50, 1ull << 63, UINT64_MAX);
        break;
    case 2:
        request->extent = PICK(input, 1, 21, 22, 23, 24, state->accounts.ledger.last_id,
                               state->accounts.last_mark);
        break;
    case 3:
        request->kind = input_take(input) % 7;
        break;
    case 4:
        request->wait_id = input_take(input) % 3;
        break;
    case 5:
        request->group = input_take(input) % 3;
        break;
    case 6:
        request->label = input_take(input) % 3;
        request->outer = input_take(input) % 3;
        request->thread = input_take(input) % 3;
        break;
    case 7:
        request->priority = request->job_priority = (int32_t)PICK(input, 1, INT32_MAX, 1u << 31);
        request->job_share = request->job_max_share = (uint32_t)PICK(input, 0, 3, UINT32_MAX);
        break;
    case 8:
        text_copy(request->device, UUID_CAPACITY, devices[input_take(input) % COUNT_OF(devices)]);
        break;
    case 9:
        text_copy(request->name, NAME_CAPACITY, name);
        break;
    case 10:
        text_copy(request->name_space, NAMESPACE_CAPACITY, name);
        break;
    case 11:
        request->newer_than = input_take(input) % 5;
        break;
    default: {
        size_t place = (size_t)input_take(input) << 2;
        place += input_take(input) % 4;
        ((uint8_t *)request)[place % sizeof *request] = input_take(input);
    }
    }
}

static int make_fd(input *input) {
    uint64_t ids[] = {input_take(input) % 4, input_take(input) % 4};
    switch (input_take(input) % 4) {
    case 0:
        return blob_create(ids, sizeof ids);
    case 1:
        return blob_create(ids, input_take(input) % sizeof ids);
    case 2:
        return memfd_sized("page", 4096);
    default:
        return socket_open(AF_UNIX, SOCK_SEQPACKET);
    }
}

static void serve(state *state, exchange *exchange) {
    request_serve(state, exchange);
    const daemon_reply *reply = &exchange->reply;
    REQUIRE(reply->status == 0 || (reply->status < 0 && *reply->text));
    REQUIRE(reply->status == 0 || reply->status == -EINPROGRESS || !exchange->reply_fds.count);
    if (exchange->replaced)
        state_remove_tenant(state, exchange->replaced);
    fd_list_close(&exchange->request_fds);
    fd_list_close(&exchange->reply_fds);
}

static void serve_next(state *state, tenant *tenant, input *input) {
    uint8_t operation = input_take(input), shape = input_take(input);
    exchange exchange = {tenant, .request = {.operation = operation % (DAEMON_RESIZE + 2),
                                             .version = 1,
                                             .hold = shape % 4,
                                             .size = 4096,
                                             .flags = operation & 128 ? FLAG_CLAIM : FLAG_WRITABLE,
                                             .mode = 0640,
                                             .device = "host",
                                             .name_space = "shared",
                                             .name = "weights"}};
    for (int i = 0; i < shape / 4 % 8; i++)
        read_field(state, input, &exchange.request);
    for (int i = 0; i < MIN(shape / 64, MAX_FDS); i++)
        fd_list_add(&exchange.request_fds, make_fd(input));
    serve(state, &exchange);
}

/* The second has the token of the sample's absent tenant. */
static tenant *connect_tenant(state *state, unsigned index) {
    credentials who = {.pid = 6 + (pid_t)index, .uid = index ? 1000 + index / 2 : geteuid()};
    who.listener = index == 3;
    exchange hello = {.request = {DAEMON_HELLO, 1, .token = 76 + index}};
    REQUIRE(tenant_create(&state->accounts, &who, &hello.tenant) == 0);
    serve(state, &hello);
    return hello.tenant;
}

void rig_serve(state *state, input *input) {
    tenant *tenants[TENANTS] = {0};
    survey *survey = &state->accounts.ledger.survey;
    survey->findings = survey->done ? survey->findings : calloc(1, sizeof(finding));
    survey->done = true;
    survey->fresh_until = NEVER; /* another would start this program again */
    for (size_t i = 0; i < state->accounts.ledger.pool_count; i++)
        state->accounts.ledger.pools[i].capacity =
            MIN(state->accounts.ledger.pools[i].capacity, 8 * MIB);
    while (input->size) {
        uint8_t step = input_take(input);
        tenant **actor = &tenants[step % TENANTS], *first = TAILQ_FIRST(&state->accounts.tenants);
        if (step >= 240 && *actor) {
            state_remove_tenant(state, *actor);
            *actor = NULL;
        } else if (step >= 192 && first && first->absent) {
            state_remove_tenant(state, first);
        } else {
            *actor = *actor ? *actor : connect_tenant(state, step % TENANTS);
            serve_next(state, *actor, input);
        }
        scheduler_run(&state->scheduler);
    }
}

char *rig_problems(state *state) {
    printout problems;
    REQUIRE(printout_open(&problems));
    audit_books(state, problems.out);
    return printout_finish(&problems, true);
}

void rig_stop(state *state, bool has_started) {
    char *problems = has_started ? rig_problems(state) : NULL;
    REQUIRE(!problems || (fputs(problems, stderr), !*problems));
    free(problems);
    state_clear(state);
    fd_close(&state->exit_pipe[1]);
    REQUIRE(!state->accounts.ledger.extents && !state->accounts.names.entries &&
            count_fds() == fds_at_start);
    free(state);
}
