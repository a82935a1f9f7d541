"""Atomics and signals, over every transport."""

import zlib

import numpy as np
import pytest

import carpool
from pairs import ENDLESS, MAIN_ROUTES, SIZE
from support import MIB, eventually

main_routes = pytest.mark.parametrize("pair", MAIN_ROUTES, indirect=True)


def check_every_operation(peer, region, bits):
    """On the zeroed word at offset 8."""
    top = 1 << bits - 1
    steps = [
        (("add", -2), 2 * top - 2),
        (("add", 5), 3),
        (("or", top | 8), top | 11),
        (("and", top | 6), top | 2),
        (("xor", 3), top | 1),
        (("compare_swap", 7, 1), top | 1),
        (("compare_swap", 7, top | 1), 7),
        (("fetch",), 7),
        (("swap", top + 1), top + 1),
    ]
    before = 0
    for arguments, after in steps:
        assert peer.atomic(region, 8, *arguments, bits=bits).wait() == before, arguments
        before = after
    return bytes(8) + before.to_bytes(8, "little")


@main_routes
@pytest.mark.parametrize("bits", [32, 64])
def test_every_operation_gives_the_old_value_and_spares_its_neighbours(pair, bits):
    expected = check_every_operation(pair.peer, pair.theirs, bits)
    assert pair.far("bytes(memory[:24])") == expected + bytes(8)


def test_every_route_to_one_word_loses_nothing(spawn):
    engine, word = carpool.TransferEngine("127.0.0.1:0"), carpool.alloc(8)
    engine.register(word, "word", "rw")
    adders = {route: spawn() for route in MAIN_ROUTES}
    for route, child in adders.items():
        child("peer = carpool.TransferEngine().connect(to, route)", to=engine.address, route=route)
        child("word = peer.region('word')")
    engine.register(done := carpool.alloc(8), "done", "rw")
    adders.pop("mapped").begin("""
done, seen = peer.region('done'), 0
while not peer.atomic(done, 0, 'fetch').wait():
    peer.atomic(word, 0, 'add', 1 << 32).wait()
    seen += 1
peer.atomic(done, 0, 'swap', seen << 32).wait()
""")
    for child in adders.values():
        child.begin(
            "[each.wait() for each in [peer.atomic(word, 0, 'add', 1) for _ in range(8000)]]"
        )
    tickets = sorted(value % 2**32 for child in adders.values() for value in child.finish())
    done.write(b"\1")
    mapped = eventually(lambda: np.frombuffer(done, np.uint32)[1])
    assert tickets == list(range(24000))
    assert np.frombuffer(word, np.uint32).tolist() == [24000, mapped]


@main_routes
@pytest.mark.parametrize("size", [64, SIZE - 8])
def test_a_signal_follows_its_bytes_and_precedes_the_notification(pair, size):
    pair.far.begin(
        f"while not memory[-8]: pass\nseen = zlib.crc32(memory[:{size}][::-4096].copy())"
    )
    signal = carpool.Atomic(pair.theirs, SIZE - 8, "add", 3)
    pair.write([(0, 0, size)], signal=signal).wait()
    pair.far.finish()
    assert pair.far("seen") == zlib.crc32(pair.memory[:size][::-4096].copy())
    pair.far.begin("engine.notifications(None) and int(memory[-8])")
    pair.read([(0, 0, size)], signal=signal, notify=b"")
    assert pair.far.finish() == 6


@pytest.mark.parametrize("pair", ["tcp"], indirect=True)
def test_the_signal_of_a_small_read_leaves_with_it(pair):
    pair.far.stop()
    read = pair.read([(0, 0, 8)], signal=carpool.Atomic(pair.theirs, 8, "swap", 1))
    later = pair.peer.atomic(pair.theirs, 8, "fetch")
    pair.far.resume()
    read.wait()
    assert later.wait() == 1


@main_routes
def test_a_failed_request_does_not_signal(pair):
    pair.far("flag = np.zeros(1, np.uint64); engine.register(flag, 'flag', 'rw'); None")
    signal = carpool.Atomic(pair.peer.region("flag"), 0, "add", 1)
    running = pair.write(ENDLESS, signal=signal)
    pair.far("region.deregister()")
    for request in (running, pair.write([(0, 0, 8)], signal=signal)):
        with pytest.raises(OSError, match="deregistered"):
            request.wait()
    with pytest.raises(OSError, match="deregistered"):
        pair.peer.atomic(pair.theirs, 0, "fetch").wait()
    assert pair.peer.atomic(signal.region, 0, "fetch").wait() == 0


@pytest.mark.parametrize("pair", ["mapped", "tcp"], indirect=True)
def test_mistakes_are_named(pair):
    pair.far(f"engine.register(memory[4:{MIB}], 'odd'); None")
    peer, theirs, odd = pair.peer, pair.theirs, pair.peer.region("odd")
    assert peer.atomic(odd, 4, "fetch").wait() == 0
    with pytest.raises(PermissionError, match="reading only"):
        peer.atomic(odd, 4, "add", 1)
    for arguments, words in [
        ((odd, 0, "fetch"), "not aligned to 8"),
        ((theirs, SIZE, "fetch"), "outside"),
        ((theirs, 0, "subtract", 1), "one of"),
        ((theirs, 0, "add"), "needs a value"),
        ((theirs, 0, "compare_swap", 1), "needs a compare"),
        ((theirs, 0, "swap", 1, 2), "takes no compare"),
        ((theirs, 0, "add", 2**64), "must be from"),
        ((pair.mine, 0, "fetch"), "expected a RemoteRegion"),
    ]:
        with pytest.raises(ValueError, match=words):
            peer.atomic(*arguments)
