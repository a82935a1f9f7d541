/* Files, and memory passed between processes as files. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Reads exactly `size` bytes: -ENODATA if the file ends first. */
int file_read_at(int fd, void *bytes, size_t size, uint64_t offset);

int file_write_at(int fd, const void *bytes, size_t size, uint64_t offset);

/* Reads the start of a small file as a string. False, with no message, if it cannot. */
bool file_read_text(const char *path, char *text, size_t capacity);

/* Gives a memfd whose size cannot change, or a failure. */
int memfd_sized(const char *name, uint64_t size);

/* Whether `fd` is a memfd of at least `size` bytes that cannot shrink under a mapping. */
bool memfd_holds(int fd, uint64_t size);

/* A blob is a memfd that nobody can change. */
int blob_create(const void *bytes, size_t size);
bool blob_is_valid(int fd, uint64_t limit);
/* The caller frees *bytes, which has room for one more. */
int blob_read(int fd, void **bytes, size_t *size);

/* Closes every fd but the standard three and `kept`, which may be -1. */
void close_other_fds(int kept);

/* Raises the soft limit on fds by `more`, as far as the hard one allows. */
void allow_more_fds(uint64_t more);

/* A user's home folder; this user's if `user` is empty. False, with no message, if there is none.
 */
bool path_home(const char *user, char home[PATH_MAX]);

/* Gives `expanded`, with a home folder in place of a leading ~ or ~USER. Gives `path` if it has
 * neither, or if a file here has that very name. */
const char *path_expand(const char *path, char expanded[PATH_MAX]);

/* Makes the folders that lead to a file, for this user alone. */
int path_make_folders(const char *path);

/* A path relative to the folder of the library or program that has this code. */
int path_beside_code(const char *relative, char path[PATH_MAX]);

int random_fill(void *bytes, size_t size);

/* By the limit on the size of files, memfds included. Passing that would bring SIGXFSZ. */
bool file_is_allowed(uint64_t size);
