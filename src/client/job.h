/* This process's job. */
#pragma once

#include "client/connection.h"

/* What tells it from others of its name. */
uint64_t job_run(void);

/* Sends the settings that it was started with, and has given itself, through `send`. */
int job_describe(int (*send)(call *, instant), instant deadline);
