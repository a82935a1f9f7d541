/* Devices: one table of operations for each kind. The daemon makes and exports extents; tenants
 * map, back and seal them. */
#pragma once

#include "base/private.h"

#include <carpool.h>
#include <sys/types.h>

#define DEVICE_NAME_CAPACITY 48

/* Drivers name an extent by an fd or by a token. */
typedef struct extent_handle {
    int fd; /* -1 if there is none */
    uint64_t token;
} extent_handle;

#define NO_EXTENT ((extent_handle){.fd = -1})

typedef struct device {
    const char *name;
    const char *uuid; /* what the daemon knows it by */

    /* Extents are multiples of this. */
    uint64_t (*granularity)(void);
    /* The device's size, and what this process could take of it now. */
    void (*measure)(uint64_t *total, uint64_t *available);

    /* Makes an extent without backing. */
    int (*create)(uint64_t size, extent_handle *extent);
    /* Makes a second handle, which `importer` may use. */
    int (*export)(const extent_handle *extent, bool writable, pid_t importer, extent_handle *copy);
    void (*release)(extent_handle *extent);
    bool (*is_sealed)(const extent_handle *extent);
    /* Whether a handle from a tenant is an extent of this size, which that tenant could write. */
    bool (*is_genuine)(const extent_handle *extent, uint64_t size);

    /* Maps part of an extent, at any offset. Only an `inherited` mapping survives a fork. */
    int (*map)(const extent_handle *extent, uint64_t offset, uint64_t size, carpool_access access,
               bool inherited, void **address);
    void (*unmap)(void *address, uint64_t size);
    /* Takes zeroed physical memory for a new extent, which is mapped whole at `address`. `filler`
     * may be NULL. */
    int (*back)(const extent_handle *extent, void *address, uint64_t size, const filler *filler);
    /* Takes the page faults of a mapping now. */
    void (*populate)(void *address, uint64_t size);
    /* Gives back the physical memory even if an importer still maps it. */
    void (*discard)(const extent_handle *extent, uint64_t size);
    /* Forbids all further writes, leaving the mapping read-only. A failure leaves it as it was. */
    int (*seal)(const extent_handle *extent, void *address, uint64_t size);
    /* Makes a mapping `inherited`. */
    void (*inherit)(void *address, uint64_t size);
} device;

extern const device host_device;

#define MAX_DEVICES 64

/* NULL past the end. */
const device *device_at(size_t index);
const device *device_by_uuid(const char *uuid);

/* By the name that a user gives; NULL means the host. */
int device_find(const char *name, const device **found);

/* The size of the extent that holds `size` bytes. Even an empty one has an address. */
uint64_t device_extent_size(const device *device, uint64_t size);

/* The host's measure(): memory as /proc/meminfo and this process's control groups limit it. */
void host_measure(uint64_t *total, uint64_t *available);
