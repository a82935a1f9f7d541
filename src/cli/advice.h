/* What slows this machine down, for doctor. */
#pragma once

#include <jansson.h>

/* Appends an object with "topic" and "text" for each finding. Both are one line of plain text. It
 * forks, so call it before a driver is loaded. With no daemon, it says nothing about drivers. */
int advice_gather(json_t *advice);
