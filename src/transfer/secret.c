/* The secret that engines share. White space around it and a byte order mark do not count, so a
 * copy made with any editor still matches. */
#include "base/error.h"
#include "base/file.h"
#include "base/settings.h"
#include "base/text.h"
#include "transfer/handshake.h"

#include <fcntl.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SECRET_LIMIT 4096

/* Any number of processes may do this at once: the first link wins, and nobody sees half a file. */
static int make_secret(const char *path) {
    uint8_t random[32];
    char text[2 * sizeof random + 1], draft[PATH_MAX + 8];
    int status = random_fill(random, sizeof random);
    if (status < 0)
        return status;
    sodium_bin2hex(text, sizeof text, random, sizeof random);
    text[sizeof text - 1] = '\n';
    text_format(draft, sizeof draft, "%s.XXXXXX", path);
    int fd = mkostemp(draft, O_CLOEXEC);
    if (fd < 0)
        return fail_errno("cannot make %s", path);
    errno = ENOSPC; /* what a short write means */
    if (write(fd, text, sizeof text) != sizeof text || fsync(fd) ||
        (link(draft, path) && errno != EEXIST))
        status = fail_errno("cannot make %s", path);
    unlink(draft);
    close(fd);
    return status;
}

static bool is_space(char character) {
    return character == ' ' || (character >= '\t' && character <= '\r');
}

static int derive_key(const char *path, uint8_t key[PROOF_SIZE]) {
    char text[SECRET_LIMIT + 1];
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    ssize_t size = fd < 0 ? -1 : read(fd, text, sizeof text);
    int status = size < 0 ? fail_errno("%s", path) : 0;
    if (fd >= 0)
        close(fd);
    if (size < 0)
        return status;
    const char *start = text, *end = text + size;
    if (size >= 3 && memcmp(start, "\xef\xbb\xbf", 3) == 0)
        start += 3;
    while (start < end && is_space(*start))
        start++;
    while (start < end && is_space(end[-1]))
        end--;
    if (size > SECRET_LIMIT)
        status = fail(EINVAL, "%s is longer than %d bytes", path, SECRET_LIMIT);
    else if (start == end)
        status = fail(EINVAL, "%s is empty", path);
    else
        crypto_hash_sha256(key, (const uint8_t *)start, (size_t)(end - start));
    sodium_memzero(text, sizeof text);
    return status;
}

int secret_load(const uint8_t *own, uint8_t key[PROOF_SIZE]) {
    if (sodium_init() < 0)
        return fail(EIO, "libsodium does not start");
    if (own)
        return crypto_hash_sha256(key, own, ENGINE_KEY_SIZE);
    char fallback[PATH_MAX];
    const char *given = setting_get(SETTING_SECRET_FILE);
    int status = given ? 0 : settings_default_secret_path(fallback);
    if (!given && status == 0 && access(fallback, F_OK))
        status = make_secret(fallback);
    if (status == 0)
        status = derive_key(given ? given : fallback, key);
    if (status < 0)
        error_prepend(given ? "CARPOOL_SECRET_FILE" : "no secret (set CARPOOL_SECRET_FILE)");
    return status;
}

/* No purpose begins as the text of a proof does, with a 0 or a 1. */
void secret_derive(const uint8_t key[PROOF_SIZE], const char *purpose, const uint8_t *salt,
                   uint8_t derived[PROOF_SIZE]) {
    crypto_auth_hmacsha256_state state;
    crypto_auth_hmacsha256_init(&state, key, PROOF_SIZE);
    crypto_auth_hmacsha256_update(&state, (const uint8_t *)purpose, strlen(purpose) + 1);
    if (salt)
        crypto_auth_hmacsha256_update(&state, salt, ENGINE_KEY_SIZE);
    crypto_auth_hmacsha256_final(&state, derived);
    sodium_memzero(&state, sizeof state);
}

int carpool_private_secret_derive(const char *purpose, const uint8_t *salt, uint8_t *derived) {
    uint8_t key[PROOF_SIZE];
    int status = secret_load(NULL, key);
    if (status == 0)
        secret_derive(key, purpose, salt, derived);
    sodium_memzero(key, sizeof key);
    return status;
}
