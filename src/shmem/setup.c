/* Initializing and finalizing. */
#include "base/address.h"
#include "base/file.h"
#include "base/fork.h"
#include "base/settings.h"
#include "base/text.h"
#include "device/host.h"
#include "shmem/environment.h"
#include "shmem/job/job.h"
#include "shmem/kernels/kernels.h"
#include "shmem/memory/memory.h"
#include "shmem/network/network.h"
#include "shmem/team.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic unsigned depth; /* changes under the lock; release and acquire */
static bool is_child;          /* of a PE, whose threads and fds it lacks */

static int describe_self(pe_card *card) {
    char boot[64] = "";
    struct stat network = {0};
    file_read_text("/proc/sys/kernel/random/boot_id", boot, sizeof boot);
    if (!*boot)
        gethostname(boot, sizeof boot - 1);
    stat("/proc/self/ns/net", &network);
    char forced[16];
    typed_text_copy(forced, sizeof forced, setting_get(SETTING_TRANSPORT) ?: "mapped");
    bool apart = strcasecmp(forced, "mapped") != 0;
    uint64_t place[] = {network.st_ino, geteuid(), apart ? (uint64_t)job.me + 1 : 0};
    *card = (pe_card){.kernel = hash_bytes(0, boot, strlen(boot)),
                      .program = globals_signature(),
                      .flags = CARD_IS_LATER | (job.encrypts ? CARD_ENCRYPTS : 0)};
    card->machine = hash_bytes(card->kernel, place, sizeof place);
    host_measure(&card->memory, &(uint64_t){0});
    card->largest = heap_largest_capacity();
    return environment_heap_size(&card->heap);
}

/* Counts the PEs that have each value of one of the cards' numbers. */
typedef struct tally {
    uint64_t id;
    int first, count;
} tally;

static tally *count_in(void **tree, tally *fresh, uint64_t id, int pe) {
    *fresh = (tally){id, pe, 0};
    tally **found = tsearch(fresh, tree, compare_ids);
    if (!found)
        die("shmem_init", "the process is out of memory");
    (*found)->count++;
    return *found;
}

static void leave_be(void *node) {
    (void)node;
}

/* Gives the heap's capacity. By default that is all that the most crowded machine could back. */
static uint64_t read_cards(const pe_card *cards) {
    tally *tallies = require_memory("shmem_init", 2 * (size_t)job.size, sizeof *tallies);
    void *machines = NULL, *kernels = NULL;
    uint64_t asked = 0, fair = UINT64_MAX;
    for (int pe = 0; pe < job.size; pe++) {
        const tally *machine = count_in(&machines, &tallies[pe], cards[pe].machine, pe);
        const tally *kernel = count_in(&kernels, &tallies[job.size + pe], cards[pe].kernel, pe);
        world.pes[pe] = (pe_facts){machine->first, machine->count - 1,
                                   cards[pe].program == cards[job.me].program};
        world.networked |= machine->first != 0;
        world.has_first_release |= !(cards[pe].flags & CARD_IS_LATER);
        asked = MAX(asked, cards[pe].heap);
        fair = MIN(MIN(fair, cards[pe].largest), cards[pe].memory / (uint64_t)kernel->count);
    }
    tdestroy(machines, leave_be);
    tdestroy(kernels, leave_be);
    free(tallies);
    return round_up(asked ? asked : fair, 2 * MIB);
}

/* If one PE asks, all do. */
static int agree_on_encrypting(const pe_card *cards) {
    for (int pe = 0; pe < job.size; pe++)
        job.encrypts |= (cards[pe].flags & CARD_ENCRYPTS) != 0;
    for (int pe = 0; pe < job.size && job.encrypts && world.networked; pe++)
        if (!(cards[pe].flags & CARD_IS_LATER))
            return fail(ENOTSUP, "the job must encrypt, but PE %d has a release that cannot", pe);
    return 0;
}

static void *watch(void *unused) {
    for (job_news news = {0}; !news.is_over;) {
        news = job_await_news();
        if (news.ready_listener >= 0)
            neighbours_serve(news.ready_listener);
        if (news.must_flush)
            outboxes_flush();
    }
    return unused;
}

/* A PE listens before it makes its offer, since others may ask for its memory once they have that.
 */
static int assemble(uint64_t *capacity) {
    pe_card own, *cards = require_memory("shmem_init", (size_t)job.size, sizeof *cards);
    world.me = job.me;
    world.pes = require_memory("shmem_init", (size_t)job.size, sizeof *world.pes);
    world.windows = require_memory("shmem_init", (size_t)job.size, sizeof *world.windows);
    globals_open();
    int status = describe_self(&own), listener = -1;
    if (status == 0)
        status = listener = neighbours_listen();
    if (status >= 0)
        status = job_exchange(&own, cards);
    if (status == 0)
        status = heap_open(*capacity = read_cards(cards));
    if (status == 0)
        status = agree_on_encrypting(cards);
    free(cards);
    if (status == 0 && world.networked)
        status = network_open();
    bool leads = status == 0 && world.pes[job.me].leader == job.me;
    if (leads)
        status = neighbours_open();
    if (status != 0) {
        listener = MAX(listener, -1);
        fd_close(&listener);
        return status;
    }
    status = job_watch(listener, watch);
    if (status == 0 && !leads && neighbours_open() < 0)
        job_lose("shmem_init", world.pes[job.me].leader);
    if (status == 0 && network_offer_fixed_zones() < 0)
        die("shmem_init", "%s", carpool_error());
    return status;
}

static void dismantle(void) {
    world.size = 0;
    kernels_close();
    teams_close();
    heap_close();
    network_close();
    neighbours_close();
    free(world.pes);
    free(world.windows);
    world = (struct world){0};
    job.size = 0;
}

static void finalize(const char *call) {
    contexts_quiet(call);
    job_leave(atomic_load_explicit(&world.collectives, memory_order_relaxed));
}

static void at_exit(int status, void *unused) {
    (void)unused;
    if (world.size && !job_is_mine_to_end() && (status & 0xff))
        job_end(status & 0xff, END_EXIT);
}

/* Many programs never call shmem_finalize. This comes after the program's own exit handlers, which
 * may yet do so. The memory stays, for other libraries'. */
__attribute__((destructor)) static void after_exit_handlers(void) {
    if (!world.size || job_is_mine_to_end())
        return;
    kernels_stop(false);
    finalize("exit");
    job_end(0, END_EXIT); /* there is nobody left to tell */
}

static void forget_in_child(void) {
    is_child |= world.size != 0;
    world.size = 0;
    world.networked = false;
    atomic_store_explicit(&depth, 0, memory_order_relaxed);
    job_forget();
}

static int start(const job_id *given, int me, int size) {
    static bool has_handlers;
    job_id id;
    uint64_t capacity = 0;
    int status = given ? 0 : launch_find(&id, &me, &size);
    if (status == 0)
        status = job_join(given ? given : &id, me, size);
    if (status == 0)
        status = assemble(&capacity);
    if (status < 0)
        return status;
    if (!has_handlers) {
        fork_on_child(forget_in_child);
        on_exit(at_exit, NULL);
    }
    has_handlers = true;
    carpool_private_suggest_job(program_invocation_short_name, job.id.name);
    world.size = (unsigned)size;
    has_been_initialized = true;
    teams_open();
    if (world.me == 0)
        environment_report(capacity);
    if (environment_wants_debugging())
        warn("shmem_init", "%d of %u PEs are mapped; the heap is at %p, and %s of globals at %p",
             pshmem_team_n_pes(SHMEM_TEAM_SHARED), world.size, (void *)world.heap,
             size_format(world.globals_size).text, (void *)world.globals);
    return 0;
}

static int initialize(const char *call, const job_id *id, int me, int size) {
    if (is_child) {
        warn(call, "a process that a PE has forked must exec before it can be a PE");
        return -ENOTSUP;
    }
    pthread_mutex_lock(&lock);
    int status = world.size ? 0 : start(id, me, size);
    if (status < 0) {
        warn(call, "%s", carpool_error());
        job_give_up();
        dismantle();
    } else {
        atomic_fetch_add_explicit(&depth, 1, memory_order_release);
    }
    pthread_mutex_unlock(&lock);
    return status;
}

ROUTINE(void, shmem_init, (void)) {
    if (initialize("shmem_init", NULL, 0, 0) < 0)
        exit(1);
}

ROUTINE(void, start_pes, (int npes)) {
    (void)npes;
    if (!world.size && initialize("start_pes", NULL, 0, 0) < 0)
        exit(1);
}

ROUTINE(int, shmem_init_thread, (int requested, int *provided)) {
    (void)requested;
    if (provided)
        pshmem_query_thread(provided);
    return initialize("shmem_init_thread", NULL, 0, 0) < 0;
}

int shmemx_get_uniqueid(shmemx_uniqueid_t *id) {
    job_id made;
    int status = job_start_hub(true, &made);
    if (status < 0)
        warn("shmemx_get_uniqueid", "%s", carpool_error());
    else
        memcpy(id, &made, sizeof made);
    return status < 0;
}

int shmemx_init_uniqueid(const shmemx_uniqueid_t *id, int my_pe, int n_pes) {
    job_id given;
    memcpy(&given, id, sizeof given);
    if (world.size) {
        warn("shmemx_init_uniqueid", "this process is in a job already; call shmem_finalize first");
        return 1;
    }
    return initialize("shmemx_init_uniqueid", &given, my_pe, n_pes) < 0;
}

ROUTINE(void, shmem_finalize, (void)) {
    if (!world.size || job_is_mine_to_end())
        return;
    pthread_mutex_lock(&lock);
    if (atomic_fetch_sub_explicit(&depth, 1, memory_order_release) > 1) {
        barrier_all("shmem_finalize");
    } else {
        kernels_stop(true);
        finalize("shmem_finalize");
        dismantle();
    }
    pthread_mutex_unlock(&lock);
}

ROUTINE(void, shmem_global_exit, (int status)) {
    job_exit_if_ending();
    job_end(status, END_GLOBAL_EXIT);
    exit(status);
}

ROUTINE(void, shmem_query_initialized, (int *initialized)) {
    *initialized = atomic_load_explicit(&depth, memory_order_acquire) != 0;
}

/* It costs nothing. */
ROUTINE(void, shmem_query_thread, (int *provided)) {
    *provided = SHMEM_THREAD_MULTIPLE;
}
