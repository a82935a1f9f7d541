/* An 8-byte write, posted and completed, by Carpool and by UCX, between the same two processes. The
 * target polls UCX throughout, as UCX needs. Prints "method, seconds, CPU seconds" for each run. */
#include <carpool.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define WRITES 100000
#define ROUNDS 11
#define BLOB 8192

enum method {
    UCX_REGISTERED, /* the program's memory, given to ucp_mem_map() */
    UCX_ALLOCATED,  /* shared memory that ucp_mem_map() makes */
    CARPOOL,
    METHODS
};

/* In memory that both processes see. The atomics are sequentially consistent. */
typedef struct board {
    char engine[64], worker[BLOB], keys[CARPOOL][BLOB];
    uint64_t addresses[CARPOOL];
    uint64_t seen[METHODS];
    atomic_int asked, answered;
} board;

static ucp_context_h context;
static ucp_worker_h worker;
static carpool_engine *engine;
static carpool_region *region;
static uint64_t *word;

#define CHECK(condition) ((condition) ? (void)0 : die(#condition))

static _Noreturn void die(const char *condition) {
    fprintf(stderr, "failed: %s %s\n", condition, carpool_error());
    _exit(1);
}

static void set_up(void) {
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA};
    CHECK(ucp_init(&features, NULL, &context) == UCS_OK);
    CHECK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker) == UCS_OK);
    carpool_buffer *buffer = NULL;
    carpool_region_options named = {sizeof named, .name = "word", .access = CARPOOL_READ_WRITE};
    CHECK(carpool_buffer_alloc(8, NULL, &buffer) == 0 && carpool_engine_create(NULL, &engine) == 0);
    word = carpool_buffer_address(buffer);
    CHECK(carpool_region_register(engine, word, 8, &named, &region) == 0);
}

static uint64_t *offer_to_ucx(board *board, enum method method) {
    static uint64_t own[512];
    ucp_mem_map_params_t memory = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                 UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .address = method == UCX_REGISTERED ? own : NULL,
                                   .length = sizeof own,
                                   .flags = method == UCX_REGISTERED ? 0 : UCP_MEM_MAP_ALLOCATE};
    ucp_mem_h handle = NULL;
    ucp_mem_attr_t mapped = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    void *key = NULL;
    size_t size = 0;
    CHECK(ucp_mem_map(context, &memory, &handle) == UCS_OK);
    CHECK(ucp_mem_query(handle, &mapped) == UCS_OK);
    CHECK(ucp_rkey_pack(context, handle, &key, &size) == UCS_OK && size <= BLOB);
    memcpy(board->keys[method], key, size);
    board->addresses[method] = (uintptr_t)mapped.address;
    return mapped.address;
}

static _Noreturn void be_target(board *board) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    set_up();
    uint64_t *words[] = {offer_to_ucx(board, UCX_REGISTERED), offer_to_ucx(board, UCX_ALLOCATED),
                         word};
    ucp_address_t *address = NULL;
    size_t size = 0;
    CHECK(ucp_worker_get_address(worker, &address, &size) == UCS_OK && size <= BLOB);
    memcpy(board->worker, address, size);
    snprintf(board->engine, sizeof board->engine, "%s", carpool_engine_address(engine));
    for (int answered = 0;;) {
        ucp_worker_progress(worker);
        if (board->asked == answered)
            continue;
        for (int i = 0; i < METHODS; i++)
            board->seen[i] = *words[i];
        board->answered = ++answered;
    }
}

static void ask_target(board *board) {
    for (int asked = ++board->asked; board->answered != asked;)
        CHECK(waitpid(-1, NULL, WNOHANG) == 0);
}

static void complete(ucs_status_ptr_t request) {
    CHECK(!UCS_PTR_IS_ERR(request));
    while (request && ucp_request_check_status(request) == UCS_INPROGRESS)
        ucp_worker_progress(worker);
    if (request)
        ucp_request_free(request);
}

static void write_by_ucx(ucp_ep_h endpoint, uint64_t address, ucp_rkey_h key) {
    const ucp_request_param_t plain = {0};
    for (int i = 0; i < WRITES; i++) {
        ++*word;
        complete(ucp_put_nbx(endpoint, word, 8, address, key, &plain));
        complete(ucp_ep_flush_nbx(endpoint, &plain));
    }
}

static void write_by_carpool(carpool_peer *peer, carpool_remote *remote) {
    const carpool_span span = {.length = 8};
    for (int i = 0; i < WRITES; i++) {
        carpool_request *request = NULL;
        ++*word;
        CHECK(carpool_peer_write(peer, region, remote, &span, 1, NULL, &request) == 0);
        CHECK(carpool_request_wait(request, CARPOOL_FOREVER) == 0);
        carpool_request_close(request);
    }
}

static double read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

int main(void) {
    static const char *const names[] = {"UCX, registered memory", "UCX, its own shared memory",
                                        "Carpool"};
    board *board =
        mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(board != MAP_FAILED);
    if (fork() == 0)
        be_target(board);
    set_up();
    ask_target(board);
    ucp_ep_params_t far = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                           .address = (void *)board->worker};
    ucp_ep_h endpoint = NULL;
    ucp_rkey_h keys[CARPOOL];
    CHECK(ucp_ep_create(worker, &far, &endpoint) == UCS_OK);
    for (int i = 0; i < CARPOOL; i++)
        CHECK(ucp_ep_rkey_unpack(endpoint, board->keys[i], &keys[i]) == UCS_OK);
    carpool_peer *peer = NULL;
    carpool_remote *remote = NULL;
    CHECK(carpool_peer_connect(engine, board->engine, NULL, &peer) == 0);
    CHECK(carpool_remote_open(peer, "word", 10, &remote) == 0);

    for (int turn = 0; turn < ROUNDS * METHODS; turn++) {
        int method = turn % METHODS;
        double began = read_clock(CLOCK_MONOTONIC), used = read_clock(CLOCK_PROCESS_CPUTIME_ID);
        if (method == CARPOOL)
            write_by_carpool(peer, remote);
        else
            write_by_ucx(endpoint, board->addresses[method], keys[method]);
        printf("%s\t%g\t%g\n", names[method], (read_clock(CLOCK_MONOTONIC) - began) / WRITES,
               (read_clock(CLOCK_PROCESS_CPUTIME_ID) - used) / WRITES);
        ask_target(board);
        CHECK(board->seen[method] == *word);
    }
    return 0;
}
