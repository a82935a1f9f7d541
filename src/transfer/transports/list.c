/* Every transport and service. */
#include "base/address.h"
#include "base/error.h"
#include "transfer/handshake.h"
#include "transfer/register.h"
#include "transfer/request/notification.h"
#include "transfer/request/pages.h"
#include "transfer/request/replies.h"

#include <strings.h>

extern transport mapped_transport, copy_transport, ucx_transport, tcp_transport;
extern service bundle_service;

/* Fastest first. */
static const transport *const transports[] = {&mapped_transport, &copy_transport, &ucx_transport,
                                              &tcp_transport, NULL};

static service_set set = {.transports = transports, .fallback = &tcp_transport};

static void add(service *service) {
    static size_t count, sender_count;
    set.all[count++] = service;
    if (service->progress || service->next_frame)
        set.senders[sender_count++] = service;
    for (size_t i = 0; i < STATE_OWNERS; i++) {
        service->offsets[i] = set.sizes[i];
        set.sizes[i] += round_up(service->sizes[i], sizeof(uint64_t));
    }
    for (size_t i = 0; i < FRAME_KINDS; i++) {
        set.handlers[i] = service->handlers[i] ?: set.handlers[i];
        set.placers[i] = service->placers[i] ?: set.placers[i];
    }
}

/* The order matters twice: a link that ends fails its requests first, and notifications are sent
 * ahead of other requests' bytes. */
static void add_all(void) {
    service *const core[] = {&request_service,    &notification_service, &reply_service,
                             &worker_service,     &stream_event_service, &link_service,
                             &watchdog_service,   &handshake_service,    &lookup_service,
                             &suspension_service, &page_check_service,   &bundle_service};
    _Static_assert(COUNT_OF(core) + COUNT_OF(transports) + 2 <= MAX_SERVICES,
                   "the lists have room");
    for (size_t i = 0; i < COUNT_OF(core); i++)
        add(core[i]);
    for (const transport *const *each = transports; *each; each++)
        add((service *)&(*each)->service);
    add(&remote_service);
    add(&grant_service);
}

const service_set *services_list(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, add_all);
    return &set;
}

int transport_find(const char *name, const transport **found) {
    const transport *const *each = transports;
    char word[16];
    typed_text_copy(word, sizeof word, name ? name : "");
    while (*each && strcasecmp((*each)->name, word) != 0)
        each++;
    if (name && !*each)
        return fail(EINVAL, "\"%s\" is not a transport; use mapped, copy, ucx or tcp", name);
    *found = *each;
    return 0;
}

int transport_check(const carpool_engine *engine, const transport *forced) {
    if (engine->encrypts && forced && forced->has_own_network)
        return fail(ENOTSUP, "the transport \"%s\" is forced, but cannot encrypt; use tcp",
                    forced->name);
    return 0;
}
