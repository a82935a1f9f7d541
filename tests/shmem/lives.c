/* How jobs begin and end. The tests in Python judge the outcome. */
#include "cases.h"

#include <dirent.h>
#include <signal.h>
#include <sys/wait.h>

static long word;

static void pass_round(long value) {
    look_around();
    long *heap = shmem_malloc(sizeof *heap);
    shmem_long_p(heap, value, right);
    shmem_long_p(&word, value, right);
    shmem_barrier_all();
    CHECK(*heap == value && word == value);
    shmem_barrier_all();
}

static int count_in(const char *path) {
    DIR *folder = opendir(path);
    int count = 0;
    while (folder && readdir(folder))
        count++;
    if (folder)
        closedir(folder);
    return count;
}

static bool is_initialized(void) {
    int initialized = -1;
    shmem_query_initialized(&initialized);
    return initialized;
}

CASE(bare, again_and_again) {
    int level = 0, fds = 0, major = 0, minor = 0;
    char name[SHMEM_MAX_NAME_LEN];
    for (long round = 1; round <= 4; round++) {
        CHECK(!is_initialized());
        shmem_init();
        CHECK(!shmem_init_thread(SHMEM_THREAD_FUNNELED, &level) && level >= SHMEM_THREAD_FUNNELED);
        pass_round(round);
        shmem_info_get_version(&major, &minor);
        shmem_info_get_name(name);
        CHECK(major == 1 && minor == 6 && strcmp(name, SHMEM_VENDOR_STRING) == 0);
        shmem_finalize();
        CHECK(is_initialized());
        pass_round(-round);
        shmem_finalize();
        fds = fds ? fds : count_in("/proc/self/fd");
        /* A hub in this process closes its own once the last PE has left. */
        for (int waits = 0; count_in("/proc/self/fd") > fds; waits++) {
            CHECK(waits < 3000);
            usleep(10000);
        }
    }
}

/* PE 0 returns first, and its memory must stay until the others have too. */
CASE(bare, start_pes_alone) {
    start_pes(0);
    start_pes(0);
    pass_round(3);
    if (me) {
        usleep(50000);
        CHECK(shmem_long_g(&word, 0) == 3);
    }
}

CASE(bare, with_every_fd_closed) {
    word = 8;
    for (int fd = 3; fd < 64; fd++)
        close(fd);
    shmem_init();
    CHECK(shmem_long_g(&word, 0) == 8);
    shmem_barrier_all();
    pass_round(1);
}

CASE(bare, a_call_before_init) {
    shmem_long_p(&word, 1, 0);
}

/* The environment has ID_FILE, PE and PES. */
CASE(bare, from_a_unique_id) {
    shmemx_uniqueid_t id;
    const char *path = getenv("ID_FILE"), *pe = getenv("PE"), *pes = getenv("PES");
    FILE *file = path && pe && pes ? fopen(path, "r") : NULL;
    if (!file || fread(&id, sizeof id, 1, file) != 1 || fclose(file) ||
        shmemx_init_uniqueid(&id, (int)strtol(pe, NULL, 10), (int)strtol(pes, NULL, 10)))
        exit(2);
    pass_round(4);
    shmem_finalize();
}

CASE(scripted, say_transports) {
    EACH(pe, me ? 0 : size)
        printf("%s\n", shmemx_pe_transport(pe));
}

/* The other program's globals are elsewhere. */
CASE(scripted, beside_another_program) {
    long *heap = shmem_calloc(1, sizeof *heap);
    CHECK(!shmem_pe_accessible(1) && !shmem_addr_accessible(&word, 1) && !shmem_ptr(&word, 1));
    CHECK(shmem_long_atomic_fetch_inc(heap, 1) == 0);
    shmem_long_p(&word, 1, 1);
}

/* The others are in a barrier, a wait, a read of their input, or their own loop. */
static void keep_busy(void) {
    if (me % 4 == 0)
        shmem_barrier_all();
    else if (me % 4 == 1)
        shmem_long_wait_until(&word, SHMEM_CMP_EQ, -1);
    for (;;)
        me % 4 == 2 ? (void)shmem_long_g(&word, 0) : (void)pause();
}

/* Every PE prints its number and pid, and leaves a line in its buffer. */
CASE(scripted, hang) {
    dprintf(1, "%d %d\n", me, getpid());
    printf("buffered\n");
    shmem_barrier_all();
    keep_busy();
}

static void misuse(const char *how) {
    long local = 0, *heap = NULL;
    static long sync[SHMEM_SYNC_SIZE];
    if (strcmp(how, "pe") == 0)
        shmem_long_p(&word, 1, size);
    if (strcmp(how, "stack") == 0)
        shmem_getmem(&word, &local, sizeof local, 0);
    if (strcmp(how, "length") == 0)
        shmem_long_put(&word, &word, SIZE_MAX / 4, 0);
    if (strcmp(how, "alignment") == 0)
        shmem_int_atomic_inc((int *)((char *)&word + 1), 0);
    if (strcmp(how, "context") == 0)
        shmem_ctx_long_atomic_add(SHMEM_CTX_INVALID, &word, 1, 0);
    if (strcmp(how, "wait") == 0)
        shmem_long_wait_until(&local, SHMEM_CMP_EQ, 1);
    if (strcmp(how, "comparison") == 0)
        shmem_long_test(&word, 17, 1);
    if (strcmp(how, "free") == 0)
        shmem_free(&word);
    if (strcmp(how, "null") == 0)
        shmem_long_sum_reduce(SHMEM_TEAM_WORLD, heap, &word, 1);
    if (strcmp(how, "root") == 0)
        shmem_broadcastmem(SHMEM_TEAM_WORLD, &word, &word, 1, size);
    if (strcmp(how, "set") == 0)
        shmem_barrier(0, 1, size, sync);
    if (strcmp(how, "lock") == 0)
        shmem_clear_lock(&word);
}

/* PE number WHO does what HOW says. */
CASE(scripted, fail) {
    const char *how = getenv("HOW"), *who = getenv("WHO");
    printf("buffered\n");
    shmem_barrier_all();
    if (!how || !who || me != strtol(who, NULL, 10))
        keep_busy();
    else if (strcmp(how, "crash") == 0)
        raise(SIGKILL);
    else if (strcmp(how, "vanish") == 0)
        _exit(0);
    else if (strncmp(how, "exit ", 5) == 0)
        exit((int)strtol(how + 5, NULL, 10));
    else if (strncmp(how, "global_exit ", 12) == 0)
        shmem_global_exit((int)strtol(how + 12, NULL, 10));
    else
        misuse(how);
    shmem_global_exit(98);
}

static void sum_and_finalize(void) {
    word = me + 1;
    usleep(me * 50000);
    shmem_long_sum_reduce(SHMEM_TEAM_WORLD, &word, &word, 1);
    if (me == 0)
        printf("%ld\n", word);
    shmem_finalize();
}

CASE(bare, late_exit_handler) {
    atexit(sum_and_finalize);
    shmem_init();
    look_around();
}

/* The child's files take the numbers of the fds that it did not inherit. */
CASE(scripted, children) {
    int status = -1;
    char command[64];
    shmem_malloc(1);
    pid_t child = fork();
    if (child == 0) {
        int fds[16], lost = 0;
        EACH(i, 16)
            fds[i] = dup(2);
        bool refused = shmem_init_thread(SHMEM_THREAD_SINGLE, &status);
        EACH(i, 16)
            lost |= close(fds[i]);
        _exit(!refused || lost);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    snprintf(command, sizeof command, "/proc/%d/exe say_transports", getpid());
    CHECK(system(command) == 0);
}

static void take_long(void) {
    usleep(2300000);
    printf("handled\n");
}

CASE(scripted, slow_global_exit) {
    if (me)
        pause();
    atexit(take_long);
    printf("answer\n");
    shmem_global_exit(0);
}

static void read_from_the_departed(void) {
    static long word;
    for (;; usleep(1000))
        shmem_long_g(&word, 1);
}

CASE(scripted, exit_handler_outlives_its_peer) {
    if (me)
        pause();
    atexit(read_from_the_departed);
    shmem_global_exit(7);
}

CASE(scripted, lonely_set) {
    static long sync[SHMEM_SYNC_SIZE];
    if (me == 0)
        exit(0);
    shmem_barrier(0, 0, size, sync);
}

CASE(scripted, lonely_malloc) {
    if (me == 0)
        shmem_malloc(1);
}
