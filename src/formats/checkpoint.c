/* Which files make up a checkpoint. */
#include "formats/checkpoint.h"

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "base/util.h"

#include <dirent.h>
#include <fcntl.h>
#include <jansson.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

int checkpoint_grow_runs(checkpoint *checkpoint, size_t count) {
    void *grown =
        reallocarray(checkpoint->runs, checkpoint->run_count + count + 1, sizeof(checkpoint_run));
    if (!grown)
        return fail_no_memory();
    checkpoint->runs = grown;
    return 0;
}

static bool is_lfs_pointer(const checkpoint_file *file) {
    static const char mark[] = "version https://git-lfs";
    char start[sizeof mark - 1];
    return file->size >= sizeof start && file->size < KIB &&
           file_read_at(file->fd, start, sizeof start, 0) == 0 &&
           memcmp(start, mark, sizeof start) == 0;
}

/* The result is valid until the next file is opened. */
static int open_file(checkpoint *checkpoint, const char *path, checkpoint_file **opened) {
    checkpoint_file *files =
        reallocarray(checkpoint->files, checkpoint->file_count + 1, sizeof *files);
    if (!files)
        return fail_no_memory();
    checkpoint->files = files;
    checkpoint_file *file = &files[checkpoint->file_count++];
    *file = (checkpoint_file){.path = strdup(path), .fd = -1};
    if (!file->path)
        return fail_no_memory();
    struct stat facts;
    file->fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO must not hang us */
    if (file->fd < 0 && errno == ENOENT && lstat(path, &facts) == 0)
        return fail(ENOENT, "%s: it is a link to a file that is missing", path);
    if (file->fd < 0 || fstat(file->fd, &facts))
        return fail_errno("%s", path);
    if (!S_ISREG(facts.st_mode))
        return fail(EINVAL, "%s: it is not a regular file", path);
    file->size = (uint64_t)facts.st_size;
    if (is_lfs_pointer(file))
        return fail(EINVAL, "%s: it is a Git LFS pointer, not the data; run 'git lfs pull'", path);
    *opened = file;
    return 0;
}

static int open_shard(checkpoint *checkpoint, const char *index, const char *name) {
    const char *slash = strrchr(index, '/');
    char path[PATH_MAX];
    checkpoint_file *file = NULL;
    if (name[0] == '/' || strncmp(name, "../", 3) == 0 || strstr(name, "/../") ||
        !text_format(path, sizeof path, "%.*s%s", slash ? (int)(slash + 1 - index) : 0, index,
                     name))
        return fail(EINVAL, "%s: the shard \"%s\" is outside the model's folder", index, name);
    int status = open_file(checkpoint, path, &file);
    if (status == -ENOENT)
        return fail_while(status, "a shard that the index lists is missing");
    return status < 0 ? status : safetensors_read(checkpoint);
}

static int open_shards(checkpoint *checkpoint, const char *index, json_t *map) {
    json_t *seen = json_object(), *shard = NULL;
    const char *tensor = NULL;
    int status = 0;
    json_object_foreach(map, tensor, shard) {
        const char *name = json_string_value(shard);
        if (!name)
            status = fail(EINVAL, "%s: tensor \"%s\" has no file name", index, tensor);
        else if (!json_object_get(seen, name))
            status = json_object_set_new(seen, name, json_true())
                         ? fail_no_memory()
                         : open_shard(checkpoint, index, name);
        if (status == 0 && !table_find_tensor(&checkpoint->table, tensor))
            status = fail(EINVAL, "%s: tensor \"%s\" is not in %s", index, tensor, name);
        if (status < 0)
            break;
    }
    json_decref(seen);
    return status;
}

static int read_index(checkpoint *checkpoint, const checkpoint_file *file) {
    const char *path = file->path;
    if (file->size > HEADER_LIMIT)
        return fail(EINVAL, "%s: the index is past the limit of 100 MB", path);
    char *text = calloc(1, file->size + 1);
    if (!text)
        return fail_no_memory();
    int status = file_read_at(file->fd, text, file->size, 0);
    size_t mark = strncmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0; /* some editors add it */
    json_error_t error;
    json_t *index = json_loadb(text + mark, file->size - mark, 0, &error);
    json_t *map = json_object_get(index, "weight_map");
    free(text);
    if (status < 0)
        status = fail_while(status, "%s", path);
    else if (!index)
        status = fail(EINVAL, "%s: line %d is not valid JSON: %s", path, error.line, error.text);
    else if (json_object_size(map) == 0)
        status = fail(EINVAL, "%s: it has no weight_map", path);
    else
        status = open_shards(checkpoint, path, map);
    json_decref(index);
    return status;
}

static int open_by_kind(checkpoint *checkpoint, const char *path) {
    checkpoint_file *file = NULL;
    int status = open_file(checkpoint, path, &file);
    if (status != 0)
        return status;
    if (strstr(path, ".safetensors.index.") && text_ends_with(path, ".json"))
        return read_index(checkpoint, file);
    bool has_tensors = text_ends_with(path, ".safetensors");
    if (!has_tensors && (status = safetensors_recognise(file, &has_tensors)) < 0)
        return status;
    if (has_tensors)
        return safetensors_read(checkpoint);
    status = checkpoint_grow_runs(checkpoint, 1);
    if (status == 0) {
        checkpoint->size = file->size;
        checkpoint->runs[checkpoint->run_count++] = (checkpoint_run){.size = file->size};
    }
    return status;
}

/* How good a candidate a file is for being the folder's model; 0 if it is none. */
static int rank(const char *name) {
    if (name[0] == '.')
        return 0;
    if (strcmp(name, "model.safetensors") == 0)
        return 4;
    if (strcmp(name, "model.safetensors.index.json") == 0)
        return 3;
    if (text_ends_with(name, ".safetensors.index.json"))
        return 2;
    return text_ends_with(name, ".safetensors");
}

static int open_folder(checkpoint *checkpoint, const char *folder) {
    DIR *listing = opendir(folder);
    if (!listing)
        return fail_errno("%s", folder);
    char best[NAME_MAX + 1] = "", rival[NAME_MAX + 1] = "", path[PATH_MAX];
    for (const struct dirent *each = readdir(listing); each; each = readdir(listing)) {
        if (rank(each->d_name) > rank(best)) {
            text_copy(best, sizeof best, each->d_name);
            rival[0] = '\0';
        } else if (*best && rank(each->d_name) == rank(best)) {
            text_copy(rival, sizeof rival, each->d_name);
        }
    }
    closedir(listing);
    if (!*best)
        return fail(ENOENT,
                    "%s: it has no .safetensors file; name the subfolder that has, or a file to "
                    "load as bytes",
                    folder);
    if (rank(best) == 1 && strstr(best, "-of-") && !strstr(best, "1-of-00001."))
        return fail(ENOENT, "%s: it has the shard %s, but the index is missing", folder, best);
    if (*rival)
        return fail(EINVAL, "%s: it has both %s and %s; name the file", folder, best, rival);
    text_format(path, sizeof path, "%s%s%s", folder, text_ends_with(folder, "/") ? "" : "/", best);
    return open_by_kind(checkpoint, path);
}

int checkpoint_open(checkpoint *checkpoint, const char *path) {
    struct stat facts;
    memset(checkpoint, 0, sizeof *checkpoint);
    bool folder = stat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
    return folder ? open_folder(checkpoint, path) : open_by_kind(checkpoint, path);
}

void checkpoint_close(checkpoint *checkpoint) {
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        if (checkpoint->files[i].fd >= 0)
            close(checkpoint->files[i].fd);
        free(checkpoint->files[i].path);
    }
    free(checkpoint->files);
    free(checkpoint->runs);
    table_clear(&checkpoint->table);
}
