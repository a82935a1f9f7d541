/* One program of cases, which its arguments choose. Every PE runs each, and a failed check ends the
 * job. The cases of the specification work on any number of PEs. */
#pragma once

#include <shmemx.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* `right` and `left` are the PEs around a ring. */
extern int me, size, right, left;

typedef struct test_case {
    const char *family, *name;
    void (*run)(void);
    struct test_case *next;
} test_case;

void enlist(test_case *added);

/* A case runs when it or its family is named. One of the family "bare" initializes by itself. */
#define CASE(family, name)                                                                         \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void enlist_##name(void) {                                 \
        static test_case it = {#family, #name, name, NULL};                                        \
        enlist(&it);                                                                               \
    }                                                                                              \
    static void name(void)

void check_at(bool holds, const char *function, int line, const char *text);
#define CHECK(condition) check_at(condition, __func__, __LINE__, #condition)

#define EACH(i, count) for (int i = 0; i < (int)(count); i++) // NOLINT(bugprone-macro-parentheses)

/* Defines `body` for each type of a list, as functions of which CALL_EACH() calls all. */
#define DEFINE_FOR(body, T, N) body(body##N, T, N)
#define CALL_FOR(body, T, N) body##N();
#define DEFINE_EACH(types, body) types(DEFINE_FOR, body)
#define CALL_EACH(types, body) types(CALL_FOR, body)

/* Fills in the four numbers. */
void look_around(void);

/* The same on every PE for the same seed. */
unsigned next_random(unsigned *seed);

/* Zeroed, and not symmetric. */
void *private_memory(size_t bytes);

bool is_mapped(int pe);
