/* Acting on the daemon itself. */
#include "base/error.h"
#include "client/connection.h"

#include <poll.h>

int carpool_private_stop_daemon(bool force) {
    call call = {.request = {.operation = DAEMON_STOP, .flags = force ? FLAG_ALL : 0},
                 .starts_none = true};
    int status = connection_call(&call, 0);
    if (status == 0 && wait_for_fd(call.reply_fds.fds[0], POLLIN, clock_now() + 60 * SECOND) < 0)
        status = fail(ETIMEDOUT, "the daemon agreed to stop, but is still running");
    fd_list_close(&call.reply_fds);
    return status;
}
