/* Small reductions among leaders, by recursive doubling: in step k each swaps its sum with the one
 * whose place differs in bit k. Those past the last power of two are served by another.
 *
 * The mail is divided into two mailboxes for each step, each a flag and then the bytes. A partner
 * can be one reduction ahead, but not two, so a pair uses the two in turn. */
#include "shmem/collectives/group.h"

#include <search.h>
#include <stdalign.h>
#include <stdlib.h>

/* Whose turn it is cannot be kept in a pSync, which must be left as it was found. */
typedef struct pairing {
    struct {
        const long *mailboxes;
        long pe;
    } key;
    bool turn;
} pairing;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *pairings;

static int compare_keys(const void *left, const void *right) {
    return memcmp(left, right, offsetof(pairing, turn));
}

static bool take_turn(const char *call, const long *mailboxes, int pe) {
    pairing wanted = {.key = {mailboxes, pe}};
    pthread_mutex_lock(&lock);
    pairing **found = tsearch(&wanted, &pairings, compare_keys);
    if (!found)
        die(call, "the process is out of memory");
    if (*found == &wanted)
        *found = memcpy(require_memory(call, 1, sizeof wanted), &wanted, sizeof wanted);
    bool turn = (*found)->turn = !(*found)->turn;
    pthread_mutex_unlock(&lock);
    return turn;
}

void doubling_forget(void) {
    tdestroy(pairings, free);
    pairings = NULL;
}

static int steps_of(const circle *leaders) {
    return 31 - __builtin_clz((unsigned)leaders->size);
}

static size_t mailbox_words(const circle *leaders) {
    size_t pairs = (size_t)steps_of(leaders) + (leaders->size != 1 << steps_of(leaders));
    return (size_t)STEPS * MAIL_WORDS / (2 * pairs);
}

size_t doubling_limit(const circle *leaders) {
    return (mailbox_words(leaders) - 1) * sizeof(long);
}

static long *mailbox(const group *group, int step, int which) {
    return (long *)group->area->mail +
           (size_t)(2 * step + which) * mailbox_words(&group->layout->leaders);
}

static void post(const group *group, long *box, const void *bytes, size_t size, int place) {
    group_send(group, box + 1, bytes, size, box, group->layout->leaders.pes[place]);
}

/* Acquire, pairs with the signal; and release, with the one after the next. */
static void collect(const group *group, long *box, void *bytes, size_t size) {
    for (spin_wait wait = {0}; !__atomic_load_n(box, __ATOMIC_ACQUIRE);)
        group_wait_step(group, &wait);
    memcpy(bytes, box + 1, size);
    memset(box + 1, 0, size);
    __atomic_store_n(box, 0, __ATOMIC_RELEASE);
}

void reduce_by_doubling(const group *group, char *dest, size_t size, operation operation) {
    const circle *leaders = &group->layout->leaders;
    int steps = steps_of(leaders), me = leaders->me, other = me ^ 1 << steps;
    size_t count = size / operation.width;
    alignas(16) long theirs[STEPS * MAIL_WORDS / 2];
    if (other < me) {
        post(group, mailbox(group, steps, 0), dest, size, other);
        collect(group, mailbox(group, steps, 1), dest, size);
        return;
    }
    if (other < leaders->size) {
        collect(group, mailbox(group, steps, 0), theirs, size);
        operation.apply(dest, dest, theirs, count);
    }
    for (int step = 0; step < steps; step++) {
        int partner = me ^ 1 << step;
        long *box = mailbox(group, step,
                            take_turn(group->call, mailbox(group, step, 0), leaders->pes[partner]));
        post(group, box, dest, size, partner);
        collect(group, box, theirs, size);
        if (partner < me)
            operation.apply(dest, theirs, dest, count);
        else
            operation.apply(dest, dest, theirs, count);
    }
    if (other < leaders->size)
        post(group, mailbox(group, steps, 1), dest, size, other);
}
