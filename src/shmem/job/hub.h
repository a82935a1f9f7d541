/* A job's hub; see protocol/hub_protocol.h. One thread uses it. */
#pragma once

#include "base/util.h"
#include "connection/connection.h"
#include "protocol/hub_protocol.h"

/* Of a machine; a stopped process still has its kernel answer. */
#define SILENCE_LIMIT (30 * SECOND)

typedef struct hub {
    job_id id;
    uint8_t tls_key[TLS_KEY_SIZE]; /* if the id is encrypted */
    int epoll_fd;                  /* readable when there is work */
    int listeners[2];
    LIST_HEAD(, member) connections;
    TAILQ_HEAD(, member) unjoined; /* the connections that are no PE's, oldest first */
    int unjoined_count;
    struct member **members; /* by PE */
    char *offers;
    int size, joined, offered, left;
    unsigned completed; /* times that all PEs have joined and left */
    char host[HUB_BODY_SIZE];
    hub_message earliest; /* of the leavers */
    instant earliest_at;  /* when to say so, or NEVER */
    instant accept_at;    /* if not NEVER, the listeners are not watched until then */
    instant tell_at;      /* the sooner of those two */
    hub_message end;      /* its kind is 0 until the job has ended */
} hub;

/* Makes the id too. `size` may be 0, if the first PE is to say. */
int hub_open(hub *hub, int size, bool for_other_machines);

/* Does what there is to do. Call it again by `tell_at`. */
void hub_serve(hub *hub);

/* Tells every PE, and those that come later. The first call counts. */
void hub_end(hub *hub, int pe, int status, end_cause cause);

bool hub_has(const hub *hub, int pe);

void hub_close(hub *hub);

/* Runs one on a thread of its own, until its PEs have left. If it can, it takes over the hub, which
 * is from malloc(). */
int hub_run(hub *hub);

/* Fills in the id's addresses and port, and gives the listener. */
int id_listen(job_id *id);
void id_name_socket(const job_id *id, char address[ADDRESS_CAPACITY]);

/* Makes a connection on which the hub has greeted. `tls_key` is for an id that is encrypted. */
int id_connect(const job_id *id, const uint8_t *tls_key, connection *made);

/* This machine's address on CARPOOL_INTERFACE, as tcp_own_host() words it. Empty if that is unset.
 */
int id_chosen_host(char host[HUB_BODY_SIZE]);

/* The value of CARPOOL_LAUNCH. */
#define LAUNCH_CAPACITY (2 * sizeof(job_id) + 32)

void id_format(const job_id *id, int pe, int size, char text[LAUNCH_CAPACITY]);
int id_parse(const char *text, job_id *id, int *pe, int *size);

/* What to tell the user of a HUB_END. */
void end_describe(const hub_message *end, char *text, size_t capacity);
