/* The calls that let kernels and copies use pool memory. */
#include "base/error.h"
#include "base/text.h"
#include "client/memory/exposure.h"
#include "client/memory/pin.h"
#include "client/session/agent.h"
#include "device/opencl.h"

#include <stdlib.h>

/* Pins host pool memory, and locks its group. */
static int pin_and_lock(pin *pin) {
    int status = pin_take(pin);
    if (status == 0 && !pin->memory)
        return fail(EINVAL, "it is not within one buffer or segment");
    if (status != 0)
        return status;
    status = device_on_host(pin->memory->device)
                 ? group_lock(pin->memory->group, NEVER)
                 : fail(EINVAL, "it is on %s, not on the host", pin->memory->device->name);
    /* Its group may have gone to sleep while this waited. */
    if (status == 0 && pin->memory->asleep) {
        group_unlock(pin->memory->group);
        status = fail(EBUSY, ASLEEP_ADVICE);
    }
    if (status != 0)
        pin_release(pin);
    return status;
}

int carpool_memory_device_address(const void *address, const char *device_name,
                                  void **device_address) {
    const device *device = NULL;
    pin pin = {.address = address};
    int status = device_find(device_name, &device);
    if (status != 0)
        return status;
    status = pin_and_lock(&pin);
    if (status == 0) {
        void *start = NULL;
        status = exposure_begin(pin.memory, device, &start);
        if (status == 0)
            *device_address = (char *)start + (pin.address - pin.memory->address);
        group_unlock(pin.memory->group);
        pin_release(&pin);
    }
    return status < 0 ? fail_while(status, "cannot give the memory an address on %s", device->name)
                      : 0;
}

typedef struct opencl_use {
    pin pin;
    deferred ending;
} opencl_use;

static void end_use(deferred *work) {
    opencl_use *use = CONTAINER_OF(work, opencl_use, ending);
    pin_release(&use->pin);
    free(use);
}

/* This runs inside the OpenCL runtime, where waiting for a queue would deadlock. */
static void on_release(void *object, void *context) {
    (void)object;
    opencl_use *use = context;
    use->ending.run = end_use;
    agent_post(&use->ending);
}

static int add_queue(reservation *memory, void *queue) {
    for (size_t i = 0; i < memory->queue_count; i++)
        if (memory->queues[i] == queue)
            return 0;
    void **grown = reallocarray(memory->queues, memory->queue_count + 1, sizeof *grown);
    if (!grown)
        return fail_no_memory();
    opencl_retain(queue);
    memory->queues = grown;
    memory->queues[memory->queue_count++] = queue;
    return 0;
}

static int wrap(opencl_use *use, void *queue, void **object) {
    int status = pin_and_lock(&use->pin);
    if (status != 0)
        return status;
    reservation *memory = use->pin.memory;
    status = memory->elastic && *use->pin.purpose
                 ? fail(ENOTSUP, "an elastic buffer's pages come and go, so a GPU cannot pin them")
                 : add_queue(memory, queue);
    group_unlock(memory->group);
    if (status == 0)
        status = opencl_wrap(queue, (void *)use->pin.address, use->pin.size,
                             memory->access == CARPOOL_READ, on_release, use, object);
    if (status != 0)
        pin_release(&use->pin);
    return status;
}

int carpool_memory_cl_mem(void *address, uint64_t size, struct _cl_command_queue *queue,
                          struct _cl_mem **object) {
    bool pins = false;
    const device *devices = NULL;
    size_t count = 0;
    int status = !size    ? fail(EINVAL, "OpenCL has no empty buffers")
                 : !queue ? fail(EINVAL, "the queue is NULL")
                          : device_kind_list(device_kind_of("opencl"), &devices, &count);
    if (status == 0)
        status = opencl_inspect(queue, &pins);
    if (status == 0)
        status = agent_start();
    opencl_use *use = status == 0 ? malloc(sizeof *use) : NULL;
    if (status == 0 && !use)
        status = fail_no_memory();
    void *made = NULL;
    if (status == 0) {
        *use = (opencl_use){.pin = {.address = address, .size = size}};
        text_copy(use->pin.purpose, sizeof use->pin.purpose, pins ? "a cl_mem of a GPU" : "");
        status = wrap(use, queue, &made);
    }
    if (status != 0) {
        free(use);
        return fail_while(status, "cannot make a cl_mem");
    }
    *object = made;
    return 0;
}

static bool lacks_pages(const char *address, uint64_t size) {
    tables_lock();
    const reservation *found = addresses_find(address, size);
    bool lacks = found && found->elastic &&
                 !page_set_covers(&found->elastic->paging.committed,
                                  (uint64_t)(address - found->address), size);
    tables_unlock();
    return lacks;
}

int carpool_memory_copy(const char *device_name, void *to, const void *from, uint64_t size) {
    const device *device = NULL;
    int status = device_find(device_name, &device);
    if (status != 0)
        return status;
    if (size && (!to || !from))
        return fail(EINVAL, "cannot copy to or from NULL");
    if (size && (carpool_private_inspect(to).asleep || carpool_private_inspect(from).asleep))
        return fail(EBUSY, ASLEEP_ADVICE);
    if (lacks_pages(to, size))
        return fail(EFAULT, "cannot write to a page that is not committed");
    status = device->operations->drain(device);
    if (status == 0)
        status = device->operations->copy(device, to, from, size);
    return status < 0 ? fail_while(status, "cannot copy on %s", device->name) : 0;
}
