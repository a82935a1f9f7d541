/* Finding out what the kernel and the installation allow, by trying it. Each gives 0, or a failure
 * whose message is the cause. The process must not have loaded a driver, for they fork. */
#pragma once

#include "base/util.h"

#define PROBED_PAGE (2 * MIB)

/* Makes a huge page of shared memory, as the host device does. 'ulimit -f' must allow its size. */
int probe_huge_page(void);

/* Has one child read and write another's memory: they are related as two tenants are. */
int probe_copy(void);

/* Loads one of Carpool's plugins, in a child. -ENOENT if it is not installed. */
int probe_plugin(const char *name);
