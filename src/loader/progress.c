#include "loader/progress.h"

#include "base/text.h"
#include "base/util.h"

#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

void progress_begin(progress *bar, uint64_t total, bool wanted) {
    *bar =
        (progress){total, .shown = wanted && total && isatty(STDERR_FILENO), .began = clock_now()};
}

void progress_add(progress *bar, uint64_t bytes) {
    atomic_fetch_add_explicit(&bar->done, bytes, memory_order_relaxed);
}

void progress_draw(void *context) {
    progress *bar = context;
    instant now = clock_now();
    if (!bar->shown || now - bar->drawn < 50 * MILLISECOND)
        return;
    bar->drawn = now;
    uint64_t done = atomic_load_explicit(&bar->done, memory_order_relaxed);
    double part = MIN((double)done / (double)bar->total, 1);
    double rate = (double)done * SECOND / (double)MAX(now - bar->began, 1);
    char line[128] = "[";
    for (int i = 0; i < 24; i++)
        text_append(line, sizeof line, "%c", i < part * 24 ? '#' : '-');
    text_append(line, sizeof line, "] %3.0f%% of %s, %s/s", part * 100,
                size_format(bar->total).text, size_format((uint64_t)rate).text);
    struct winsize window = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
    fprintf(stderr, "\r%.*s\033[K", window.ws_col ? window.ws_col - 1 : 79, line);
}

void progress_end(const progress *bar) {
    if (bar->drawn)
        fputs("\r\033[K", stderr);
}
