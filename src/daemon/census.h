/* Counting what the daemon's state holds, for listings and metrics. Nothing here changes it. What
 * comes from a tenant's page or seat is that tenant's word, and only ever shown. */
#pragma once

#include "daemon/tenant.h"
#include "protocol/overview.h"

void census_describe_pool(const state *state, const pool *pool, device_record *record);
void census_describe_tenant(const tenant *tenant, tenant_record *record);

/* Writes an overview, but for the segments. `omitted` may be NULL. */
int census_write(const state *state, const tenant *omitted, FILE *out);
