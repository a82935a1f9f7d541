/* Teams, contexts and threads. */
#include "cases.h"

#include <pthread.h>

#define WORLD SHMEM_TEAM_WORLD

CASE(teams, strided_teams_number_their_pes) {
    static int from;
    shmem_team_t backward = SHMEM_TEAM_INVALID, even = WORLD, got = WORLD;
    shmem_team_config_t config = {3};
    shmem_ctx_t ctx = SHMEM_CTX_DEFAULT;
    CHECK(!shmem_team_split_strided(WORLD, size - 1, -1, size, &config, SHMEM_TEAM_NUM_CONTEXTS,
                                    &backward));
    CHECK(!shmem_team_split_strided(backward, 0, 2, (size + 1) / 2, &config, 0, &even));
    int rank = size - 1 - me;
    CHECK(shmem_team_my_pe(backward) == rank && shmem_team_n_pes(backward) == size);
    CHECK(shmem_team_my_pe(even) == (rank % 2 ? -1 : rank / 2));
    EACH(pe, size)
        CHECK(shmem_team_translate_pe(WORLD, size - 1 - pe, even) ==
              (pe % 2 || rank % 2 ? -1 : pe / 2));
    CHECK(shmem_team_translate_pe(backward, size, WORLD) == -1);
    CHECK(shmem_team_get_config(even, SHMEM_TEAM_NUM_CONTEXTS, &config) == rank % 2);
    CHECK(config.num_contexts == (rank % 2 ? 3 : 0) && !shmem_team_get_config(WORLD, 0, NULL));
    CHECK(!shmem_team_get_config(backward, SHMEM_TEAM_NUM_CONTEXTS, &config));
    CHECK(config.num_contexts == 3);
    CHECK(shmem_team_ptr(backward, &from, 0) == shmem_ptr(&from, size - 1));
    CHECK(!shmem_team_ptr(SHMEM_TEAM_INVALID, &from, 0));
    CHECK(!shmem_team_create_ctx(backward, 0, &ctx) && !shmem_ctx_get_team(ctx, &got));
    CHECK(got == backward);
    shmem_ctx_int_p(ctx, &from, me, me);
    shmem_team_destroy(even);
    shmem_team_destroy(backward); /* which completes the context */
    CHECK(from == rank);
}

CASE(teams, bad_splits_fail_on_every_pe) {
    const int triplets[][3] = {{0, 1, 0}, {-1, 1, 1}, {0, 1, size + 1}, {0, -1, 2}, {0, 0, 2}};
    shmem_team_t team = WORLD, other = WORLD;
    shmem_ctx_t ctx = SHMEM_CTX_DEFAULT;
    EACH(i, 5) {
        const int *it = triplets[i];
        CHECK(shmem_team_split_strided(WORLD, it[0], it[1], it[2], NULL, 0, &team) && !team);
    }
    CHECK(shmem_team_split_strided(SHMEM_TEAM_INVALID, 0, 1, 1, NULL, 0, &team));
    CHECK(shmem_team_split_2d(WORLD, 0, NULL, 0, &team, NULL, 0, &other) && !other);
    CHECK(shmem_team_create_ctx(SHMEM_TEAM_INVALID, 0, &ctx) && ctx == SHMEM_CTX_INVALID);
    CHECK(shmem_ctx_get_team(ctx, &team) && shmem_team_n_pes(team) == -1);
    shmem_ctx_quiet(ctx);
    shmem_ctx_fence(ctx);
    shmem_ctx_destroy(ctx);
    CHECK(!shmem_team_split_strided(WORLD, size - 1, 0, 1, NULL, 0, &team));
    CHECK(shmem_team_n_pes(team) == (me == size - 1 ? 1 : -1));
    shmem_team_destroy(team);
}

CASE(teams, a_grid_may_have_a_short_row) {
    shmem_team_t row = SHMEM_TEAM_INVALID, column = SHMEM_TEAM_INVALID;
    CHECK(!shmem_team_split_2d(WORLD, 3, NULL, 0, &row, NULL, 0, &column));
    CHECK(shmem_team_my_pe(row) == me % 3 && shmem_team_my_pe(column) == me / 3);
    CHECK(shmem_team_n_pes(row) == (me / 3 < size / 3 ? 3 : size % 3));
    CHECK(shmem_team_n_pes(column) == size / 3 + (me % 3 < size % 3));
    shmem_team_destroy(row);
    shmem_team_destroy(column);
}

CASE(teams, the_shared_team_is_the_pes_with_pointers) {
    static int global;
    int *heap = shmem_malloc(sizeof *heap);
    global = *heap = me;
    shmem_barrier_all();
    EACH(pe, size) {
        const int *to_heap = shmem_ptr(heap, pe), *to_global = shmem_ptr(&global, pe);
        CHECK((shmem_team_translate_pe(WORLD, pe, SHMEM_TEAM_SHARED) >= 0) == is_mapped(pe));
        CHECK(is_mapped(pe) ? *to_heap == pe && *to_global == pe : !to_heap && !to_global);
        CHECK(shmem_addr_accessible(heap, pe) && shmem_addr_accessible(&global, pe));
        CHECK(shmem_pe_accessible(pe) && !shmem_addr_accessible(&pe, pe) && !shmem_ptr(&pe, pe));
    }
    CHECK(!shmem_pe_accessible(size) && !shmem_pe_accessible(-1));
    shmem_free(heap);
}

CASE(limits, teams_run_out_and_come_back) {
    shmem_team_t teams[256];
    EACH(round, 2) {
        int count = 0;
        while (!shmem_team_split_strided(WORLD, 0, 1, size, NULL, 0, &teams[count]))
            shmem_sync(teams[count++]);
        CHECK(count == 254);
        while (count)
            shmem_team_destroy(teams[--count]);
    }
}

enum {
    THREADS = 3,
    ROUNDS = 100
};

static shmem_team_t thread_teams[THREADS];
static long counter, slots[THREADS][ROUNDS], sums[THREADS];

/* Each has a team of its own to split, while they share the default context. */
static void *work(void *given) {
    long index = (shmem_team_t *)given - thread_teams;
    EACH(i, ROUNDS) {
        shmem_ctx_t ctx = SHMEM_CTX_DEFAULT;
        CHECK(i % 4 || !shmem_ctx_create(0, &ctx));
        shmem_ctx_long_atomic_inc(ctx, &counter, i % size);
        shmem_ctx_long_p(ctx, &slots[index][i], i + 1, right);
        shmem_long_wait_until(&slots[index][i], SHMEM_CMP_EQ, i + 1);
        if (i % 4)
            continue;
        shmem_ctx_destroy(ctx);
        shmem_team_t team = SHMEM_TEAM_INVALID;
        CHECK(!shmem_team_split_strided(thread_teams[index], 0, 1, size, NULL, 0, &team));
        sums[index] = index + i;
        shmem_long_sum_reduce(team, &sums[index], &sums[index], 1);
        CHECK(sums[index] == (index + i) * size);
        shmem_team_destroy(team);
    }
    return NULL;
}

CASE(teams, threads_communicate_and_split_at_once) {
    pthread_t threads[THREADS];
    int level = 0;
    shmem_query_thread(&level);
    CHECK(level == SHMEM_THREAD_MULTIPLE);
    EACH(i, THREADS)
        CHECK(!shmem_team_split_strided(WORLD, 0, 1, size, NULL, 0, &thread_teams[i]));
    EACH(i, THREADS)
        CHECK(!pthread_create(&threads[i], NULL, work, &thread_teams[i]));
    EACH(i, 5)
        shmem_free(shmem_malloc((size_t)(i + 1) << 20));
    EACH(i, THREADS)
        pthread_join(threads[i], NULL);
    shmem_barrier_all();
    shmem_long_sum_reduce(WORLD, &counter, &counter, 1);
    CHECK(counter == (long)THREADS * ROUNDS * size);
    EACH(i, THREADS)
        shmem_team_destroy(thread_teams[i]);
}
