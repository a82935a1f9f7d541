#include "client/memory/postponed.h"

#include "device/captures.h"

static _Atomic(deferred *) postponed;

static void reset_in_child(void) {
    atomic_init(&postponed, NULL);
}

static bool is_captured(const reservation *memory) {
    bool any = captures_involve(memory->device);
    for (const exposure *use = memory->exposures; use < memory->exposures + DEVICE_KINDS; use++)
        any |= use->device && captures_involve(use->device);
    return any;
}

/* Work that is still in a capture's way comes back. */
static void run_postponed(void) {
    deferred *each = atomic_exchange(&postponed, NULL);
    for (deferred *next = NULL; each; each = next) {
        next = each->next;
        each->run(each);
    }
}

/* What is kept just as a capture ends waits for the end of the next, or for a later closing. */
bool postpone_if_captured(const reservation *memory, deferred *work) {
    static fork_watcher forks = {.in_child = reset_in_child};
    if ((memory->asleep && !memory->elastic) || !is_captured(memory))
        return false;
    tables_watch_forks(&forks);
    STACK_PUSH(&postponed, work, next);
    return true;
}

void postponed_review(void) {
    if (atomic_load_explicit(&postponed, memory_order_relaxed))
        run_postponed();
}

int carpool_private_capture(const char *device_name, void *stream) {
    const device *card = NULL;
    int status = device_find(device_name, &card);
    if (status == 0 && stream) {
        captures_note(card, stream);
    } else if (status == 0) {
        captures_involve(card); /* so that it forgets the stream */
        postponed_review();
    }
    return status;
}
