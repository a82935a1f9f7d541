/* What slows this machine down, for doctor. */
#pragma once

#include <jansson.h>

/* Appends an object with "topic" and "text" for each finding. */
int advice_gather(json_t *advice);
