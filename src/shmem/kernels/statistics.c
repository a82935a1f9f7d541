/* Kernels count in their bridge's world; this reads the counts. */
#include "base/settings.h"
#include "shmem/kernels/bridge.h"

#include <inttypes.h>

static _Atomic int chosen = -1; /* by the program; relaxed */

bool statistics_are_on(void) {
    int on = atomic_load_explicit(&chosen, memory_order_relaxed);
    return on < 0 ? setting_get(SETTING_SHMEM_STATS) != NULL : on;
}

static uint64_t processor_ticks(void) {
#if defined(__x86_64__)
    return __builtin_ia32_rdtsc();
#else
    uint64_t ticks = 0;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
    return ticks;
#endif
}

static double processor_tick;

static void calibrate(void) {
    instant began = clock_now();
    uint64_t first = processor_ticks();
    wait_for_fd(-1, 0, began + 5 * MILLISECOND);
    processor_tick = (double)(clock_now() - began) / SECOND / (double)(processor_ticks() - first);
}

/* Kernels may be adding to them. */
static void move_words(const bridge *bridge, carpool_word *to, const carpool_word *from,
                       size_t count) {
    for (size_t i = 0; i < count && !bridge->card; i++)
        __atomic_store_n(to + i, __atomic_load_n(from + i, __ATOMIC_RELAXED), __ATOMIC_RELAXED);
    if (bridge->card)
        bridge_copy(bridge, to, from, count * sizeof *to);
}

void shmemx_stats_enable(int on) {
    atomic_store_explicit(&chosen, on != 0, memory_order_relaxed);
    for (int which = 0; which < BRIDGES; which++) {
        const bridge *bridge = bridge_at(which);
        if (bridge)
            move_words(bridge, &bridge->world->measuring, &(carpool_word){on != 0}, 1);
    }
}

void shmemx_stats_reset(void) {
    static const carpool_word zeros[CARPOOL_COUNTERS];
    for (int which = 0; which < BRIDGES; which++) {
        const bridge *bridge = bridge_at(which);
        if (bridge)
            move_words(bridge, bridge->world->counters, zeros, CARPOOL_COUNTERS);
    }
}

void shmemx_stats_read(shmemx_stats_t *stats) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    *stats = (shmemx_stats_t){0};
    uint64_t *counts[] = {&stats->puts,    &stats->gets,        &stats->atomics,
                          &stats->signals, &stats->waits,       &stats->fences,
                          &stats->quiets,  &stats->collectives, &stats->requests};
    double *times[] = {&stats->slot_seconds, &stats->packing_seconds, &stats->fencing_seconds,
                       &stats->host_seconds};
    for (int which = 0; which < BRIDGES; which++) {
        const bridge *bridge = bridge_at(which);
        carpool_word counters[CARPOOL_COUNTERS];
        if (!bridge)
            continue;
        if (!bridge->card)
            pthread_once(&once, calibrate);
        move_words(bridge, counters, bridge->world->counters, CARPOOL_COUNTERS);
        for (size_t i = 0; i < COUNT_OF(counts); i++)
            *counts[i] += counters[i];
        for (size_t i = 0; i < COUNT_OF(times); i++)
            *times[i] += (double)counters[CARPOOL_SLOT_TIME + i] *
                         (bridge->card ? bridge->tick : processor_tick);
    }
}

void statistics_report(void) {
    shmemx_stats_t it;
    if (!setting_get(SETTING_SHMEM_STATS) || !(bridge_at(HOST_BRIDGE) || bridge_at(CARD_BRIDGE)))
        return;
    shmemx_stats_read(&it);
    warn("kernels",
         "%" PRIu64 " puts, %" PRIu64 " gets, %" PRIu64 " atomics, %" PRIu64 " signals, %" PRIu64
         " waits, %" PRIu64 " fences, %" PRIu64 " quiets, %" PRIu64 " collectives; %" PRIu64
         " requests of the proxy; %.3g s for a slot, %.3g s packing, %.3g s fencing, %.3g s for "
         "the host",
         it.puts, it.gets, it.atomics, it.signals, it.waits, it.fences, it.quiets, it.collectives,
         it.requests, it.slot_seconds, it.packing_seconds, it.fencing_seconds, it.host_seconds);
}
