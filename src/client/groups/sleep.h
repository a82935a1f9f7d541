/* What sleeping, waking and turns share. */
#pragma once

#include "client/memory/reservation.h"

/* Some of a group's members, and their backings. It is valid while the group is locked. */
typedef struct selection {
    reservation **members;
    backing **backings;
    size_t member_count, backing_count;
    uint64_t size;
} selection;

/* Lists of tags end with NULL. NULL itself stands for all. */
int tags_check(const char *const *tags);
bool tags_include(const char *const *tags, const reservation *memory);

int select_members(const carpool_group *group, const char *const *tags, bool asleep,
                   selection *chosen);
void selection_clear(selection *chosen);

/* A view of a part, which is not to be cleared. */
selection selection_slice(const selection *chosen, size_t start, size_t end);

/* Adds a blob of the holds' ids, if there are any. */
int selection_encode(const selection *chosen, fd_list *fds);

/* Marks the holds of unmapped backings as asleep, and tells the daemon. Keeps the thread's message.
 */
void selection_declare_asleep(const carpool_group *group, const selection *chosen);
/* The same for those that go first in a gradual sleep. The declaration at its end makes up for any
 * that is lost. */
void selection_declare_part(const selection *part);

/* A sleep on the daemon's order, and whether that would have to wait for a graph's capture. */
int group_make_way(carpool_group *group);
bool group_is_captured(carpool_group *group);

/* Fails as a sleep would because the memory is in use. */
int group_check_movable(carpool_group *group);

/* Records what a sleep or a wake has taken, under the group's lock. */
static inline void note_cost(instant costs[2], instant took) {
    costs[1] = costs[0] ? costs[0] : took;
    costs[0] = took;
}

typedef struct waking {
    carpool_group *group;
    call call; /* with a hold, it begins a turn */
    double timeout;
    instant deadline;
    const char *const *tags;
    carpool_loss_handler *on_lost;
    void *context;
    bool keeps_losses;
    bool crowded;       /* see hold */
    instant busy_since; /* the group's, once the turn has begun */
    instant swap_took;  /* how long the group's sleep and wake usually take */
} waking;

int group_wake(waking *job);
