/* Finding a rank that has exited without joining a fence, for which a launcher would wait for ever.
 * Neither way sees every such rank; docs/openshmem.md says which they miss. */
#pragma once

#include <pmix.h>

/* NULL if none is known. */
const char *find_absence(const pmix_proc_t *self);
