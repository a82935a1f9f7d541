/* Host memory that kernels use in place. These are under the group's lock, or on a hold that
 * nothing else refers to. */
#pragma once

#include "client/hold.h"

/* Gives where kernels on `device` find the start of the hold. */
int hold_expose(hold *hold, const device *device, void **address);

int exposures_drain(const hold *hold);
void exposures_end(hold *hold);

/* For a forked child, which must not call the drivers. */
void exposures_forget(hold *hold);
