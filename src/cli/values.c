/* Reading the values of options. */
#include "base/text.h"
#include "cli/cli.h"

#include <pwd.h>
#include <stdlib.h>
#include <string.h>

#define BILLION 1000000000

int parse_seconds(const char *text, double *seconds) {
    char *end = NULL;
    *seconds = strtod(text, &end);
    if (end == text || *end || !(*seconds > 0 && *seconds < 1e9))
        return fail(EINVAL, "\"%s\" is not a positive number of seconds", text);
    return 0;
}

static int parse_priority(const char *text, int32_t *priority) {
    static const struct {
        const char *word;
        int32_t value;
    } words[] = {{"high", 100}, {"normal", 0}, {"low", -100}};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (strcmp(text, words[i].word) == 0) {
            *priority = words[i].value;
            return 0;
        }
    }
    char *end = NULL;
    long long value = strtoll(text, &end, 10);
    if (end == text || *end || value < INT32_MIN || value > INT32_MAX)
        return fail(EINVAL, "\"%s\" is not a priority; give a whole number, high, normal or low",
                    text);
    *priority = (int32_t)value;
    return 0;
}

static int parse_user(const char *text, size_t length, uid_t *user) {
    char name[256];
    text_format(name, sizeof name, "%.*s", (int)length, text);
    unsigned long long number = strtoull(name, NULL, 10);
    bool numeric = *name && !name[strspn(name, "0123456789")] && number < EVERY_USER;
    const struct passwd *entry = numeric ? NULL : getpwnam(name);
    if (!numeric && !entry)
        return fail(EINVAL, "there is no user \"%s\"", name);
    *user = entry ? entry->pw_uid : (uid_t)number;
    return 0;
}

static int parse_size(const char *text, quota *size) {
    if (strcmp(text, "none") == 0) {
        *size = (quota){QUOTA_UNLIMITED, 0};
        return 0;
    }
    size->unit = text_ends_with(text, "%") ? QUOTA_BILLIONTHS : QUOTA_BYTES;
    return size_parse(text, BILLION, &size->value);
}

int parse_rule(const char *text, bool with_user, size_rule *rule) {
    *rule = (size_rule){.user = EVERY_USER};
    const char *at = with_user ? strrchr(text, '@') : NULL;
    int status = at ? parse_user(text, (size_t)(at - text), &rule->user) : 0;
    text = at ? at + 1 : text;
    const char *equals = strchr(text, '=');
    if (status == 0 && equals) {
        char name[DEVICE_NAME_CAPACITY];
        text_format(name, sizeof name, "%.*s", (int)(equals - text), text);
        status = device_spell(name, rule->device);
    }
    return status < 0 ? status : parse_size(equals ? equals + 1 : text, &rule->size);
}

static int parse_door_setting(const char *text, door_rule *rule) {
    if (strncmp(text, "max-priority=", 13) == 0)
        return parse_priority(text + 13, &rule->max_priority);
    if (strncmp(text, "memory=", 7) != 0)
        return fail(EINVAL, "a socket takes max-priority=P and memory=[DEVICE=]SIZE, not \"%s\"",
                    text);
    if (rule->quota_count == COUNT_OF(rule->quotas))
        return fail(EINVAL, "a socket takes at most %zu quotas", COUNT_OF(rule->quotas));
    return parse_rule(text + 7, false, &rule->quotas[rule->quota_count++]);
}

int parse_door(const char *text, door_rule *rule) {
    size_t length = strcspn(text, ",");
    if (!length || length >= sizeof rule->path)
        return fail(EINVAL, "a socket's path must have from 1 to %zu bytes", sizeof rule->path - 1);
    *rule = (door_rule){.max_priority = INT32_MAX};
    memcpy(rule->path, text, length);
    int status = 0;
    for (text += length; *text++ && status == 0; text += length) {
        char setting[128];
        length = strcspn(text, ",");
        text_format(setting, sizeof setting, "%.*s", (int)length, text);
        status = parse_door_setting(setting, rule);
    }
    return status;
}

int parse_mode(const char *text, uint32_t *mode) {
    unsigned long value = strtoul(text, NULL, 8);
    if (text[strspn(text, "01234567")] || value == 0 || value > 0777)
        return fail(EINVAL, "\"%s\" is not a mode; write it in octal, like 644", text);
    *mode = (uint32_t)value;
    return 0;
}

static int parse_share(const char *text, uint32_t *share) {
    unsigned long long value = strtoull(text, NULL, 10);
    if (strcmp(text, "none") != 0 &&
        (text[strspn(text, "0123456789")] || !value || value > MAX_SHARE))
        return fail(EINVAL, "\"%s\" is not a share; give a whole number from 1 to %d, or none",
                    text, MAX_SHARE);
    *share = (uint32_t)value;
    return 0;
}

static int parse_max_share(const char *text, uint32_t *millionths) {
    char *end = NULL;
    double percent = strtod(text, &end);
    if (strcmp(text, "none") != 0 &&
        ((*end && strcmp(end, "%") != 0) || !(percent >= 0.1 && percent <= 100)))
        return fail(EINVAL,
                    "\"%s\" is not a maximum share; give a percentage from 0.1 to 100, or none",
                    text);
    *millionths = (uint32_t)(percent * (MAX_SHARE / 100.0) + 0.5);
    return 0;
}

static int parse_level(const char *text, preempt_level *level) {
    for (*level = LEVEL_GATE; *level <= LEVEL_GUARD; ++*level)
        if (strcmp(text, level_name(*level)) == 0)
            return 0;
    return fail(EINVAL, "\"%s\" is not a level of preemption; give gate, slice or guard", text);
}

static int parse_job_quota(const char *text, job_quota *quota) {
    size_rule rule;
    const device *device = NULL;
    int status = parse_rule(text, false, &rule);
    if (status == 0 && *rule.device)
        status = device_find(rule.device, &device);
    *quota = (job_quota){.unit = rule.size.unit, .value = rule.size.value};
    text_copy(quota->device, UUID_CAPACITY, device ? device->uuid : "");
    return status;
}

int parse_job_settings(const arguments *arguments, job_settings *settings) {
    *settings = (job_settings){.given = (arguments->priority ? FLAG_PRIORITY : 0) |
                                        (arguments->share ? FLAG_SHARE : 0) |
                                        (arguments->max_share ? FLAG_MAX_SHARE : 0),
                               .swap = arguments->swap};
    int status = arguments->priority ? parse_priority(arguments->priority, &settings->priority) : 0;
    if (status == 0 && arguments->share)
        status = parse_share(arguments->share, &settings->share);
    if (status == 0 && arguments->max_share)
        status = parse_max_share(arguments->max_share, &settings->max_share);
    if (status == 0 && arguments->preempt)
        status = parse_level(arguments->preempt, &settings->level);
    _Static_assert(MAX_REPEATS <= MAX_JOB_QUOTAS, "each has a place");
    for (int i = 0; i < arguments->memories.count && status == 0; i++)
        status = parse_job_quota(arguments->memories.values[i],
                                 &settings->quotas[settings->quota_count++]);
    return status;
}
