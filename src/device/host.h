/* What host memory can do beyond the table of operations. */
#pragma once

#include "device/device.h"

#include <sys/mman.h>

#ifndef MADV_POPULATE_READ /* Linux 5.14 */
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif

#include <sys/types.h>

/* The operations of every kind whose extents are host memory. */
extern const device_operations host_operations;

#define HOST_HUGE_PAGE ((uint64_t)2 << 20)

uint64_t host_page_size(void);

/* Memory as /proc/meminfo and this process's control groups limit it. */
void host_measure(uint64_t *total, uint64_t *available);

#define WHOLE_MACHINE UINT32_MAX
#define CONTROL_GROUP_CAPACITY 320

/* What this process may still take, less a margin, and what limits that. */
typedef struct host_room {
    uint64_t bytes, margin;
    uint32_t levels; /* how far above the process's own that control group is, or WHOLE_MACHINE */
} host_room;

host_room host_find_room(void);

/* The path of a process's group in the memory hierarchy, or "" if that cannot be read. */
void host_control_group(pid_t pid, char path[CONTROL_GROUP_CAPACITY]);

/* Past a control group's limit the kernel kills instead of refusing. So before each piece of memory
 * is taken, the first says whether the last look at the limits still vouches for it. If not, the
 * second looks again, and fails unless there is room for all that is still needed. */
bool host_spend_credit(uint64_t piece);
int host_check_room(uint64_t needed);
bool host_is_near_a_limit(void);

/* Maps part of an extent, at any offset. A forked child does not get the mapping. */
int host_map_part(int fd, uint64_t offset, uint64_t size, carpool_access access, void **address);
void host_unmap_part(void *address, uint64_t size);

/* The same at an address that is reserved. */
int host_map_at(void *address, uint64_t size, int fd, uint64_t offset, carpool_access access);

/* Gives a mapped part its pages, or -ENOMEM. `filler` may be NULL. */
int host_back(int fd, uint64_t offset, void *address, uint64_t size, const filler *filler);

/* Lets forked children have a mapping. */
void host_inherit(void *address, uint64_t size);

/* Takes the page faults of a mapping now. */
void host_populate(void *address, uint64_t size);

/* What is still to be backed of a part. */
uint64_t host_unbacked(int fd, uint64_t size);

/* Takes physical memory without mapping it, or gives -ENOMEM. */
int host_allocate(int fd, uint64_t offset, uint64_t size);

/* Gives back the physical memory even if an importer still maps it. */
void host_discard(int fd, uint64_t offset, uint64_t size);

bool host_is_sealed(int fd);

/* A mark on an extent lasts for as long as any process has the page that the first gives, which
 * children inherit. It gives NULL after a failure. */
void *host_mark(int fd);
bool host_is_marked(int fd);

/* Whether an fd from a tenant is an extent of this size, which that tenant could write. */
bool host_is_genuine(int fd, uint64_t size);
