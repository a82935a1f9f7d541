#include "daemon/accounts/holdings.h"

#include "base/error.h"
#include "base/fork.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define FIRST_ROWS 2048 /* a whole number of pages, of any size */

static bool grow(holdings *holdings) {
    size_t before = holdings->capacity * sizeof(kept_hold);
    size_t size = before ? 2 * before : FIRST_ROWS * sizeof(kept_hold);
    if (ftruncate(holdings->fd, (off_t)size))
        return false;
    void *rows = before ? mremap(holdings->rows, before, size, MREMAP_MAYMOVE)
                        : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, holdings->fd, 0);
    if (rows == MAP_FAILED)
        return false;
    holdings->rows = rows;
    holdings->capacity = (uint32_t)(size / sizeof(kept_hold));
    return true;
}

int holdings_set_up(holdings *holdings) {
    holdings->fd = memfd_create("carpool-holds", MFD_CLOEXEC);
    return holdings->fd >= 0 && grow(holdings) ? 0 : fail_errno("cannot make shared memory");
}

void holdings_clear(holdings *holdings) {
    if (holdings->rows)
        munmap(holdings->rows, holdings->capacity * sizeof(kept_hold));
    fd_close(&holdings->fd);
}

/* Gives 0 after a failure. A free row has the next one's number in `bytes`. */
static uint32_t take_row(holdings *holdings) {
    uint32_t row = holdings->first_free;
    if (row)
        holdings->first_free = (uint32_t)holdings->rows[row].bytes;
    else if (holdings->last + 1 < holdings->capacity || grow(holdings))
        row = ++holdings->last;
    return row;
}

/* Its bytes are 0 if it needs no row. */
static kept_hold describe(const tenant_hold *hold) {
    const extent *extent = hold->extent;
    if (!extent || !extent->bytes || (hold->asleep && !extent->publication))
        return (kept_hold){0};
    return (kept_hold){hold->group->tenant->id, extent->publication ? extent->id : 0, extent->bytes,
                       (hold->asleep ? 0 : KEPT_AWAKE) | (hold->sleeps ? KEPT_SLEEPS : 0),
                       (uint32_t)hold->pool->index};
}

void holdings_note(tenant_hold *hold) {
    tenant *tenant = hold->group->tenant;
    holdings *holdings = &tenant->accounts->holdings;
    kept_hold now = describe(hold);
    if (now.bytes && !hold->row)
        hold->row = take_row(holdings);
    if (now.bytes && hold->row) {
        holdings->rows[hold->row] = now;
    } else if (now.bytes) {
        tenant->opaque = true;
        tenant_changed(tenant);
    } else if (hold->row) {
        holdings->rows[hold->row] = (kept_hold){.bytes = holdings->first_free};
        holdings->first_free = hold->row;
        hold->row = 0;
    }
}

static void note_visited(void *hold, void *unused) {
    (void)unused;
    holdings_note(hold);
}

void holdings_note_all(tenant *tenant) {
    tree_walk(tenant->holds, note_visited, NULL);
}

bool holdings_are_right(const tenant_hold *hold) {
    const tenant *tenant = hold->group->tenant;
    kept_hold now = describe(hold);
    return tenant->opaque ||
           memcmp(&tenant->accounts->holdings.rows[hold->row], &now, sizeof now) == 0;
}

static int add_stand_in(tenant *absent, pool *pool, tenant_hold **added) {
    tenant_group *group = NULL;
    int status = tenant_acquire_group(absent, &(daemon_request){0}, &group);
    if (status == 0)
        status = group_add_hold(group, absent->hold_count + 1, added);
    group_drop(group);
    if (status == 0)
        (*added)->pool = pool;
    return status;
}

static int stand_in_for_buffer(tenant *absent, pool *pool, uint64_t bytes) {
    tenant_hold *hold = NULL;
    extent *extent = NULL;
    int status = add_stand_in(absent, pool, &hold);
    if (status == 0)
        status = ledger_new_extent(&absent->accounts->ledger, pool, 0, bytes, &extent);
    if (status != 0)
        return status;
    extent_charge(extent, absent->job->payers);
    hold_set(hold, HOLD_BUFFER, extent);
    return 0;
}

static int stand_in_for_attachment(tenant *absent, extent *published, bool awake, bool sleeps) {
    tenant_hold *hold = NULL;
    int status = add_stand_in(absent, published->pool, &hold);
    if (status != 0)
        return status;
    hold->asleep = !awake;
    hold->sleeps = sleeps;
    published->references++;
    hold_set(hold, HOLD_ATTACHMENT, published);
    return 0;
}

/* The tenant may have memory that the segment itself has lost. That counts as its own. */
int holdings_stand_in(tenant *absent, const kept_hold *kept) {
    ledger *ledger = &absent->accounts->ledger;
    extent *extent = kept->extent ? tree_find(&ledger->extents, &kept->extent, compare_ids) : NULL;
    bool published = extent && extent->publication, awake = kept->flags & KEPT_AWAKE;
    bool shares = published && extent->resident;
    int status = 0;
    if (published)
        status =
            stand_in_for_attachment(absent, extent, awake && shares, kept->flags & KEPT_SLEEPS);
    if (status == 0 && awake && !shares && kept->pool < ledger->pool_count)
        status = stand_in_for_buffer(absent, &ledger->pools[kept->pool], kept->bytes);
    return status;
}
