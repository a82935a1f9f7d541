/* set, sleep and wake. */
#include "cli/cli.h"

#define DEFAULT_TIMEOUT 60.0

int command_set(const arguments *arguments) {
    job_settings change;
    int status = parse_job_settings(arguments, &change);
    if (status == 0)
        status = carpool_private_set_job(arguments->words[0], &change);
    return status < 0 ? fail_while(status, "cannot set \"%s\"", arguments->words[0]) : 0;
}

static int command_job(const arguments *arguments, bool wake) {
    double timeout = DEFAULT_TIMEOUT;
    int status = arguments->timeout ? parse_seconds(arguments->timeout, &timeout) : 0;
    if (status == 0)
        status = carpool_private_command_job(arguments->words[0], wake, timeout);
    return status < 0
               ? fail_while(status, wake ? "cannot wake \"%s\"" : "cannot put \"%s\" to sleep",
                            arguments->words[0])
               : 0;
}

int command_sleep(const arguments *arguments) {
    return command_job(arguments, false);
}

int command_wake(const arguments *arguments) {
    return command_job(arguments, true);
}
