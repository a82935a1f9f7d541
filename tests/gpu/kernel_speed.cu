// What 'carpool bench kernels' measures, on CUDA, for two PEs. With WITH_NVSHMEM the same kernels
// use that, and Carpool only carries its id. With an argument, only PE 0 launches, at PE 1's host
// memory.
#ifdef WITH_NVSHMEM
#include <shmem.h>

#include <nvshmem.h>
#include <nvshmemx.h>
#define API(name) nv##name
#define CONSTANT(name) NV##name
#define LAUNCH(kernel, threads, arguments)                                                         \
    nvshmemx_collective_launch((const void *)kernel, 1, threads, arguments, 0, 0)
#else
#include <shmemx_gpu.h>
#define API(name) name
#define CONSTANT(name) name
#define LAUNCH(kernel, threads, arguments)                                                         \
    shmemx_gpu_launch((const void *)kernel, 1, threads, arguments, 0, 0)
#endif

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>

enum {
    SPREAD = 512,
    SLOTS = 1024,
    ROWS = 8,
    WIDTH = 32,
    TILE = (ROWS + 2) * WIDTH,
    WORDS = 2048
};

static void require(bool holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "%s: %s\n", what, cudaGetErrorString(cudaGetLastError()));
        shmem_global_exit(1);
    }
}

__global__ void ping_pong(long *words, long count) {
    int me = API(shmem_my_pe)();
    for (long i = 1; i <= count / 2; i++) {
        if (me == 1)
            API(shmem_long_wait_until)(words, CONSTANT(SHMEM_CMP_EQ), i);
        API(shmem_long_p)(words, i, !me);
        if (me == 0)
            API(shmem_long_wait_until)(words, CONSTANT(SHMEM_CMP_EQ), i);
    }
}

__global__ void one_step(long *words, long step) {
    long *old = words + 8 + step % 2 * TILE, *fresh = words + 8 + (step + 1) % 2 * TILE;
    for (int at = WIDTH + threadIdx.x; at < (ROWS + 1) * WIDTH; at += WIDTH)
        fresh[at] = (old[at - WIDTH] + old[at + WIDTH] + step) % 1000003;
}

__global__ void all_steps(long *words, long count) {
    uint64_t *arrived = (uint64_t *)words;
    int other = !API(shmem_my_pe)();
    for (long step = 0; step < count; step++) {
        long *old = words + 8 + step % 2 * TILE, *fresh = words + 8 + (step + 1) % 2 * TILE;
        API(shmemx_long_put_signal_block)
        (old, old + ROWS * WIDTH, WIDTH, arrived, step + 1, CONSTANT(SHMEM_SIGNAL_SET), other);
        API(shmemx_long_put_signal_block)
        (old + (ROWS + 1) * WIDTH, old + WIDTH, WIDTH, arrived + 1, step + 1,
         CONSTANT(SHMEM_SIGNAL_SET), other);
        if (threadIdx.x < 2)
            API(shmem_signal_wait_until)(arrived + threadIdx.x, CONSTANT(SHMEM_CMP_GT), step);
        __syncthreads();
        for (int at = WIDTH + threadIdx.x; at < (ROWS + 1) * WIDTH; at += WIDTH)
            fresh[at] = (old[at - WIDTH] + old[at + WIDTH] + step) % 1000003;
        __syncthreads();
    }
}

static void launch(void (*kernel)(long *, long), int threads, long *words, long count) {
    void *arguments[] = {&words, &count};
    require(!LAUNCH(kernel, threads, arguments), "cannot launch");
}

static long read_word(const long *word) {
    long value = -1;
    require(!cudaMemcpy(&value, word, sizeof value, cudaMemcpyDefault), "cannot read");
    return value;
}

static long *device_words;
static long host_words[WORDS];

// The median of five, each checked by the word that it leaves on PE 1.
static void measure(const char *what, long count, const long *result, long wanted,
                    const std::function<void()> &work) {
    double times[5];
    for (double &time : times) {
        std::fill(host_words, host_words + WORDS, 0);
        require(!cudaMemset(device_words, 0, sizeof host_words) && !cudaDeviceSynchronize(), what);
        shmem_barrier_all();
        auto began = std::chrono::steady_clock::now();
        work();
        require(!cudaDeviceSynchronize(), what);
        time = std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
        shmem_barrier_all();
        require(shmem_my_pe() == 0 || read_word(result) == wanted, "a result is wrong");
    }
    std::sort(times, times + 5);
    if (shmem_my_pe() == 0)
        printf("%s: %.3f us\n", what, times[2] / (double)count * 1e6);
}

static void between_kernels(long *words) {
    const long count = 2000;
    long cell = 0;
    for (long step = 0; step < count; step++)
        cell = (2 * cell + step) % 1000003;
    measure("put 8 bytes, kernel to kernel", count, words, count / 2,
            [=] { launch(ping_pong, 1, words, count); });
    measure("a halo step in the kernel", count, words + 8 + WIDTH, cell,
            [=] { launch(all_steps, WIDTH, words, count); });
    measure("a halo step, with a launch and a host exchange", count, words + 8 + WIDTH, cell, [=] {
        for (long step = 0; step < count; step++) {
            long *old = words + 8 + step % 2 * TILE;
            API(shmem_long_put)(old, old + ROWS * WIDTH, WIDTH, !shmem_my_pe());
            API(shmem_long_put)(old + (ROWS + 1) * WIDTH, old + WIDTH, WIDTH, !shmem_my_pe());
            API(shmem_quiet)();
            shmem_barrier_all();
            one_step<<<1, WIDTH>>>(words, step);
            cudaDeviceSynchronize();
        }
    });
}

#ifdef WITH_NVSHMEM
static long *open_device() {
    static nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
    nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
    require(shmem_my_pe() || !nvshmemx_get_uniqueid(&id), "no id");
    shmem_broadcastmem(SHMEM_TEAM_WORLD, &id, &id, sizeof id, 0);
    nvshmemx_set_attr_uniqueid_args(shmem_my_pe(), 2, &id, &attributes);
    require(!nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes), "cannot start NVSHMEM");
    return (long *)nvshmem_malloc(sizeof host_words);
}

static void through_the_proxy() {
}
#else
static long *open_device() {
    require(!shmemx_gpu_init(sizeof host_words), "no heap on the device");
    return (long *)shmemx_gpu_malloc(sizeof host_words);
}

__global__ void round_trips(long *words, long count) {
    for (long i = 0; i < count; i++)
        shmem_long_atomic_fetch_inc(words, 1);
}

__global__ void stream(long *words, long count) {
    for (long i = threadIdx.x; i < count; i += blockDim.x)
        shmem_long_p(words + i % SPREAD * 2, i, 1);
    shmemx_quiet_block();
}

// Each thread has its own slots, so it needs no ticket. One thread alone waits for each answer.
__global__ void bare(long *ring, long count) {
    for (long i = threadIdx.x; i < count; i += blockDim.x) {
        volatile long *slot = ring + i % SLOTS * 8;
        while (slot[0] != (i < SLOTS ? 0 : 2 * (i - SLOTS) + 2))
            continue;
        slot[1] = i;
        __threadfence_system();
        slot[0] = 2 * i + 1;
        while (blockDim.x == 1 && slot[0] != 2 * i + 2)
            continue;
    }
}

static void serve_bare_ring(long *ring, long count, int threads) {
    std::fill(ring, ring + SLOTS * 8, 0);
    launch(bare, threads, ring, count);
    for (long i = 0, *slot = ring; i < count; slot = ring + ++i % SLOTS * 8) {
        while (__atomic_load_n(slot, __ATOMIC_ACQUIRE) != 2 * i + 1)
            continue;
        if (threads == 1)
            shmem_long_atomic_fetch_inc(host_words, 1);
        else
            shmem_long_p(host_words + i % SPREAD * 2, slot[1], 1);
        __atomic_store_n(slot, 2 * i + 2, __ATOMIC_RELEASE);
    }
}

static void through_the_proxy() {
    const long trips = 2000, puts = 200 * SPREAD;
    long *ring = nullptr;
    bool leads = shmem_my_pe() == 0;
    require(!cudaMallocHost(&ring, SLOTS * 64), "no pinned memory");
    measure("a round trip through the proxy", trips, host_words, trips,
            [=] { leads ? launch(round_trips, 1, host_words, trips) : void(); });
    measure("the same through a bare ring", trips, host_words, trips,
            [=] { leads ? serve_bare_ring(ring, trips, 1) : void(); });
    measure("small puts through the proxy", puts, host_words, puts - SPREAD,
            [=] { leads ? launch(stream, 256, host_words, puts) : void(); });
    measure("the same through a bare ring", puts, host_words, puts - SPREAD,
            [=] { leads ? serve_bare_ring(ring, puts, 256) : void(); });
}
#endif

int main(int argc, char **) {
    int cards = 0;
    shmem_init();
    require(shmem_n_pes() == 2 && !cudaGetDeviceCount(&cards) &&
                !cudaSetDevice(shmem_my_pe() % cards),
            "it needs two PEs and a card");
    device_words = open_device();
    if (argc == 1)
        between_kernels(device_words);
    through_the_proxy();
    shmem_finalize();
}
