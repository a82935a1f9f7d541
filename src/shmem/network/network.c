/* Opening the engine, and finding the way to a PE's memory through it. */
#include "shmem/network/network.h"

#include "base/file.h"
#include "base/text.h"
#include "device/device.h"
#include "shmem/environment.h"
#include "shmem/job/job.h"

#include <stdlib.h>
#include <string.h>

#define CONNECT_TIMEOUT 60.0
#define THREADS 2 /* a machine has many PEs, and each thread costs a connection to each peer */
#define FDS_PER_PE (2UL * (1 + THREADS))

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* for connecting and opening */
static char (*addresses)[HUB_BODY_SIZE];
static carpool_peer **peers; /* each is set before any of its remotes */
static zone control_zone;

/* The job's hub notices a dead machine, and a PE may be in a debugger: so no peer timeout. */
int network_open(void) {
    char listen[ADDRESS_CAPACITY], own[HUB_BODY_SIZE] = "";
    text_format(listen, sizeof listen, "%s:0", *job.host ? job.host : "127.0.0.1");
    carpool_engine_options options = {.struct_size = sizeof options,
                                      .listen = listen,
                                      .threads = THREADS,
                                      .peer_timeout = CARPOOL_FOREVER,
                                      .encrypt = job.encrypts};
    allow_more_fds((uint64_t)job.size * FDS_PER_PE);
    addresses = require_memory("shmem_init", (size_t)job.size, sizeof *addresses);
    peers = require_memory("shmem_init", (size_t)job.size, sizeof(carpool_peer *));
    uint8_t key[ENGINE_KEY_SIZE];
    memcpy(key, job.id.key, sizeof key);
    int status = job.encrypts ? job_derive_key(&job.id, "the engines of a job", key) : 0;
    if (status == 0)
        status = carpool_private_engine_create(&options, key, &network_engine);
    if (status != 0)
        return status;
    text_copy(own, sizeof own, carpool_engine_address(network_engine));
    return job_exchange(own, addresses);
}

const char *network_open_among_neighbours(const char *call) {
    if (network_engine || world.size == 1)
        return NULL;
    peers = require_memory(call, world.size, sizeof(carpool_peer *));
    if (carpool_private_engine_create(NULL, job.id.key, &network_engine) < 0)
        die(call, "%s", carpool_error());
    return carpool_engine_address(network_engine);
}

void network_take_addresses(void *all) {
    addresses = all;
}

int network_offer_fixed_zones(void) {
    size_t count = 0;
    zone *globals = globals_zones(&count);
    control_zone = (zone){.address = world.control, .size = CONTROL_SIZE, .name = "control"};
    int status = zone_offer(&control_zone);
    for (size_t i = 0; i < count && status == 0; i++)
        status = zone_offer(&globals[i]);
    return status;
}

void network_close(void) {
    size_t count = 0;
    zone *globals = globals_zones(&count);
    if (network_engine)
        carpool_engine_shutdown(network_engine, CONNECT_TIMEOUT);
    zone_withdraw(&control_zone);
    for (size_t i = 0; i < count; i++)
        zone_withdraw(&globals[i]);
    for (int pe = 0; peers && pe < job.size; pe++)
        carpool_peer_close(peers[pe]);
    carpool_engine_close(network_engine);
    free(peers);
    free(addresses);
    network_engine = NULL;
    peers = NULL;
    addresses = NULL;
}

static zone *zone_of(const void *address, size_t size) {
    if (range_fits((uintptr_t)address - (uintptr_t)world.control, size, CONTROL_SIZE))
        return &control_zone;
    if (card_has(address, size))
        return &card_zone;
    return heap_zone(address, size) ?: globals_zone(address, size);
}

/* One link serves both directions, so that TCP's acknowledgements ride with what goes back. If both
 * PEs have connected at once, the higher gives up its own. */
static int connect_to(int pe) {
    carpool_peer_options options = {.struct_size = sizeof options, .timeout = CONNECT_TIMEOUT};
    addresses[pe][HUB_BODY_SIZE - 1] = '\0';
    if ((peers[pe] = carpool_private_peer_accepted(network_engine, addresses[pe])))
        return 0;
    int status = carpool_peer_connect(network_engine, addresses[pe], &options, &peers[pe]);
    carpool_peer *theirs = status == 0 && pe < job.me
                               ? carpool_private_peer_accepted(network_engine, addresses[pe])
                               : NULL;
    if (theirs) {
        carpool_peer_close(peers[pe]);
        peers[pe] = theirs;
    }
    return status;
}

/* The PE may still be starting, so its region is waited for. */
static carpool_remote *open_remote(const char *call, zone *zone, int pe) {
    pthread_mutex_lock(&lock);
    carpool_remote *remote = atomic_load_explicit(&zone->remotes[pe], memory_order_relaxed);
    bool is_first = !peers[pe];
    if ((is_first && connect_to(pe) < 0) ||
        (!remote && carpool_remote_open(peers[pe], zone->name, CARPOOL_FOREVER, &remote) < 0))
        job_lose(call, pe);
    if (is_first && environment_wants_debugging())
        warn(call, "PE %d is at %s, by %s%s", pe, addresses[pe], carpool_remote_transport(remote),
             carpool_peer_is_encrypted(peers[pe]) ? ", encrypted" : "");
    atomic_store_explicit(&zone->remotes[pe], remote, memory_order_release);
    pthread_mutex_unlock(&lock);
    return remote;
}

route route_to(const char *call, const void *address, size_t size, int pe) {
    zone *zone = zone_of(address, size);
    carpool_remote *remote = atomic_load_explicit(&zone->remotes[pe], memory_order_acquire);
    remote = remote ? remote : open_remote(call, zone, pe);
    bool by_tcp = strcmp(carpool_remote_transport(remote), "tcp") == 0;
    return (route){peers[pe], remote, zone->address, by_tcp && zone != &card_zone,
                   carpool_private_remote_grant(remote)};
}

carpool_region *region_over(const char *call, const char *address, size_t size, bool read_only,
                            const char **base, carpool_region **borrowed) {
    const zone *zone = zone_of(address, size);
    *base = zone && zone->region ? zone->address : address;
    if (zone && zone->region)
        return zone->region;
    carpool_region_options options = {.struct_size = sizeof options, .read_only = read_only};
    int status = carpool_region_register(network_engine, (void *)address, size, &options, borrowed);
    if (status == -EINVAL && card_device) {
        options.device = card_device->name;
        status = carpool_region_register(network_engine, (void *)address, size, &options, borrowed);
    }
    if (status < 0)
        die(call, "cannot use %zu bytes at %p: %s", size, (const void *)address, carpool_error());
    return *borrowed;
}

const char *shmemx_pe_transport(int pe) {
    const char *call = "shmemx_pe_transport";
    require_pe(call, pe);
    return is_neighbour(pe) ? "mapped"
                            : carpool_remote_transport(route_to(call, world.control, 1, pe).remote);
}
