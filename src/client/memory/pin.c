#include "client/memory/pin.h"

#include "base/error.h"
#include "client/memory/reservation.h"
#include "device/host.h"

#define LONGEST_DRAIN 5.0
#define LOAN_TIMEOUT 2.0

memory_facts carpool_private_inspect(const void *address) {
    memory_facts facts = {0};
    tables_lock();
    const reservation *found = addresses_find(address, 0);
    hold_kind kind = found ? reservation_backing(found)->hold->kind : 0;
    if (found)
        facts = (memory_facts){kind == HOLD_ATTACHMENT, found->asleep, kind == HOLD_BUFFER,
                               found->group->id ? found->group : NULL};
    tables_unlock();
    return facts;
}

static void mark_exported(const pin *pin) {
    tables_lock();
    EACH_BACKING(each, pin->memory)
        each->exported |= pin->for_peers;
    tables_unlock();
}

int pin_take(pin *pin) {
    tables_lock();
    reservation *found = addresses_find(pin->address, pin->size);
    bool asleep = found && found->asleep;
    pin->memory = asleep ? NULL : found;
    if (pin->memory) {
        found->references++;
        LIST_INSERT_HEAD(&found->pins, pin, link);
        pin->device = found->device;
        pin->access = found->access;
        pin->on_sleep = found->on_sleep;
        pin->pages = found->elastic ? found->elastic->paging.committed : (page_set){0};
        pin->pages.lead = (uint64_t)(pin->address - found->address);
        mark_exported(pin);
    }
    tables_unlock();
    return asleep ? fail(EBUSY, ASLEEP_ADVICE) : 0;
}

void pin_set_suspender(pin *pin, const pin_suspender *suspender, bool may_sleep) {
    tables_lock();
    pin->may_sleep = may_sleep;
    pin->suspender = suspender;
    tables_unlock();
}

bool pin_is_sealed_whole(const pin *pin) {
    return pin->size == pin->memory->size &&
           host_is_sealed(reservation_backing(pin->memory)->extent.fd);
}

int pin_export(const pin *pin, bool writable, int *fd, uint64_t *offset) {
    backing *backing = reservation_backing(pin->memory);
    extent_handle copy = NO_EXTENT;
    elastic_memory *elastic = pin->memory->elastic;
    extent_handle *own = elastic ? &elastic->paging.extent : &backing->extent;
    int status = host_operations.export(&host_device, own, writable, 0, &copy);
    *fd = copy.fd;
    *offset = (uint64_t)(pin->address - backing_address(backing));
    return status;
}

uint64_t pin_page_set_offset(const pin *pin) {
    return pin->memory->elastic->paging.size;
}

int pin_lend(const pin *pin, extent_loan *loan) {
    *loan = (extent_loan){0};
    if (pin->memory->elastic)
        return fail(ENOTSUP, "an elastic buffer's pages come and go");
    const backing *backing = reservation_backing(pin->memory);
    call call = {.request = {.operation = DAEMON_LEND, .hold = backing->hold->id}};
    int status = session_call(&call, LOAN_TIMEOUT);
    *loan = (extent_loan){call.reply.extent, hold_extent_size(backing->hold), call.reply.loan_key,
                          (uint64_t)(pin->address - backing_address(backing))};
    return status;
}

int extent_borrow(const device *card, uint64_t extent, uint64_t key, extent_handle *handle) {
    call call = {.request = {.operation = DAEMON_BORROW, .extent = extent, .loan_key = key}};
    int status = call_set_device(&call, card);
    if (status == 0)
        status = session_call(&call, LOAN_TIMEOUT);
    if (status == 0)
        *handle = call_take_extent(&call);
    return status;
}

void pin_release(pin *pin) {
    reservation *memory = pin->memory;
    if (!memory)
        return;
    tables_lock();
    LIST_REMOVE(pin, link);
    deferred *parked = memory->parked;
    memory->parked = NULL;
    tables_unlock();
    for (deferred *next = NULL; parked; parked = next) {
        next = parked->next;
        group_submit(memory->group, parked);
    }
    reservation_drop(memory);
}

int reservation_check_movable(const reservation *memory, bool for_sleep) {
    const hold *hold = reservation_backing(memory)->hold;
    if (for_sleep && hold->stranded)
        return fail(ENOTSUP, "the daemon is too old to let \"%s\" sleep on the host", hold->name);
    const pin *each = NULL;
    LIST_FOREACH(each, &memory->pins, link)
        if (*each->purpose && !(for_sleep && each->may_sleep))
            return fail(EBUSY, "its memory is in use as %s", each->purpose);
    for (const exposure *use = memory->exposures; use < memory->exposures + DEVICE_KINDS; use++)
        if (use->device)
            return fail(EBUSY, "its memory has an address on %s, until it is closed",
                        use->device->name);
    return 0;
}

bool pins_hold_up(reservation *memory, const char *address, uint64_t size, deferred *work) {
    tables_lock();
    const pin *each = LIST_FIRST(&memory->pins);
    while (each && (each->address >= address + size || each->address + each->size <= address))
        each = LIST_NEXT(each, link);
    if (each) {
        work->next = memory->parked;
        memory->parked = work;
    }
    tables_unlock();
    return each;
}

static pin *keep_suspenders(reservation *const *list, size_t count) {
    pin *kept = NULL, *each = NULL;
    tables_lock();
    for (size_t i = 0; i < count; i++) {
        LIST_FOREACH(each, &list[i]->pins, link) {
            if (!each->suspender)
                continue;
            each->suspender->keep(each);
            each->next_kept = kept;
            kept = each;
        }
    }
    tables_unlock();
    return kept;
}

static void let_go_of(pin *kept) {
    for (pin *next = NULL; kept; kept = next) {
        next = kept->next_kept;
        kept->suspender->let_go(kept);
    }
}

int pins_suspend(reservation *const *list, size_t count, double timeout) {
    instant deadline = deadline_after(timeout < 0 ? LONGEST_DRAIN : MIN(timeout, LONGEST_DRAIN));
    pin *kept = keep_suspenders(list, count);
    int status = 0;
    for (pin *each = kept; each; each = each->next_kept)
        each->suspender->drain(each);
    for (pin *each = kept; each && status == 0; each = each->next_kept)
        status = each->suspender->suspend(each, deadline);
    let_go_of(kept);
    return status;
}

int pins_leave_pages(reservation *memory, instant deadline) {
    pin *kept = keep_suspenders(&memory, 1);
    int status = 0;
    for (pin *each = kept; each && status == 0; each = each->next_kept)
        status = each->suspender->leave_pages(each, deadline);
    let_go_of(kept);
    return status;
}

void pins_resume(reservation *const *list, size_t count) {
    saved_error error;
    error_save(&error);
    pin *kept = keep_suspenders(list, count);
    for (pin *each = kept; each; each = each->next_kept) {
        mark_exported(each);
        each->suspender->resume(each, each->memory->lost);
    }
    let_go_of(kept);
    error_restore(&error);
}
