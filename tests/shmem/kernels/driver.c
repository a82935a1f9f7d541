#include "driver.h"

#include "../cases.h"

static void run_one(const language *language, kernel_run run) {
    memset(run.words, 0, GROUP_WORDS * sizeof(long));
    shmem_barrier_all();
    language->start(&run);
    if (strcmp(run.name, "beside_the_host") == 0) {
        EACH(i, 300)
            shmem_long_atomic_inc(run.words, 0);
        shmem_barrier_all();
        shmem_long_atomic_set(run.words + 1, 1, right);
    }
    long line = language->finish();
    if (line)
        fprintf(stderr, "PE %d: %s: line %ld of kernels.h\n", me, run.name, line);
    CHECK(!line);
    shmem_barrier_all(); /* which completes what the kernel left with the proxy */
}

void run_kernels(const language *language) {
    static const char *const names[] = {"items_put_and_get", "groups_put_and_signal",
                                        "atomics_and_tests", "exchanges",
                                        "reductions",        "contexts",
                                        "beside_the_host"};
    static long global[GROUP_WORDS];
    long *heap = shmem_malloc(sizeof global);
    for (int round = 0; round < 2; round++) { /* the second team has the first one's slot */
        shmem_team_t team = SHMEM_TEAM_INVALID;
        long *words = round ? global : heap;
        CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, size - 1, -1, size, NULL, 0, &team));
        EACH(i, sizeof names / sizeof *names)
            run_one(language, (kernel_run){names[i], words, (uintptr_t)team});
        CHECK(me || words[0] == size * (300L + 50L * GROUP_ITEMS));
        shmem_team_destroy(team);
    }
    shmem_free(heap);
}

CASE(threads, on_threads_that_run_at_once) {
    run_kernels(&on_threads);
}
