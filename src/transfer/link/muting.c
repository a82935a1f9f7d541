#include "transfer/link/muting.h"

#include "base/error.h"

#include <sys/epoll.h>
#include <sys/timerfd.h>

#define MUTE_RUN 4 /* finds in a row */
#define MUTE_TIME MILLISECOND
#define QUIET (100 * MILLISECOND)
#define ABSENCE POLL_TIME          /* after which a waiter no longer counts as driving */
#define SILENCE (20 * MILLISECOND) /* after which a link is not worth a waiter's polls */

/* Muting for waiters saves a wake for each frame, but a program may compute instead of waiting. So
 * each link has a *debt*: what muting has cost, less what it has saved. It is unmuted when that is
 * too high, and tried again when enough frames have found a waiter there. */
#define WAKE_COST (20 * MICROSECOND)
#define REVIEW_COST (3 * WAKE_COST)
#define FORGIVEN (2 * MICROSECOND) /* for each such frame */
#define MOST_DEBT MILLISECOND

static void end_neglect(carpool_peer *peer, instant now) {
    if (now - peer->polled_at > ABSENCE) {
        peer->neglect = MIN(now - peer->polled_at, MOST_DEBT);
        peer->neglect_ended_at = now;
    }
    peer->polled_at = now;
}

/* `polls_all`: the caller polls every muted link, so a review that is near can be put off. */
static void plan_review(carpool_engine *engine, instant now, bool polls_all) {
    if (engine->mute_review_at && (!polls_all || engine->mute_review_at - now > MUTE_TIME / 2))
        return;
    engine->mute_review_at = now + MUTE_TIME;
    timerfd_settime(engine->mute_fd, 0, &(struct itimerspec){.it_value.tv_nsec = MUTE_TIME}, NULL);
}

void muting_review(carpool_engine *engine) {
    instant now = clock_now();
    carpool_peer *each = NULL, *next = NULL;
    LIST_FOREACH_SAFE(each, &engine->muted, muted_link, next) {
        if (each == engine->served || now - each->polled_at <= MUTE_TIME / 2)
            continue;
        each->debt = MIN(each->debt + REVIEW_COST, MOST_DEBT);
        end_neglect(each, now);
        link_unmute(each);
    }
    engine->mute_review_at = 0;
    if (engine->muted_count)
        plan_review(engine, now, false);
    else /* either leaves the fd unreadable */
        timerfd_settime(engine->mute_fd, 0, &(struct itimerspec){0}, NULL);
}

int muting_start(carpool_engine *engine) {
    fork_lock();
    engine->mute_fd = fd_keep_from_children(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC));
    fork_unlock();
    if (engine->mute_fd >= 0 &&
        watch_change(engine, EPOLL_CTL_ADD, engine->mute_fd, &engine->mute_watch, EPOLLIN))
        return 0;
    return fail_errno("cannot make a timer");
}

/* A link on which the peer asks is muted only while the progress thread polls it. */
void muting_note_poll(carpool_peer *peer, instant now) {
    carpool_engine *engine = peer->engine;
    bool served = peer == engine->served;
    if (peer->asked)
        peer->asked_at = now;
    peer->asked = false;
    peer->polled_run = now - peer->polled_at < MUTE_TIME ? MIN(peer->polled_run + 1, MUTE_RUN) : 0;
    peer->polled_at = peer->heard_at = now;
    link_set_muted(peer, peer->polled_run == MUTE_RUN && !peer->connection.local &&
                             (served || now - peer->asked_at > QUIET));
    if (peer->muted && served)
        poller_wake(&engine->poller); /* a waiter may have read what would have woken it */
    else if (peer->muted)
        plan_review(engine, now, engine->muted_count == 1);
}

bool muting_begin_doze(carpool_peer *peer, instant now) {
    if (peer->asked || now - peer->asked_at <= QUIET || peer == peer->engine->served ||
        peer->connection.local || peer->end_reason)
        return false;
    peer->polled_run = MUTE_RUN;
    peer->polled_at = now;
    link_set_muted(peer, true);
    plan_review(peer->engine, now, peer->engine->muted_count == 1);
    return true;
}

/* What is there just after a neglect has waited for half of it, on average. */
bool muting_note_frame(carpool_peer *peer, bool is_awaited) {
    carpool_engine *engine = peer->engine;
    if (!engine->driving.last)
        return false;
    instant now = engine->driving.is_in_round ? engine->driving.last : clock_now();
    bool is_driven = now - engine->driving.last < ABSENCE;
    peer->heard_at = now;
    if (is_awaited && now - peer->neglect_ended_at < WAKE_COST) {
        peer->debt += peer->neglect / 2;
        peer->neglect = 0;
    }
    if (is_driven)
        peer->debt = MAX(peer->debt - (peer->muted ? WAKE_COST : FORGIVEN), 0);
    if (peer->debt > MOST_DEBT && peer != engine->served) {
        link_unmute(peer);
    } else if (is_driven && !peer->debt && !peer->muted && engine->muted_count < MOST_DRIVEN &&
               !peer->connection.local && !peer->end_reason) {
        peer->polled_at = now;
        link_set_muted(peer, true);
        plan_review(engine, now, false);
    }
    return is_driven;
}

size_t muting_begin_round(carpool_engine *engine, carpool_peer *links[MOST_DRIVEN]) {
    instant now = engine->driving.last = clock_now();
    engine->driving.is_in_round = true;
    engine->served = NULL;
    size_t count = 0;
    carpool_peer *each = NULL, *next = NULL;
    LIST_FOREACH_SAFE(each, &engine->muted, muted_link, next) {
        end_neglect(each, now);
        if (count == MOST_DRIVEN || now - each->heard_at > SILENCE)
            link_unmute(each);
        else
            links[count++] = each;
    }
    if (count)
        plan_review(engine, now, true);
    return count;
}

/* The time that it took to serve the links was no neglect of them. */
void muting_end_round(carpool_engine *engine, bool heard) {
    engine->driving.is_in_round = false;
    if (!heard)
        return;
    engine->driving.last = clock_now();
    carpool_peer *each = NULL;
    LIST_FOREACH(each, &engine->muted, muted_link)
        each->polled_at = engine->driving.last;
}
