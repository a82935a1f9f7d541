#include "base/util.h"

typedef struct walk {
    void (*visit)(void *, void *);
    void *context;
} walk;

static _Thread_local const walk *current; /* twalk_r() is too new for some C libraries */

static void visit_node(const void *node, VISIT when, int depth) {
    (void)depth;
    if (when == postorder || when == leaf)
        current->visit(*(void *const *)node, current->context);
}

void tree_walk(const void *root, void (*visit)(void *element, void *context), void *context) {
    const walk *outer = current, inner = {visit, context};
    current = &inner;
    twalk(root, visit_node);
    current = outer;
}
