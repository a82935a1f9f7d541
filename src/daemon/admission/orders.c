#include "daemon/admission/orders.h"

#include "base/log.h"
#include "base/text.h"
#include "daemon/admission/admission.h"

#include <errno.h>

#define TIME_TO_TAKE SECOND
#define TIME_TO_OBEY (20 * SECOND)

static bool stands(const order *order, instant now) {
    return order->kind && (order->taken || now - order->repeated < SILENCE);
}

bool order_would_be_new(const order *order, order_kind kind, instant now) {
    return !stands(order, now) || (order->kind != kind && !order->taken);
}

/* Gives whether the order is a new one. */
static bool give(tenant *tenant, order *order, order_kind kind, instant now) {
    bool is_new = order_would_be_new(order, kind, now);
    if (is_new) {
        *order =
            (struct order){.kind = kind, .serial = ++tenant->accounts->last_mark, .given = now};
        tenant_ring(tenant);
    }
    order->repeated = now;
    return is_new;
}

void order_trim(tenant *tenant, instant now) {
    if (give(tenant, &tenant->trim, ORDER_TRIM, now))
        LOG(INFO, MEMORY, "asking process %d to give back its spare memory", tenant->who.pid);
}

void order_group(tenant_group *group, order_kind kind, instant now) {
    if (give(group->tenant, &group->order, kind, now) && kind != ORDER_CHECK)
        LOG(INFO, MEMORY, "asking the group \"%s\" of process %d to %s",
            *group->name ? group->name : "default", group->tenant->who.pid,
            kind == ORDER_SLEEP ? "sleep" : "wake");
}

bool order_stands(const order *order, order_kind kind, instant now) {
    return order->kind == kind && stands(order, now);
}

bool order_is_overdue(const order *order, instant now) {
    return stands(order, now) && now - order->given > (order->taken ? TIME_TO_OBEY : TIME_TO_TAKE);
}

bool group_has_obeyed(const tenant_group *group, order_kind kind, instant since) {
    return group->obeyed == kind && group->obeyed_at >= since;
}

static bool take(exchange *exchange, order *order, instant now) {
    if (!stands(order, now) || order->taken)
        return false;
    order->taken = true;
    exchange->reply.order = order->kind;
    exchange->reply.order_serial = order->serial;
    return true;
}

int serve_next_order(exchange *exchange) {
    instant now = clock_now();
    if (take(exchange, &exchange->tenant->trim, now))
        return 0;
    tenant_group *each = LIST_FIRST(&exchange->tenant->groups);
    while (each && !take(exchange, &each->order, now))
        each = LIST_NEXT(each, link);
    exchange->reply.group = each ? each->id : 0;
    return 0;
}

int serve_report(exchange *exchange) {
    const daemon_request *request = &exchange->request;
    tenant_group *group = exchange->group;
    order *order = request->order == ORDER_TRIM ? &exchange->tenant->trim : &group->order;
    /* A turn overtakes an order. A wake is itself a turn, so its report always counts. */
    bool current = order->taken && order->serial == request->order_serial;
    bool counts = request->order == ORDER_WAKE ||
                  (current && !order->outdated && request->error_code != EAGAIN);
    if (current)
        *order = (struct order){0};
    if (request->order == ORDER_SLEEP)
        group->is_leaving = false;
    if (counts && request->order == ORDER_CHECK && !request->error_code) {
        group->checked_at = clock_now();
    } else if (counts && request->order != ORDER_TRIM) {
        group->obeyed = request->order == ORDER_CHECK ? ORDER_SLEEP : request->order;
        group->obeyed_at = clock_now();
        group->refusal = (int)(request->error_code % 4096);
        if (!group->refusal)
            *(request->order == ORDER_SLEEP ? &group->slept_at : &group->woke_at) =
                group->obeyed_at;
        text_copy(group->reason, sizeof group->reason, request->failure);
        text_make_printable(group->reason);
        if (group->refusal)
            LOG(WARNING, MEMORY, "process %d has refused: %s", group->tenant->who.pid,
                group->reason);
    }
    exchange->tenant->accounts->ledger.room_changed = true;
    return 0;
}
