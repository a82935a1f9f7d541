/* Splits OpenCL C and PTX into tokens. Comments are dropped, and nothing is expanded. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef enum language {
    LANGUAGE_C,
    LANGUAGE_PTX, /* a word may have dots, "%", "$" and "::" */
} language;

typedef struct token {
    const char *text; /* in the source; after the last token, one with no length */
    size_t length;
    bool is_word;
    bool in_directive;
    bool begins_directive; /* it is the "#" */
} token;

typedef struct tokens {
    token *first, *end;
    bool obscure; /* it has trigraphs, digraphs, split tokens or lone CRs, which are not read */
} tokens;

/* False if memory has run out. Free `first`. */
bool tokens_read(const char *source, language language, tokens *result);

/* `choices` are separated by spaces, and one that ends with "*" matches by its start. A choice is
 * never a lone "*". */
bool token_is(const token *token, const char *choices);
bool token_equals(const token *a, const token *b);
bool token_has(const token *token, const char *part);

/* The token that closes the bracket `open`, or NULL. Directives are passed over; NULL also if the
 * answer could depend on a conditional one, or on an #include. */
const token *token_closing(const token *open);
