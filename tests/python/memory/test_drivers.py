"""What takes a double of a driver: failing calls, hidden cards, and other releases."""

import itertools
import signal
import struct
import time
import types

import pytest

import carpool
from devices import DOUBLED, Device, enter, free_on_card, in_child, queue_fill, set_fuse
from raw_client import ALLOC, ATTACHMENT, DECLARE, FETCH, HELLO, RawClient
from support import MIB, command, eventually, fd_count, listing, noise, used

pytestmark = [pytest.mark.slow, pytest.mark.kinds(*DOUBLED)]
VISIBLE = {"cuda": "CUDA", "hip": "HIP", "ascend": "ASCEND_RT"}


def fail_each_call(action, after_failure):
    """Fails the n-th driver call for every n, in this process or the daemon. Yields after each
    success."""
    failures = 0
    for n in itertools.count(1):
        set_fuse(n)
        try:
            result = action()
        except OSError as error:
            assert set_fuse(0) == 0 and " error " in str(error)
            failures += 1
            after_failure()
            continue
        unused = set_fuse(0)
        yield result
        if unused:
            assert failures
            return


@in_child
def test_a_wake_that_fails_at_any_call_leaves_everything_asleep(device):
    sizes = [100, 2 * MIB, 4 * MIB]
    memories = [carpool.alloc(size, device) for size in sizes]
    for memory in memories:
        memory.write(noise(memory.size))
    memories.append(carpool.publish("w", {"a": noise(6 * MIB)}, device))
    cache = carpool.alloc(2 * MIB, device, on_sleep="discard")

    def sleep_and_evict():
        carpool.sleep()
        carpool.alloc(64 * MIB, device).close()
        carpool.sleep()

    def nothing_changed():
        assert all(memory.asleep for memory in [*memories, cache])
        assert used(device) in (0, 6 * MIB)  # the segment may be back, until its room is needed
        assert device.objects() == objects
        sleep_and_evict()

    sleep_and_evict()
    objects = device.objects()
    for lost in fail_each_call(carpool.wake, nothing_changed):
        assert lost == [cache]
        assert all(memory.read() == noise(memory.size) for memory in memories)
        sleep_and_evict()


@in_child
def test_a_sleep_that_fails_at_any_call_leaves_everything_awake(device):
    memories = [carpool.alloc(2 * MIB, device, on_sleep=how) for how in ("save", "discard", "save")]
    for memory in memories:
        memory.write(noise(memory.size))
    memories.append(carpool.publish("w", {"a": noise(MIB)}, device))

    def nothing_changed():
        assert all(memory.read() == noise(memory.size) for memory in memories)

    for _ in fail_each_call(carpool.sleep, nothing_changed):
        assert carpool.wake() == [memories[1]]
        memories[1].write(noise(2 * MIB))
        nothing_changed()


def pinnings_and_waits(device, action):
    counters = device.driver().double_pinnings, device.driver().double_waits
    before = [count() for count in counters]
    action()
    return [count() - then for count, then in zip(counters, before, strict=True)]


def sleep_with_many_extents(device):
    buffers, files = [carpool.alloc(2 * MIB, device) for _ in range(150)], fd_count()
    for pinnings in 150, 0:
        for index, buffer in enumerate(buffers):
            buffer.write(noise(99, index + pinnings), MIB)
        assert pinnings_and_waits(device, carpool.sleep) == [pinnings, 1]
        assert pinnings_and_waits(device, carpool.wake) == [0, 1]
        assert all(each.read(MIB, 99) == noise(99, i + pinnings) for i, each in enumerate(buffers))
    assert fd_count() == files


def test_a_later_sleep_of_many_extents_pins_nothing_and_waits_once(device, spawn, restart):
    restart("--pool", "host=1G", "--pool", f"{device}=300M")
    spawn()("import test_drivers; test_drivers.sleep_with_many_extents(device)", device=device)


@in_child
def test_a_segment_comes_back_in_one_copy_from_pinned_memory(device):
    holders = [carpool.publish("w", {"a": noise(40 * MIB)}, device)]
    holders.append(carpool.open("w", group=(other := carpool.Group("other"))))
    for group, holder in zip([carpool, other], holders, strict=True):
        carpool.sleep()
        other.sleep()
        carpool.alloc(64 * MIB, device).close()
        counts = pinnings_and_waits(device, group.wake)
        assert counts == [0, 1] or device.kind != "cuda"  # the others cannot pin a sealed copy
        assert holder.read() == noise(40 * MIB)


@in_child
def test_taking_memory_that_fails_at_any_call_leaves_nothing(device, folder):
    (folder / "file").write_bytes(noise(9 * MIB))
    free = free_on_card(device)

    def nothing_left():
        carpool.sleep()  # which gives back the spares
        assert (used(device), device.objects(), carpool.segments()) == (0, 0, [])
        assert free_on_card(device) == free

    for size in 10, 4 * MIB:
        for buffer in fail_each_call(lambda size=size: carpool.alloc(size, device), nothing_left):
            assert not any(buffer.read())
            buffer.close()
            nothing_left()
    for segment in fail_each_call(lambda: carpool.load("f", folder / "file", device), nothing_left):
        assert segment.read() == noise(9 * MIB)
        carpool.remove("f")
        segment.close()


@in_child
def test_a_refresh_that_fails_at_any_call_keeps_the_old_version(device):
    worker = carpool.publish("w", {"a": b"1"}, device)

    def is_whole():
        assert worker.read() == str(worker.version % 10).encode()

    carpool.publish("w", {"a": b"2"}, device, replace=True).close()
    for _ in fail_each_call(worker.refresh, is_whole):
        is_whole()
        carpool.publish(
            "w", {"a": b"%d" % ((worker.version + 1) % 10)}, device, replace=True
        ).close()


def test_ordinals_are_the_callers_own(device, spawn):
    variable, second = f"{VISIBLE[device.kind]}_VISIBLE_DEVICES", f"{device.kind}:1"
    spawn()("carpool.publish('w', {'a': b'abc'}, second) and None", second=second)
    for visible, expected in ("1", 0), ("1,0", 0), ("0,1", 1):
        child = spawn(**{variable: visible})
        child("w = carpool.open('w')")
        name = f"{device.kind}:{expected}"
        assert child("w.device, w.__dlpack_device__()[1], w.read()") == (name, expected, b"abc")
        assert child("[d.name for d in carpool.devices() if d.used]") == [name]
    blind = spawn(**{variable: "0"})
    with pytest.raises(OSError, match="does not see the device"):
        blind("carpool.open('w')")
    with pytest.raises(ValueError, match="this process sees 1"):
        blind("carpool.alloc(1, second)", second=second)
    assert blind("carpool.segments()[0].device").startswith(f"{device.kind}-")


@in_child
def test_the_current_device_is_left_alone(device):
    driver = enter(Device(f"{device.kind}:1"))
    free = free_on_card(Device(f"{device.kind}:1"))
    buffer = carpool.alloc(8 * MIB, device)
    carpool.sleep()
    carpool.wake()
    assert free_on_card(device, driver) == free and not buffer.asleep


def test_device_memory_cannot_be_touched_from_the_host(device, spawn):
    child = spawn()
    with pytest.raises(EOFError):
        child("import ctypes; b = carpool.alloc(1, d); ctypes.string_at(b.address, 1)", d=device)
    assert child.process.wait() == -signal.SIGSEGV


def contexts(folder):
    path = folder / "cards" / "contexts"
    return {line.split()[0] for line in path.read_text().splitlines()} if path.exists() else set()


def test_the_default_pool_follows_the_cards_size_whatever_others_hold(device, spawn, restart):
    spawn()("import devices; held = devices.Ordinary(device, 400 << 20)", device=device)
    restart("--pool", f"{device.kind}:1=25%")
    capacities = {row["name"]: row["capacity"] for row in listing("devices")}
    assert (capacities[device], capacities[f"{device.kind}:1"]) == (460 * MIB, 128 * MIB)


def test_a_reserved_pool_of_the_default_size_leaves_room_beside_outsiders(device, spawn, restart):
    outsider = spawn()
    outsider("import devices; held = devices.Ordinary(device, 192 << 20)", device=device)
    restart("--reserve")
    assert {row["name"]: row["capacity"] for row in listing("devices")}[device] == 288 * MIB
    outsider("devices.Ordinary(device, 20 << 20), carpool.alloc(288 << 20, device); None")


@pytest.mark.kinds("cuda")
def test_no_context_is_made_on_a_card_that_nobody_uses(device, spawn, folder):
    assert {"cuda:0", "cuda:1"} < {row["name"] for row in listing("devices")}
    assert contexts(folder) == set()
    spawn()("carpool.alloc(4 << 20, 'cuda:0').write(b'x'); carpool.sleep()")
    assert contexts(folder) == {"cuda:0"}


def test_a_card_that_was_busy_is_not_lost(device, spawn, restart, folder):
    (folder / "cards" / "busy").touch()
    restart(*device.pools)
    listing("devices")
    with pytest.raises(OSError, match=str(device.kind)):
        spawn()("carpool.alloc(1, device).read()", device=device)
    (folder / "cards" / "busy").unlink()
    assert spawn()("carpool.alloc(1, device).read()", device=device) == b"\0"


def test_the_daemon_looks_again_for_a_card_whose_driver_did_not_start(
    device, spawn, restart, folder
):
    restart()
    (folder / "cards").rename(folder / "away")
    assert device not in {row["name"] for row in listing("devices")}
    (folder / "away").rename(folder / "cards")
    eventually(lambda: device in {row["name"] for row in listing("devices")})
    assert spawn()("carpool.alloc(1, device).read()", device=device) == b"\0"


@pytest.mark.kinds("cuda", "hip")
@in_child
def test_a_capable_peer_reaches_the_memory(device):
    buffer = carpool.alloc(2 * MIB, device)
    for value in 3, 4:
        address = types.SimpleNamespace(size=8, device_address=lambda _: buffer.address)
        queue_fill(Device(f"{device.kind}:1"), address, value)  # it is waited for, too
        carpool.sleep()
        carpool.wake()
        assert buffer.read(0, 8) == bytes([value]) * 8


def test_a_wake_begins_while_its_rival_is_still_being_saved(device, spawn, folder):
    children = [spawn(CARPOOL_DOUBLE_SLOW_BUS="1") for _ in range(2)]
    for seed, child in enumerate(children):
        child(
            "with carpool.turn(30): parts = [carpool.alloc(8 << 20, d) for _ in range(8)]", d=device
        )
        child("with carpool.turn(30): [each.write(data) for each in parts]", data=noise(99, seed))
    log = folder / "cards" / "copies"
    log.unlink()
    children[0]("with carpool.turn(30): pass")
    copies = log.read_text().split()
    assert sorted(copies) == ["down"] * 8 + ["up"] * 8
    assert copies[: len(copies) - copies[::-1].index("down")].count("up") >= 4, copies
    for child in children:
        child("with carpool.turn(30): assert all(each.read(0, 99) == data for each in parts)")


def test_a_card_that_outsiders_have_filled_still_gives_turns(device, spawn, restart):
    outsider, child = spawn(), spawn()
    restart("--pool", f"{device}=500M")
    outsider("held = carpool.alloc(400 << 20, device)", device=device)
    outsider.stop()  # so that the next daemon never hears of that
    restart("--pool", f"{device}=500M")
    child("groups, parts = [carpool.Group(name) for name in 'ab'], []")
    child("for g in groups:\n with g.turn(30): parts.append(g.alloc(80 << 20, d))", d=device)
    assert child("[part.asleep for part in parts]") == [True, False]
    with pytest.raises(MemoryError, match="other memory fills the card"):
        child("carpool.alloc(80 << 20, d)")
    assert "cannot reserve" in command(
        "daemon",
        "--reserve",
        "--pool",
        f"{device}=500M",
        status=1,
        env=child("dict(os.environ, CARPOOL_SOCKET=os.environ['CARPOOL_SOCKET'] + '2')"),
    )


def test_a_forked_child_is_told_that_the_driver_is_gone(device, spawn):
    child = spawn()
    child("buffer = carpool.alloc(4, device); buffer.write(b'mine')", device=device)
    child(
        """
if os.fork() == 0:
    buffer.close()
    try:
        carpool.alloc(1, device)
    except OSError:
        os._exit(carpool.alloc(7).size)
    os._exit(1)
"""
    )
    assert child("os.waitstatus_to_exitcode(os.wait()[1]), buffer.read()") == (7, b"mine")


@pytest.mark.kinds("cuda")
def test_a_driver_that_wants_a_context_for_everything_gets_one(device, spawn, restart, monkeypatch):
    monkeypatch.setenv("CARPOOL_DOUBLE_STRICT", "1")
    restart(*device.pools)
    child = spawn()
    child("carpool.alloc(4 << 20, device).close(); carpool.sleep()", device=device)
    assert child("device.objects()") == 0


@pytest.mark.kinds("hip")
def test_older_releases_of_hip(device, spawn):
    older = spawn(CARPOOL_DOUBLE_HIP_VERSION="60342131")
    assert older("carpool.alloc(3, device).read()", device=device) == bytes(3)
    with pytest.raises(OSError, match=r"HIP 5\.2 is too old"):
        spawn(CARPOOL_DOUBLE_HIP_VERSION="50221153")("carpool.alloc(3, device)", device=device)


@pytest.mark.kinds("cuda")
def test_the_allocator_for_pytorch(device, spawn):
    """Its entry points, called as PyTorch does: there are many, and each has its own options."""
    child = spawn()
    child(
        """
import ctypes
from carpool import _native
group, library = carpool.Group("torch"), ctypes.CDLL(_native.__file__)
slots = [_native.allocator_bind((group._handle, device, f"t{i}", 1), 0) for i in range(20)]
allocate, free = library.carpool_torch_alloc_13, library.carpool_torch_free
allocate.restype = ctypes.c_void_p
allocate.argtypes = [ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p]
free.argtypes = [ctypes.c_void_p, *allocate.argtypes]
address = allocate(20 << 20, 0, None)
group.sleep()
""",
        device=device,
    )
    assert child("[(each.tag, each.size) for each in group.wake()]") == [("t19", 20 * MIB)]
    assert child("allocate(60 << 20, 0, None), allocate(1, 1, None)") == (None, None)
    assert "another device" in child("_native.allocator_refusal(19)")
    child("free(address, 20 << 20, 0, None)")
    assert child("allocate(60 << 20, 0, None)")


@pytest.mark.kinds("host")
def test_a_missing_driver_is_a_line_with_the_reason(device, spawn):
    problems = {row["name"]: row["problem"] for row in listing("devices")}
    assert problems["host"] is None and "no OpenCL platform" in problems["opencl"]
    assert "libascendcl.so is not installed" in command("devices")
    with pytest.raises(ValueError, match=r"libascendcl\.so is not installed"):
        carpool.alloc(1, "ascend:0")


@pytest.mark.kinds("opencl")
def test_the_daemon_itself_never_loads_opencl(device, spawn, daemon):
    spawn()("carpool.alloc(1, device).close()", device=device)
    with open(f"/proc/{daemon.pid}/maps") as maps:
        assert "OpenCL" not in maps.read()


@pytest.mark.kinds("opencl")
@in_child
def test_a_cl_mem_outlives_sleep_and_its_buffer(device):
    import numpy as np
    import pyopencl

    from devices import opencl_queue

    queue, fill = opencl_queue()
    neighbour, buffer = carpool.alloc(1, device), carpool.alloc(4096, device)
    memory, view = buffer.cl_mem(queue), np.from_dlpack(buffer)
    carpool.sleep()
    carpool.wake()
    fill(queue, (1,), None, memory, np.uint8(6), np.uint32(4096)).wait()
    assert (view == 6).all()
    del view
    buffer.close()
    carpool.alloc(4096, device).write(bytes([1]) * 4096)
    out = np.empty(4096, np.uint8)
    pyopencl.enqueue_copy(queue, out, memory)
    assert (out == 6).all()
    neighbour.close()
    memory.release()
    eventually(lambda: used(device) == 0)


@pytest.mark.kinds("cuda")
def test_a_group_on_two_cards_is_not_starved(device, spawn, restart):
    restart("--pool", "cuda:0=10M", "--pool", "cuda:1=10M")
    wide, *narrow = spawn(), spawn(), spawn()
    wide("with carpool.turn(): held = [carpool.alloc(8 << 20, f'cuda:{i}') for i in (0, 1)]")
    for index, child in enumerate(narrow):
        child("with carpool.turn(): held = carpool.alloc(8 << 20, f'cuda:{i}')", i=index)
    for child in narrow:
        child.begin("while True:\n with carpool.turn(): time.sleep(1.4)")
        time.sleep(0.7)
    wide("with carpool.turn(20): assert not held[1].asleep")


@pytest.mark.kinds("cuda")
def test_an_attachment_from_an_earlier_daemon_still_takes_turns(device, spawn, restart):
    holder, rival = spawn(), spawn()
    holder("with carpool.turn(): w = carpool.publish('w', {'a': x}, 'cuda')", x=noise(40 * MIB))
    restart(*device.pools)
    holder("carpool.devices()")
    rival("with carpool.turn(20): held = carpool.alloc(40 << 20, 'cuda')")
    holder("with carpool.turn(20): assert w.read() == x")


@pytest.mark.kinds("cuda")
def test_declaring_anothers_extent_gives_nothing(device, spawn):
    owner, client = spawn(), RawClient()
    owner("w = carpool.publish('w', {'a': b'secret'}, 'cuda')")
    client.call(HELLO)
    client.send(ALLOC, size=1)
    (own,) = struct.unpack_from("<Q", client.socket.recv(4096), 24)
    fields = {"hold": 2, "device": b"cuda:0", "size": 6}
    assert client.call(DECLARE, extent=own - 1, kind=ATTACHMENT, **fields)[0] == 0
    assert client.call(FETCH, **fields)[0] < 0
    assert listing("ls")[0]["attached"] == 1


@pytest.mark.kinds("cuda")
@in_child
def test_buffers_on_a_card_keep_no_fds_and_spares_expire_without_a_drain(device):
    carpool.alloc(1, device).close()
    before = fd_count()
    buffers = [carpool.alloc(2 * MIB, device) for _ in range(20)]
    assert fd_count() <= before + 20  # the double itself keeps one for each handle
    buffers.clear()
    set_fuse(1000)
    eventually(lambda: device.objects() == 0)
    assert set_fuse(0) == 1000
