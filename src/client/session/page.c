#include "client/session/page.h"

#include "base/error.h"
#include "base/file.h"
#include "base/fork.h"
#include "base/text.h"
#include "base/util.h"
#include "client/session/traffic.h"
#include "device/host.h"

#include <string.h>

_Atomic(tenant_page *) own_page;
_Atomic uintptr_t traffic_owners[OWNED_COUNTERS];
static const device *spare_devices[COUNT_OF((tenant_page){0}.entries)];
static bool has_elastics, slots_taken[ELASTIC_SLOTS];
static _Atomic uint32_t slots_used; /* ever; the rest of the page has no memory yet */

int page_open(void) {
    uint64_t size = sizeof(tenant_page) + sizeof(wanted_page);
    has_elastics = file_is_allowed(round_up(size + sizeof(elastic_page), host_page_size()));
    size += has_elastics ? sizeof(elastic_page) : 0;
    int fd = memfd_sized("carpool-page", round_up(size, host_page_size()));
    void *address = NULL;
    int status = fd < 0 ? fd : host_map_part(fd, 0, size, CARPOOL_READ_WRITE, &address);
    if (status != 0) {
        fd_close(&fd);
        return status;
    }
    atomic_store_explicit(&own_page, address, memory_order_release);
    return fd;
}

void page_forget_in_child(void) {
    for (unsigned i = 0; i < OWNED_COUNTERS; i++)
        atomic_init(&traffic_owners[i], 0);
    atomic_init(&own_page, NULL);
    memset(spare_devices, 0, sizeof spare_devices);
    memset(slots_taken, 0, sizeof slots_taken);
    atomic_init(&slots_used, 0);
}

static wanted_page *wanted(void) {
    tenant_page *page = page_get();
    return page ? (wanted_page *)(page + 1) : NULL;
}

urgency page_urgency(uint64_t group) {
    wanted_page *page = wanted();
    return page ? atomic_load_explicit(&page->urgencies[group % WANTED_SLOTS], memory_order_relaxed)
                : URGENCY_NONE;
}

elastic_page *page_of_elastics(void) {
    return wanted() ? (elastic_page *)(wanted() + 1) : NULL;
}

bool page_count_spare(const device *device, bool of_copy, uint64_t bytes) {
    size_t index = 0;
    while (index < COUNT_OF(spare_devices) && spare_devices[index] &&
           spare_devices[index] != device)
        index++;
    if (index == COUNT_OF(spare_devices))
        return false;
    struct spare_entry *entry = &page_get()->entries[index];
    if (!spare_devices[index])
        text_copy(entry->uuid, UUID_CAPACITY, device->uuid);
    spare_devices[index] = device;
    atomic_fetch_add_explicit(&entry->of_copies, of_copy ? bytes : 0, memory_order_relaxed);
    atomic_fetch_add_explicit(&entry->bytes, bytes, memory_order_release); /* see tenant_page */
    return true;
}

void page_clear_requests(void) {
    wanted_page *page = wanted();
    for (size_t i = 0; page && i < WANTED_SLOTS; i++)
        atomic_store_explicit(&page->urgencies[i], URGENCY_NONE, memory_order_relaxed);
    for (size_t i = 0; page && i < atomic_load_explicit(&slots_used, memory_order_relaxed); i++)
        atomic_store_explicit(&page_of_elastics()->slots[i].ceiling, 0, memory_order_relaxed);
}

int page_take_slot(uint32_t *slot) {
    if (!has_elastics)
        return fail(EFBIG, "'ulimit -f' allows too little");
    uint32_t index = 0;
    while (index < ELASTIC_SLOTS && slots_taken[index])
        index++;
    if (index == ELASTIC_SLOTS)
        return fail(EMFILE, "a process may have at most %d elastic buffers", ELASTIC_SLOTS);
    slots_taken[index] = true;
    if (index >= atomic_load_explicit(&slots_used, memory_order_relaxed))
        atomic_store_explicit(&slots_used, index + 1, memory_order_relaxed);
    struct elastic_slot *fresh = &page_of_elastics()->slots[index];
    atomic_store_explicit(&fresh->ceiling, 0, memory_order_relaxed);
    atomic_store_explicit(&fresh->committed, 0, memory_order_relaxed);
    atomic_store_explicit(&fresh->listens, 0, memory_order_relaxed);
    *slot = index;
    return 0;
}

void page_give_slot(uint32_t slot) {
    slots_taken[slot] = false;
}

static bool own(unsigned index, uintptr_t self) {
    _Atomic uintptr_t *word = &traffic_owners[index];
    uintptr_t owner = atomic_load_explicit(word, memory_order_relaxed);
    return owner == self ||
           (!owner && atomic_compare_exchange_strong_explicit(
                          word, &owner, self, memory_order_relaxed, memory_order_relaxed));
}

__attribute__((noinline)) /* or it would be part of every small transfer */
void traffic_count_elsewhere(tenant_page *page, bool write, uint64_t bytes) {
    uintptr_t self = traffic_thread();
    for (unsigned step = 0, home = traffic_home(self); step < OWNED_COUNTERS; step++) {
        unsigned index = (home + step) % OWNED_COUNTERS;
        if (own(index, self)) {
            traffic_add(&page->traffic[index], write, bytes);
            return;
        }
    }
    struct traffic_counter *shared = &page->traffic[OWNED_COUNTERS];
    atomic_fetch_add_explicit(write ? &shared->written : &shared->read, bytes,
                              memory_order_relaxed);
}
