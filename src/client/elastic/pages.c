#include "client/elastic/pages.h"

#include "base/error.h"
#include "client/memory/shortage.h"
#include "client/memory/spill.h"

#include <stdlib.h>

#define MOST_TRIES 4

/* Where a run's contents are. With no `saved`, it gets zeros. */
typedef struct source {
    const saved_contents *saved;
    const page_runs *runs; /* as they were saved; decommitting may since have made them smaller */
    size_t index;
    uint64_t packed; /* where that run begins */
    uint64_t offset; /* and where the one that is being filled does */
} source;

static void seek(source *from, carpool_range run) {
    const carpool_range *all = from->runs->all;
    for (; all[from->index].offset + all[from->index].size <= run.offset; from->index++)
        from->packed += all[from->index].size;
    from->offset = from->packed + run.offset - all[from->index].offset;
}

static int read_piece(void *context, char *to, uint64_t start, uint64_t end) {
    const source *from = context;
    return spill_read_piece((void *)&from->saved->fd, to, from->offset + start, from->offset + end);
}

static int add_run(reservation *memory, carpool_range run, source *from, copy_queue *queue) {
    paging *paging = &memory->elastic->paging;
    if (from->saved)
        seek(from, run);
    if (device_on_host(memory->device))
        return paging_add(paging, run, from->saved ? &(filler){read_piece, NULL, from} : NULL);
    const char *contents = from->saved ? from->saved->copy->address + from->offset : NULL;
    return paging_add(paging, run, NULL)
               ?: reach_enqueue(queue, memory->device,
                                (copy_order){memory->address + run.offset, contents, run.size});
}

static void take_back(reservation *memory, const page_runs *runs, size_t count) {
    saved_error error;
    error_save(&error);
    while (count)
        paging_remove(&memory->elastic->paging, runs->all[--count]);
    error_restore(&error);
}

static int try_to_add(reservation *memory, const page_runs *runs, source from, copy_queue *queue) {
    size_t count = 0;
    int status = 0;
    while (status == 0 && count < runs->count)
        status = add_run(memory, runs->all[count++], &from, queue);
    if (status < 0) {
        status = reach_finish(queue, 0) ?: status; /* a copy that has failed is not tried again */
        take_back(memory, runs, count);
    }
    return status;
}

/* The pool has room, but a control group or the card itself may have none. */
static int add(reservation *memory, const page_runs *runs, source from, copy_queue *queue) {
    hold *hold = charge_hold(memory->elastic->charge);
    for (unsigned tries = 1;; tries++) {
        int status = try_to_add(memory, runs, from, queue);
        if (status != -ENOMEM || tries == MOST_TRIES || hold->asked_with & FLAG_IF_FREE)
            return status;
        status = device_on_host(memory->device) ? shortage_check(hold, runs->size)
                                                : shortage_on_card(hold, runs->size);
        if (status < 0)
            return status;
    }
}

int pages_add(reservation *memory, const page_runs *runs) {
    paging *paging = &memory->elastic->paging;
    copy_queue queue = {0};
    int status = device_on_host(memory->device) ? 0 : reservation_drain(memory);
    if (status < 0)
        return status;
    status = add(memory, runs, (source){0}, &queue);
    if (status == 0 && (status = reach_finish(&queue, 0) ?: paging_cover(paging)) < 0)
        take_back(memory, runs, runs->count);
    if (status < 0) {
        saved_error error;
        error_save(&error);
        paging_cover(paging);
        error_restore(&error);
    }
    return status;
}

static int list_committed(const reservation *memory, page_runs *runs) {
    const paging *paging = &memory->elastic->paging;
    return page_set_select(&paging->committed, &(carpool_range){0, paging->size}, 1, true, runs);
}

int pages_list_for_saving(reservation *memory) {
    free(memory->elastic->saved.all);
    return list_committed(memory, &memory->elastic->saved);
}

int pages_restore(reservation *memory, copy_queue *queue) {
    const backing *backing = reservation_backing(memory);
    paging *paging = &memory->elastic->paging;
    source from = {.saved = backing_is_saved(backing) ? &backing->saved : NULL,
                   .runs = &memory->elastic->saved};
    page_runs runs;
    int status = list_committed(memory, &runs) ?: paging_wake(paging);
    if (status == 0)
        status = add(memory, &runs, from, queue) ?: paging_cover(paging);
    if (status == 0 && backing->saved.fd >= 0)
        status = spill_check(backing->saved.fd);
    if (status < 0) {
        status = reach_finish(queue, status);
        paging_sleep(paging);
    }
    free(runs.all);
    return status;
}
