/* The functions that stand in for the driver's. */
#include "preempt/preload/preload.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#define ADDRESS(symbol, ...) stub_##symbol,
#define NAME(symbol, ...) #symbol,
#define DEFINE(symbol, ...)                                                                        \
    static unsigned stub_##symbol(HOOK_PARAMETERS) {                                               \
        return forward(HOOK_##symbol, (word[]){a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p});   \
    }                                                                                              \
    __attribute__((visibility("default"), alias("stub_" #symbol))) entry_point symbol;

static unsigned forward(hook_id id, word *arguments);

HOOKS(DEFINE)

static entry_point *const stubs[] = {HOOKS(ADDRESS)};
static const char *const symbols[] = {HOOKS(NAME)};

void *driver_stub_named(const char *symbol) {
    hook_id id = symbol[0] == 'c' && symbol[1] == 'u' ? 0 : HOOK_COUNT;
    while (id < HOOK_COUNT && strcmp(symbols[id], symbol) != 0)
        id++;
    return id < HOOK_COUNT ? (void *)stubs[id] : NULL;
}

static entry_point *driver_function(hook_id id) {
    return (entry_point *)loaded_function(DRIVER_LIBRARY, symbols[id]);
}

static unsigned pass_on(hook_id id, word *arguments, entry_point *const *unused) {
    (void)unused;
    entry_point *function = driver_function(id);
    return function ? function(SPREAD(arguments)) : NO_SUCH_SYMBOL;
}

/* Nothing else could tell the user that the program is not being scheduled. */
static shim_entry *load_shim(void) {
    void *entry = shim_function(SHIM_ENTRY);
    if (!entry)
        dprintf(2, "carpool: CUDA is not being scheduled: %s\n", dlerror());
    return entry ? (shim_entry *)entry : pass_on;
}

/* Threads that race each load it. A lock here could deadlock with the dynamic linker's. */
static unsigned forward(hook_id id, word *arguments) {
    static _Atomic(shim_entry *) loaded; /* release and acquire, so that its relocation is seen */
    shim_entry *entry = atomic_load_explicit(&loaded, memory_order_acquire);
    if (!entry && !driver_function(id))
        return NO_SUCH_SYMBOL;
    if (!entry)
        atomic_store_explicit(&loaded, entry = load_shim(), memory_order_release);
    return entry(id, arguments, stubs);
}
