/* Which launcher has started this process. */
#include "base/error.h"
#include "base/file.h"
#include "base/settings.h"
#include "base/text.h"
#include "shmem/job/job.h"
#include "shmem/job/pmix_plugin.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#define TAKEN "taken in "

static const pmix_plugin *plugin;

void launch_finish(void) {
    if (plugin)
        plugin->finish();
}

void launch_give_up(void) {
    if (plugin)
        plugin->give_up();
}

/* All that PMIx carries is the job's id. */
static int ask_pmix(job_id *id, int *me, int *size) {
    char path[PATH_MAX];
    int status = path_beside_code(PMIX_PLUGIN_LIBRARY, path);
    if (status < 0)
        return status;
    void *library = dlopen(path, RTLD_NOW | RTLD_GLOBAL); /* PMIx's own plugins need its symbols */
    plugin = library ? dlsym(library, PMIX_PLUGIN_SYMBOL) : NULL;
    if (!plugin)
        return fail(ENOENT, "this launcher needs Carpool built with PMIx (libpmix-dev): %s",
                    dlerror());
    bool one_machine = false;
    const char *problem = plugin->start(me, size, &one_machine);
    if (!problem && *me == 0)
        status = job_start_hub(!one_machine, id);
    if (!problem)
        problem = plugin->broadcast(id, sizeof *id);
    if (problem)
        return fail(EIO, "PMIx: %s", problem);
    return status < 0 || id->version ? status : fail(ECONNRESET, "PE 0 could not start the job");
}

/* A program that a PE runs inherits its environment, but is not that PE. So the place is marked as
 * taken, with the launcher's job, and remembered here for the next initialization. */
static const char *take_place(const char *mark) {
    static char place[LAUNCH_CAPACITY];
    static bool is_taken;
    if (!is_taken) {
        text_copy(place, sizeof place, setting_get(SETTING_LAUNCH) ?: "");
        if (*place || getenv("PMIX_NAMESPACE"))
            setenv("CARPOOL_LAUNCH", mark, true);
    }
    is_taken = true;
    return place;
}

int launch_find(job_id *id, int *me, int *size) {
    char mark[LAUNCH_CAPACITY];
    text_format(mark, sizeof mark, TAKEN "%s", getenv("PMIX_NAMESPACE") ?: "");
    const char *place = take_place(mark);
    *id = (job_id){0};
    *me = 0;
    *size = 1;
    if (strcmp(place, mark) == 0)
        return 0;
    if (*place && strncmp(place, TAKEN, strlen(TAKEN)) != 0)
        return id_parse(place, id, me, size);
    if (getenv("PMIX_NAMESPACE"))
        return ask_pmix(id, me, size);
    static const char *const others[] = {"PMI_SIZE", "SLURM_STEP_NUM_TASKS"};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        const char *count = getenv(others[i]);
        if (count && strtol(count, NULL, 10) > 1)
            return fail(ENOTSUP,
                        "%s is %s, but the launcher does not offer PMIx; use Open MPI's mpirun, "
                        "srun --mpi=pmix or carpool-oshrun",
                        others[i], count);
    }
    return 0;
}
