#include "daemon/names.h"

#include "base/error.h"
#include "base/fork.h"
#include "base/text.h"
#include "base/util.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int compare_entries(const void *left, const void *right) {
    const name_entry *a = left, *b = right;
    int order = strcmp(a->name_space, b->name_space);
    return order ? order : strcmp(a->name, b->name);
}

static int cover_pools(name_entry *entry, size_t count) {
    if (entry->segment_count == count)
        return 0;
    segment *grown = reallocarray(entry->segments, count, sizeof *grown);
    if (!grown)
        return fail_no_memory();
    memset(grown + entry->segment_count, 0, (count - entry->segment_count) * sizeof *grown);
    entry->segments = grown;
    entry->segment_count = count;
    return 0;
}

int names_acquire(names *names, const char *name_space, const char *name, name_entry **entry) {
    int status = name_check("the segment's name", name, NAME_CAPACITY);
    if (status < 0)
        return status;
    name_entry *fresh = calloc(1, sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    text_copy(fresh->name_space, NAMESPACE_CAPACITY, name_space);
    text_copy(fresh->name, NAME_CAPACITY, name);
    fresh->change_pipe[0] = fresh->change_pipe[1] = -1;
    name_entry **node = tsearch(fresh, &names->entries, compare_entries);
    if (!node || *node != fresh)
        free(fresh);
    if (!node)
        return fail_no_memory();
    (*node)->references++;
    *entry = *node;
    return cover_pools(*node, names->ledger->pool_count);
}

void names_drop(names *names, name_entry *entry) {
    if (!entry || --entry->references)
        return;
    name_changed(entry);
    tdelete(entry, &names->entries, compare_entries);
    free(entry->segments);
    free(entry);
}

static struct {
    void (*visit)(const name_entry *, void *);
    void *context;
} walk; /* twalk_r() is too new for some C libraries that we build on */

static void visit_node(const void *node, VISIT when, int depth) {
    (void)depth;
    if (when == postorder || when == leaf)
        walk.visit(*(const name_entry *const *)node, walk.context);
}

void names_walk(const names *names, void (*visit)(const name_entry *, void *), void *context) {
    walk.visit = visit;
    walk.context = context;
    twalk(names->entries, visit_node);
    walk.context = NULL;
}

void names_clear(names *names) {
    while (names->entries) {
        name_entry *entry = *(name_entry **)names->entries;
        entry->references++;
        for (size_t i = 0; i < entry->segment_count; i++)
            names_unpublish(names, entry, &entry->segments[i]);
        names_drop(names, entry);
    }
}

void names_publish(names *names, name_entry *entry, extent *extent, int table_fd,
                   const credentials *who, uint32_t mode, bool writable) {
    segment *segment = &entry->segments[extent->pool->index];
    names_unpublish(names, entry, segment);
    entry->references++;
    extent->references++;
    names->published++;
    extent->named = true;
    extent->movable = !writable && !extent->pool->facts.on_host;
    segment->extent = extent;
    segment->table_fd = table_fd;
    segment->version++;
    segment->owner = who->uid;
    segment->group = who->gid;
    segment->mode = mode & 0777;
    segment->writable = writable;
    name_changed(entry);
}

void names_unpublish(names *names, name_entry *entry, segment *segment) {
    if (!segment->extent)
        return;
    /* Attachments have their own handles, and on the host they never need another. */
    if (segment->extent->pool->facts.on_host)
        extent_release_handle(segment->extent);
    segment->extent->named = false;
    ledger_drop(names->ledger, segment->extent);
    segment->extent = NULL;
    fd_close(&segment->table_fd);
    names->published--;
    entry->references--; /* not the last: the caller has one */
    name_changed(entry);
}

int name_watch(name_entry *entry) {
    int fd = -1;
    if (entry->change_pipe[0] >= 0 || pipe2(entry->change_pipe, O_CLOEXEC) == 0)
        fd = fcntl(entry->change_pipe[0], F_DUPFD_CLOEXEC, 0);
    return fd < 0 ? fail_errno("in the daemon") : fd;
}

void name_changed(name_entry *entry) {
    fd_close(&entry->change_pipe[0]);
    fd_close(&entry->change_pipe[1]);
}

void name_describe(const name_entry *entry, const pool *pool, segment_record *record) {
    const segment *segment = &entry->segments[pool->index];
    *record = (segment_record){.size = segment->extent->size,
                               .version = segment->version,
                               .owner = segment->owner,
                               .mode = segment->mode,
                               .attached = segment->extent->references - 1,
                               .writable = segment->writable};
    text_copy(record->device, UUID_CAPACITY, pool->facts.uuid);
    text_copy(record->name_space, NAMESPACE_CAPACITY, entry->name_space);
    text_copy(record->name, NAME_CAPACITY, entry->name);
}

static bool is_in_group(const credentials *who, gid_t group) {
    for (size_t i = 0; i < who->group_count; i++)
        if (who->groups[i] == group)
            return true;
    return who->gid == group;
}

bool may_access(const credentials *who, const segment *segment, bool write) {
    uint32_t rights = segment->mode, needed = write ? 06 : 04;
    if (who->uid == segment->owner)
        rights >>= 6;
    else if (is_in_group(who, segment->group))
        rights >>= 3;
    return who->uid == 0 || (rights & needed) == needed;
}

bool may_remove(const credentials *who, const segment *segment) {
    return who->uid == segment->owner || may_administer(who);
}

int check_may_create_in(const credentials *who, const char *name_space) {
    bool numeric = name_space[strspn(name_space, "0123456789")] == '\0';
    if (numeric && who->uid != 0 && strtoull(name_space, NULL, 10) != who->uid)
        return fail(EACCES, "the namespace %s is another user's", name_space);
    return 0;
}

bool may_administer(const credentials *who) {
    return who->uid == 0 || who->uid == geteuid();
}
