"""One suite for every transport."""

import errno
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import carpool
from pairs import ENDLESS, SIZE, noise
from support import KIB, MIB, eventually, fd_count, returns_to

one_route = pytest.mark.parametrize("pair", ["mapped"], indirect=True)


def test_a_write_is_applied_when_it_completes(pair):
    pair.far.begin("(engine.notifications(None)[0].data, zlib.crc32(memory))")
    pair.write([(0, 0, SIZE)], notify=b"done").wait()
    assert pair.far.finish() == (b"done", zlib.crc32(pair.memory))


def test_a_read_needs_no_call_at_the_target(pair):
    pair.far("memory[:] = data", data=noise(2))
    pair.far.begin("import ctypes; ctypes.PyDLL(None).pause()")  # and it keeps the GIL
    pair.read([(0, 0, SIZE)]).wait()
    assert np.array_equal(pair.memory, noise(2))


def test_any_spans_move_exactly_their_bytes(pair):
    window, expected = 3 * MIB, np.zeros(SIZE, np.uint8)
    lengths = st.sampled_from([0, 1, 63, 257, 4 * KIB, 256 * KIB, 512 * KIB + 1])

    @given(st.lists(st.tuples(st.integers(0, 2 * MIB), st.integers(0, 70), lengths), max_size=5))
    def check(pieces):
        spans, at = [], 0
        for source, gap, length in pieces:
            spans.append((source, at + gap, length))
            expected[at + gap :][:length] = pair.memory[source:][:length]
            at += gap + length
        pair.write(spans).wait()
        assert pair.far(f"zlib.crc32(memory[:{window}])") == zlib.crc32(expected[:window])
        pair.read([(window + there, there, length) for _, there, length in spans]).wait()
        for _, there, length in spans:
            assert np.array_equal(pair.memory[window + there :][:length], expected[there:][:length])

    check()


@pytest.mark.parametrize("size", [24, 16 * KIB + 8])
def test_blocks_move_by_id_in_every_layer(pair, size):
    layer, generator = SIZE // 4, np.random.default_rng(3)
    ours = [pair.mine.blocks(size, offset=i * layer + 5, count=400) for i in range(4)]
    theirs = [
        pair.theirs.blocks(size, offset=i * (size + 3), stride=4 * size + 12) for i in range(4)
    ]
    local, remote = generator.permutation(400)[:300], generator.permutation(500)[:300]
    pair.peer.write_blocks(ours, local, theirs, remote).wait()
    expected, returned = np.zeros(SIZE, np.uint8), np.zeros(SIZE, np.uint8)
    for here, there in zip(ours, theirs, strict=True):
        for i, j in zip(local, remote, strict=True):
            block = pair.memory[here.offset + i * size :][:size]
            expected[there.offset + j * there.stride :][:size] = block
            returned[here.offset + i * size :][:size] = block
    assert np.array_equal(pair.far_memory(), expected)
    pair.memory[:] = 0
    pair.peer.read_blocks(ours, local, theirs, remote).wait()
    assert np.array_equal(pair.memory, returned)


def test_a_slice_of_each_block_joins_unequal_ranks(pair):
    """A rank with 2 heads fills its part of blocks with 8, laid out by token."""
    head, tokens = 24, 16
    ours = pair.mine.blocks(tokens * 2 * head)
    theirs = pair.theirs.blocks(tokens * 8 * head).slice(4 * head, 2 * head, stride=8 * head)
    local, remote = np.arange(500)[::-1], np.arange(500) * 3
    pair.peer.write_blocks(ours, local, theirs, remote).wait()
    source = pair.memory[: 500 * ours.size].reshape(500, tokens, 2, head).copy()
    expected = np.zeros((1500, tokens, 8, head), np.uint8)
    expected[remote, :, 4:6] = source[local]
    assert np.array_equal(pair.far(f"memory[:{expected.size}]"), expected.ravel())
    one_head = pair.theirs.blocks(tokens * 8 * head).slice(5 * head, head, stride=8 * head)
    pair.peer.read_blocks(ours.slice(0, tokens * head), [0], one_head, [3]).wait()
    assert np.array_equal(pair.memory[: tokens * head], expected[3, :, 5].ravel())
    assert np.array_equal(pair.memory[tokens * head :][:8], source.ravel()[tokens * head :][:8])


def test_shorter_requests_are_not_stuck_behind_a_long_one(pair):
    long = pair.write(ENDLESS)
    for size in (8, 100 * KIB, 3 * MIB):
        pair.write([(0, 0, size)]).wait(30)
        pair.read([(0, 0, size)]).wait(30)
    assert not long.done()


@pytest.mark.parametrize("pair", ["tcp", "tcp-unix"], indirect=True)
def test_more_small_requests_than_the_window_holds_all_go(pair):
    pair.far.stop()
    requests = [pair.write([(0, 0, 4 * KIB)], deadline=None) for _ in range(5000)]
    pair.far.resume()
    for request in requests:
        request.wait(2)


def test_a_region_carries_its_metadata(pair):
    pair.far("engine.register(memory, 'laid out', metadata=data); None", data=bytes(range(256)) * 4)
    assert (pair.peer.region("laid out").metadata, pair.theirs.metadata) == (
        bytes(range(256)) * 4,
        b"",
    )


def test_a_hundred_thousand_blocks_in_one_request(pair):
    ids = np.random.default_rng(4).permutation(100_000)
    pair.peer.write_blocks(pair.mine.blocks(64), ids, pair.theirs.blocks(64), range(100_000)).wait()
    assert np.array_equal(pair.far("memory[:6_400_000]"), pair.memory.reshape(-1, 64)[ids].ravel())


def test_notifications_come_for_reads_empty_batches_and_alone(pair):
    pair.read([(0, 0, MIB)], notify=b"read").wait()
    pair.write([], notify=b"").wait()
    pair.peer.notify(bytes(65536)).wait()
    requests = [pair.peer.notify(b"%d" % i) for i in range(3000)]
    requests[-1].wait()
    received = pair.far("notes = engine.notifications(0)") or pair.far("[n.data for n in notes]")
    assert received == [b"read", b"", bytes(65536), *(b"%d" % i for i in range(3000))]
    assert pair.far("engine.notifications(0.01)") == []


def test_a_notification_leads_back_to_its_sender(pair):
    pair.engine.register(b"reply", "box")
    pair.peer.notify(b"hello").wait()
    pair.far("""
peer = engine.notifications(0)[0].peer
peer.read(region, peer.region("box"), [(0, 0, 5)], notify=b"taken").wait()
""")
    (note,) = pair.engine.notifications(0)
    assert (note.data, note.peer, pair.far("bytes(memory[:5])")) == (b"taken", pair.peer, b"reply")
    assert pair.far("peer.address") == pair.engine.address


def test_untaken_notifications_hold_up_only_notifications(pair):
    requests = [pair.peer.notify(bytes(65536)) for _ in range(600)]
    pair.write([(0, 0, MIB)]).wait()
    with pytest.raises(TimeoutError):
        requests[-1].wait(0.2)
    pair.far("count = 0\nwhile count < 600: count += len(engine.notifications(None))")
    requests[-1].wait()


def test_a_region_can_be_registered_after_connecting(pair):
    with pytest.raises(FileNotFoundError, match='"late"'):
        pair.peer.region("late", timeout=0)
    with pytest.raises(TimeoutError):
        pair.peer.region("late", timeout=0.05)
    pair.far.begin(
        "time.sleep(0.1); engine.register(b'', 'other'); engine.register(b'abc', 'late')"
    )
    late = pair.peer.region("late")
    pair.peer.read(pair.mine, late, [(0, 0, 3)]).wait()
    assert (bytes(pair.memory[:3]), late.access) == (b"abc", "r")
    with pytest.raises(PermissionError, match="reading only"):
        pair.peer.write(pair.mine, late, [(0, 0, 3)])


def test_a_refused_request_moves_nothing(pair):
    for bad in [(0, SIZE - 1, 2), (SIZE, 0, 1), (-1, 0, 1), (0, 0, -1), (2**63 - 1, 0, 2**63 - 1)]:
        for spans in ([bad], [(0, 0, MIB), bad]):
            with pytest.raises(ValueError, match=f"span {len(spans) - 1} .* outside"):
                pair.write(spans, notify=b"no")
            with pytest.raises(ValueError, match="outside"):
                pair.read(spans)
    for local, remote in [([0, 32], [0, 1]), ([0, 1], [0, -1])]:
        with pytest.raises(ValueError, match="outside the 32 blocks"):
            pair.peer.write_blocks(pair.mine.blocks(MIB), local, pair.theirs.blocks(MIB), remote)
    assert pair.far("memory.any(), engine.notifications(0)") == (False, [])


def test_posting_returns_before_the_work_and_waiting_leaves_it_running(pair):
    request = pair.write(ENDLESS)
    for timeout in (0, 0.02):
        with pytest.raises(TimeoutError):
            request.wait(timeout)
    assert not request.done()
    request.cancel()
    assert request.done()
    with pytest.raises(OSError, match="cancelled") as caught:
        request.wait()
    assert caught.value.errno == errno.ECANCELED


def test_a_cancelled_read_leaves_local_memory_alone(pair):
    request = pair.read(ENDLESS, notify=b"no")
    eventually(lambda: not pair.memory[:8].any())
    request.cancel()
    pair.memory[:] = 7
    pair.write([(0, 0, 1)]).wait()  # so whatever was in flight has come
    assert (pair.memory == 7).all()
    assert pair.far("engine.notifications(0)") == []


def test_a_deadline_ends_a_request(pair):
    request = pair.write(ENDLESS, deadline=0.05, notify=b"no")
    with pytest.raises(carpool.DeadlineExceeded) as caught:
        request.wait()
    assert not isinstance(caught.value, TimeoutError)
    eventually(pair.write(ENDLESS, deadline=0.05).done)
    pair.write([(0, 0, SIZE)], deadline=None).wait()
    assert pair.far("engine.notifications(0)") == []


def test_dropping_everything_does_not_cancel(pair):
    peer = pair.engine.connect(pair.peer.address, transport=pair.forced)
    peer.write(
        pair.engine.register(noise(5)), peer.region("kv"), [(0, 0, SIZE)] * 4, notify=b"done"
    )
    del peer
    assert pair.far("engine.notifications(30)[0].data") == b"done"
    assert np.array_equal(pair.far_memory(), noise(5))


def test_a_fence_ends_earlier_requests_and_admits_later_ones(pair):
    request = pair.write(ENDLESS, notify=b"no")
    eventually(lambda: pair.far("memory[:8].any()"))
    pair.far("region.fence(); memory[:] = 0")
    with pytest.raises(OSError, match="fenced"):
        request.wait()
    pair.write([(0, 0, 8)]).wait()
    assert pair.far("memory[:8].any(), memory[8:].any(), engine.notifications(0)") == (
        True,
        False,
        [],
    )


def test_a_fence_can_name_one_peer(pair):
    with carpool.TransferEngine(**pair.options) as other:
        peer = other.connect(pair.peer.address, transport=pair.forced)
        fenced = peer.write(other.register(pair.memory), peer.region("kv"), ENDLESS)
        spared = pair.write([(0, 0, SIZE)] * 20)
        other.connect(pair.peer.address).notify(b"by another connection").wait()
        pair.far("region.fence(engine.notifications(0)[0].peer)")
        with pytest.raises(OSError, match="fenced"):
            fenced.wait()
        spared.wait()


def test_a_deregistered_region_is_stale_even_if_its_name_returns(pair):
    running = pair.write(ENDLESS)
    pair.far("region.deregister(); memory[:] = 0; region = engine.register(memory, 'kv', 'rw')")
    for request in (running, pair.write([(0, 0, 8)]), pair.read([])):
        with pytest.raises(OSError, match='deregistered the region "kv"'):
            request.wait()
    assert not pair.far("memory.any()")
    pair.peer.write(pair.mine, pair.peer.region("kv"), [(0, 0, 8)]).wait()
    assert pair.far("memory.any()")


def test_deregistering_ends_our_own_requests(pair):
    request = pair.read(ENDLESS)
    pair.mine.deregister()
    pair.memory[:] = 7
    with pytest.raises(OSError, match="local region"):
        request.wait()
    pair.peer.notify(b"so whatever was in flight has come").wait()
    assert (pair.memory == 7).all()


def test_a_hundred_thousand_transfers_keep_fds_flat(pair):
    pair.write([(0, 0, SIZE)]).wait()
    before = fd_count(), fd_count(pair.far.pid)
    for _ in range(100):
        for request in [pair.write([(0, 0, 8)]) for _ in range(1000)]:
            request.wait()
    returns_to(before, lambda: (fd_count(), fd_count(pair.far.pid)))


def test_both_sides_can_pull_at_once(pair):
    pair.engine.register(noise(6), "other")
    pair.peer.notify(b"").wait()
    pair.far("memory[:] = 9; peer = engine.notifications(0)[0].peer; mine = memory.copy()")
    pair.far.begin(
        "peer.read(engine.register(mine), peer.region('other'), [(0, 0, size)] * 3).wait()"
    )
    pair.read([(0, 0, SIZE)] * 3).wait()
    pair.far.finish()
    assert (pair.memory == 9).all()
    assert pair.far("zlib.crc32(mine)") == zlib.crc32(noise(6))


@one_route
def test_layers_can_go_by_different_transports(pair):
    pair.far("plain = np.zeros(size, np.uint8); engine.register(plain, 'plain', 'rw'); None")
    plain = pair.peer.region("plain")
    ours, theirs = [pair.mine.blocks(MIB)] * 2, [plain.blocks(MIB), pair.theirs.blocks(MIB)]
    pair.peer.write_blocks(ours, range(32), theirs, range(32)).wait()
    assert plain.transport == "copy"
    assert pair.far("{zlib.crc32(plain), zlib.crc32(memory)}") == {zlib.crc32(pair.memory)}


@one_route
@pytest.mark.parametrize(
    "ids",
    [
        np.array([3, 1], np.int32),
        np.array([3, 1], np.uint8),
        np.array([1, 2, 3])[::-2],
        torch.tensor([3, 1]),
        [np.int64(3), 1],
    ],
    ids=repr,
)
def test_ids_and_spans_may_be_any_integers(pair, ids):
    pair.peer.write_blocks(pair.mine.blocks(8), ids, pair.theirs.blocks(8), [0, 1]).wait()
    pair.write(np.array([[0, 4], [16, 20], [4, 4]], np.int16).T).wait()
    assert pair.far("bytes(memory[:24])") == bytes(pair.memory.view("u8")[[3, 1, 0]])


@one_route
def test_mistakes_are_named(pair):
    peer, mine, theirs = pair.peer, pair.mine, pair.theirs
    ours, far = mine.blocks(8), theirs.blocks(8)
    stranger = carpool.TransferEngine().register(bytearray(8))
    for call, words in [
        (lambda: peer.write(theirs, mine, []), "comes first"),
        (lambda: peer.write(stranger, theirs, [(0, 0, 1)]), "not registered with"),
        (lambda: pair.engine.connect(peer.address).read(mine, theirs, []), "through this peer"),
        (lambda: peer.read(pair.engine.register(b"abc"), theirs, [(0, 0, 1)]), "read-only"),
        (lambda: pair.write((0, 0, 8)), "rows of three"),
        (lambda: pair.write([(0, 0)]), "rows of three"),
        (lambda: pair.write([(0, 0, 2**64)]), "rows of three"),
        (lambda: pair.write(np.ones((2, 3))), "rows of three"),
        (lambda: pair.write([], notify=bytes(65537)), "at most 65536"),
        (lambda: pair.write([], deadline=-1), "deadline"),
        (lambda: peer.write_blocks(ours, [0], far, [0, 1]), "1 local block ids, but 2"),
        (lambda: peer.write_blocks(ours, [0.5], far, [0]), "integers"),
        (lambda: peer.write_blocks(ours, np.array([-1], np.int8), far, [0]), "id -1"),
        (lambda: peer.write_blocks(ours, [0], theirs.blocks(4), [0]), "8 bytes, but remote ones 4"),
        (lambda: peer.write_blocks([ours, ours], [0], [far], [0]), "2 local layers, but 1"),
        (lambda: peer.write_blocks([], [0], [], [0]), "no layers"),
        (lambda: peer.write_blocks(mine, [0], theirs, [0]), "blocks"),
        (lambda: mine.blocks(8, stride=4), "overlap"),
        (lambda: ours.slice(4, 8), "0 fit in a block's 8"),
        (lambda: ours.slice(0, 1, stride=2).slice(0, 1), "already"),
        (lambda: pair.engine.register(b"", metadata=bytes(1025)), "at most 1024"),
        (lambda: pair.write([], stream=0), "which card"),
        (lambda: carpool.TransferEngine(peer_timeout=0), "at least 0.1"),
        (lambda: mine.blocks(MIB, offset=1, count=32), "31 fit"),
        (lambda: pair.engine.register(np.ones((4, 4))[:, :2]), "gaps"),
        (lambda: pair.engine.register(b"abc", "name", "rw"), "read-only"),
        (lambda: pair.engine.connect(peer.address, transport="pigeon"), "not a transport"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    with pytest.raises(FileExistsError):
        pair.far("engine.register(b'', 'kv')")


@one_route
def test_a_dense_array_is_registered_in_storage_order(pair):
    base = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    for view in (base.T, base.numpy()[::-1]):
        pair.far("memory[:6] = 0")
        pair.peer.write(pair.engine.register(view), pair.theirs, [(0, 0, 6)]).wait()
        assert pair.far("memory[:6].tolist()") == [0, 1, 2, 3, 4, 5]


@one_route
def test_parts_of_pool_memory_are_mapped_unless_private(pair):
    pair.far(f"""
memory[{3 * MIB + 5}] = 42
engine.register(memory[{3 * MIB + 5}:{6 * MIB}], "part")
engine.register(carpool.publish("sealed", {{"a": b"x", "b": b"y"}}).tensors()["b"], "sealed")
private = carpool.open("sealed", access="copy_on_write")
memoryview(private)[0] = 43
engine.register(private, "private")
""")
    for name, transport, value in [
        ("part", "mapped", 42),
        ("sealed", "mapped", 121),
        ("private", "copy", 43),
    ]:
        region = pair.peer.region(name)
        pair.peer.read(pair.mine, region, [(0, 0, 1)]).wait()
        assert (region.transport, pair.memory[0]) == (transport, value)


@one_route
def test_a_peer_can_fill_a_draft(pair):
    pair.far("draft = carpool.create('pulled', 8); filled = engine.register(draft, 'draft', 'rw')")
    remote = pair.peer.region("draft")
    pair.peer.write(pair.mine, remote, [(0, 0, 8)]).wait()
    with pytest.raises(OSError, match="deregister it first"):
        pair.far("draft.publish()")
    pair.far("filled.deregister(); draft.publish()")
    assert bytes(carpool.open("pulled")) == bytes(pair.memory[:8])


@pytest.mark.parametrize("transport", [None, "tcp"])
def test_a_notification_that_has_succeeded_is_there_at_once(transport):
    with carpool.TransferEngine("127.0.0.1:0") as target, carpool.TransferEngine() as engine:
        peer = engine.connect(target.address, transport)
        for _ in range(2000):
            peer.notify(b"x").wait()
            assert len(target.notifications(0)) == 1
