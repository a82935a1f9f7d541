/* pull: copies an exported segment into a draft, which is published only once every piece has come
 * and has its checksum. */
#include "base/text.h"
#include "base/thread.h"
#include "cli/checksum.h"
#include "cli/cli.h"
#include "device/host.h"
#include "loader/loader.h"
#include "loader/progress.h"
#include "protocol/table.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LOOKUP_TIMEOUT 1.0
#define TABLE_COPIES 3       /* as it came, decoded, and in the draft */
#define PIECE_DEADLINE 600.0 /* a dead peer is found much sooner, by its silence */

typedef struct pulling {
    progress bar;
    carpool_engine *engine;
    carpool_peer *peer;
    carpool_remote *contents, *their_manifest;
    export_label label;
    uint64_t size;
    char *manifest;
    carpool_region *manifest_region, *draft_region;
    carpool_segment *draft;
} pulling;

static int fetch(const pulling *job, carpool_region *local, carpool_remote *remote,
                 carpool_span span) {
    carpool_request_options options = {sizeof options, .deadline = PIECE_DEADLINE};
    carpool_request *request = NULL;
    int status = carpool_peer_read(job->peer, local, remote, &span, 1, &options, &request);
    if (status == 0)
        status = carpool_request_wait(request, CARPOOL_FOREVER);
    carpool_request_close(request);
    return status;
}

static int find(pulling *job, const char *name) {
    int status = carpool_remote_open(job->peer, name, LOOKUP_TIMEOUT, &job->contents);
    if (status != 0)
        return status == -ENOENT ? fail(ENOENT, "that name is not exported there") : status;
    size_t size = 0;
    const void *label = carpool_remote_metadata(job->contents, &size);
    if (size < sizeof job->label || memcmp(label, EXPORT_MAGIC, sizeof EXPORT_MAGIC) != 0)
        return fail(EINVAL, "that is a program's region, not a segment from 'carpool export'");
    memcpy(&job->label, label, sizeof job->label);
    job->label.manifest[sizeof job->label.manifest - 1] = '\0';
    job->size = carpool_remote_size(job->contents);
    return carpool_remote_open(job->peer, job->label.manifest, 0, &job->their_manifest);
}

/* Both sizes are the peer's word, so they are judged before any memory is taken. */
static int check_sizes(const pulling *job) {
    uint64_t size = carpool_remote_size(job->their_manifest), total = 0, available = 0;
    uint64_t sums_size = piece_count(job->size) * sizeof(checksum);
    if (job->size > INT64_MAX || size < sums_size || size - sums_size > TABLE_LIMIT)
        return fail(EPROTO, "its manifest has the wrong size");
    host_measure(&total, &available);
    if (size > available / TABLE_COPIES)
        return fail(ENOMEM,
                    "its table needs %s, but the machine or this process's control group has only "
                    "%s available",
                    size_format(TABLE_COPIES * size).text, size_format(available).text);
    return 0;
}

static int fetch_manifest(pulling *job) {
    uint64_t size = carpool_remote_size(job->their_manifest);
    uint64_t sums_size = piece_count(job->size) * sizeof(checksum);
    job->manifest = malloc(size + 1);
    if (!job->manifest)
        return fail_no_memory();
    int status =
        carpool_region_register(job->engine, job->manifest, size, NULL, &job->manifest_region);
    if (status == 0)
        status =
            fetch(job, job->manifest_region, job->their_manifest, (carpool_span){.length = size});
    if (status != 0)
        return status;
    checksum sum = checksum_of(job->manifest, size);
    if (memcmp(&sum, &job->label.of_manifest, sizeof sum) != 0)
        return fail(EBADMSG, "its manifest arrived with the wrong checksum");
    table table = {0};
    status = table_decode(&table, job->manifest + sums_size, size - sums_size, job->size);
    if (status == 0)
        status = loader_copy_table(job->draft, &table);
    if (status == 0 && table.key)
        status = carpool_segment_set_key(job->draft, table.key);
    table_clear(&table);
    return status;
}

static int fetch_piece(void *context, size_t index) {
    pulling *job = context;
    carpool_span piece = piece_at(job->size, index);
    checksum sum;
    int status = fetch(job, job->draft_region, job->contents, piece);
    if (status == 0)
        status = checksum_of_piece(job->draft, index, &sum);
    if (status == 0 && memcmp(&sum, job->manifest + index * sizeof sum, sizeof sum) != 0)
        return fail(EBADMSG, "the bytes from offset %" PRIu64 " have the wrong checksum: %s",
                    piece.local_offset,
                    job->label.writable ? "the segment may have been written since its export began"
                                        : "they were damaged on the way");
    progress_add(&job->bar, piece.length);
    return status;
}

static int fetch_contents(pulling *job) {
    int status = carpool_region_register(job->engine, carpool_segment_address(job->draft),
                                         job->size, NULL, &job->draft_region);
    progress_begin(&job->bar, job->size, true);
    if (status == 0)
        status = parallel_for(piece_count(job->size), fetch_piece, progress_draw, job);
    progress_end(&job->bar);
    return status < 0 ? status : carpool_region_deregister(job->draft_region, CARPOOL_FOREVER);
}

static int pull(pulling *job, const arguments *arguments) {
    const char *name = arguments->words[1];
    carpool_segment_options options = {sizeof options, .device = arguments->device,
                                       .replace = arguments->replace};
    carpool_engine_options engine = {sizeof engine, .encrypt = arguments->encrypt};
    int status = arguments->mode ? parse_mode(arguments->mode, &options.mode) : 0;
    if (status == 0)
        status = carpool_engine_create(&engine, &job->engine);
    if (status == 0)
        status = carpool_peer_connect(job->engine, arguments->words[0], NULL, &job->peer);
    if (status == 0)
        status = find(job, name);
    if (status == 0)
        status = check_sizes(job);
    if (status == 0)
        status = carpool_segment_create(name, job->size, &options, &job->draft);
    if (status == -EEXIST)
        return fail(EEXIST, "that name is taken here; --replace swaps the copy in");
    if (status == 0)
        status = fetch_manifest(job);
    if (status == 0)
        status = fetch_contents(job);
    return status < 0 ? status : carpool_segment_publish(job->draft, job->label.writable);
}

int command_pull(const arguments *arguments) {
    pulling job = {0};
    instant began = clock_now();
    int status = pull(&job, arguments);
    if (status == 0) {
        printf("pulled ");
        print_segment(job.draft);
        printf(", by %s in %.2f s, checksum %s\n", carpool_remote_transport(job.contents),
               (double)(clock_now() - began) / SECOND, checksum_format(job.label.of_manifest).text);
    }
    saved_error error;
    error_save(&error);
    carpool_engine_close(job.engine);
    carpool_remote_close(job.contents);
    carpool_remote_close(job.their_manifest);
    carpool_peer_close(job.peer);
    carpool_region_close(job.manifest_region);
    carpool_region_close(job.draft_region);
    carpool_segment_close(job.draft);
    free(job.manifest);
    error_restore(&error);
    return status < 0 ? fail_while(status, "cannot pull \"%s\"", arguments->words[1]) : 0;
}
