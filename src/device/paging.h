/* A reserved range whose pages this process gives memory to, and takes it from, without the daemon.
 * A page without memory is mapped to zeros, for reading only, since kernels read past what they
 * use.
 *
 * On the host the pages lie in one sparse memfd, which has the bits of the page set after them. On
 * a card each page is an extent, since a driver unmaps only whole ones. One thread uses it at a
 * time. */
#pragma once

#include "base/page_set.h"
#include "device/reach.h"

typedef struct paging {
    const device *device;
    char *address;
    uint64_t size;      /* whole pages */
    page_set committed; /* which the caller marks */

    extent_handle extent; /* the memfd; or on a card, the zeros */
    struct card_page *pages;
    uint64_t bare_from, bare_to; /* no page of a card outside these lacks a mapping */
    void *spare_mapping;         /* on the host; or MAP_FAILED */
} paging;

/* End it after a failure too. The addresses stay reserved. On a card, drain before each call. */
int paging_begin(paging *paging, const device *device, char *address, uint64_t size,
                 uint64_t page_size);
void paging_end(paging *paging);
/* For a forked child, which has none of the mappings. */
void paging_forget(paging *paging);

/* Gives memory to a run that has none, or leaves it without. On the host the filler, or else zeros,
 * gives it its contents; on a card it has none yet. */
int paging_add(paging *paging, carpool_range run, const filler *filler);

/* Only on the host can this fail, which changes nothing. */
int paging_remove(paging *paging, carpool_range run);

/* Takes the memory of every page. Those that had some are a fault to touch until they get it again,
 * and the others may be until the second call. */
void paging_sleep(paging *paging);
int paging_wake(paging *paging);

/* Maps zeros where the calls above have left a card's pages without a mapping. Call it after them,
 * unless it is asleep. After a failure the next call tries again. */
int paging_cover(paging *paging);
