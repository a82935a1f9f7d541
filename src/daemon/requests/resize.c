/* The requests that make elastic buffers, and change what they are charged. */
#include "base/error.h"
#include "base/text.h"
#include "daemon/accounts/elastic.h"
#include "daemon/requests/request.h"

int serve_elastic(exchange *exchange, tenant_hold *hold) {
    const daemon_request *request = &exchange->request;
    int status =
        ledger_find_pool(&exchange->tenant->accounts->ledger, request->device, &hold->pool);
    if (status == 0)
        status = elastic_begin(hold, request->slot);
    return status != 0 ? status : reply_with_handle(exchange, hold, true);
}

static int check_sizes(const daemon_request *request, const pool *pool) {
    if (request->size > LARGEST_EXTENT || pool->used > UINT64_MAX / 4)
        return fail(EINVAL, "an elastic buffer is larger than any device");
    return request->minimum > request->size ? fail(EINVAL, "it is less than its minimum") : 0;
}

int declare_elastic(exchange *exchange, tenant_hold *hold) {
    const daemon_request *request = &exchange->request;
    hold->asleep = request->flags & FLAG_ASLEEP;
    int status = serve_elastic(exchange, hold) ?: check_sizes(request, hold->pool);
    if (status == 0)
        elastic_resize(hold->elastic, request->size, request->minimum);
    return status;
}

/* One that is asleep is admitted when it wakes. */
int serve_resize(exchange *exchange, tenant_hold *hold) {
    const daemon_request *request = &exchange->request;
    if (!hold->elastic || hold->group != exchange->group)
        return fail(EINVAL, "the hold is not an elastic buffer of that group");
    uint64_t size = request->size;
    int status = check_sizes(request, hold->pool);
    if (status == 0 && !hold->asleep)
        status = admission_resize(exchange, hold->elastic, &size);
    else if (status == 0 && size > MAX(hold->extent->bytes, hold->pool->capacity))
        status = fail(ENOMEM, "the pool has only %s", size_format(hold->pool->capacity).text);
    if (status < 0)
        return status;
    elastic_resize(hold->elastic, size, request->minimum);
    exchange->reply.segment.size = size;
    return 0;
}
