/* Run with the preloaded library. It needs nothing but libc, so that it can run in an emulator. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

int main(void) {
    Dl_info ours;
    void *next = dlsym(RTLD_NEXT, "dlsym"); /* from here, the next is the preloaded one */
    if (dladdr(next, &ours) && strstr(ours.dli_fname, "preload") && dlsym(RTLD_DEFAULT, "puts") &&
        !dlsym(RTLD_DEFAULT, "cuLaunchKernel"))
        return 0;
    puts("dlsym() has lost its caller, or finds a driver that is not there");
    return 1;
}
