#include "preempt/rewrite/source.h"

#include "preempt/rewrite/definition.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define OFFSET_NAMES "get_group_id get_global_offset get_global_linear_id"
#define SIZE_NAMES "get_num_groups get_global_size get_global_linear_id"
#define GROUP_NAMES                                                                                \
    "get_group_id get_num_groups get_local_id get_local_size get_local_linear_id "                 \
    "get_enqueued_local_size"
#define TOGETHER_NAMES                                                                             \
    "barrier work_group_* sub_group_* async_work_group_* wait_group_events intel_sub_group_*"

typedef struct findings {
    bool offset, size, groups, together;
    bool polls, loops_without_count;
    bool returns_in_macro, brackets_in_macro;
    bool loose_math;
    const char *obstacle;
} findings;

/* Whether pasting could make one of the names: there are tokens for its start and for its end. */
static bool could_paste(const tokens *lists, size_t count, const char *names) {
    for (size_t length = 0; *names; names += length + (names[length] == ' ')) {
        bool start = false, end = false;
        length = strcspn(names, " ");
        for (size_t i = 0; i < count; i++) {
            for (const token *each = lists[i].first; each < lists[i].end; each++) {
                bool fits = each->is_word && each->length < length;
                start |= fits && memcmp(each->text, names, each->length) == 0;
                end |= fits && memcmp(each->text, names + length - each->length, each->length) == 0;
            }
        }
        if (start && end)
            return true;
    }
    return false;
}

static bool counts_its_rounds(const token *loop) {
    int depth = 0;
    bool steps = false;
    for (const token *each = loop + 1; each->length; each++) {
        depth += token_is(each, "(") - token_is(each, ")");
        steps |= token_is(each, "++ -- += -= *= /= <<= >>=");
        if (token_is(each, "atom*"))
            return false;
        if (depth <= 0)
            break;
    }
    return steps;
}

static void examine_macro(const token *directive, findings *found) {
    int braces = 0, parentheses = 0;
    for (const token *each = directive + 1; each->in_directive && !each->begins_directive; each++) {
        braces += token_is(each, "{") - token_is(each, "}");
        parentheses += token_is(each, "(") - token_is(each, ")");
        found->returns_in_macro |= token_is(each, "return");
        found->brackets_in_macro |= braces < 0 || parentheses < 0;
    }
    found->brackets_in_macro |= braces || parentheses;
}

static void examine_token(const token *each, bool is_first, findings *found) {
    found->offset |= token_is(each, OFFSET_NAMES);
    found->size |= token_is(each, SIZE_NAMES);
    found->together |= token_is(each, TOGETHER_NAMES);
    found->groups |=
        token_is(each, GROUP_NAMES " local __local get_sub_group* get_num_sub_groups "
                                   "get_max_sub_group_size get_enqueued_num_sub_groups");
    found->loose_math |= token_is(each, "unsafe relaxed") && !is_first && token_is(each - 1, "-");
    found->polls |=
        token_is(each, "volatile") ||
        (token_is(each, "atomic_* atom_* __atomic_* __c11_atomic_* __opencl_atomic_* __sync_*") &&
         token_is(each + 1, "(") && !is_first && !token_is(each - 1, "; { } ) else"));
    found->loops_without_count |=
        token_is(each, "while goto") || (token_is(each, "for") && !counts_its_rounds(each));
    if (token_is(each,
                 "asm __asm __asm__ _Z* __builtin_amdgcn* __builtin_IB* __nvvm* __ockl* __spirv*"))
        found->obstacle = "uses assembly or a compiler's own functions";
    if (token_is(each, "enqueue_kernel"))
        found->obstacle = "launches other kernels";
    if (each->begins_directive && token_is(each + 1, "define undef ifdef ifndef") &&
        token_is(each + 2, OFFSET_NAMES " " SIZE_NAMES))
        found->obstacle = "has a macro with the name of a work-item function";
    if (each->begins_directive && token_is(each + 1, "define"))
        examine_macro(each, found);
}

static bool mentions(const tokens *all, const token *name) {
    const token *each = all->first;
    while (each < all->end && !token_equals(each, name))
        each++;
    return each < all->end;
}

/* Given a kernel, passes over the code of the others, where nothing could call them. */
static void examine_tokens(const tokens *all, const tokens *others, const char *kernel,
                           findings *found) {
    const token *skipped_until = all->first;
    for (const token *each = all->first; each < all->end; each++) {
        definition other;
        if (kernel && each >= skipped_until && token_is(each, "kernel __kernel") &&
            token_is(each + 1, "void") && each[2].length && !token_is(each + 2, kernel) &&
            find_definition(all, each + 2, &other) && !mentions(others, each + 2))
            skipped_until = other.end;
        if (each >= skipped_until || each->in_directive)
            examine_token(each, each == all->first, found);
    }
    if (all->obscure)
        found->obstacle = "has trigraphs, digraphs, split words or lone carriage returns";
}

static bool has_token(const token *from, const token *to, const char *choices) {
    while (from < to && !token_is(from, choices))
        from++;
    return from < to;
}

/* PoCL miscompiles a kernel that can leave between two barriers, so the guarded kernel's only way
 * out is through a closing one. */
static const char *find_guard_obstacle(const tokens *all, const char *kernel,
                                       const findings *found) {
    definition own;
    if (found->brackets_in_macro || !find_kernel(all, kernel, &own))
        return "is made by a macro, comes from an included file, or is named more than once";
    if (found->returns_in_macro)
        return "has a macro that returns";
    if (found->together && has_token(own.close, own.end, "return"))
        return "has both a barrier and a return";
    return found->loose_math ? "is built with relaxed math, whose results a guard could change"
                             : NULL;
}

kernel_traits source_examine(const char *source, const char *others, const char *kernel) {
    if (strstr(source, "#define CARPOOL_SHMEM_KERNEL_RING_H")) { /* see shmem/kernels/waiting.h */
        char mark[320];
        snprintf(mark, sizeof mark, "CARPOOL_WAITS_IN_%s=", kernel);
        const char *obstacle = "communicates through OpenSHMEM";
        return (kernel_traits){.obstacle = obstacle,
                               .guard_obstacle = obstacle,
                               .waits_for_peers = strstr(others, mark)};
    }
    tokens lists[2] = {0};
    findings found = {0};
    kernel_traits traits = {.obstacle = "could not be read for lack of memory"};
    if (tokens_read(source, LANGUAGE_C, &lists[0]) && tokens_read(others, LANGUAGE_C, &lists[1])) {
        bool pastes = has_token(lists[0].first, lists[0].end, "##") ||
                      has_token(lists[1].first, lists[1].end, "##");
        examine_tokens(&lists[1], NULL, NULL, &found);
        findings ahead = found;
        examine_tokens(&lists[0], NULL, NULL, &ahead);
        bool separable =
            !pastes && !ahead.brackets_in_macro && find_kernel(&lists[0], kernel, &(definition){0});
        examine_tokens(&lists[0], &lists[1], separable ? kernel : NULL, &found);
        found.together |= pastes && could_paste(lists, 2, "barrier");
        traits = (kernel_traits){
            .obstacle = found.polls && found.loops_without_count ? "may wait for other work-groups"
                                                                 : found.obstacle,
            .guard_obstacle = find_guard_obstacle(&lists[0], kernel, &found),
            .sees_offset = found.offset || (pastes && could_paste(lists, 2, OFFSET_NAMES)),
            .sees_size = found.size || (pastes && could_paste(lists, 2, SIZE_NAMES)),
            .sees_groups =
                found.groups || found.together || (pastes && could_paste(lists, 2, GROUP_NAMES))};
    }
    free(lists[0].first);
    free(lists[1].first);
    return traits;
}
