/* Registering regions, looking them up, and letting them sleep: where regions meet requests. */
#pragma once

#include "transfer/request/request.h"

/* Begins to deregister: nothing new touches the region. A task waits for this engine's own copies.
 */
void region_withdraw(carpool_region *region);

/* Waits until the copies that were fenced have ended: those of `peer`, or if that is NULL all. The
 * deadline is not for the region's late uses, which no peer can hold up. */
int region_await_copies(carpool_region *region, const carpool_peer *peer, instant deadline);

/* decommit.c. Takes the lock, and returns once nothing uses the pages that have left the region's
 * set. Transfers of other pages go on. */
int region_leave_pages(carpool_region *region, instant deadline);

extern const pin_suspender region_suspender;
extern service lookup_service, suspension_service;
