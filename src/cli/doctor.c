/* doctor: what is wrong with the daemon, and what slows the machine down. Only the first fails. */
#include "base/text.h"
#include "cli/advice.h"
#include "cli/cli.h"
#include "client/service.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int add_lines(json_t *list, char *text) {
    int status = 0;
    char *rest = NULL;
    for (char *line = strtok_r(text, "\n", &rest); line && status == 0;
         line = strtok_r(NULL, "\n", &rest)) {
        text_make_printable(line);
        status = rows_add(list, json_string(line));
    }
    return status;
}

static void print_report(const examination *found, const json_t *problems, const json_t *advice) {
    if (found->daemon)
        printf("daemon: Carpool %s, pid %d, keeper %d, restarts %llu\n", found->version,
               found->daemon, found->keeper, (unsigned long long)found->restarts);
    size_t index = 0;
    const json_t *each = NULL;
    json_array_foreach(problems, index, each)
        printf("problem: %s\n", json_string_value(each));
    if (!index)
        puts("no problems");
    json_array_foreach(advice, index, each)
        printf("advice: %s\n", json_string_value(json_object_get(each, "text")));
}

static json_t *pid_or_null(pid_t pid) {
    return pid ? json_integer(pid) : json_null();
}

static int print_json(const examination *found, json_t *problems, json_t *advice) {
    json_t *report = json_pack("{so so ss? sI sO sO}", "daemon_pid", pid_or_null(found->daemon),
                               "keeper_pid", pid_or_null(found->keeper), "daemon_version",
                               found->daemon ? found->version : NULL, "restarts",
                               (json_int_t)found->restarts, "problems", problems, "advice", advice);
    if (!report)
        return fail_no_memory();
    json_dumpf(report, stdout, JSON_INDENT(2));
    putchar('\n');
    json_decref(report);
    return 0;
}

int command_doctor(const arguments *arguments) {
    examination found = {0};
    json_t *problems = json_array(), *advice = json_array();
    if (carpool_private_examine(&found) < 0)
        found.problems = strdup(carpool_error());
    int status = found.problems && problems && advice ? add_lines(problems, found.problems)
                                                      : fail_no_memory();
    if (status == 0)
        status = advice_gather(advice);
    if (status == 0 && arguments->json)
        status = print_json(&found, problems, advice);
    else if (status == 0)
        print_report(&found, problems, advice);
    size_t count = json_array_size(problems);
    json_decref(problems);
    json_decref(advice);
    free(found.problems);
    fflush(stdout);
    return status == 0 && count ? fail(EIO, "%zu problem%s", count, count == 1 ? "" : "s") : status;
}
