/* Where a job's hub is. Host names often lead to the loopback, so the id has this machine's
 * addresses, and a PE tries each until one greets it with the job's name. */
#include "base/error.h"
#include "base/fork.h"
#include "base/settings.h"
#include "base/text.h"
#include "shmem/job/hub.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <inttypes.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FIRST_ATTEMPT (250 * MILLISECOND)
#define LAST_ATTEMPT (16 * SECOND)

static const uint8_t ipv4_prefix[12] = {[10] = 0xff, 0xff};

static void name_host(const uint8_t address[16], char host[HUB_BODY_SIZE]) {
    bool ipv4 = memcmp(address, ipv4_prefix, sizeof ipv4_prefix) == 0;
    char plain[INET6_ADDRSTRLEN];
    inet_ntop(ipv4 ? AF_INET : AF_INET6, address + (ipv4 ? 12 : 0), plain, sizeof plain);
    text_format(host, HUB_BODY_SIZE, ipv4 ? "%s" : "[%s]", plain);
}

static bool take_address(const struct ifaddrs *interface, int family, uint8_t address[16]) {
    const char *chosen = setting_get(SETTING_INTERFACE);
    if (!interface->ifa_addr || interface->ifa_addr->sa_family != family ||
        !(interface->ifa_flags & IFF_UP) ||
        (chosen ? strcmp(chosen, interface->ifa_name) != 0
                : (interface->ifa_flags & (IFF_LOOPBACK | IFF_RUNNING)) != IFF_RUNNING))
        return false;
    if (family == AF_INET) {
        memcpy(address, ipv4_prefix, sizeof ipv4_prefix);
        memcpy(address + 12, &((const struct sockaddr_in *)interface->ifa_addr)->sin_addr, 4);
        return true;
    }
    const struct in6_addr *own = &((const struct sockaddr_in6 *)interface->ifa_addr)->sin6_addr;
    memcpy(address, own, 16);
    return !IN6_IS_ADDR_LINKLOCAL(own);
}

/* Those of IPv4, or if there are none those of IPv6. */
static int find_addresses(job_id *id) {
    struct ifaddrs *all = NULL;
    if (getifaddrs(&all))
        return fail_errno("cannot list the network interfaces");
    for (int pass = 0; pass < 2 && !id->address_count; pass++)
        for (const struct ifaddrs *each = all; each && id->address_count < COUNT_OF(id->addresses);
             each = each->ifa_next)
            id->address_count +=
                take_address(each, pass ? AF_INET6 : AF_INET, id->addresses[id->address_count]);
    freeifaddrs(all);
    if (!id->address_count && setting_get(SETTING_INTERFACE))
        return fail(ENODEV, "CARPOOL_INTERFACE is \"%s\", but no such interface has an address",
                    setting_get(SETTING_INTERFACE));
    return 0;
}

int id_chosen_host(char host[HUB_BODY_SIZE]) {
    job_id own = {0};
    int status = setting_get(SETTING_INTERFACE) ? find_addresses(&own) : 0;
    *host = '\0';
    if (own.address_count)
        name_host(own.addresses[0], host);
    return status;
}

int id_listen(job_id *id) {
    char host[HUB_BODY_SIZE] = "127.0.0.1", address[ADDRESS_CAPACITY];
    int status = find_addresses(id);
    if (status < 0)
        return status;
    if (id->address_count && setting_get(SETTING_INTERFACE))
        id->address_count = 1;
    if (id->address_count)
        name_host(id->addresses[0], host);
    text_format(address, sizeof address, "%s:0",
                id->address_count < 2 ? host
                : *host == '['        ? "[::]"
                                      : "0.0.0.0");
    int fd = tcp_listen(address);
    if (fd >= 0 && tcp_public_address(fd, NULL, address) == 0)
        id->port = (uint16_t)strtol(strrchr(address, ':') + 1, NULL, 10);
    return fd;
}

void id_name_socket(const job_id *id, char address[ADDRESS_CAPACITY]) {
    text_format(address, ADDRESS_CAPACITY, "@carpool-hub-%016" PRIx64, id->name);
}

/* `fd` may be a failure, and `tls_key` NULL. */
static int expect_greeting(const job_id *id, int fd, const uint8_t *tls_key, instant deadline,
                           connection *made) {
    if (fd < 0)
        return fd;
    hub_message greeting;
    *made = (connection){.fd = fd};
    int status = tls_key ? connection_connect_tls(made, tls_key, deadline) : 0;
    if (status == 0 &&
        connection_move_fully(made, false, &greeting, sizeof greeting, deadline) == 0 &&
        greeting.kind == HUB_GREETING && greeting.number == id->name)
        return 0;
    connection_close(made);
    return status == -EACCES ? status : clock_now() >= deadline ? -ETIMEDOUT : -ECONNREFUSED;
}

int id_connect(const job_id *id, const uint8_t *tls_key, connection *made) {
    if (!id->version || id->address_count > COUNT_OF(id->addresses))
        return fail(EINVAL, "that is not an id from shmemx_get_uniqueid");
    char address[ADDRESS_CAPACITY], host[HUB_BODY_SIZE], tried[ERROR_CAPACITY / 2] = "";
    char other_secret[ADDRESS_CAPACITY] = "";
    id_name_socket(id, address);
    int status = expect_greeting(id, unix_connect(address, SOCK_STREAM, NEVER), NULL, NEVER, made);
    bool may_be_slow = status == -ECONNREFUSED;
    for (instant limit = FIRST_ATTEMPT; may_be_slow && limit <= LAST_ATTEMPT; limit *= 4) {
        may_be_slow = false;
        *tried = '\0';
        for (size_t i = 0; i < id->address_count; i++) {
            name_host(id->addresses[i], host);
            text_format(address, sizeof address, "%s:%u", host, id->port);
            int fd = tcp_connect(address, clock_now() + limit);
            status = expect_greeting(id, fd, tls_key, clock_now() + 2 * limit, made);
            if (status == 0) {
                tcp_tune(fd, SILENCE_LIMIT);
                return 0;
            }
            if (fd >= 0 && status == -EACCES)
                text_copy(other_secret, sizeof other_secret, address);
            may_be_slow |= status == -ETIMEDOUT && !*other_secret;
            text_append(tried, sizeof tried, ", nor at %s", address);
        }
    }
    if (status == 0 || status == -EMFILE)
        return status;
    if (*other_secret)
        return fail(EACCES,
                    "the job at %s has another secret; to encrypt, set CARPOOL_SECRET_FILE on "
                    "every machine to copies of one file",
                    other_secret);
    return fail(ECONNREFUSED,
                "the job is not on this machine%s. It has ended, its id was used before, or "
                "CARPOOL_INTERFACE must name a network that joins the machines",
                tried);
}

void id_format(const job_id *id, int pe, int size, char text[LAUNCH_CAPACITY]) {
    text_format(text, LAUNCH_CAPACITY, "%d/%d/", pe, size);
    for (size_t i = 0; i < offsetof(job_id, addresses); i++)
        text_append(text, LAUNCH_CAPACITY, "%02x", ((const uint8_t *)id)[i]);
}

int id_parse(const char *text, job_id *id, int *pe, int *size) {
    char *rest = NULL;
    *id = (job_id){0};
    *pe = (int)strtol(text, &rest, 10);
    *size = *rest == '/' ? (int)strtol(rest + 1, &rest, 10) : 0;
    if (*rest++ != '/' || strspn(rest, "0123456789abcdef") < 2 * offsetof(job_id, addresses))
        return fail(EINVAL, "CARPOOL_LAUNCH was not set by carpool-oshrun");
    for (size_t i = 0; i < offsetof(job_id, addresses); i++)
        ((uint8_t *)id)[i] = (uint8_t)strtol((char[]){rest[2 * i], rest[2 * i + 1], 0}, NULL, 16);
    return 0;
}
