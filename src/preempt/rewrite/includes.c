/* Compilers differ in where they look for a file first, so every candidate is read. */
#include "preempt/rewrite/includes.h"

#include "base/file.h"
#include "base/printout.h"
#include "base/text.h"
#include "base/util.h"
#include "syntax/tokens.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_FOLDERS 64
#define MAX_FILES 256
#define LARGEST_FILE (16 * MIB)

typedef struct gathering {
    FILE *out;
    char *folders[MAX_FOLDERS];
    size_t folder_count;
    struct gathered {
        dev_t device;
        ino_t inode;
        char *folder, *text;
    } files[MAX_FILES];
    size_t file_count;
} gathering;

/* Splits off a word in place, without its quotes. NULL at the end. */
static char *next_word(char **rest) {
    char *from = *rest + strspn(*rest, " \t\r\n"), *word = from, *to = from;
    if (!*from)
        return NULL;
    for (bool quoted = false; *from && (quoted || !strchr(" \t\r\n", *from)); from++) {
        if (*from == '"')
            quoted = !quoted;
        else
            *to++ = *from;
    }
    *rest = from + (*from != '\0');
    *to = '\0';
    return word;
}

static bool read_options(gathering *job, char *rest) {
    for (char *word; (word = next_word(&rest));) {
        bool defines = strncmp(word, "-D", 2) == 0, finds = strncmp(word, "-I", 2) == 0;
        char *value = !defines && !finds ? word : word[2] ? word + 2 : next_word(&rest);
        if (!value || strncmp(word, "-i", 2) == 0 || (finds && job->folder_count == MAX_FOLDERS))
            return false;
        if (finds)
            job->folders[job->folder_count++] = value;
        else
            fprintf(job->out, "%s%s\n", defines ? "#define " : "", value);
    }
    return true;
}

/* Gives 1 if there is such a file, 0 if not, and -1 if it cannot be taken. */
static int take_file(gathering *job, const char *folder, const char *name) {
    char path[PATH_MAX];
    struct stat file;
    text_format(path, sizeof path, "%s/%s", *name == '/' ? "" : folder, name);
    if (stat(path, &file) || !S_ISREG(file.st_mode))
        return 0;
    for (size_t i = 0; i < job->file_count; i++)
        if (job->files[i].device == file.st_dev && job->files[i].inode == file.st_ino)
            return 1;
    if (job->file_count == MAX_FILES || (uint64_t)file.st_size > LARGEST_FILE)
        return -1;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    *strrchr(path, '/') = '\0';
    struct gathered *taken = &job->files[job->file_count++];
    *taken = (struct gathered){file.st_dev, file.st_ino, strdup(path), calloc(1, file.st_size + 1)};
    bool read = fd >= 0 && taken->folder && taken->text &&
                file_read_at(fd, taken->text, file.st_size, 0) == 0;
    if (fd >= 0)
        close(fd);
    return read && fprintf(job->out, "%s\n", taken->text) >= 0 ? 1 : -1;
}

static bool take_candidates(gathering *job, const char *folder, const token *operand) {
    if (*operand->text != '"' && *operand->text != '<')
        return false;
    char name[PATH_MAX];
    text_format(name, sizeof name, "%.*s", (int)strcspn(operand->text + 1, "\">\n"),
                operand->text + 1);
    int found = take_file(job, folder, name);
    for (size_t i = 0; i < job->folder_count && found >= 0; i++)
        found |= take_file(job, job->folders[i], name);
    return found > 0;
}

static bool follow(gathering *job, const char *text, const char *folder) {
    tokens all;
    bool good = tokens_read(text, LANGUAGE_C, &all);
    for (const token *each = all.first; good && each < all.end; each++)
        if (each->begins_directive && token_is(each + 1, "include* import"))
            good = take_candidates(job, folder, each + 2);
    free(all.first);
    return good;
}

char *includes_gather(const char *source, const char *options) {
    char *words = strdup(options);
    printout text;
    gathering job = {printout_open(&text), {"."}, 1, {{0}}, 0};
    bool good = job.out && words && read_options(&job, words) && follow(&job, source, ".");
    for (size_t i = 0; i < job.file_count; i++) {
        // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): the files that this adds are freed in turn
        good = good && follow(&job, job.files[i].text, job.files[i].folder);
        free(job.files[i].text);
        free(job.files[i].folder);
    }
    free(words);
    return printout_finish(&text, good);
}
