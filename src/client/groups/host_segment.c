/* Tenants that wake together each fill the whole segment, with the same bytes, so that none waits
 * for one that may be stopped. The last to finish seals it; so a sealed segment is whole. */
#include "client/groups/host_segment.h"

#include "base/error.h"
#include "base/fork.h"
#include "client/groups/saving.h"
#include "client/memory/changes.h"
#include "client/memory/shortage.h"
#include "client/memory/spill.h"
#include "device/host.h"

#include <fcntl.h>

/* Takes over `fd`, and gives one that can only read, or a failure. */
static int reopen_for_reading(int fd) {
    extent_handle reopened = NO_EXTENT;
    int status =
        host_operations.export(&host_device, &(extent_handle){.fd = fd}, false, 0, &reopened);
    fd_close(&fd);
    return status < 0 ? status : reopened.fd;
}

/* Offers `written`, unless that is -1. The backing still has no file if the daemon has none. */
static int ask_for_file(backing *backing, int written, double timeout) {
    call call = {.request = {.operation = DAEMON_COPY, .hold = backing->hold->id},
                 .anonymous = true};
    fd_list_add(&call.request_fds, written);
    int status = session_call(&call, timeout);
    if (status == 0)
        backing->saved.fd = fd_list_take(&call.reply_fds);
    return status;
}

/* Not from the backing's own mapping, which may have private changes. Gives an fd. */
static int write_file(const backing *backing) {
    uint64_t size = hold_extent_size(backing->hold);
    void *original = NULL;
    int fd = -1, status = host_map_part(backing->extent.fd, 0, size, CARPOOL_READ, &original);
    if (status != 0)
        return status;
    status = spill_write(original, &(carpool_range){0, size}, 1, &fd);
    host_unmap_part(original, size);
    return status < 0 ? status : reopen_for_reading(fd);
}

/* -ESTALE means that the daemon has lost the segment, and the backing goes on with a file of its
 * own.
 */
int host_segment_save(backing *backing, double timeout) {
    int status = ask_for_file(backing, -1, timeout);
    if (status == 0 ? backing_is_saved(backing) : status != -ESTALE)
        return status;
    int written = write_file(backing);
    if (written < 0)
        return written;
    status = ask_for_file(backing, written, timeout);
    if (status == -ESTALE)
        backing->saved.fd = written;
    else
        fd_close(&written);
    return status == -ESTALE ? 0 : status;
}

static int fill(backing *backing, int fd) {
    uint64_t size = hold_extent_size(backing->hold);
    void *address = NULL;
    int status = host_map_part(fd, 0, size, CARPOOL_READ_WRITE, &address);
    if (status != 0)
        return host_is_sealed(fd) ? 0 : status;
    status = shortage_back(backing->hold, fd, address, true,
                           &(filler){spill_read_piece, NULL, &backing->saved.fd});
    host_unmap_part(address, size);
    if (status == 0)
        status = spill_check(backing->saved.fd);
    if (status == 0 && fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE) && errno != EBUSY)
        status = fail_errno("cannot seal it");
    return status;
}

/* Replaces the fd by one that can only read. */
static int bring_back(backing *backing, extent_handle *extent, double timeout) {
    int status = backing_is_saved(backing) ? 0 : ask_for_file(backing, -1, timeout);
    if (status == 0)
        status = backing_is_saved(backing) ? fill(backing, extent->fd)
                                           : fail(EIO, "its saved contents are lost");
    if (status < 0) {
        fd_close(&extent->fd);
        return status;
    }
    extent->fd = reopen_for_reading(extent->fd);
    return MIN(extent->fd, 0);
}

int host_segment_receive(backing *backing, call *call, carpool_access access, double timeout) {
    extent_handle extent = call_take_extent(call);
    bool is_private = call->reply.kind == HOLD_BUFFER, is_empty = call->reply.flags & FLAG_EMPTY;
    int status = is_private || is_empty ? bring_back(backing, &extent, timeout) : 0;
    if (status == 0)
        status = backing_map(backing, extent, access);
    if (status < 0)
        return status;
    if (is_empty) /* if this is lost, the next tenant finds it sealed */
        saved_report_filled(backing, 0, timeout);
    if (!hold_sleeps_on_host(backing->hold))
        backing_drop_saved(backing);
    status = changes_apply(backing);
    if (status < 0)
        backing_unmap(backing);
    return status;
}
