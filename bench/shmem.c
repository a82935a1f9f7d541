/* Plain OpenSHMEM 1.4, for any implementation. PE 0 prints the seconds that each operation takes,
 * for each work that is named. Every result is checked. */
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define MIB (1L << 20)
#define DOUBLES (128L * 1024)
#define SLOTS 64
#define CELLS 16384L
#define SECONDS 0.1

static long global_words[SLOTS], sync_words[2][SHMEM_REDUCE_SYNC_SIZE], agreed;
static long *heap_words, *cells;
static char *big_source, *big_dest;
static double *sources, *sums, *work_area;
static int me, size;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void require(int condition) {
    if (!condition) {
        fprintf(stderr, "PE %d has a wrong result\n", me);
        shmem_global_exit(1);
    }
}

/* There and back counts as two. */
static void put_latency(long *words, long count) {
    for (long i = 1; i <= count / 2; i++) {
        if (me == 1)
            shmem_long_wait_until(words, SHMEM_CMP_EQ, i);
        shmem_long_put(words, &i, 1, !me);
        if (me == 0)
            shmem_long_wait_until(words, SHMEM_CMP_EQ, i);
    }
}

static void put_rate(long *words, long count) {
    for (long i = 0; me == 0 && i < count; i++)
        shmem_long_put(words + i % SLOTS, &i, 1, 1);
    shmem_barrier_all();
    require(me == 0 || words[(count - 1) % SLOTS] == count - 1);
}

static void get(long *words, long count) {
    long total = 0, value = 0;
    words[0] = 3 + me;
    shmem_barrier_all();
    for (long i = 0; me == 0 && i < count; i++, total += value)
        shmem_long_get(&value, words, 1, 1);
    require(me == 1 || total == 4 * count);
}

static void fetch_add(long *words, long count) {
    for (long i = 0; me == 0 && i < count; i++)
        require(shmem_long_atomic_fetch_add(words, 1, 1) == i);
}

static long random_cell(long i) {
    return (long)((unsigned long)i * 0x9e3779b97f4a7c15 >> 48) % CELLS;
}

/* PE 1 checks every cell, and leaves it 0. */
static void scatter(long count, int adds) {
    for (long i = 0; me == 0 && i < count; i++) {
        if (adds)
            shmem_long_atomic_add(cells + random_cell(i), i, 1);
        else
            shmem_long_p(cells + random_cell(i), random_cell(i), 1);
    }
    shmem_barrier_all();
    for (long i = 0; me == 1 && i < count; i++) {
        require(adds || cells[random_cell(i)] == random_cell(i));
        cells[random_cell(i)] -= adds * i;
    }
    for (long i = 0; i < CELLS; i++) {
        require(!adds || !cells[i]);
        cells[i] = 0;
    }
}

static void random_puts(long *words, long count) {
    (void)words;
    scatter(count, 0);
}

static void random_adds(long *words, long count) {
    (void)words;
    scatter(count, 1);
}

static void big_put(long *words, long count) {
    (void)words;
    for (long i = 0; me == 0 && i < count; i++) {
        big_source[0] = big_source[MIB - 1] = (char)i;
        shmem_putmem(big_dest, big_source, MIB, 1);
        shmem_quiet();
    }
    shmem_barrier_all();
    big_source[0] = big_source[MIB - 1] = (char)(count - 1);
    require(me == 0 || memcmp(big_dest, big_source, MIB) == 0);
}

static void barrier(long *words, long count) {
    for (long i = 1; i <= count; i++) {
        if (i % SLOTS == 0)
            shmem_long_p(words, i, (me + 1) % size);
        shmem_barrier_all();
        require(i % SLOTS || words[0] == i);
    }
}

static void sum(int length, long count) {
    for (long i = 0; i < count; i++) {
        double *into = sums + i % 2 * DOUBLES;
        sources[0] = sources[length - 1] = (double)i;
        shmem_double_sum_to_all(into, sources, length, 0, 0, size, work_area + i % 2 * DOUBLES,
                                sync_words[i % 2]);
        require(into[0] == (double)i * size && into[length - 1] == into[0]);
    }
    for (long i = 1; i < length - 1; i++)
        require(sums[i] == (double)i * size);
}

static void small_sum(long *words, long count) {
    (void)words;
    sum(1, count);
}

static void big_sum(long *words, long count) {
    (void)words;
    sum(DOUBLES, count);
}

static const struct {
    const char *name;
    void (*run)(long *words, long count);
} works[] = {{"latency", put_latency}, {"rate", put_rate},   {"get", get},
             {"add", fetch_add},       {"big_put", big_put}, {"barrier", barrier},
             {"sum", small_sum},       {"big_sum", big_sum}, {"puts", random_puts},
             {"adds", random_adds}};

/* Doubles the count until the work takes long enough. */
static double measure(void (*run)(long *, long), long *words) {
    for (long count = 16;; count *= 2) {
        memset(words, 0, sizeof global_words);
        shmem_barrier_all();
        double start = now();
        run(words, count);
        shmem_barrier_all();
        double took = now() - start;
        agreed = took > SECONDS;
        shmem_barrier_all();
        long enough = shmem_long_g(&agreed, 0);
        shmem_barrier_all();
        if (enough)
            return took / (double)count;
    }
}

static void prepare(void) {
    heap_words = shmem_malloc(sizeof global_words);
    cells = shmem_calloc(CELLS, sizeof *cells);
    big_source = shmem_malloc(MIB);
    big_dest = shmem_malloc(MIB);
    sources = shmem_malloc(DOUBLES * sizeof *sources);
    sums = shmem_malloc(2 * DOUBLES * sizeof *sums);
    work_area = shmem_malloc(2 * DOUBLES * sizeof *work_area);
    require(heap_words && cells && big_source && big_dest && sources && sums && work_area);
    for (long i = 0; i < MIB; i++)
        big_source[i] = (char)(i % 251);
    for (long i = 0; i < DOUBLES; i++)
        sources[i] = (double)i;
    for (int i = 0; i < SHMEM_REDUCE_SYNC_SIZE; i++)
        sync_words[0][i] = sync_words[1][i] = SHMEM_SYNC_VALUE;
}

/* A work is a name from the table, with "static_" in front for global variables. With none, it
 * prints the time that it took to initialize, allocate and finalize. */
int main(int argc, char **argv) {
    double start = now();
    shmem_init();
    me = shmem_my_pe();
    size = shmem_n_pes();
    if (argc > 1)
        prepare();
    else
        require(shmem_malloc(1) != NULL);
    for (char **word = argv + 1; *word; word++) {
        int is_static = strncmp(*word, "static_", 7) == 0;
        for (size_t i = 0; i < sizeof works / sizeof *works; i++) {
            if (strcmp(works[i].name, *word + (is_static ? 7 : 0)) != 0)
                continue;
            double seconds = measure(works[i].run, is_static ? global_words : heap_words);
            if (me == 0)
                printf("%g\n", seconds);
        }
    }
    shmem_finalize();
    if (argc == 1 && me == 0)
        printf("%g\n", now() - start);
    return 0;
}
