"""Regions over elastic buffers, whose pages come and go."""

import errno
import time

import numpy as np
import pytest

import carpool
from devices import DOUBLED, in_child
from pairs import MAIN_ROUTES, noise
from support import KIB, MIB, Child, eventually

PAGE, PAGES = 2 * MIB, 8
SIZE = PAGES * PAGE

SERVE = """
engine, kv = carpool.TransferEngine("127.0.0.1:0"), carpool.elastic(size, device)
region = engine.register(kv, "kv", "rw", suspend=True)
"""


class Ends:
    def __init__(self, far, transport, device="host"):
        self.far = far
        far(SERVE, size=SIZE, device=device, PAGE=PAGE)
        self.engine, self.memory = carpool.TransferEngine(), noise(1, SIZE)
        self.mine = self.engine.register(self.memory)
        self.peer = self.engine.connect(far("engine.address"), transport=transport)
        self.theirs = self.peer.region("kv")

    def move(self, how, spans, **options):
        getattr(self.peer, how)(self.mine, self.theirs, spans, **options).wait(60)


@pytest.fixture(params=MAIN_ROUTES)
def ends(request, spawn):
    joined = Ends(spawn(), request.param)
    assert joined.theirs.transport == request.param
    yield joined
    joined.engine.close()


def refused(call, *arguments, **options):
    with pytest.raises(OSError, match="is not committed") as refusal:
        outcome = call(*arguments, **options)
        outcome.wait(60)
    assert refusal.value.errno == errno.EFAULT


def check_pages_come_and_go(ends):
    whole, far = noise(1, SIZE).tobytes(), ends.far
    far("kv.commit([(0, 2 * PAGE), (5 * PAGE, PAGE)])")
    good = [(0, 0, 2 * PAGE), (5 * PAGE, 5 * PAGE, PAGE)]
    scattered = [(at, at, 8) for at in range(0, 2 * PAGE, 512)]
    bad = (0, 2 * PAGE - 4, 8)
    for spans in [(0, 3 * PAGE, 8)], [(0, 0, 8), bad], [*good, bad], [*scattered, bad]:
        refused(ends.move, "write", spans)
        refused(ends.move, "read", spans)
    assert not any(far("kv.read()")) and ends.memory.tobytes() == whole
    ends.move("write", good)
    far("kv.decommit(0, PAGE); kv.commit(6 * PAGE, PAGE); carpool.sleep(); carpool.wake()")
    refused(ends.move, "read", good)
    ends.move("write", [(6 * PAGE, 6 * PAGE, PAGE)])
    kept = bytes(PAGE) + whole[PAGE : 2 * PAGE] + bytes(3 * PAGE) + whole[5 * PAGE : 7 * PAGE]
    assert far("kv.read(0, 7 * PAGE)") == kept
    far("kv.commit(0, PAGE)")
    ends.move("read", [(0, 0, 2 * PAGE)])
    assert ends.memory[: 2 * PAGE].tobytes() == kept[: 2 * PAGE]


def test_a_request_that_names_a_missing_page_moves_nothing(ends):
    check_pages_come_and_go(ends)


@pytest.mark.slow
@pytest.mark.kinds(*DOUBLED)
@in_child
def test_the_same_on_a_card_which_says_why_it_is_not_mapped(device):
    far = Child()
    ends = Ends(far, None, device)
    assert ends.theirs.transport == "tcp" and "pages come and go" in ends.theirs.transport_reason
    check_pages_come_and_go(ends)
    far("whole = carpool.alloc(size, device); other = engine.register(whole, 'whole', 'rw')")
    kv, whole = carpool.elastic(SIZE, device), ends.peer.region("whole")
    mine = ends.engine.register(kv)
    kv.commit(PAGE, PAGE)
    kv.write(noise(2, PAGE), PAGE)
    refused(ends.peer.write, mine, whole, [(PAGE, 0, PAGE + 1)])
    ends.peer.write(mine, whole, [(PAGE, 0, PAGE)]).wait(60)
    assert whole.transport == "mapped" and far("whole.read(0, PAGE)") == noise(2, PAGE).tobytes()
    far.kill()


def test_blocks_signals_and_atomics_are_checked_too(ends):
    ends.far("kv.commit([(0, PAGE), (4 * PAGE, PAGE)])")

    def layers(region):
        return [region.blocks(16 * KIB, offset=each * 4 * PAGE, count=200) for each in (0, 1)]

    def write(ids, **options):
        return ends.peer.write_blocks(layers(ends.mine), ids, layers(ends.theirs), ids, **options)

    refused(write, [3, 128])
    refused(write, [3, 127], signal=carpool.Atomic(ends.theirs, PAGE, "add", 1))
    refused(ends.peer.atomic, ends.theirs, PAGE, "add", 1)
    assert not any(ends.far("kv.read()"))
    write([3, 127], signal=carpool.Atomic(ends.theirs, 0, "add", 5)).wait(60)
    assert ends.peer.atomic(ends.theirs, 0, "add", 1).wait(60) == 5
    place = 4 * PAGE + 127 * 16 * KIB
    assert ends.far(f"kv.read({place}, {16 * KIB})") == ends.memory[place:][: 16 * KIB].tobytes()


def test_the_local_side_and_a_region_of_part_of_a_buffer(ends):
    kv = carpool.elastic(SIZE)
    mine = ends.engine.register(np.from_dlpack(kv)[PAGE + 100 :])
    ends.far("kv.commit(0, size); kv.write(b'\\7' * size)")
    kv.commit(PAGE, PAGE)
    for how in ends.peer.read, ends.peer.write:
        refused(how, mine, ends.theirs, [(PAGE - 100, 0, 1)])
        refused(how, mine, ends.theirs, [(0, 0, PAGE)])
    assert not any(kv.read()) and ends.far("kv.read() == b'\\7' * size")
    ends.peer.read(mine, ends.theirs, [(0, 0, PAGE - 100)]).wait(60)
    assert kv.read(PAGE + 99, PAGE - 98) == b"\0" + b"\7" * (PAGE - 100) + b"\0"

    ends.far(
        "part = engine.register(np.from_dlpack(kv)[PAGE + 100 :], 'part'); kv.decommit(0, PAGE)"
    )
    ends.far("kv.decommit(2 * PAGE, PAGE)")
    part = ends.peer.region("part")
    refused(ends.peer.read, ends.mine, part, [(0, 0, PAGE - 99)])
    ends.peer.read(ends.mine, part, [(0, 0, PAGE - 100)]).wait(60)


@pytest.mark.parametrize("side", ["theirs", "mine"])
def test_a_decommit_ends_the_transfers_of_its_pages_and_no_other(ends, side):
    kv = carpool.elastic(SIZE)
    kv.commit(0, SIZE)
    mine = ends.engine.register(kv)
    ends.far("kv.commit(0, size); kv.write(b'\\1' * size)")
    kv.write(b"\1" * SIZE)
    owner = ends.far if side == "theirs" else lambda code: eval(code, {"kv": kv, "PAGE": PAGE})
    move = ends.peer.write if side == "theirs" else ends.peer.read
    bystander = move(mine, ends.theirs, [(0, 0, PAGE)] * 300_000)
    for _ in range(4):
        owner("kv.commit(4 * PAGE, PAGE)")
        doomed = move(mine, ends.theirs, [(4 * PAGE, 4 * PAGE, PAGE)] * 100_000)
        eventually(lambda: owner("any(kv.read(4 * PAGE, 1))"))
        owner("kv.decommit(4 * PAGE, PAGE)")
        refused(doomed.wait, 60)
        time.sleep(0.02)
        owner("kv.commit(4 * PAGE, PAGE)")
        assert not any(owner("kv.read(4 * PAGE, PAGE)"))
    assert not bystander.done()
    bystander.cancel()


def test_a_fence_keeps_a_running_request_out_of_a_page_that_is_reused(ends):
    ends.far("kv.commit(0, size)")
    late = ends.peer.write(ends.mine, ends.theirs, [(0, 0, PAGE)] * 100_000 + [(0, PAGE, PAGE)])
    eventually(lambda: ends.far("any(kv.read(0, 8))"))
    ends.far("kv.decommit(PAGE, PAGE); region.fence(); kv.commit(PAGE, PAGE)")
    with pytest.raises(OSError, match="fenced"):
        late.wait(60)
    assert not any(ends.far("kv.read(PAGE, PAGE)"))


def test_pages_stay_while_a_peer_is_stopped_mid_copy(spawn):
    engine, kv, writer = carpool.TransferEngine(), carpool.elastic(SIZE), spawn()
    region = engine.register(kv, "kv", "rw")
    writer("engine = carpool.TransferEngine(); peer = engine.connect(at)", at=engine.address)
    writer(f"mine, theirs = engine.register(np.ones({PAGE}, np.uint8)), peer.region('kv')")
    kv.commit(0, PAGE)
    writer(f"request = peer.write(mine, theirs, [(0, 0, {PAGE})] * 1_000_000)")
    for _ in range(200):
        kv.commit(PAGE, PAGE)
        kv.write(b"kept", PAGE)
        writer.stop()
        try:
            kv.decommit(PAGE, PAGE, timeout=0)
        except TimeoutError as error:
            assert f"pid {writer.pid}" in str(error)
            break
        writer.resume()
    assert kv.committed == 2 * PAGE and kv.read(PAGE, 4) == b"kept"
    writer.kill()
    kv.decommit(0, SIZE, timeout=30)
    region.deregister()
    engine.close()
