#include "daemon/accounts/wanted.h"

#include "base/error.h"
#include "base/file.h"
#include "device/host.h"

int wanted_open_page(tenant *tenant, int fd) {
    uint64_t size = sizeof(wanted_page);
    if (tenant->wanted || !memfd_holds(fd, sizeof(tenant_page) + size))
        return 0;
    if (memfd_holds(fd, sizeof(tenant_page) + size + sizeof(elastic_page)))
        size += sizeof(elastic_page);
    void *page = NULL;
    int status = host_map_part(fd, sizeof(tenant_page), size, CARPOOL_READ_WRITE, &page);
    tenant->wanted = page;
    if (page && size > sizeof(wanted_page))
        tenant->elastic_page = (elastic_page *)(tenant->wanted + 1);
    return status;
}

void wanted_close_page(tenant *tenant) {
    if (tenant->wanted)
        host_unmap_part(tenant->wanted,
                        sizeof(wanted_page) + (tenant->elastic_page ? sizeof(elastic_page) : 0));
}

static void show(const tenant_group *group, urgency urgency) {
    wanted_page *page = group->tenant->wanted;
    if (page)
        atomic_store_explicit(&page->urgencies[group->id % WANTED_SLOTS], (uint8_t)urgency,
                              memory_order_relaxed);
}

void wanted_mark(tenant_group *group, instant since, urgency urgency) {
    if (urgency <= group->urgency)
        return;
    group->urgency = urgency;
    group->wanted_by = since;
    group->tenant->accounts->wanted_changed = true;
}

bool wanted_unmark_all(accounts *accounts, instant since) {
    bool any = false;
    tenant_group *each = NULL;
    LIST_FOREACH(each, &accounts->turn_takers, taker_link) {
        if (each->urgency && each->wanted_by == since) {
            each->urgency = URGENCY_NONE;
            any = true;
        }
    }
    accounts->wanted_changed |= any;
    return any;
}

/* It is shown now, since the group may be about to go. */
void wanted_unmark(tenant_group *group) {
    if (!group->urgency && !group->shown_urgency)
        return;
    show(group, URGENCY_NONE);
    group->urgency = group->shown_urgency = URGENCY_NONE;
    group->tenant->accounts->wanted_changed = true;
}

/* The least urgent first, for the sake of groups that share a slot. */
void wanted_publish(accounts *accounts) {
    for (urgency level = URGENCY_NONE; accounts->wanted_changed && level <= URGENCY_NOW; level++) {
        tenant_group *each = NULL;
        LIST_FOREACH(each, &accounts->turn_takers, taker_link) {
            if (each->urgency != level || (!level && !each->shown_urgency))
                continue;
            show(each, level);
            each->shown_urgency = level;
        }
    }
    accounts->wanted_changed = false;
}
