/* Finding devices. A kind's driver is loaded when one of its devices is first named. */
#include "device/device.h"

#include "base/error.h"
#include "base/text.h"
#include "base/util.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define MAX_OF_A_KIND 32

typedef struct census {
    const device_kind *kind;
    pthread_once_t once;
    device *devices;
    size_t count;
    char problem[DEVICE_PROBLEM_CAPACITY];
} census;

static census censuses[DEVICE_KINDS] = {{.kind = &cuda_kind, .once = PTHREAD_ONCE_INIT},
                                        {.kind = &hip_kind, .once = PTHREAD_ONCE_INIT},
                                        {.kind = &ascend_kind, .once = PTHREAD_ONCE_INIT},
                                        {.kind = &opencl_kind, .once = PTHREAD_ONCE_INIT}};

static _Thread_local census *being_taken; /* pthread_once() passes no argument */

const device_kind *device_kind_at(size_t index) {
    return index < DEVICE_KINDS ? censuses[index].kind : NULL;
}

void device_spell_uuid(const char *kind, const uint8_t uuid[16], char text[DEVICE_NAME_CAPACITY]) {
    text_format(text, DEVICE_NAME_CAPACITY, "%s-", kind);
    for (size_t i = 0; i < 16; i++)
        text_append(text, DEVICE_NAME_CAPACITY, "%02x", uuid[i]);
}

static void describe(const device_kind *kind, int ordinal, device *device) {
    uint8_t uuid[16] = {0};
    *device = (struct device){.kind = kind, .operations = kind->operations, .ordinal = ordinal};
    text_format(device->name, sizeof device->name, "%s:%d", kind->name, ordinal);
    if (kind->describe(device, uuid) < 0)
        text_copy(device->problem, sizeof device->problem, carpool_error());
    text_make_printable(device->model);
    device_spell_uuid(kind->name, uuid, device->uuid);
}

static void take_census(void) {
    census *census = being_taken;
    int count = 0, status = census->kind->load(&count);
    count = MIN(count, MAX_OF_A_KIND);
    if (status == 0 && count <= 0)
        status = fail(ENODEV, "the driver finds no device");
    if (status == 0)
        census->devices = calloc((size_t)count, sizeof(device));
    if (status == 0 && !census->devices)
        status = fail_no_memory();
    if (status != 0) {
        text_copy(census->problem, sizeof census->problem, carpool_error());
        return;
    }
    for (int i = 0; i < count; i++)
        describe(census->kind, i, &census->devices[i]);
    census->count = (size_t)count;
}

int device_kind_list(const device_kind *kind, const device **devices, size_t *count) {
    census *census = censuses;
    while (census->kind != kind)
        census++;
    being_taken = census;
    pthread_once(&census->once, take_census);
    if (!census->count)
        return fail(ENODEV, "%s", census->problem);
    *devices = census->devices;
    *count = census->count;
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
    if (!name || strcmp(name, "host") == 0 || strcmp(name, "cpu") == 0 ||
        strcmp(name, "cpu:0") == 0) {
        text_copy(spelled, DEVICE_NAME_CAPACITY, host_device.name);
        return 0;
    }
    const device_kind *kind = device_kind_of(name);
    const char *rest = kind ? name + strlen(kind->name) : "";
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
