#include "loader/loader.h"

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "base/util.h"
#include "base/wait.h"
#include "formats/checkpoint.h"
#include "loader/source.h"

#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

typedef struct filling {
    const checkpoint *checkpoint;
    _Atomic uint64_t done; /* relaxed: it is only shown */
    instant began, drawn;
} filling;

/* The first run that ends after `offset`. */
static size_t find_run(const checkpoint *checkpoint, uint64_t offset) {
    size_t low = 0, high = checkpoint->run_count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (checkpoint->runs[middle].offset + checkpoint->runs[middle].size > offset)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static int read_piece(void *context, char *piece, uint64_t start, uint64_t end) {
    filling *job = context;
    const checkpoint *checkpoint = job->checkpoint;
    uint64_t filled = start;
    for (size_t i = find_run(checkpoint, start);
         i < checkpoint->run_count && checkpoint->runs[i].offset < end; i++) {
        const checkpoint_run *run = &checkpoint->runs[i];
        const checkpoint_file *file = &checkpoint->files[run->file];
        uint64_t from = MAX(start, run->offset), to = MIN(end, run->offset + run->size);
        memset(piece + (filled - start), 0, from - filled);
        filled = to;
        int status = file_read_at(file->fd, piece + (from - start), to - from,
                                  run->file_offset + from - run->offset);
        if (status == -ENODATA)
            return fail(EINVAL, "%s: it was truncated while it was being read", file->path);
        if (status < 0)
            return fail_while(status, "%s", file->path);
    }
    memset(piece + (filled - start), 0, end - filled);
    atomic_fetch_add_explicit(&job->done, end - start, memory_order_relaxed);
    return 0;
}

static void draw_progress(void *context) {
    filling *job = context;
    instant now = clock_now();
    if (now - job->drawn < 50 * MILLISECOND)
        return;
    job->drawn = now;
    uint64_t done = atomic_load_explicit(&job->done, memory_order_relaxed);
    double part = MIN((double)done / (double)job->checkpoint->size, 1);
    double rate = (double)done * SECOND / (double)MAX(now - job->began, 1);
    char line[128] = "[";
    for (int i = 0; i < 24; i++)
        text_append(line, sizeof line, "%c", i < part * 24 ? '#' : '-');
    text_append(line, sizeof line, "] %3.0f%% of %s, %s/s", part * 100,
                size_format(job->checkpoint->size).text, size_format((uint64_t)rate).text);
    struct winsize window = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
    fprintf(stderr, "\r%.*s\033[K", window.ws_col ? window.ws_col - 1 : 79, line);
}

static int fill(carpool_segment *draft, const checkpoint *checkpoint, bool show_progress) {
    filling job = {checkpoint, .began = clock_now()};
    bool drawing = show_progress && checkpoint->size && isatty(STDERR_FILENO);
    filler filler = {read_piece, drawing ? draw_progress : NULL, &job};
    int status = carpool_private_reserve_and_fill(draft, checkpoint->size, &filler);
    if (job.drawn)
        fputs("\r\033[K", stderr);
    return status;
}

static int copy_table(carpool_segment *draft, const table *table) {
    int status = 0;
    for (size_t i = 0; status == 0 && i < table->tensors.count; i++)
        status = carpool_segment_add_tensor(draft, table_tensor(table, i));
    for (size_t i = 0; status == 0 && i < table->metadata.count; i++) {
        const char *name = NULL, *value = table_metadata(table, i, &name);
        status = carpool_segment_add_metadata(draft, name, value);
    }
    return status;
}

static int load_into(carpool_segment *draft, const char *path, bool show_progress) {
    checkpoint checkpoint;
    int status = checkpoint_open(&checkpoint, path);
    if (status < 0)
        error_prepend("cannot load \"%s\"", carpool_segment_describe(draft)->name);
    if (status == 0)
        status = fill(draft, &checkpoint, show_progress);
    if (status == 0)
        status = copy_table(draft, &checkpoint.table);
    checkpoint_close(&checkpoint);
    return status;
}

int loader_load(const char *name, const char *path, const carpool_segment_options *options,
                bool show_progress, carpool_segment **segment, bool *loaded) {
    source source;
    source_identify(&source, path);
    carpool_segment *claimed = NULL;
    int status = carpool_segment_claim(name, options, &claimed);
    if (status < 0)
        return status;
    bool first = carpool_segment_describe(claimed)->version == 0;
    if (!options->key)
        status = first ? carpool_segment_set_key(claimed, source.key)
                       : source_check(&source, carpool_segment_key(claimed));
    if (status < 0)
        error_prepend("cannot load \"%s\"", name);
    if (status == 0 && first)
        status = load_into(claimed, path, show_progress);
    if (status == 0 && first)
        status = carpool_segment_publish(claimed, false);
    if (status < 0) {
        carpool_segment_close(claimed);
        return status;
    }
    *segment = claimed;
    *loaded = first;
    return 0;
}
