/* Lending memory on a card to a peer, for transfers. A tenant cannot export what it has imported,
 * so it gives the peer a key, and the peer comes here for the handle. */
#include "base/error.h"
#include "base/file.h"
#include "daemon/requests/request.h"

int serve_lend(exchange *exchange, tenant_hold *hold) {
    extent *extent = hold->extent;
    if (!extent || extent->pool->facts.on_host || extent->is_elastic)
        return fail(EINVAL, "only a whole extent on a card is lent");
    int status = 0;
    while (status == 0 && !extent->key)
        status = random_fill(&extent->key, sizeof extent->key);
    extent_changed(extent);
    exchange->reply.extent = extent->id;
    exchange->reply.loan_key = extent->key;
    return status;
}

int serve_borrow(exchange *exchange) {
    const daemon_request *request = &exchange->request;
    extent *extent =
        tree_find(&exchange->tenant->accounts->ledger.extents, &request->extent, compare_ids);
    if (!extent || !extent->key || extent->key != request->loan_key || !extent->resident)
        return fail(ESTALE, "this process's daemon does not have that memory");
    const device *device = NULL;
    extent_handle copy = NO_EXTENT;
    int status = pool_load_driver(extent->pool, &device);
    if (status == 0)
        status =
            device->operations->export(device, &extent->handle, true, request->importer, &copy);
    fd_list_add(&exchange->reply_fds, copy.fd);
    exchange->reply.token = copy.token;
    return status < 0 ? fail_while(status, "in the daemon") : 0;
}
