/* Which kernels of an OpenCL source wait, as far as its text shows. One that waits through an
 * included file is not found here; it is stopped when it does. */
#pragma once

#define WAITING_MARK "-DCARPOOL_WAITS_IN_%.*s=1 "

/* A WAITING_MARK for each function that waits, for the caller to free. NULL without memory. */
char *kernels_that_wait(const char *source);
