#include "base/file.h"

#include "base/error.h"
#include "base/fork.h"
#include "base/text.h"
#include "base/util.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

int file_read_at(int fd, void *bytes, size_t size, uint64_t offset) {
    for (size_t done = 0; done < size;) {
        ssize_t count = pread(fd, (char *)bytes + done, size - done, (off_t)(offset + done));
        if (count == 0)
            return fail(ENODATA, "the file ends early");
        if (count < 0 && errno != EINTR)
            return fail_errno("cannot read");
        done += count > 0 ? (size_t)count : 0;
    }
    return 0;
}

int file_write_at(int fd, const void *bytes, size_t size, uint64_t offset) {
    for (size_t done = 0; done < size;) {
        ssize_t count = pwrite(fd, (const char *)bytes + done, size - done, (off_t)(offset + done));
        if (count < 0 && errno != EINTR)
            return fail_errno("cannot write");
        done += count > 0 ? (size_t)count : 0;
    }
    return 0;
}

bool file_read_text(const char *path, char *text, size_t capacity) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    ssize_t length = read(fd, text, capacity - 1);
    close(fd);
    text[length > 0 ? length : 0] = '\0';
    return length >= 0;
}

bool file_is_allowed(uint64_t size) {
    struct rlimit limit;
    return getrlimit(RLIMIT_FSIZE, &limit) || limit.rlim_cur >= size;
}

int memfd_sized(const char *name, uint64_t size) {
    if (!file_is_allowed(size))
        return fail(EFBIG, "cannot make shared memory: 'ulimit -f' allows no file that large");
    int fd = fd_keep_from_children(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (fd < 0 || ftruncate(fd, (off_t)size) ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW)) {
        fd_close(&fd);
        return fail_errno("cannot make shared memory");
    }
    return fd;
}

static bool has_seals(int fd, int wanted) {
    int seals = fcntl(fd, F_GET_SEALS);
    return seals >= 0 && (seals & wanted) == wanted;
}

bool memfd_holds(int fd, uint64_t size) {
    struct stat file;
    return has_seals(fd, F_SEAL_SHRINK) && fstat(fd, &file) == 0 && (uint64_t)file.st_size >= size;
}

int blob_create(const void *bytes, size_t size) {
    int fd = memfd_sized("carpool-table", size);
    if (fd < 0)
        return fd;
    errno = ENOMEM; /* what a short write means */
    if ((size && pwrite(fd, bytes, size, 0) != (ssize_t)size) ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE)) {
        fd_close(&fd);
        return fail_errno("cannot fill shared memory");
    }
    return fd;
}

bool blob_is_valid(int fd, uint64_t limit) {
    struct stat file;
    return has_seals(fd, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE) && fstat(fd, &file) == 0 &&
           (uint64_t)file.st_size <= limit;
}

int blob_read(int fd, void **bytes, size_t *size) {
    struct stat file;
    if (fstat(fd, &file))
        return fail_errno("cannot read shared memory");
    void *copy = malloc((size_t)file.st_size + 1);
    if (!copy)
        return fail_no_memory();
    int status = file_read_at(fd, copy, (size_t)file.st_size, 0);
    if (status < 0) {
        free(copy);
        return status;
    }
    *bytes = copy;
    *size = (size_t)file.st_size;
    return 0;
}

void close_other_fds(int kept) {
    DIR *listing = opendir("/proc/self/fd");
    if (!listing)
        return;
    for (const struct dirent *each = readdir(listing); each; each = readdir(listing)) {
        int fd = (int)strtol(each->d_name, NULL, 10);
        if (fd > STDERR_FILENO && fd != kept && fd != dirfd(listing))
            close(fd);
    }
    closedir(listing);
}

int random_fill(void *bytes, size_t size) {
    while (getrandom(bytes, size, 0) != (ssize_t)size)
        if (errno != EINTR)
            return fail_errno("cannot get random bytes");
    return 0;
}

void allow_more_fds(uint64_t more) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) || limit.rlim_cur >= limit.rlim_max)
        return;
    limit.rlim_cur += MIN(more, limit.rlim_max - limit.rlim_cur);
    setrlimit(RLIMIT_NOFILE, &limit);
}

bool path_home(const char *user, char home[PATH_MAX]) {
    const char *variable = *user ? NULL : secure_getenv("HOME");
    if (variable && variable[0] == '/')
        return text_copy(home, PATH_MAX, variable);
    struct passwd entry, *found = NULL;
    char scratch[4096];
    if (*user)
        getpwnam_r(user, &entry, scratch, sizeof scratch, &found);
    else
        getpwuid_r(geteuid(), &entry, scratch, sizeof scratch, &found);
    return found && text_copy(home, PATH_MAX, found->pw_dir);
}

const char *path_expand(const char *path, char expanded[PATH_MAX]) {
    if (path[0] != '~')
        return path;
    char first[NAME_MAX + 1];
    struct stat facts;
    size_t length = strcspn(path, "/");
    bool is_home = text_format(first, sizeof first, "%.*s", (int)length, path) &&
                   lstat(first, &facts) != 0 && path_home(first + 1, expanded);
    return is_home && text_append(expanded, PATH_MAX, "%s", path + length) ? expanded : path;
}

int path_make_folders(const char *path) {
    for (const char *slash = path; *slash && (slash = strchr(slash + 1, '/'));) {
        char folder[PATH_MAX];
        text_format(folder, sizeof folder, "%.*s", (int)(slash - path), path);
        if (access(folder, F_OK) && mkdir(folder, 0700) && errno != EEXIST)
            return fail_errno("cannot make %s", folder);
    }
    return 0;
}

int path_beside_code(const char *relative, char path[PATH_MAX]) {
    static const char anchor;
    Dl_info library;
    const struct link_map *object = NULL;
    if (!dladdr1(&anchor, &library, (void **)&object, RTLD_DL_LINKMAP) ||
        !realpath(*object->l_name ? object->l_name : "/proc/self/exe", path))
        return fail(ECONNREFUSED, "cannot tell where Carpool is installed");
    *strrchr(path, '/') = '\0';
    text_append(path, PATH_MAX, "/%s", relative);
    return 0;
}
