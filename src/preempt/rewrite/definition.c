#include "preempt/rewrite/definition.h"

#include <string.h>

static bool read_definition(const token *name, definition *found) {
    if (name->in_directive || name[1].in_directive || !token_is(name + 1, "("))
        return false;
    const token *close = token_closing(name + 1);
    const token *end = close && !close[1].in_directive && token_is(close + 1, "{")
                           ? token_closing(close + 1)
                           : NULL;
    *found = (definition){name + 1, close, end};
    return end;
}

bool find_definition(const tokens *all, const token *name, definition *found) {
    const token *only = NULL;
    for (const token *each = all->first; each < all->end; each++) {
        if (!token_equals(each, name))
            continue;
        if (only)
            return false;
        only = each;
    }
    return only && read_definition(only, found);
}

bool find_kernel(const tokens *all, const char *name, definition *found) {
    return *name && find_definition(all, &(token){.text = name, .length = strlen(name)}, found);
}
