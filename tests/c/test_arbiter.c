/* The arbiter on a simulated clock. Seeded processes grow elastic buffers through the daemon's real
 * requests, and shrink them after random delays. */
#include "base/file.h"
#include "base/fork.h"
#include "daemon/accounts/elastic.h"
#include "device/host.h"
#include "rig.h"
#include "support.h"

#include <poll.h>
#include <unistd.h>

#define PROCESSES 4
#define SEEDS 40
#define PAGE (2 * MIB)
#define POOL_PAGES 40
#define TICK (10 * MILLISECOND)
#define LONGEST_DELAY (200 * MILLISECOND)
#define TIMEOUT (3 * SECOND)
#define CHANGING_TIME (10 * SECOND) /* after which no process wants another size */
#define SETTLING_TIME (30 * SECOND)
#define BUFFER 1
#define TURN 2

static instant now = SECOND;
instant __wrap_clock_now(void);  // NOLINT(bugprone-reserved-identifier,cert-dcl*)
instant __wrap_clock_now(void) { // NOLINT(bugprone-reserved-identifier,cert-dcl*)
    return ++now;
}

/* Sizes are in pages. It grows by a few at a time, and by one after a refusal. */
typedef struct process {
    tenant *tenant;
    int32_t priority;
    bool is_deaf, is_idle, asleep;
    uint64_t minimum, size, appetite, asking;
    int alarm;
    uint64_t wait_id;
    instant acts_at, waiting_since, answers_at;
    bool was_refused;
} process;

typedef struct world {
    bool has_priorities, has_deaf, has_idle;
    uint64_t random;
    state *daemon;
    pool *pool;
    process processes[PROCESSES];
    unsigned shrinks, sleeps, timeouts;
} world;

#define EACH(each, world)                                                                          \
    for (process * (each) = (world)->processes; (each) < (world)->processes + PROCESSES; (each)++)

static exchange ask(world *world, const process *own, daemon_request request, fd_list fds) {
    exchange exchange = {.tenant = own->tenant, .request = request, .request_fds = fds};
    exchange.request.priority = own->priority;
    request_serve(world->daemon, &exchange);
    fd_list_close(&exchange.request_fds);
    REQUIRE(world->pool->used <= world->pool->capacity);
    return exchange;
}

static void tell(world *world, const process *own, daemon_request request) {
    OK(ask(world, own, request, (fd_list){0}).reply.status);
}

static daemon_request resize(const process *own, uint64_t pages, uint64_t wait_id) {
    return (daemon_request){DAEMON_RESIZE, .hold = BUFFER, .size = MAX(pages, own->minimum) * PAGE,
                            .minimum = own->minimum * PAGE, .wait_id = wait_id};
}

static struct elastic_slot *slot_of(const process *own) {
    return own->tenant->elastic_page->slots;
}

static uint64_t part_of(const process *own) {
    return own->size - own->minimum;
}

static void join(world *world, process *own) {
    accounts *accounts = &world->daemon->accounts;
    OK(tenant_create(accounts, &(credentials){.pid = 1, .uid = geteuid()}, &own->tenant));
    tell(world, own, (daemon_request){DAEMON_HELLO, .version = 1});
    uint64_t size = sizeof(tenant_page) + sizeof(wanted_page) + sizeof(elastic_page);
    size = round_up(size, host_page_size());
    fd_list fds = {2, {socket_open(AF_UNIX, SOCK_SEQPACKET), memfd_sized("page", size)}, false};
    OK(ask(world, own, (daemon_request){.operation = DAEMON_LISTEN}, fds).reply.status);
    slot_of(own)->listens = true;
    tell(world, own, (daemon_request){DAEMON_ELASTIC, .hold = BUFFER, .device = "host"});
    tell(world, own, (daemon_request){DAEMON_TURN, .hold = TURN});
    tell(world, own, resize(own, own->size, 0));
    if (own->is_idle)
        tell(world, own, (daemon_request){DAEMON_RELEASE, .hold = TURN});
}

static void begin(world *world) {
    sample_record records[SAMPLE_RECORDS];
    sample_of_format_1(records);
    OK(rig_start(records, &world->daemon));
    state_remove_tenant(world->daemon, TAILQ_FIRST(&world->daemon->accounts.tenants));
    world->pool = world->daemon->accounts.ledger.pools;
    world->pool->capacity = world->pool->used + POOL_PAGES * PAGE;
    EACH(each, world) {
        bool is_first = each == world->processes;
        *each = (process){.alarm = -1,
                          .minimum = next_random(&world->random, 5),
                          .is_deaf = is_first && world->has_deaf,
                          .is_idle = is_first && world->has_idle};
        each->priority = world->has_priorities ? (int32_t)next_random(&world->random, 3) : 0;
        each->size = each->minimum + (is_first ? POOL_PAGES / 2 : 0);
        join(world, each);
    }
}

/* What a request has just asked of the others is fair, and no more than it lacks. */
static void check_ceilings(world *world, const process *asker, uint64_t since) {
    uint64_t asked = 0, room = world->pool->capacity - world->pool->used;
    EACH(each, world) {
        const elastic *buffer = tenant_find_hold(each->tenant, BUFFER)->elastic;
        if (buffer->ceiling == NO_CEILING || buffer->asked_by != (instant)since)
            continue;
        REQUIRE(each != asker && buffer->ceiling >= each->minimum * PAGE);
        REQUIRE(each->is_idle || each->priority <= asker->priority);
        if (!each->is_idle && each->priority == asker->priority)
            REQUIRE(buffer->ceiling >= (each->minimum + asker->asking - asker->minimum) * PAGE);
        asked += each->is_idle ? 0 : each->size * PAGE - buffer->ceiling;
    }
    REQUIRE(!asked || room + asked < (asker->asking - asker->size) * PAGE + PROCESSES);
}

static uint64_t since_of(const world *world, const process *own) {
    const waiter *each = TAILQ_FIRST(&world->daemon->admission.waiters);
    while (each->claim.group->tenant != own->tenant)
        each = TAILQ_NEXT(each, link);
    return (uint64_t)each->claim.since;
}

static void stop_waiting(world *world, process *own) {
    tell(world, own, (daemon_request){DAEMON_WITHDRAW, .wait_id = own->wait_id});
    fd_close(&own->alarm);
}

/* Then it may wait for that one's turn to end, which here it never does. */
static bool outranks_any(world *world, const process *own) {
    EACH(each, world)
        if (each->priority < own->priority && each->size)
            return true;
    return false;
}

static void grow(world *world, process *own) {
    if (own->alarm < 0) {
        own->wait_id++;
        own->waiting_since = now;
        uint64_t more = own->was_refused ? 1 : 1 + next_random(&world->random, 4);
        own->asking = MIN(own->size + more, own->appetite);
    }
    fd_close(&own->alarm);
    exchange answer = ask(world, own, resize(own, own->asking, own->wait_id), (fd_list){0});
    int status = answer.reply.status;
    REQUIRE(status == 0 || status == -ENOMEM || status == -EINPROGRESS);
    own->size = status == 0 ? own->asking : own->size;
    own->was_refused = status != 0;
    own->acts_at = now + (status == 0 ? 0 : ASK_AGAIN_MILLISECONDS * MILLISECOND);
    if (status != -EINPROGRESS)
        return;
    own->alarm = fd_list_take(&answer.reply_fds);
    check_ceilings(world, own, since_of(world, own));
    if (now - own->waiting_since < TIMEOUT)
        return;
    bool names_deaf = world->has_deaf && strstr(answer.reply.text, "does not answer");
    bool is_behind = strstr(answer.reply.text, "is behind"); /* one whose own wait is checked */
    REQUIRE(names_deaf || is_behind ||
            (outranks_any(world, own) && strstr(answer.reply.text, "in its turn")));
    world->timeouts += names_deaf;
    stop_waiting(world, own);
}

static void shrink_to(world *world, process *own, uint64_t pages) {
    stop_waiting(world, own);
    own->size = MAX(pages, own->minimum);
    tell(world, own, resize(own, own->size, 0));
}

static void answer_ceiling(world *world, process *own) {
    uint64_t shown = slot_of(own)->ceiling;
    if (!shown || own->is_deaf || (shown - 1) / PAGE >= own->size) {
        own->answers_at = 0;
    } else if (!own->answers_at) {
        own->answers_at = now + (instant)next_random(&world->random, LONGEST_DELAY);
    } else if (now >= own->answers_at) {
        shrink_to(world, own, (shown - 1) / PAGE);
        world->shrinks++;
    }
}

/* A group that answers is put to sleep only once it has shrunk. */
static void obey_order(world *world, process *own) {
    daemon_reply next =
        ask(world, own, (daemon_request){.operation = DAEMON_NEXT_ORDER}, (fd_list){0}).reply;
    if (next.order == ORDER_NONE)
        return;
    REQUIRE(next.order == ORDER_SLEEP && own->is_idle && (own->is_deaf || !part_of(own)));
    fd_list ids = {1, {blob_create(&(uint64_t){BUFFER}, sizeof(uint64_t))}, false};
    OK(ask(world, own, (daemon_request){.operation = DAEMON_SLEEP}, ids).reply.status);
    tell(world, own,
         (daemon_request){DAEMON_REPORT, .order = next.order, .order_serial = next.order_serial});
    own->asleep = true;
    world->sleeps++;
}

static void run(world *world, process *own, bool changes) {
    if (changes && !own->is_idle && !own->is_deaf && !next_random(&world->random, 100)) {
        own->appetite = next_random(&world->random, POOL_PAGES + 10);
        shrink_to(world, own, MIN(own->size, own->appetite));
    }
    answer_ceiling(world, own);
    obey_order(world, own);
    bool is_due = now >= own->acts_at || poll(&(struct pollfd){.fd = own->alarm}, 1, 0) > 0;
    if (own->size < own->appetite && is_due)
        grow(world, own);
}

static void simulate(world *world) {
    begin(world);
    for (instant began = now; now < began + CHANGING_TIME + SETTLING_TIME; now += TICK) {
        size_t first = next_random(&world->random, PROCESSES);
        for (size_t i = 0; i < PROCESSES; i++)
            run(world, &world->processes[(first + i) % PROCESSES], now < began + CHANGING_TIME);
    }
}

/* Whoever wants more finds no free page, nothing above a lesser's or an idle group's minimum, and
 * no equal with a part that is larger by two. */
static void check_outcome(world *world) {
    EACH(hungry, world) {
        if (hungry->size >= hungry->appetite)
            continue;
        REQUIRE(world->pool->used == world->pool->capacity);
        EACH(other, world) {
            if (other->is_idle)
                REQUIRE(other->asleep || !other->size);
            else if (other->priority <= hungry->priority && !other->is_deaf)
                REQUIRE(part_of(other) <=
                        (other->priority < hungry->priority ? 0 : part_of(hungry) + 1));
        }
    }
}

static world simulate_all(world kind) {
    world sum = {0};
    for (uint64_t seed = 1; seed <= SEEDS; seed++) {
        world world = kind;
        world.random = seed;
        world.has_priorities = seed % 2;
        simulate(&world);
        check_outcome(&world);
        EACH(each, &world)
            fd_close(&each->alarm);
        rig_stop(world.daemon, true);
        sum.shrinks += world.shrinks;
        sum.sleeps += world.sleeps;
        sum.timeouts += world.timeouts;
    }
    return sum;
}

static void priorities_come_first_and_equals_converge(void **state) {
    (void)state;
    assert_true(simulate_all((world){0}).shrinks > 5 * SEEDS);
}

static void an_idle_group_shrinks_before_it_sleeps(void **state) {
    (void)state;
    assert_true(simulate_all((world){.has_idle = true}).sleeps > SEEDS / 2);
}

static void one_that_does_not_answer_is_named_and_the_rest_share_what_is_left(void **state) {
    (void)state;
    assert_true(simulate_all((world){.has_deaf = true}).timeouts > SEEDS);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(priorities_come_first_and_equals_converge),
        cmocka_unit_test(an_idle_group_shrinks_before_it_sleeps),
        cmocka_unit_test(one_that_does_not_answer_is_named_and_the_rest_share_what_is_left),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
