/* dlsym(), which is how the CUDA runtime and most libraries find the driver.
 *
 * libc's looks at its return address, to know whose RTLD_NEXT and RTLD_DEFAULT are meant. So ours
 * is a few instructions that ask where to go, and jump there with the caller's frame untouched. It
 * runs before the sanitizers have started, and so must not allocate. */
#include "preempt/preload/nvml.h"
#include "preempt/preload/preload.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

// clang-format off
#if defined(__x86_64__)
#define FIRST_VERSION "GLIBC_2.2.5"
#define TRAMPOLINE                                                                                 \
    "endbr64\n"                                                                                    \
    "mov (%rsp), %rdx\n"                                                                           \
    "push %rdi; push %rsi; push %rdx; .cfi_adjust_cfa_offset 24\n"                                 \
    "call route_dlsym\n"                                                                           \
    "pop %rdx; pop %rsi; pop %rdi; .cfi_adjust_cfa_offset -24\n"                                   \
    "jmp *%rax\n"
#elif defined(__aarch64__)
#define FIRST_VERSION "GLIBC_2.17"
#define TRAMPOLINE                                                                                 \
    "hint 34\n" /* bti c */                                                                        \
    "stp x29, x30, [sp, -32]!; .cfi_def_cfa_offset 32; .cfi_offset 30, -24\n"                      \
    "stp x0, x1, [sp, 16]\n"                                                                       \
    "mov x2, x30\n"                                                                                \
    "bl route_dlsym\n"                                                                             \
    "mov x16, x0\n"                                                                                \
    "ldp x0, x1, [sp, 16]\n"                                                                       \
    "ldp x29, x30, [sp], 32; .cfi_def_cfa_offset 0; .cfi_restore 30\n"                             \
    "br x16\n"
#else
#error "Carpool runs on x86-64 and arm64"
#endif

__asm__(".pushsection .text; .globl dlsym; .type dlsym, %function; .p2align 4\n"
        "dlsym: .cfi_startproc\n" TRAMPOLINE ".cfi_endproc; .size dlsym, . - dlsym; .popsection");
// clang-format on

symbol_finder *real_dlsym(void) {
    static _Atomic(void *) found; /* relaxed: every thread finds the same */
    void *function = atomic_load_explicit(&found, memory_order_relaxed);
    if (!function) {
        function = dlvsym(RTLD_NEXT, "dlsym", FIRST_VERSION);
        atomic_store_explicit(&found, function, memory_order_relaxed);
    }
    return (symbol_finder *)function;
}

/* The driver's own look-ups would recurse, and Carpool's must work while the program is held. */
static bool is_exempt(const void *caller) {
    Dl_info object;
    const char *name =
        dladdr(caller, &object) && object.dli_fname ? basename(object.dli_fname) : "";
    return strncmp(name, "libcuda.so", 10) == 0 || strncmp(name, "libnvidia-ml.so", 15) == 0 ||
           strncmp(name, "libcarpool", 10) == 0;
}

/* Our own export does not count as found unless there is a driver behind it. */
static void *find_hooked(void *handle, const char *name) {
    void *ours = driver_stub_named(name);
    void *drivers = loaded_function(ours ? DRIVER_LIBRARY : NVML_LIBRARY, name);
    ours = ours ?: nvml_stub_named(name);
    void *found = real_dlsym()(handle, name);
    if (found == ours && !drivers) {
        /* Volatile, since a tail call would ask on the program's behalf, and find ours again. */
        void *volatile next = real_dlsym()(RTLD_NEXT, name);
        return next;
    }
    return found && found == drivers ? ours : found;
}

__attribute__((used)) symbol_finder *route_dlsym(void *handle, const char *name,
                                                 const void *caller) {
    tell_load_watcher();
    bool hooked = handle != RTLD_NEXT && name &&
                  (driver_stub_named(name) || nvml_stub_named(name)) && !is_exempt(caller);
    return hooked ? find_hooked : real_dlsym();
}
