#include "base/settings.h"

#include "base/error.h"
#include "base/text.h"

#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SETTING_VARIABLE(name, help) "CARPOOL_" #name,

const char *setting_get(setting which) {
    static const char *const variables[] = {SETTINGS(SETTING_VARIABLE)};
    const char *value = secure_getenv(variables[which]);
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
    unsigned long long value = strtoull(text, NULL, 10);
    if (text[strspn(text, "0123456789")] || value < 1 || value > 1000000)
        return fail(EINVAL, "CARPOOL_SLICE is \"%s\"; give microseconds, from 1 to 1000000", text);
    *slice = (instant)value * MICROSECOND;
    return 0;
}

int settings_default_secret_path(char path[PATH_MAX]) {
    const char *configuration = absolute_variable("XDG_CONFIG_HOME");
    const char *home = absolute_variable("HOME");
    struct passwd entry, *found = NULL;
    char scratch[4096];
    if (!configuration && !home) {
        getpwuid_r(geteuid(), &entry, scratch, sizeof scratch, &found);
        if (!found)
            return fail(ENOENT, "this user has no home folder");
        home = found->pw_dir;
    }
    if (configuration)
        text_format(path, PATH_MAX, "%s/carpool/secret", configuration);
    else
        text_format(path, PATH_MAX, "%s/.config/carpool/secret", home);
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (access(path, F_OK) && mkdir(path, 0700) && errno != EEXIST)
            return fail_errno("cannot make %s", path);
        *slash = '/';
    }
    return 0;
}
