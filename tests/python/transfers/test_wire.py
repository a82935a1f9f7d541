"""What a target accepts from the wire."""

import contextlib
import errno
import random
import struct
import time

import pytest

import carpool
from raw_peer import (
    ASK_KEY,
    BUNDLE,
    KINDS,
    LARGE_PUT,
    LOOKUP,
    PING,
    PONG,
    PROOF,
    READ,
    RECEIPT,
    REPLY,
    WRITE,
    RawPeer,
    header,
)
from support import MIB, eventually, fd_count


@pytest.fixture
def engine():
    with carpool.TransferEngine("127.0.0.1:0", threads=2) as listening:
        yield listening


def joined(engine, *names, **options):
    peer = RawPeer(engine.address)
    assert peer.shake_hands(**options)[:2] == (PROOF, 0)
    peer.offers = [peer.look_up(name, grant)[2] for grant, name in enumerate(names, 1)]
    return peer


def test_nothing_is_served_before_the_proof(engine):
    engine.register(b"private", "kv")
    early, wrong = RawPeer(engine.address), RawPeer(engine.address)
    early.send(LOOKUP, b"kv")
    assert early.receive() is None
    assert wrong.shake_hands(b"a guess") == (PROOF, errno.EACCES, b"")
    assert wrong.receive() is None


def test_a_stream_needs_the_secret_and_its_link_and_room(engine):
    link = joined(engine)
    stranger = RawPeer(engine.address).shake_hands(b"a guess", flags=1, link=link.transcript)
    assert stranger == (PROOF, errno.EACCES, b"")
    streams = [link.stream(), link.stream()]
    for transcript in (b"another link", link.transcript):
        surplus = RawPeer(engine.address)
        surplus.shake_hands(flags=1, link=transcript)
        assert surplus.receive() is None
    link.socket.close()
    assert [each.receive() for each in streams] == [None, None]


def test_silent_strangers_do_not_keep_peers_out(engine):
    before = fd_count()
    strangers = [RawPeer(engine.address) for _ in range(200)]
    assert fd_count() - before <= 200 + 128
    engine.connect(engine.address, "tcp", timeout=30)
    assert strangers[0].receive() is None


@pytest.mark.parametrize("on_stream", [False, True])
def test_the_target_checks_every_access(engine, on_stream):
    memory, sealed = bytearray(64), bytearray(8)
    region = engine.register(memoryview(memory)[16:48], "kv", "rw")
    engine.register(sealed, "sealed")
    link = joined(engine, b"kv", b"sealed", version=2, extra=b"from a later release")
    assert [each[8:] for each in link.offers] == [
        struct.pack("<I172x", n) for n in (1, 0)
    ]  # no address
    peer = link.stream() if on_stream else link
    assert (
        peer.access(WRITE, 31, 2) == peer.access(READ, 2**64 - 1, 2) == (REPLY, errno.EINVAL, b"")
    )
    assert peer.access(WRITE, 0, 1, grant=2)[1] == errno.EACCES
    assert peer.access(WRITE, 0, 1, grant=3)[1] == errno.ESTALE
    assert peer.access(WRITE, 31, 1) == (REPLY, 0, b"")
    region.fence(timeout=0)
    link.receive()
    assert peer.access(WRITE, 0, 1)[1] == errno.ECANCELED
    assert peer.access(READ, 30, 2, ticket=1) == (REPLY, 0, b"\0x")
    assert (memory, sealed) == (bytes(47) + b"x" + bytes(16), bytes(8))


def test_the_target_checks_every_atomic(engine):
    memory = bytearray(16)
    engine.register(memory, "kv", "rw"), engine.register(bytearray(8), "sealed")
    peer = joined(engine, b"kv", b"sealed")
    assert [peer.add(16), peer.add(4), peer.add(2**64 - 4, 4)] == [errno.EINVAL] * 3
    assert peer.add(0, grant=2) == errno.EACCES
    peer.access(WRITE, 16, 1)
    assert peer.add(0, follows=True) == errno.ECANCELED
    peer.access(WRITE, 0, 1)
    assert (peer.add(12, 4, follows=True), memory) == (0, b"x" + bytes(11) + b"\1\0\0\0")


def test_a_fence_cuts_off_a_write_that_has_half_come(engine):
    memory = bytearray(MIB)
    region = engine.register(memory, "kv", "rw")
    link = joined(engine, b"kv")
    stream = link.stream()
    stream.socket.sendall(header(WRITE, 16 + MIB, count=1) + struct.pack("<QQ", 0, MIB) + b"early")
    eventually(lambda: memory.startswith(b"early"))
    region.fence(timeout=0)
    stream.socket.sendall(b"!" * (MIB - 5))
    assert (stream.receive(), memory.count(b"!")) == ((REPLY, errno.ECANCELED, b""), 0)


def test_a_read_that_has_half_gone_shows_nothing_from_after_a_fence(engine):
    memory = bytearray(b"o" * MIB)
    region = engine.register(memory, "kv")
    link = joined(engine, b"kv")
    stream = link.stream()
    for _ in range(60):  # more than the sockets hold
        stream.send(READ, struct.pack("<QQ", 0, MIB), count=1)
    time.sleep(0.2)
    region.fence(timeout=0)
    memory[:] = b"n" * MIB
    replies = {stream.receive() for _ in range(60)}
    assert replies == {(REPLY, 0, b"o" * MIB), (REPLY, errno.ECANCELED, b"")}


def test_a_peer_that_asks_and_never_reads_is_dropped(engine):
    engine.register(bytes(MIB), "kv")
    for on_stream, size in [(False, MIB // 4), (True, MIB)]:
        link = joined(engine, b"kv")
        peer = link.stream() if on_stream else link
        with pytest.raises(ConnectionError):
            for _ in range(1_000_000):
                peer.send(READ, struct.pack("<QQ", 0, size), count=1)


def test_ucx_is_not_given_to_a_process_here_that_hides_its_user(engine):
    engine.register(b"private", "kv")
    peer = joined(engine, b"kv", flags=4)
    peer.send(PING)
    assert peer.receive() == (PONG, 0, b"")
    peer.send(ASK_KEY)
    assert peer.receive() is None


def test_malformed_frames_end_only_their_connection(engine):
    memory, generator = bytearray(8), random.Random(2)
    mine = engine.register(memory, "kv")
    good = engine.connect(engine.address, "tcp")
    theirs = good.region("kv")
    before = fd_count()
    for number in range(300):
        link = joined(engine, b"kv")
        peer = link.stream() if number % 2 else link
        with link.socket, peer.socket, contextlib.suppress(OSError):
            for _ in range(4):
                body = generator.randbytes(generator.choice([0, 0, 16, 17, 32, 184, 300]))
                numbers = (generator.choice([0, 1, 2**60, 2**64 - 1]) for _ in range(3))
                peer.send(generator.randrange(KINDS + 2), body, *numbers)
            peer.socket.sendall(header(WRITE, 2**32 - 1))
            while peer.receive():
                continue
    good.read(mine, theirs, [(0, 0, 8)]).wait()
    assert memory == bytes(8)
    eventually(lambda: fd_count() <= before)


def entry(kind, offset, length, payload=b"", grant=1, operation=0):
    return struct.pack("<QQIBB2x", grant, offset, length, kind, operation) + payload


def put(offset, data, grant=1):
    return entry(1, offset, len(data), data, grant)


def add(offset, width=8, grant=1):
    return entry(4, offset, width, struct.pack("<Q", 1), grant, operation=1)


def test_a_bundle_is_applied_in_order_and_answered_only_if_it_asks(engine):
    engine.register(memory := bytearray(16), "kv", "rw")
    peer = joined(engine, b"kv")
    peer.send(BUNDLE, put(0, b"abc"))
    peer.send(LARGE_PUT, b"defgh", value=3)
    peer.send(BUNDLE, add(0) + entry(2, 0, 2) + put(8, b"!"), value=1)
    assert peer.receive() == (RECEIPT, 0, b"abcdefgh" + b"bb")
    assert memory == b"bbcdefgh!" + bytes(7)


@pytest.mark.parametrize(
    ("bad", "code"),
    [
        (put(8191, b"xx"), errno.EINVAL),
        (put(2**64 - 1, b"xx"), errno.EINVAL),
        (put(0, b"x", grant=3), errno.ESTALE),
        (entry(2, 0, 1, grant=2) + put(0, b"x", grant=2), errno.EACCES),
        (add(0, grant=2), errno.EACCES),
        (add(9), errno.EINVAL),
        (add(8, width=2), errno.EPROTO),
        (entry(1, 8, 8000), errno.EPROTO),
        (entry(2, 0, 4096) + entry(2, 0, 1), errno.EPROTO),
        (entry(9, 0, 1), errno.EPROTO),
    ],
    ids=lambda each: "" if isinstance(each, bytes) else None,
)
def test_nothing_behind_a_refused_entry_is_applied(engine, bad, code):
    engine.register(memory := bytearray(8192), "kv", "rw")
    engine.register(sealed := bytearray(8), "sealed")
    peer = joined(engine, b"kv", b"sealed")
    peer.send(BUNDLE, put(0, b"a") + bad + put(1, b"b"))
    assert (peer.receive(), peer.receive()) == ((RECEIPT, code, b""), None)
    assert memory + sealed == b"a" + bytes(8199)


def test_a_large_put_stops_at_a_fence(engine):
    region = engine.register(memory := bytearray(200_000), "kv", "rw")
    peer = joined(engine, b"kv")
    peer.socket.sendall(header(LARGE_PUT, len(memory)) + b"x" * 1000)
    eventually(lambda: memory[999])
    region.fence()
    peer.socket.sendall(b"x" * 1000)
    replies = list(iter(peer.receive, None))
    assert replies[-1] == (RECEIPT, errno.ECANCELED, b"") and memory.count(b"x") == 1000
