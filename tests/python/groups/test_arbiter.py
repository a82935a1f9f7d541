"""Who gets the room that elastic buffers compete for. The pool has 32 pages."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import carpool
from support import MIB, command, eventually, row_of, used
from watching import Metrics, plain_frame

PAGE, PAGES = 2 * MIB, 32

HOLDER = """
import threading
group, lock = carpool.Group(name, priority), threading.Lock()
if turns:
    turn = group.turn().__enter__()
weights = group.alloc(fixed * PAGE) if fixed else None
kv = group.elastic(64 * PAGE, minimum=minimum * PAGE)

def grow(pages, **options):
    kv.commit(0, kv.committed + pages * PAGE, **options)

def fill():
    try:
        while True:
            grow(1)
    except MemoryError:
        return kv.committed // PAGE

def answer():
    while True:
        wanted = kv.wait_until_wanted()
        kv.decommit(kv.committed - wanted, wanted)

if answers:
    kv.wanted
    threading.Thread(target=answer, daemon=True).start()
"""


@pytest.fixture(autouse=True)
def small_pool(restart):
    restart("--pool", f"host={PAGES * PAGE}")


@pytest.fixture
def holder(spawn):
    def start(name, priority=0, minimum=0, fixed=0, answers=True, turns=False):
        child = spawn()
        child("", name=name, priority=priority, minimum=minimum, fixed=fixed)
        child(HOLDER, answers=answers, turns=turns, PAGE=PAGE)
        return child

    return start


@pytest.fixture
def own():
    """A turn of the default group would let it be put to sleep in every later test."""
    with carpool.Group("test") as group:
        yield group


def pages(*children):
    return [child("kv.committed") // PAGE for child in children]


def test_equals_converge_on_equal_parts_above_their_minimums(holder):
    a = holder("a", minimum=2)
    assert a("fill()") == PAGES
    b = holder("b")
    assert b("fill()") == 15 and a("fill()") == 17
    c = holder("c")
    c("grow(10)")
    assert pages(a, b, c) == [12, 10, 10]
    assert [each("fill()") for each in (a, b, c)] == [12, 10, 10]


def test_a_larger_priority_takes_all_but_the_minimums_and_the_least_gives_first(holder):
    low, lowest, high = holder("low", 0, minimum=3), holder("lowest", -1, 1), holder("high", 5)
    low("grow(16)"), lowest("grow(16)")
    high("grow(10)")
    assert pages(low, lowest) == [16, 6]
    assert high("fill()") == PAGES - 4 and pages(low, lowest) == [3, 1]
    assert low("fill()") == 3 and high("kv.wanted") == 0


def test_holders_shrink_before_an_idle_group_sleeps(own, holder):
    idle, cache = holder("idle", fixed=8, turns=True), holder("cache", minimum=4)
    idle("turn.__exit__()")
    cache("grow(24)")
    with own.turn(30), own.alloc(20 * PAGE):
        assert pages(cache) == [4] and not idle("weights.asleep")
        with own.alloc(8 * PAGE):
            assert pages(cache) == [4] and idle("weights.asleep")


def test_nobody_shrinks_for_room_that_a_sleep_must_make_anyway(own, holder):
    idle, cache = holder("idle", fixed=20, turns=True), holder("cache")
    idle("grow(4); turn.__exit__()")
    cache("grow(8)")
    with own.turn(30), own.alloc(16 * PAGE):
        assert idle("weights.asleep") and pages(idle, cache) == [0, 8]


def test_an_idle_equal_gives_all_and_room_limits_what_others_must_do(holder):
    idle, busy = holder("idle", fixed=8, minimum=2, turns=True), holder("busy", turns=True)
    idle("grow(20); turn.__exit__()")
    with pytest.raises(MemoryError, match="10 MiB is needed"):
        busy("grow(5, room='free')")
    busy("grow(22, room='shrink')")
    with pytest.raises(MemoryError, match="0 B free"):
        busy("grow(1, room='shrink')")
    assert pages(idle) == [2] and not idle("weights.asleep")
    assert busy("fill()") == PAGES and idle("weights.asleep")


def test_growth_ends_no_equals_turn_but_a_minimum_does(holder):
    first, second = holder("first", fixed=20, turns=True), holder("second", turns=True)
    assert second("fill()") == 12 and not first("turn.wanted")
    second.begin("kv.set_minimum(13 * PAGE)")
    eventually(lambda: first("turn.wanted"))
    first("turn.__exit__()")
    second.finish()
    assert first("weights.asleep")


@pytest.mark.parametrize("how", ["stopped", "deaf"])
def test_one_that_does_not_answer_is_named_and_delays_others_until_their_timeout(own, holder, how):
    silent = holder("silent", answers=how == "stopped")
    silent("fill()")
    if how == "stopped":
        silent.stop()
    kv, named = (
        own.elastic(PAGES * PAGE),
        rf'pid {silent.pid}, group "silent"\) does not answer',
    )
    with own.turn(timeout=1.3), pytest.raises(TimeoutError, match=named):
        kv.commit(0, PAGE)
    eventually(lambda: row_of(silent)["groups"][0]["wanted"] == 0)
    silent.kill()
    kv.commit(0, PAGES * PAGE)


def test_others_make_the_room_that_a_silent_holder_does_not(own, holder):
    silent, idle = holder("silent", -1), holder("idle", fixed=8, turns=True)
    idle("turn.__exit__()")
    silent("fill()")
    silent.stop()
    with own.turn(30), own.alloc(4 * PAGE):
        assert idle("weights.asleep")


def test_a_commit_does_not_queue_behind_one_that_waits_for_its_turn(holder):
    stopped, busy = holder("stopped"), holder("busy", fixed=16, turns=True)
    stopped("grow(1); kv.decommit(0, PAGE)")  # which leaves slack to ask for
    stopped.stop()
    waiter = holder("waiter", turns=True)
    waiter.begin("group.alloc(20 * PAGE).size")
    eventually(lambda: busy("turn.wanted"))
    busy("grow(1, timeout=5); turn.__exit__()")
    assert waiter.finish() == 20 * PAGE


def test_nobody_shrinks_for_one_that_must_wait_for_a_higher_prioritys_turn(own, holder):
    urgent, cache = holder("urgent", 5, fixed=24, turns=True), holder("cache")
    cache("grow(8)")
    with own.turn(0.5), pytest.raises(TimeoutError, match=r'"urgent"\) is in its turn'):
        own.alloc(16 * PAGE)
    assert pages(cache, urgent) == [8, 0]


@pytest.mark.kinds("opencl")
def test_a_request_to_shrink_in_one_pool_does_not_stop_growth_in_another(device, restart, holder):
    restart(*device.pools, "--pool", f"host={PAGES * PAGE}")
    slow, rival = holder("slow", answers=False), holder("rival")
    slow("fill(); other = group.elastic(PAGE, 'opencl:0')")
    rival.begin("grow(4, timeout=60)")
    assert slow("kv.wait_until_wanted(30), other.commit(0, 1)") == (4 * PAGE, None)


def test_closing_ends_a_wait_and_frees_the_pages():
    kv = carpool.elastic(PAGES * PAGE)
    kv.commit(0, kv.size)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(kv.wait_until_wanted, 20)
        eventually(waiting.running)
        time.sleep(0.1)
        kv.close()
        assert waiting.result(10) == 0 and used() == 0


def test_a_process_does_not_wait_long_for_itself():
    own = carpool.Group("own").elastic(PAGES * PAGE)
    own.commit(0, own.size)
    assert own.wanted == 0
    with pytest.raises(MemoryError, match='group "own"'):
        carpool.alloc(PAGE)


def test_a_request_that_polls_stands_and_keeps_the_room_that_is_made(holder):
    slow, poller = holder("slow", answers=False), holder("poller")
    slow("fill()")
    with pytest.raises(TimeoutError, match="slow"):
        poller("grow(4, timeout=0)")
    assert slow("kv.wanted") == 4 * PAGE
    slow("kv.decommit(30 * PAGE, 2 * PAGE)")
    assert slow("kv.wanted") == 2 * PAGE
    with pytest.raises(MemoryError, match=r'"poller"\) is waiting for that room'):
        slow("grow(1)")
    slow("kv.decommit(28 * PAGE, 2 * PAGE)")
    poller("grow(4, timeout=0)")
    with pytest.raises(TimeoutError):
        poller("grow(4, timeout=0)")
    eventually(lambda: slow("kv.wanted") == 0)
    assert row_of(poller)["groups"][0]["state"] == "idle"


def test_a_request_to_shrink_outlives_the_daemon(holder, daemon):
    slow, rival = holder("slow", answers=False), holder("rival")
    slow("fill()")
    rival.begin("grow(4, timeout=60)")
    assert slow("kv.wait_until_wanted(30)") == 4 * PAGE
    daemon.crash()
    time.sleep(0.1)
    eventually(lambda: slow("kv.wanted") == 4 * PAGE)
    slow("kv.decommit(0, 4 * PAGE)")
    rival.finish()
    assert used() == PAGES * PAGE


def test_ps_top_and_the_metrics_show_committed_minimum_and_wanted(daemon, holder):
    metrics = Metrics(daemon, "--pool", f"host={PAGES * PAGE}")
    slow, rival = holder("slow", minimum=3, answers=False), holder("rival")
    slow("fill()")
    rival.begin("grow(5, timeout=60)")
    expected = {"committed": 64 * MIB, "minimum": 6 * MIB, "wanted": 10 * MIB}
    eventually(lambda: row_of(slow)["groups"][0].items() >= expected.items())
    for text in command("ps"), plain_frame(160):
        assert re.search("COMMITTED +MINIMUM +WANTED", text)
        assert re.search("slow .* 64 MiB +6 MiB +10 MiB", text)
    for name, size in expected.items():
        metrics.reaches([size], f"group_{name}_bytes", pid=slow.pid)
