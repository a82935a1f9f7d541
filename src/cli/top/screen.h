/* The terminal, through curses: a title, and under it a frame that scrolls. There is one. */
#pragma once

#include "base/wait.h"
#include "cli/top/view.h"

int screen_open(bool unicode);
void screen_close(void);

/* If `trouble` is not NULL, it stands in for the view. */
void screen_draw(const view *view, const char *trouble);

/* Until the deadline, a key or a change of size. False once it is time to quit. */
bool screen_wait(instant deadline);

/* Whether screen_wait() would return at once. It can be a thread's interrupt hook. */
bool screen_is_wanted(void *unused);
