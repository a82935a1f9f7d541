/* Choosing among a group's members, and telling the daemon which of them are asleep. */
#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "base/text.h"
#include "client/groups/sleep.h"

#include <stdlib.h>
#include <string.h>

int tags_check(const char *const *tags) {
    int status = 0;
    for (; tags && *tags && status == 0; tags++)
        status = name_check("a tag", *tags, TAG_CAPACITY);
    return status;
}

bool tags_include(const char *const *tags, const reservation *memory) {
    for (const char *const *tag = tags; tag && *tag; tag++)
        if (strcmp(*tag, memory->tag) == 0)
            return true;
    return !tags;
}

int select_members(const carpool_group *group, const char *const *tags, bool asleep,
                   selection *chosen) {
    size_t count = 1;
    reservation *memory = NULL;
    LIST_FOREACH(memory, &group->members, member_link)
        EACH_BACKING(each, memory)
            count++;
    *chosen = (selection){.members = calloc(count, sizeof(reservation *)),
                          .backings = calloc(count, sizeof(backing *))};
    if (!chosen->members || !chosen->backings)
        return fail_no_memory();
    LIST_FOREACH(memory, &group->members, member_link) {
        if (memory->asleep != asleep || !tags_include(tags, memory))
            continue;
        chosen->members[chosen->member_count++] = memory;
        chosen->size += reservation_weight(memory);
        EACH_BACKING(each, memory)
            chosen->backings[chosen->backing_count++] = each;
    }
    return 0;
}

void selection_clear(selection *chosen) {
    free(chosen->members);
    free(chosen->backings);
}

int selection_encode(const selection *chosen, fd_list *fds) {
    if (!chosen->backing_count)
        return 0;
    uint64_t *ids = calloc(chosen->backing_count, sizeof *ids);
    if (!ids)
        return fail_no_memory();
    for (size_t i = 0; i < chosen->backing_count; i++)
        ids[i] = chosen->backings[i]->hold->id;
    int fd = blob_create(ids, chosen->backing_count * sizeof *ids);
    free(ids);
    fd_list_add(fds, fd);
    return MIN(fd, 0);
}

/* It starts no daemon: the next connection declares what is asleep anyway. */
static bool declare(const selection *listed, uint32_t flags) {
    call call = {.request = {.operation = DAEMON_SLEEP, .flags = flags}, .returns = true};
    int status = selection_encode(listed, &call.request_fds);
    if (status == 0 && listed->backing_count)
        status = session_call(&call, 1);
    fd_list_close(&call.request_fds);
    return status == 0 || status == -ETIMEDOUT; /* a daemon that is late still gets it */
}

static bool declare_asleep(const carpool_group *group) {
    selection all;
    bool declared = select_members(group, NULL, true, &all) == 0 && declare(&all, 0);
    selection_clear(&all);
    return declared;
}

static void mark_holds_asleep(const selection *chosen) {
    tables_lock();
    for (size_t i = 0; i < chosen->backing_count; i++) {
        INVARIANT(chosen->backings[i]->reservation->asleep);
        chosen->backings[i]->hold->asleep = true;
    }
    tables_unlock();
}

void selection_declare_part(const selection *part) {
    mark_holds_asleep(part);
    wait_defer_interrupts(true);
    declare(part, FLAG_GRADUAL);
    wait_defer_interrupts(false);
}

/* It lists all that is asleep, so a message that is lost is made up for by the next. */
void selection_declare_asleep(const carpool_group *group, const selection *chosen) {
    mark_holds_asleep(chosen);
    saved_error error;
    error_save(&error);
    wait_defer_interrupts(true);
    if (!declare_asleep(group))
        declare_asleep(group);
    wait_defer_interrupts(false);
    error_restore(&error);
}

selection selection_slice(const selection *chosen, size_t start, size_t end) {
    INVARIANT(chosen->member_count == chosen->backing_count);
    return (selection){chosen->members + start, chosen->backings + start, end - start, end - start,
                       0};
}
