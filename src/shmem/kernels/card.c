/* The symmetric heap on a card: one buffer of the pool. It begins with the teams' areas and the
 * bridge's world. Peers map it through the engine where they can. */
#include "base/text.h"
#include "device/reach.h"
#include "shmem/job/job.h"
#include "shmem/kernels/bridge.h"
#include "shmem/team.h"

#include <stdlib.h>

#pragma GCC visibility push(default)
#include <carpool_shmem/kernel/gpu_entry.h>
#pragma GCC visibility pop

#define AREAS_SIZE (MAX_TEAMS * sizeof(carpool_area))
#define ALIGNMENT 256
#define SPARE_PIECES 4

typedef struct block {
    uint64_t offset, size;
    struct block *next; /* by offset */
} block;

static struct {
    carpool_group *group; /* of its own, which takes no turns */
    carpool_buffer *buffer;
    block *blocks;
    int sharers;
} card;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static carpool_gpu_listener *listeners;
static bool some_untold;

static int tell_each(void *unused) {
    (void)unused;
    int failures = 0;
    for (const carpool_gpu_listener *each = listeners; each; each = each->next)
        failures += each->tell(&bridge_at(CARD_BRIDGE)->world->launched[true]) != 0;
    return failures ? fail(EIO, "the program has no code for %s", card_device->model) : 0;
}

static int tell_listeners(void) {
    pthread_mutex_lock(&lock);
    int status =
        some_untold && bridge_at(CARD_BRIDGE) ? reach_visit(card_device, tell_each, NULL) : 0;
    some_untold = status < 0 || !bridge_at(CARD_BRIDGE);
    pthread_mutex_unlock(&lock);
    return status;
}

/* HIP registers a library's kernels only after this, so one that is loaded late is told again at
 * the next checked launch or allocation. */
void carpool_shmem_gpu_listen(carpool_gpu_listener *listener, int begins) {
    pthread_mutex_lock(&lock);
    carpool_gpu_listener **link = &listeners;
    while (*link && *link != listener)
        link = &(*link)->next;
    *link = begins ? listener : listener->next;
    some_untold |= begins;
    pthread_mutex_unlock(&lock);
    if (begins)
        tell_listeners();
}

int carpool_shmem_gpu_sharers(void) {
    if (tell_listeners() < 0)
        die("shmemx_gpu_launch", "%s", carpool_error());
    return MAX(card.sharers, 1);
}

static int take_memory(int layout, const char *kind, int ordinal, uint64_t size) {
    char name[DEVICE_NAME_CAPACITY];
    text_format(name, sizeof name, "%s:%d", kind, ordinal);
    if (layout != CARPOOL_LAYOUT_VERSION)
        return fail(ENOTSUP, "the program was compiled with a later Carpool's headers");
    int status = device_find(name, &card_device);
    if (status == 0)
        status = carpool_group_create("OpenSHMEM", NULL, &card.group);
    carpool_buffer_options options = {
        .struct_size = sizeof options, .device = name, .group = card.group};
    if (status == 0)
        status = carpool_buffer_alloc(size, &options, &card.buffer);
    if (status != 0)
        return status;
    card_zone = (zone){carpool_buffer_address(card.buffer), size, .name = "card"};
    return zone_offer(&card_zone);
}

/* Finds out what this PE's kernels can reach. The rest takes an outbox, as on a network. */
static void map_peers(const char *call) {
    card_windows = require_memory(call, world.size, sizeof *card_windows);
    for (int pe = 0; pe < (int)world.size; pe++) {
        bool takes_atomics = true;
        char *base = pe == world.me ? card_zone.address : NULL;
        if (!base && is_neighbour(pe))
            base = carpool_private_remote_mapping(route_to(call, card_zone.address, 1, pe).remote,
                                                  card_device->uuid, &takes_atomics);
        /* AMD's cards have atomics, though the host cannot use them. */
        takes_atomics |= !reach_has_atomics(card_device);
        card_windows[pe] =
            (carpool_window){{(uintptr_t)base}, {takes_atomics ? (uintptr_t)base : 0}};
        world.networked |= !base;
    }
}

/* Loading a kernel, or pinning memory, may wait for the program's kernels, which may be waiting for
 * the proxy. So what the proxy needs is made now, and kept for reuse. */
static int prepare_for_proxy(void *word) {
    char *pieces[SPARE_PIECES] = {0}, *bulk[SPARE_PIECES] = {0};
    int status = 0;
    for (size_t i = 0; i < SPARE_PIECES && status == 0; i++)
        status =
            reach_staging_take(card_device, &pieces[i])
                ?: (world.networked || proxy_is_forced() ? reach_bulk_take(card_device, &bulk[i])
                                                         : 0);
    for (size_t i = 0; i < SPARE_PIECES; i++) {
        reach_staging_give(card_device, pieces[i]);
        reach_bulk_give(card_device, bulk[i]);
    }
    if (status == 0 && reach_has_atomics(card_device))
        status = reach_atomic(card_device, &(word_change){word, CARPOOL_FETCH, .width = 8},
                              &(uint64_t){0});
    return status;
}

static int connect_kernels(const char *call, double tick) {
    carpool_window *windows = require_memory(call, world.size, sizeof *windows);
    for (int pe = 0; pe < (int)world.size; pe++) {
        windows[pe] = card_windows[pe]; /* a word on a card has the card's atomics, or none */
        windows[pe].data[0] *= !proxy_is_forced();
    }
    carpool_world draft = {.zone_start = {(uintptr_t)card_zone.address},
                           .zone_size = {card_zone.size},
                           .areas = (uintptr_t)card_zone.address,
                           .area_stride = sizeof(carpool_area)};
    bridge made = {.card = card_device,
                   .world = (carpool_world *)(card_zone.address + AREAS_SIZE),
                   .tick = tick};
    int status = bridge_open(CARD_BRIDGE, made, &draft, windows);
    free(windows);
    if (status == 0)
        status = prepare_for_proxy(made.world);
    pthread_mutex_lock(&lock);
    some_untold = true;
    pthread_mutex_unlock(&lock);
    return status < 0 ? status : tell_listeners();
}

static void join_neighbours(const char *call) {
    uint64_t own[HUB_BODY_SIZE / sizeof(uint64_t)] = {0};
    const char *address = network_open_among_neighbours(call);
    if (!address)
        return;
    text_copy((char *)own, sizeof own, address);
    network_take_addresses(group_gather(team_enter(call, SHMEM_TEAM_WORLD), own, COUNT_OF(own)));
}

static int count_sharers(const char *call) {
    uint64_t own = hash_bytes(0, card_device->uuid, strlen(card_device->uuid));
    uint64_t *all = group_gather(team_enter(call, SHMEM_TEAM_WORLD), &own, 1);
    int count = 0;
    for (unsigned pe = 0; pe < world.size; pe++)
        count += all[pe] == own;
    free(all);
    return count;
}

int carpool_shmem_gpu_open(int layout, const char *kind, int ordinal, size_t heap_size,
                           double tick) {
    const char *call = "shmemx_gpu_init";
    uint64_t size = group_largest(team_enter(call, SHMEM_TEAM_WORLD), heap_size);
    if (card.buffer) {
        warn(call, "there is a heap on %s already", card_device->name);
        return 1;
    }
    uint64_t own_part = AREAS_SIZE + bridge_size();
    join_neighbours(call);
    int status = take_memory(layout, kind, ordinal,
                             round_up(own_part + MIN(size, (uint64_t)1 << 60), 2 * MIB));
    if (status < 0)
        warn(call, "%s", carpool_error());
    if (group_largest(team_enter(call, SHMEM_TEAM_WORLD), status < 0)) {
        card_close();
        return 1;
    }
    card.blocks = require_memory(call, 1, sizeof *card.blocks);
    card.blocks->size = own_part;
    card.sharers = count_sharers(call);
    map_peers(call);
    if (connect_kernels(call, tick) < 0)
        die(call, "%s", carpool_error());
    barrier_all(call);
    return 0;
}

void card_drain(void) {
    if (card_device->operations->drain(card_device) < 0)
        die("waiting for the device", "%s", carpool_error());
}

void card_close(void) {
    zone_withdraw(&card_zone);
    carpool_buffer_close(card.buffer);
    carpool_group_close(card.group);
    free(card_windows);
    for (block *each = card.blocks, *next = NULL; each; each = next) {
        next = each->next;
        free(each);
    }
    card = (__typeof__(card)){0};
    card_zone = (zone){0};
    card_device = NULL;
    card_windows = NULL;
}

static void require_card(const char *call) {
    require_world(call);
    if (!card.blocks)
        die(call, "call shmemx_gpu_init first");
    if (tell_listeners() < 0)
        die(call, "%s", carpool_error());
}

void *shmemx_gpu_malloc(size_t size) {
    const char *call = "shmemx_gpu_malloc";
    require_card(call);
    if (!size)
        return NULL;
    uint64_t agreed = group_largest(team_enter(call, SHMEM_TEAM_WORLD), size);
    for (block *before = card.blocks; before; before = before->next) {
        uint64_t start = before->offset + before->size;
        if (agreed > (before->next ? before->next->offset : card_zone.size) - start)
            continue;
        block *fresh = require_memory(call, 1, sizeof *fresh);
        *fresh = (block){start, round_up(agreed, ALIGNMENT), before->next};
        before->next = fresh;
        return card_zone.address + start;
    }
    if (world.me == 0)
        warn(call, "there is no room for %s; give shmemx_gpu_init a larger size",
             size_format(agreed).text);
    return NULL;
}

void shmemx_gpu_free(void *ptr) {
    const char *call = "shmemx_gpu_free";
    if (!ptr)
        return;
    require_card(call);
    block **link = &card.blocks->next;
    while (*link && card_zone.address + (*link)->offset != ptr)
        link = &(*link)->next;
    block *old = *link;
    if (!old)
        die(call, "%p is not a block from shmemx_gpu_malloc, or has been freed", ptr);
    card_drain();
    barrier_all(call);
    *link = old->next;
    free(old);
}
