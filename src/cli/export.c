/* export: offers segments to other machines until it is told to stop. */
#include "base/file.h"
#include "base/fork.h"
#include "base/socket.h"
#include "base/text.h"
#include "base/thread.h"
#include "cli/checksum.h"
#include "cli/cli.h"
#include "loader/progress.h"
#include "protocol/table.h"

#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>

typedef struct offering {
    progress bar;
    carpool_segment *segment;
    export_label label;
    char *manifest;
    size_t manifest_size;
    carpool_region *regions[2];
} offering;

static int encode_table(const carpool_segment *segment, char **bytes, size_t *size) {
    table copy = {0};
    const char *name = NULL, *key = carpool_segment_key(segment);
    int status = key ? table_set_key(&copy, key) : 0;
    for (size_t i = 0; status == 0 && carpool_segment_tensor(segment, i); i++)
        status = table_add_tensor(&copy, carpool_segment_tensor(segment, i),
                                  carpool_segment_describe(segment)->size);
    for (size_t i = 0; status == 0 && carpool_segment_metadata(segment, i, &name); i++)
        status = table_add_metadata(&copy, name, carpool_segment_metadata(segment, i, &name));
    if (status == 0)
        status = table_encode(&copy, bytes, size);
    table_clear(&copy);
    return status;
}

static int sum_piece(void *context, size_t index) {
    offering *job = context;
    progress_add(&job->bar, piece_at(job->bar.total, index).length);
    return checksum_of_piece(job->segment, index, (checksum *)job->manifest + index);
}

static int make_manifest(offering *job) {
    const carpool_segment_info *info = carpool_segment_describe(job->segment);
    size_t table_size = 0, sums_size = piece_count(info->size) * sizeof(checksum);
    char *table = NULL;
    uint64_t tag = 0;
    int status = encode_table(job->segment, &table, &table_size);
    job->manifest_size = sums_size + table_size;
    job->manifest = malloc(job->manifest_size + 1);
    if (job->manifest && table)
        memcpy(job->manifest + sums_size, table, table_size);
    free(table);
    if (status == 0)
        status = job->manifest ? random_fill(&tag, sizeof tag) : fail_no_memory();
    progress_begin(&job->bar, info->size, true);
    if (status == 0)
        status = parallel_for(piece_count(info->size), sum_piece, progress_draw, job);
    progress_end(&job->bar);
    if (status != 0)
        return status;
    job->label = (export_label){.magic = EXPORT_MAGIC,
                                .of_manifest = checksum_of(job->manifest, job->manifest_size),
                                .writable = info->writable};
    text_format(job->label.manifest, sizeof job->label.manifest, "manifest %016" PRIx64, tag);
    return 0;
}

/* The manifest goes first, so that whoever finds the segment finds that too. */
static int offer(carpool_engine *engine, offering *job) {
    const carpool_segment_info *info = carpool_segment_describe(job->segment);
    carpool_region_options manifest = {sizeof manifest, .name = job->label.manifest};
    carpool_region_options contents = {sizeof contents, .name = info->name, .metadata = &job->label,
                                       .metadata_size = sizeof job->label};
    int status = carpool_region_register(engine, job->manifest, job->manifest_size, &manifest,
                                         &job->regions[0]);
    return status < 0 ? status
                      : carpool_region_register(engine, carpool_segment_address(job->segment),
                                                info->size, &contents, &job->regions[1]);
}

/* An export has no use for notifications, and untaken ones would fill its engine. */
static void turn_away_notifiers(carpool_engine *engine) {
    for (carpool_notification *each = NULL; carpool_notification_receive(engine, 0, &each) == 0;) {
        carpool_peer_disconnect(each->peer);
        carpool_notification_close(each);
    }
}

static int await_signal(carpool_engine *engine, const sigset_t *endings) {
    struct pollfd fds[] = {{signalfd(-1, endings, SFD_CLOEXEC), POLLIN, 0}, {-1, POLLIN, 0}};
    int status = fds[0].fd < 0 ? fail_errno("cannot wait for a signal")
                               : carpool_engine_fd(engine, &fds[1].fd);
    while (status == 0 && !fds[0].revents) {
        turn_away_notifiers(engine);
        poll(fds, COUNT_OF(fds), -1);
    }
    fd_close(&fds[0].fd);
    return status;
}

static int serve(carpool_engine *engine, const offering *jobs, int count) {
    sigset_t endings;
    sigemptyset(&endings);
    sigaddset(&endings, SIGINT);
    sigaddset(&endings, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &endings, NULL);
    for (const offering *job = jobs; job < jobs + count; job++) {
        const carpool_segment_info *info = carpool_segment_describe(job->segment);
        printf("exporting \"%s\" at %s: %s, version %" PRIu64 ", checksum %s\n", info->name,
               carpool_engine_address(engine), size_format(info->size).text, info->version,
               checksum_format(job->label.of_manifest).text);
    }
    if (fflush(stdout))
        return fail_errno("cannot write the output");
    return await_signal(engine, &endings);
}

/* Mistakes are found before the slow part, and nothing is offered before its end. */
static int prepare(const arguments *arguments, offering *jobs) {
    carpool_segment_options options = {sizeof options, .device = arguments->device};
    int listener = tcp_listen(arguments->listen), status = MIN(listener, 0);
    fd_close(&listener);
    if (status == 0 && sodium_init() < 0)
        status = fail(EIO, "libsodium does not start");
    for (int i = 0; i < arguments->word_count; i++)
        for (int earlier = 0; earlier < i; earlier++)
            if (strcmp(arguments->words[i], arguments->words[earlier]) == 0)
                return fail(EINVAL, "\"%s\" is given twice", arguments->words[i]);
    for (int i = 0; i < arguments->word_count && status == 0; i++)
        status = carpool_segment_open(arguments->words[i], &options, &jobs[i].segment);
    for (int i = 0; i < arguments->word_count && status == 0; i++)
        status = make_manifest(&jobs[i]);
    return status;
}

int command_export(const arguments *arguments) {
    int count = arguments->word_count;
    carpool_engine_options listening = {sizeof listening, .listen = arguments->listen,
                                        .encrypt = arguments->encrypt};
    carpool_engine *engine = NULL;
    offering *jobs = calloc((size_t)count, sizeof *jobs);
    if (!jobs)
        return fail_no_memory();
    allow_more_fds(UINT64_MAX); /* each pull takes up to nine */
    int status = prepare(arguments, jobs);
    if (status == 0)
        status = carpool_engine_create(&listening, &engine);
    for (int i = 0; i < count && status == 0; i++)
        status = offer(engine, &jobs[i]);
    if (status == 0)
        status = serve(engine, jobs, count);
    saved_error error;
    error_save(&error);
    carpool_engine_close(engine);
    for (offering *job = jobs; job < jobs + count; job++) {
        carpool_region_close(job->regions[0]);
        carpool_region_close(job->regions[1]);
        carpool_segment_close(job->segment);
        free(job->manifest);
    }
    free(jobs);
    error_restore(&error);
    return status;
}
