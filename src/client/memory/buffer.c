/* Private pool memory: a whole reservation, or a place in a slab. */
#include "client/memory/buffer.h"

#include "base/error.h"
#include "base/text.h"
#include "client/memory/postponed.h"
#include "client/memory/spare.h"
#include "device/captures.h"

#include <stdlib.h>

/* After a success the call has a hold, and the extent. */
static int ask_daemon(const extent_wish *wish, call *call) {
    *call = (struct call){
        .request = {.operation = DAEMON_ALLOC, .size = wish->size, .flags = wish->flags},
        .anonymous = wish->flags & FLAG_COPY};
    int status = call_set_device(call, wish->device);
    if (status == 0)
        status = hold_create(wish->group, &call->hold);
    if (status != 0)
        return status;
    call->hold->flags = wish->flags & (FLAG_COPY | FLAG_FIXED);
    status = session_call(call, group_timeout(wish->group, wish->timeout));
    if (status != 0)
        session_release(call->hold);
    return status;
}

int carpool_private_charge(uint64_t size, hold **charge) {
    extent_wish wish = {
        .group = group_or_default(NULL), .device = &host_device, .size = size, .flags = FLAG_FIXED};
    call call;
    int status = ask_daemon(&wish, &call);
    fd_list_close(&call.reply_fds);
    if (status == 0)
        *charge = call.hold;
    return status;
}

void carpool_private_refund(hold *charge) {
    session_release(charge);
}

static int obtain_new(const extent_wish *wish, reservation **obtained) {
    call call;
    reservation *fresh = NULL;
    int status = ask_daemon(wish, &call);
    if (status == 0)
        status = reservation_create(call.hold, &fresh);
    if (status == 0)
        status = backing_map_new(reservation_backing(fresh), call_take_extent(&call),
                                 CARPOOL_READ_WRITE, NULL);
    fd_list_close(&call.reply_fds);
    if (status != 0) {
        reservation_drop(fresh);
        return status;
    }
    fresh->reusable = true;
    *obtained = fresh;
    return 0;
}

int buffer_obtain_memory(const extent_wish *wish, reservation **obtained) {
    const device *device = wish->device;
    if (!session_is_alive()) /* the next daemon may have other limits */
        spare_release(NULL, NEVER);
    reservation *spare = spare_take(wish->group, device, wish->size);
    if (!spare)
        return obtain_new(wish, obtained);
    int status = wish->zeroed ? device->operations->zero(device, spare->address, wish->size) : 0;
    if (status < 0)
        reservation_drop(spare);
    else
        *obtained = spare;
    return status;
}

typedef struct allocation {
    extent_wish wish;
    const char *tag;
    carpool_on_sleep on_sleep;
    carpool_buffer *buffer;
} allocation;

static int lock_for(const allocation *job) {
    /* A sleep or a wake ends by itself, so by default it is waited for. */
    double timeout = job->wish.timeout;
    return group_lock(job->wish.group, timeout == 0 ? NEVER : deadline_after(timeout));
}

static void enlist(reservation *memory, const char *tag, carpool_on_sleep on_sleep) {
    text_copy(memory->tag, sizeof memory->tag, tag);
    memory->on_sleep = on_sleep;
    reservation_join_group(memory);
}

void buffer_take_whole(carpool_buffer *buffer, reservation *memory, const char *tag,
                       carpool_on_sleep on_sleep) {
    enlist(memory, tag, on_sleep);
    *buffer = (carpool_buffer){.memory = memory, .size = buffer->size};
    LIST_INSERT_HEAD(&memory->buffers, buffer, link);
}

/* Under the lock. Gives 1 if no slab has room. */
static int place_in_slab(const allocation *job) {
    carpool_buffer *buffer = job->buffer;
    const device *device = job->wish.device;
    if (!slab_place(job->wish.group, device, job->tag, job->on_sleep, buffer))
        return 1;
    reservation *memory = buffer->memory;
    int status = device->operations->zero(device, memory->address + buffer->offset, buffer->size);
    if (status < 0) {
        slab_vacate(buffer);
        reservation_drop(memory);
        return status;
    }
    backing_drop_saved(reservation_backing(memory)); /* what was constant has grown */
    LIST_INSERT_HEAD(&memory->buffers, buffer, link);
    return 0;
}

/* The lock is let go while the daemon is asked, which may have to put this very group to sleep. */
static int allocate_small(allocation job, uint64_t slab_size) {
    int status = lock_for(&job);
    if (status < 0)
        return status;
    status = place_in_slab(&job);
    group_unlock(job.wish.group);
    if (status <= 0)
        return status;
    reservation *fresh = NULL;
    job.wish.size = slab_size;
    job.wish.zeroed = false;
    status = buffer_obtain_memory(&job.wish, &fresh);
    if (status == 0)
        status = lock_for(&job);
    if (status == 0) {
        enlist(fresh, job.tag, job.on_sleep);
        status = slab_begin(fresh);
        if (status == 0)
            status = place_in_slab(&job);
        group_unlock(job.wish.group);
    }
    reservation_drop(fresh);
    return status;
}

static int allocate_whole(const allocation *job) {
    reservation *fresh = NULL;
    int status = lock_for(job); /* so that earlier closings have been done */
    if (status == 0) {
        group_unlock(job->wish.group);
        status = buffer_obtain_memory(&job->wish, &fresh);
    }
    if (status == 0)
        status = lock_for(job);
    if (status != 0) {
        reservation_drop(fresh);
        return status;
    }
    buffer_take_whole(job->buffer, fresh, job->tag, job->on_sleep);
    group_unlock(job->wish.group);
    return 0;
}

int buffer_read_options(const carpool_buffer_options *given, extent_wish *wish, const char **tag,
                        carpool_on_sleep *on_sleep) {
    carpool_buffer_options options;
    int status = options_read(&options, sizeof options, given);
    if (status == 0 && options.tag)
        status = name_check("the tag", options.tag, TAG_CAPACITY);
    if (status == 0 && (unsigned)options.on_sleep > CARPOOL_CONSTANT)
        status = fail(EINVAL, "on_sleep is not one of carpool_on_sleep");
    if (status != 0)
        return status;
    wish->group = group_or_default(options.group);
    wish->timeout = options.timeout;
    *tag = options.tag ? options.tag : "";
    *on_sleep = options.on_sleep;
    return device_find(options.device, &wish->device);
}

static int read_options(const carpool_buffer_options *given, allocation *job) {
    return buffer_read_options(given, &job->wish, &job->tag, &job->on_sleep);
}

int carpool_private_buffer_check(const carpool_buffer_options *options) {
    return read_options(options, &(allocation){0});
}

int carpool_private_buffer_alloc(uint64_t size, const carpool_buffer_options *options,
                                 bool for_allocator, carpool_buffer **buffer) {
    allocation job = {
        .wish = {.flags = for_allocator ? FLAG_BLOCKS_PROCESS : 0, .zeroed = !for_allocator}};
    int status = read_options(options, &job);
    if (status != 0)
        return status;
    const device *device = job.wish.device;
    job.wish.size = size > INT64_MAX ? size : device_extent_size(device, size);
    job.buffer = malloc(sizeof *job.buffer);
    if (!job.buffer)
        return fail_no_memory();
    job.buffer->size = size;
    uint64_t slab_size = slab_size_for(device, size);
    group_expect_member(job.wish.group, true);
    status = slab_size ? allocate_small(job, slab_size) : 0;
    /* A pool or a quota without room for a slab may still have a few pages. */
    if (!slab_size || (status == -ENOMEM && job.wish.size < slab_size))
        status = allocate_whole(&job);
    group_expect_member(job.wish.group, false);
    if (status != 0) {
        free(job.buffer);
        return fail_while(status, "cannot allocate %s on %s", size_format(size).text, device->name);
    }
    *buffer = job.buffer;
    return 0;
}

int carpool_buffer_alloc(uint64_t size, const carpool_buffer_options *options,
                         carpool_buffer **buffer) {
    return carpool_private_buffer_alloc(size, options, false, buffer);
}

void *carpool_buffer_address(const carpool_buffer *buffer) {
    return buffer->memory->address ? buffer->memory->address + buffer->offset : NULL;
}

uint64_t carpool_buffer_size(const carpool_buffer *buffer) {
    return buffer->size;
}

const char *carpool_buffer_device(const carpool_buffer *buffer) {
    return buffer->memory->device->name;
}

bool carpool_buffer_asleep(const carpool_buffer *buffer) {
    return reservation_is_asleep(buffer->memory);
}

static void submit_closing(deferred *work);

/* Work that is still queued on a device must end before the memory has another use. */
static void finish_closing(deferred *work) {
    carpool_buffer *buffer = CONTAINER_OF(work, carpool_buffer, closing);
    reservation *memory = buffer->memory;
    if (pins_hold_up(memory, memory->address + buffer->offset, buffer->size, work))
        return;
    work->run = submit_closing;
    if (postpone_if_captured(memory, work))
        return;
    saved_error error;
    error_save(&error);
    if (memory->asleep || reservation_drain(memory) == 0)
        slab_vacate(buffer);
    else
        memory->reusable = false;
    error_restore(&error);
    LIST_REMOVE(buffer, link);
    free(buffer);
    reservation_drop(memory);
}

static void submit_closing(deferred *work) {
    work->run = finish_closing;
    group_submit(CONTAINER_OF(work, carpool_buffer, closing)->memory->group, work);
}

void carpool_buffer_close(carpool_buffer *buffer) {
    if (buffer && buffer->memory->orphaned) {
        reservation_drop(buffer->memory);
        free(buffer);
    } else if (buffer) {
        if (!captures_involve(buffer->memory->device))
            postponed_review();
        submit_closing(&buffer->closing);
    }
}

int carpool_private_buffer_note_use(carpool_buffer *buffer, bool is_used) {
    reservation *memory = buffer->memory;
    int status = memory->slab || memory->orphaned ? 1 : group_lock(memory->group, NEVER);
    if (status != 0)
        return MIN(status, 0);
    memory->unused = !is_used;
    if (!memory->asleep || !is_used)
        backing_drop_saved(reservation_backing(memory));
    group_unlock(memory->group);
    return 0;
}
