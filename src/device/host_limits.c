/* How much host memory a process can take: the machine's, within its control groups' limits. */
#include "base/file.h"
#include "base/text.h"
#include "base/util.h"
#include "device/host.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct hierarchy {
    const char *marker; /* what precedes the group's path in /proc/self/cgroup */
    const char *root;
    const char *limit, *usage;
    const char *reclaimable[2]; /* lines of memory.stat */
} hierarchy;

static const hierarchy hierarchies[] = {
    {"\n0::",
     "/sys/fs/cgroup",
     "memory.max",
     "memory.current",
     {"\ninactive_file ", "\nactive_file "}},
    {":memory:",
     "/sys/fs/cgroup/memory",
     "memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"\ntotal_inactive_file ", "\ntotal_active_file "}},
};

/* The number that follows `label` in a file, or `otherwise`. */
static uint64_t read_number(const char *folder, const char *name, const char *label,
                            uint64_t otherwise) {
    char path[PATH_MAX], text[8192], *end = NULL;
    text_format(path, sizeof path, "%s/%s", folder, name);
    const char *at = file_read_text(path, text, sizeof text) ? strstr(text, label) : NULL;
    if (!at)
        return otherwise;
    at += strlen(label);
    uint64_t number = strtoull(at, &end, 10);
    return end == at ? otherwise : number;
}

static void apply_group(const hierarchy *kind, const char *folder, uint64_t machine,
                        uint64_t *total, uint64_t *available) {
    uint64_t limit = read_number(folder, kind->limit, "", UINT64_MAX);
    if (limit >= machine)
        return;
    uint64_t used = read_number(folder, kind->usage, "", 0);
    for (size_t i = 0; i < COUNT_OF(kind->reclaimable); i++) {
        uint64_t cached = read_number(folder, "memory.stat", kind->reclaimable[i], 0);
        used -= MIN(used, cached);
    }
    *total = MIN(*total, limit);
    *available = MIN(*available, limit - MIN(limit, used));
}

void host_measure(uint64_t *total, uint64_t *available) {
    uint64_t machine = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    *total = machine;
    *available = read_number("/proc", "meminfo", "MemAvailable:", machine / KIB) * KIB;
    char groups[8192] = "\n", folder[PATH_MAX];
    if (!file_read_text("/proc/self/cgroup", groups + 1, sizeof groups - 1))
        return;
    for (const hierarchy *kind = hierarchies; kind < hierarchies + COUNT_OF(hierarchies); kind++) {
        const char *path = strstr(groups, kind->marker);
        if (!path)
            continue;
        path += strlen(kind->marker);
        text_format(folder, sizeof folder, "%s%.*s", kind->root, (int)strcspn(path, "\n"), path);
        for (; strlen(folder) >= strlen(kind->root); *strrchr(folder, '/') = '\0')
            apply_group(kind, folder, machine, total, available);
    }
}
