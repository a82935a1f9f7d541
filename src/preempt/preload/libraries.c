/* Finding the functions of other libraries, past our own dlsym(). */
#include "preempt/preload/preload.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

void *loaded_function(const char *library, const char *symbol) {
    void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    void *function = handle ? real_dlsym()(handle, symbol) : NULL;
    if (handle)
        dlclose(handle);
    dlerror();
    return function;
}

/* The shim is installed beside this library. */
void *shim_function(const char *symbol) {
    Dl_info self;
    char path[PATH_MAX] = SHIM_LIBRARY;
    const char *slash = dladdr((void *)shim_function, &self) ? strrchr(self.dli_fname, '/') : NULL;
    if (slash)
        snprintf(path, sizeof path, "%.*s/%s", (int)(slash - self.dli_fname), self.dli_fname,
                 SHIM_LIBRARY);
    void *shim = dlopen(path, RTLD_NOW);
    return shim ? real_dlsym()(shim, symbol) : NULL;
}
