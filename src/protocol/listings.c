#include "protocol/listings.h"

#include "base/util.h"

const char *tenant_state_name(uint32_t state) {
    static const char *const names[] = {[STATE_IDLE] = "idle",
                                        [STATE_ASLEEP] = "asleep",
                                        [STATE_HELD] = "held",
                                        [STATE_RUNNING] = "running",
                                        [STATE_SILENT] = "silent"};
    return names[state < COUNT_OF(names) ? state : STATE_IDLE];
}
