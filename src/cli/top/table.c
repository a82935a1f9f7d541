#include "cli/top/table.h"

#include "base/text.h"
#include "base/util.h"

#define MARGIN 2 /* for the mark */
#define GAP 2
#define SHORT_NAME 6

static void fill_row(row_filler *fill, const void *context, size_t index, table_row *row) {
    row->mark = '\0';
    for (size_t i = 0; i < MAX_FIELDS; i++) {
        row->cells[i][0] = '\0';
        row->inks[i] = INK_PLAIN;
    }
    fill(context, index, row);
}

/* A width of 0 leaves a column out. */
static void narrow(const field *fields, int widths[MAX_FIELDS], int room) {
    for (;;) {
        int left = room - MARGIN, least = 0;
        for (int i = 1; fields[i].heading; i++) {
            left -= widths[i] ? GAP + widths[i] : 0;
            least = widths[i] && (!least || fields[i].rank >= fields[least].rank) ? i : least;
        }
        if (!least || left >= MIN(widths[0], MAX(SHORT_NAME, room / 3))) {
            widths[0] = MIN(widths[0], left);
            return;
        }
        widths[least] = 0;
    }
}

static void draw_row(canvas *canvas, const field *fields, const int *widths, const table_row *row) {
    canvas_place(canvas, row->mark_ink, (char[]){row->mark, '\0'}, MARGIN, false);
    for (size_t i = 0; fields[i].heading; i++) {
        if (widths[i] <= 0)
            continue;
        bool empty = !*row->cells[i];
        canvas_skip(canvas, i ? GAP : 0);
        canvas_place(canvas, empty ? INK_FAINT : row->inks[i], empty ? "-" : row->cells[i],
                     widths[i], !fields[i].is_text);
    }
    canvas_end_line(canvas);
}

void table_draw(canvas *canvas, const field *fields, size_t count, row_filler *fill,
                const void *context) {
    if (!count)
        return;
    int widths[MAX_FIELDS] = {1};
    table_row row = {0}, headings = {0};
    for (size_t index = 0; index < count; index++) {
        fill_row(fill, context, index, &row);
        for (size_t i = 0; fields[i].heading; i++) {
            int cells = canvas_measure(canvas, row.cells[i]);
            widths[i] = MAX(widths[i], cells);
        }
    }
    for (size_t i = 0; fields[i].heading; i++) {
        int cells = canvas_measure(canvas, fields[i].heading);
        widths[i] = widths[i] ? MAX(widths[i], cells) : 0;
        text_copy(headings.cells[i], TEXT_CAPACITY, fields[i].heading);
        headings.inks[i] = INK_STRONG;
    }
    narrow(fields, widths, canvas->width);
    draw_row(canvas, fields, widths, &headings);
    for (size_t index = 0; index < count; index++) {
        fill_row(fill, context, index, &row);
        draw_row(canvas, fields, widths, &row);
    }
}
