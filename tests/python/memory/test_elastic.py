"""What elastic buffers must do on every device: a part of the conformance suite."""

import ctypes
import errno
import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest

import carpool
from devices import DOUBLED, POOL, Ordinary, free_on_card, in_child, opencl_queue, queue_fill
from support import KIB, MIB, command, eventually, fd_count, listing, noise, row_of, used

PAGE = 2 * MIB


def messages():
    library = ctypes.CDLL("libcarpool.so.1")
    return library.carpool_private_message_count()


def physical(device):
    """The bytes that this process's elastic buffers really have, give or take a constant."""
    if device.is_card:
        return -free_on_card(device)
    paths = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
    own = [each for each in paths if os.path.exists(each) and "carpool " in os.readlink(each)]
    return sum(os.stat(each).st_blocks * 512 for each in own) // MIB * MIB


@in_child
def test_only_committed_pages_are_charged_and_have_memory(device):
    kv = carpool.Group("model").elastic(4 * POOL + 5, device, tag="kv")
    assert (kv.size, kv.page_size, kv.committed, kv.wanted) == (4 * POOL + 5, PAGE, 0, 0)
    assert isinstance(kv, carpool.Buffer) and kv.device == device and used(device) == 0
    before = physical(device)
    assert not any(kv.read(3 * POOL, 2 * PAGE)) and physical(device) == before
    kv.commit(PAGE + 1, PAGE)
    kv.commit([(4 * POOL, 5), (40 * PAGE, 2 * PAGE), (41 * PAGE, 2 * PAGE), (9 * PAGE, 0)])
    assert kv.committed == used(device) == 6 * PAGE
    is_exact = device.is_double or not device.is_card  # a real driver takes some for itself
    assert physical(device) == before + 6 * PAGE or not is_exact
    kv.write(noise(2 * PAGE), PAGE)
    kv.write(b"last!", 4 * POOL)
    kv.commit(0, 4 * PAGE)
    assert kv.read(0, 4 * PAGE) == bytes(PAGE) + noise(2 * PAGE) + bytes(PAGE)
    kv.decommit(np.array([[0, 2 * PAGE], [40 * PAGE, 20 * PAGE], [4 * POOL, 5]]))
    assert kv.committed == used(device) == 2 * PAGE
    assert physical(device) == before + 2 * PAGE or not is_exact
    assert kv.read(0, 3 * PAGE) == bytes(2 * PAGE) + noise(2 * PAGE)[PAGE:]
    kv.commit([(PAGE, PAGE), (4 * POOL, 1)])
    assert not any(kv.read(PAGE, PAGE) + kv.read(4 * POOL))
    objects = device.objects()
    kv.close()
    assert used(device) == 0 and (device.objects() == objects - 6 or not device.is_double)


@in_child
def test_random_commits_decommits_and_sleeps_match_a_model(device):
    generator, group = random.Random(2), carpool.Group("model")
    page = 2 * PAGE if device.is_card else 12 * KIB
    count = 12 if device.is_card else 300
    kv, model = group.elastic(count * page, device, page_size=page), {}

    def some_ranges():
        firsts = [generator.randrange(count) for _ in range(generator.randrange(4))]
        return [range(each, min(count, each + generator.randrange(count // 3))) for each in firsts]

    def decommit():
        chosen = some_ranges()
        kv.decommit([(each.start * page, len(each) * page) for each in chosen])
        for index in set().union(*chosen):
            model.pop(index, None)

    for step in range(1, 40):
        chosen = some_ranges()
        kv.commit([(each.start * page, len(each) * page) for each in chosen])
        for index in set().union(*chosen) - set(model):
            assert kv.read(index * page + page - 8, 8) == bytes(8)
            model[index] = (step * count + index).to_bytes(8)
            kv.write(model[index], index * page + page - 8)
        decommit()
        if step % 4 == 0:
            group.sleep()
            decommit()
            assert used(device) == 0 and group.wake() == []
        assert kv.committed == used(device) == len(model) * page
        ends = [kv.read(index * page + page - 8, 8) for index in range(count)]
        assert ends == [model.get(index, bytes(8)) for index in range(count)]


@in_child
def test_a_commit_is_all_or_nothing_within_the_pool_and_a_quota(device):
    kv = carpool.elastic(2 * POOL, device)
    kv.commit(0, POOL - PAGE)
    with pytest.raises(MemoryError, match=f"cannot commit 4 MiB more on {device}: 2 MiB free of"):
        kv.commit([(POOL, 1), (POOL + 4 * PAGE, 1)])
    assert kv.committed == used(device) == POOL - PAGE
    with pytest.raises(OSError, match="not committed") as refusal:
        kv.write(b"ab", POOL - PAGE - 1)
    assert refusal.value.errno == errno.EFAULT and not any(kv.read(POOL - PAGE - 1, 2))
    kv.decommit(PAGE, POOL)
    command("set", str(os.getpid()), "--memory", f"{device}=6M")
    # Until the daemon has taken the slack back, it can be committed past the quota.
    eventually(lambda: not any(each["spare"] for each in listing("devices")))
    kv.commit(0, 3 * PAGE)
    with pytest.raises(MemoryError, match="the job's quota of 6 MiB"):
        kv.commit(0, 4 * PAGE)
    assert kv.committed == 3 * PAGE


@in_child
def test_a_minimum_is_charged_while_awake_and_needs_no_message(device):
    group = carpool.Group("model")
    kv = group.elastic(2 * POOL, device, minimum=9 * PAGE + 1)
    assert (kv.minimum, kv.committed, used(device)) == (10 * PAGE, 0, 10 * PAGE)
    rest = carpool.alloc(POOL - 10 * PAGE, device)
    with pytest.raises(MemoryError, match="cannot have a minimum of 2 MiB"):
        carpool.elastic(POOL, device, minimum=PAGE)
    before = messages()
    kv.commit(POOL, 10 * PAGE)
    kv.decommit(0, 2 * POOL)
    assert messages() == before and used(device) == POOL
    group.sleep()
    other = carpool.alloc(PAGE, device)
    with pytest.raises(MemoryError, match="20 MiB is needed"):
        group.wake()
    with pytest.raises(MemoryError, match="the pool has only 64 MiB"):
        kv.set_minimum(POOL + PAGE)
    kv.set_minimum(9 * PAGE)
    group.wake()
    assert used(device) == POOL == 9 * PAGE + rest.size + other.size


@in_child
def test_a_few_pages_come_and_go_without_a_message_and_the_slack_is_given_back(device):
    kv = carpool.elastic(POOL, device)
    kv.commit(0, 8 * PAGE)
    before = messages()
    for first in range(8, 14):
        kv.commit(first * PAGE, 3 * PAGE)
        kv.decommit(5 * PAGE, POOL - 5 * PAGE)
        kv.commit(5 * PAGE, 3 * PAGE)
    assert messages() == before
    assert carpool.alloc(POOL - 8 * PAGE, device).size + kv.committed == POOL


@in_child
def test_a_sleep_saves_only_what_is_committed(device):
    group = carpool.Group("model")
    kinds = {each: group.elastic(POOL, device, on_sleep=each) for each in ("save", "constant")}
    kinds["discard"] = group.elastic(POOL, device, on_sleep="discard")
    for kv in kinds.values():
        kv.commit([(0, PAGE), (7 * PAGE, 2 * PAGE)])
        kv.write(noise(2 * PAGE), 7 * PAGE)
    host = used()
    group.sleep()
    assert used(device) == 0 and kinds["save"].asleep and kinds["save"].committed == 3 * PAGE
    if device.is_card:
        assert used() == host + 6 * PAGE
    else:
        paths = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
        folder = os.environ["CARPOOL_SPILL_DIR"]
        spills = [each for each in paths if os.path.realpath(each).startswith(f"{folder}/")]
        assert [os.stat(each).st_size for each in spills] == [3 * PAGE] * 2
    with pytest.raises(OSError, match="asleep"):
        kinds["save"].commit(PAGE, PAGE)
    assert group.wake() == [kinds["discard"]] and used(device) == 9 * PAGE
    assert not any(kinds["discard"].read(7 * PAGE, 2 * PAGE))
    kinds["discard"].write(b"still committed", 8 * PAGE)
    for kv in kinds["save"], kinds["constant"]:
        kv.commit(3 * PAGE, PAGE)
        kv.write(b"new", 3 * PAGE)
    group.sleep()
    group.wake()
    for kv in kinds["save"], kinds["constant"]:
        assert kv.read(7 * PAGE, 2 * PAGE) == noise(2 * PAGE) and kv.read(3 * PAGE, 3) == b"new"


class Part:
    """For queue_fill()."""

    def __init__(self, buffer, offset, size):
        self._buffer, self._offset, self.size = buffer, offset, size

    def device_address(self, device):
        return self._buffer.device_address(device) + self._offset

    def cl_mem(self, queue):
        return self._buffer.cl_mem(queue).get_sub_region(self._offset, self.size)


@in_child
def test_commit_and_decommit_wait_for_the_work_that_is_queued(device):
    kv = carpool.elastic(4 * PAGE, device)
    kv.commit(0, 2 * PAGE)
    wait = queue_fill(device, Part(kv, PAGE, 4096), 7)
    kv.decommit(PAGE, PAGE)
    kv.commit(PAGE, PAGE)
    wait()
    assert not any(kv.read(PAGE, 4096))


@pytest.mark.kinds("opencl", *DOUBLED)
@in_child
def test_the_device_reads_zeros_where_nothing_is_committed(device):
    group = carpool.Group("model")
    kv = group.elastic(4 * PAGE, device)
    kv.commit(PAGE, 2 * PAGE)
    kv.write(noise(2 * PAGE), PAGE)
    kv.decommit(2 * PAGE, PAGE)
    group.sleep()
    kv.decommit(0, PAGE)
    group.wake()
    expected = bytes(PAGE) + noise(2 * PAGE)[:PAGE] + bytes(2 * PAGE)
    if device.is_card:
        assert Ordinary(device, kv.size, kv.address).read() == expected
        return
    import pyopencl

    queue, _ = opencl_queue()
    text = "kernel void copy(global ulong *a, global ulong *b) { size_t i = get_global_id(0); "
    copy = pyopencl.Program(queue.context, text + "a[i] = b[i]; }").build().copy
    result = carpool.alloc(kv.size, device)
    copy(queue, (kv.size // 8,), None, result.cl_mem(queue), kv.cl_mem(queue)).wait()
    assert result.read() == expected


@pytest.mark.kinds("host", "cuda")
@in_child
def test_a_tensor_keeps_its_addresses_while_pages_come_and_go(device, place):
    import torch

    kv = carpool.elastic(POOL, device)
    rows = torch.from_dlpack(kv).view(torch.int32).view(POOL // PAGE, -1)
    kv.commit(3 * PAGE, PAGE)
    rows[3] = 5
    assert rows[:, 9].tolist() == [5 * (index == 3) for index in range(POOL // PAGE)]
    kv.decommit(3 * PAGE, PAGE)
    kv.commit(4 * PAGE, PAGE)
    kv.close()
    rows[4] = 6
    assert rows[3:5, 9].tolist() == [0, 6] and used(device) == PAGE
    del rows
    assert used(device) == 0


@pytest.mark.parametrize("how", ["crash", "replace"])
def test_it_outlives_the_daemon(device, daemon, spawn, how):
    child = spawn()
    child("groups = [carpool.Group(name) for name in 'ab']")
    child(f"a, b = (each.elastic({POOL}, '{device}', minimum={3 * PAGE}) for each in groups)")
    child(f"for kv in a, b: kv.commit({PAGE}, {5 * PAGE}); kv.write(b'kept', {5 * PAGE})")
    child("groups[1].sleep()")
    daemon.crash() if how == "crash" else daemon.replace(*device.pools, how=signal.SIGKILL)
    child(f"a.commit({10 * PAGE}, {10 * PAGE}); a.decommit({PAGE}, {PAGE}); groups[1].wake()")
    observer = spawn()
    observer("from support import used")
    eventually(lambda: observer("used(device)", device=device) == 19 * PAGE)
    assert child(f"[kv.read({5 * PAGE}, 4) for kv in (a, b)]") == [b"kept"] * 2
    sizes = [(each["committed"], each["minimum"]) for each in row_of(child)["groups"]]
    assert sorted(each for each in sizes if any(each)) == [
        (5 * PAGE, 3 * PAGE),
        (14 * PAGE, 3 * PAGE),
    ]
    child.kill()
    eventually(lambda: observer("used(device)") == 0)


@pytest.mark.kinds("cuda")
def test_idle_groups_sleep_when_other_memory_fills_the_card(device, spawn):
    if not device.is_double:
        pytest.skip("it would fill a real card")
    idle, grower = spawn(), spawn()
    idle(f"with carpool.turn(): held = carpool.alloc({10 * PAGE}, device)", device=device)
    grower(f"import devices; kv = carpool.elastic({POOL}, device)", device=device)
    grower(f"devices.Ordinary(device, devices.free_on_card(device) - {2 * PAGE}) and None")
    with pytest.raises(MemoryError, match="other memory fills the card"):
        grower(f"kv.commit(0, {6 * PAGE})")
    assert grower("kv.committed, any(kv.read())") == (0, False)
    grower(f"with carpool.turn(): kv.commit(0, {6 * PAGE})")
    assert idle("held.asleep")


def test_bad_arguments_change_nothing():
    kv = carpool.elastic(10 * PAGE)
    kv.commit(0, 2 * PAGE)
    for call, error, cause in [
        (lambda: kv.commit(9 * PAGE, PAGE + 1), ValueError, "do not fit"),
        (lambda: kv.commit([(4 * PAGE, 1), (-1, 2)]), ValueError, "-1"),
        (lambda: kv.commit(0, 1, room="all"), ValueError, "room must be"),
        (lambda: kv.commit(PAGE), TypeError, "an offset and a size"),
        (lambda: kv.decommit([(0, PAGE), (PAGE, 100)]), ValueError, "not whole pages of 2097152"),
        (lambda: kv.decommit(1, PAGE - 1), ValueError, "not whole pages"),
        (lambda: kv.set_minimum(11 * PAGE), ValueError, "more than the buffer's 20 MiB"),
        (lambda: carpool.elastic(PAGE, minimum=3 * PAGE), ValueError, "more than the buffer's"),
        (lambda: carpool.elastic(PAGE, page_size=1000), ValueError, "a multiple of"),
        (lambda: carpool.elastic(2**45, page_size=64 * KIB), ValueError, "at most 16777216 pages"),
        (lambda: carpool.elastic(2**62), MemoryError, "the largest has 64 TiB"),
    ]:
        with pytest.raises(error, match=cause):
            call()
    assert kv.committed == used() == 2 * PAGE


@pytest.mark.kinds("cuda")
@in_child
def test_host_pages_cannot_be_pinned_for_a_card(device):
    with pytest.raises(OSError, match="pages come and go"):
        carpool.elastic(PAGE).device_address(device)


def test_a_write_to_a_page_that_is_not_committed_is_a_fault(spawn):
    child = spawn()
    child("import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))")
    with pytest.raises(EOFError):
        child(f"np.from_dlpack(carpool.elastic({PAGE}))[5] = 1")
    assert child.process.wait() == -signal.SIGSEGV


def test_35000_pages_take_no_fds_and_too_many_runs_are_refused(spawn, daemon):
    child, page = spawn(), os.sysconf("SC_PAGE_SIZE")
    child("kv = carpool.elastic(2**17 * page, page_size=page); kv.commit(0, page)", page=page)
    before = fd_count(child.pid), fd_count(daemon.pid)
    child("kv.commit([(index * page, page) for index in range(35_000)])")
    assert (fd_count(child.pid), fd_count(daemon.pid)) <= before
    child("import mmap; others, runs = [], [(i * page, 1) for i in range(35_001, 2**17, 2)]")
    has_usual_limit = int(Path("/proc/sys/vm/max_map_count").read_text()) < 2**16 + 2**14
    for _ in range(2 * has_usual_limit):  # a run takes two mappings, so their parity matters
        child("others.append(mmap.mmap(-1, 1))")
        with pytest.raises(MemoryError, match="too many separate runs"):
            child("kv.commit(runs)")
    assert child("kv.committed") == used() == 35_000 * page
    child("kv.decommit(0, kv.size); kv.commit(0, 9 * page)")


@pytest.mark.parametrize("limit", [100_000, POOL])
def test_a_limit_on_the_size_of_files_is_an_error_and_no_signal(spawn, limit):
    child = spawn(("prlimit", f"--fsize={limit}"))
    child("signal.signal(signal.SIGXFSZ, signal.SIG_DFL)")
    with pytest.raises(OSError, match="ulimit -f"):
        child(f"carpool.elastic({2 * POOL})")


def test_a_forked_child_has_none_of_it(spawn):
    child = spawn()
    child(f"kv = carpool.elastic({POOL}); kv.commit(0, {PAGE}); kv.write(b'parent')")
    child(
        "if not (pid := os.fork()):\n"
        "    try: kv.commit(0, 1)\n"
        "    except ValueError as error: refused = 'parent' in str(error)\n"
        f"    kv.close(); own = carpool.elastic({POOL}); own.commit(0, 1)\n"
        "    os._exit(0 if refused and own.committed == own.page_size else 1)"
    )
    assert child("os.waitpid(pid, 0)[1], kv.read(0, 6), kv.committed") == (0, b"parent", PAGE)
