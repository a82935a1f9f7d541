/* Atomics, waits, tests and locks. */
#include "cases.h"
#include "types.h"

// clang-format off
// NOLINTBEGIN(bugprone-macro-parentheses): these take types
/* The word's neighbours show a wrong width. */
#define STANDARD(name, T, N) \
    static void name(void) { \
        static T words[3] = {7, (T)-2, 7}; \
        T *word = words + 1, old[4] = {9, 9, 9, 9}; \
        CHECK(shmem##N##_atomic_fetch_add(word, 3, right) == (T)-2); \
        CHECK(shmem_atomic_fetch_inc(SHMEM_CTX_DEFAULT, word, right) == 1); \
        shmem_ctx##N##_atomic_add(SHMEM_CTX_DEFAULT, word, 10, right); \
        shmem_atomic_inc(word, right); \
        shmem_quiet(); \
        CHECK(shmem##N##_atomic_compare_swap(word, 12, 50, right) == 13); \
        CHECK(shmem_atomic_compare_swap(word, (T)13, (T)-20, right) == 13); \
        shmem##N##_atomic_fetch_add_nbi(old, word, 1, right); \
        shmem_fence(); \
        shmem_atomic_fetch_inc_nbi(old + 1, word, right); \
        shmem_fence(); \
        shmem##N##_atomic_compare_swap_nbi(old + 2, word, (T)-18, 4, right); \
        shmem_barrier_all(); \
        CHECK(old[0] == (T)-20 && old[1] == (T)-19 && old[2] == (T)-18 && old[3] == 9); \
        CHECK(words[0] == 7 && words[1] == 4 && words[2] == 7); \
    }

#define EXTENDED(name, T, N) \
    static void name(void) { \
        static T words[2] = {(T)1.5, 7}; \
        T old[2] = {0}; \
        CHECK(shmem##N##_atomic_swap(words, (T)2.25, right) == (T)1.5); \
        CHECK(shmem_atomic_fetch(words, right) == (T)2.25); \
        shmem##N##_atomic_set(words, (T)3.5, right); \
        shmem_quiet(); \
        shmem##N##_atomic_fetch_nbi(old, words, right); \
        shmem_quiet(); \
        shmem_atomic_swap_nbi(SHMEM_CTX_DEFAULT, old + 1, words, (T)4.75, right); \
        shmem_barrier_all(); \
        CHECK(old[0] == (T)3.5 && old[1] == (T)3.5 && words[0] == (T)4.75 && words[1] == 7); \
    }

#define BITWISE_STEPS(N, op, start, a, b, c, after_a, after_b, after_c) \
    shmem##N##_atomic_set(&word, start, right); \
    shmem_fence(); \
    shmem##N##_atomic_##op(&word, a, right); \
    shmem_fence(); \
    CHECK(shmem_atomic_fetch_##op(&word, b, right) == (after_a)); \
    shmem##N##_atomic_fetch_##op##_nbi(&old, &word, c, right); \
    shmem_quiet(); \
    CHECK(old == (after_b) && shmem_atomic_fetch(&word, right) == (after_c));

#define BITWISE(name, T, N) \
    static void name(void) { \
        static T word; \
        T old = 0; \
        BITWISE_STEPS(N, and, 15, 30, 13, 7, 14, 12, 4) \
        BITWISE_STEPS(N, or, 1, 3, 6, 12, 3, 7, 15) \
        BITWISE_STEPS(N, xor, 1, 3, 6, 12, 2, 4, 8) \
    }

/* (T)-1 is below 1 only if T is signed. */
#define WAITS(name, T, N) \
    static void name(void) { \
        static T words[4] = {(T)-1, 1, 2, 0}; \
        const T values[] = {(T)-1, 0, 2, 0}; \
        const int skip_third[] = {0, 0, 1, 0}, skip_all[] = {1, 1, 1, 1}; \
        size_t found[4] = {0}; \
        CHECK(shmem##N##_test(words, SHMEM_CMP_LT, 1) == !((T)-1 > 0)); \
        CHECK(!shmem_test_all(words + 1, 3, NULL, SHMEM_CMP_GT, 0)); \
        CHECK(shmem##N##_test_all(words, 4, skip_all, SHMEM_CMP_EQ, 9)); \
        CHECK(shmem##N##_test_any(words, 4, NULL, SHMEM_CMP_EQ, 2) == 2); \
        CHECK(shmem_test_any(words, 4, skip_third, SHMEM_CMP_EQ, 2) == SIZE_MAX); \
        CHECK(shmem##N##_test_some_vector(words, 4, found, skip_third, SHMEM_CMP_EQ, values) == 2); \
        CHECK(found[0] + found[1] == 3 && !found[0] != !found[1]); \
        CHECK(shmem##N##_test_all_vector(words, 4, NULL, SHMEM_CMP_GE, values)); \
        CHECK(shmem_test_any_vector(words, 4, NULL, SHMEM_CMP_NE, values) == 1); \
        CHECK(shmem##N##_test_some(words + 1, 3, found, NULL, SHMEM_CMP_LE, 1) == 2); \
        CHECK(shmem_wait_until_any(words, 4, skip_all, SHMEM_CMP_EQ, 9) == SIZE_MAX); \
        CHECK(shmem##N##_wait_until_some(words, 0, found, NULL, SHMEM_CMP_EQ, 9) == 0); \
        shmem_barrier_all(); \
        if (me) /* so the flag goes round the ring */ \
            shmem_wait_until(words + 3, SHMEM_CMP_NE, 0); \
        CHECK(words[3] == (me ? 5 : 0)); \
        shmem##N##_p(words + 3, 5, right); \
        CHECK(shmem##N##_wait_until_any(words, 4, NULL, SHMEM_CMP_EQ, 5) == 3); \
        CHECK(shmem_wait_until_some_vector(words, 4, found, NULL, SHMEM_CMP_GT, values) == 2); \
        CHECK(shmem##N##_wait_until_any_vector(words + 2, 2, NULL, SHMEM_CMP_GT, values + 2) == 1); \
        shmem##N##_wait_until_all(words, 4, NULL, SHMEM_CMP_NE, 0); \
        shmem_wait_until_all_vector(words, 4, NULL, SHMEM_CMP_GE, values); \
    }
// NOLINTEND(bugprone-macro-parentheses)

DEFINE_EACH(AMO_TYPES, STANDARD)
DEFINE_EACH(EXTENDED_TYPES, EXTENDED)
DEFINE_EACH(BITWISE_TYPES, BITWISE)
DEFINE_EACH(WAIT_TYPES, WAITS)

CASE(atomics, every_operation_on_every_type) {
    CALL_EACH(AMO_TYPES, STANDARD)
    CALL_EACH(EXTENDED_TYPES, EXTENDED)
    CALL_EACH(BITWISE_TYPES, BITWISE)
}

CASE(atomics, every_wait_and_test_on_every_type) {
    CALL_EACH(WAIT_TYPES, WAITS)
} // clang-format on

CASE(atomics, any_gives_every_element_in_the_end) {
    static int words[6];
    unsigned given = 0;
    EACH(i, 500)
        given |= 1U << shmem_int_test_any(words, 6, NULL, SHMEM_CMP_EQ, 0);
    CHECK(given == 63);
}

/* PE 0 uses the processor's own, and the others whatever route they have. */
CASE(atomics, routes_that_mix_on_one_word_lose_nothing) {
    enum {
        ROUNDS = 400
    };
    static long word, sum, tickets;
    EACH(i, ROUNDS) {
        tickets += me ? shmem_long_atomic_fetch_inc(&word, 0)
                      : __atomic_fetch_add(&word, 1, __ATOMIC_RELAXED);
        if (me == 0)
            usleep(10);
    }
    shmem_long_sum_reduce(SHMEM_TEAM_WORLD, &sum, &tickets, 1);
    CHECK(sum == (long)size * ROUNDS * (size * ROUNDS - 1) / 2);
}

/* The target makes no call until the others are done. */
CASE(atomics, they_finish_while_the_target_spins_or_sleeps) {
    static long global;
    long *heap = shmem_calloc(1, sizeof *heap), wanted = 0;
    EACH(sleeps, 2) {
        wanted += 20L * (size - 1);
        while (me == 0 && (__atomic_load_n(&global, __ATOMIC_ACQUIRE) < wanted ||
                           __atomic_load_n(heap, __ATOMIC_ACQUIRE) < wanted))
            if (sleeps)
                usleep(5000);
        EACH(i, me ? 20 : 0)
            CHECK(shmem_long_atomic_fetch_inc(&global, 0) < wanted &&
                  shmem_long_atomic_fetch_inc(heap, 0) < wanted);
        shmem_barrier_all();
    }
    shmem_free(heap);
}

CASE(atomics, a_lock_excludes_and_completes) {
    enum {
        ROUNDS = 40
    };
    static long lock, counter;
    EACH(i, ROUNDS) {
        if (i % 4)
            shmem_set_lock(&lock);
        else
            while (shmem_test_lock(&lock))
                continue;
        shmem_long_p(&counter, shmem_long_g(&counter, size - 1) + 1, size - 1);
        shmem_clear_lock(&lock);
    }
    shmem_barrier_all();
    CHECK(shmem_long_g(&counter, size - 1) == (long)ROUNDS * size && lock == 0);
    shmem_barrier_all();
    CHECK(me || shmem_test_lock(&lock) == 0);
    shmem_barrier_all();
    CHECK(!me || shmem_test_lock(&lock) == 1);
    shmem_barrier_all();
    if (me == 0)
        shmem_clear_lock(&lock);
}

CASE(atomics, deprecated_names) {
    static long word;
    static float real;
    static short flag;
    CHECK(_my_pe() == me && _num_pes() == size);
    shmem_long_set(&word, 5, right);
    shmem_fence();
    shmem_long_inc(&word, right);
    shmem_add(&word, 2L, right);
    shmem_quiet();
    CHECK(shmem_long_finc(&word, right) == 8 && shmem_long_fadd(&word, 2, right) == 9);
    CHECK(shmem_long_cswap(&word, 11, 3, right) == 11 && (shmem_swap)(&word, 4, right) == 3);
    CHECK(shmem_float_swap(&real, 0.5F, right) == 0 && shmem_fetch(&real, right) == 0.5F);
    shmem_short_p(&flag, 1, right);
    shmem_short_wait(&flag, 0);
    shmem_wait(&word, 0);
    (shmem_wait_until)(&word, _SHMEM_CMP_EQ, 4);
    shmem_udcflush();
}

/* Updates travel together, and a large put takes another connection. */
CASE(atomics, a_burst_keeps_its_order_with_fences_and_signals) {
    enum {
        CELLS = 20000,
        UPDATES = 1500
    };
    static long cells[CELLS], own[CELLS];
    static uint64_t ready, taken;
    for (long round = 1; round <= 12; round++) {
        EACH(i, CELLS)
            own[i] = round;
        if (round % 2)
            shmem_ctx_session_start(SHMEM_CTX_DEFAULT, SHMEM_CTX_SESSION_BATCH, NULL, 0);
        EACH(i, UPDATES)
            shmem_long_atomic_set(cells + i, -1, right);
        shmem_fence();
        shmem_long_put_nbi(cells, own, CELLS, right);
        shmem_fence();
        EACH(i, UPDATES)
            shmem_long_atomic_add(cells + CELLS - 1 - i % 500, i / 500, right);
        shmem_fence();
        shmem_signal_set(&ready, round, right);
        shmem_signal_wait_until(&ready, SHMEM_CMP_EQ, round);
        EACH(i, CELLS)
            CHECK(cells[i] == round + (i >= CELLS - 500 ? 3 : 0));
        shmem_signal_set(&taken, round, left);
        shmem_signal_wait_until(&taken, SHMEM_CMP_EQ, round);
        shmem_ctx_session_stop(SHMEM_CTX_DEFAULT);
    }
}
