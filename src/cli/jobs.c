/* set, sleep and wake. */
#include "cli/cli.h"

#define DEFAULT_TIMEOUT 60.0

/* Every value is read before anything changes, and those for each device go first. */
static int set(const char *job, const arguments *arguments) {
    size_rule rules[MAX_REPEATS] = {0};
    int32_t priority = 0;
    int count = arguments->memories.count;
    int status = arguments->priority ? parse_priority(arguments->priority, &priority) : 0;
    for (int i = 0; i < count && status == 0; i++) {
        const device *device = NULL;
        status = parse_rule(arguments->memories.values[i], false, &rules[i]);
        if (status == 0 && *rules[i].device)
            status = device_find(rules[i].device, &device);
    }
    for (int i = 0; i < 2 * count && status == 0; i++) {
        const size_rule *rule = &rules[i % count];
        job_change change = {NULL, *rule->device ? rule->device : NULL, rule->size.unit,
                             rule->size.value};
        if ((change.device != NULL) == (i >= count))
            status = carpool_private_set_job(job, &change);
    }
    if (status == 0 && arguments->priority)
        status = carpool_private_set_job(job, &(job_change){.priority = &priority});
    return status;
}

int command_set(const arguments *arguments) {
    int status = set(arguments->words[0], arguments);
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
