/* The host can be short of memory although its pool is not: a control group has a limit, or others
 * have filled the machine. Only this process can tell, so it asks the daemon to make room there. */
#pragma once

#include "client/session/hold.h"

/* Like host_back(), for the whole of an extent that was granted to `hold` or for its sake. Unless
 * others may be filling it too, what has been backed is given up while room is being made. */
int shortage_back(hold *hold, int fd, void *address, bool shared, const filler *filler);

/* Like host_check_room(), but makes room. */
int shortage_check(hold *hold, uint64_t needed);

/* For a card that has refused `needed` bytes of an elastic buffer, although its pool has room. */
int shortage_on_card(hold *hold, uint64_t needed);
