#include "base/printout.h"

#include <stdlib.h>
#include <string.h>

static ssize_t append(void *cookie, const char *bytes, size_t size) {
    printout *to = cookie;
    if (!to->failed && size >= to->capacity - to->size) {
        to->capacity = 2 * to->size + size + 1;
        char *grown = realloc(to->bytes, to->capacity);
        to->failed = !grown;
        to->bytes = grown ? grown : to->bytes;
    }
    if (to->failed)
        return 0;
    memcpy(to->bytes + to->size, bytes, size);
    to->size += size;
    to->bytes[to->size] = '\0';
    return (ssize_t)size;
}

FILE *printout_open(printout *printout) {
    *printout = (struct printout){0};
    return printout->out = fopencookie(printout, "w", (cookie_io_functions_t){.write = append});
}

char *printout_finish(printout *printout, bool wanted) {
    bool written = printout->out && !ferror(printout->out);
    written &= printout->out && fclose(printout->out) == 0;
    append(printout, "", 0);
    if (wanted && written && !printout->failed)
        return printout->bytes;
    free(printout->bytes);
    return NULL;
}
