/* Making and destroying teams, and the routines that ask about them. */
#include "shmem/kernels/kernels.h"
#include "shmem/team.h"

#include <stdlib.h>

#define SLOT_WORDS (MAX_TEAMS / 64)

enum {
    WORLD_SLOT,
    SHARED_SLOT
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint64_t taken[SLOT_WORDS]; /* under the lock */

/* Takes over the array. */
static team *create(const char *call, int slot, int *pes, carpool_team shape) {
    team *fresh = require_memory(call, 1, sizeof *fresh);
    layout_build(&fresh->layout, call, pes, shape.size);
    fresh->slot = slot;
    fresh->shape = shape;
    fresh->shape.me = fresh->layout.all.me;
    fresh->group = (group){.layout = &fresh->layout,
                           .area = (sync_area *)(world.control + slot * SLOT_SIZE),
                           .seen = &fresh->seen};
    team_set(slot, fresh);
    return fresh;
}

static void destroy(team *old) {
    team_set(old->slot, NULL);
    layout_free(&old->layout);
    free(old);
}

void teams_open(void) {
    memset(taken, 0, sizeof taken);
    for (int slot = WORLD_SLOT; slot <= SHARED_SLOT; slot++) {
        int *pes = require_memory("shmem_init", world.size, sizeof *pes), size = 0;
        for (int pe = 0; pe < (int)world.size; pe++)
            if (slot == WORLD_SLOT || is_neighbour(pe))
                pes[size++] = pe;
        create("shmem_init", slot, pes,
               (carpool_team){size, .stride = 1, .of_neighbours = slot == SHARED_SLOT});
        taken[0] |= 1U << slot;
    }
    contexts_open();
}

void teams_close(void) {
    contexts_close(NULL);
    doubling_forget();
    for (int slot = 0; slot < MAX_TEAMS; slot++)
        if (team_at(slot))
            destroy(team_at(slot));
}

/* False if it was so already. */
static bool set_taken(int slot, bool value) {
    pthread_mutex_lock(&lock);
    bool changes = (taken[slot / 64] >> slot % 64 & 1) != value;
    taken[slot / 64] ^= (uint64_t)changes << slot % 64;
    pthread_mutex_unlock(&lock);
    return changes;
}

/* Takes a slot that is free on every PE that `joins`, or gives -1. Another thread may be splitting
 * another team, so each parent looks from its own slot on, and a lost race is run again. */
static int agree_on_slot(const char *call, shmem_team_t parent, bool joins) {
    for (;;) {
        uint64_t used[SLOT_WORDS] = {0};
        pthread_mutex_lock(&lock);
        if (joins)
            memcpy(used, taken, sizeof used);
        pthread_mutex_unlock(&lock);
        group_unite(team_enter(call, parent), used, SLOT_WORDS);
        int slot = team_of(call, parent)->slot * 37 % MAX_TEAMS, tried = 0;
        for (; tried < MAX_TEAMS && (used[slot / 64] >> slot % 64 & 1); tried++)
            slot = (slot + 1) % MAX_TEAMS;
        if (tried == MAX_TEAMS) {
            if (team_of(call, parent)->layout.all.me == 0)
                warn(call, "a PE can be in at most %d teams at once", MAX_TEAMS);
            return -1;
        }
        bool has_it = joins && set_taken(slot, true);
        if (!group_largest(team_enter(call, parent), joins && !has_it))
            return slot;
        if (has_it)
            set_taken(slot, false);
    }
}

/* Collective. Each PE gives its own team's members, and any two such teams are the same or apart.
 */
static int split(const char *call, shmem_team_t parent, int start, int stride, int size,
                 const shmem_team_config_t *config, long mask, shmem_team_t *made) {
    const circle *all = &team_of(call, parent)->layout.all;
    int *pes = require_memory(call, (size_t)size, sizeof *pes);
    bool joins = false;
    for (int i = 0; i < size; i++) {
        pes[i] = all->pes[start + i * stride];
        joins |= pes[i] == world.me;
    }
    int slot = agree_on_slot(call, parent, joins);
    if (slot < 0 || !joins) {
        free(pes);
        return slot < 0;
    }
    carpool_team shape = team_of(call, parent)->shape;
    shape.size = size;
    shape.start += start * shape.stride;
    shape.stride *= size > 1 ? stride : 1;
    team *fresh = create(call, slot, pes, shape);
    if (config && (mask & SHMEM_TEAM_NUM_CONTEXTS))
        fresh->config.num_contexts = config->num_contexts;
    kernels_note_team(slot, &fresh->shape);
    *made = as_pointer((uint64_t)slot + 1);
    return 0;
}

ROUTINE(int, shmem_team_split_strided,
        (shmem_team_t parent_team, int start, int stride, int size,
         const shmem_team_config_t *config, long config_mask, shmem_team_t *new_team)) {
    int64_t count = pshmem_team_n_pes(parent_team), last = start + ((int64_t)size - 1) * stride;
    *new_team = SHMEM_TEAM_INVALID;
    if (size < 1 || start < 0 || start >= count || last < 0 || last >= count ||
        (!stride && size > 1))
        return 1;
    return split("shmem_team_split_strided", parent_team, start, stride, size, config, config_mask,
                 new_team);
}

ROUTINE(int, shmem_team_split_2d,
        (shmem_team_t parent_team, int xrange, const shmem_team_config_t *xaxis_config,
         long xaxis_mask, shmem_team_t *xaxis_team, const shmem_team_config_t *yaxis_config,
         long yaxis_mask, shmem_team_t *yaxis_team)) {
    const char *call = "shmem_team_split_2d";
    int count = pshmem_team_n_pes(parent_team), me = pshmem_team_my_pe(parent_team);
    *xaxis_team = *yaxis_team = SHMEM_TEAM_INVALID;
    if (count < 1 || xrange < 1)
        return 1;
    int width = MIN(xrange, count), column = me % width, row_start = me - column;
    if (split(call, parent_team, row_start, 1, MIN(width, count - row_start), xaxis_config,
              xaxis_mask, xaxis_team))
        return 1;
    if (!split(call, parent_team, column, width, (count - column + width - 1) / width, yaxis_config,
               yaxis_mask, yaxis_team))
        return 0;
    pshmem_team_destroy(*xaxis_team);
    *xaxis_team = SHMEM_TEAM_INVALID;
    return 1;
}

/* After the sync no signal is on its way to this PE's slot. */
ROUTINE(void, shmem_team_destroy, (shmem_team_t team)) {
    const char *call = "shmem_team_destroy";
    if (team == SHMEM_TEAM_WORLD || team == SHMEM_TEAM_SHARED)
        die(call, "a predefined team cannot be destroyed");
    if (!team)
        return;
    const group *group = team_enter(call, team);
    contexts_close(team);
    kernels_quiet();
    group_sync(group);
    int slot = team_of(call, team)->slot;
    memset(group->area, 0, SLOT_SIZE);
    destroy(team_at(slot));
    kernels_note_team(slot, &(carpool_team){0});
    set_taken(slot, false);
}

PLAIN(int, _team_my_pe, (shmem_team_t team), return team ? team_of(call, team)->layout.all.me : -1)
PLAIN(int, _team_n_pes, (shmem_team_t team),
      return team ? team_of(call, team)->layout.all.size : -1)

ROUTINE(int, shmem_team_get_config,
        (shmem_team_t team, long config_mask, shmem_team_config_t *config)) {
    if (team && (config_mask & SHMEM_TEAM_NUM_CONTEXTS))
        *config = team_of("shmem_team_get_config", team)->config;
    return !team;
}

/* A team's PEs either rise or fall. */
ROUTINE(int, shmem_team_translate_pe, (shmem_team_t src_team, int src_pe, shmem_team_t dest_team)) {
    const char *call = "shmem_team_translate_pe";
    if (!dest_team || src_pe < 0 || src_pe >= pshmem_team_n_pes(src_team))
        return -1;
    int pe = team_of(call, src_team)->layout.all.pes[src_pe];
    const circle *all = &team_of(call, dest_team)->layout.all;
    bool rising = all->pes[0] < all->pes[all->size - 1];
    for (int low = 0, high = all->size; low < high;) {
        int middle = (low + high) / 2;
        if (all->pes[middle] == pe)
            return middle;
        if ((all->pes[middle] < pe) == rising)
            low = middle + 1;
        else
            high = middle;
    }
    return -1;
}

ROUTINE(void *, shmem_team_ptr, (shmem_team_t team, const void *dest, int pe)) {
    return pshmem_ptr(dest, pshmem_team_translate_pe(team, pe, SHMEM_TEAM_WORLD));
}
