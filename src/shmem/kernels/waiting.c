#include "shmem/kernels/waiting.h"

#include "base/printout.h"
#include "syntax/tokens.h"

#include <stdio.h>
#include <stdlib.h>

/* A function or a macro. */
typedef struct piece {
    const token *name, *first, *end;
    bool waits;
} piece;

static bool is_waiting_call(const token *word) {
    static const char *const parts[] = {"_wait_until", "_barrier_all", "_sync",  "_broadcast",
                                        "collect",     "_alltoall",    "_reduce"};
    for (size_t i = 0; i < sizeof parts / sizeof *parts && token_is(word, "shmemx_ctx_*"); i++)
        if (token_has(word, parts[i]))
            return true;
    return false;
}

/* A function is named by the last word before a parenthesis outside all brackets, apart from
 * attributes. */
static size_t find_pieces(const tokens *all, piece *pieces) {
    size_t count = 0;
    const token *name = NULL, *open = NULL;
    int braces = 0, parentheses = 0;
    for (const token *each = all->first; each < all->end; each++) {
        if (each->begins_directive && token_is(each + 1, "define") && each[2].length) {
            const token *end = each + 3;
            while (end->in_directive && !end->begins_directive)
                end++;
            pieces[count++] = (piece){each + 2, each + 3, end, false};
        }
        if (each->in_directive)
            continue;
        if (!braces && !parentheses && token_is(each + 1, "(") && !token_is(each, "__attribute*"))
            name = each;
        parentheses += token_is(each, "(") - token_is(each, ")");
        if (token_is(each, "{") && braces++ == 0)
            open = each;
        if (token_is(each, "}") && braces && --braces == 0 && name)
            pieces[count++] = (piece){name, open, each, false};
        if (!braces && token_is(each, "; }"))
            name = NULL;
    }
    return count;
}

static bool mentions(const piece *it, const piece *callee) {
    for (const token *each = it->first; each < it->end; each++)
        if (callee ? token_equals(each, callee->name) : is_waiting_call(each))
            return true;
    return false;
}

/* Waiting spreads from each piece to those that mention it. */
static void spread(piece *pieces, size_t count, size_t *queue, FILE *out) {
    size_t queued = 0;
    for (size_t done = 0; done <= queued; done++) {
        for (size_t i = 0; i < count; i++) {
            if (pieces[i].waits || !mentions(&pieces[i], done ? &pieces[queue[done - 1]] : NULL))
                continue;
            pieces[i].waits = true;
            queue[queued++] = i;
            if (pieces[i].name->is_word)
                fprintf(out, WAITING_MARK, (int)pieces[i].name->length, pieces[i].name->text);
        }
    }
}

char *kernels_that_wait(const char *source) {
    tokens all = {0};
    printout marks = {0};
    size_t most = tokens_read(source, LANGUAGE_C, &all) ? all.end - all.first + 1 : 0;
    piece *pieces = most ? calloc(most, sizeof *pieces) : NULL;
    size_t *queue = pieces ? calloc(most, sizeof *queue) : NULL;
    if (queue && printout_open(&marks))
        spread(pieces, find_pieces(&all, pieces), queue, marks.out);
    free(queue);
    free(pieces);
    free(all.first);
    return printout_finish(&marks, true);
}
