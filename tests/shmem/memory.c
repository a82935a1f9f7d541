/* The heap and the globals. */
#include "cases.h"

#include <pthread.h>
#include <sys/wait.h>

#define MIB ((size_t)1 << 20)

typedef struct block {
    char *address;
    size_t length;
    char mark;
} block;

static void check_block(const block *it, size_t length, char mark) {
    for (size_t i = 0; i < length; i += 61)
        CHECK(it->address[i] == mark);
}

/* The neighbour marks each block, so one that is not symmetric, or overlaps another, shows. */
CASE(memory, random_blocks_are_symmetric_and_keep_their_bytes) {
    block blocks[12] = {{0}};
    char *marks = private_memory(3 * MIB);
    unsigned seed = 7;
    EACH(round, 120) {
        block *it = &blocks[next_random(&seed) % 12];
        size_t length = next_random(&seed) * 3UL % (round % 8 ? 3000 : 3 * MIB) + 1;
        size_t alignment = (size_t)8 << next_random(&seed) % 20;
        unsigned kind = next_random(&seed) % 4;
        check_block(it, it->length, it->mark);
        if (kind == 0) {
            it->address = shmem_realloc(it->address, length);
            check_block(it, length < it->length ? length : it->length, it->mark);
        } else {
            shmem_free(it->address);
            it->address = kind == 1   ? shmem_calloc(length, 1)
                          : kind == 2 ? shmem_align(alignment, length)
                                      : shmem_malloc_with_hints(length, SHMEM_MALLOC_SIGNAL_REMOTE);
            check_block(it, kind == 1 ? length : 0, 0);
        }
        CHECK(it->address && (uintptr_t)it->address % (kind == 2 ? alignment : 16) == 0);
        *it = (block){it->address, length, (char)(round + 1)};
        shmem_barrier_all();
        shmem_putmem(it->address, memset(marks, it->mark, length), length, right);
        shmem_barrier_all();
    }
    EACH(i, 12)
        CHECK(!shmem_realloc(blocks[i].address, 0));
    free(marks);
}

CASE(memory, nothing_and_different_sizes) {
    if (me == 0) /* so they must not wait */
        CHECK(!shmem_malloc(0) && !shmem_calloc(0, 8) && !shmem_align(64, 0));
    char *first = shmalloc((size_t)me * 1000 + 1), *second = shmemalign(128, 1);
    shmem_char_p(second, 'x', right);
    shmem_barrier_all();
    CHECK(*second == 'x');
    shfree(shrealloc(first, 10));
    shfree(second);
    shfree(NULL);
}

static int preset = 5;
static char untouched[8 * MIB];
static pthread_mutex_t guard = PTHREAD_MUTEX_INITIALIZER;
static int in_child;

static void take_guard(void) {
    pthread_mutex_lock(&guard);
}

static void drop_guard(void) {
    pthread_mutex_unlock(&guard);
}

static void drop_guard_in_child(void) {
    in_child = 1;
    drop_guard();
}

/* Before shmem_init, as a program's would be. */
__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(take_guard, drop_guard, drop_guard_in_child);
}

CASE(memory, a_forked_child_has_its_own_globals) {
    int ends[2], status = -1;
    shmem_char_p(untouched + 3 * MIB, 'p', right);
    shmem_barrier_all();
    CHECK(pipe(ends) == 0);
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        int initialized = 1;
        shmem_query_initialized(&initialized);
        bool good = read(ends[0], &status, 1) == 1 && preset == 5 && untouched[3 * MIB] == 'p' &&
                    !untouched[MIB] && in_child && !initialized;
        preset = 77;
        untouched[0] = 'c';
        _exit(!good);
    }
    preset = 6;
    untouched[MIB] = 'l';
    CHECK(write(ends[1], "", 1) == 1 && waitpid(child, &status, 0) == child && status == 0);
    shmem_barrier_all();
    CHECK(shmem_int_g(&preset, right) == 6 && !untouched[0] && !in_child);
    close(ends[0]);
    close(ends[1]);
}

CASE(limits, a_block_that_cannot_be_had_is_null_everywhere) {
    char *kept = shmem_malloc(3 * MIB);
    CHECK(shmem_realloc(kept, 4 * MIB) == kept);
    *kept = 'k';
    CHECK(!shmem_malloc(SIZE_MAX) && !shmem_calloc(SIZE_MAX / 2, 4) && !shmem_align(24, 8));
    CHECK(!shmem_realloc(kept, SIZE_MAX - 9) && *kept == 'k');
    shmem_free(kept);
}

/* Prints how many blocks of 8 MiB it got, twice. */
CASE(scripted, fill_the_heap) {
    char *blocks[64];
    EACH(round, 2) {
        int count = 0;
        while (count < 64 && (blocks[count] = shmem_malloc(8 * MIB)))
            shmem_char_p(blocks[count++] + 8 * MIB - 1, 1, right);
        if (me == 0)
            printf("%d\n", count);
        while (count)
            shmem_free(blocks[--count]);
    }
}

/* PE 0 reads sizes in MiB. For each, all free the last block and allocate that. */
CASE(scripted, allocate_on_demand) {
    static long wanted;
    for (void *block = NULL;;) {
        char line[32];
        if (me == 0)
            wanted = fgets(line, sizeof line, stdin) ? strtol(line, NULL, 10) : -1;
        shmem_long_broadcast(SHMEM_TEAM_WORLD, &wanted, &wanted, 1, 0);
        shmem_free(block);
        if (wanted < 0)
            return;
        block = shmem_malloc((size_t)wanted * MIB);
        shmem_barrier_all();
        if (me == 0)
            dprintf(1, "%d\n", block != NULL);
    }
}
