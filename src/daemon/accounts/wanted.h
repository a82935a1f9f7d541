/* Telling groups that a waiting request needs their turn to end. A waiter marks them anew each time
 * that it asks, and is known here by its claim's `since`. */
#pragma once

#include "daemon/accounts/accounts.h"

/* Maps the wanted_page and the elastic_page, as far as the file that a tenant listens with has
 * them. */
int wanted_open_page(tenant *tenant, int fd);
void wanted_close_page(tenant *tenant);

/* A group keeps its most urgent mark. */
void wanted_mark(tenant_group *group, instant since, urgency urgency);

/* Gives whether the waiter had marked any group. */
bool wanted_unmark_all(accounts *accounts, instant since);
void wanted_unmark(tenant_group *group);

/* Shows the marks to the tenants. Once for a request, so that a renewed mark does not flicker. */
void wanted_publish(accounts *accounts);
