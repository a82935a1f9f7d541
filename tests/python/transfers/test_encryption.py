"""Engines that encrypt, through a relay that records and alters their traffic. The conformance
suite runs over TLS too, and the tests of export, the connector and OpenSHMEM have their own."""

import contextlib
import hashlib
import hmac
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import carpool
from relay import Relay
from support import MIB, eventually

SIZE, PROMPT = 2 * MIB, b"a user's prompt."


class Relayed:
    def __init__(self, encrypt=True):
        self.target = carpool.TransferEngine("127.0.0.1:0", encrypt=encrypt)
        self.source = carpool.TransferEngine(encrypt=encrypt)
        self.far, self.near = np.zeros(SIZE, np.uint8), bytearray(PROMPT * (SIZE // len(PROMPT)))
        self.target.register(self.far, "the region's name", "rw")
        self.mine = self.source.register(self.near)
        self.relay = Relay(self.target.address, by_record=encrypt)

    def connect(self):
        self.peer = self.source.connect(self.relay.address, "tcp")
        self.theirs = self.peer.region("the region's name")
        return self

    def write(self, size, **options):
        self.peer.write(self.mine, self.theirs, [(0, 0, size)], **options).wait(30)

    def read(self, size):
        self.peer.read(self.mine, self.theirs, [(0, 0, size)]).wait(30)

    def close(self):
        for each in self.source, self.target, self.relay:
            each.close()


@pytest.fixture
def link():
    with contextlib.closing(Relayed()) as made:
        yield made


@pytest.mark.parametrize("how", ["argument", "variable", "neither"])
def test_nothing_crosses_in_the_clear(monkeypatch, how):
    monkeypatch.setenv("CARPOOL_ENCRYPT", " True" if how == "variable" else "0")
    with contextlib.closing(Relayed(encrypt=how == "argument")) as link:
        link.connect().write(64, notify=b"a notification")
        link.write(SIZE)
        link.read(SIZE)
        assert link.far.tobytes() == link.near == PROMPT * (SIZE // len(PROMPT))
        assert link.peer.encrypted == (how != "neither") and len(link.relay.streams) >= 4
        for text in PROMPT, b"a notification", b"the region's name", b"carpool":
            assert link.relay.has_seen(text) == (how == "neither")


def flip(record, at):
    return record[:at] + bytes([record[at] ^ 1]) + record[at + 1 :]


ALTERATIONS = {
    "a changed byte": lambda record, earlier: flip(record, len(record) // 2),
    "a changed header": lambda record, earlier: flip(record, 2),
    "an earlier record": lambda record, earlier: earlier,
    "a record that is cut": lambda record, earlier: (record[:-1], True),
    "a record in the clear": lambda record, earlier: b"\x17\3\3\0\x20" + bytes(32),
}


@pytest.mark.parametrize("write", [True, False])
@pytest.mark.parametrize("size", [1000, SIZE])
@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_altered_bytes_end_the_connection_and_reach_no_region(link, alteration, size, write):
    """The first record with payload on each connection is altered."""
    link.connect()
    link.far[:] = 0 if write else 7
    before, hit = (link.far.tobytes(), bytes(link.near)), set()

    def alter(n, upward, record):
        if upward != write or len(record) < 1000 or n in hit:
            return record
        hit.add(n)
        stream = link.relay.streams[n, upward]
        return ALTERATIONS[alteration](record, last_record(stream[: -len(record)]))

    link.relay.alter = alter
    with pytest.raises(ConnectionError):
        (link.write if write else link.read)(size)
    link.target.close()
    assert hit and (link.far.tobytes(), link.near) == before


def last_record(stream):
    while len(stream) > (size := 5 + int.from_bytes(stream[3:5])):
        stream = stream[size:]
    return bytes(stream)


def test_a_replayed_atomic_is_applied_once(link):
    link.connect().peer.atomic(link.theirs, 0, "add", 1).wait(30)
    first = last_record(link.relay.streams[0, True])
    link.relay.alter = lambda n, upward, record: first if upward else record
    with pytest.raises(ConnectionError):
        link.peer.atomic(link.theirs, 0, "add", 1).wait(30)
    assert link.far[0] == 1


def test_the_cause_is_named(link):
    link.connect().relay.alter = lambda n, upward, record: record if upward else flip(record, 9)
    with pytest.raises(ConnectionError, match="changed, replayed or lost"):
        link.read(8)


def test_a_whole_connection_cannot_be_replayed(link):
    link.connect().write(64)
    link.far[:] = 0
    host, port = link.target.address.split(":")
    with socket.create_connection((host, port), 30) as again, contextlib.suppress(ConnectionError):
        again.sendall(link.relay.streams[0, True])
        while again.recv(65536):
            pass
    assert not link.far.any()


@pytest.mark.parametrize("upward", [True, False])
def test_a_changed_handshake_is_refused(link, upward):
    link.relay.alter = lambda n, way, record: flip(record, 20) if way == upward else record
    with pytest.raises(PermissionError, match="changed on its way"):
        link.connect()


def test_a_transfer_outlasts_the_gibibyte_after_which_keys_change():
    with (
        carpool.TransferEngine("127.0.0.1:0", encrypt=True) as target,
        carpool.TransferEngine(threads=1, encrypt=True) as source,
    ):
        far, near = np.zeros(MIB, np.uint8), np.arange(MIB // 8).view(np.uint8)
        target.register(far, "kv", "rw")
        peer = source.connect(target.address, "tcp")
        peer.write(source.register(near), peer.region("kv"), [(0, 0, MIB)] * 1100).wait(120)
        assert (far == near).all()


@pytest.mark.skipif(not shutil.which("openssl"), reason="it needs the command openssl")
@pytest.mark.parametrize("version", ["-tls1_3", "-tls1_2"])
def test_openssls_own_client_sees_tls_1_3_with_an_ephemeral_key(link, version):
    secret = hashlib.sha256(b"a secret for tests").digest()
    key = hmac.digest(secret, b"TLS between engines\0", "sha256").hex()
    order = ["openssl", "s_client", "-connect", link.target.address, version, "-psk_identity", "1"]
    ran = subprocess.run([*order, "-psk", key], input=b"", capture_output=True, timeout=60)
    assert (ran.returncode == 0) == (version == "-tls1_3")
    for words in b"Reused, TLSv1.3, Cipher is TLS_AES_128_GCM_SHA256", b"Temp Key: ":
        assert (words in ran.stdout) == (version == "-tls1_3")


@pytest.mark.parametrize(
    ("listener", "words"), [(False, "does not encrypt"), (True, "only encrypted connections")]
)
def test_there_is_no_falling_back(listener, words):
    with (
        carpool.TransferEngine("127.0.0.1:0", encrypt=listener) as target,
        carpool.TransferEngine(encrypt=not listener) as source,
        pytest.raises(ConnectionError, match=f"{target.address}: .*{words}"),
    ):
        source.connect(target.address)


def test_a_listener_logs_who_does_not_encrypt(spawn, capfd):
    far = spawn(CARPOOL_LOG="info:transfer")
    far("engine = carpool.TransferEngine('127.0.0.1:0', encrypt=True)")
    with carpool.TransferEngine() as engine, pytest.raises(ConnectionError):
        engine.connect(far("engine.address"))
    eventually(lambda: "127.0.0.1 has ended: it does not encrypt" in capfd.readouterr().err)


def test_another_secret_is_named(link, folder):
    (folder / "secret").write_text("another")
    with carpool.TransferEngine(encrypt=True) as other, pytest.raises(PermissionError) as error:
        other.connect(link.target.address)
    assert f"{link.target.address}: it has another secret" in str(error.value)


def test_ucx_is_refused_on_either_side(link, monkeypatch):
    with pytest.raises(OSError, match='"ucx" is forced, but cannot encrypt'):
        link.source.connect(link.target.address, "ucx")
    with carpool.TransferEngine() as plain, pytest.raises(OSError, match="peer refuses"):
        link.source.register(bytearray(8), "kv")
        plain.connect(link.source.address, "ucx").region("kv")
    monkeypatch.setenv("CARPOOL_TRANSPORT", "ucx")
    with pytest.raises(OSError, match="cannot encrypt"):
        carpool.TransferEngine(encrypt=True)


def test_on_one_machine_memory_is_still_mapped(link):
    link.target.register(memory := carpool.alloc(4096), "pooled")
    peer = link.source.connect(link.target.address)
    assert (peer.region("pooled").transport, peer.encrypted, memory.size) == ("mapped", False, 4096)


def test_a_value_that_is_neither_yes_nor_no_is_refused(monkeypatch):
    monkeypatch.setenv("CARPOOL_ENCRYPT", "tls")
    with pytest.raises(ValueError, match='CARPOOL_ENCRYPT is "tls"'):
        carpool.TransferEngine()


def test_without_openssl_it_says_so(tmp_path):
    no_plugin = shutil.ignore_patterns("*-tls.so*")
    shutil.copytree(Path(carpool.__file__).parent, tmp_path / "carpool", ignore=no_plugin)
    code = "import carpool; carpool.TransferEngine(); carpool.TransferEngine(encrypt=True)"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    ran = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert b"encryption needs OpenSSL 3" in ran.stderr


def test_a_program_that_uses_openssl_itself_may_fork_and_exit_mid_transfer():
    code = """if True:
        import ctypes, os, ssl, carpool
        ssl.create_default_context()
        def start():
            far, near = (carpool.TransferEngine("127.0.0.1:0", encrypt=True) for _ in "ab")
            far.register(bytearray(2**20), "kv", "rw")
            peer = near.connect(far.address, "tcp")
            mine, theirs = near.register(bytes(2**20)), peer.region("kv")
            peer.write(mine, theirs, [(0, 0, 2**20)]).wait()
            return far, peer.write(mine, theirs, [(0, 0, 2**20)] * 100_000)
        running = start()
        if os.fork():
            assert os.wait()[1] == 0
        else:
            running = start()
        ctypes.CDLL(None).exit(0)"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
