/* Spill files, which hold host memory while it sleeps. They have no names, so they end with their
 * last fd. They go through the page cache, which the kernel writes out and reuses as it needs. */
#pragma once

#include <carpool.h>

/* Writes the parts of the memory at `address` side by side. */
int spill_write(const char *address, const carpool_range *parts, size_t count, int *fd);

/* For a filler, whose context points to the fd. */
int spill_read_piece(void *fd, char *to, uint64_t start, uint64_t end);

/* Fails if the kernel could not write part of the file out, so that what was read may be wrong. */
int spill_check(int fd);

void spill_close(int *fd);
