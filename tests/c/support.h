/* What the C tests share: cmocka, and a daemon from the same build. */
#pragma once

#include "base/util.h"

#include <carpool.h>
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

/* Unlike cmocka's assertions, this is safe on any thread, and an analyser knows that it stops. */
#define REQUIRE(condition) ((condition) ? (void)0 : give_up(#condition, __FILE__, __LINE__))
#define OK(call) REQUIRE((call) == 0)

_Noreturn void give_up(const char *condition, const char *file, int line);

/* A test whose state is a device's name gets a pool of 8 MiB there. Stopping fails the test if the
 * daemon's sanitizers found anything. */
int start_daemon(void **state);
int stop_daemon(void **state);

#define WITH_DAEMON(test) cmocka_unit_test_setup_teardown(test, start_daemon, stop_daemon)

/* Of the test's own; it is removed with the daemon. */
const char *test_folder(void);

uint64_t pool_used(void);

/* Seeded, and below `limit`. */
uint64_t next_random(uint64_t *state, uint64_t limit);
