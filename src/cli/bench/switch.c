/* The suite "switch". It runs real models, so the Python package does the work and gives the rows.
 */
#include "base/fork.h"
#include "base/settings.h"
#include "cli/bench/bench.h"

#include <fcntl.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

int suite_switch(const arguments *arguments, json_t *rows) {
    if (arguments->models.count != 0 && arguments->models.count != 2)
        return fail(EINVAL, "give --model twice, or not at all");
    const char *words[] = {setting_get(SETTING_PYTHON) ?: "python3",
                           "-m",
                           "carpool.torch._switch",
                           arguments->device ?: "host",
                           arguments->models.values[0],
                           arguments->models.values[1],
                           NULL};
    int ends[2], exit_status = 0;
    if (pipe2(ends, O_CLOEXEC))
        return fail_errno("cannot make a pipe");
    pid_t pid = 0;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    errno = posix_spawnp(&pid, words[0], &actions, NULL, (char **)words, environ);
    int status = errno ? fail_errno("cannot run %s", words[0]) : 0;
    posix_spawn_file_actions_destroy(&actions);
    fd_close(&ends[1]);
    json_t *found = status == 0 ? json_loadfd(ends[0], 0, NULL) : NULL;
    fd_close(&ends[0]);
    if (status == 0 &&
        (waitpid(pid, &exit_status, 0) < 0 || exit_status || json_array_extend(rows, found)))
        status = fail(EIO, "the suite \"switch\" failed; it needs the Python package, PyTorch and "
                           "transformers");
    json_decref(found);
    return status;
}
