/* The table of operations for memory on a card, over any vendor's driver. Each operation leaves the
 * thread's current device as it found it, and uses none of the program's streams. */
#include "base/error.h"
#include "base/fork.h"
#include "base/log.h"
#include "device/captures.h"
#include "device/driver.h"

#include <fcntl.h>

static uint64_t granularity(const device *device) {
    return device->granularity;
}

static int measure(const device *device, uint64_t *total, uint64_t *available) {
    int status = device->kind->driver->measure(device, total);
    *available = *total;
    return status;
}

static int create(const device *device, uint64_t size, extent_handle *extent) {
    extent_handle fresh = NO_EXTENT;
    int status = device->kind->driver->create(device, size, &fresh);
    fresh.has_native = true;
    if (status == 0)
        *extent = fresh;
    return status;
}

static int identify(const device *device, int32_t *importer) {
    int status = 0;
    *importer = 0;
    if (device->kind->driver->identify)
        VISIT(device, status, driver->identify(importer));
    return status;
}

/* Read-only access is the importer's choice: no driver can enforce it. */
static int export(const device *device, extent_handle *extent, bool writable, int32_t importer,
                  extent_handle *copy) {
    (void)writable;
    const driver *driver = device->kind->driver;
    extent_handle fresh = NO_EXTENT;
    int status = 0;
    if (extent->fd < 0)
        status = extent->has_native ? driver->export(device, extent, importer, &fresh)
                                    : fail(ESTALE, "its memory was made by a daemon that has gone");
    if (status == 0 && extent->fd >= 0) {
        fresh.fd = fcntl(extent->fd, F_DUPFD_CLOEXEC, 0);
        status = fresh.fd < 0 ? fail_errno("cannot pass on device memory") : 0;
    }
    if (status == 0 && fd_keep_from_children(fresh.fd) >= 0)
        fcntl(fresh.fd, F_SETFD, FD_CLOEXEC);
    if (status == 0)
        *copy = fresh;
    return status;
}

static void release(const device *device, extent_handle *extent) {
    if (extent->has_native)
        device->kind->driver->release(device, extent);
    fd_close(&extent->fd);
    *extent = NO_EXTENT;
}

static int reserve(const device *device, uint64_t size, void **address) {
    int status = 0;
    VISIT(device, status, driver->reserve(device, size, address));
    return status;
}

static void unreserve(const device *device, void *address, uint64_t size) {
    TIDY(device, driver->unreserve(address, size));
}

/* Without NVSwitch, a card can have only so many peers. */
static int protect(const device *device, uint32_t others, void *address, uint64_t size,
                   bool writable) {
    const driver *driver = device->kind->driver;
    if (others && driver->protect(device, others, address, size, writable) == 0)
        return 0;
    if (others)
        LOG(WARNING, DEVICE, "other cards cannot reach memory on %s: %s", device->name,
            carpool_error());
    return driver->protect(device, 0, address, size, writable);
}

int card_import_and_map(const device *card, uint32_t others, extent_handle *extent, void *address,
                        uint64_t size, bool writable) {
    const driver *driver = card->kind->driver;
    int status = extent->has_native ? 0 : driver->import(card, extent);
    extent->has_native = status == 0;
    if (status == 0)
        status = driver->map(extent->native, address, size);
    if (status < 0)
        return status;
    status = protect(card, others, address, size, writable);
    if (status < 0)
        driver->unmap(address, size);
    return status;
}

static int map(const device *device, extent_handle *extent, void *address, uint64_t size,
               carpool_access access) {
    if (access == CARPOOL_COPY_ON_WRITE)
        return fail(EINVAL, "only host memory can be copied on write, and it is on %s",
                    device->name);
    int status = 0;
    VISIT(device, status,
          card_import_and_map(device, card_peers(device), extent, address, size,
                              access == CARPOOL_READ_WRITE));
    return status;
}

static void unmap(const device *device, void *address, uint64_t size) {
    TIDY(device, driver->unmap(address, size));
}

static int drain(const device *device) {
    if (captures_involve(device))
        return fail(EBUSY, CAPTURE_ADVICE);
    int status = 0;
    VISIT(device, status, driver->drain());
    for (uint32_t left = card_peers(device); left && status == 0; left &= left - 1)
        if (device->kind->driver->has_context(card_sibling(device, left)))
            VISIT(card_sibling(device, left), status, driver->drain());
    return status;
}

static int seal(const device *device, extent_handle *extent, void *address, uint64_t size) {
    (void)extent;
    int status = 0;
    VISIT(device, status, protect(device, card_peers(device), address, size, false));
    return status;
}

/* A NULL source stands for zeros. */
static int run_on_stream(const device *device, void *to, const void *from, uint64_t size) {
    const driver *driver = device->kind->driver;
    void *stream = NULL;
    int status = stream_borrow(device, &stream);
    if (status < 0)
        return status;
    return stream_return(device, stream,
                         from ? driver->copy(to, from, size, stream)
                              : driver->zero(to, size, stream));
}

static int copy(const device *device, void *to, const void *from, uint64_t size) {
    int status = 0;
    if (size)
        VISIT(device, status, run_on_stream(device, to, from, size));
    return status;
}

static int zero(const device *device, void *address, uint64_t size) {
    return copy(device, address, NULL, size);
}

static int back(const device *device, const extent_handle *extent, void *address, uint64_t size,
                const filler *filler) {
    (void)extent;
    if (!filler)
        return zero(device, address, size);
    int status = 0;
    VISIT(device, status, staging_upload(device, address, size, filler));
    return status;
}

static int expose_and_locate(const driver *driver, void *address, uint64_t size, bool read_only,
                             void **device_address) {
    *device_address = NULL;
    int status = driver->expose(address, size, read_only, device_address);
    if (status < 0 || *device_address)
        return status;
    status = driver->locate(address, device_address);
    if (status < 0)
        driver->conceal(address);
    return status;
}

static int expose(const device *device, void *address, uint64_t size, bool read_only,
                  void **device_address) {
    if (read_only && !device->kind->driver->exposes_read_only)
        return fail(ENOTSUP, "its driver can pin only writable memory; copy this to the device");
    int status = 0;
    VISIT(device, status, expose_and_locate(driver, address, size, read_only, device_address));
    return status;
}

static int locate(const device *device, void *address, void **device_address) {
    int status = 0;
    VISIT(device, status, driver->locate(address, device_address));
    return status;
}

static void conceal(const device *device, void *address) {
    TIDY(device, driver->conceal(address));
}

const device_operations accelerator_operations = {
    .granularity = granularity,
    .measure = measure,
    .create = create,
    .identify = identify,
    .export = export,
    .release = release,
    .reserve = reserve,
    .unreserve = unreserve,
    .map = map,
    .unmap = unmap,
    .back = back,
    .seal = seal,
    .zero = zero,
    .copy = copy,
    .drain = drain,
    .expose = expose,
    .locate = locate,
    .conceal = conceal,
};
