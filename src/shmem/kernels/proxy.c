/* The thread that does for kernels what they cannot do themselves. It takes up to a batch from each
 * ring in turn, and starts all of it before it waits for any. Its puts gather until the rings are
 * empty. It never uses a device's queues, behind which the asking kernel may be. */
#include "base/thread.h"
#include "shmem/job/job.h"
#include "shmem/kernels/bridge.h"

#include <sched.h>

#define BATCH 128
#define STREAM 8 /* requests without a reply or a pause */
#define LEAD 64
#define PAUSES 8 /* between looks: the kernel may be on this core's other thread */
#define HEAD_START (6 * MICROSECOND)

static struct {
    pthread_mutex_t lock;     /* whoever has it serves */
    _Atomic unsigned helpers; /* other threads that want it; relaxed advice */
    bridge *bridges[BRIDGES];
    size_t bridge_count;
    shmem_ctx_t ctx;
    carpool_slot *owed[BRIDGES * RINGS * BATCH]; /* replies that wait for the network */
    size_t owed_count;

    pthread_t thread;
    _Atomic bool runs;     /* release and acquire */
    _Atomic int kernels;   /* that may be running; release and acquire */
    _Atomic bool has_card; /* whose launches are not seen; relaxed */
    _Atomic bool is_idle;  /* and has completed everything; release and acquire */
    bell bell;
} proxy = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void move(const bridge *bridge, carpool_slot *slot) {
    bool put = slot->kind == CARPOOL_ASK_PUT, by_value = slot->flags & CARPOOL_BY_VALUE;
    const char *call = !put ? "a kernel's get" : "a kernel's put";
    void *local = !by_value ? as_pointer(slot->own) : put ? &slot->own : &slot->reply;
    movement what = {
        local,      as_pointer(slot->remote),
        slot->size, .count = 1,
        .put = put, .place = bridge->card && !by_value ? LOCAL_ON_CARD : LOCAL_ON_HOST};
    word_change signal = {as_pointer(slot->signal), slot->operation, sizeof(uint64_t),
                          .value = slot->signal_value};
    if (slot->signal)
        move_with_signal(call, proxy.ctx, &what, &signal, slot->pe, false);
    else
        move_blocks(call, proxy.ctx, &what, slot->pe, false);
}

/* The program's exit handlers might wait for the kernel, which never returns. */
static _Noreturn void end_job(const carpool_slot *slot) {
    const char *call = "a kernel";
    if (slot->kind == CARPOOL_BAD_PE)
        die(call, "there is no PE %d; its team has %d", slot->pe, (int)slot->size);
    if (slot->kind == CARPOOL_BAD_TEAM)
        die(call, "a collective's team is invalid, or has been destroyed");
    if (slot->kind == CARPOOL_BAD_CHOICE)
        die(call, "%d is not a comparison or a signal's operation", slot->pe);
    if (slot->kind == CARPOOL_BAD_WAIT)
        die(call, "it waits, but has more work-groups than shmemx_cl_max_groups()");
    if (slot->kind != CARPOOL_ASK_EXIT)
        die(call, "it has written over its ring");
    job_end(slot->pe, END_GLOBAL_EXIT);
    job_exit_now();
}

static void execute(const bridge *bridge, carpool_slot *slot) {
    if (slot->flags & CARPOOL_WANTS_REPLY)
        slot->reply = 0;
    switch (slot->kind) {
    case CARPOOL_ASK_PUT:
    case CARPOOL_ASK_GET:
        move(bridge, slot);
        break;
    case CARPOOL_ASK_ATOMIC:
        change_word("a kernel's atomic", proxy.ctx,
                    &(word_change){as_pointer(slot->remote), slot->operation, slot->width,
                                   slot->own, slot->size},
                    slot->flags & CARPOOL_WANTS_REPLY ? &slot->reply : NULL, slot->pe, false);
        break;
    case CARPOOL_ASK_FENCE:
        context_fence("a kernel's fence", proxy.ctx);
        break;
    case CARPOOL_ASK_QUIET:
        __atomic_thread_fence(__ATOMIC_SEQ_CST);
        break;
    default:
        end_job(slot);
    }
}

/* The commonest request. */
static bool put_word_quickly(const carpool_slot *slot) {
    if (slot->kind != CARPOOL_ASK_PUT || slot->flags != CARPOOL_BY_VALUE || slot->signal ||
        slot->size != sizeof(uint64_t) || slot->remote % sizeof(uint64_t))
        return false;
    uint64_t *there = (uint64_t *)locate_quickly(as_pointer(slot->remote), sizeof *there, slot->pe);
    if (there)
        __atomic_store_n(there, slot->own, __ATOMIC_RELEASE);
    return there;
}

static bool is_posted(const carpool_slot *ring, uint64_t ticket) {
    return __atomic_load_n(&ring[ticket % CARPOOL_RING_SLOTS].sequence, __ATOMIC_ACQUIRE) ==
           ticket + 1;
}

/* Serves a run of those, and gives its length. This loop sets the speed of a stream. */
static unsigned put_words(const carpool_slot *ring, uint64_t first, unsigned most) {
    uint64_t next = first;
    while (next < first + most && is_posted(ring, next) &&
           put_word_quickly(&ring[next % CARPOOL_RING_SLOTS]))
        next++;
    return (unsigned)(next - first);
}

static void answer(carpool_slot *slot) {
    __atomic_store_n(&slot->sequence, __atomic_load_n(&slot->sequence, __ATOMIC_RELAXED) + 1,
                     __ATOMIC_RELEASE);
}

/* In order, up to the first whose reply has yet to be taken. */
static void free_slots(carpool_ring *ring, struct cursor *cursor) {
    for (; cursor->freed < cursor->answered; cursor->freed++) {
        const carpool_slot *slot = &ring->slots[cursor->freed % CARPOOL_RING_SLOTS];
        if ((slot->flags & CARPOOL_WANTS_REPLY) &&
            __atomic_load_n(&slot->sequence, __ATOMIC_ACQUIRE) != cursor->freed + 3)
            break;
    }
    if (cursor->freed >= cursor->answered)
        cursor->freed = cursor->served;
    __atomic_store_n(&ring->freed, cursor->freed, __ATOMIC_RELEASE);
}

/* Reading close behind a kernel that posts a stream takes each cache line away as it is being
 * filled.
 */
static void let_kernel_get_ahead(const carpool_ring *ring, uint64_t served) {
    for (instant until = clock_now() + HEAD_START;
         !is_posted(ring->slots, served + BATCH + LEAD) && clock_now() < until;)
        for (int i = 0; i < PAUSES; i++)
            relax();
}

static unsigned serve_ring(bridge *bridge, int index) {
    carpool_ring *ring = &bridge->memory->rings[index];
    struct cursor *cursor = &bridge->cursors[index];
    unsigned count = 0;
    if (cursor->unanswered >= STREAM && !bridge->card)
        let_kernel_get_ahead(ring, cursor->served);
    while (count < BATCH && is_posted(ring->slots, cursor->served)) {
        carpool_slot *slot = &ring->slots[cursor->served % CARPOOL_RING_SLOTS];
        bool replies = slot->flags & CARPOOL_WANTS_REPLY;
        unsigned run = put_words(ring->slots, cursor->served, BATCH - count);
        if (!run)
            execute(bridge, slot);
        run = run ?: 1;
        count += run;
        cursor->served += run;
        cursor->answered = replies ? cursor->served : cursor->answered;
        cursor->unanswered = replies ? 0 : cursor->unanswered + run;
        if (replies && world.networked &&
            (slot->kind == CARPOOL_ASK_QUIET || !is_neighbour(slot->pe) || bridge->card))
            proxy.owed[proxy.owed_count++] = slot;
        else if (replies)
            answer(slot);
    }
    cursor->unanswered = count ? cursor->unanswered : 0;
    if (cursor->served - cursor->freed >= BATCH)
        free_slots(ring, cursor);
    return count;
}

/* Under the lock. Gives how many requests there were. */
static unsigned serve(void) {
    unsigned count = 0;
    for (size_t i = 0; i < proxy.bridge_count; i++)
        for (int ring = 0; ring < RINGS; ring++)
            count += serve_ring(proxy.bridges[i], ring);
    if (proxy.owed_count)
        context_quiet("a kernel's quiet", proxy.ctx);
    for (size_t i = 0; i < proxy.owed_count; i++)
        answer(proxy.owed[i]);
    proxy.owed_count = 0;
    return count;
}

/* A kernel that has ended may have requests behind a slot that a running one has yet to fill. */
static uint64_t end_of_posted(const bridge *bridge, int index) {
    uint64_t end = bridge->cursors[index].served + CARPOOL_RING_SLOTS;
    while (end > bridge->cursors[index].served &&
           !is_posted(bridge->memory->rings[index].slots, end - 1))
        end--;
    return end;
}

static void serve_all_posted(void) {
    for (size_t i = 0; i < proxy.bridge_count; i++) {
        bridge *bridge = proxy.bridges[i];
        for (int ring = 0; ring < RINGS; ring++) {
            /* A pooled context's ring is quieted when it is returned. */
            uint64_t end = ring && !bridge->cursors[ring].served ? 0 : end_of_posted(bridge, ring);
            for (spin_wait wait = {0}; serve() || bridge->cursors[ring].served < end;
                 spin_wait_step(&wait))
                if (bridge->cursors[ring].served >= end)
                    break;
        }
    }
    context_quiet("shmem_quiet", proxy.ctx);
}

void kernels_quiet(void) {
    if (!atomic_load_explicit(&proxy.runs, memory_order_acquire) || !world.size ||
        (!atomic_load_explicit(&proxy.kernels, memory_order_acquire) &&
         atomic_load_explicit(&proxy.is_idle, memory_order_acquire)))
        return;
    atomic_fetch_add_explicit(&proxy.helpers, 1, memory_order_relaxed);
    pthread_mutex_lock(&proxy.lock);
    atomic_fetch_sub_explicit(&proxy.helpers, 1, memory_order_relaxed);
    serve_all_posted();
    pthread_mutex_unlock(&proxy.lock);
}

static bool has_work_coming(void) {
    return atomic_load_explicit(&proxy.kernels, memory_order_acquire) ||
           atomic_load_explicit(&proxy.has_card, memory_order_relaxed);
}

static void *run(void *unused) {
    uint32_t rung = 0;
    for (spin_wait wait = {0}; atomic_load_explicit(&proxy.runs, memory_order_acquire);) {
        uint32_t seen = bell_read(&proxy.bell);
        pthread_mutex_lock(&proxy.lock);
        bool was_last = !has_work_coming();
        unsigned worked = serve();
        if (was_last && !worked) {
            context_quiet("a kernel's put", proxy.ctx);
            atomic_store_explicit(&proxy.is_idle, true, memory_order_release);
        }
        pthread_mutex_unlock(&proxy.lock);
        while (atomic_load_explicit(&proxy.helpers, memory_order_relaxed))
            sched_yield();
        if (worked || seen != rung)
            wait = (struct spin_wait){0};
        else if (was_last)
            bell_wait(&proxy.bell, seen, NEVER);
        else
            spin_wait_step(&wait); /* which first sends the puts that have gathered */
        rung = seen;
    }
    return unused;
}

int proxy_add(bridge *bridge) {
    pthread_mutex_lock(&proxy.lock);
    int status = 0;
    if (!proxy.bridge_count && pshmem_ctx_create(0, &proxy.ctx))
        status = fail_no_memory();
    if (status == 0 && !proxy.bridge_count) {
        atomic_store_explicit(&proxy.runs, true, memory_order_release);
        status = thread_start_service(&proxy.thread, "carpool-proxy", run, NULL);
    }
    pshmem_ctx_session_start(proxy.ctx, SHMEM_CTX_SESSION_BATCH, NULL, 0);
    proxy.bridges[proxy.bridge_count++] = bridge;
    if (bridge->card)
        atomic_store_explicit(&proxy.has_card, true, memory_order_relaxed);
    atomic_store_explicit(&proxy.is_idle, false, memory_order_relaxed);
    pthread_mutex_unlock(&proxy.lock);
    bell_ring(&proxy.bell);
    return status;
}

/* The lock keeps the thread from calling itself idle just after a launch. */
int proxy_count_kernels(int change) {
    int before = atomic_fetch_add_explicit(&proxy.kernels, change, memory_order_acq_rel);
    if (before == 0) {
        pthread_mutex_lock(&proxy.lock);
        atomic_store_explicit(&proxy.is_idle, false, memory_order_relaxed);
        pthread_mutex_unlock(&proxy.lock);
        bell_ring(&proxy.bell);
    }
    return before;
}

void proxy_await_kernels(void) {
    for (spin_wait wait = {0}; atomic_load_explicit(&proxy.kernels, memory_order_acquire);)
        spin_wait_step(&wait);
}

void proxy_stop(void) {
    if (!atomic_exchange_explicit(&proxy.runs, false, memory_order_acq_rel))
        return;
    bell_ring(&proxy.bell);
    pthread_join(proxy.thread, NULL);
    proxy.bridge_count = 0;
    atomic_store_explicit(&proxy.has_card, false, memory_order_relaxed);
}
