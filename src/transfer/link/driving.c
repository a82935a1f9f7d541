/* A thread that waits for what peers do to its memory reads the sockets itself: the muted links one
 * by one, and the rest through the epoll set. These take the lock. */
#include "base/private.h"
#include "transfer/link/muting.h"
#include "transfer/link/progress.h"

#include <poll.h>

#define ROUNDS_PER_EPOLL 8

/* A link may close meanwhile, and its fd become another file's. That only ends the sleep early. */
static void sleep_on(carpool_engine *engine, carpool_peer *const *links, size_t count,
                     instant patience) {
    struct pollfd fds[MOST_DRIVEN + 1] = {{engine->poller.epoll_fd, POLLIN, 0}};
    for (size_t i = 0; i < count; i++)
        fds[1 + i] = (struct pollfd){links[i]->connection.fd, POLLIN, 0};
    engine_release(engine);
    ppoll(fds, 1 + count, &(struct timespec){patience / SECOND, patience % SECOND}, NULL);
}

bool carpool_private_engine_drive(carpool_engine *engine, int64_t patience) {
    carpool_peer *links[MOST_DRIVEN];
    if (patience)
        engine_lock(engine);
    else if (!engine_lock_if_unwanted(engine))
        return false;
    size_t count = muting_begin_round(engine, links);
    bool heard = false;
    for (size_t i = 0; i < count; i++)
        heard |= !links[i]->end_reason && link_receive(links[i]);
    if (!count || patience || ++engine->driving.rounds % ROUNDS_PER_EPOLL == 0)
        heard |= progress_run(engine);
    muting_end_round(engine, heard);
    if (patience && !heard)
        sleep_on(engine, links, count, patience);
    else
        engine_release(engine);
    return heard;
}

void carpool_private_engine_hand_back(carpool_engine *engine) {
    engine_lock(engine);
    engine->driving.last = 0;
    links_unmute(engine);
    engine_release(engine);
}
