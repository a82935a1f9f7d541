#include "daemon/accounts/survey.h"

#include "base/error.h"
#include "base/file.h"
#include "base/fork.h"
#include "base/text.h"
#include "base/thread.h"
#include "base/util.h"
#include "device/host.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define TIMEOUT_SECONDS 60
#define FRESH_FOR SECOND /* or ten times as long as it took, so that a hung driver costs little */

static void examine(const device *device, finding *found) {
    *found = (finding){.on_host = device_on_host(device)};
    text_copy(found->name, sizeof found->name, device->name);
    text_copy(found->uuid, sizeof found->uuid, device->uuid);
    text_copy(found->problem, sizeof found->problem, device->problem);
    if (*found->problem)
        return;
    found->granularity = device->operations->granularity(device);
    if (device->operations->measure(device, &found->total, &found->available) < 0)
        text_copy(found->problem, sizeof found->problem, carpool_error());
}

void survey_host(finding *host) {
    examine(&host_device, host);
}

typedef struct examination {
    const device *devices;
    finding findings[MAX_DEVICES];
} examination;

static int examine_step(void *context, size_t index) {
    examination *job = context;
    examine(&job->devices[index], &job->findings[index]);
    return 0;
}

/* Each finding is small enough to pass through the pipe whole. */
static bool report_kind(const device_kind *kind, int fd) {
    examination job = {0};
    size_t count = 1;
    if (device_kind_list(kind, &job.devices, &count) == 0) {
        parallel_for(count, examine_step, NULL, &job);
    } else {
        text_copy(job.findings->name, DEVICE_NAME_CAPACITY, kind->name);
        text_copy(job.findings->uuid, DEVICE_NAME_CAPACITY, kind->name);
        text_copy(job.findings->problem, DEVICE_PROBLEM_CAPACITY, carpool_error());
    }
    for (size_t i = 0; i < count; i++)
        if (write(fd, &job.findings[i], sizeof(finding)) < 0)
            return false;
    return true;
}

static _Noreturn void run_child(int fd) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    signal(SIGTERM, SIG_DFL);
    signal(SIGINT, SIG_DFL);
    signal(SIGHUP, SIG_IGN);
    signal(SIGALRM, SIG_DFL);
    alarm(TIMEOUT_SECONDS);
    close_other_fds(fd);
    for (size_t i = 0; device_kind_at(i); i++)
        if (!device_kind_is_loaded(device_kind_at(i)) && !report_kind(device_kind_at(i), fd))
            break;
    _exit(0);
}

static bool has_uuid(const survey *survey, const char *uuid) {
    for (size_t i = 0; i < survey->count; i++)
        if (strcmp(survey->findings[i].uuid, uuid) == 0)
            return true;
    return false;
}

static void add(survey *survey, const finding *found) {
    if (survey->count < MAX_FINDINGS && !has_uuid(survey, found->uuid))
        survey->findings[survey->count++] = *found;
}

static void forget_problems(survey *survey) {
    size_t kept = 0;
    for (size_t i = 0; i < survey->count; i++)
        if (!*survey->findings[i].problem)
            survey->findings[kept++] = survey->findings[i];
    survey->count = kept;
}

/* A child cannot use a driver that its parent has started. */
static void examine_loaded(survey *survey) {
    for (size_t i = 0; device_kind_at(i); i++) {
        const device *devices = NULL;
        size_t count = 0;
        if (device_kind_is_loaded(device_kind_at(i)))
            device_kind_list(device_kind_at(i), &devices, &count);
        for (const device *each = devices; each && each < devices + count; each++) {
            finding found;
            if (has_uuid(survey, each->uuid))
                continue;
            examine(each, &found);
            add(survey, &found);
        }
    }
}

int survey_look_again(survey *survey) {
    if (survey->pid && !survey->done)
        return 0;
    int ends[2] = {-1, -1}, done[2] = {-1, -1};
    if (!survey->findings && !(survey->findings = calloc(MAX_FINDINGS, sizeof(finding))))
        return fail_no_memory();
    bool ready = pipe2(ends, O_CLOEXEC) == 0 && pipe2(done, O_CLOEXEC) == 0;
    pid_t pid = ready ? fork() : -1;
    if (pid == 0)
        run_child(ends[1]);
    fd_close(&ends[1]);
    if (pid > 0) {
        if (survey->pid)
            fd_close(&survey->fd);
        survey->pid = pid;
        survey->fd = ends[0];
        survey->done = false;
        memcpy(survey->done_pipe, done, sizeof done);
        survey->began_at = clock_now();
        survey->fresh_until = 0;
        forget_problems(survey);
        examine_loaded(survey);
        return 0;
    }
    int status = fail_errno("the daemon cannot look for devices");
    fd_close(&ends[0]);
    fd_close(&done[0]);
    fd_close(&done[1]);
    return status == -EAGAIN ? -EIO : status;
}

int survey_start(survey *survey) {
    return survey->done ? 0 : survey_look_again(survey);
}

/* A driver that is not installed is looked for again only when one of its devices is named. */
static bool may_have_passed(const finding *found) {
    const device_kind *kind = device_kind_of(found->name);
    return *found->problem && kind && kind->driver && strncmp(found->problem, "no driver", 9) != 0;
}

bool survey_is_stale(const survey *survey, bool lacks_one) {
    for (size_t i = 0; i < survey->count; i++)
        lacks_one |= may_have_passed(&survey->findings[i]);
    return lacks_one && clock_now() >= survey->fresh_until;
}

static bool has_kind(const survey *survey, const device_kind *kind) {
    for (size_t i = 0; i < survey->count; i++)
        if (device_kind_of(survey->findings[i].name) == kind)
            return true;
    return false;
}

static void finish(survey *survey) {
    kill(survey->pid, SIGKILL);
    waitpid(survey->pid, NULL, 0); /* so that its contexts have left the cards */
    for (size_t i = 0; device_kind_at(i) && survey->count < MAX_FINDINGS; i++) {
        if (has_kind(survey, device_kind_at(i)))
            continue;
        finding *missing = &survey->findings[survey->count++];
        *missing = (finding){.problem = "a driver crashed or hung when the daemon looked for it"};
        text_copy(missing->name, sizeof missing->name, device_kind_at(i)->name);
        text_copy(missing->uuid, sizeof missing->uuid, missing->name);
    }
    fd_close(&survey->done_pipe[0]);
    fd_close(&survey->done_pipe[1]);
    survey->done = true;
    survey->fresh_until = clock_now() + MAX(FRESH_FOR, 10 * (clock_now() - survey->began_at));
}

void survey_read(survey *survey) {
    finding found;
    ssize_t size = read(survey->fd, &found, sizeof found);
    if (size == sizeof found)
        add(survey, &found);
    else if (size >= 0 || errno != EINTR)
        finish(survey);
}

int survey_explain(const survey *survey, const char *device) {
    const device_kind *kind = device_kind_of(device);
    for (const finding *each = survey->findings; kind && each < survey->findings + survey->count;
         each++) {
        if (strcmp(each->name, device) == 0 || strcmp(each->uuid, device) == 0 ||
            strcmp(each->name, kind->name) == 0)
            return fail(ENODEV, "the daemon cannot use %s: %s", each->name, each->problem);
    }
    if (kind && kind->driver && strchr(device, '-'))
        return fail(ENODEV,
                    "the daemon does not see the device %s; if that is new, run 'carpool "
                    "restart', and if it is a MIG instance, see docs/devices.md",
                    device);
    return fail(ENODEV, "the daemon has no device \"%s\"; see 'carpool devices'", device);
}

void survey_clear(survey *survey) {
    if (survey->pid && !survey->done)
        finish(survey);
    if (survey->pid)
        fd_close(&survey->fd);
    free(survey->findings);
}
