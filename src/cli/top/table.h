/* A table that fits its canvas, by shortening the names and leaving out the lesser columns. */
#pragma once

#include "cli/top/canvas.h"

#define MAX_FIELDS 12

/* The first of a table is the name, which is always shown. */
typedef struct field {
    const char *heading; /* NULL ends the list */
    int rank;            /* the larger is left out sooner */
    bool is_text;
} field;

typedef struct table_row {
    char mark; /* before the name; 0 if there is none */
    ink mark_ink;
    char cells[MAX_FIELDS][TEXT_CAPACITY]; /* a column in which all are empty is left out */
    ink inks[MAX_FIELDS];
} table_row;

/* Fills in a row that starts empty. */
typedef void row_filler(const void *context, size_t index, table_row *row);

/* With no rows, it draws nothing. */
void table_draw(canvas *canvas, const field *fields, size_t count, row_filler *fill,
                const void *context);
