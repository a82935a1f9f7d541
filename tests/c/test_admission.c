/* Admission on a simulated clock. Seeded processes take turns through the daemon's real requests,
 * in a pool that is too small for all of them, and obey its orders after random delays. */
#include "base/file.h"
#include "base/fork.h"
#include "daemon/admission/plan.h"
#include "rig.h"
#include "support.h"

#include <poll.h>
#include <unistd.h>

#define PROCESSES 5
#define SEEDS 25
#define UNIT (2 * MIB)
#define POOL_UNITS 6
#define TICK (10 * MILLISECOND)
#define BUSY_TIME (20 * SECOND) /* after which no process begins new work */
#define LONGEST_WORK (200 * MILLISECOND)
#define LONGEST_DELAY (50 * MILLISECOND)

/* The daemon tells requests apart by when they came. */
static instant now = SECOND;
instant __wrap_clock_now(void);  // NOLINT(bugprone-reserved-identifier,cert-dcl*)
instant __wrap_clock_now(void) { // NOLINT(bugprone-reserved-identifier,cert-dcl*)
    return ++now;
}

/* Its id is also that of its one buffer. Its turn's is 10 more. */
typedef struct group {
    uint64_t id, size;
    bool asleep, in_turn;
    daemon_request order; /* that is being obeyed, if it has an operation */
    instant obeys_at;
} group;

/* Its one thread enters the first group's turn, perhaps the second's inside that, and works. */
typedef struct process {
    tenant *tenant;
    int32_t priority;
    group groups[2];
    size_t depth, wanted_depth;
    int alarm; /* -1 unless it waits */
    uint64_t wait_id;
    instant acts_at, waiting_since;
    struct process *partner; /* the other rank of its job, which it waits for inside each turn */
    unsigned rounds;
} process;

typedef struct world {
    bool nests, has_priorities, has_ranks;
    uint64_t random;
    state *daemon;
    pool *pool;
    process processes[PROCESSES];
    instant ends_at, longest_wait;
    unsigned sleeps, refusals;
} world;

static instant some_time(world *world, instant longest) {
    return (instant)next_random(&world->random, (uint64_t)longest);
}

/* `listed` is the buffer to list, or NULL. The caller closes the reply's fds. */
static exchange ask(world *world, const process *own, daemon_request request, const group *listed) {
    exchange exchange = {.tenant = own->tenant, .request = request};
    exchange.request.priority = own->priority;
    if (listed)
        fd_list_add(&exchange.request_fds, blob_create(&listed->id, sizeof listed->id));
    request_serve(world->daemon, &exchange);
    fd_list_close(&exchange.request_fds);
    REQUIRE(world->pool->used <= world->pool->capacity);
    return exchange;
}

static void tell(world *world, const process *own, daemon_request request, const group *listed) {
    OK(ask(world, own, request, listed).reply.status);
}

static void begin(world *world) {
    sample_record records[SAMPLE_RECORDS];
    sample_of_format_1(records);
    OK(rig_start(records, &world->daemon));
    accounts *accounts = &world->daemon->accounts;
    state_remove_tenant(world->daemon, TAILQ_FIRST(&accounts->tenants));
    world->pool = accounts->ledger.pools;
    world->pool->capacity = world->pool->used + POOL_UNITS * UNIT;
    world->ends_at = now + BUSY_TIME;
    for (process *each = world->processes; each < world->processes + PROCESSES; each++) {
        *each = (process){.alarm = -1};
        each->priority = world->has_priorities ? (int32_t)next_random(&world->random, 3) : 0;
        OK(tenant_create(accounts, &(credentials){.pid = 1, .uid = geteuid()}, &each->tenant));
        daemon_request hello = {DAEMON_HELLO, .version = 1};
        size_t index = (size_t)(each - world->processes);
        if (world->has_ranks && (index ^ 1) < PROCESSES) {
            each->partner = &world->processes[index ^ 1];
            each->priority = index % 2 ? each->partner->priority : each->priority;
            hello.job[0] = (char)('a' + index / 2);
            hello.flags = FLAG_NAMED_JOB;
        }
        tell(world, each, hello, NULL);
        each->tenant->answers_checks = true;
        for (uint64_t id = 1; id <= COUNT_OF(each->groups); id++) {
            uint64_t size =
                (1 + next_random(&world->random, each->partner ? POOL_UNITS / 2 : 4)) * UNIT;
            each->groups[id - 1] = (group){id, size, .asleep = true};
            tell(world, each,
                 (daemon_request){
                     DAEMON_DECLARE, .hold = id, .group = id, .kind = HOLD_BUFFER, .size = size,
                     .flags = FLAG_ASLEEP | (each->partner && id == 1 ? FLAG_TAKES_TURNS : 0),
                     .device = "host"},
                 NULL);
        }
    }
}

/* The groups that a request has just told to sleep are idle, free enough, and are all needed. */
static void check_evictions(const world *world, uint64_t needed, instant asked_at) {
    uint64_t room = world->pool->capacity - world->pool->used, least = UINT64_MAX;
    const tenant_group *each = NULL;
    LIST_FOREACH(each, &world->daemon->accounts.turn_takers, taker_link) {
        if (each->order.kind != ORDER_SLEEP || each->order.repeated <= asked_at)
            continue;
        const tenant_hold *buffer = tenant_find_hold(each->tenant, each->id);
        REQUIRE(LIST_EMPTY(&each->turns) && !buffer->asleep);
        room += buffer->extent->bytes;
        least = MIN(least, buffer->extent->bytes);
    }
    REQUIRE(least == UINT64_MAX || (room >= needed && room - least < needed));
}

static void leave_turns(world *world, process *own) {
    for (; own->depth; own->depth--) {
        group *inner = &own->groups[own->depth - 1];
        tell(world, own, (daemon_request){DAEMON_RELEASE, .hold = 10 + inner->id}, NULL);
        inner->in_turn = false;
    }
    own->wanted_depth = 0;
    own->acts_at = now + (next_random(&world->random, 2) ? 0 : some_time(world, LONGEST_WORK));
}

static void enter_turn(world *world, process *own) {
    group *next = &own->groups[own->depth];
    if (own->alarm < 0) {
        own->wait_id++;
        own->waiting_since = now;
    }
    fd_close(&own->alarm);
    instant asked_at = now;
    exchange answer = ask(world, own,
                          (daemon_request){DAEMON_TURN, .hold = 10 + next->id, .group = next->id,
                                           .wait_id = own->wait_id, .thread = 1},
                          next->asleep ? next : NULL);
    if (!world->has_ranks) /* which sleep together, needed or not */
        check_evictions(world, next->asleep ? next->size : 0, asked_at);
    world->longest_wait = MAX(world->longest_wait, now - own->waiting_since);
    if (answer.reply.status == -EINPROGRESS) {
        own->alarm = fd_list_take(&answer.reply_fds);
        own->acts_at = now + ASK_AGAIN_MILLISECONDS * MILLISECOND;
    } else if (answer.reply.status == 0) {
        next->asleep = false;
        next->in_turn = true;
        own->rounds++;
        own->acts_at =
            ++own->depth < own->wanted_depth ? now : now + some_time(world, LONGEST_WORK);
    } else { /* every group fits alone, so only a nested turn may be refused */
        REQUIRE(answer.reply.status == -ENOMEM && own->depth);
        world->refusals++;
        leave_turns(world, own);
    }
}

static void run_thread(world *world, process *own) {
    if (now < own->acts_at && poll(&(struct pollfd){.fd = own->alarm}, 1, 0) <= 0)
        return;
    bool owes_a_round = own->partner && own->partner->rounds > own->rounds;
    if (!own->wanted_depth && (now < world->ends_at || owes_a_round))
        own->wanted_depth = 1 + (world->nests && next_random(&world->random, 2));
    if (own->depth < own->wanted_depth)
        enter_turn(world, own);
    else if (own->depth && (!own->partner || own->partner->rounds >= own->rounds))
        leave_turns(world, own);
}

static void run_agent(world *world, process *own) {
    daemon_reply next =
        ask(world, own, (daemon_request){.operation = DAEMON_NEXT_ORDER}, NULL).reply;
    if (next.order != ORDER_NONE) {
        group *named = &own->groups[next.group - 1];
        named->order = (daemon_request){DAEMON_REPORT, .order = next.order, .group = next.group,
                                        .order_serial = next.order_serial};
        named->obeys_at = now + some_time(world, LONGEST_DELAY);
    }
    for (group *each = own->groups; each < own->groups + COUNT_OF(own->groups); each++) {
        if (!each->order.operation || now < each->obeys_at)
            continue;
        if (each->order.order == ORDER_SLEEP && each->in_turn) {
            each->order.error_code = EBUSY;
        } else if (each->order.order == ORDER_SLEEP) {
            tell(world, own, (daemon_request){.operation = DAEMON_SLEEP}, each);
            each->asleep = true;
            world->sleeps++;
        }
        tell(world, own, each->order, NULL);
        each->order.operation = 0;
    }
}

/* It fails unless, once no new work begins, all that has begun comes to an end. */
static void simulate(world *world) {
    begin(world);
    for (bool busy = true; busy; now += TICK) {
        REQUIRE(now < world->ends_at + 10 * SECOND);
        busy = now < world->ends_at;
        size_t first = next_random(&world->random, PROCESSES);
        for (size_t i = 0; i < PROCESSES; i++) {
            process *each = &world->processes[(first + i) % PROCESSES];
            run_agent(world, each);
            run_thread(world, each);
            busy |= each->wanted_depth || (each->partner && each->partner->rounds != each->rounds);
        }
    }
    REQUIRE(TAILQ_EMPTY(&world->daemon->admission.waiters));
    rig_stop(world->daemon, true);
}

/* At worst, every other process has one turn first. */
static void equals_are_not_starved(void **state) {
    (void)state;
    unsigned sleeps = 0;
    for (uint64_t seed = 1; seed <= SEEDS; seed++) {
        world world = {.random = seed};
        simulate(&world);
        assert_in_range(world.longest_wait, 0,
                        PROCESSES * (LONGEST_WORK + 2 * LONGEST_DELAY + 6 * TICK));
        sleeps += world.sleeps;
    }
    assert_true(sleeps > 50 * SEEDS);
}

static void nested_turns_are_granted_or_refused_and_never_deadlock(void **state) {
    (void)state;
    unsigned refusals = 0;
    for (uint64_t seed = 1; seed <= SEEDS; seed++) {
        world world = {.nests = true, .has_priorities = seed % 2, .random = seed};
        simulate(&world);
        refusals += world.refusals;
    }
    assert_true(refusals > SEEDS);
}

static void ranks_that_wait_for_each_other_never_deadlock(void **state) {
    (void)state;
    for (uint64_t seed = 1; seed <= SEEDS; seed++) {
        world world = {.has_ranks = true, .has_priorities = seed % 4 == 0, .random = seed};
        simulate(&world);
        for (size_t i = 0; i < PROCESSES && !world.has_priorities; i++)
            assert_true(world.processes[i].rounds > 10);
    }
}

static void planning_changes_nothing(void **state) {
    (void)state;
    world world = {.random = 1};
    begin(&world);
    process *holder = &world.processes[0], *rival = &world.processes[1];
    world.pool->capacity = world.pool->used + MAX(holder->groups->size, rival->groups->size);
    enter_turn(&world, holder);
    leave_turns(&world, holder);
    claim claim = {.admission = &world.daemon->admission,
                   .group = tenant_find_hold(rival->tenant, 1)->group,
                   .need = {rival->groups->size},
                   .mark = UINT64_MAX,
                   .enters = true,
                   .since = now};
    const tenant_group *idle = tenant_find_hold(holder->tenant, 1)->group;
    instant before = now;
    for (int i = 0; i < 2; i++) {
        plan plan = plan_make(&claim, NULL, before);
        assert_true(plan.verdict == VERDICT_WAIT && plan.step_count == 1);
        assert_true(plan.steps->kind == STEP_SLEEP && plan.steps->group == idle);
        assert_true(idle->order.kind == ORDER_NONE && now == before);
        free(plan.steps);
    }
    rig_stop(world.daemon, true);
}

static void a_shortage_on_the_host_evicts_only_what_it_lacks(void **state) {
    (void)state;
    world world = {.random = 1};
    begin(&world);
    ledger *ledger = &world.daemon->accounts.ledger;
    extent *dormant[3] = {0};
    for (size_t i = 0; i < COUNT_OF(dormant); i++) {
        OK(ledger_new_extent(ledger, world.pool, 0, UNIT, &dormant[i]));
        extent_charge(dormant[i], world.processes->tenant->job->payers);
        dormant[i]->saved = true;
        extent_review(dormant[i]);
    }
    tell(&world, world.processes,
         (daemon_request){DAEMON_MAKE_ROOM, .size = UNIT, .levels = WHOLE_MACHINE}, NULL);
    for (size_t i = 0; i < COUNT_OF(dormant); i++) {
        assert_int_equal(dormant[i]->resident, i > 0);
        ledger_drop(ledger, dormant[i]);
    }
    rig_stop(world.daemon, true);
}

/* A process that has given back its spares, and has yet to say so, may have made new ones. */
static void a_new_quota_asks_for_spares_again(void **state) {
    (void)state;
    world world = {.random = 1};
    begin(&world);
    for (uint64_t units = 2; units; units--) {
        daemon_request set = {DAEMON_SET, .quota_unit = QUOTA_BYTES, .quota = units * UNIT};
        tell(&world, world.processes, set, NULL);
        daemon_request next = {.operation = DAEMON_NEXT_ORDER};
        assert_int_equal(ask(&world, world.processes, next, NULL).reply.order, ORDER_TRIM);
    }
    rig_stop(world.daemon, true);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(equals_are_not_starved),
        cmocka_unit_test(nested_turns_are_granted_or_refused_and_never_deadlock),
        cmocka_unit_test(ranks_that_wait_for_each_other_never_deadlock),
        cmocka_unit_test(planning_changes_nothing),
        cmocka_unit_test(a_shortage_on_the_host_evicts_only_what_it_lacks),
        cmocka_unit_test(a_new_quota_asks_for_spares_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
