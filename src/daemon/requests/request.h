/* Serving requests. */
#pragma once

#include "daemon/state.h"

/* Checks the request, carries it out and fills in the reply. A refusal grants nothing. */
void request_serve(state *state, exchange *exchange);

/* arrival.c */
int serve_hello(exchange *exchange);
int serve_anchor(exchange *exchange);
int serve_listen(exchange *exchange);

/* service.c */
int serve_stop(exchange *exchange);
int serve_restart(exchange *exchange);
int serve_examine(exchange *exchange);
/* Fails if a restart would lose something. */
int check_may_restart(const state *state, bool force);
/* The same, and otherwise has one begin, unless one has. */
int restart_request(state *state, bool force);

/* listing.c */
int serve_devices(exchange *exchange);
int serve_tenants(exchange *exchange);
int serve_segments(exchange *exchange);
int serve_overview(exchange *exchange);
int serve_kernels(exchange *exchange);

/* memory.c. Those that take the request's hold find it already made, or looked up. */
int serve_alloc(exchange *exchange, tenant_hold *hold);
int serve_open(exchange *exchange, tenant_hold *hold);
int serve_reserve(exchange *exchange, tenant_hold *hold);
int serve_publish(exchange *exchange, tenant_hold *hold);
int serve_abandon(exchange *exchange, tenant_hold *hold);
int serve_remove(exchange *exchange);
int serve_peek(exchange *exchange);
/* Puts a hold's kind, device, extent and handle, if it has one, in the reply. */
int reply_with_handle(exchange *exchange, const tenant_hold *hold, bool writable);

/* resize.c */
int serve_elastic(exchange *exchange, tenant_hold *hold);
int declare_elastic(exchange *exchange, tenant_hold *hold);
int serve_resize(exchange *exchange, tenant_hold *hold);

/* loan.c */
int serve_lend(exchange *exchange, tenant_hold *hold);
int serve_borrow(exchange *exchange);

/* declare.c */
int serve_declare(exchange *exchange, tenant_hold *hold);

/* residency.c */
int serve_sleep(exchange *exchange);
int serve_wake(exchange *exchange);
int serve_turn(exchange *exchange, tenant_hold *hold);
int serve_fetch(exchange *exchange, tenant_hold *hold);
int serve_copy(exchange *exchange, tenant_hold *hold);
int serve_filled(exchange *exchange, tenant_hold *hold);

/* control.c */
int serve_set(exchange *exchange);
int serve_command(exchange *exchange);
