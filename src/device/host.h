/* What host memory can do beyond the table of operations. */
#pragma once

#include "device/device.h"

/* The operations of every kind whose extents are host memory. */
extern const device_operations host_operations;

uint64_t host_page_size(void);

/* Memory as /proc/meminfo and this process's control groups limit it. */
void host_measure(uint64_t *total, uint64_t *available);

/* Maps part of an extent, at any offset. A forked child does not get the mapping. */
int host_map_part(int fd, uint64_t offset, uint64_t size, carpool_access access, void **address);
void host_unmap_part(void *address, uint64_t size);

/* The same at an address that is reserved. */
int host_map_at(void *address, uint64_t size, int fd, uint64_t offset, carpool_access access);

/* Gives a mapped part its pages. `filler` may be NULL. */
int host_back(int fd, uint64_t offset, void *address, uint64_t size, const filler *filler);

/* Lets forked children have a mapping. */
void host_inherit(void *address, uint64_t size);

/* Takes the page faults of a mapping now. */
void host_populate(void *address, uint64_t size);

/* Takes physical memory without mapping it. Unlike a touch, this reports a shortage. */
int host_allocate(int fd, uint64_t offset, uint64_t size);

/* Gives back the physical memory even if an importer still maps it. */
void host_discard(int fd, uint64_t offset, uint64_t size);

bool host_is_sealed(int fd);

/* Whether an fd from a tenant is an extent of this size, which that tenant could write. */
bool host_is_genuine(int fd, uint64_t size);
