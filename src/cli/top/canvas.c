#include "cli/top/canvas.h"

#include "base/text.h"
#include "base/util.h"

#include <ctype.h>
#include <string.h>
#include <wchar.h>

#define ENDING 4
#define FITTED_CAPACITY (TEXT_CAPACITY + sizeof "…" + ENDING)

typedef struct glyph {
    size_t length; /* in the text */
    int cells;
    bool known;
} glyph;

/* A combining mark at the start would join whatever is to its left. */
static glyph glyph_at(const canvas *canvas, const char *text, bool first) {
    size_t length = 1;
    while ((text[length] & 0xc0) == 0x80)
        length++;
    if (length == 1)
        return (glyph){1, 1, *text >= ' ' && *text <= '~'};
    wchar_t wide = 0;
    bool read = canvas->unicode && mbrtowc(&wide, text, length, &(mbstate_t){0}) == length;
    int cells = read ? wcwidth(wide) : -1;
    return cells < (first ? 1 : 0) ? (glyph){length, 1, false} : (glyph){length, cells, true};
}

int canvas_measure(const canvas *canvas, const char *text) {
    int cells = 0;
    for (const char *at = text; *at;) {
        glyph glyph = glyph_at(canvas, at, at == text);
        cells += glyph.cells;
        at += glyph.length;
    }
    return cells;
}

/* Names often differ only in a number at their end, so a cut keeps that. */
static const char *find_ending(const char *text, int room) {
    const char *end = text + strlen(text), *start = end;
    while (start > text && end - start < MIN(room / 3, ENDING) && isdigit((unsigned char)start[-1]))
        start--;
    return start;
}

/* Gives the cells that the result takes. */
static int fit(const canvas *canvas, const char *text, int room, char fitted[FITTED_CAPACITY]) {
    bool is_cut = canvas_measure(canvas, text) > room;
    const char *ending = is_cut ? find_ending(text, room) : "";
    int cut = is_cut + (int)strlen(ending);
    int cells = 0;
    size_t used = 0;
    for (const char *at = text; *at;) {
        glyph glyph = glyph_at(canvas, at, at == text);
        if (cells + glyph.cells > room - cut || used + glyph.length > TEXT_CAPACITY)
            break;
        memcpy(fitted + used, glyph.known ? at : "?", glyph.known ? glyph.length : 1);
        used += glyph.known ? glyph.length : 1;
        cells += glyph.cells;
        at += glyph.length;
    }
    text_format(fitted + used, FITTED_CAPACITY - used, "%s%s",
                !cut              ? ""
                : canvas->unicode ? "…"
                                  : "~",
                ending);
    return cells + cut;
}

void canvas_place(canvas *canvas, ink ink, const char *text, int cells, bool right) {
    int room = MIN(cells, canvas->width - canvas->column), start = canvas->column;
    if (room <= 0)
        return;
    char fitted[FITTED_CAPACITY];
    int taken = fit(canvas, text, room, fitted);
    canvas->column += right ? room - taken : 0;
    if (taken)
        canvas->show(canvas, ink, fitted, taken);
    canvas->column = start + room;
}

void canvas_print(canvas *canvas, ink ink, const char *text) {
    canvas_place(canvas, ink, text, canvas_measure(canvas, text), false);
}

void canvas_repeat(canvas *canvas, ink ink, const char *character, int count) {
    for (int i = 0; i < count; i++)
        canvas_place(canvas, ink, character, 1, false);
}

void canvas_skip(canvas *canvas, int cells) {
    canvas->column = MIN(canvas->column + cells, canvas->width);
}

void canvas_end_line(canvas *canvas) {
    canvas->line++;
    canvas->column = 0;
}

void canvas_paragraph(canvas *canvas, ink ink, const char *text) {
    for (text += strspn(text, " "); *text; text += strspn(text, " ")) {
        char word[TEXT_CAPACITY];
        size_t length = strcspn(text, " ");
        text_copy(word, MIN(length + 1, sizeof word), text);
        if (canvas->column && canvas->column + canvas_measure(canvas, word) > canvas->width)
            canvas_end_line(canvas);
        canvas_print(canvas, ink, word);
        canvas_skip(canvas, 1);
        text += length;
    }
    canvas_end_line(canvas);
}
