#include "protocol/job_settings.h"

#include "base/text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define APPEND(...) text_append(text, JOB_SETTINGS_CAPACITY, __VA_ARGS__)

void job_settings_format(const job_settings *settings, char text[JOB_SETTINGS_CAPACITY]) {
    *text = '\0';
    APPEND("run=%" PRIu64 " level=%d swap=%d", settings->run, settings->level, settings->swap);
    if (settings->given & FLAG_PRIORITY)
        APPEND(" priority=%d", settings->priority);
    if (settings->given & FLAG_SHARE)
        APPEND(" share=%u", settings->share);
    if (settings->given & FLAG_MAX_SHARE)
        APPEND(" max-share=%u", settings->max_share);
    for (const job_quota *each = settings->quotas; each < settings->quotas + settings->quota_count;
         each++)
        APPEND(" quota=%" PRIu64 ",%d,%s", each->value, each->unit, each->device);
}

static void read_quota(uint64_t value, const char *rest, job_settings *settings) {
    char *device = NULL;
    unsigned long unit = *rest == ',' ? strtoul(rest + 1, &device, 10) : QUOTA_UNSET;
    if (!device || *device++ != ',' || unit > QUOTA_BILLIONTHS ||
        settings->quota_count == MAX_JOB_QUOTAS)
        return;
    job_quota *quota = &settings->quotas[settings->quota_count++];
    *quota = (job_quota){.unit = unit, .value = value};
    text_format(quota->device, UUID_CAPACITY, "%.*s", (int)strcspn(device, " "), device);
}

static bool has_key(const char *word, const char *key) {
    return strncmp(word, key, strlen(key)) == 0;
}

static void read_word(const char *word, job_settings *settings) {
    const char *equals = word + strcspn(word, "= ");
    char *rest = NULL;
    uint64_t value = *equals == '=' ? strtoull(equals + 1, &rest, 10) : 0;
    if (!rest)
        return;
    if (has_key(word, "run=")) {
        settings->run = value;
    } else if (has_key(word, "level=")) {
        settings->level = value <= LEVEL_GUARD ? value : LEVEL_NONE;
    } else if (has_key(word, "swap=")) {
        settings->swap = value;
    } else if (has_key(word, "priority=")) {
        settings->priority = (int32_t)value;
        settings->given |= FLAG_PRIORITY;
    } else if (has_key(word, "share=")) {
        settings->share = (uint32_t)value;
        settings->given |= FLAG_SHARE;
    } else if (has_key(word, "max-share=")) {
        settings->max_share = (uint32_t)value;
        settings->given |= FLAG_MAX_SHARE;
    } else if (has_key(word, "quota=")) {
        read_quota(value, rest, settings);
    }
}

void job_settings_parse(const char *text, job_settings *settings) {
    *settings = (job_settings){0};
    for (; text && *(text += strspn(text, " ")); text += strcspn(text, " "))
        read_word(text, settings);
}
