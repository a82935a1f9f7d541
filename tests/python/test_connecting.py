"""Addresses, the shared secret, and what a target accepts from the wire."""

import contextlib
import errno
import hashlib
import hmac
import os
import random
import shutil
import socket
import struct
import subprocess
import threading

import pytest

import carpool
from pairs import SERVE
from support import MIB, eventually, fd_count, needs_root

HELLO, PROOF, LOOKUP, GRANT = 1, 2, 3, 4
WRITE, READ, NOTIFY, REPLY = 10, 11, 12, 13


class RawPeer:
    """Speaks version 1 of the protocol, as a released library would."""

    def __init__(self, address):
        host, port = address.split(":")
        self.socket = socket.create_connection((host, int(port)), timeout=30)

    def send(self, kind, body=b"", grant=1, value=0, count=0):
        self.socket.sendall(struct.pack("<HHIQQQ", kind, 0, len(body), grant, value, count) + body)

    def receive(self):
        """Gives the kind, status and body; or None if the engine has hung up."""
        with contextlib.suppress(ConnectionError):
            if header := self.socket.recv(32, socket.MSG_WAITALL):
                kind, status, size = struct.unpack_from("<HHI", header)
                return kind, status, self.socket.recv(size, socket.MSG_WAITALL) if size else b""
        return None

    def shake_hands(self, secret=b"a secret for tests", version=1, extra=b""):
        hello = struct.pack("<8sIIQ32s272s", b"carpool", version, 0, 5, b"nonce", b"raw") + extra
        self.send(HELLO, hello)
        digests = (hashlib.sha256(each).digest() for each in (hello, self.receive()[2]))
        transcript = hashlib.sha256(b"".join(digests)).digest()
        self.send(PROOF, hmac.digest(hashlib.sha256(secret).digest(), b"\1" + transcript, "sha256"))
        return self.receive()

    def access(self, kind, offset, length, grant=1, ticket=0):
        data = b"x" * length if kind == WRITE else b""
        self.send(kind, struct.pack("<QQ", offset, length) + data, grant, ticket, count=1)
        return self.receive()


@pytest.fixture
def engine():
    with carpool.TransferEngine("127.0.0.1:0") as listening:
        yield listening


def test_another_secret_is_refused_by_name(engine, spawn, folder):
    (folder / "other").write_text("another secret")
    with pytest.raises(PermissionError, match="CARPOOL_SECRET_FILE"):
        stranger = spawn(CARPOOL_SECRET_FILE=str(folder / "other"))
        stranger("carpool.TransferEngine().connect(address)", address=engine.address)


def test_a_secret_survives_an_editor(engine, folder):
    (folder / "secret").write_bytes(b"\xef\xbb\xbfa secret for tests \r\n\r\n")
    assert carpool.TransferEngine().connect(engine.address).address == engine.address


@pytest.mark.parametrize("contents", [None, b" \n", bytes(5000)], ids=["absent", "empty", "long"])
def test_a_useless_secret_is_refused(folder, contents):
    (folder / "secret").unlink()
    if contents is not None:
        (folder / "secret").write_bytes(contents)
    with pytest.raises((FileNotFoundError, ValueError), match="CARPOOL_SECRET_FILE"):
        carpool.TransferEngine()


def test_racing_engines_make_one_private_secret(spawn, folder):
    racers = [spawn(CARPOOL_SECRET_FILE="", XDG_CONFIG_HOME=str(folder / "new")) for _ in range(4)]
    for racer in racers:
        racer("None")
    for racer in racers:
        racer.begin("(engine := carpool.TransferEngine()).address")
    addresses = [racer.finish() for racer in racers]
    racers[0]("for each in addresses: engine.connect(each)", addresses=addresses)
    (made,) = (folder / "new" / "carpool").iterdir()
    assert (made.name, made.stat().st_mode & 0o777) == ("secret", 0o600)


def test_addresses(engine):
    assert carpool.TransferEngine().address.startswith("@carpool-")
    assert carpool.TransferEngine("127.0.0.1:0", advertise="far:7").address == "far:7"
    assert carpool.TransferEngine("127.0.0.1:0", advertise="far").address.split(":")[1] != "0"
    engine.connect(engine.address.replace("127.0.0.1", "localhost"))
    with pytest.raises(OSError, match="in use"):
        carpool.TransferEngine(engine.address)
    for bad in ("", "127.0.0.1", "::1:80", "127.0.0.1:99999", "tcp://127.0.0.1:1"):
        with pytest.raises(ValueError, match="address"):
            engine.connect(bad)
    with pytest.raises(ConnectionRefusedError, match="this machine"):
        engine.connect("@carpool-0")


@pytest.mark.parametrize("answer", [None, b"HTTP/1.1 400 Bad Request\r\n" * 2, "echo"])
def test_connecting_to_something_else_fails(engine, answer):
    def serve():
        with server.accept()[0] as connection, contextlib.suppress(OSError):
            while received := connection.recv(4096):
                connection.sendall(received if answer == "echo" else answer or b"")

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve).start()
        expected = {None: TimeoutError, "echo": PermissionError}.get(answer, ConnectionError)
        with pytest.raises(expected):
            engine.connect(f"127.0.0.1:{server.getsockname()[1]}", timeout=30 if answer else 0.1)


def test_nothing_is_served_before_the_proof(engine):
    engine.register(b"private", "kv")
    early, wrong = RawPeer(engine.address), RawPeer(engine.address)
    early.send(LOOKUP, b"kv")
    assert early.receive() is None
    assert wrong.shake_hands(b"a guess") == (PROOF, errno.EACCES, b"")
    assert wrong.receive() is None


def test_silent_strangers_do_not_keep_peers_out(engine):
    before = fd_count()
    strangers = [RawPeer(engine.address) for _ in range(200)]
    assert fd_count() - before <= 200 + 128
    engine.connect(engine.address, "tcp", timeout=30)
    assert strangers[0].receive() is None


def test_the_target_checks_every_access(engine):
    memory, sealed = bytearray(64), bytearray(8)
    region = engine.register(memoryview(memory)[16:48], "kv", "rw")
    engine.register(sealed, "sealed")
    peer = RawPeer(engine.address)
    assert peer.shake_hands(version=2, extra=b"from a later release")[:2] == (PROOF, 0)
    for grant, name in enumerate([b"kv", b"sealed"], 1):
        peer.send(LOOKUP, name, grant)
        assert peer.receive()[2][8:] == struct.pack("<I84x", grant == 1)  # and so, no address
    assert (
        peer.access(WRITE, 31, 2) == peer.access(READ, 2**64 - 1, 2) == (REPLY, errno.EINVAL, b"")
    )
    assert peer.access(WRITE, 0, 1, grant=2)[1] == errno.EACCES
    assert peer.access(WRITE, 0, 1, grant=3)[1] == errno.ESTALE
    assert peer.access(WRITE, 31, 1) == (REPLY, 0, b"")
    region.fence(timeout=0)
    peer.receive()
    assert peer.access(WRITE, 0, 1)[1] == errno.ECANCELED
    assert peer.access(READ, 30, 2, ticket=1) == (REPLY, 0, b"\0x")
    assert (memory, sealed) == (bytes(47) + b"x" + bytes(16), bytes(8))


def test_malformed_frames_end_only_their_connection(engine):
    memory, generator = bytearray(8), random.Random(2)
    mine = engine.register(memory, "kv")
    good = engine.connect(engine.address, "tcp")
    theirs = good.region("kv")
    before = fd_count()
    for _ in range(300):
        peer = RawPeer(engine.address)
        peer.shake_hands()
        with peer.socket, contextlib.suppress(OSError):
            peer.send(LOOKUP, b"kv")
            for _ in range(4):
                body = generator.randbytes(generator.choice([0, 0, 16, 17, 96, 300]))
                numbers = (generator.choice([0, 1, 2**60, 2**64 - 1]) for _ in range(3))
                peer.send(generator.randrange(18), body, *numbers)
            peer.socket.sendall(struct.pack("<HHI24x", WRITE, 0, 2**32 - 1))
            while peer.receive():
                continue
    good.read(mine, theirs, [(0, 0, 8)]).wait()
    assert memory == bytes(8)
    eventually(lambda: fd_count() <= before)


@needs_root
def test_another_network_namespace_is_reached_by_tcp(spawn):
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("network namespaces cannot be made here")
    near, far = spawn(["unshare", "--net"]), spawn(["unshare", "--net"])
    assert near("os.readlink('/proc/self/ns/net')") != os.readlink("/proc/self/ns/net")
    far("None")
    assert near(f"os.system('ip link add near type veth peer name far netns {far.pid}')") == 0
    for child, name, number in [(near, "near", 1), (far, "far", 2)]:
        order = f"ip address add 192.0.2.{number}/24 dev {name} && ip link set {name} up"
        assert child("os.system(order)", order=order) == 0
    far(SERVE, listen="192.0.2.2:0", size=MIB, pooled=True)
    near("engine = carpool.TransferEngine()", address=far("engine.address"))
    near("peer = engine.connect(address); theirs = peer.region('kv')")
    near("peer.write(engine.register(b'abc'), theirs, [(0, 0, 3)]).wait()")
    assert (near("theirs.transport"), far("bytes(memory[:3])")) == ("tcp", b"abc")
    with pytest.raises(OSError, match="cannot reach another machine"):
        near("engine.connect(address, 'mapped')")
