/* The only code that links to OpenSSL is a plugin, so that a machine without it can run the rest.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>

#define TLS_PLUGIN_LIBRARY "libcarpool-tls.so.1"
#define TLS_PLUGIN_SYMBOL "carpool_tls_plugin"
#define TLS_KEY_SIZE 32
#define TLS_MOST_AHEAD ((size_t)128 << 10)

/* Any thread may use one. Its fd stays the caller's. */
typedef struct tls tls;

/* See connection.h for the results. */
typedef struct tls_plugin {
    const char *(*start)(void); /* once; gives NULL, or why it cannot */
    tls *(*open)(int fd, bool connects, const uint8_t key[TLS_KEY_SIZE]); /* NULL without memory */
    int (*shake)(tls *own); /* -EAGAIN until the fd is readable */
    ssize_t (*send)(tls *own, const struct iovec *parts, size_t count);
    ssize_t (*receive)(tls *own, const struct iovec *parts, size_t count);
    bool (*has_read_ahead)(tls *own);
    void (*close)(tls *own);
} tls_plugin;
