#include "support.h"

#include "base/text.h"

#include <ftw.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static char folder[32];
static pid_t daemon_pid;

void give_up(const char *condition, const char *file, int line) {
    fprintf(stderr, "%s:%d: %s failed; the last error was: %s\n", file, line, condition,
            carpool_error());
    abort();
}

const char *test_folder(void) {
    return folder;
}

static int note_used(const carpool_device_info *device, void *used) {
    *(uint64_t *)used += device->used;
    return 0;
}

uint64_t pool_used(void) {
    uint64_t used = 0;
    OK(carpool_device_list(note_used, &used));
    return used;
}

int start_daemon(void **state) {
    char path[64], pool[32];
    text_format(pool, sizeof pool, "%s=%s", *state ? (const char *)*state : "host",
                *state ? "8M" : "512M");
    text_copy(folder, sizeof folder, "/tmp/carpool-test-XXXXXX");
    REQUIRE(mkdtemp(folder));
    text_format(path, sizeof path, "%s/socket", folder);
    OK(setenv("CARPOOL_SOCKET", path, 1) | setenv("XDG_CONFIG_HOME", folder, 1));
    OK(unsetenv("CARPOOL_SECRET_FILE") | unsetenv("CARPOOL_TRANSPORT"));
    OK(setenv("CARPOOL_SPILL_DIR", folder, 1) | setenv("OCL_ICD_VENDORS", folder, 1));
    daemon_pid = fork();
    if (daemon_pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        execl(CARPOOL_COMMAND, "carpool", "daemon", "--pool", "host=512M", "--pool", pool, NULL);
        _exit(127);
    }
    uint64_t used = 0;
    for (int tries = 0; carpool_device_list(note_used, &used) < 0; tries++) {
        REQUIRE(tries < 3000);
        usleep(10000);
    }
    return 0;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place) {
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

int stop_daemon(void **state) {
    (void)state;
    int status = -1;
    OK(kill(daemon_pid, SIGTERM));
    REQUIRE(waitpid(daemon_pid, &status, 0) == daemon_pid);
    OK(nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS));
    return status == 0 ? 0 : -1;
}

uint64_t next_random(uint64_t *state, uint64_t limit) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (*state >> 24) % limit;
}
