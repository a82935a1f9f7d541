// The kernels of kernels.h on CUDA or HIP, and what only GPUs have. With "host", the last PE
// launches nothing, so that this can run on one card whose processes take turns.
#include <shmemx_gpu.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#define KERNEL __global__
#define GLOBAL
#define ALL(routine) routine##_block
#define ITEM threadIdx.x
#define ITEMS blockDim.x
#define MEET() __syncthreads()
#include "kernels.h"

#define CHECK(condition)                                                                           \
    if (!(condition)) {                                                                            \
        fprintf(stderr, "line %d: not true: %s\n", __LINE__, #condition);                          \
        shmem_global_exit(99);                                                                     \
    }
#define SUCCEEDS(call) CHECK((call) == CARPOOL_GPU(Success))

// The plain and generic names, warps that are short, and shared memory.
CASE_OF_KERNEL(warps) {
    __shared__ int near[100];
    int right = (shmem_my_pe() + 1) % shmem_n_pes(), warp = (int)threadIdx.x / warpSize;
    int *there = (int *)words;
    for (unsigned i = ITEM; i < 100; i += ITEMS)
        near[i] = (int)i + 1;
    MEET();
    shmemx_int_put_nbi_warp(there + 100 * warp, near, 100, right);
    shmem_atomic_inc(words + 1000, right);
    shmemx_barrier_all_block();
    EXPECT(there[100 * warp + 99] == 100 && shmem_test(words + 1000, SHMEM_CMP_EQ, (long)ITEMS));
    if (warp == 0)
        shmemx_long_max_reduce_warp(team, words + 1001, words + 1000, 1);
    MEET();
    EXPECT(words[1001] == (long)ITEMS);
}

static long on_host;

// Answers a host: through the card's heap one way, and the host's the other.
__global__ void echo(long *word, long *hosts, int pe) {
    for (long i = 1; i <= 100; i++) {
        shmem_long_wait_until(word, SHMEM_CMP_EQ, i);
        shmem_long_atomic_inc(hosts, pe);
    }
}

static long read_word(const long *word) {
    long value = -1;
    SUCCEEDS(CARPOOL_GPU(DeviceSynchronize)()); // so that the copy cannot hold up the proxy's
    SUCCEEDS(CARPOOL_GPU(Memcpy)(&value, word, sizeof value, CARPOOL_GPU(MemcpyDeviceToHost)));
    return value;
}

static void clear(long *words, long *plain) {
    SUCCEEDS(CARPOOL_GPU(Memset)(words, 0, WORDS * sizeof(long)));
    SUCCEEDS(CARPOOL_GPU(Memset)(plain, 0, WORDS * sizeof(long)));
    SUCCEEDS(CARPOOL_GPU(DeviceSynchronize)());
    shmem_barrier_all();
}

static void run(const char *name, const void *kernel, long *words, long *plain, shmem_team_t team) {
    shmem_ctx_t ctx = SHMEM_CTX_DEFAULT;
    void *arguments[] = {&ctx, &words, &plain, &team};
    clear(words, plain);
    CHECK(shmemx_gpu_launch(kernel, shmemx_gpu_max_blocks(kernel, 80, 0) + 1, 80, arguments, 0,
                            0) == CARPOOL_GPU(ErrorCooperativeLaunchTooLarge));
    SUCCEEDS(shmemx_gpu_launch(kernel, 1, 80, arguments, 0, 0));
    if (strcmp(name, "beside_the_host") == 0)
        shmem_long_p(words + 1, 1, shmem_my_pe());
    long line = read_word(plain);
    printf("PE %d: %s: %s (%ld)\n", shmem_my_pe(), name, line ? "FAILED at a line" : "passed",
           line);
    CHECK(!line);
    shmem_barrier_all();
}

static void use_streams(long *words, long *plain) {
    int me = shmem_my_pe(), size = shmem_n_pes();
    uint64_t *signal = (uint64_t *)words + 1;
    clear(words, plain);
    shmem_long_p(words, me + 1, me);
    SUCCEEDS(shmemx_long_put_signal_on_stream(words + 2, words, 1, signal, 1, SHMEM_SIGNAL_SET,
                                              (me + 1) % size, 0));
    SUCCEEDS(shmemx_signal_wait_until_on_stream(signal, SHMEM_CMP_EQ, 1, 0));
    SUCCEEDS(shmemx_long_sum_reduce_on_stream(SHMEM_TEAM_WORLD, words + 3, words + 2, 1, 0));
    SUCCEEDS(shmemx_getmem_on_stream(plain, words + 3, sizeof(long), 0, 0));
    SUCCEEDS(shmemx_barrier_all_on_stream(0));
    CHECK(read_word(plain) == size * (size + 1) / 2);
}

// Long enough for many blocks, and of a size that no wide word divides.
static void put_on_stream_widely(long *words) {
    const size_t length = (1 << 20) + 3;
    int me = shmem_my_pe(), size = shmem_n_pes();
    static char seen[length];
    char *from = (char *)shmemx_gpu_malloc(length), *to = (char *)shmemx_gpu_malloc(length);
    SUCCEEDS(CARPOOL_GPU(Memset)(from, me + 1, length));
    SUCCEEDS(shmemx_putmem_signal_on_stream(to, from, length, (uint64_t *)words, 7,
                                            SHMEM_SIGNAL_SET, (me + 1) % size, 0));
    SUCCEEDS(shmemx_signal_wait_until_on_stream((uint64_t *)words, SHMEM_CMP_EQ, 7, 0));
    SUCCEEDS(shmemx_getmem_on_stream(from, to, length, me, 0));
    SUCCEEDS(CARPOOL_GPU(DeviceSynchronize)());
    SUCCEEDS(CARPOOL_GPU(Memcpy)(seen, from, length, CARPOOL_GPU(MemcpyDeviceToHost)));
    for (char each : seen)
        CHECK(each == (me + size - 1) % size + 1);
}

// The second kernel's first launch comes while the first waits for it.
__global__ void release(uint64_t *signal) {
    shmem_uint64_atomic_set(signal, 1, shmem_my_pe());
}

static void launch_beside_a_waiter(long *words) {
    shmemx_gpu_stream_t streams[2];
    for (shmemx_gpu_stream_t &each : streams)
        SUCCEEDS(CARPOOL_GPU(StreamCreate)(&each));
    SUCCEEDS(shmemx_signal_wait_until_on_stream((uint64_t *)words, SHMEM_CMP_EQ, 1, streams[0]));
    release<<<1, 1, 0, streams[1]>>>((uint64_t *)words);
    SUCCEEDS(CARPOOL_GPU(DeviceSynchronize)());
}

static void answer_a_host(long *words) {
    long *hosts = &on_host;
    int last = shmem_n_pes() - 1;
    void *arguments[] = {&words, &hosts, &last};
    if (shmem_my_pe() == 0)
        SUCCEEDS(shmemx_gpu_launch((const void *)echo, 1, 1, arguments, 0, 0));
    for (long i = 1; i <= 100 && shmem_my_pe() == last; i++) {
        shmem_long_p(words, i, 0);
        shmem_long_wait_until(&on_host, SHMEM_CMP_EQ, i);
    }
    SUCCEEDS(CARPOOL_GPU(DeviceSynchronize)());
}

int main(int argc, char **) {
    long *plain = nullptr;
    shmem_team_t team;
    shmem_init();
    int size = shmem_n_pes(), cards = 0;
    if (CARPOOL_GPU(GetDeviceCount)(&cards) == CARPOOL_GPU(Success))
        SUCCEEDS(CARPOOL_GPU(SetDevice)(shmem_my_pe() % cards));
    if (shmemx_gpu_init(WORDS * sizeof(long) + (4 << 20)))
        return 1;
    long *words = (long *)shmemx_gpu_malloc(WORDS * sizeof(long));
    SUCCEEDS(CARPOOL_GPU(Malloc)(&plain, WORDS * sizeof(long)));
    CHECK(words &&
          !shmem_team_split_strided(SHMEM_TEAM_WORLD, size - 1, -1, size, nullptr, 0, &team));
    if (argc == 1) {
#define RUN(kernel) run(#kernel, (const void *)kernel, words, plain, team);
        KERNELS(RUN)
        RUN(warps)
        use_streams(words, plain);
        clear(words, plain);
        put_on_stream_widely(words);
    }
    clear(words, plain);
    launch_beside_a_waiter(words);
    clear(words, plain);
    answer_a_host(words);
    shmem_finalize();
    puts("passed");
}
