/* Finding devices. A kind's driver is loaded when one of its devices is first named. A failure
 * is not remembered, since a shortage may pass and a driver may be installed. */
#include "device/device.h"

#include "base/error.h"
#include "base/text.h"
#include "base/util.h"
#include "device/driver.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_OF_A_KIND 32

typedef struct census {
    const device_kind *kind;
    _Atomic pid_t taker; /* a lock that is free in a forked child */
    device *devices;
    driver_session *sessions;
    _Atomic size_t count; /* its release publishes the devices */
} census;

static census censuses[DEVICE_KINDS] = {
    {.kind = &cuda_kind}, {.kind = &hip_kind}, {.kind = &ascend_kind}, {.kind = &opencl_kind}};

const device_kind *device_kind_at(size_t index) {
    return index < DEVICE_KINDS ? censuses[index].kind : NULL;
}

void device_spell_uuid(const char *kind, const uint8_t uuid[16], char text[DEVICE_NAME_CAPACITY]) {
    text_format(text, DEVICE_NAME_CAPACITY, "%s-", kind);
    for (size_t i = 0; i < 16; i++)
        text_append(text, DEVICE_NAME_CAPACITY, "%02x", uuid[i]);
}

static void describe(const census *census, int ordinal) {
    const device_kind *kind = census->kind;
    device *device = &census->devices[ordinal];
    uint8_t uuid[16] = {0};
    *device = (struct device){.kind = kind, .operations = kind->operations, .ordinal = ordinal};
    device->session = &census->sessions[ordinal];
    device->session->handle = ordinal;
    text_format(device->name, sizeof device->name, "%s:%d", kind->name, ordinal);
    if (kind->describe(device, uuid) < 0)
        text_copy(device->problem, sizeof device->problem, carpool_error());
    text_make_printable(device->model);
    device_spell_uuid(kind->name, uuid, device->uuid);
}

static size_t census_count(const census *census) {
    return atomic_load_explicit(&census->count, memory_order_acquire);
}

static int take_census(census *census) {
    int count = 0;
    if (census->kind->load(&count) < 0)
        return -ENODEV;
    count = MIN(count, MAX_OF_A_KIND);
    if (count <= 0)
        return fail(ENODEV, "the driver finds no device");
    census->devices = calloc((size_t)count, sizeof(device));
    census->sessions = calloc((size_t)count, sizeof(driver_session));
    if (!census->devices || !census->sessions) {
        free(census->devices);
        free(census->sessions);
        return fail_no_memory();
    }
    for (int i = 0; i < count; i++) {
        census->sessions[i].kind_count = count;
        describe(census, i);
    }
    atomic_store_explicit(&census->count, (size_t)count, memory_order_release);
    return 0;
}

static census *census_of(const device_kind *kind) {
    census *census = censuses;
    while (census->kind != kind)
        census++;
    return census;
}

bool device_kind_is_loaded(const device_kind *kind) {
    return census_count(census_of(kind));
}

int device_kind_list(const device_kind *kind, const device **devices, size_t *count) {
    census *census = census_of(kind);
    if (!census_count(census)) {
        pid_t self = getpid();
        while (atomic_exchange_explicit(&census->taker, self, memory_order_acquire) == self)
            usleep(1000);
        int status = census_count(census) ? 0 : take_census(census);
        atomic_store_explicit(&census->taker, 0, memory_order_release);
        if (status < 0)
            return status;
    }
    *devices = census->devices;
    *count = census_count(census);
    return 0;
}

const device_kind *device_kind_of(const char *name) {
    size_t length = strcspn(name, ":-");
    for (const census *each = censuses; each < censuses + DEVICE_KINDS; each++)
        if (strlen(each->kind->name) == length && strncmp(each->kind->name, name, length) == 0)
            return each->kind;
    return NULL;
}

static int give_if_usable(const device *device, const struct device **found) {
    if (*device->problem)
        return fail(ENODEV, "%s cannot be used: %s", device->name, device->problem);
    *found = device;
    return 0;
}

int device_spell(const char *name, char spelled[DEVICE_NAME_CAPACITY]) {
    char word[WORD_CAPACITY];
    bool is_host = !name || strcmp(name, "host") == 0; /* first, since each allocation comes here */
    if (!is_host)
        text_as_word(word, sizeof word, name);
    if (is_host || strcmp(word, "cpu") == 0 || strcmp(word, "host") == 0 ||
        strcmp(word, "cpu:0") == 0 || strcmp(word, "host:0") == 0) {
        text_copy(spelled, DEVICE_NAME_CAPACITY, host_device.name);
        return 0;
    }
    const device_kind *kind = device_kind_of(word);
    const char *rest = word + (kind ? strlen(kind->name) : 0);
    size_t digits = *rest == ':' ? strspn(rest + 1, "0123456789") : 0;
    if (!kind || (*rest && (!digits || rest[digits + 1])))
        return fail(EINVAL, "there is no device \"%s\"; see 'carpool devices'", name);
    text_format(spelled, DEVICE_NAME_CAPACITY, "%s:%lu", kind->name,
                digits ? strtoul(rest + 1, NULL, 10) : 0);
    return 0;
}

int device_find(const char *name, const device **found) {
    char spelled[DEVICE_NAME_CAPACITY];
    int status = device_spell(name, spelled);
    if (status != 0)
        return status;
    const device_kind *kind = device_kind_of(spelled);
    if (!kind)
        return give_if_usable(&host_device, found);
    const device *devices = NULL;
    size_t count = 0;
    status = device_kind_list(kind, &devices, &count);
    for (size_t i = 0; i < count; i++)
        if (strcmp(devices[i].name, spelled) == 0)
            return give_if_usable(&devices[i], found);
    if (status == 0)
        error_set("this process sees %zu; see 'carpool devices'", count);
    return fail_while(-ENODEV, "there is no device \"%s\"", name);
}

int device_by_uuid(const char *uuid, const device **found) {
    if (strcmp(uuid, host_device.uuid) == 0)
        return give_if_usable(&host_device, found);
    const device_kind *kind = device_kind_of(uuid);
    const device *devices = NULL;
    size_t count = 0;
    int status = kind ? device_kind_list(kind, &devices, &count) : 0;
    for (size_t i = 0; i < count; i++)
        if (strcmp(devices[i].uuid, uuid) == 0)
            return give_if_usable(&devices[i], found);
    return status < 0 ? fail_while(status, "this process cannot use the device %s", uuid)
                      : fail(ENODEV, "this process does not see the device %s", uuid);
}

uint64_t device_extent_size(const device *device, uint64_t size) {
    return round_up(MAX(size, 1), device->operations->granularity(device));
}
