#include "device/device.h"

#include "base/error.h"
#include "base/util.h"

#include <string.h>

static const device *const devices[] = {&host_device, NULL};

const device *device_at(size_t index) {
    return index + 1 < sizeof devices / sizeof(const device *) ? devices[index] : NULL;
}

const device *device_by_uuid(const char *uuid) {
    for (size_t i = 0; device_at(i); i++)
        if (strcmp(devices[i]->uuid, uuid) == 0)
            return devices[i];
    return NULL;
}

int device_find(const char *name, const device **found) {
    if (!name || strcmp(name, "cpu") == 0 || strcmp(name, "cpu:0") == 0)
        name = host_device.name;
    for (size_t i = 0; device_at(i); i++) {
        if (strcmp(devices[i]->name, name) == 0) {
            *found = devices[i];
            return 0;
        }
    }
    return fail(EINVAL, "there is no device \"%s\"; see 'carpool devices'", name);
}

uint64_t device_extent_size(const device *device, uint64_t size) {
    return round_up(MAX(size, 1), device->granularity());
}
