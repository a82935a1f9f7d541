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

int parse_priority(const char *text, int32_t *priority) {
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

int parse_mode(const char *text, uint32_t *mode) {
    unsigned long value = strtoul(text, NULL, 8);
    if (text[strspn(text, "01234567")] || value == 0 || value > 0777)
        return fail(EINVAL, "\"%s\" is not a mode; write it in octal, like 644", text);
    *mode = (uint32_t)value;
    return 0;
}
