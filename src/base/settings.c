#include "base/settings.h"

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "base/util.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SETTING_VARIABLE(name, help) "CARPOOL_" #name,

typedef struct kept_value {
    const struct kept_value *next;
    char text[];
} kept_value;

/* A copy that lasts, as the environment's own values do: one for each text. NULL without memory. */
static const char *keep(const char *text) {
    static _Atomic(const kept_value *) values; /* the release of a new head publishes its text */
    const kept_value *head = atomic_load_explicit(&values, memory_order_acquire);
    for (const kept_value *each = head; each; each = each->next)
        if (strcmp(each->text, text) == 0)
            return each->text;
    kept_value *added = malloc(sizeof *added + strlen(text) + 1);
    if (!added)
        return NULL;
    memcpy(added->text, text, strlen(text) + 1);
    STACK_PUSH(&values, added, next);
    return added->text;
}

static const char *as_meant(setting which, const char *value) {
    char text[PATH_MAX];
    const char *meant = value;
    if (which == SETTING_SOCKET || which == SETTING_SPILL_DIR || which == SETTING_SECRET_FILE ||
        which == SETTING_PYTHON)
        meant = path_expand(value, text);
    else if (which == SETTING_TRANSPORT || which == SETTING_SHMEM_PROXY || which == SETTING_ENCRYPT)
        meant = text_as_word(text, sizeof text, value) ? text : value;
    return meant == value || strcmp(meant, value) == 0 ? value : keep(meant) ?: value;
}

const char *setting_get(setting which) {
    static const char *const variables[] = {SETTINGS(SETTING_VARIABLE)};
    const char *value = secure_getenv(variables[which]);
    value = value ? as_meant(which, value) : NULL;
    return value && *value ? value : NULL;
}

static const char *absolute_variable(const char *name) {
    const char *value = secure_getenv(name);
    return value && value[0] == '/' ? value : NULL;
}

static bool is_own_folder(const struct stat *folder) {
    return S_ISDIR(folder->st_mode) && folder->st_uid == geteuid();
}

int settings_socket_path(char path[PATH_MAX]) {
    const char *given = setting_get(SETTING_SOCKET);
    if (given) {
        text_copy(path, PATH_MAX, given);
        return 0;
    }
    /* After su or in a batch job, XDG_RUNTIME_DIR is often another user's, or gone. */
    struct stat folder;
    const char *runtime = absolute_variable("XDG_RUNTIME_DIR");
    const char *temporary = absolute_variable("TMPDIR");
    if (runtime && stat(runtime, &folder) == 0 && is_own_folder(&folder))
        text_format(path, PATH_MAX, "%s/carpool", runtime);
    else
        text_format(path, PATH_MAX, "%s/carpool-%u", temporary ? temporary : "/tmp", geteuid());
    if ((mkdir(path, 0700) && errno != EEXIST) || lstat(path, &folder))
        return fail_errno("cannot make the daemon's folder %s", path);
    if (!is_own_folder(&folder) || (folder.st_mode & 077))
        return fail(EACCES, "%s is not a private folder of yours; remove it, or set CARPOOL_SOCKET",
                    path);
    text_append(path, PATH_MAX, "/socket");
    return 0;
}

const char *settings_spill_folder(void) {
    return setting_get(SETTING_SPILL_DIR) ?: "/var/tmp";
}

int settings_slice(instant *slice) {
    const char *text = setting_get(SETTING_SLICE);
    if (!text)
        return 0;
    double length = 0;
    if (!duration_parse(text, MICROSECOND, &length) || !(length >= MICROSECOND && length <= SECOND))
        return fail(EINVAL, "CARPOOL_SLICE is \"%s\"; give microseconds, from 1 to 1000000", text);
    *slice = (instant)length;
    return 0;
}

int settings_default_secret_path(char path[PATH_MAX]) {
    const char *configuration = absolute_variable("XDG_CONFIG_HOME");
    char home[PATH_MAX];
    if (!configuration && !path_home("", home))
        return fail(ENOENT, "this user has no home folder");
    if (configuration)
        text_format(path, PATH_MAX, "%s/carpool/secret", configuration);
    else
        text_format(path, PATH_MAX, "%s/.config/carpool/secret", home);
    return path_make_folders(path);
}

bool settings_cache_path(const char *name, char path[PATH_MAX]) {
    const char *given = absolute_variable("XDG_CACHE_HOME");
    return (given ? text_copy(path, PATH_MAX, given)
                  : path_home("", path) && text_append(path, PATH_MAX, "/.cache")) &&
           text_append(path, PATH_MAX, "/carpool/%s", name);
}

int settings_encrypt(bool *encrypts) {
    static const char *const words[] = {"0", "1", "no", "yes", "false", "true", "off", "on"};
    const char *given = setting_get(SETTING_ENCRYPT) ?: "0";
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (strcmp(given, words[i]) == 0) {
            *encrypts |= i % 2;
            return 0;
        }
    }
    return fail(EINVAL, "CARPOOL_ENCRYPT is \"%s\"; use 1 or 0", given);
}
