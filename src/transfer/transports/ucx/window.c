/* A session's window: registered memory, through which the bytes of a region pass if UCX cannot
 * register that. So it is for a sealed segment, since UCX registers everything for writing, for an
 * elastic buffer, and for a card that the network cannot reach.
 *
 * The first WINDOW_SLOTS slots are the peer's, which has this side fill or empty one by a frame.
 * The others are for this side's own requests. */
#include "transfer/request/pages.h"
#include "transfer/transports/ucx/ucx.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define WINDOW_SIZE (2 * WINDOW_SLOT_SIZE * WINDOW_SLOTS)

// NOLINTNEXTLINE(misc-redundant-expression)
_Static_assert(WINDOW_SLOT_SIZE <= STAGING_SIZE, "a slot fits in a piece of staging");

typedef struct window_job {
    frame_header header;
    uint64_t slot; /* with the ranges, the frame's body */
    frame_range ranges[];
} window_job;

int window_open(ucx_session *session) {
    ucx_step_out(session);
    char *window =
        mmap(NULL, WINDOW_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const char *problem =
        window == MAP_FAILED
            ? "the process is out of memory"
            : session->plugin->expose(session->context, "host", window, WINDOW_SIZE, true, true,
                                      &session->window_memory, &session->window_key);
    if (problem && window != MAP_FAILED)
        munmap(window, WINDOW_SIZE);
    ucx_step_in(session);
    session->window = problem ? NULL : window;
    return problem ? fail(ENOTSUP, "UCX cannot register memory to stage in: %s", problem) : 0;
}

void window_close(ucx_session *session) {
    for (size_t i = 0; i < WINDOW_SLOTS; i++)
        free(session->jobs[i]);
    if (!session->window)
        return;
    session->plugin->conceal(session->window_memory);
    munmap(session->window, WINDOW_SIZE);
}

int window_copy(const device *card, const struct iovec *parts, size_t count, char *slot,
                bool gather) {
    if (!card)
        return staging_copy(NULL, parts, count, slot, gather);
    char *piece = NULL;
    size_t size = 0;
    for (size_t i = 0; i < count; i++)
        size += parts[i].iov_len;
    int status = reach_staging_take(card, &piece);
    if (status != 0)
        return status;
    if (!gather)
        memcpy(piece, slot, size);
    status = staging_copy(card, parts, count, piece, gather);
    if (gather && status == 0)
        memcpy(slot, piece, size);
    reach_staging_give(card, piece);
    return status;
}

bool on_window_job(carpool_peer *peer, frame *frame) {
    ucx_session *session = ucx_link_of(peer)->session;
    const frame_header *header = &frame->header;
    if (!session || !session->window || header->count > FRAME_RANGE_LIMIT ||
        header->size != sizeof(uint64_t) + header->count * sizeof(frame_range))
        return false;
    window_job *job = malloc(sizeof *job + header->size);
    if (!job)
        return false;
    job->header = *header;
    memcpy((char *)job + offsetof(window_job, slot), frame->body, header->size);
    if (job->slot >= WINDOW_SLOTS || session->jobs[job->slot]) {
        free(job);
        return false;
    }
    session->jobs[job->slot] = job;
    ucx_schedule(peer);
    return true;
}

/* Gives an errno, or 0. */
static uint16_t judge(const window_job *job, const grant *grant, struct iovec *parts) {
    uint32_t ticket = grant ? gate_ticket(grant->gate) : TICKET_CLOSED;
    if (!grant || ticket & TICKET_CLOSED)
        return ESTALE;
    if (ticket != job->header.value || ticket & TICKET_SUSPENDED)
        return ECANCELED;
    if (job->header.kind == FRAME_FROM_WINDOW && !grant->region->peers_write)
        return EACCES;
    for (uint64_t i = 0, size = 0; i < job->header.count; size += job->ranges[i++].length) {
        frame_range range = job->ranges[i];
        if (!range_fits(range.offset, range.length, grant->region->size) ||
            !range_fits(size, range.length, WINDOW_SLOT_SIZE))
            return EINVAL;
        parts[i] = (struct iovec){grant->region->address + range.offset, range.length};
    }
    return region_has_pages(grant->region, job->ranges, job->header.count) ? 0 : EFAULT;
}

static uint16_t carry_out(ucx_session *session, const window_job *job) {
    struct iovec parts[FRAME_RANGE_LIMIT];
    const grant *grant = grant_find(session->peer, job->header.grant);
    uint16_t refusal = judge(job, grant, parts);
    if (refusal || !grant)
        return refusal;
    carpool_region *region = grant->region;
    uint32_t ticket = page_gate_enter(&region->page_gate); /* a decommit fences it under the lock */
    region->ungated++;
    ucx_step_out(session);
    int status = window_copy(region->card, parts, job->header.count,
                             session->window + job->slot * WINDOW_SLOT_SIZE,
                             job->header.kind == FRAME_TO_WINDOW);
    ucx_step_in(session);
    gate_leave(&region->page_gate, ticket);
    region->ungated--;
    region_retire_if_unused(region);
    return status < 0 ? EIO : 0;
}

bool window_serve(ucx_session *session) {
    carpool_peer *peer = session->peer;
    size_t slot = 0;
    for (; slot < WINDOW_SLOTS && !session->jobs[(session->last_job + slot) % WINDOW_SLOTS]; slot++)
        continue;
    if (slot == WINDOW_SLOTS)
        return false;
    slot = session->last_job = (session->last_job + slot) % WINDOW_SLOTS;
    window_job *job = session->jobs[slot];
    session->jobs[slot] = NULL;
    uint16_t refusal = carry_out(session, job);
    link_send(peer, (frame_header){.kind = FRAME_WINDOW_DONE, .status = refusal, .value = slot},
              NULL);
    free(job);
    return true;
}
