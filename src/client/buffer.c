/* Private pool memory. A buffer handle is its hold. */
#include "base/error.h"
#include "base/text.h"
#include "client/connection.h"

int carpool_buffer_alloc(uint64_t size, const carpool_buffer_options *given,
                         carpool_buffer **buffer) {
    carpool_buffer_options options;
    const device *device = NULL;
    call call = {.request = {.operation = DAEMON_ALLOC, .size = size}};
    int status = options_read(&options, sizeof options, given);
    if (status == 0)
        status = device_find(options.device, &device);
    if (status == 0)
        status = hold_create(&call.hold);
    if (status != 0)
        return status;
    text_copy(call.request.device, UUID_CAPACITY, device->uuid);
    status = connection_call(&call, options.timeout);
    if (status == 0)
        status = hold_map(call.hold, call_take_extent(&call), CARPOOL_READ_WRITE, NULL);
    if (status < 0) {
        hold_drop(call.hold);
        return fail_while(status, "cannot allocate %s on %s", size_format(size).text, device->name);
    }
    *buffer = (carpool_buffer *)call.hold;
    return 0;
}

void *carpool_buffer_address(const carpool_buffer *buffer) {
    return ((const hold *)buffer)->address;
}

uint64_t carpool_buffer_size(const carpool_buffer *buffer) {
    return ((const hold *)buffer)->size;
}

const char *carpool_buffer_device(const carpool_buffer *buffer) {
    return ((const hold *)buffer)->device->name;
}

void carpool_buffer_close(carpool_buffer *buffer) {
    hold_drop((hold *)buffer);
}
