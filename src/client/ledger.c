/* Asking the daemon about itself: its listings, and to stop. */
#include "base/error.h"
#include "base/file.h"
#include "base/fork.h"
#include "client/segment.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>

typedef struct listing {
    char *bytes;
    size_t size, record_size, at;
} listing;

static int listing_fetch(call *call, listing *listing) {
    void *bytes = NULL;
    int status = connection_call(call, 0);
    if (status == 0)
        status = blob_read(call->reply_fds.fds[0], &bytes, &listing->size);
    fd_list_close(&call->reply_fds);
    listing->bytes = bytes;
    listing->record_size = call->reply.record_size;
    return status;
}

/* A daemon of another release may have longer or shorter records. */
static bool listing_next(listing *listing, void *record, size_t size) {
    if (!listing->record_size || listing->size - listing->at < listing->record_size)
        return false;
    memset(record, 0, size);
    memcpy(record, listing->bytes + listing->at, MIN(size, listing->record_size));
    listing->at += listing->record_size;
    return true;
}

int carpool_device_list(int (*visit)(const carpool_device_info *, void *), void *context) {
    listing listing = {0};
    device_record record;
    int status = listing_fetch(&(call){.request.operation = DAEMON_DEVICES}, &listing);
    while (status == 0 && listing_next(&listing, &record, sizeof record)) {
        const device *device = device_by_uuid(record.uuid);
        if (device)
            status =
                visit(&(carpool_device_info){device->name, record.capacity, record.used}, context);
    }
    free(listing.bytes);
    return status;
}

int carpool_tenant_list(int (*visit)(const carpool_tenant_info *, void *), void *context) {
    listing listing = {0};
    tenant_record record;
    int status = listing_fetch(&(call){.request.operation = DAEMON_TENANTS}, &listing);
    while (status == 0 && listing_next(&listing, &record, sizeof record)) {
        carpool_tenant_info info = {.job = record.job,
                                    .pid = record.pid,
                                    .uid = record.uid,
                                    .resident = record.resident,
                                    .shared = record.shared};
        status = visit(&info, context);
    }
    free(listing.bytes);
    return status;
}

int carpool_segment_list(bool all_namespaces, int (*visit)(const carpool_segment_info *, void *),
                         void *context) {
    listing listing = {0};
    segment_record record;
    call call = {.request = {.operation = DAEMON_SEGMENTS, .flags = all_namespaces ? FLAG_ALL : 0}};
    int status = request_set_namespace(&call.request);
    if (status == 0)
        status = listing_fetch(&call, &listing);
    while (status == 0 && listing_next(&listing, &record, sizeof record)) {
        carpool_segment_info info = segment_info_from(&record);
        status = visit(&info, context);
    }
    free(listing.bytes);
    return status;
}

int carpool_private_stop_daemon(bool force) {
    call call = {.request = {.operation = DAEMON_STOP, .flags = force ? FLAG_ALL : 0}};
    int status = connection_call(&call, 0);
    if (status == 0 && wait_for_fd(call.reply_fds.fds[0], POLLIN, clock_now() + 60 * SECOND) < 0)
        status = fail(ETIMEDOUT, "the daemon agreed to stop, but is still running");
    fd_list_close(&call.reply_fds);
    return status;
}
