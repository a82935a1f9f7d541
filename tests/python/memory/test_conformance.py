"""What every device must do. It runs for real on the host and on OpenCL, and on doubles of the
other drivers unless --real is given."""

import ctypes
import gc
import os
import random
import signal

import numpy as np
import pytest

import carpool
from devices import DOUBLED, POOL, in_child, queue_fill
from support import KIB, MIB, command, eventually, fd_count, listing, noise, row_of, used

cards = pytest.mark.kinds(*DOUBLED)


@in_child
def test_new_memory_is_zero_although_it_is_reused(device):
    for size in (0, 1, 300, 64 * KIB, 3 * MIB + 5, 8 * MIB) * 2:
        with carpool.alloc(size, device) as buffer:
            assert (buffer.device, buffer.size, buffer.address % 256) == (device, size, 0)
            assert buffer.read() == bytes(size)
            buffer.write(noise(size))
            assert buffer.read() == noise(size)
    assert used(device) == 0


@in_child
def test_small_buffers_share_an_extent_by_tag_and_policy(device):
    generator, live = random.Random(1), {}
    for step in range(1500):
        if live and generator.random() < 0.45:
            seed = generator.choice(list(live))
            with live.pop(seed) as buffer:
                assert buffer.read() == noise(buffer.size, seed)
        else:
            live[step] = carpool.alloc(generator.randrange(1, 5000), device)
            assert not any(live[step].read())
            live[step].write(noise(live[step].size, step))
    assert used(device) == 2 * MIB
    others = [carpool.alloc(1, device, tag="a"), carpool.alloc(1, device, on_sleep="discard")]
    others.append(carpool.Group("other").alloc(1, device))
    assert used(device) == 8 * MIB


@in_child
def test_the_pool_refuses_with_numbers_and_holders(device):
    carpool.create("weights", 20 * MIB, device).publish().close()
    held = carpool.Group("llama").alloc(40 * MIB, device)
    with pytest.raises(MemoryError) as refusal:
        carpool.alloc(6 * MIB, device)
    assert f"6 MiB on {device}: 4 MiB free of 64 MiB" in str(refusal.value)
    assert f'(pid {os.getpid()}, group "llama") with 40 MiB, the segment "weights" with 20' in str(
        refusal.value
    )
    held.close()
    assert carpool.alloc(44 * MIB, device).size == POOL - 20 * MIB


def test_a_segment_outlives_its_loader(device, spawn, folder):
    (folder / "file").write_bytes(noise(37 * MIB + 3))
    command("load", "bytes", folder / "file", "--device", device)
    for reader in spawn(), spawn():
        reader("one, two = carpool.open('bytes'), carpool.open('bytes', device)", device=device)
        assert reader("one.device, one.read() == two.read()") == (device, True)
        assert reader("two.read()") == (folder / "file").read_bytes()
    assert [(row["device"], row["attached"]) for row in listing("ls")] == [(device, 4)]
    with pytest.raises(PermissionError):
        reader("one.write(b'x')")


@in_child
def test_a_checkpoint_is_loaded_with_zeros_between_its_tensors(device, folder):
    from support import write_safetensors

    sizes, header, at = [5, 9 * MIB + 1, 3], {}, 0
    for index, size in enumerate(sizes):
        header[f"t{index}"] = {"dtype": "U8", "shape": [size], "data_offsets": [at, at + size]}
        at += size
    data = noise(at)
    segment = carpool.load("m", write_safetensors(folder / "m.safetensors", header, data), device)
    expected = bytearray(segment.size)
    for name, tensor in segment.tensors().items():
        expected[tensor.offset : tensor.offset + tensor.size] = data[
            slice(*header[name]["data_offsets"])
        ]
    assert segment.read() == expected


@in_child
def test_arrays_are_published_from_either_side(device):
    matrix = np.arange(48, dtype=np.float32).reshape(6, 8)
    arrays = {"plain": matrix, "tied": matrix.T, "gaps": np.arange(40)[::-3]}
    first = carpool.publish("first", arrays, device)
    for segment in (
        first,
        *(carpool.publish(f"on {d}", first.tensors(), d, replace=True) for d in (device, "host")),
    ):
        for name, tensor in segment.tensors().items():
            assert np.array_equal(np.from_dlpack(tensor, device="cpu"), arrays[name]), name
        assert segment.size < 2 * matrix.nbytes


def test_a_writable_segment_is_shared_and_stays_awake(device, spawn):
    owner, other = spawn(), spawn()
    owner("board = carpool.create('board', 100, device).publish(writable=True)", device=device)
    other("board = carpool.open('board', access='rw'); carpool.sleep(); board.write(b'hi', 7)")
    assert owner("board.read(7, 2)") == b"hi"


@in_child
def test_sleep_keeps_addresses_and_contents_and_says_what_it_dropped(device):
    group = carpool.Group("model")
    kept = [group.alloc(size, device, tag="weights") for size in (10, 5 * MIB)]
    cache = [group.alloc(size, device, tag="kv", on_sleep="discard") for size in (7, 9, 4 * MIB)]
    addresses = [buffer.address for buffer in kept + cache]
    for seed in range(3):
        for buffer in kept + cache:
            buffer.write(noise(buffer.size, seed))
        group.sleep()
        group.sleep()
        assert used(device) == 0 and all(buffer.asleep for buffer in kept + cache)
        with pytest.raises(BufferError, match="asleep"):
            kept[0].read()
        assert set(group.wake()) == set(cache)
        assert group.wake() == []
        assert [buffer.address for buffer in kept + cache] == addresses
        assert all(buffer.read() == noise(buffer.size, seed) for buffer in kept)
        assert not any(any(buffer.read()) for buffer in cache)
    assert used("host") == (used(device) if device == "host" else 0)


@in_child
def test_tags_choose_what_sleeps_wakes_and_is_dropped(device):
    a, b, plain = (carpool.alloc(2 * MIB, device, tag=tag) for tag in ("a", "b", None))
    for buffer in a, b, plain:
        buffer.write(b"mark")
    carpool.sleep("a")
    assert [a.asleep, b.asleep, plain.asleep, used(device)] == [True, False, False, 4 * MIB]
    carpool.sleep(discard=["a"])
    assert carpool.wake(["b"]) == []
    assert [a.asleep, b.asleep, plain.asleep] == [True, False, True]
    assert carpool.wake() == [a]
    assert [buffer.read(0, 4) for buffer in (a, b, plain)] == [bytes(4), b"mark", b"mark"]


@in_child
def test_constant_memory_is_saved_once(device):
    large, small = (carpool.alloc(size, device, on_sleep="constant") for size in (4 * MIB, 8))
    large.write(b"first")
    carpool.sleep()
    carpool.wake()
    large.write(b"later")
    neighbour = carpool.alloc(8, device, on_sleep="constant")
    neighbour.write(b"new here")
    carpool.sleep()
    assert carpool.wake() == []
    assert (large.read(0, 5), neighbour.read(), small.read()) == (b"first", b"new here", bytes(8))


@in_child
def test_queued_work_ends_before_memory_sleeps_or_is_used_again(device):
    for size in 4096, 2 * MIB:
        buffer = carpool.alloc(size, device)
        queue_fill(device, buffer, 7)
        carpool.sleep()
        carpool.wake()
        assert buffer.read() == bytes([7]) * size
        finish = queue_fill(device, buffer, 9)
        buffer.close()
        with carpool.alloc(size, device) as successor:
            finish()
            assert not any(successor.read())
    with carpool.create("filled", 4096, device) as draft:
        finish = queue_fill(device, draft, 5)
        if device.kind == "opencl":  # its cl_mem must have gone before the seal
            finish()
            eventually(lambda: _publishes(draft))
        else:
            draft.publish()
        assert carpool.open("filled").read() == bytes([5]) * 4096


def _publishes(draft):
    try:
        return draft.publish()
    except OSError as error:
        assert "cl_mem" in str(error)


@in_child
def test_kernels_use_host_memory_in_place(device):
    buffer = carpool.Group("host").alloc(3 * MIB)
    board = carpool.create("board", 5000).publish(writable=True)
    for memory in buffer, carpool.alloc(1), carpool.alloc(100), board:
        queue_fill(device, memory, 3)()
        assert bytes(memory) == bytes([3]) * memory.size
    sealed = carpool.publish("sealed", {"a": bytes(4096), "b": b"abc"})
    if device.kind in ("hip", "ascend"):
        with pytest.raises(OSError, match="can pin only writable memory"):
            sealed.device_address(device)
    else:
        assert sealed.tensors()["b"].device_address(device) == sealed.device_address(device) + 4096
    if device.is_card:
        with pytest.raises(OSError, match=f"address on {device}"):
            pinned = carpool.alloc(MIB)
            pinned.device_address(device)
            carpool.sleep()
        with pytest.raises(ValueError, match="not on the host"):
            carpool.alloc(1, device).device_address("host")


def test_a_wake_without_room_changes_nothing(device, spawn):
    sleeper, other = spawn(), spawn()
    sleeper("parts = [carpool.alloc(16 << 20, device) for _ in range(3)]", device=device)
    sleeper("parts[2].write(b'kept'); carpool.sleep()")
    assert (row_of(sleeper)["resident"], row_of(sleeper)["asleep"]) == (0, 48 * MIB)
    other("held = carpool.alloc(20 << 20, device)", device=device)
    with pytest.raises(MemoryError, match=f"44 MiB free of 64 MiB, and 48 MiB.*{other.pid}"):
        sleeper("carpool.wake()")
    assert sleeper("[part.asleep for part in parts]") == [True] * 3
    other("held.close()")
    assert sleeper("carpool.wake(), parts[2].read(0, 4)") == ([], b"kept")


@cards
def test_a_full_host_pool_leaves_the_group_awake(device, spawn, restart):
    restart(*device.pools, "--pool", "host=24M")
    child = spawn()
    child("parts = [carpool.alloc(16 << 20, device) for _ in range(2)]", device=device)
    child("parts[0].write(b'kept')")
    with pytest.raises(MemoryError, match="on the host: 8 MiB free of 24 MiB"):
        child("carpool.sleep()")
    assert child("[part.asleep for part in parts], parts[0].read(0, 4)") == ([False] * 2, b"kept")
    assert (row_of(child)["resident"], row_of(child)["saved"]) == (32 * MIB, 0)


@in_child
def test_random_sleeps_wakes_and_frees(device):
    generator, groups = random.Random(2), [carpool.Group("a"), carpool.Group("b")]
    live = {}  # buffer: its group, its policy, and the seed of its contents or None for zeros
    for step in range(300):
        group, tags = generator.choice(groups), generator.choice([None, ["x"], ["y"]])
        action = generator.choice(["alloc", "alloc", "free", "sleep", "wake"])
        if action == "alloc" and len(live) < 12:
            size, policy = (
                generator.choice([64, 9000, 2 * MIB]),
                generator.choice(["save", "discard"]),
            )
            buffer = group.alloc(size, device, tag=generator.choice("xy"), on_sleep=policy)
            buffer.write(noise(64, step))
            live[buffer] = [group, policy, step]
        elif action == "free" and live:
            buffer = generator.choice(list(live))
            del live[buffer]
            buffer.close()
        elif action == "sleep":
            group.sleep(tags)
        elif action == "wake":
            woken = [
                b for b in live if b.asleep and live[b][0] is group and b.tag in (tags or "xy")
            ]
            dropped = {buffer for buffer in woken if live[buffer][1] == "discard"}
            assert set(group.wake(tags)) == dropped
            assert not any(buffer.asleep for buffer in woken)
            for buffer in dropped:
                live[buffer][2] = None
        for buffer, (_, _, seed) in live.items():
            assert buffer.asleep or buffer.read(0, 64) == (
                bytes(64) if seed is None else noise(64, seed)
            )
    for group in groups:
        group.close()
    assert used(device) == used("host") == 0


def test_processes_that_do_not_fit_together_take_turns(device, spawn):
    workers = [spawn() for _ in range(3)]
    for index, worker in enumerate(workers):
        worker.begin(
            """
group = carpool.Group('model')
with group.turn(60):
    weights = group.alloc(40 << 20, device)
    cache = group.alloc(100, device, on_sleep='discard')
    weights.write(np.array([index, 0]), weights.size - 16)
losses = 0
for count in range(8):
    with group.turn(60) as turn:
        assert weights.read(weights.size - 16) == np.array([index, count]).tobytes()
        assert cache.read(0, 1) == bytes([0 if turn.lost else count])
        weights.write(np.array([index, count + 1]), weights.size - 16)
        cache.write(bytes([count + 1]))
        losses += len(turn.lost)
        time.sleep(0.02)
""",
            device=device,
            index=index,
        )
    assert [worker.finish() for worker in workers] == [None] * 3
    assert sum(worker("losses") for worker in workers) > 0


@in_child
def test_refresh_moves_to_the_newest_version_in_place(device):
    def train(step, shape=(1000, 1000)):
        arrays = {"w": np.full(shape, step, np.int32)}
        carpool.publish("w", arrays, device, replace=True, metadata={"step": str(step)}).close()

    train(1)
    worker = carpool.open("w")
    tensor, before = worker.tensors()["w"], worker.address
    assert not worker.refresh() and not worker.refresh(timeout=0.05)
    train(2)
    train(3)
    assert worker.refresh()
    assert (worker.version, worker.address, worker.metadata) == (3, before, {"step": "3"})
    assert (np.from_dlpack(tensor, device="cpu") == 3).all()
    assert used(device) <= 4 * MIB
    carpool.sleep()
    carpool.wake()
    train(4, shape=(500, 2000))
    with pytest.raises(ValueError, match='layout of version 4 differs at the tensor "w"'):
        worker.refresh()
    assert worker.version == 3 and (np.from_dlpack(tensor, device="cpu") == 3).all()


@cards
def test_a_segment_leaves_the_card_only_under_pressure_and_comes_back(device, spawn):
    first, second, rival = spawn(), spawn(), spawn()
    first("w = carpool.publish('w', {'a': data}, device)", data=noise(40 * MIB), device=device)
    second("w = carpool.open('w'); where = w.address")
    first("carpool.sleep()")
    with pytest.raises(MemoryError):
        rival("carpool.alloc(30 << 20, device)", device=device)
    second("carpool.sleep()")
    assert (
        rival("[each.used for each in carpool.devices() if each.name in ('host', device)]")
        == [40 * MIB] * 2
    )
    rival("held = carpool.alloc(30 << 20, device)")
    with pytest.raises(MemoryError):
        second("carpool.wake()")
    first.kill()
    rival("held.close()")
    assert rival("carpool.open('w').read()") == noise(40 * MIB)
    rival("carpool.alloc(30 << 20, device).close(); carpool.remove('w')")
    assert second("carpool.wake(), w.address == where, w.read()") == ([], True, noise(40 * MIB))
    second.kill()
    eventually(lambda: not any(row["used"] for row in listing("devices")))


@cards
@in_child
def test_models_loaded_as_segments_take_turns(device, folder):
    models = []
    for seed in range(3):
        (folder / str(seed)).write_bytes(noise(40 * MIB, seed))
        with (group := carpool.Group(str(seed))).turn(60):
            models.append((group, group.load(str(seed), folder / str(seed), device)))
    for seed in 0, 2, 1, 0:
        with models[seed][0].turn(60):
            assert models[seed][1].read() == noise(40 * MIB, seed)


@cards
def test_the_card_gets_its_memory_back(device, spawn):
    watcher, tenant = spawn(), spawn()
    watcher("from devices import free_on_card")
    tenant("carpool.alloc(1, device).close(); carpool.sleep()", device=device)

    def free():
        return watcher("free_on_card(device)", device=device)

    before = free()
    tenant("buffer = carpool.alloc(60 << 20, device)")
    assert free() <= before - 56 * MIB
    tenant("carpool.sleep()")
    assert free() >= before - 4 * MIB
    tenant("carpool.wake()")
    tenant.kill()
    eventually(lambda: free() >= before - 4 * MIB)


@cards
def test_reserve_keeps_the_pool_from_outsiders(device, spawn, restart):
    watcher, tenant = spawn(), spawn()
    watcher("from devices import free_on_card")
    tenant("from devices import enter; enter(device) and None", device=device)
    before = watcher("free_on_card(device)", device=device)
    restart("--reserve", "--pool", f"{device}=200M")

    def is_all_taken():
        (row,) = [row for row in listing("devices") if row["name"] == device]
        whole = row["used"] + row["spare"] + row["reserved"] == 200 * MIB
        return whole and watcher("free_on_card(device)") <= before - 196 * MIB

    assert is_all_taken()
    for order in (
        "a = carpool.alloc(190 << 20, device)",
        "del a",
        "a = carpool.alloc(8 << 20, device)",
    ):
        tenant(order)
        eventually(is_all_taken)
    assert not any(tenant("a.read()"))
    tenant.kill()
    eventually(is_all_taken)


def test_memory_and_sleep_outlive_the_daemon(device, spawn, restart):
    child = spawn()
    child("group = carpool.Group('g'); a = group.alloc(4 << 20, device)", device=device)
    child("b = carpool.alloc(6 << 20, device); a.write(b'aa'); b.write(b'bb')")
    child("s = carpool.publish('s', {'x': b'ss'}, device, group=group)")
    child("t = carpool.publish('t', {'x': b'tt'}, device); group.sleep()")
    restart(*device.pools, how=signal.SIGKILL)
    for _ in range(2):
        assert child("group.wake(), b.read(0, 2), t.read()") == ([], b"bb", b"tt")
        child("carpool.sleep(); carpool.wake()")
        assert child("a.read(0, 2), s.read(), b.read(0, 2), t.read()") == (
            b"aa",
            b"ss",
            b"bb",
            b"tt",
        )
        child("group.sleep()")
    child("del a, b, s, t")
    eventually(lambda: not any(row["used"] for row in listing("devices")))


@in_child
def test_ten_thousand_attachments_leak_nothing(device):
    def counts():
        gc.collect()
        with open("/proc/self/maps") as maps:
            return fd_count(), len(maps.readlines()), device.objects()

    carpool.publish("s", {"a": b"abc"}, device).close()
    addresses = {carpool.open("s", device).address for _ in range(100)}
    before = counts()
    addresses |= {carpool.open("s", device).address for _ in range(10_000)}
    assert all(now <= then + 4 for now, then in zip(counts(), before, strict=True))
    assert len(addresses) < 100


@in_child
def test_dlpack_names_the_device(device):
    buffer = carpool.alloc(100, device)
    expected = {"cuda": 2, "hip": 10, "ascend": 12}.get(device.kind, 1), 0
    assert buffer.__dlpack_device__() == expected
    get_pointer = ctypes.pythonapi.PyCapsule_GetPointer
    get_pointer.restype, get_pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    for stream in None, -1, 12345:
        capsule = buffer.__dlpack__(stream=stream)
        words = (ctypes.c_uint32 * 4).from_address(get_pointer(capsule, b"dltensor"))
        assert (words[0] | words[1] << 32, words[2], words[3]) == (buffer.address, *expected)
    buffer.write(b"abc")
    assert np.from_dlpack(buffer, device="cpu")[:3].tobytes() == b"abc"
    if device.is_card:
        capsule = buffer.__dlpack__(copy=True)
        assert (
            ctypes.c_void_p.from_address(get_pointer(capsule, b"dltensor")).value != buffer.address
        )
        with pytest.raises(BufferError, match=f"on {device}"):
            memoryview(buffer)
        with pytest.raises(BufferError):
            buffer.__dlpack__(dl_device=(1, 0), copy=False)
        with carpool.TransferEngine() as engine:
            assert engine.register(buffer).device == device
        carpool.publish("s", {}, device)
        with pytest.raises(ValueError, match="copied on write"):
            carpool.open("s", access="copy_on_write")
