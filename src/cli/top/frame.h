/* Lays a view out: each device with its bars, then the jobs, and then the segments. */
#pragma once

#include "cli/top/canvas.h"
#include "cli/top/view.h"

/* Sums the view up in a few words. */
void frame_summarize(const view *view, char summary[TEXT_CAPACITY]);

void frame_draw(const view *view, canvas *canvas);
