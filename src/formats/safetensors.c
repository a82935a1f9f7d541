/* A safetensors file is a little-endian 64-bit length, that much JSON, and the tensors' bytes. */
#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "base/util.h"
#include "formats/checkpoint.h"
#include "protocol/dtype.h"

#include <endian.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#define LENGTH_SIZE sizeof(uint64_t)

typedef struct header_entry {
    const char *name;
    const json_t *fields;
    uint64_t begin, end;
} header_entry;

int safetensors_recognise(const checkpoint_file *file, bool *recognised) {
    struct {
        uint64_t length;
        char text[8];
    } start = {0};
    int status = file->size < sizeof start ? 0 : file_read_at(file->fd, &start, sizeof start, 0);
    *recognised = le64toh(start.length) <= HEADER_LIMIT && memcmp(start.text, "{\"", 2) == 0;
    return status;
}

static int read_header(const checkpoint_file *file, json_t **header, uint64_t *data_start) {
    uint64_t length = 0;
    if (file->size < LENGTH_SIZE)
        return fail(EINVAL, "it is truncated: %" PRIu64 " bytes cannot hold a header", file->size);
    int status = file_read_at(file->fd, &length, LENGTH_SIZE, 0);
    if (status < 0)
        return status;
    length = le64toh(length);
    if (length > HEADER_LIMIT)
        return fail(EINVAL,
                    "its header of %" PRIu64 " bytes is past the limit of 100 MB; it may "
                    "not be a safetensors file",
                    length);
    if (length > file->size - LENGTH_SIZE)
        return fail(EINVAL,
                    "it is truncated: the header needs %" PRIu64 " bytes, and the file has "
                    "%" PRIu64,
                    length + LENGTH_SIZE, file->size);
    char *text = malloc(length + 1);
    if (!text)
        return fail_no_memory();
    status = file_read_at(file->fd, text, length, LENGTH_SIZE);
    json_error_t error = {0};
    *header = status < 0 ? NULL : json_loadb(text, length, JSON_REJECT_DUPLICATES, &error);
    free(text);
    *data_start = LENGTH_SIZE + length;
    if (status == 0 && !json_is_object(*header))
        return fail(EINVAL, "its header is not valid: %s", *header ? "not an object" : error.text);
    return status;
}

static bool read_count(const json_t *array, size_t index, int64_t *count) {
    const json_t *value = json_array_get(array, index);
    *count = json_integer_value(value);
    return json_is_integer(value) && *count >= 0;
}

static int read_offsets(header_entry *entry) {
    const json_t *offsets = json_object_get(entry->fields, "data_offsets");
    int64_t begin = 0, end = 0;
    if (json_array_size(offsets) != 2 || !read_count(offsets, 0, &begin) ||
        !read_count(offsets, 1, &end) || begin > end)
        return fail(EINVAL, "tensor \"%s\": its data_offsets are not a range", entry->name);
    entry->begin = (uint64_t)begin;
    entry->end = (uint64_t)end;
    return 0;
}

static int read_shape(const header_entry *entry, carpool_tensor *tensor, int64_t *shape) {
    const json_t *lengths = json_object_get(entry->fields, "shape");
    if (!json_is_array(lengths) || json_array_size(lengths) > CARPOOL_MAX_DIMENSIONS)
        return fail(EINVAL, "its shape is not a list of at most %d lengths",
                    CARPOOL_MAX_DIMENSIONS);
    tensor->dimensions = (uint32_t)json_array_size(lengths);
    tensor->shape = shape;
    for (size_t i = 0; i < tensor->dimensions; i++)
        if (!read_count(lengths, i, &shape[i]))
            return fail(EINVAL, "its shape has a length that is not a whole number");
    uint64_t size = 0;
    int status = tensor_span(tensor, &size);
    if (status == 0 && size != entry->end - entry->begin)
        return fail(EINVAL, "its shape needs %" PRIu64 " bytes, but its data_offsets span %" PRIu64,
                    size, entry->end - entry->begin);
    return status;
}

static int place(checkpoint *checkpoint, const header_entry *entry, uint64_t data_start) {
    int64_t shape[CARPOOL_MAX_DIMENSIONS];
    uint64_t size = entry->end - entry->begin;
    carpool_tensor tensor = {.name = entry->name,
                             .dtype = json_string_value(json_object_get(entry->fields, "dtype")),
                             .offset = size ? round_up(checkpoint->size, TENSOR_ALIGNMENT) : 0};
    int status = read_shape(entry, &tensor, shape);
    if (status < 0)
        return fail_while(status, "tensor \"%s\"", entry->name);
    if (table_find_tensor(&checkpoint->table, entry->name))
        return fail(EINVAL, "tensor \"%s\" is also in another shard", entry->name);
    status = table_add_tensor(&checkpoint->table, &tensor, INT64_MAX);
    if (status < 0 || size == 0)
        return status;
    checkpoint->runs[checkpoint->run_count++] = (checkpoint_run){
        checkpoint->file_count - 1, data_start + entry->begin, tensor.offset, size};
    checkpoint->size = tensor.offset + size;
    return 0;
}

static int compare_entries(const void *left, const void *right) {
    const header_entry *a = left, *b = right;
    if (a->begin != b->begin)
        return a->begin < b->begin ? -1 : 1;
    return a->end != b->end ? (a->end < b->end ? -1 : 1) : strcmp(a->name, b->name);
}

/* `entries` are sorted. Gaps are harmless, so they are allowed. */
static int check_ranges(const header_entry *entries, size_t count, uint64_t data_size) {
    const header_entry *previous = NULL;
    for (const header_entry *each = entries; each < entries + count; each++) {
        if (each->end > data_size)
            return fail(EINVAL,
                        "it is truncated, or its offsets overflow it: tensor \"%s\" ends at "
                        "byte %" PRIu64 " of %" PRIu64,
                        each->name, each->end, data_size);
        if (each->begin == each->end)
            continue;
        if (previous && each->begin < previous->end)
            return fail(EINVAL, "tensors \"%s\" and \"%s\" overlap", previous->name, each->name);
        previous = each;
    }
    return 0;
}

/* Where shards disagree, the first has its way. */
static int read_metadata(checkpoint *checkpoint, json_t *metadata) {
    const char *name = NULL;
    json_t *value = NULL;
    if (metadata && !json_is_object(metadata) && !json_is_null(metadata))
        return fail(EINVAL, "its __metadata__ is not an object");
    json_object_foreach(metadata, name, value) {
        if (!json_is_string(value))
            return fail(EINVAL, "its metadata \"%s\" is not a string", name);
        if (table_add_metadata(&checkpoint->table, name, json_string_value(value)) == -ENOMEM)
            return -ENOMEM;
    }
    return 0;
}

static int read_tensors(checkpoint *checkpoint, json_t *header, uint64_t data_start,
                        uint64_t data_size) {
    header_entry *entries = calloc(json_object_size(header) + 1, sizeof *entries);
    if (!entries)
        return fail_no_memory();
    size_t count = 0;
    int status = 0;
    const char *name = NULL;
    json_t *fields = NULL;
    json_object_foreach(header, name, fields) {
        if (status == 0 && strcmp(name, "__metadata__") != 0) {
            entries[count] = (header_entry){.name = name, .fields = fields};
            status = read_offsets(&entries[count++]);
        }
    }
    qsort(entries, count, sizeof *entries, compare_entries);
    if (status == 0)
        status = check_ranges(entries, count, data_size);
    if (status == 0)
        status = checkpoint_grow_runs(checkpoint, count);
    for (size_t i = 0; i < count && status == 0; i++)
        status = place(checkpoint, &entries[i], data_start);
    free(entries);
    return status;
}

int safetensors_read(checkpoint *checkpoint) {
    const checkpoint_file *file = &checkpoint->files[checkpoint->file_count - 1];
    json_t *header = NULL;
    uint64_t data_start = 0;
    int status = read_header(file, &header, &data_start);
    if (status == 0)
        status = read_metadata(checkpoint, json_object_get(header, "__metadata__"));
    if (status == 0)
        status = read_tensors(checkpoint, header, data_start, file->size - data_start);
    json_decref(header);
    return status < 0 ? fail_while(status, "%s", file->path) : 0;
}
