/* Collectives, on the world, on teams and on active sets. */
#include "cases.h"
#include "types.h"

#define MOST_PES 80
#define WORLD SHMEM_TEAM_WORLD

// clang-format off
// NOLINTBEGIN(bugprone-macro-parentheses): these take types
#define EXCHANGES(name, T, N) \
    static void name(void) { \
        static T source[4 * MOST_PES], dest[6 * MOST_PES]; \
        EACH(i, 4 * size) \
            source[i] = (T)(me + 3 * i); \
        CHECK(shmem##N##_broadcast(WORLD, dest, source, 2, size - 1) == 0); \
        CHECK(dest[0] == (T)(size - 1) && dest[1] == (T)(size + 2) && dest[2] == 0); \
        shmem_fcollect(WORLD, dest, source, 2); \
        EACH(i, 2 * size) \
            CHECK(dest[i] == (T)(i / 2 + i % 2 * 3)); \
        shmem##N##_collect(WORLD, dest, source, me % 3); \
        int at = 0; \
        EACH(pe, size) \
            EACH(i, pe % 3) \
                CHECK(dest[at++] == (T)(pe + 3 * i)); \
        shmem##N##_alltoall(WORLD, dest, source, 2); \
        EACH(i, 2 * size) \
            CHECK(dest[i] == (T)(i / 2 + 3 * (2 * me + i % 2))); \
        memset(dest, 0, sizeof dest); \
        shmem_alltoalls(WORLD, dest, source, 3, 2, 2); \
        EACH(i, 6 * size) \
            CHECK(dest[i] == (i % 3 ? 0 : (T)(i / 6 + 6 * (2 * me + i / 3 % 2)))); \
    }

/* `value` is what PE `pe` gives, and `step` folds it into `wanted`. */
#define REDUCES(T, call, value, step) \
    { \
        static T source[2], dest[3]; \
        int pe = me; \
        source[1] = (T)(value); \
        CHECK(call(WORLD, dest, source, 2) == 0); \
        pe = 0; \
        T wanted = (T)(value); \
        for (pe = 1; pe < size; pe++) { \
            T next = (T)(value); \
            wanted = (T)(step); \
        } \
        CHECK(dest[0] == 0 && dest[1] == wanted && dest[2] == 0); \
    }

#define ORDERED(name, T, N) \
    static void name(void) { \
        REDUCES(T, shmem##N##_max_reduce, (pe + 2) % 5 - 2, next > wanted ? next : wanted) \
        REDUCES(T, shmem_min_reduce, (pe + 4) % 5 - 2, next < wanted ? next : wanted) \
    }

#define SUMS(name, T, N) \
    static void name(void) { \
        static T own, before, through; \
        REDUCES(T, shmem##N##_sum_reduce, pe + 1, wanted + next) \
        REDUCES(T, shmem_prod_reduce, pe < 4 ? pe + 2 : 1, wanted * next) \
        own = before = (T)(me + 1); \
        CHECK(!shmem##N##_sum_inscan(WORLD, &through, &own, 1)); \
        CHECK(!shmem_sum_exscan(WORLD, &before, &before, 1)); \
        int earlier = me * (me + 1) / 2; \
        CHECK(before == (T)earlier && through == (T)(earlier + me + 1)); \
    }

#define MASKS(name, T, N) \
    static void name(void) { \
        REDUCES(T, shmem##N##_and_reduce, ~(1 << pe % 5), wanted & next) \
        REDUCES(T, shmem_or_reduce, 3 << pe % 5, wanted | next) \
        REDUCES(T, shmem##N##_xor_reduce, 3 << pe % 5, wanted ^ next) \
    }
// NOLINTEND(bugprone-macro-parentheses)

DEFINE_EACH(RMA_TYPES, EXCHANGES) // NOLINT(bugprone-integer-division): it is meant
DEFINE_EACH(RMA_TYPES, ORDERED)
DEFINE_EACH(SUM_TYPES, SUMS)
DEFINE_EACH(MASK_TYPES, MASKS)

CASE(collectives, every_collective_on_every_type) {
    CALL_EACH(RMA_TYPES, EXCHANGES)
    CALL_EACH(RMA_TYPES, ORDERED)
    CALL_EACH(SUM_TYPES, SUMS)
    CALL_EACH(MASK_TYPES, MASKS)
}
// clang-format on

enum {
    KINDS = 7
};

/* One collective, of a kind and size that all of the team agree on. Element i of member m is
 * `base + m + i`. Nothing else synchronises, and the same arrays serve each time. */
static void exercise(shmem_team_t team, long *dest, long *source, unsigned kind, long count,
                     long base) {
    long rank = shmem_team_my_pe(team), n = shmem_team_n_pes(team), root = base % n;
    long sum_of = kind == 1 ? n : kind == 2 ? rank + 1 : rank;
    long *result = base % 2 && kind >= 1 && kind <= 3 ? source : dest;
    EACH(i, kind == 6 ? count * n : count)
        source[i] = base + rank + i;
    if (kind == 0) {
        shmem_long_broadcast(team, dest, source, count, (int)root);
        EACH(i, count)
            CHECK(dest[i] == base + root + i);
    } else if (kind <= 3) {
        (kind == 1   ? shmem_long_sum_reduce
         : kind == 2 ? shmem_long_sum_inscan
                     : shmem_long_sum_exscan)(team, result, source, count);
        EACH(i, count)
            CHECK(result[i] == sum_of * (base + i) + sum_of * (sum_of - 1) / 2);
    } else if (kind <= 5) {
        (kind == 4 ? shmem_long_fcollect : shmem_long_collect)(team, dest, source,
                                                               kind == 5 && rank % 2 ? 0 : count);
        EACH(i, count * (kind == 4 ? n : (n + 1) / 2))
            CHECK(dest[i] == base + i / count * (kind == 4 ? 1 : 2) + i % count);
    } else {
        shmem_long_alltoall(team, dest, source, count);
        EACH(i, count * n)
            CHECK(dest[i] == base + i / count + rank * count + i % count);
    }
}

CASE(collectives, sizes_around_each_change_of_method) {
    const long counts[] = {0, 1, 3, 4, 5, 32, 33, 1025, 5000L * size};
    long *source = shmem_malloc(sizeof(long) * 5000 * size * size);
    long *dest = shmem_malloc(sizeof(long) * 5000 * size * size);
    EACH(i, KINDS * sizeof counts / sizeof *counts)
        EACH(in_place, 2)
            exercise(WORLD, dest, source, i % KINDS, counts[i / KINDS], 2 * i + in_place);
    shmem_free(source);
    shmem_free(dest);
}

/* The teams overlap, and PEs fall behind at random. */
static void mix(int rounds) {
    static long source[40 * MOST_PES], dest[40 * MOST_PES];
    shmem_team_t teams[5] = {WORLD, SHMEM_TEAM_SHARED};
    CHECK(!shmem_team_split_strided(WORLD, size - 1, -1, (size + 1) * 2 / 3, NULL, 0, &teams[2]));
    CHECK(!shmem_team_split_2d(WORLD, 3, NULL, 0, &teams[3], NULL, 0, &teams[4]));
    unsigned common = 1, own = me;
    EACH(round, rounds) {
        shmem_team_t team = teams[next_random(&common) % 5];
        unsigned kind = next_random(&common) % (KINDS + 1);
        long count = next_random(&common) % 2 ? 1 : next_random(&common) % 40;
        if (next_random(&own) % 256 == 0)
            usleep(next_random(&own) % 300);
        if (team && kind == KINDS)
            shmem_sync(team);
        else if (team)
            exercise(team, dest, source, kind, count, round);
    }
    for (int i = 2; i < 5; i++)
        shmem_team_destroy(teams[i]);
}

CASE(collectives, back_to_back_on_overlapping_teams) {
    mix(300);
}

CASE(long, a_hundred_thousand_mixed_collectives) {
    mix(100000);
}

CASE(collectives, a_sync_waits_for_every_pe) {
    static int arrived;
    for (int round = 1; round <= 2 * size; round++) {
        if (round % size == me)
            usleep(1000);
        __atomic_store_n(&arrived, round, __ATOMIC_RELAXED);
        shmem_sync_all();
        CHECK(shmem_int_atomic_fetch(&arrived, round % size) >= round);
    }
}

CASE(collectives, every_pe_gets_the_same_rounding) {
    static float source[100], dest[100], most[100];
    for (int count = 1; count <= 100; count *= 10) {
        EACH(i, count)
            source[i] = me % 2 ? 1e8F / (float)(i + me) : 0.7F * (float)(i + me + 1);
        shmem_float_sum_reduce(WORLD, dest, source, count);
        shmem_float_max_reduce(WORLD, most, dest, count);
        EACH(i, count)
            CHECK(dest[i] == most[i]);
    }
}

static void use_set(int start, int log_stride, int count, long *sync) {
    static int32_t narrow[2 * MOST_PES], narrow_dest[4 * MOST_PES];
    static int64_t wide[MOST_PES], wide_dest[MOST_PES];
    static double real[40], real_work[40];
    static short mask, mask_work[SHMEM_REDUCE_MIN_WRKDATA_SIZE];
    int rank = (me - start) >> log_stride;
    EACH(i, count)
        wide[i] = narrow[i] = 100 * rank + i;
    wide_dest[0] = -1;
    shmem_broadcast64(wide_dest, wide, 1, count - 1, start, log_stride, count, sync);
    CHECK(wide_dest[0] == (rank == count - 1 ? -1 : 100 * (count - 1)));
    shmem_collect32(narrow_dest, narrow, rank > 0, start, log_stride, count, sync);
    shmem_fcollect64(wide_dest, wide, 1, start, log_stride, count, sync);
    EACH(i, count)
        CHECK(wide_dest[i] == 100L * i && (!i || narrow_dest[i - 1] == 100 * i));
    shmem_alltoall64(wide_dest, wide, 1, start, log_stride, count, sync);
    shmem_alltoalls32(narrow_dest, narrow, 2, 1, 1, start, log_stride, count, sync);
    EACH(i, count)
        CHECK(wide_dest[i] == 100 * i + rank && narrow_dest[2L * i] == wide_dest[i]);
    real[39] = rank + 0.5;
    shmem_double_sum_to_all(real, real, 40, start, log_stride, count, real_work, sync);
    mask = (short)(1 << rank % 8);
    shmem_short_or_to_all(&mask, &mask, 1, start, log_stride, count, mask_work, sync);
    CHECK(real[39] == count * count / 2.0 && mask == (count < 8 ? (1 << count) - 1 : 255));
    shmem_int32_p(narrow, -5, start + ((rank + 1) % count << log_stride));
    shmem_barrier(start, log_stride, count, sync);
    CHECK(narrow[0] == -5);
    shmem_sync(start, log_stride, count, sync);
}

CASE(collectives, active_sets_restore_their_work_array) {
    static long sync[SHMEM_SYNC_SIZE];
    use_set(0, 0, size, sync);
    shmem_barrier_all();
    use_set(me % 2, 1, (size + 1 - me % 2) / 2, sync);
    shmem_barrier_all();
    EACH(i, SHMEM_SYNC_SIZE)
        CHECK(sync[i] == SHMEM_SYNC_VALUE);
}

/* Between machines, each of these lengths takes other steps. No PE waits for the others in between,
 * and there is one pSync. */
CASE(collectives, sums_of_every_length_follow_each_other) {
    static const int lengths[] = {1, 1, 1, 3, 4, 1, 7, 8, 15, 16, 31, 32, 1, 100003, 2, 1200001, 1};
    static long sync[SHMEM_REDUCE_SYNC_SIZE];
    long *source = shmem_malloc(1200001 * sizeof(long)),
         *dest = shmem_malloc(1200001 * sizeof(long));
    EACH(round, 2 * sizeof lengths / sizeof *lengths) {
        int length = lengths[round / 2];
        long *into = round % 2 ? source : dest;
        EACH(i, length)
            source[i] = i + round * me;
        shmem_long_sum_to_all(into, source, length, 0, 0, size, NULL, sync);
        bool is_right = true;
        EACH(i, length)
            is_right &= into[i] == (long)i * size + round * size * (size - 1) / 2;
        CHECK(is_right);
    }
    shmem_barrier_all();
    EACH(i, SHMEM_REDUCE_SYNC_SIZE)
        CHECK(sync[i] == SHMEM_SYNC_VALUE);
    shmem_free(source);
    shmem_free(dest);
}
