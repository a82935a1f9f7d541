#include "loader/source.h"

#include "base/error.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PREFIX "path:"
#define ALIAS " (as "

static void make_absolute(char absolute[PATH_MAX], const char *path) {
    if (path[0] == '/' || !getcwd(absolute, PATH_MAX) || strcmp(absolute, "/") == 0)
        absolute[0] = '\0';
    for (size_t length = 0; *path; path += length + (path[length] == '/')) {
        length = strcspn(path, "/");
        if (length > 1 || (length == 1 && path[0] != '.'))
            text_append(absolute, PATH_MAX, "/%.*s", (int)length, path);
    }
}

void source_identify(source *source, const char *path) {
    make_absolute(source->given, path);
    if (!realpath(path, source->real))
        source->real[0] = '\0';
    text_format(source->key, sizeof source->key, PREFIX "%s", source->real);
    if (strcmp(source->real, source->given) != 0)
        text_append(source->key, sizeof source->key, ALIAS "%s)", source->given);
}

static bool has_real_path(const char *held, const char *path) {
    size_t length = strlen(path);
    return strncmp(held, path, length) == 0 &&
           (!held[length] || strncmp(held + length, ALIAS, strlen(ALIAS)) == 0);
}

int source_check(const source *source, const char *key) {
    if (!key)
        return 0;
    if (strncmp(key, PREFIX, strlen(PREFIX)) != 0)
        return fail(EEXIST, "it has the key \"%s\"; pass that key, replace it or use another name",
                    key);
    const char *held = key + strlen(PREFIX), *path = *source->real ? source->real : source->given;
    char alias[PATH_MAX + 8];
    text_format(alias, sizeof alias, ALIAS "%s)", source->given);
    if (has_real_path(held, path) || (!*source->real && text_ends_with(held, alias)))
        return 0;
    return fail(EEXIST, "it holds %s, not %s; replace it or use another name", held, path);
}
