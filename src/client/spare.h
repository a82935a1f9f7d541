/* Spares: extents whose buffers have closed, kept mapped for the same group to use again. They go
 * back after a while, or at once when the daemon asks. */
#pragma once

#include "client/hold.h"

/* Makes the tenant_page, in which the daemon reads what is spare. Gives its fd, or a failure. */
int spare_open_page(void);

/* Takes a hold that nothing refers to, or gives false. */
bool spare_keep(hold *hold);

/* One of at least `size` and little more, with its old contents and one reference; or NULL. */
hold *spare_take(const carpool_group *group, const device *device, uint64_t size);

/* Releases those of a group, or of all if that is NULL, that are kept until `until` or earlier.
 * Gives whether any are left. */
bool spare_release(const carpool_group *group, instant until);

void spare_reset_in_child(void);
