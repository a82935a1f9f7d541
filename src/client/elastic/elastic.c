/* Elastic buffers. A call holds the group's lock throughout, except while the daemon has it queued.
 */
#include "base/error.h"
#include "base/text.h"
#include "client/elastic/pages.h"
#include "client/memory/buffer.h"
#include "device/host.h"

#include <inttypes.h>
#include <stdlib.h>

#define LARGEST_RANGE ((uint64_t)1 << 46)

static charge *charge_of(const carpool_buffer *buffer) {
    const reservation *memory = buffer->memory;
    return memory->elastic && !memory->orphaned ? memory->elastic->charge : NULL;
}

static int check_elastic(const carpool_buffer *buffer) {
    if (charge_of(buffer))
        return 0;
    return fail(EINVAL, buffer->memory->elastic ? "the buffer stayed with this process's parent"
                                                : "the buffer is not elastic");
}

/* A last page that the buffer's size cuts short counts as whole. */
static int check_ranges(const carpool_buffer *buffer, const carpool_range *ranges, size_t count,
                        bool whole_pages) {
    uint64_t page = carpool_elastic_page_size(buffer);
    int status = check_elastic(buffer);
    for (size_t i = 0; i < count && status == 0; i++) {
        uint64_t offset = ranges[i].offset, size = ranges[i].size, end = offset + size;
        if (!range_fits(offset, size, buffer->memory->size))
            status = fail(EINVAL,
                          "%" PRId64 " bytes from offset %" PRId64
                          " do not fit in the buffer, which has %" PRIu64,
                          (int64_t)size, (int64_t)offset, buffer->size);
        else if (whole_pages && size && (offset % page || (end % page && end != buffer->size)))
            status = fail(
                EINVAL, "%" PRIu64 " bytes from offset %" PRIu64 " are not whole pages of %" PRIu64,
                size, offset, page);
    }
    return status;
}

/* A call that may need room. Its step is repeated, under the lock, while it gives -EINPROGRESS. */
typedef struct growth {
    resizing resizing;
    reservation *memory;
    const carpool_range *ranges;
    size_t count;
    double timeout;
    instant deadline;
} growth;

static int grow(growth *job, const carpool_commit_options *given, int (*step)(growth *)) {
    static const uint32_t flags[] = {
        [CARPOOL_ROOM_SHRINK] = FLAG_NO_SLEEP, [CARPOOL_ROOM_FREE] = FLAG_NO_SLEEP | FLAG_IF_FREE};
    carpool_group *group = job->memory->group;
    carpool_commit_options options;
    int status = options_read(&options, sizeof options, given);
    if (status == 0 && (unsigned)options.room >= COUNT_OF(flags))
        status = fail(EINVAL, "room is not one of carpool_room");
    if (status != 0)
        return status;
    job->resizing.charge = job->memory->elastic->charge;
    job->resizing.call.request.flags = flags[options.room];
    job->timeout = group_timeout(group, options.timeout);
    job->deadline = deadline_for_daemon(job->timeout);
    bool polls = options.timeout > 0 && options.timeout <= CARPOOL_NO_WAIT;
    do {
        status = group_lock(group, options.timeout == 0 ? NEVER : job->deadline);
        if (status < 0)
            break;
        status = step(job);
        group_unlock(group);
    } while (status == -EINPROGRESS && !polls &&
             (status = session_await(&job->resizing.call, job->deadline)) == 0);
    charge_conclude(&job->resizing, status == -EINPROGRESS);
    return status == -EINPROGRESS ? -ETIMEDOUT : status;
}

static int add_and_mark(const growth *job, const page_runs *runs) {
    reservation *memory = job->memory;
    charge *charge = job->resizing.charge;
    charge_hold(charge)->timeout = job->timeout;
    charge_hold(charge)->asked_with = job->resizing.call.request.flags;
    int status = pages_add(memory, runs);
    if (status < 0) {
        charge_give(charge, runs->size);
        return status;
    }
    page_set_mark(&memory->elastic->paging.committed, runs->all, runs->count, true);
    charge_show(charge, charge_committed(charge) + runs->size);
    backing_drop_saved(reservation_backing(memory)); /* what was constant has grown */
    return 0;
}

static int try_to_commit(growth *job) {
    if (job->memory->asleep)
        return fail(EBUSY, ASLEEP_ADVICE);
    page_runs runs;
    int status = page_set_select(&job->memory->elastic->paging.committed, job->ranges, job->count,
                                 false, &runs);
    job->resizing.more = runs.size;
    if (runs.size && !charge_take(job->resizing.charge, runs.size))
        status = charge_attempt(&job->resizing, job->deadline);
    if (runs.size && status == 0)
        status = add_and_mark(job, &runs);
    free(runs.all);
    return status;
}

int carpool_elastic_commit(carpool_buffer *buffer, const carpool_range *ranges, size_t count,
                           const carpool_commit_options *options) {
    growth job = {.resizing.wants_slack = true, buffer->memory, ranges, count};
    int status = check_ranges(buffer, ranges, count, false) ?: grow(&job, options, try_to_commit);
    if (status < 0 && job.resizing.more)
        return fail_while(status, "cannot commit %s more on %s",
                          size_format(job.resizing.more).text, buffer->memory->device->name);
    return status < 0 ? fail_while(status, "cannot commit") : 0;
}

static int try_to_set_minimum(growth *job) {
    job->resizing.wants_slack = !job->memory->asleep;
    return charge_attempt(&job->resizing, job->deadline);
}

int carpool_elastic_set_minimum(carpool_buffer *buffer, uint64_t minimum,
                                const carpool_commit_options *options) {
    int status = check_elastic(buffer);
    if (status == 0 && minimum > buffer->memory->size)
        status = fail(EINVAL, "that is more than the buffer's %s", size_format(buffer->size).text);
    if (status == 0) {
        growth job = {
            {.minimum = round_up(minimum, carpool_elastic_page_size(buffer)), .sets_minimum = true},
            .memory = buffer->memory};
        status = grow(&job, options, try_to_set_minimum);
    }
    return status < 0 ? fail_while(status, "cannot have a minimum of %s on %s",
                                   size_format(minimum).text, buffer->memory->device->name)
                      : 0;
}

/* The pages leave the set first, so that no new transfer uses them. */
static int decommit(reservation *memory, const page_runs *runs, instant deadline) {
    paging *paging = &memory->elastic->paging;
    charge *charge = memory->elastic->charge;
    size_t done = 0;
    uint64_t size = 0;
    page_set_mark(&paging->committed, runs->all, runs->count, false);
    int status = memory->asleep || !runs->count
                     ? 0
                     : pins_leave_pages(memory, deadline) ?: reservation_drain(memory);
    while (status == 0 && done < runs->count &&
           (memory->asleep || (status = paging_remove(paging, runs->all[done])) == 0))
        size += runs->all[done++].size;
    if (done < runs->count)
        page_set_mark(&paging->committed, runs->all + done, runs->count - done, true);
    if (status == 0 && !memory->asleep)
        status = paging_cover(paging);
    charge_show(charge, charge_committed(charge) - size);
    charge_give(charge, size);
    return status;
}

int carpool_elastic_decommit(carpool_buffer *buffer, const carpool_range *ranges, size_t count,
                             double timeout) {
    reservation *memory = buffer->memory;
    instant deadline = deadline_after(timeout);
    int status = check_ranges(buffer, ranges, count, true) ?: group_lock(memory->group, NEVER);
    if (status == 0) {
        page_runs runs;
        status = page_set_select(&memory->elastic->paging.committed, ranges, count, true, &runs)
                     ?: decommit(memory, &runs, deadline);
        free(runs.all);
        group_unlock(memory->group);
    }
    return status < 0 ? fail_while(status, "cannot decommit") : 0;
}

static int choose_page_size(const device *device, uint64_t size, uint64_t *page_size) {
    uint64_t least = device->operations->granularity(device);
    *page_size = *page_size ?: round_up(HOST_HUGE_PAGE, least);
    if (*page_size % least || *page_size > LARGEST_RANGE)
        return fail(EINVAL, "its page size must be a multiple of %s", size_format(least).text);
    if (size > LARGEST_RANGE)
        return fail(ENOMEM, "the largest has %s", size_format(LARGEST_RANGE).text);
    if (size / *page_size > MAX_PAGES)
        return fail(EINVAL, "it may have at most %" PRIu64 " pages; use larger ones", MAX_PAGES);
    return 0;
}

static int create(const extent_wish *wish, const carpool_elastic_options *options, const char *tag,
                  carpool_buffer *buffer) {
    uint64_t span = round_up(MAX(buffer->size, 1), options->page_size);
    charge *charge = NULL;
    reservation *memory = NULL;
    int status = charge_begin(wish->group, wish->device, span, options->page_size,
                              group_timeout(wish->group, wish->timeout), &charge);
    if (status == 0)
        status = reservation_create_elastic(charge, span, options->page_size, &memory);
    if (status == 0)
        status = group_lock(wish->group, NEVER);
    if (status != 0) {
        reservation_drop(memory);
        return status;
    }
    buffer_take_whole(buffer, memory, tag, options->on_sleep);
    group_unlock(wish->group);
    return 0;
}

int carpool_elastic_create(uint64_t size, const carpool_elastic_options *given,
                           carpool_buffer **buffer) {
    carpool_elastic_options options;
    extent_wish wish = {0};
    const char *tag = NULL;
    int status = options_read(&options, sizeof options, given);
    carpool_buffer_options common = {sizeof common, options.device, options.timeout,
                                     options.group, options.tag,    options.on_sleep};
    if (status != 0 || (status = buffer_read_options(&common, &wish, &tag, &options.on_sleep)) != 0)
        return status;
    carpool_buffer *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    fresh->size = size;
    group_expect_member(wish.group, true);
    status = choose_page_size(wish.device, size, &options.page_size)
                 ?: create(&wish, &options, tag, fresh);
    group_expect_member(wish.group, false);
    if (status != 0) {
        free(fresh);
        return fail_while(status, "cannot make an elastic buffer of %s on %s",
                          size_format(size).text, wish.device->name);
    }
    carpool_commit_options waiting = {sizeof waiting, .timeout = options.timeout};
    status = options.minimum ? carpool_elastic_set_minimum(fresh, options.minimum, &waiting) : 0;
    if (status < 0)
        carpool_buffer_close(fresh);
    else
        *buffer = fresh;
    return status;
}

uint64_t carpool_elastic_page_size(const carpool_buffer *buffer) {
    return buffer->memory->elastic ? buffer->memory->elastic->paging.committed.page_size : 0;
}

uint64_t carpool_elastic_committed(const carpool_buffer *buffer) {
    return charge_of(buffer) ? charge_committed(charge_of(buffer)) : 0;
}

uint64_t carpool_elastic_minimum(const carpool_buffer *buffer) {
    return charge_of(buffer) ? charge_minimum(charge_of(buffer)) : 0;
}

uint64_t carpool_elastic_wanted(const carpool_buffer *buffer) {
    return charge_of(buffer) ? charge_wanted(charge_of(buffer)) : 0;
}

int carpool_elastic_wait(const carpool_buffer *buffer, double timeout) {
    return check_elastic(buffer) ?: charge_await_wanted(charge_of(buffer), deadline_after(timeout));
}
