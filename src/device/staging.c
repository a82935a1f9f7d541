/* Uploading through pinned memory. A lane is a pinned piece with its own stream. There are two for
 * each thread and they are taken in rotation, so a lane's last copy runs while others are filled.
 */
#include "base/error.h"
#include "base/thread.h"
#include "base/util.h"
#include "device/driver.h"

#define PIECE (4 * MIB)
#define MAX_LANES 16

typedef struct lane {
    STAILQ_ENTRY(lane) link;
    char *piece;
    void *stream;
} lane;

typedef struct upload {
    const device *device;
    char *address;
    uint64_t size;
    const filler *filler;
    pthread_mutex_t lock;
    STAILQ_HEAD(, lane) idle; /* never empty: there is a lane for each thread at least */
    lane lanes[MAX_LANES];
} upload;

static int send_piece(const upload *job, const lane *lane, uint64_t start) {
    const driver *driver = job->device->kind->driver;
    uint64_t size = MIN(PIECE, job->size - start);
    driver_visit visit;
    int status = driver->enter(job->device, &visit);
    if (status < 0)
        return status;
    status = driver->stream_wait(lane->stream);
    if (status == 0)
        status = job->filler->fill(job->filler->context, lane->piece, start, start + size);
    if (status == 0)
        status = driver->copy(job->address + start, lane->piece, size, lane->stream);
    driver->leave(&visit);
    return status;
}

static int upload_step(void *context, size_t index) {
    upload *job = context;
    pthread_mutex_lock(&job->lock);
    lane *lane = STAILQ_FIRST(&job->idle);
    STAILQ_REMOVE_HEAD(&job->idle, link);
    pthread_mutex_unlock(&job->lock);
    int status = send_piece(job, lane, index * PIECE);
    pthread_mutex_lock(&job->lock);
    STAILQ_INSERT_TAIL(&job->idle, lane, link);
    pthread_mutex_unlock(&job->lock);
    return status;
}

static void report_step(void *context) {
    const filler *filler = ((const upload *)context)->filler;
    if (filler->report)
        filler->report(filler->context);
}

/* Gives the first failure, with its message. */
static int close_lanes(upload *job, int status) {
    const driver *driver = job->device->kind->driver;
    saved_error first;
    error_save(&first);
    for (lane *each = job->lanes; each < job->lanes + MAX_LANES && each->stream; each++) {
        int waited = driver->stream_wait(each->stream);
        if (status == 0 && waited < 0) {
            status = waited;
            error_save(&first);
        }
        driver->stream_destroy(each->stream);
    }
    error_restore(&first);
    return status;
}

int staging_upload(const device *device, void *address, uint64_t size, const filler *filler) {
    const driver *driver = device->kind->driver;
    upload job = {device, address, size, filler, .lock = PTHREAD_MUTEX_INITIALIZER};
    STAILQ_INIT(&job.idle);
    size_t steps = round_up(size, PIECE) / PIECE;
    size_t lanes = MIN(MIN(steps, MAX_LANES), MAX((size_t)2 * thread_default_count(), 8));
    void *pinned = NULL;
    int status = driver->pinned_alloc(lanes * PIECE, &pinned);
    if (status != 0)
        return status;
    for (size_t i = 0; i < lanes && status == 0; i++) {
        job.lanes[i].piece = (char *)pinned + i * PIECE;
        status = driver->stream_create(&job.lanes[i].stream);
        STAILQ_INSERT_TAIL(&job.idle, &job.lanes[i], link);
    }
    if (status == 0)
        status = parallel_for(steps, upload_step, report_step, &job);
    status = close_lanes(&job, status);
    driver->pinned_free(pinned);
    return status;
}
