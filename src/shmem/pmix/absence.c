#include "shmem/pmix/absence.h"

#include <dirent.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SLURM_NAMESPACE "slurm.pmix."

/* 0 if it cannot be seen. */
static long parent_of(long pid, bool *is_step_daemon) {
    char path[32], text[128] = "";
    snprintf(path, sizeof path, "/proc/%ld/stat", pid);
    FILE *file = fopen(path, "re");
    const char *name_end = file && fgets(text, sizeof text, file) ? strrchr(text, ')') : NULL;
    if (file)
        fclose(file);
    *is_step_daemon = strstr(text, " (slurmstepd) ");
    return name_end ? strtol(name_end + strlen(") S"), NULL, 10) : 0;
}

/* Open MPI 4 wraps each entry. NULL for one of another kind. */
static const pmix_proc_info_t *entry_at(const pmix_data_array_t *table, size_t i) {
    if (table->type == PMIX_PROC_INFO)
        return (pmix_proc_info_t *)table->array + i;
    const pmix_info_t *wrapped = table->type == PMIX_INFO ? (pmix_info_t *)table->array + i : NULL;
    return wrapped && wrapped->value.type == PMIX_PROC_INFO ? wrapped->value.data.pinfo : NULL;
}

/* Whether the launcher's pids are those that this process sees. */
static bool shares_pids(const pmix_proc_info_t *own) {
    long pid = getpid();
    while (pid && pid != own->pid)
        pid = parent_of(pid, &(bool){0});
    return pid;
}

/* Open MPI has no word for a process that has ended well. On its own machine, it says the same of
 * one that has only closed its output. */
static bool has_ended(const pmix_proc_info_t *each, const pmix_proc_info_t *own) {
    if (each->state != PMIX_PROC_STATE_UNDEF)
        return each->state > PMIX_PROC_STATE_UNTERMINATED;
    if (each->pid <= 0 || !own || !own->hostname || !each->hostname)
        return false;
    return strcmp(each->hostname, own->hostname) != 0 ||
           (shares_pids(own) && kill(each->pid, 0) && errno == ESRCH);
}

static const pmix_proc_info_t *find_ended(const pmix_data_array_t *table, pmix_rank_t rank) {
    const pmix_proc_info_t *own = NULL, *each = NULL;
    for (size_t i = 0; i < table->size && (each = entry_at(table, i)); i++)
        own = each->proc.rank == rank ? each : own;
    for (size_t i = 0; i < table->size && (each = entry_at(table, i)); i++)
        if (has_ended(each, own))
            return each;
    return NULL;
}

static const char *ask_launcher(const pmix_proc_t *self) {
    static char problem[80];
    char *keys[] = {PMIX_QUERY_PROC_TABLE, NULL};
    pmix_info_t job = {.key = PMIX_NSPACE,
                       .value = {PMIX_STRING, .data.string = (char *)self->nspace}};
    pmix_info_t *answers = NULL;
    size_t count = 0;
    if (PMIx_Query_info(&(pmix_query_t){keys, &job, 1}, 1, &answers, &count) != PMIX_SUCCESS)
        return NULL;
    const pmix_proc_info_t *ended = count && answers->value.type == PMIX_DATA_ARRAY
                                        ? find_ended(answers->value.data.darray, self->rank)
                                        : NULL;
    if (ended)
        snprintf(problem, sizeof problem, "PE %u exited, but others wait for it", ended->proc.rank);
    PMIX_INFO_FREE(answers, count);
    return ended ? problem : NULL;
}

/* Slurm answers no query. But its step daemon forks all of a node's tasks before any of them runs.
 */
static const char *count_slurm_tasks(void) {
    const char *tasks = getenv("SLURM_GTIDS");
    long daemon = getppid(), above = 0, missing = 1;
    for (bool found = false; daemon && ((above = parent_of(daemon, &found)), !found);)
        daemon = above;
    DIR *all = tasks && daemon ? opendir("/proc") : NULL;
    if (!all)
        return NULL;
    for (; *tasks; tasks++)
        missing += *tasks == ',';
    for (const struct dirent *each = NULL; (each = readdir(all));)
        missing -= parent_of(strtol(each->d_name, NULL, 10), &(bool){0}) == daemon;
    closedir(all);
    return missing > 0 ? "a task on this node exited, but others wait for it" : NULL;
}

const char *find_absence(const pmix_proc_t *self) {
    return strncmp(self->nspace, SLURM_NAMESPACE, strlen(SLURM_NAMESPACE)) == 0
               ? count_slurm_tasks()
               : ask_launcher(self);
}
