/* Where a frame is drawn, line by line and from left to right. Text is measured in the terminal's
 * cells and cut to its place, and what the locale cannot show becomes "?". */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define JOB_COLOURS 6
#define TEXT_CAPACITY 336 /* a namespace and a name */

typedef enum ink {
    INK_PLAIN,
    INK_STRONG,
    INK_FAINT,
    INK_TITLE,
    INK_WARNING,
    INK_SEGMENTS,
    INK_JOB, /* the first of JOB_COLOURS */
    INKS = INK_JOB + JOB_COLOURS,
} ink;

typedef struct canvas {
    int width;
    bool unicode;
    bool fills; /* inks from INK_SEGMENTS on colour the background, so a blank shows */
    /* Shows `cells` cells of text at `line` and `column`. Blank stretches are skipped. */
    void (*show)(struct canvas *, ink, const char *text, int cells);
    void *context;
    int line, column;
} canvas;

/* `text` is printable UTF-8. */
int canvas_measure(const canvas *canvas, const char *text);

/* These stop at the line's end. The first takes just the cells that it needs, and the second
 * `cells`, with the text at their left or right. */
void canvas_print(canvas *canvas, ink ink, const char *text);
void canvas_place(canvas *canvas, ink ink, const char *text, int cells, bool right);
void canvas_repeat(canvas *canvas, ink ink, const char *character, int count);
void canvas_skip(canvas *canvas, int cells);
void canvas_end_line(canvas *canvas);

/* Breaks the text into lines at spaces, and ends the last. */
void canvas_paragraph(canvas *canvas, ink ink, const char *text);
