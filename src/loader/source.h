/* The key of a segment that was loaded without one: "path:REAL", followed by " (as GIVEN)" if links
 * were followed. A later caller matches by the real path or, if its path has gone, by either. */
#pragma once

#include <limits.h>

typedef struct source {
    char given[PATH_MAX]; /* absolute, but with links not followed */
    char real[PATH_MAX];  /* empty if there is no such file */
    char key[2 * PATH_MAX + 16];
} source;

void source_identify(source *source, const char *path);

/* Fails unless a segment with this key may stand for the source. One without a key may. */
int source_check(const source *source, const char *key);
