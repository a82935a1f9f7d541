#include "client/memory/shortage.h"

#include "base/error.h"
#include "base/log.h"
#include "client/session/session.h"
#include "device/host.h"

/* The keeper, or a process that is ending, frees memory some time after the daemon has counted it.
 */
#define SHORT_LOOK (5 * MILLISECOND)
#define LONG_LOOK (100 * MILLISECOND)
#define MOST_TRIES 16
#define PASSED_ON (FLAG_BLOCKS_PROCESS | FLAG_NO_SLEEP)

/* Looks until there is enough, or there has been no gain for `period`. */
static bool room_comes(uint64_t needed, instant period, host_room *room) {
    *room = host_find_room();
    uint64_t best = room->bytes;
    for (instant until = clock_now() + period; room->bytes < needed && clock_now() < until;) {
        wait_for_fd(-1, 0, clock_now() + MILLISECOND);
        *room = host_find_room();
        if (room->bytes >= best + MIB) {
            best = room->bytes;
            until = clock_now() + period;
        }
    }
    return room->bytes >= needed;
}

static int ask_for_room(hold *hold, uint64_t needed, instant deadline) {
    call call = {.request = {.operation = DAEMON_MAKE_ROOM, .flags = hold->asked_with & PASSED_ON},
                 .group = hold->group,
                 .anonymous = hold->flags & FLAG_COPY};
    host_room room;
    int status = 0;
    for (instant period = SHORT_LOOK; !room_comes(needed, period, &room);) {
        if (status < 0 || (period == LONG_LOOK && clock_now() > deadline)) {
            session_withdraw(&call);
            return status < 0 ? status : fail(ENOMEM, "more did not come in time");
        }
        call.request.size = needed - room.bytes;
        call.request.levels = room.levels;
        status = session_attempt(&call, deadline);
        hold->crowded = status == -ENOMEM && call.reply.flags & FLAG_WAIT;
        period = status == 0 || status == -ENOMEM ? LONG_LOOK : 0;
        if (status == -EINPROGRESS) {
            status = session_await(&call, deadline);
            period = SHORT_LOOK;
        }
        if (status == -EINTR)
            break;
    }
    session_withdraw(&call);
    return status == -EINTR ? status : 0;
}

/* The thread's error says what is short. */
static int make_room(hold *hold, uint64_t needed, instant deadline) {
    saved_error cause;
    error_save(&cause);
    LOG(WARNING, MEMORY, "asking the daemon for room, since %s", cause.text);
    int status = ask_for_room(hold, needed, deadline);
    hold->crowded &= status == -ENOMEM;
    if (status == -ENOTSUP) /* the daemon is too old */
        return fail(ENOMEM, "%s", cause.text);
    return status < 0 ? fail_while(status, "%s", cause.text) : 0;
}

int shortage_back(hold *hold, int fd, void *address, bool shared, const filler *filler) {
    uint64_t size = hold_extent_size(hold);
    instant deadline = deadline_for_daemon(hold->timeout);
    for (unsigned tries = 0;; tries++) {
        int status = host_back(fd, 0, address, size, filler);
        if (status != -ENOMEM || tries == MOST_TRIES || (tries && clock_now() > deadline))
            return status;
        if (!shared)
            host_discard(fd, 0, size);
        status = make_room(hold, host_unbacked(fd, size), deadline);
        if (status < 0)
            return status;
    }
}

int shortage_check(hold *hold, uint64_t needed) {
    return host_check_room(needed) == 0
               ? 0
               : make_room(hold, needed, deadline_for_daemon(hold->timeout));
}

int shortage_on_card(hold *hold, uint64_t needed) {
    call call = {.request = {.operation = DAEMON_MAKE_ROOM,
                             .size = needed,
                             .flags = hold->asked_with & PASSED_ON},
                 .group = hold->group};
    return call_set_device(&call, hold->device) ?: session_call(&call, hold->timeout);
}
