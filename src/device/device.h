/* Devices, and one table of operations on their memory. The daemon makes and exports extents;
 * tenants map, back and seal them. Every operation has finished when it returns. */
#pragma once

#include "base/private.h"

#include <carpool.h>
#include <stdatomic.h>

#define DEVICE_NAME_CAPACITY 48
#define DEVICE_MODEL_CAPACITY 64
#define DEVICE_PROBLEM_CAPACITY 256
#define MAX_DEVICES 64

/* Between processes, drivers name an extent by an fd or by a token. */
typedef struct extent_handle {
    int fd; /* -1 if there is none */
    bool has_native;
    uint64_t token;
    uint64_t native; /* the driver's handle, in this process */
} extent_handle;

#define NO_EXTENT ((extent_handle){.fd = -1})

typedef struct device device;

typedef struct device_operations {
    /* Extents are multiples of this. */
    uint64_t (*granularity)(const device *);
    /* The device's size, and how much of that a pool may count on. That is all of an accelerator.
     */
    int (*measure)(const device *, uint64_t *total, uint64_t *available);

    int (*create)(const device *, uint64_t size, extent_handle *extent);
    /* The number under which an exporter must allow this process, or 0. */
    int (*identify)(const device *, int32_t *importer);
    /* Makes a second handle, for `importer`. */
    int (*export)(const device *, extent_handle *extent, bool writable, int32_t importer,
                  extent_handle *copy);
    /* Leaves NO_EXTENT. On an accelerator, unmap first. */
    void (*release)(const device *, extent_handle *extent);

    int (*reserve)(const device *, uint64_t size, void **address);
    void (*unreserve)(const device *, void *address, uint64_t size);
    /* Maps a whole extent over a whole reservation, for the device and for the peers that reach it.
     * A forked child does not get the mapping. */
    int (*map)(const device *, extent_handle *extent, void *address, uint64_t size,
               carpool_access access);
    /* Keeps the addresses reserved. Drain first. */
    void (*unmap)(const device *, void *address, uint64_t size);

    /* Gives a new, mapped extent its contents: the filler's, or zeros if that is NULL. */
    int (*back)(const device *, const extent_handle *extent, void *address, uint64_t size,
                const filler *filler);
    /* Makes the mapping read-only, and on the host the extent too. A failure changes nothing. */
    int (*seal)(const device *, extent_handle *extent, void *address, uint64_t size);
    int (*zero)(const device *, void *address, uint64_t size);
    /* Each side is on this device or on the host. */
    int (*copy)(const device *, void *to, const void *from, uint64_t size);
    /* Waits for all the work that this process has given the device, and the peers that reach it.
     * -EBUSY while one of them is known to capture a graph, which the wait would break. */
    int (*drain)(const device *);

    /* Lets kernels reach host memory. Within a kind, expose memory to one device only, and then
     * locate it on any. Kinds that are on the host need only locate it. */
    int (*expose)(const device *, void *address, uint64_t size, bool read_only,
                  void **device_address);
    int (*locate)(const device *, void *address, void **device_address);
    void (*conceal)(const device *, void *address);
} device_operations;

typedef struct device_kind {
    const char *name;
    /* Loads the driver, and counts the devices that this process sees. Not called again after that.
     */
    int (*load)(int *count);
    /* Fills in a device, whose ordinal is set. */
    int (*describe)(device *, uint8_t uuid[16]);
    const device_operations *operations;
    const struct driver *driver; /* of an accelerator */
    bool on_host;                /* its extents are host memory, which the processor can touch */
    uint64_t alignment;          /* of a small buffer */
} device_kind;

struct device {
    const device_kind *kind;
    const device_operations *operations;
    int ordinal;
    char name[DEVICE_NAME_CAPACITY];
    char uuid[DEVICE_NAME_CAPACITY]; /* what the daemon knows it by; begins with the kind's name */
    char model[DEVICE_MODEL_CAPACITY];
    char problem[DEVICE_PROBLEM_CAPACITY]; /* if not empty, why it cannot be used */
    uint64_t granularity;                  /* of an accelerator */
    struct driver_session *session;        /* of an accelerator */
    uint64_t size;                         /* of an OpenCL device */
    bool needs_objects; /* an OpenCL device whose kernels take no host addresses */
};

extern const device host_device;
extern const device_kind cuda_kind, hip_kind, ascend_kind, opencl_kind;

/* The kinds other than the host; NULL past the end. */
#define DEVICE_KINDS 4
const device_kind *device_kind_at(size_t index);

/* Gives the devices of a kind, also those with a problem, or fails with why there are none. */
int device_kind_list(const device_kind *kind, const device **devices, size_t *count);

bool device_kind_is_loaded(const device_kind *kind);

/* By the name that a user gives; NULL means the host. These load only the driver concerned. */
int device_find(const char *name, const device **found);
int device_by_uuid(const char *uuid, const device **found);

/* A name in its full form, such as "cuda:0" for "cuda". It loads no driver. */
int device_spell(const char *name, char spelled[DEVICE_NAME_CAPACITY]);

void device_spell_uuid(const char *kind, const uint8_t uuid[16], char text[DEVICE_NAME_CAPACITY]);

/* The kind that a name or a uuid begins with, or NULL. */
const device_kind *device_kind_of(const char *name);

static inline bool device_on_host(const device *device) {
    return device->kind->on_host;
}

/* The size of the extent that holds `size` bytes. Even an empty one has an address. */
uint64_t device_extent_size(const device *device, uint64_t size);
