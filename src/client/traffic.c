#include "client/traffic.h"

traffic own_traffic;

void traffic_use_page(tenant_page *page) {
    for (unsigned i = 0; !page && i < OWNED_COUNTERS; i++)
        atomic_store_explicit(&own_traffic.owners[i], 0, memory_order_relaxed);
    atomic_store_explicit(&own_traffic.page, page, memory_order_release);
}

static bool own(unsigned index, uintptr_t self) {
    _Atomic uintptr_t *word = &own_traffic.owners[index];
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
