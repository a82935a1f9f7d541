"""Transfers with memory on a card. Those that need no double also run on a real one."""

import itertools
import os
import subprocess
import traceback
from pathlib import Path

import numpy as np
import pytest

import carpool
from cuda_headers import PTXAS
from cuda_programs import launched
from devices import DOUBLED, Device, Ordinary, free_on_card, in_child, queue_fill, set_fuse
from support import KIB, MIB, Child, eventually, noise, used
from test_atomics import check_every_operation

pytestmark = [pytest.mark.slow, pytest.mark.kinds(*DOUBLED)]

SIZE = 6 * MIB
BLOCK = 12 * KIB


class Plain(bytearray):
    def write(self, data):
        self[:] = data

    def read(self):
        return self


def make(kind, device):
    if kind == "ordinary":
        return Ordinary(device, SIZE)
    return (
        Plain(SIZE)
        if kind == "plain"
        else carpool.alloc(SIZE, device if kind == "pool" else "host")
    )


SERVE = """
from test_card_transfers import make
engine, kinds = carpool.TransferEngine("127.0.0.1:0"), ("pool", "ordinary", "host", "plain")
memory = {kind: make(kind, device) for kind in kinds}
regions = {kind: engine.register(memory[kind], kind, "rw", suspend=True) for kind in kinds}
"""


def serve(far, device):
    far(SERVE, device=device)
    return far("engine.address")


def assemble(folder):
    """The module that the double was given last."""
    for target in ("sm_75", "sm_90"):
        source = folder / "cards" / "module.ptx"
        subprocess.check_call([PTXAS, f"-arch={target}", source, "-o", folder / "module.cubin"])


def exchange(peer, near, mine, far, kind, seed):
    """Writes scattered blocks, and reads them back in another order."""
    theirs, count = peer.region(kind), SIZE // BLOCK
    data, ids = noise(SIZE, seed), np.random.default_rng(seed).permutation(count)
    blocks = np.frombuffer(data, np.uint8).reshape(count, BLOCK)
    near.write(data)
    peer.write_blocks(mine.blocks(BLOCK), ids, theirs.blocks(BLOCK), range(count)).wait()
    assert far("bytes(memory[kind].read())", kind=kind) == blocks[ids].tobytes()
    peer.read(mine, theirs, [(0, 0, SIZE - 3)]).wait()
    peer.read(mine, theirs, [(SIZE - 3, SIZE - 3, 3)]).wait()
    assert near.read() == blocks[ids].tobytes()
    return theirs.transport


@pytest.fixture
def drive(spawn):
    """Runs function(far, *arguments) in a fresh process, where `far` is a child of that one."""

    def run(function, *arguments, **environment):
        code = "import test_card_transfers as tests; tests.run_with_child(name, arguments)"
        spawn(**environment)(code, name=function.__name__, arguments=arguments)

    return run


def run_with_child(name, arguments):
    far = Child()
    try:
        globals()[name](far, *arguments)
    except BaseException:
        raise AssertionError(traceback.format_exc()) from None
    finally:
        far.kill()


def every_pairing(far, device, forced):
    engine = carpool.TransferEngine()
    peer = engine.connect(serve(far, device), forced)
    ordinary = "tcp" if device.kind == "ascend" else "mapped"
    expected = {"pool": "mapped", "ordinary": ordinary, "host": "mapped", "plain": "copy"}
    for seed, own in enumerate(["pool", "ordinary", "plain"]):
        near = make(own, device)
        mine = engine.register(near)
        for kind, transport in expected.items():
            found = exchange(peer, near, mine, far, kind, seed * 10 + len(kind))
            assert found == (forced or transport) or (kind, found) == ("plain", "tcp")


@pytest.mark.parametrize("forced", [None, "tcp", "ucx"])
def test_every_kind_of_memory_reaches_every_other(device, drive, forced):
    drive(every_pairing, device, forced)


def scattered_spans(far, device, forced):
    """Of every alignment, some longer than one block of the copy kernel takes."""
    engine, generator = carpool.TransferEngine(), np.random.default_rng(1)
    peer, near = engine.connect(serve(far, device), forced), make("pool", device)
    near.write(data := noise(SIZE))
    mine, slot = engine.register(near), SIZE // 40
    for kind in "pool", "host":
        expected, spans = bytearray(SIZE), []
        for index, place in enumerate(generator.permutation(40)):
            unit = [16, 16, 8, 1][index % 4]
            limits = SIZE - slot, 99, slot - 200 if unit == 16 else 3000
            source, skip, length = (generator.integers(16, limits) // unit * unit).tolist()
            to = int(place) * slot // 16 * 16 + skip
            spans.append((source, to, length))
            expected[to : to + length] = data[source : source + length]
        peer.write(mine, peer.region(kind), spans).wait()
        assert far("memory[kind].read()", kind=kind) == expected


@pytest.mark.parametrize("forced", [None, "tcp"])
def test_scattered_spans_land_exactly(device, drive, folder, forced):
    drive(scattered_spans, device, forced)
    if device.kind == "cuda" and device.is_double:
        assert "carpool_copy" in launched()
        assemble(folder)


def layers_of_blocks(far, device):
    engine, near, layers, count = carpool.TransferEngine(), make("pool", device), 32, 128
    peer, mine = engine.connect(serve(far, device)), engine.register(near)
    near.write(data := noise(SIZE))
    ids, size = np.random.default_rng(1).permutation(count), SIZE // layers // count
    ours, theirs = (
        [region.blocks(size, offset=layer * count * size, count=count) for layer in range(layers)]
        for region in (mine, peer.region("pool"))
    )
    before = device.calls()
    peer.write_blocks(ours, ids, theirs, range(count)).wait()
    assert device.calls() - before < 10
    blocks = np.frombuffer(data, np.uint8).reshape(layers, count, size)
    assert far("memory['pool'].read()") == blocks[:, ids].tobytes()


@pytest.mark.kinds("cuda")
def test_thousands_of_blocks_in_many_layers_take_a_few_calls(device, drive):
    drive(layers_of_blocks, device)


def bulk(far, device):
    size, block = 64 * MIB, 16 * KIB
    far("engine = carpool.TransferEngine(); memory = carpool.alloc(size, on)", size=size, on=device)
    far("engine.register(memory, 'bulk', 'rw'); None")
    engine, near = carpool.TransferEngine(), carpool.alloc(size, device)
    peer, mine = engine.connect(far("engine.address")), engine.register(near)
    theirs, ids = peer.region("bulk"), np.random.default_rng(1).permutation(size // block)
    near.write(data := noise(size))
    driver = device.driver()

    def count(request, *arguments):
        before = driver.double_entries(), driver.double_waits()
        request(*arguments).wait()
        return driver.double_entries() - before[0], driver.double_waits() - before[1]

    peer.write(mine, theirs, [(0, 0, 8)]).wait()
    whole = count(peer.write, mine, theirs, [(0, 0, size)])
    assert whole[0] <= 20 and whole[1] == 1 and far("memory.read()") == data, whole
    scattered = count(peer.write_blocks, mine.blocks(block), ids, theirs.blocks(block), range(4096))
    assert scattered[0] <= 100 or device.kind == "ascend", scattered
    assert far("memory.read()") == np.frombuffer(data, np.uint8).reshape(-1, block)[ids].tobytes()


def test_64_mib_take_one_wait_and_4096_blocks_under_100_calls(device, drive, restart):
    if not device.is_double:
        pytest.skip("only a double counts its calls")
    restart("--pool", "host=1G", "--pool", f"{device}=200M")
    drive(bulk, device)


def host_memory_named_as_the_cards(far, device):
    engine, data = carpool.TransferEngine(), np.frombuffer(noise(KIB), np.uint8)
    peer = engine.connect(serve(far, device))
    mine = engine.register(Ordinary(device, KIB, data.ctypes.data))
    peer.write(mine, peer.region("pool"), [(2 * i, i, 1) for i in range(64)]).wait()
    assert far("memory['pool'].read(0, 64)") == data[:128:2].tobytes()


@pytest.mark.kinds("cuda")
def test_no_kernel_is_given_memory_that_only_copies_reach(device, drive):
    drive(host_memory_named_as_the_cards, device)


def between_cards(far, device, other, expected):
    engine, near = carpool.TransferEngine(), make("pool", device)
    mine = engine.register(near)
    peer = engine.connect(serve(far, other))
    for kind in ("pool", "ordinary"):
        exchange(peer, near, mine, far, kind, len(kind))
    assert peer.region("pool").transport == expected


@pytest.mark.parametrize("apart", [False, True])
def test_two_cards_exchange_directly_or_through_the_host(device, drive, apart):
    if not device.is_double:
        pytest.skip("needs two cards")
    environment = {"CARPOOL_DOUBLE_APART": "1"} if apart else {}
    drive(between_cards, device, Device(f"{device.kind}:1"), "mapped", **environment)


def visible(device, cards):
    vendor = "ASCEND_RT" if device.kind == "ascend" else device.kind.upper()
    return {f"{vendor}_VISIBLE_DEVICES": cards}


@pytest.mark.kinds("cuda", "hip")
@pytest.mark.parametrize("apart", [{}, {"CARPOOL_DOUBLE_APART": "1"}], ids=["linked", "apart"])
def test_processes_that_each_see_their_own_card_map_the_others_or_say_why(device, spawn, apart):
    if not device.is_double:
        pytest.skip("needs two cards")
    far, near = spawn(**visible(device, "1")), spawn(**visible(device, "0"), **apart)
    near("engine = carpool.TransferEngine(); peer = engine.connect(to)", to=serve(far, device))
    near("(memory := carpool.alloc(len(data), on)).write(data)", data=noise(MIB), on=device)
    for kind in "pool", "ordinary":
        near(
            "peer.write(engine.register(memory), peer.region(kind), [(0, 5, len(data))]).wait()",
            kind=kind,
        )
        assert far("memory[kind].read()[5:][: 1 << 20]", kind=kind) == noise(MIB)
        transport, reason = near("peer.region(kind).transport, peer.region(kind).transport_reason")
        assert transport == ("tcp" if apart else "mapped"), reason
        assert reason.startswith("mapped: ") if apart else reason is None


def test_a_process_that_sees_no_card_reaches_one_by_tcp(device, spawn):
    far, near = spawn(), spawn(**visible(device, ""))
    near("engine = carpool.TransferEngine(); peer = engine.connect(to)", to=serve(far, device))
    near("theirs = peer.region('pool')")
    near("peer.write(engine.register(b'abc'), theirs, [(0, 5, 3)]).wait()")
    assert (near("theirs.transport"), far("memory['pool'].read(5, 3)")) == ("tcp", b"abc")
    assert "cannot use the region's card" in near("theirs.transport_reason")
    with pytest.raises(OSError, match="cannot use the region's card"):
        near("engine.connect(to, 'mapped').region('pool')")


@pytest.mark.parametrize("forced", [None, "tcp"])
@in_child
def test_a_request_follows_a_streams_work(device, forced):
    engine, landing = carpool.TransferEngine(), bytearray(SIZE)
    source = carpool.alloc(SIZE, device)
    mine, _ = engine.register(source), engine.register(landing, "landing", "rw")
    peer = engine.connect(engine.address, forced)
    theirs = peer.region("landing")
    for value, name in [(1, False), (2, True)]:
        stream = queue_fill(device, source, value).stream
        peer.write(mine, theirs, [(0, 0, SIZE)], stream=(device, stream) if name else stream).wait()
        assert landing.count(value) == SIZE
    if device.is_double:
        Path(os.environ["CARPOOL_DOUBLE_FOLDER"], "stall").touch()
        before = device.objects()
        with pytest.raises(carpool.DeadlineExceeded, match="waiting for its stream"):
            peer.write(mine, theirs, [(0, 0, 8)], stream=stream, deadline=0.05).wait()
        eventually(lambda: device.objects() == before)


def sleep_and_free(far, device, forced):
    engine, near = carpool.TransferEngine(), make("plain", device)
    peer, mine = engine.connect(serve(far, device), forced), engine.register(near)
    theirs = peer.region("pool")
    near.write(data := noise(SIZE))
    peer.write(mine, theirs, [(0, 0, SIZE)]).wait()
    free = free_on_card(device)
    far("carpool.sleep()")
    assert used(device) == 0 and (not device.is_double or free_on_card(device) == free + SIZE)
    near.write(bytes(SIZE))
    waiting = peer.read(mine, theirs, [(0, 0, SIZE)])
    far("carpool.wake(); None")
    waiting.wait()
    assert near == data
    far("regions['pool'].deregister(); memory['pool'].close()")
    assert used(device) == 0
    eventually(lambda: not device.is_double or free_on_card(device) == free + SIZE)


@pytest.mark.parametrize("forced", [None, "tcp"])
def test_an_idle_peer_lets_the_memory_sleep_and_be_freed(device, drive, forced):
    drive(sleep_and_free, device, forced)


def atomics_on_a_card(far, device):
    engine = carpool.TransferEngine()
    peer, address = engine.connect(serve(far, device)), far("engine.address")
    for region in [engine.connect(address, "tcp").region("pool"), peer.region("pool")]:
        if region.transport == "tcp" or device.kind != "cuda":
            with pytest.raises(OSError, match="keep such words in host memory"):
                region.peer.atomic(region, 0, "add", 1)
    for bits in (32, 64) if device.kind == "cuda" else ():
        far("memory['pool'].write(bytes(24))")
        expected = check_every_operation(peer, region, bits)
        assert far("memory['pool'].read(0, 24)") == expected + bytes(8)
    signal = carpool.Atomic(peer.region("host"), 0, "swap", 9)
    peer.write(engine.register(b"abc"), region, [(0, 0, 3)], signal=signal).wait()
    assert far("memory['host'].read(0, 1), memory['pool'].read(0, 3)") == (b"\x09", b"abc")


def test_a_word_on_a_card_has_the_cards_atomics_or_none(device, drive, folder):
    drive(atomics_on_a_card, device)
    if device.kind == "cuda" and device.is_double:
        assemble(folder)


@in_child
def test_regions_in_one_allocation_and_in_one_process(device):
    whole = Ordinary(device, SIZE)
    whole.write(data := noise(SIZE))
    engine, landing = carpool.TransferEngine(), bytearray(8)
    for index in range(2):
        engine.register(Ordinary(device, MIB, whole.address + index * MIB), f"part {index}")
    mine, peer = engine.register(landing), engine.connect(engine.address)
    peer.read(mine, peer.region("part 1"), [(0, 0, 8)]).wait()
    assert landing == data[MIB:][:8]
    far = Child()
    try:
        far(
            "engine, landing = carpool.TransferEngine(), bytearray(2); peer = engine.connect(to)",
            to=engine.address,
        )
        far("parts = [peer.region(f'part {index}') for index in range(2)]")
        far("mine = engine.register(landing)")
        far("for i, part in enumerate(parts): peer.read(mine, part, [(i, 0, 1)]).wait()")
        assert far("landing") == bytes([data[0], data[MIB]])
    finally:
        far.kill()


def failing_driver(far, device, forced):
    engine, near = carpool.TransferEngine(), make("pool", device)
    peer, mine = engine.connect(serve(far, device), forced), engine.register(near)
    theirs, failures = peer.region("pool"), 0
    few = [(0, 0, 2 * MIB), (3 * MIB, 3 * MIB, 8)]
    many = [(i * MIB, i * MIB, 999) for i in range(6)]
    for post, spans in itertools.product((peer.write, peer.read), (few, many)):
        for calls in range(1, 100):
            peer.read(mine, theirs, [(0, 0, SIZE)]).wait()  # so that no earlier frame is on its way
            set_fuse(calls)
            try:
                post(mine, theirs, spans).wait()
                assert set_fuse(0), "a failure was reported as a success"
                break
            except OSError as error:
                assert "cannot copy" in str(error)
                failures += 1
    assert failures >= 8
    exchange(peer, near, mine, far, "pool", 1)


@pytest.mark.parametrize("forced", [None, "tcp"])
def test_a_driver_that_fails_at_any_call_fails_only_that_request(device, drive, forced):
    if not device.is_double:
        pytest.skip("only a double can be made to fail")
    drive(failing_driver, device, forced)
