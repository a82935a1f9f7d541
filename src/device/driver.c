/* Loading a vendor's library. It is never unloaded. */
#include "device/driver.h"

#include "base/error.h"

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
    for (size_t i = 0; status == 0 && symbols[i]; i++) {
        void *function = dlsym(library, symbols[i]);
        if (!function)
            return fail(ENODEV, "the driver is too old: it has no %s", symbols[i]);
        memcpy((char *)table + i * sizeof function, &function, sizeof function);
    }
    return status;
}

int driver_session_create(device *device, int handle) {
    device->session = calloc(1, sizeof *device->session);
    if (!device->session)
        return fail_no_memory();
    device->session->handle = handle;
    return 0;
}
