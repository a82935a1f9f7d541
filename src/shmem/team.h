/* Teams. Each has a slot of the control area, the same on all its members. */
#pragma once

#include "shmem/collectives/group.h"

typedef struct carpool_shmem_team {
    layout layout;
    group group;
    sync_area seen;
    int slot;
    shmem_team_config_t config;
} team;

/* They make and destroy the contexts too. */
void teams_open(void);
void teams_close(void);

/* These die of an invalid team. The second begins a collective. */
team *team_of(const char *call, shmem_team_t handle);
const group *team_enter(const char *call, shmem_team_t handle);

void barrier_all(const char *call);
