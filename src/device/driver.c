/* Loading a vendor's library, which is never unloaded; and what a session keeps. */
#include "device/driver.h"

#include "base/error.h"
#include "base/log.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static int open_library(const char *const *names, void **library) {
    for (const char *const *name = names; *name && !*library; name++)
        *library = dlopen(*name, RTLD_NOW | RTLD_NOLOAD);
    int status = 0;
    for (const char *const *name = names; *name && !*library; name++) {
        *library = dlopen(*name, RTLD_NOW);
        const char *reason = *library ? NULL : dlerror();
        if (reason && status == 0)
            status = strstr(reason, *name) && strstr(reason, "No such file")
                         ? fail(ENODEV, "no driver: %s is not installed", *name)
                         : fail(ENODEV, "the driver does not load: %s", reason);
    }
    return *library ? 0 : -ENODEV;
}

int driver_open(const char *const *libraries, const char *const *symbols, void *table) {
    void *library = NULL;
    int status = open_library(libraries, &library);
    LOG(INFO, DEVICE, "%s: %s", libraries[0], status == 0 ? "loaded" : carpool_error());
    for (size_t i = 0; status == 0 && symbols[i]; i++) {
        void *function = dlsym(library, symbols[i]);
        if (!function)
            return fail(ENODEV, "the driver is too old: it has no %s", symbols[i]);
        memcpy((char *)table + i * sizeof function, &function, sizeof function);
    }
    return status;
}

void driver_find_optional(const char *const *libraries, const char *const *symbols, void *table) {
    void *library = NULL;
    for (size_t i = 0; open_library(libraries, &library) == 0 && symbols[i]; i++) {
        void *function = dlsym(library, symbols[i]);
        memcpy((char *)table + i * sizeof function, &function, sizeof function);
    }
    dlerror();
}

int driver_failed(int status) {
    LOG(ERROR, DEVICE, "%s", carpool_error());
    return status;
}

/* Release and acquire, so that the next user sees what the last one did. */
void *idle_put(_Atomic(void *) slots[IDLE_LIMIT], void *thing) {
    for (size_t i = 0; thing && i < IDLE_LIMIT; i++)
        thing = atomic_exchange_explicit(&slots[i], thing, memory_order_acq_rel);
    return thing;
}

void *idle_take(_Atomic(void *) slots[IDLE_LIMIT]) {
    void *thing = NULL;
    for (size_t i = 0; !thing && i < IDLE_LIMIT; i++)
        thing = atomic_exchange_explicit(&slots[i], NULL, memory_order_acquire);
    return thing;
}

int stream_borrow(const device *device, void **stream) {
    *stream = idle_take(device->session->idle_streams);
    return *stream ? 0 : device->kind->driver->stream_create(stream);
}

int stream_return(const device *device, void *stream, int status) {
    const driver *driver = device->kind->driver;
    saved_error first;
    if (status < 0)
        error_save(&first);
    int waited = driver->stream_wait(stream); /* even so, since earlier work may be running */
    if (status < 0)
        error_restore(&first);
    if ((stream = idle_put(device->session->idle_streams, stream)))
        driver->stream_destroy(stream);
    return status < 0 ? status : waited;
}

uint32_t card_peers(const device *card) {
    uint64_t peers = atomic_load_explicit(&card->session->peers, memory_order_relaxed);
    const driver *driver = card->kind->driver;
    const device *all = card - card->ordinal;
    if (peers || !driver->reaches)
        return (uint32_t)peers;
    for (const device *each = all; each < all + card->session->kind_count; each++)
        if (each != card && !*each->problem && driver->reaches(each, card, false))
            peers |= (uint64_t)1 << each->ordinal;
    atomic_store_explicit(&card->session->peers, peers | PEERS_KNOWN, memory_order_relaxed);
    return (uint32_t)peers;
}
