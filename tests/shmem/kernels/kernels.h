/* Kernels that check themselves, in what OpenCL C, CUDA and C have in common. The language supplies
 * KERNEL, GLOBAL, ALL() for a routine that the work-group calls together, ITEM, ITEMS and MEET().
 *
 * Each runs as one work-group on every PE. `words` is symmetric, and zero. `plain` is not
 * symmetric, and its first word is given the line of a check that fails. */

#define WORDS 32768
#define EXPECT(condition)                                                                          \
    do {                                                                                           \
        if (!(condition))                                                                          \
            plain[0] = __LINE__;                                                                   \
    } while (0)
#define CASE_OF_KERNEL(name)                                                                       \
    KERNEL void name(shmem_ctx_t ctx, GLOBAL long *words, GLOBAL long *plain, shmem_team_t team)
#define AROUND                                                                                     \
    const int me = shmemx_ctx_my_pe(ctx), size = shmemx_ctx_n_pes(ctx);                            \
    const int right = (me + 1) % size, left = (me + size - 1) % size;                              \
    (void)team, (void)right, (void)left

/* Many more puts than a ring holds. */
CASE_OF_KERNEL(items_put_and_get) {
    AROUND;
    GLOBAL char *bytes = (GLOBAL char *)(words + 9000) + 3;
    GLOBAL float *reals = (GLOBAL float *)(words + 10000);
    short own[3] = {(short)-me, 2, 3}, back[3] = {0, 0, 0};
    for (long i = ITEM; i < 5000; i += ITEMS)
        shmem_ctx_long_p(ctx, words + i, me * 10000L + i, right);
    shmem_ctx_char_p(ctx, bytes + ITEM, (char)(ITEM + 1), right);
    shmem_ctx_float_p(ctx, reals + ITEM, (float)me + 0.5F, right);
    shmem_ctx_short_put(ctx, (GLOBAL short *)(words + 11000 + ITEM), own, 3, right);
    ALL(shmemx_ctx_barrier_all)(ctx);
    for (long i = ITEM; i < 5000; i += ITEMS)
        EXPECT(words[i] == left * 10000L + i);
    EXPECT(bytes[ITEM] == (char)(ITEM + 1) && !bytes[-1] && !bytes[ITEMS]);
    EXPECT(shmem_ctx_float_g(ctx, reals + ITEM, right) == (float)me + 0.5F);
    shmem_ctx_short_get(ctx, back, (GLOBAL short *)(words + 11000 + ITEM), 3, right);
    EXPECT(back[0] == -me && back[2] == 3);
    shmem_ctx_long_get_nbi(ctx, plain + 1 + 20L * ITEM, words + ITEM, 20, right);
    shmem_ctx_quiet(ctx);
    EXPECT(plain[20L * ITEM + 20] == me * 10000L + ITEM + 19);
}

CASE_OF_KERNEL(groups_put_and_signal) {
    AROUND;
    GLOBAL uint64_t *ready = (GLOBAL uint64_t *)words, *taken = ready + 1;
    GLOBAL char *there = (GLOBAL char *)(words + 2), *own = (GLOBAL char *)(plain + 1);
    for (unsigned round = 1; round <= 24; round++) {
        unsigned length = round % 3 ? round * round : 100000 + 4 * round, skew = round % 4 * 4 / 3;
        for (unsigned i = ITEM; i < length; i += ITEMS)
            own[i] = (char)(round + i + (unsigned)me);
        ALL(shmemx_ctx_putmem_signal)
        (ctx, there + skew, own, length, ready, 1, SHMEM_SIGNAL_ADD, right);
        ALL(shmemx_ctx_signal_wait_until)(ctx, ready, SHMEM_CMP_EQ, round);
        for (unsigned i = ITEM; i < length; i += ITEMS)
            EXPECT(there[skew + i] == (char)(round + i + (unsigned)left));
        ALL(shmemx_ctx_getmem)(ctx, own, there + skew, length, me);
        EXPECT(own[length - 1] == (char)(round + length - 1 + (unsigned)left));
        ALL(shmemx_ctx_fence)(ctx);
        if (ITEM == 0)
            shmem_ctx_signal_set(ctx, taken, round, left);
        ALL(shmemx_ctx_uint64_wait_until)(ctx, taken, SHMEM_CMP_GE, round);
    }
}

CASE_OF_KERNEL(atomics_and_tests) {
    AROUND;
    GLOBAL unsigned *narrow = (GLOBAL unsigned *)(words + 8 + ITEM);
    GLOBAL double *real = (GLOBAL double *)(words + 1000 + ITEM);
    long tickets = 0, old = 0, all = 20L * size * ITEMS;
    for (int i = 0; i < 20; i++)
        tickets += shmem_ctx_long_atomic_fetch_inc(ctx, words, 0);
    shmem_ctx_long_atomic_add(ctx, words + 1, tickets, 0);
    shmem_ctx_uint_atomic_or(ctx, narrow, 12, right);
    shmem_ctx_fence(ctx);
    EXPECT(shmem_ctx_uint_atomic_fetch_xor(ctx, narrow, 5, right) == 12);
    EXPECT(shmem_ctx_uint_atomic_fetch_and(ctx, narrow, 3, right) == 9);
    EXPECT(shmem_ctx_uint_atomic_compare_swap(ctx, narrow, 2, 7, right) == 1);
    EXPECT(shmem_ctx_uint_atomic_compare_swap(ctx, narrow, 1, ~0U, right) == 1);
    EXPECT(shmem_ctx_double_atomic_swap(ctx, real, 1.5, right) == 0);
    EXPECT(shmem_ctx_double_atomic_fetch(ctx, real, right) == 1.5);
    ALL(shmemx_ctx_barrier_all)(ctx);
    shmem_ctx_long_atomic_fetch_nbi(ctx, &old, words + 1, 0);
    shmem_ctx_quiet(ctx);
    EXPECT(old == all * (all - 1) / 2 && narrow[0] == ~0U && narrow[1] == 0);
    GLOBAL int *pair = (GLOBAL int *)narrow;
    GLOBAL size_t *found = (GLOBAL size_t *)plain + 2 + 2L * ITEM;
    EXPECT(shmemx_ctx_uint_test(ctx, narrow, SHMEM_CMP_GT, 1));
    EXPECT(shmemx_ctx_int_test(ctx, pair, SHMEM_CMP_LT, 0));
    EXPECT(!shmemx_ctx_int_test_all(ctx, pair, 2, 0, SHMEM_CMP_LT, 0));
    EXPECT(shmemx_ctx_int_test_any(ctx, pair, 2, 0, SHMEM_CMP_GT, 0) == SIZE_MAX);
    EXPECT(shmemx_ctx_int_wait_until_any(ctx, pair, 2, 0, SHMEM_CMP_EQ, 0) == 1);
    EXPECT(shmemx_ctx_int_wait_until_some_vector(ctx, pair, 2, found, pair, SHMEM_CMP_EQ, pair) ==
           1);
    EXPECT(found[0] == 1);
}

/* `team` has the PEs in reverse. Nothing else synchronises. */
CASE_OF_KERNEL(exchanges) {
    const long rank = shmemx_ctx_team_my_pe(ctx, team), size = shmemx_ctx_team_n_pes(ctx, team);
    GLOBAL long *source = words, *dest = words + 8000;
    EXPECT(rank == size - 1 - shmemx_ctx_my_pe(ctx));
    for (long count = 1; count < 1000; count *= 30) {
        for (long i = ITEM; i < count * size; i += ITEMS)
            source[i] = 1000 * rank + i + count;
        ALL(shmemx_ctx_long_broadcast)(ctx, team, dest, source, count, (int)size - 1);
        EXPECT(dest[count - 1] == 1000 * (size - 1) + 2 * count - 1);
        ALL(shmemx_ctx_long_fcollect)(ctx, team, dest, source, count);
        for (long i = ITEM; i < count * size; i += ITEMS)
            EXPECT(dest[i] == i / count * 1000 + i % count + count);
        ALL(shmemx_ctx_long_collect)(ctx, team, dest, source, rank % 2 ? 0 : count);
        for (long i = ITEM; i < count * ((size + 1) / 2); i += ITEMS)
            EXPECT(dest[i] == i / count * 2000 + i % count + count);
        ALL(shmemx_ctx_long_alltoall)(ctx, team, dest, source, count);
        for (long i = ITEM; i < count * size; i += ITEMS)
            EXPECT(dest[i] == i / count * 1000 + (rank + 1) * count + i % count);
    }
}

CASE_OF_KERNEL(reductions) {
    AROUND;
    GLOBAL float *reals = (GLOBAL float *)words;
    GLOBAL short *shorts = (GLOBAL short *)(words + 4000);
    for (int i = (int)ITEM; i < 3001; i += (int)ITEMS)
        reals[i] = (float)(i + me);
    ALL(shmemx_ctx_float_sum_reduce)(ctx, team, reals, reals, 3001);
    for (int i = (int)ITEM; i < 3001; i += (int)ITEMS)
        EXPECT(2 * reals[i] == (float)(size * (2 * i + size - 1)));
    if (ITEM == 0) {
        shorts[0] = (short)(1 - me);
        shmemx_ctx_short_min_reduce(ctx, SHMEM_TEAM_WORLD, shorts + 1, shorts, 1);
        words[5000] = 1L << me;
        shmemx_ctx_int64_or_reduce(ctx, SHMEM_TEAM_SHARED, words + 5001, words + 5000, 1);
        EXPECT(shorts[1] == 2 - size && !shorts[2] && (words[5001] >> me & 1));
        for (int pe = 0; pe < size; pe++)
            words[5001] = pe < shmemx_ctx_team_n_pes(ctx, SHMEM_TEAM_SHARED)
                              ? words[5001] & (words[5001] - 1)
                              : words[5001];
        EXPECT(!words[5001]);
    }
}

/* Every item tries for a context, twice over. There are more items than contexts. */
CASE_OF_KERNEL(contexts) {
    AROUND;
    for (int round = 1; round <= 2; round++) {
        shmem_ctx_t own = SHMEM_CTX_INVALID;
        int failed = round == 1 ? shmemx_ctx_create(ctx, 0, &own)
                                : shmemx_ctx_team_create_ctx(ctx, team, 0, &own);
        EXPECT(!failed == (own != SHMEM_CTX_INVALID));
        MEET();
        if (!failed) {
            shmem_ctx_long_atomic_inc(own, words + round, round == 1 ? right : size - 1 - right);
            shmem_ctx_destroy(own);
        }
        ALL(shmemx_ctx_sync_all)(ctx);
        EXPECT(words[round] == 16);
    }
    MEET();
    if (ITEM == 0) { /* syncs on two rings, of which the second is kept busy */
        shmem_ctx_t own = SHMEM_CTX_INVALID;
        shmem_ctx_quiet(own);
        EXPECT(!shmemx_ctx_create(ctx, 0, &own));
        for (int round = 0; round < 20; round++) {
            for (int i = 0; i < 200; i++)
                shmem_ctx_long_p(own, words + 9, i, me);
            shmemx_ctx_sync_all(round % 2 ? ctx : own);
        }
        shmem_ctx_destroy(own);
    }
}

/* The host adds to PE 0's first word meanwhile, and then sets the second. */
CASE_OF_KERNEL(beside_the_host) {
    for (int i = 0; i < 50; i++)
        shmem_ctx_long_atomic_inc(ctx, words, 0);
    ALL(shmemx_ctx_long_wait_until)(ctx, words + 1, SHMEM_CMP_EQ, 1);
    EXPECT(team != SHMEM_TEAM_INVALID);
}

#define KERNELS(X)                                                                                 \
    X(items_put_and_get)                                                                           \
    X(groups_put_and_signal)                                                                       \
    X(atomics_and_tests) X(exchanges) X(reductions) X(contexts) X(beside_the_host)
