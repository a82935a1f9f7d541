/* Puts, gets, signals and their order. */
#include "cases.h"
#include "types.h"

// clang-format off
// NOLINTBEGIN(bugprone-macro-parentheses): these take types
/* Each form writes its own element, and the ones between stay 0. */
#define TYPED(name, T, N) \
    static void name(void) { \
        static T there[16]; \
        static uint64_t signal; \
        T own[4] = {(T)(me + 1), (T)(me + 2), (T)(me + 3), (T)(me + 4)}, back[16] = {0}; \
        shmem##N##_p(there, own[0], right); \
        shmem_ctx##N##_put(SHMEM_CTX_DEFAULT, there + 1, own + 1, 1, right); \
        shmem##N##_put_nbi(there + 2, own + 2, 1, right); \
        shmem##N##_iput(there + 4, own, 2, 3, 2, right); \
        shmem##N##_ibput(there + 8, own, 3, 2, 2, 2, right); \
        shmem##N##_put_signal(there + 14, own, 1, &signal, 5, SHMEM_SIGNAL_ADD, right); \
        shmem_put_signal_nbi(there + 15, own + 3, 1, &signal, 2, SHMEM_SIGNAL_ADD, right); \
        shmem_barrier_all(); \
        static const int wanted[16] = {1, 2, 3, 0, 1, 0, 4, 0, 1, 2, 0, 3, 4, 0, 1, 4}; \
        EACH(i, 16) \
            CHECK(there[i] == (T)(wanted[i] ? left + wanted[i] : 0)); \
        CHECK(shmem_signal_fetch(&signal) == 7); \
        back[0] = shmem_g(SHMEM_CTX_DEFAULT, there, right); \
        shmem##N##_get(back + 1, there + 1, 1, right); \
        shmem_get_nbi(back + 2, there + 2, 1, right); \
        shmem_iget(back + 4, there + 4, 2, 2, 2, right); \
        shmem_ctx##N##_ibget(SHMEM_CTX_DEFAULT, back + 8, there + 8, 3, 3, 2, 3, right); \
        shmem_quiet(); \
        EACH(i, 16) \
            CHECK(back[i] == (T)(wanted[i] ? me + wanted[i] : 0)); \
    }

#define SIZED(bits) \
    static void sized_##bits(void) { \
        enum { WIDTH = (bits) / 8 }; \
        static char there[8][WIDTH]; \
        static uint64_t signal; \
        char own[2][WIDTH], back[8][WIDTH] = {{0}}; \
        memset(own, me + 1, sizeof own); \
        shmem_put##bits(there[0], own, 1, right); \
        shmem_iput##bits(there[1], own, 2, 1, 2, right); \
        shmem_ibput##bits(there[4], own, 2, 2, 2, 1, right); \
        shmem_put##bits##_signal(there[6], own, 1, &signal, 1, SHMEM_SIGNAL_SET, right); \
        shmem_barrier_all(); \
        shmem_get##bits(back[0], there[0], 3, right); \
        shmem_iget##bits(back[3], there[3], 1, 1, 2, right); \
        shmem_ibget##bits(back[5], there[5], 3, 3, 3, 1, right); \
        EACH(i, sizeof back) \
            CHECK(back[i / WIDTH][i % WIDTH] == (i / WIDTH % 5 == 2 ? 0 : me + 1)); \
    }
// NOLINTEND(bugprone-macro-parentheses)

DEFINE_EACH(RMA_TYPES, TYPED)
SIZED(8) SIZED(16) SIZED(32) SIZED(64) SIZED(128)

CASE(rma, every_type_and_size) {
    CALL_EACH(RMA_TYPES, TYPED)
    sized_8(), sized_16(), sized_32(), sized_64(), sized_128();
}
// clang-format on

static void fill(char *bytes, size_t length, unsigned seed) {
    for (size_t i = 0; i < length; i++)
        bytes[i] = (char)(next_random(&seed) | 1);
}

CASE(rma, any_length_and_alignment_on_the_heap_and_in_globals) {
    enum {
        ROOM = 1200000
    };
    static char global[ROOM];
    static const size_t lengths[] = {0, 1, 3, 7, 8, 9, 63, 65, 4096, 4097, 33000, ROOM - 16};
    char *heap = shmem_calloc(ROOM, 1), *own = private_memory(ROOM), *back = private_memory(ROOM);
    EACH(round, 2 * sizeof lengths / sizeof *lengths) {
        size_t length = lengths[round / 2];
        char *there = (round % 2 ? heap : global) + 1 + round % 7;
        fill(own, length, me + round);
        shmem_putmem(there, own, length, right);
        memset(own, 0, length); /* it is ours again */
        shmem_barrier_all();
        fill(own, length, left + round);
        CHECK(memcmp(there, own, length) == 0 && !there[-1] && !there[length]);
        fill(own, length, me + round);
        shmem_getmem(back + 3, there, length, right);
        CHECK(memcmp(back + 3, own, length) == 0);
        shmem_barrier_all();
        memset(there, 0, length);
        shmem_barrier_all();
    }
    free(own);
    free(back);
    shmem_free(heap);
}

CASE(rma, long_and_backward_strides) {
    enum {
        COUNT = 3000
    };
    static long there[4 * COUNT], own[4 * COUNT], back[4 * COUNT];
    EACH(i, 4 * COUNT)
        own[i] = me * 100000 + i;
    shmem_long_iput(there + 3L * (COUNT - 1), own, -3, 2, COUNT, right);
    shmem_barrier_all();
    EACH(i, 3 * COUNT)
        CHECK(there[i] == (i % 3 ? 0 : left * 100000 + 2 * (COUNT - 1 - i / 3)));
    shmem_long_ibget(back, own, 11, 13, 10, 700, right);
    EACH(i, 11 * 700)
        CHECK(back[i] == (i % 11 == 10 ? 0 : right * 100000 + i / 11 * 13 + i % 11));
}

CASE(rma, constants_can_be_read) {
    static const int table[] = {4, 5, 6};
    CHECK(shmem_int_g(table + 2, right) == 6);
}

/* Large and small puts take different connections. */
CASE(rma, a_fence_or_a_signal_follows_puts_of_every_size) {
    enum {
        MOST = 40000
    };
    static int data[MOST], own[MOST];
    static uint64_t ready, taken;
    unsigned seed = 1;
    for (int round = 1; round <= 60; round++) {
        size_t count = round % 3 ? next_random(&seed) % 2000 + 1 : MOST;
        EACH(i, count)
            own[i] = round;
        if (round % 2) {
            own[count - 1] = 0;
            shmem_int_put_nbi(data, own, count, right);
            shmem_fence();
            EACH(i, 20)
                shmem_int_p(data + count - 1, -round, right);
            shmem_fence();
            shmem_int_p(data + count - 1, round, right);
            shmem_fence();
            shmem_signal_set(&ready, round, right);
        } else {
            shmem_int_put_signal_nbi(data, own, count, &ready, 1, SHMEM_SIGNAL_ADD, right);
        }
        CHECK(shmem_signal_wait_until(&ready, SHMEM_CMP_GE, round) == (uint64_t)round);
        CHECK(data[count - 1] == round && data[0] == round);
        shmem_signal_add(SHMEM_CTX_DEFAULT, &taken, 1, left);
        shmem_signal_wait_until(&taken, SHMEM_CMP_EQ, round);
        shmem_pe_quiet(&right, 1);
    }
}

/* Neither side calls the library while the puts arrive. */
CASE(rma, a_burst_of_puts_arrives_by_itself) {
    enum {
        COUNT = 5000
    };
    static long there[COUNT];
    shmem_ctx_t ctx = SHMEM_CTX_INVALID;
    CHECK(shmem_ctx_create(SHMEM_CTX_PRIVATE, &ctx) == 0);
    shmem_ctx_session_config_t config = {COUNT};
    shmem_ctx_session_start(ctx, SHMEM_CTX_SESSION_BATCH, &config, SHMEM_CTX_SESSION_TOTAL_OPS);
    EACH(i, COUNT)
        shmem_p(i % 2 ? ctx : SHMEM_CTX_DEFAULT, there + i, i + 1L, right);
    EACH(i, COUNT)
        while (__atomic_load_n(there + i, __ATOMIC_ACQUIRE) != i + 1)
            usleep(100);
    shmem_ctx_session_stop(ctx);
    shmem_ctx_destroy(ctx);
}

CASE(rma, quiet_completes_for_a_third_pe) {
    enum {
        COUNT = 100000
    };
    static int data[COUNT], own[COUNT], told;
    own[COUNT - 1] = me + 1;
    shmem_int_put_nbi(data, own, COUNT, right);
    shmem_ctx_pe_quiet(SHMEM_CTX_DEFAULT, &right, 1);
    shmem_int_atomic_set(&told, 1, left);
    shmem_int_wait_until(&told, SHMEM_CMP_EQ, 1);
    CHECK(shmem_int_g(data + COUNT - 1, (right + 1) % size) == right + 1);
}

/* Many waits in a row make the engine's thread leave the sockets to the waiter. */
CASE(rma, a_pe_that_stops_waiting_is_still_served) {
    static long asked, done;
    asked = me;
    for (long round = 1; round <= 3; round++) {
        EACH(i, 100)
            shmem_barrier_all();
        if (me == size - 1)
            EACH(pe, size) {
                CHECK(shmem_long_g(&asked, pe) == pe);
                shmem_long_p(&done, round, pe);
            }
        while (__atomic_load_n(&done, __ATOMIC_ACQUIRE) != round)
            usleep(100);
    }
}
