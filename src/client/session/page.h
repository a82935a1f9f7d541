/* The page that this process shares with the daemon. The process counts its spares and its traffic
 * there, and the daemon says whose turns and elastic memory are wanted. */
#pragma once

#include "device/device.h"
#include "protocol/listings.h"

extern _Atomic(tenant_page *) own_page; /* released once it is mapped, acquired by its readers */

/* NULL until the process has held something. */
static inline tenant_page *page_get(void) {
    return atomic_load_explicit(&own_page, memory_order_acquire);
}

/* Gives its fd, or a failure. */
int page_open(void);
void page_forget_in_child(void);

urgency page_urgency(uint64_t group);

/* NULL until the process has held something. */
elastic_page *page_of_elastics(void);

/* Under tables_lock(), once there is a page. */
int page_take_slot(uint32_t *slot);
void page_give_slot(uint32_t slot);

/* Under tables_lock(). Adds to the spare bytes on a device, and wraps around to subtract. False if
 * the page has no room for another device. */
bool page_count_spare(const device *device, bool of_copy, uint64_t bytes);

/* Drops what an earlier daemon has said. */
void page_clear_requests(void);
