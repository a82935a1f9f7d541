/* The host's side of a heap on a card, with the library's own entry points in place of
 * shmemx_gpu.h. A double of the driver runs no kernels, so this also posts to a ring as one would.
 */
#include "../cases.h"

#include <carpool.h>
#include <carpool_shmem/kernel/gpu_entry.h>
#include <carpool_shmem/kernel/layout.h>

static void *context_on_card;
static char device[16];
static carpool_word tickets;
static carpool_slot *ring;

static int tell(void *context) {
    context_on_card = context;
    return 0;
}

static void copy(void *to, const void *from, size_t bytes) {
    CHECK(!carpool_memory_copy(device, to, from, bytes));
}

static void *pointer_at(carpool_word address) {
    void *value = NULL;
    copy(&value, (void *)address, sizeof value); // NOLINT(performance-no-int-to-ptr)
    return value;
}

static void open_card(void) {
    static carpool_gpu_listener listener = {NULL, tell};
    const char *kind = getenv("KIND") ?: "cuda";
    snprintf(device, sizeof device, "%s:0", kind);
    carpool_shmem_gpu_listen(&listener, true);
    CHECK(
        carpool_shmem_gpu_open(CARPOOL_LAYOUT_VERSION, kind, 0, (size_t)(me ? 1 : 1000) << 30, 1));
    CHECK(!carpool_shmem_gpu_open(CARPOOL_LAYOUT_VERSION, kind, 0, 1 << 20, 1e-9));
    CHECK(context_on_card && carpool_shmem_gpu_sharers() == size);
    carpool_lane *lane = pointer_at((uintptr_t)context_on_card + offsetof(carpool_context, lane));
    ring = ((carpool_ring *)pointer_at((uintptr_t)&lane->ring))->slots;
}

static carpool_word ask(carpool_slot request) {
    carpool_slot *slot = &ring[tickets];
    request.flags |= CARPOOL_WANTS_REPLY;
    memcpy(&slot->kind, &request.kind, sizeof request - sizeof request.sequence);
    __atomic_store_n(&slot->sequence, ++tickets, __ATOMIC_RELEASE);
    while (__atomic_load_n(&slot->sequence, __ATOMIC_ACQUIRE) != tickets + 1)
        usleep(50);
    return slot->reply;
}

static void use_the_ring(long *there, uint64_t *signal) {
    static long on_host[2];
    long value = 0;
    ask((carpool_slot){.kind = CARPOOL_ASK_PUT,
                       .pe = right,
                       .remote = (uintptr_t)(there + 2000),
                       .own = (uintptr_t)there,
                       .size = 8000,
                       .signal = (uintptr_t)signal,
                       .signal_value = 2,
                       .operation = CARPOOL_DO_SWAP});
    shmem_signal_wait_until(signal, SHMEM_CMP_EQ, 2);
    copy(&value, there + 2999, sizeof value);
    CHECK(value == (left + size - 1) % size + 999);
    CHECK(ask((carpool_slot){.kind = CARPOOL_ASK_GET,
                             .flags = CARPOOL_BY_VALUE,
                             .pe = right,
                             .remote = (uintptr_t)(there + 5),
                             .size = 8}) == me + 5UL);
    ask((carpool_slot){.kind = CARPOOL_ASK_PUT,
                       .pe = right,
                       .remote = (uintptr_t)on_host,
                       .own = (uintptr_t)there,
                       .size = sizeof on_host});
    shmem_long_wait_until(on_host + 1, SHMEM_CMP_EQ, (left + size - 1) % size + 1);
}

CASE(card, the_host_and_the_proxy_reach_a_heap_on_a_card) {
    static long own[1000], back[1000];
    open_card();
    void *first = shmemx_gpu_malloc(1);
    long *there = shmemx_gpu_malloc(3 * sizeof own);
    shmemx_gpu_free(first);
    uint64_t *signal = shmemx_gpu_malloc(16);
    CHECK((void *)signal == first && !shmemx_gpu_malloc(8 << 20));
    CHECK(shmem_addr_accessible(there, right) && !shmem_ptr(there, right) == !is_mapped(right));
    EACH(i, 1000)
        own[i] = me + i;
    shmem_long_put_signal(there, own, 1000, signal, 1, SHMEM_SIGNAL_SET, right);
    shmem_signal_wait_until(signal, SHMEM_CMP_EQ, 1);
    copy(back, there, sizeof back);
    CHECK(back[0] == left && back[999] == left + 999);
    shmem_barrier_all();
    shmem_long_iget(back, there, 1, 3, 300, right);
    CHECK(back[299] == me + 897 && shmem_long_g(there + 7, right) == me + 7);
    shmem_barrier_all();
    shmem_long_put(own, there, 9, right); /* from the card to a global */
    shmem_barrier_all();
    CHECK(own[8] == (left + size - 1) % size + 8);
    if (strcmp(device, "cuda:0") == 0) /* where the host has the ring at the card's address of it */
        use_the_ring(there, signal);
    if (getenv("ADDS")) {
        shmem_uint64_atomic_add(signal + 1, 5, 0);
        shmem_barrier_all();
        CHECK(shmem_uint64_atomic_fetch(signal + 1, 0) == 5UL * size);
    }
}
