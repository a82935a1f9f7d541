/* Finding a function in OpenCL C. */
#pragma once

#include "syntax/tokens.h"

/* The parentheses after its name, and the brace that ends it. */
typedef struct definition {
    const token *open, *close, *end;
} definition;

/* False unless the name appears just once, and plainly in a definition: a call or a prototype would
 * not fit a function that has been given more arguments. */
bool find_definition(const tokens *all, const token *name, definition *found);
bool find_kernel(const tokens *all, const char *name, definition *found);
