/* What the plugin that links to PMIx gives the library. Its calls give NULL, or why they failed. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define PMIX_PLUGIN_LIBRARY "libcarpool-pmix.so.1"
#define PMIX_PLUGIN_SYMBOL "carpool_pmix_plugin"

typedef struct pmix_plugin {
    const char *(*start)(int *rank, int *size, bool *one_machine);
    const char *(*broadcast)(void *bytes, size_t size); /* from rank 0 */
    void (*finish)(void);                               /* exit() does this too */
    void (*give_up)(void); /* if the process then exits with a failure, the whole job ends */
} pmix_plugin;
