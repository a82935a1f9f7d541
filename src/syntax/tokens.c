#include "syntax/tokens.h"

#include <stdlib.h>
#include <string.h>

#define MAX_CONDITIONALS 64

static bool is_letter(char c, language language) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' ||
           c == '$' || (c & 0x80) || (language == LANGUAGE_PTX && (c == '.' || c == '%'));
}

/* The length of a backslash and the end of its line, or 0. */
static size_t splice_at(const char *at) {
    size_t blanks = *at == '\\' ? strspn(at + 1, " \t\r") : 0;
    return *at == '\\' && at[blanks + 1] == '\n' ? blanks + 2 : 0;
}

/* The length of the comment that begins here, or 0. */
static size_t comment_at(const char *at, language language) {
    if (at[0] == '/' && at[1] == '*') {
        const char *end = strstr(at + 2, "*/");
        return end ? (size_t)(end + 2 - at) : strlen(at);
    }
    size_t length = 0;
    while (at[0] == '/' && at[1] == '/' && at[length] && at[length] != '\n')
        length += (language == LANGUAGE_C ? splice_at(at + length) : 0) ?: 1;
    return length;
}

static size_t token_length(const char *at, language language) {
    size_t length = 0;
    if (*at == '"' || *at == '\'') {
        for (length = 1; at[length] && at[length] != *at && at[length] != '\n';)
            length += splice_at(at + length) ?: at[length] == '\\' && at[length + 1] ? 2 : 1;
        return length + (at[length] == *at);
    }
    for (;;) {
        if (is_letter(at[length], language))
            length++;
        else if (language == LANGUAGE_PTX && length && strncmp(at + length, "::", 2) == 0)
            length += 2;
        else
            break;
    }
    static const char *const operators[] = {"<<=", ">>=", "##", "++", "--", "+=", "-=", "*=", "/="};
    for (size_t i = 0;
         !length && language == LANGUAGE_C && i < sizeof operators / sizeof *operators; i++)
        if (strncmp(at, operators[i], strlen(operators[i])) == 0)
            return strlen(operators[i]);
    return length ? length : 1;
}

static bool is_obscure(const token *token, language language) {
    const char *at = token->text, *after = at + token->length;
    while (splice_at(after))
        after += splice_at(after);
    bool joined = after != at + token->length &&
                  (token->is_word ? is_letter(*after, language)
                                  : *after && strchr("/#", *at) && strchr("/*#", *after));
    return language == LANGUAGE_C &&
           (joined || strncmp(at, "??", 2) == 0 || strncmp(at, "<%", 2) == 0 ||
            strncmp(at, "%>", 2) == 0 || strncmp(at, "%:", 2) == 0);
}

static bool append(tokens *list, size_t *capacity, token value) {
    size_t count = list->first ? (size_t)(list->end - list->first) : 0;
    if (count == *capacity) {
        token *grown = reallocarray(list->first, *capacity = count * 2 + 1024, sizeof(token));
        if (!grown) {
            free(list->first);
            *list = (tokens){0};
            return false;
        }
        list->first = grown;
    }
    list->first[count] = value;
    list->end = list->first + count + 1;
    return true;
}

bool tokens_read(const char *source, language language, tokens *result) {
    *result = (tokens){0};
    size_t capacity = 0;
    bool line_begins = true, in_directive = false;
    const char *at = source;
    while (*at) {
        size_t skipped = splice_at(at) ?: comment_at(at, language) ?: strspn(at, " \t\r\f\v");
        if (skipped || *at == '\n') {
            line_begins |= !skipped;
            in_directive &= skipped != 0;
            at += skipped ? skipped : 1;
            continue;
        }
        token next = {at, token_length(at, language), is_letter(*at, language), false, false};
        next.begins_directive = line_begins && *at == '#';
        next.in_directive = in_directive |= next.begins_directive;
        result->obscure |= is_obscure(&next, language);
        if (!append(result, &capacity, next))
            return false;
        line_begins = false;
        at += next.length;
    }
    if (!append(result, &capacity, (token){.text = at}))
        return false;
    result->end--;
    for (at = source; (at = strchr(at, '\r')); at++)
        result->obscure |= at[1] != '\n';
    return true;
}

bool token_is(const token *token, const char *choices) {
    for (size_t length = 0; *choices && token->length;
         choices += length + (choices[length] == ' ')) {
        length = strcspn(choices, " ");
        bool by_start = choices[length - 1] == '*';
        if (*choices == *token->text &&
            (by_start ? token->length >= length - 1 : token->length == length) &&
            memcmp(choices, token->text, length - by_start) == 0)
            return true;
    }
    return false;
}

bool token_equals(const token *a, const token *b) {
    return a->length == b->length && memcmp(a->text, b->text, a->length) == 0;
}

bool token_has(const token *token, const char *part) {
    return memmem(token->text, token->length, part, strlen(part));
}

const token *token_closing(const token *open) {
    char opening = *open->text, closing = opening == '(' ? ')' : '}';
    int depth = 0, conditionals = 0, depths[MAX_CONDITIONALS];
    for (const token *each = open; each->length; each++) {
        if (each->begins_directive && token_is(each + 1, "if ifdef ifndef")) {
            if (conditionals == MAX_CONDITIONALS)
                return NULL;
            depths[conditionals++] = depth;
        } else if (each->begins_directive && token_is(each + 1, "el* endif")) {
            if (!conditionals || depths[conditionals - 1] != depth)
                return NULL;
            conditionals -= token_is(each + 1, "endif");
        } else if (each->begins_directive && token_is(each + 1, "include* import")) {
            return NULL;
        } else if (!each->in_directive) {
            depth += (*each->text == opening) - (*each->text == closing);
            if (depth <= 0)
                return conditionals || each == open ? NULL : each;
        }
    }
    return NULL;
}
