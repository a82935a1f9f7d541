#include "client/session/charge.h"

#include "base/error.h"
#include "client/session/agent.h"
#include "client/session/page.h"

#include <stdlib.h>

#define SLACK_PAGES ((uint64_t)4)
#define STANDING_TIME SECOND
#define SETTLE_TIMEOUT 1.0

/* Under tables_lock(). The hold's size is what the daemon is sure to have charged. It changes only
 * between two calls, so the daemon hears of the changes in their order. */
struct charge {
    LIST_ENTRY(charge) link;
    unsigned references;
    hold *hold;
    uint64_t size, page_size;
    uint64_t in_use;
    uint64_t told;  /* what the daemon may have charged */
    uint64_t spare; /* as counted in the page */
    uint64_t trimmed_in;
    uint64_t wait_id; /* of the request that stands, or 0 */
    instant stands_until;
};

static LIST_HEAD(, charge) charges;
static bool lapse_posted;

static void reset_in_child(void) {
    LIST_INIT(&charges);
    lapse_posted = false;
}

static struct elastic_slot *slot_of(const charge *charge) {
    return &page_of_elastics()->slots[charge->hold->slot];
}

static uint64_t slack_of(const charge *charge) {
    uint64_t needed = MAX(charge->in_use, charge->hold->minimum);
    return charge->told - MIN(charge->told, needed);
}

static void count_spare(charge *charge) {
    bool counts = charge->references && !charge->hold->asleep;
    uint64_t spare = counts ? slack_of(charge) : 0;
    if (spare != charge->spare)
        page_count_spare(charge->hold->device, false, spare - charge->spare);
    charge->spare = spare;
}

static int open_hold(hold *hold, const device *device, double timeout) {
    call call = {.request.operation = DAEMON_ELASTIC, .hold = hold};
    int status = call_set_device(&call, device) ?: agent_start();
    if (status != 0)
        return status;
    tables_lock();
    status = page_take_slot(&hold->slot);
    hold->flags = status == 0 ? FLAG_ELASTIC : 0;
    tables_unlock();
    call.request.slot = hold->slot;
    return status ?: session_call(&call, timeout);
}

static void close_hold(hold *hold) {
    bool has_slot = hold->flags & FLAG_ELASTIC && !hold->orphaned;
    uint32_t slot = hold->slot;
    session_release(hold);
    tables_lock();
    if (has_slot)
        page_give_slot(slot);
    tables_unlock();
}

int charge_begin(carpool_group *group, const device *device, uint64_t size, uint64_t page_size,
                 double timeout, charge **begun) {
    static fork_watcher forks = {.in_child = reset_in_child};
    tables_watch_forks(&forks);
    hold *hold = NULL;
    charge *fresh = malloc(sizeof *fresh);
    int status = fresh ? hold_create(group, &hold) : fail_no_memory();
    if (status == 0)
        status = open_hold(hold, device, timeout);
    if (status != 0) {
        if (hold)
            close_hold(hold);
        free(fresh);
        return status;
    }
    *fresh = (charge){.references = 1, .hold = hold, .size = size, .page_size = page_size};
    tables_lock();
    hold->was_mapped = true;
    LIST_INSERT_HEAD(&charges, fresh, link);
    tables_unlock();
    *begun = fresh;
    return 0;
}

hold *charge_hold(const charge *charge) {
    return charge->hold;
}

static void withdraw(uint64_t wait_id) {
    session_withdraw(&(call){.request.wait_id = wait_id, .queued = wait_id});
}

void charge_end(charge *charge) {
    bool is_own = !charge->hold->orphaned;
    tables_lock();
    bool last = --charge->references == 0;
    if (last && is_own) {
        LIST_REMOVE(charge, link);
        count_spare(charge);
    }
    tables_unlock();
    if (!last && is_own)
        return;
    withdraw(is_own ? charge->wait_id : 0);
    close_hold(charge->hold);
    free(charge);
}

bool charge_take(charge *charge, uint64_t bytes) {
    tables_lock();
    bool fits = charge->in_use + bytes <= charge->hold->size;
    charge->in_use += fits ? bytes : 0;
    count_spare(charge);
    tables_unlock();
    return fits;
}

static void before_resize(call *call) {
    const resizing *job = CONTAINER_OF(call, resizing, call);
    charge *charge = job->charge;
    hold *hold = charge->hold;
    daemon_request *request = &call->request;
    tables_lock();
    if (job->sets_minimum)
        hold->minimum = MIN(hold->minimum, job->minimum);
    request->minimum = job->sets_minimum ? job->minimum : hold->minimum;
    request->size = MAX(charge->in_use + job->more, request->minimum);
    uint64_t ample =
        MIN(charge->in_use + job->more + SLACK_PAGES * charge->page_size, charge->size);
    request->slack = job->wants_slack ? ample - MIN(ample, request->size) : 0;
    hold->size = MIN(hold->size, request->size);
    tables_unlock();
}

/* A request that got no answer may yet be granted. */
static void after_resize(call *call, int status) {
    const resizing *job = CONTAINER_OF(call, resizing, call);
    charge *charge = job->charge;
    tables_lock();
    if (status == 0) {
        charge->told = charge->hold->size = call->reply.segment.size;
        charge->hold->minimum = call->request.minimum;
        charge->in_use += job->more;
    } else if (call->sent && call->reply.sequence != call->request.sequence) {
        charge->told = MAX(charge->told, call->request.size + call->request.slack);
    }
    count_spare(charge);
    tables_unlock();
}

static call *prepare(resizing *job) {
    call *call = &job->call;
    call->request.operation = DAEMON_RESIZE;
    call->request.hold = job->charge->hold->id;
    call->group = job->charge->hold->group;
    call->before = before_resize;
    call->after = after_resize;
    return call;
}

/* With no daemon there is nothing to tell: the next connection declares the new size. */
static void shrink(charge *charge, bool wants_slack) {
    saved_error error;
    error_save(&error);
    wait_defer_interrupts(true);
    resizing job = {.call.passive = true, .charge = charge, .wants_slack = wants_slack};
    session_call(prepare(&job), SETTLE_TIMEOUT);
    wait_defer_interrupts(false);
    error_restore(&error);
}

void charge_give(charge *charge, uint64_t bytes) {
    bool is_asked = atomic_load_explicit(&slot_of(charge)->ceiling, memory_order_relaxed);
    tables_lock();
    charge->in_use -= bytes;
    bool keeps_slack = !is_asked && !charge->hold->asleep;
    bool tells = slack_of(charge) > (keeps_slack ? 2 * SLACK_PAGES * charge->page_size : 0);
    count_spare(charge);
    tables_unlock();
    if (tells)
        shrink(charge, keeps_slack);
}

void charge_settle(charge *charge) {
    tables_lock();
    bool has_slack = slack_of(charge);
    tables_unlock();
    if (has_slack)
        shrink(charge, false);
}

void charges_trim(void) {
    static uint64_t round;
    round++;
    for (;;) {
        tables_lock();
        charge *each = LIST_FIRST(&charges);
        while (each && (!each->spare || each->trimmed_in == round))
            each = LIST_NEXT(each, link);
        if (each) {
            each->references++;
            each->trimmed_in = round;
        }
        tables_unlock();
        if (!each)
            return;
        shrink(each, false);
        charge_end(each);
    }
}

/* Takes one request whose time is up, or gives 0. */
static uint64_t take_lapsed(deferred *work) {
    instant now = clock_now();
    uint64_t wait_id = 0;
    bool any_stands = false;
    tables_lock();
    for (charge *each = LIST_FIRST(&charges); each && !wait_id; each = LIST_NEXT(each, link)) {
        any_stands |= each->wait_id != 0;
        wait_id = each->stands_until <= now ? each->wait_id : 0;
        each->wait_id = wait_id ? 0 : each->wait_id;
    }
    if (!wait_id && (lapse_posted = any_stands))
        agent_post_again(work);
    tables_unlock();
    return wait_id;
}

static void lapse(deferred *work) {
    for (uint64_t wait_id = 0; (wait_id = take_lapsed(work));)
        withdraw(wait_id);
}

int charge_attempt(resizing *job, instant deadline) {
    call *call = prepare(job);
    tables_lock();
    if (!call->request.wait_id && !(call->request.flags & FLAG_IF_FREE)) {
        call->request.wait_id = job->charge->wait_id;
        call->queued = call->request.wait_id;
        job->charge->wait_id = 0;
    }
    tables_unlock();
    return session_attempt(call, deadline);
}

void charge_conclude(resizing *job, bool stands) {
    static deferred lapsing = {.run = lapse};
    charge *charge = job->charge;
    fd_list_close(&job->call.reply_fds);
    tables_lock();
    stands &= job->call.queued && !charge->wait_id;
    if (stands) {
        charge->wait_id = job->call.request.wait_id;
        charge->stands_until = clock_now() + STANDING_TIME;
        if (!lapse_posted)
            agent_post(&lapsing);
        lapse_posted = true;
    }
    tables_unlock();
    if (!stands)
        session_withdraw(&job->call);
}

void charge_show(charge *charge, uint64_t committed) {
    atomic_store_explicit(&slot_of(charge)->committed, committed, memory_order_relaxed);
}

uint64_t charge_committed(const charge *charge) {
    return atomic_load_explicit(&slot_of(charge)->committed, memory_order_relaxed);
}

uint64_t charge_minimum(const charge *charge) {
    tables_lock();
    uint64_t minimum = charge->hold->minimum;
    tables_unlock();
    return minimum;
}

uint64_t charge_wanted(const charge *charge) {
    struct elastic_slot *slot = slot_of(charge);
    atomic_store_explicit(&slot->listens, 1, memory_order_relaxed);
    uint64_t ceiling = atomic_load_explicit(&slot->ceiling, memory_order_relaxed);
    if (!ceiling)
        return 0;
    uint64_t committed = charge_committed(charge), kept = MAX(ceiling - 1, charge_minimum(charge));
    return round_up(committed - MIN(committed, kept), charge->page_size);
}

int charge_await_wanted(const charge *charge, instant deadline) {
    _Atomic uint32_t *changes = &page_of_elastics()->changes;
    for (;;) {
        uint32_t seen = atomic_load_explicit(changes, memory_order_acquire); /* see word_ring() */
        if (charge_wanted(charge))
            return 0;
        if (clock_now() >= deadline)
            return fail(ETIMEDOUT, "none of it is wanted");
        word_wait(changes, seen, deadline);
        if (wait_check_interrupt() < 0)
            return -EINTR;
    }
}
