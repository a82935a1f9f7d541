#include "shmem/kernels/bridge.h"

#include "base/log.h"
#include "base/settings.h"
#include "device/reach.h"
#include "shmem/job/job.h"
#include "shmem/team.h"

#include <stdlib.h>
#include <sys/mman.h>

_Static_assert((int)CARPOOL_DO_XOR == CARPOOL_XOR && (int)CARPOOL_DO_SWAP == CARPOOL_SWAP &&
                   sizeof(carpool_slot) == 64 && offsetof(carpool_world, lanes) % 64 == 0,
               "kernels have the layout compiled in");
_Static_assert(BRIDGES <= JOB_ALARMS, "each has one");

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* for opening, and for teams */
static bridge bridges[BRIDGES];
static _Atomic bool is_open[BRIDGES]; /* release and acquire */

bridge *bridge_at(int which) {
    return atomic_load_explicit(&is_open[which], memory_order_acquire) ? &bridges[which] : NULL;
}

bool proxy_is_forced(void) {
    const char *value = setting_get(SETTING_SHMEM_PROXY);
    return value && strcmp(value, "always") == 0;
}

size_t bridge_size(void) {
    return round_up(sizeof(carpool_world) + world.size * (sizeof(carpool_window) + sizeof(int)),
                    256);
}

void bridge_copy(const bridge *bridge, void *to, const void *from, size_t size) {
    if (!bridge->card)
        memcpy(to, from, size);
    else if (reach_copy(bridge->card, &(copy_order){to, from, size}, 1) < 0)
        die("using the device", "%s", carpool_error());
}

static void lay_out(const bridge *bridge, carpool_world *draft, const ring_memory *rings) {
    carpool_world *there = bridge->world;
    draft->windows = (uintptr_t)(there + 1);
    draft->neighbours = draft->windows + world.size * sizeof(carpool_window);
    draft->failed = (uintptr_t)&rings->failed;
    draft->me = world.me;
    draft->measuring = statistics_are_on();
    for (int i = 0; i < RINGS; i++) {
        carpool_context context = {(uintptr_t)there, (uintptr_t)&there->lanes[i], 0, true};
        *(i ? &draft->pooled[i - 1] : &draft->launched[true]) = context;
        draft->lanes[i].ring = (uintptr_t)&rings->rings[i];
    }
    draft->launched[false] = draft->launched[true];
    draft->launched[false].may_wait = false;
    teams_describe(draft->teams);
}

/* Under the lock. */
static int open_bridge(int which, bridge made, carpool_world *draft,
                       const carpool_window *windows) {
    const char *forced = setting_get(SETTING_SHMEM_PROXY);
    if (forced && !proxy_is_forced())
        return fail(EINVAL, "CARPOOL_SHMEM_PROXY is \"%s\"; it can only be \"always\"", forced);
    made.memory = mmap(NULL, sizeof *made.memory, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (made.memory == MAP_FAILED)
        return fail_no_memory();
    madvise(made.memory, sizeof *made.memory, MADV_DONTFORK); /* so that pinned pages stay ours */
    void *rings = made.memory;
    int status = !made.card ? 0
                            : made.card->operations->expose(made.card, made.memory,
                                                            sizeof *made.memory, false, &rings);
    if (status < 0) {
        munmap(made.memory, sizeof *made.memory);
        return status;
    }
    const circle *neighbours = &team_of("a kernel", SHMEM_TEAM_SHARED)->layout.all;
    lay_out(&made, draft, rings);
    bridge_copy(&made, made.world, draft, sizeof *draft);
    bridge_copy(&made, as_pointer(draft->windows), windows, world.size * sizeof *windows);
    bridge_copy(&made, as_pointer(draft->neighbours), neighbours->pes,
                (size_t)neighbours->size * sizeof(int));
    bridges[which] = made;
    if (proxy_add(&bridges[which]) < 0)
        die("starting the proxy", "%s", carpool_error());
    job_set_alarm(which, &made.memory->failed);
    atomic_store_explicit(&is_open[which], true, memory_order_release);
    return 0;
}

int bridge_open(int which, bridge made, carpool_world *draft, const carpool_window *windows) {
    pthread_mutex_lock(&lock);
    int status = open_bridge(which, made, draft, windows);
    pthread_mutex_unlock(&lock);
    return status;
}

/* A kernel cannot ask for a neighbour's memory when it needs it, so all are mapped now. */
static int open_host_bridge(void) {
    const char *call = "shmemx_cl_launch";
    carpool_window *windows = require_memory(call, world.size, sizeof *windows);
    carpool_world draft = {
        .zone_start = {(uintptr_t)world.heap, (uintptr_t)world.globals, (uintptr_t)world.control},
        .zone_size = {0, world.globals_size, CONTROL_SIZE},
        .areas = (uintptr_t)world.control + PSYNC_SIZE,
        .area_stride = SLOT_SIZE};
    for (int pe = 0; pe < (int)world.size && !proxy_is_forced(); pe++) {
        if (!is_neighbour(pe)) {
            LOG(INFO, SHMEM, "kernels reach PE %d through the host", pe);
            continue;
        }
        if (neighbour_map(pe) < 0)
            job_lose(call, pe);
        windows[pe] = (carpool_window){.data = {(uintptr_t)world.windows[pe].heap,
                                                (uintptr_t)world.windows[pe].globals,
                                                (uintptr_t)locate(call, world.control, 1, pe)}};
        memcpy(windows[pe].words, windows[pe].data, sizeof windows[pe].data);
    }
    bridge made = {.world = aligned_alloc(256, bridge_size())};
    int status = made.world ? open_bridge(HOST_BRIDGE, made, &draft, windows) : fail_no_memory();
    if (status < 0)
        free(made.world);
    free(windows);
    return status;
}

/* A zone must not change under a kernel. So what is allocated while any runs is beyond it, and is
 * reached through the proxy until a launch finds none running. */
int carpool_private_kernel_begin(bool may_wait, const void *solo_queue, carpool_context **context) {
    pthread_mutex_lock(&lock);
    int status = bridge_at(HOST_BRIDGE) ? 0 : open_host_bridge();
    carpool_world *shared = bridges[HOST_BRIDGE].world;
    bool is_only_launch = status == 0 && proxy_count_kernels(1) == 0;
    if (is_only_launch)
        shared->zone_size[0] = atomic_load_explicit(&world.heap_used, memory_order_relaxed);
    if (status == 0) {
        solo_note_launch(shared->lanes, solo_queue, is_only_launch);
        *context = &shared->launched[may_wait];
    }
    pthread_mutex_unlock(&lock);
    return status;
}

void carpool_private_kernel_end(void) {
    proxy_count_kernels(-1);
}

void kernels_note_team(int slot, const carpool_team *shape) {
    static const carpool_area unused;
    pthread_mutex_lock(&lock);
    for (int which = 0; which < BRIDGES; which++)
        if (bridge_at(which))
            bridge_copy(&bridges[which], &bridges[which].world->teams[slot], shape, sizeof *shape);
    if (bridge_at(CARD_BRIDGE) && !shape->size)
        bridge_copy(&bridges[CARD_BRIDGE], (carpool_area *)card_zone.address + slot, &unused,
                    sizeof unused);
    pthread_mutex_unlock(&lock);
}

void kernels_stop(bool waits) {
    if (waits && bridge_at(CARD_BRIDGE))
        card_drain();
    if (waits)
        proxy_await_kernels();
    kernels_quiet();
    if (waits)
        statistics_report();
    proxy_stop();
}

void kernels_close(void) {
    for (int which = 0; which < BRIDGES; which++) {
        bridge *old = bridge_at(which);
        if (!old)
            continue;
        job_set_alarm(which, NULL);
        atomic_store_explicit(&is_open[which], false, memory_order_relaxed);
        if (old->card)
            old->card->operations->conceal(old->card, old->memory);
        else
            free(old->world);
        munmap(old->memory, sizeof *old->memory);
    }
    card_close();
}
