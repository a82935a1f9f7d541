#include "device/paging.h"

#include "base/error.h"
#include "base/text.h"
#include "device/host.h"

#include <stdlib.h>
#include <sys/mman.h>

typedef struct card_page {
    enum {
        PAGE_BARE,
        PAGE_ZEROS,
        PAGE_OWN
    } mapping;
    uint64_t native;
} card_page;

static uint64_t page_size(const paging *paging) {
    return paging->committed.page_size;
}

static uint64_t set_size(const paging *paging) {
    return round_up(page_set_size(paging->size, page_size(paging)), host_page_size());
}

/* The kernel refuses a mapping for want of memory only when the process has too many. */
static int explain_mappings(int status) {
    return status == -ENOMEM ? fail(ENOMEM, "its pages are in too many separate runs; commit "
                                            "neighbouring ones, or raise vm.max_map_count")
                             : status;
}

static void *map_spare(void) {
    return mmap(NULL, 1, PROT_NONE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

static int try_to_map_zeros(const paging *paging, carpool_range run) {
    return mmap(paging->address + run.offset, run.size, PROT_READ,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0) == MAP_FAILED
               ? explain_mappings(fail_errno("cannot map %s", size_format(run.size).text))
               : 0;
}

/* A process can get one mapping more than its limit. The kernel then refuses every other, even one
 * that would join runs, until the spare has gone. */
static int map_host_zeros(paging *paging, carpool_range run) {
    int status = try_to_map_zeros(paging, run);
    if (status == -ENOMEM && paging->spare_mapping != MAP_FAILED) {
        munmap(paging->spare_mapping, 1);
        paging->spare_mapping = MAP_FAILED;
        status = try_to_map_zeros(paging, run);
    }
    if (paging->spare_mapping == MAP_FAILED)
        paging->spare_mapping = map_spare();
    return status;
}

static int begin_on_host(paging *paging) {
    void *bits = NULL;
    int status =
        host_operations.create(paging->device, paging->size + set_size(paging), &paging->extent);
    if (status == 0)
        status = host_map_part(paging->extent.fd, paging->size, set_size(paging),
                               CARPOOL_READ_WRITE, &bits);
    paging->committed.bits = bits;
    return status ?: paging_wake(paging);
}

static int add_on_host(paging *paging, carpool_range run, const filler *filler) {
    char *address = paging->address + run.offset;
    int fd = paging->extent.fd;
    int status =
        explain_mappings(host_map_at(address, run.size, fd, run.offset, CARPOOL_READ_WRITE))
            ?: host_back(fd, run.offset, address, run.size, filler);
    if (status < 0) {
        saved_error error;
        error_save(&error);
        map_host_zeros(paging, run);
        host_discard(fd, run.offset, run.size);
        error_restore(&error);
    }
    return status;
}

static int begin_on_card(paging *paging) {
    const device *card = paging->device;
    uint64_t count = paging->size / page_size(paging), granule = card->granularity;
    paging->committed.bits = calloc(1, set_size(paging));
    paging->pages = calloc(count, sizeof *paging->pages);
    if (!paging->committed.bits || !paging->pages)
        return fail_no_memory();
    paging->bare_to = count;
    int status = card->operations->create(card, granule, &paging->extent);
    if (status == 0)
        status = card->operations->map(card, &paging->extent, paging->address, granule,
                                       CARPOOL_READ_WRITE);
    if (status != 0)
        return status;
    status = card->operations->zero(card, paging->address, granule);
    card->operations->unmap(card, paging->address, granule);
    return status ?: paging_cover(paging);
}

static void unmap_card_zeros(const paging *paging, char *address, uint64_t size) {
    const device *card = paging->device;
    for (uint64_t at = 0; at < size; at += card->granularity)
        card->operations->unmap(card, address + at, card->granularity);
}

static int map_card_zeros(paging *paging, uint64_t index) {
    const device *card = paging->device;
    char *address = paging->address + index * page_size(paging);
    for (uint64_t at = 0; at < page_size(paging); at += card->granularity) {
        int status = card->operations->map(card, &paging->extent, address + at, card->granularity,
                                           CARPOOL_READ);
        if (status < 0) {
            unmap_card_zeros(paging, address, at);
            return status;
        }
    }
    paging->pages[index].mapping = PAGE_ZEROS;
    return 0;
}

static void make_bare(paging *paging, uint64_t index) {
    const device *card = paging->device;
    card_page *page = &paging->pages[index];
    char *address = paging->address + index * page_size(paging);
    if (page->mapping == PAGE_ZEROS)
        unmap_card_zeros(paging, address, page_size(paging));
    if (page->mapping == PAGE_OWN) {
        card->operations->unmap(card, address, page_size(paging));
        card->operations->release(card, &(extent_handle){-1, true, .native = page->native});
    }
    page->mapping = PAGE_BARE;
    paging->bare_from = paging->bare_from < paging->bare_to ? MIN(paging->bare_from, index) : index;
    paging->bare_to = MAX(paging->bare_to, index + 1);
}

static int add_card_page(paging *paging, uint64_t index) {
    const device *card = paging->device;
    extent_handle fresh = NO_EXTENT;
    int status = card->operations->create(card, page_size(paging), &fresh);
    if (status < 0)
        return status;
    make_bare(paging, index);
    status = card->operations->map(card, &fresh, paging->address + index * page_size(paging),
                                   page_size(paging), CARPOOL_READ_WRITE);
    if (status < 0)
        card->operations->release(card, &fresh);
    else
        paging->pages[index] = (card_page){PAGE_OWN, fresh.native};
    return status;
}

int paging_begin(paging *paging, const device *device, char *address, uint64_t size,
                 uint64_t page_size) {
    *paging = (struct paging){device,
                              address,
                              size,
                              .committed.page_size = page_size,
                              .extent = NO_EXTENT,
                              .spare_mapping = MAP_FAILED};
    return device_on_host(device) ? begin_on_host(paging) : begin_on_card(paging);
}

void paging_forget(paging *paging) {
    if (paging->spare_mapping != MAP_FAILED)
        munmap(paging->spare_mapping, 1);
    if (!device_on_host(paging->device))
        free((void *)paging->committed.bits);
    free(paging->pages);
}

void paging_end(paging *paging) {
    for (uint64_t i = 0; paging->pages && i < paging->size / page_size(paging); i++)
        make_bare(paging, i);
    if (device_on_host(paging->device) && paging->committed.bits) {
        paging_sleep(paging); /* which frees the pages although a peer maps them */
        host_unmap_part((void *)paging->committed.bits, set_size(paging));
    }
    paging->device->operations->release(paging->device, &paging->extent);
    paging_forget(paging);
}

int paging_add(paging *paging, carpool_range run, const filler *filler) {
    if (device_on_host(paging->device))
        return add_on_host(paging, run, filler);
    for (uint64_t at = 0; at < run.size; at += page_size(paging)) {
        int status = add_card_page(paging, (run.offset + at) / page_size(paging));
        if (status < 0) {
            paging_remove(paging, (carpool_range){run.offset, at});
            return status;
        }
    }
    return 0;
}

int paging_remove(paging *paging, carpool_range run) {
    for (uint64_t at = 0; paging->pages && at < run.size; at += page_size(paging))
        make_bare(paging, (run.offset + at) / page_size(paging));
    int status = paging->pages ? 0 : map_host_zeros(paging, run);
    if (status == 0 && !paging->pages)
        host_discard(paging->extent.fd, run.offset, run.size);
    return status;
}

/* A card's zeros stay, since mapping them again would take as long as the range is large. */
void paging_sleep(paging *paging) {
    for (uint64_t i = 0; paging->pages && i < paging->size / page_size(paging); i++)
        if (paging->pages[i].mapping == PAGE_OWN)
            make_bare(paging, i);
    if (paging->pages)
        return;
    host_operations.unmap(paging->device, paging->address, paging->size);
    host_discard(paging->extent.fd, 0, paging->size);
}

int paging_wake(paging *paging) {
    return paging->pages ? 0 : map_host_zeros(paging, (carpool_range){0, paging->size});
}

int paging_cover(paging *paging) {
    for (; paging->bare_from < paging->bare_to; paging->bare_from++) {
        bool is_bare = paging->pages[paging->bare_from].mapping == PAGE_BARE;
        int status = is_bare ? map_card_zeros(paging, paging->bare_from) : 0;
        if (status < 0)
            return status;
    }
    paging->bare_from = paging->bare_to = 0;
    return 0;
}
