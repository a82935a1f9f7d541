#include "cli/bench/pair.h"

#include "base/text.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum task {
    TASK_NOTHING,
    TASK_FILL,
    TASK_VERIFY,
};

static int verify(const char *memory, const uint64_t *to_ids, const uint64_t *from_ids) {
    for (size_t i = 0; i < BLOCKS_MOVED; i++)
        if (!pattern_holds(memory + to_ids[i] * BLOCK_SIZE, BLOCK_SIZE,
                           from_ids[i] * BLOCK_SIZE / 8))
            return fail(EIO, "block %zu arrived damaged", i);
    return 0;
}

static int set_up_child(pair *pair) {
    int status = pair->pooled
                     ? carpool_segment_create(bench_name(), REGION_SIZE, NULL, &pair->segment)
                     : ordinary_map(REGION_SIZE, &pair->memory);
    if (status == 0 && pair->pooled) {
        pair->memory = carpool_segment_address(pair->segment);
        status = carpool_segment_publish(pair->segment, true);
    }
    if (status == 0)
        status = carpool_engine_create(NULL, &pair->engine);
    carpool_region_options options = {sizeof options, .name = "blocks",
                                      .access = CARPOOL_READ_WRITE};
    if (status == 0)
        status = carpool_region_register(pair->engine, pair->memory, REGION_SIZE, &options,
                                         &pair->region);
    if (status == 0)
        text_copy(pair->plan->engine_address, sizeof pair->plan->engine_address,
                  carpool_engine_address(pair->engine));
    pair->plan->child_memory = pair->memory;
    return status;
}

/* Answers each order with a status, until the parent goes. */
static _Noreturn void serve_as_child(pair *pair) {
    int status = set_up_child(pair), order = 0;
    while (recv(pair->socket, &order, sizeof order, 0) > 0) {
        if (status == 0 && order == TASK_FILL)
            pattern_fill(pair->memory, REGION_SIZE, 0);
        if (status == 0 && order == TASK_VERIFY)
            status = verify(pair->memory, pair->plan->remote_ids, pair->plan->local_ids);
        error_save(&pair->plan->error);
        send(pair->socket, &status, sizeof status, MSG_NOSIGNAL);
    }
    _exit(0);
}

static int give_order(const pair *pair, int order) {
    int status = 0;
    if (send(pair->socket, &order, sizeof order, MSG_NOSIGNAL) < 0 ||
        recv(pair->socket, &status, sizeof status, 0) <= 0)
        return fail(ECHILD, "the second process has died");
    if (status < 0)
        error_restore(&pair->plan->error);
    return status;
}

static int start_child(pair *pair) {
    int ends[2];
    void *plan =
        mmap(NULL, sizeof *pair->plan, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pair->plan = plan == MAP_FAILED ? NULL : plan;
    if (!pair->plan || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
        return fail_errno("cannot prepare a second process");
    bench_name(); /* so that the child inherits it */
    pair->child = fork();
    int status = pair->child < 0 ? fail_errno("cannot start a second process") : 0;
    pair->socket = ends[pair->child == 0];
    close(ends[pair->child != 0]);
    if (pair->child == 0)
        serve_as_child(pair);
    return status < 0 ? status : give_order(pair, TASK_NOTHING);
}

static int take_pool_memory(pair *pair) {
    carpool_segment_options options = {.struct_size = sizeof options, .access = CARPOOL_READ_WRITE};
    int status = carpool_segment_open(bench_name(), &options, &pair->segment);
    if (status == 0)
        status = carpool_segment_remove(bench_name(), NULL);
    if (status == 0)
        status = carpool_buffer_alloc(REGION_SIZE, NULL, &pair->buffer);
    if (status == 0)
        pair->memory = carpool_buffer_address(pair->buffer);
    return status;
}

int pair_open(pair *pair, bool pooled) {
    *pair = (struct pair){.pooled = pooled, .socket = -1};
    int status = start_child(pair);
    if (status == 0)
        status = pooled ? take_pool_memory(pair) : ordinary_map(REGION_SIZE, &pair->memory);
    if (status == 0)
        status = carpool_engine_create(NULL, &pair->engine);
    if (status == 0)
        status =
            carpool_region_register(pair->engine, pair->memory, REGION_SIZE, NULL, &pair->region);
    if (status == 0)
        status = carpool_peer_connect(pair->engine, pair->plan->engine_address, NULL, &pair->peer);
    return status < 0 ? status : carpool_remote_open(pair->peer, "blocks", 0, &pair->remote);
}

void pair_close(pair *pair) {
    carpool_remote_close(pair->remote);
    carpool_peer_close(pair->peer);
    carpool_region_close(pair->region);
    carpool_engine_close(pair->engine);
    carpool_segment_close(pair->segment);
    carpool_buffer_close(pair->buffer);
    if (!pair->pooled && pair->memory)
        munmap(pair->memory, REGION_SIZE);
    if (pair->socket >= 0)
        close(pair->socket);
    if (pair->child > 0)
        waitpid(pair->child, NULL, 0);
    if (pair->plan)
        munmap(pair->plan, sizeof *pair->plan);
}

int pair_fill_source(const pair *pair, bool write) {
    if (!write)
        return give_order(pair, TASK_FILL);
    pattern_fill(pair->memory, REGION_SIZE, 0);
    return 0;
}

int pair_verify(const pair *pair, bool write) {
    return write ? give_order(pair, TASK_VERIFY)
                 : verify(pair->memory, pair->plan->local_ids, pair->plan->remote_ids);
}
