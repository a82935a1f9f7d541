/* The daemon's side of the keeper. Call a keep_ function after each change to its object, and
 * before the reply. They do nothing until keeping_start(), and while there is no keeper. */
#pragma once

#include "daemon/keeper/store.h"
#include "daemon/tenant.h"

/* Takes over the socket to a keeper, and receives what that has. */
int keeping_receive(int socket, state *state, store *kept);

/* Has the keeper forget what was not adopted, and gives it all of the state. `kept` may be NULL. */
void keeping_start(const state *state, const store *kept);

/* Readable when keeping_check() has work. -1 if there is no keeper. */
int keeping_socket(void);
pid_t keeping_pid(void);

/* False if the keeper has died. */
bool keeping_check(void);
int keeping_replace_keeper(const state *state);

/* With `last`, the keeper ends too, and holds that fd until then. With -1 it starts a daemon. */
void keeping_stop(int last);

void keep_devices(const state *state);
void keep_job(const job *job);
void keep_tenant(const tenant *tenant);
void keep_extent(const extent *extent); /* does nothing to one that has not been published */
void keep_no_job(const job *job);
void keep_no_tenant(const tenant *tenant);
void keep_no_extent(const extent *extent);

/* A card's memory is free only once the keeper has closed its fd, so this waits for that. */
void keeping_await_release(const extent *extent);

/* Fails unless the keeper has exactly what it should. */
int keeping_verify(const state *state);

/* See restore.c. The first comes before the options are applied. After a failure, the state can
 * only be cleared. */
int restore_devices(state *state, store *kept);
int restore_rest(state *state, store *kept);
void recovery_end(state *state);
