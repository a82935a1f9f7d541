/* Starting, and what surrounds every call. */
#include "card.h"

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int card_objects;
_Atomic int card_pinnings, card_waits, card_copies, card_entries;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic pid_t started_in;
static const char *kind_name;
static char folder[PATH_MAX / 2];
static int visible[CARDS], visible_count;
static _Atomic int64_t *fuse;
static _Atomic int calls;
static _Atomic bool has_context[CARDS];

#define COUNTER(name, value)                                                                       \
    __attribute__((visibility("default"))) int name(void) {                                        \
        return value;                                                                              \
    }

/* For tests that count the calls which can fail; all calls but trivial ones; those that pin; those
 * that wait for a stream or an event; and those that copy. */
COUNTER(double_calls, calls)
COUNTER(double_entries, card_entries)
COUNTER(double_pinnings, card_pinnings)
COUNTER(double_waits, card_waits)
COUNTER(double_copies, card_copies)

/* For tests that look for leaks. */
__attribute__((visibility("default"))) int double_objects(void) {
    pthread_mutex_lock(&lock);
    int count = card_objects;
    pthread_mutex_unlock(&lock);
    return count;
}

void card_path(char *path, size_t capacity, const char *name) {
    snprintf(path, capacity, "%s/%s", folder, name);
}

const char *card_kind(void) {
    return kind_name;
}

bool card_note(const char *file, const char *mode, const char *line) {
    char path[PATH_MAX];
    card_path(path, sizeof path, file);
    FILE *opened = fopen(path, mode);
    if (opened && (fprintf(opened, "%s\n", line) < 0 || fclose(opened)))
        abort();
    return opened;
}

bool card_has_file(const char *name) {
    char path[PATH_MAX];
    card_path(path, sizeof path, name);
    return access(path, F_OK) == 0;
}

uint64_t card_size(void) {
    const char *given = getenv("CARPOOL_DOUBLE_MIB");
    return (given ? strtoull(given, NULL, 10) : 512) * MIB;
}

verdict card_make_context(int ordinal) {
    if (card_at(ordinal) < 0)
        return card_violation("a context is made on a visible card");
    if (has_context[ordinal])
        return CARD_OK;
    if (card_has_file("busy"))
        return CARD_BUSY;
    char line[64];
    snprintf(line, sizeof line, "%s:%d %d", kind_name, card_at(ordinal), getpid());
    card_note("contexts", "ae", line);
    has_context[ordinal] = true;
    return CARD_OK;
}

bool card_has_context(int ordinal) {
    return card_at(ordinal) >= 0 && has_context[ordinal];
}

static bool map_fuse(void) {
    char path[PATH_MAX];
    card_path(path, sizeof path, "fuse");
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0)
        return false;
    void *page = ftruncate(fd, sizeof *fuse)
                     ? MAP_FAILED
                     : mmap(NULL, sizeof *fuse, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    fuse = page;
    return page != MAP_FAILED;
}

static void read_visible(const char *list) {
    for (list = list ? list : "0,1"; *list >= '0' && *list < '0' + CARDS && visible_count < CARDS;
         list += list[1] == ',' ? 2 : 1)
        visible[visible_count++] = *list - '0';
}

verdict card_start(const char *kind, const char *variable) {
    if (started_in)
        return started_in == getpid() ? CARD_OK : CARD_NOT_STARTED;
    const char *given = getenv("CARPOOL_DOUBLE_FOLDER");
    pthread_mutex_lock(&lock);
    if (!started_in && given) {
        snprintf(folder, sizeof folder, "%s", given);
        kind_name = kind;
        read_visible(getenv(variable));
        started_in = map_fuse() ? getpid() : 0;
    }
    pthread_mutex_unlock(&lock);
    return started_in ? CARD_OK : CARD_FAULT;
}

void card_forget_parent(void) {
    started_in = started_in ? getpid() : 0;
}

verdict card_count(int *count) {
    *count = visible_count;
    return started_in == getpid() ? CARD_OK : CARD_NOT_STARTED;
}

int card_at(int ordinal) {
    return ordinal >= 0 && ordinal < visible_count ? visible[ordinal] : -1;
}

verdict card_identify(int ordinal, char uuid[16]) {
    memset(uuid, 0x70 + card_at(ordinal), 16);
    return REQUIRE(card_at(ordinal) >= 0, CARD_OK);
}

verdict card_begin(bool may_fail) {
    if (started_in != getpid())
        return CARD_NOT_STARTED;
    calls += may_fail;
    card_entries++;
    if (may_fail && *fuse > 0 && (*fuse)-- == 1)
        return CARD_FAULT;
    pthread_mutex_lock(&lock);
    return CARD_OK;
}

verdict card_end(verdict result) {
    pthread_mutex_unlock(&lock);
    return result;
}

verdict card_violation(const char *rule) {
    char path[PATH_MAX];
    card_path(path, sizeof path, "violations");
    FILE *log = fopen(path, "ae");
    if (log) {
        fprintf(log, "%s, pid %d: not so: %s\n", kind_name, getpid(), rule);
        fclose(log);
    }
    return CARD_FORBIDDEN;
}
