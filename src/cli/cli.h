/* What the subcommands share. Each gives 0 or a failure, which main() prints. */
#pragma once

#include "base/error.h"

#include <jansson.h>

#define MAX_REPEATS 64

/* Every option of every subcommand. The table in main.c says which takes which. */
typedef struct arguments {
    char **words; /* what is not an option */
    int word_count;
    bool json, all, replace, force, detach;
    const char *device, *mode, *idle_exit;
    const char *pools[MAX_REPEATS];
    int pool_count;
} arguments;

int command_devices(const arguments *arguments);
int command_ls(const arguments *arguments);
int command_ps(const arguments *arguments);
int command_load(const arguments *arguments);
int command_rm(const arguments *arguments);
int command_bench(const arguments *arguments);
int command_daemon(const arguments *arguments);
int command_stop(const arguments *arguments);

/* Prints the thread's error. */
void complain(void);

typedef enum cell_style {
    CELL_TEXT,
    CELL_COUNT,
    CELL_SIZE,
    CELL_SECONDS,
    CELL_DECIMAL,
    CELL_FLAG,
} cell_style;

typedef struct column {
    const char *heading; /* NULL ends a list of columns */
    const char *key;
    cell_style style;
} column;

/* Takes over `row`, which may be NULL if making it failed. */
int rows_add(json_t *rows, json_t *row);

/* Unless `status` is a failure, prints an array of objects as JSON or as a table. Frees it. */
int rows_print(int status, json_t *rows, const column *columns, bool json);
