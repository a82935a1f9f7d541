/* The event loop's state, which server.c and clients.c share. */
#pragma once

#include "daemon/metrics.h"
#include "daemon/request.h"

#include <event2/event.h>

enum server_event {
    ON_ACCEPT_RETRY,
    ON_IDLE,
    ON_REFILL,
    ON_KEEPER_RETRY,
    SERVER_TIMERS,
    ON_SEATS = SERVER_TIMERS,
    ON_TERMINATE,
    ON_INTERRUPT,
    ON_HANG_UP,
    SERVER_EVENTS
};

typedef struct server {
    state state;
    struct event_base *base;
    struct event *events[SERVER_EVENTS], *accepting[MAX_DOORS];
    struct event *surveying, *keeping;
    metrics *metrics;
} server;

/* Starts and stops timers to suit the state, and ends the loop if that asks for it. */
void server_review(server *server);

/* Takes over a connection. */
void client_welcome(server *server, unsigned door, int fd);

/* -1 if it has no connection. */
int client_fd(const tenant *tenant);

/* Watches the tenants that an earlier daemon knew, and calls them back. */
int clients_recall(server *server);

/* Leaves their tenants. */
void clients_clear(server *server);
