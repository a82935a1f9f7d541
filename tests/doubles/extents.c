/* Physical memory. Each open of a file holds a shared lock, which passes with its fd and stays with
 * its mappings; so a file that can be locked exclusively is memory that has been freed. */
#include "card.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

static LIST_HEAD(, card_extent) extents;

static void path_of(char path[PATH_MAX], int card, uint64_t token) {
    char name[64];
    snprintf(name, sizeof name, "%s-%d-%llx", card_kind(), card, (unsigned long long)token);
    card_path(path, PATH_MAX, name);
}

/* Closing the result unlocks. It is NULL if a sweep has made the C library's allocation fail. */
static DIR *lock_folder(void) {
    char path[PATH_MAX];
    card_path(path, sizeof path, "");
    DIR *folder = opendir(path);
    if (folder ? flock(dirfd(folder), LOCK_EX) != 0 : errno != ENOMEM)
        abort();
    return folder;
}

static uint64_t sweep(DIR *folder, int card) {
    char prefix[32];
    snprintf(prefix, sizeof prefix, "%s-%d-", card_kind(), card);
    uint64_t used = 0;
    for (const struct dirent *each = readdir(folder); each; each = readdir(folder)) {
        int fd = strncmp(each->d_name, prefix, strlen(prefix)) != 0
                     ? -1
                     : openat(dirfd(folder), each->d_name, O_RDONLY | O_CLOEXEC);
        struct stat file;
        if (fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) == 0)
            unlinkat(dirfd(folder), each->d_name, 0);
        else if (fd >= 0 && fstat(fd, &file) == 0)
            used += (uint64_t)file.st_size - CARD_PAGE;
        if (fd >= 0)
            close(fd);
    }
    return used;
}

verdict card_measure(int ordinal, size_t *available, size_t *total) {
    DIR *folder = lock_folder();
    if (!folder)
        return CARD_NO_MEMORY;
    *total = card_size();
    *available = card_size() - sweep(folder, card_at(ordinal));
    closedir(folder);
    return CARD_OK;
}

/* Takes over the fd. */
static card_extent *adopt(int fd, bool imported) {
    card_extent *fresh = malloc(sizeof *fresh);
    void *label = mmap(NULL, sizeof(card_label), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (!fresh || label == MAP_FAILED || flock(fd, LOCK_SH))
        abort();
    *fresh = (card_extent){.fd = fd, .label = label, .imported = imported, .references = 1};
    LIST_INSERT_HEAD(&extents, fresh, link);
    card_objects++;
    return fresh;
}

verdict card_create(int ordinal, uint64_t size, card_extent **extent) {
    card_label label = {.card = card_at(ordinal), .size = size, .creator = getpid()};
    if (label.card < 0 || !size || size % CARD_PAGE)
        return card_violation("an extent is whole pages of a visible card");
    DIR *folder = lock_folder();
    if (!folder)
        return CARD_NO_MEMORY;
    bool fits = size <= card_size() - sweep(folder, label.card);
    if (fits) {
        char path[PATH_MAX];
        if (getrandom(&label.token, sizeof label.token, 0) < 0)
            abort();
        path_of(path, label.card, label.token);
        int fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        if (fd < 0 || ftruncate(fd, (off_t)(CARD_PAGE + size)))
            abort();
        *extent = adopt(fd, false);
        *(*extent)->label = label;
    }
    closedir(folder);
    return fits ? CARD_OK : CARD_NO_MEMORY;
}

bool card_has(const card_extent *extent) {
    const card_extent *each = LIST_FIRST(&extents);
    while (each && each != extent)
        each = LIST_NEXT(each, link);
    return each;
}

/* Nothing promises that an imported handle can be exported again. */
verdict card_export_fd(card_extent *extent, int *fd) {
    if (!card_has(extent) || extent->imported)
        return card_violation("only the creator exports a handle");
    if (extent->label->unshareable)
        return CARD_FORBIDDEN;
    *fd = dup(extent->fd);
    return *fd < 0 ? CARD_FAULT : CARD_OK;
}

verdict card_import_fd(int fd, card_extent **extent) {
    card_label label;
    if (pread(fd, &label, sizeof label, 0) != sizeof label || !label.size)
        return card_violation("an imported fd is one that was exported");
    *extent = adopt(fcntl(fd, F_DUPFD_CLOEXEC, 0), true);
    return CARD_OK;
}

verdict card_export_token(card_extent *extent, uint64_t *token) {
    if (!card_has(extent) || extent->imported || extent->label->exported)
        return card_violation("the creator exports a handle, once");
    extent->label->exported = true;
    *token = extent->label->token;
    return CARD_OK;
}

static card_extent *find_token(uint64_t token) {
    card_extent *each = LIST_FIRST(&extents);
    while (each && each->label->token != token)
        each = LIST_NEXT(each, link);
    return each;
}

static bool allows(const card_label *label, int32_t importer) {
    for (int i = 0; i < label->allowed_count; i++)
        if (label->allowed[i] == importer)
            return true;
    return false;
}

verdict card_allow(uint64_t token, int32_t importer) {
    const card_extent *extent = find_token(token);
    if (!extent || extent->imported || !extent->label->exported || importer <= 0)
        return card_violation("the exporter allows a pid");
    card_label *label = extent->label;
    if (!allows(label, importer) && label->allowed_count < (int)COUNT_OF(label->allowed))
        label->allowed[label->allowed_count++] = importer;
    return CARD_OK;
}

verdict card_import_token(uint64_t token, int32_t importer, card_extent **extent) {
    if (find_token(token))
        return card_violation("a process has one handle for a token");
    int fd = -1;
    DIR *folder = lock_folder();
    if (!folder)
        return CARD_NO_MEMORY;
    for (int card = 0; card < CARDS && fd < 0; card++) {
        char path[PATH_MAX];
        path_of(path, card, token);
        rewinddir(folder);
        sweep(folder, card);
        fd = open(path, O_RDWR | O_CLOEXEC);
    }
    card_extent *found = fd < 0 ? NULL : adopt(fd, true);
    closedir(folder);
    if (!found) /* its exporter may have died */
        return CARD_FAULT;
    if (!allows(found->label, importer)) {
        card_release(found);
        return card_violation("an importer has been allowed");
    }
    *extent = found;
    return CARD_OK;
}

verdict card_release(card_extent *extent) {
    if (!card_has(extent))
        return card_violation("a handle is released once");
    if (--extent->references)
        return CARD_OK;
    LIST_REMOVE(extent, link);
    munmap(extent->label, sizeof(card_label));
    close(extent->fd);
    free(extent);
    card_objects--;
    return CARD_OK;
}
