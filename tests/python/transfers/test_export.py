"""carpool export and carpool pull."""

import mmap
import os
import pty
import re
import struct
import subprocess

import numpy as np
import pytest

import carpool
from hosts import FAR, Hosts
from relay import Relay
from support import COMMAND, MIB, command, eventually, listing, noise, used

ELSEWHERE = {"CARPOOL_NAMESPACE": "elsewhere"}


@pytest.fixture
def export():
    started = []

    def start(*arguments, listen="127.0.0.1:0", prefix=()):
        order = [*prefix, COMMAND, "export", *arguments, "--listen", listen]
        started.append(process := subprocess.Popen(order, stdout=subprocess.PIPE, text=True))
        process.address, process.checksum = re.search(
            r" at (\S+): .*checksum (\w+)", process.stdout.readline()
        ).groups()
        return process

    yield start
    for process in started:
        with process:
            process.kill()


def pull(*arguments, status=0, **environment):
    return command(
        "pull", *arguments, status=status, env={**os.environ, **ELSEWHERE, **environment}
    )


def pulled():
    return [row for row in listing("ls", "--all") if row["namespace"] == "elsewhere"]


@pytest.mark.parametrize("transport", ["mapped", "tcp", "ucx"])
def test_a_pulled_model_is_the_same_segment(export, spawn, transport):
    weight = np.frombuffer(noise(20 * MIB), np.float32).reshape(-1, 512)
    tensors = {"weight": weight, "tied": weight.T, "empty": np.zeros((0, 2))}
    carpool.publish("team/model", tensors, metadata={"é": "1"}, key="v7")
    carpool.create("nothing", 0).publish()
    exporter = export("team/model", "nothing")
    forced = transport.replace("mapped", "")
    said = pull(exporter.address, "team/model", CARPOOL_TRANSPORT=forced)
    assert "3 tensors" in said and f"by {transport}" in said and exporter.checksum in said
    pull(exporter.address, "nothing", CARPOOL_TRANSPORT=forced)
    facts = (
        "(s := carpool.open('team/model')).key, s.metadata, s.writable, hash(bytes(s)), "
        "[(n, t.dtype, t.shape, t.strides, t.offset) for n, t in s.tensors().items()]"
    )
    assert spawn(PYTHONHASHSEED="0", **ELSEWHERE)(facts) == spawn(PYTHONHASHSEED="0")(facts)
    assert "--replace" in pull(exporter.address, "team/model", status=1)
    assert "version 2" in pull(exporter.address, "team/model", "--replace")
    exporter.terminate()
    assert exporter.wait() == 0


@pytest.mark.kinds("cuda", "ascend")
@pytest.mark.parametrize("transport", ["", "tcp"])
def test_a_segment_goes_from_a_card_to_a_card(device, export, spawn, transport):
    data = noise(9 * MIB)
    spawn()("carpool.publish('model', {'a': data}, device).close()", data=data, device=str(device))
    pull(export("model").address, "model", "--device", device, CARPOOL_TRANSPORT=transport)
    assert spawn(**ELSEWHERE)("(s := carpool.open('model')).device, s.read()") == (device, data)


def test_changed_bytes_publish_nothing(export):
    segment = carpool.create("table", 20 * MIB).publish(writable=True)
    exporter = export("table")
    segment.write(b"\1", 17 * MIB)
    assert f"offset {16 * MIB} have the wrong checksum" in pull(exporter.address, "table", status=1)
    assert (pulled(), used()) == ([], 20 * MIB)


@pytest.mark.parametrize("victim", ["export", "pull", None])
def test_between_hosts_a_pull_shows_progress_and_a_broken_one_publishes_nothing(
    export, spawn, victim
):
    hosts = Hosts(spawn)
    carpool.publish("model", {"a": noise(40 * MIB)})
    exporter = export("model", listen=f"{FAR}:0", prefix=hosts.on(hosts.far))
    hosts.limit(hosts.far, "400mbit", "1m")
    screen, terminal = pty.openpty()
    order = [*hosts.on(hosts.near), COMMAND, "pull", exporter.address, "model"]
    with subprocess.Popen(order, stderr=terminal, env={**os.environ, **ELSEWHERE}) as puller:
        assert b"% of 40 MiB" in os.read(screen, 1000)
        if victim:
            (exporter if victim == "export" else puller).kill()
    assert (puller.returncode == 0, len(pulled())) == (not victim, not victim)
    eventually(lambda: used() == (40 if victim else 80) * MIB)
    os.close(screen), os.close(terminal)


def test_addresses_may_be_typed_as_urls(export):
    carpool.publish("model", {"a": b"x"})
    address = export("model", listen="TCP://127.0.0.1:0/").address
    assert "by tcp" in pull(f"tcp://{address}/\n", "model", CARPOOL_TRANSPORT="TCP")


def test_an_export_keeps_no_notifications_and_has_fds_for_many_pulls(export):
    carpool.publish("model", {"a": b"x"})
    address = export("model", prefix=["prlimit", "--nofile=64:1024"]).address
    with carpool.TransferEngine(threads=1) as engine:
        first, *others = (engine.connect(address, "tcp", timeout=5) for _ in range(100))
        with pytest.raises(ConnectionError):
            first.notify(b"unwanted").wait()
            first.region("absent", timeout=5)
        assert all(each.region("model").size for each in others)


def test_a_wrong_manifest_is_refused_before_memory_is_taken():
    label = struct.pack("<16s48s24x", b"carpool export", b"manifest")
    with carpool.TransferEngine() as engine, mmap.mmap(-1, 2048 * MIB) as more_than_the_pool:
        engine.register(more_than_the_pool, "model", metadata=label)
        engine.register(b"short", "manifest")
        assert "manifest has the wrong size" in pull(engine.address, "model", status=1)
        engine.close()


def test_mistakes_are_named(export, folder):
    carpool.publish("model", {"a": b"x"})
    address = export("model").address
    engine = carpool.TransferEngine()
    engine.register(b"x", "kv")
    (folder / "other").write_text("another secret")
    assert "not exported" in pull(address, "absent", status=1)
    assert "not a segment" in pull(engine.address, "kv", status=1)
    assert "not an address" in pull("model", address, status=1)
    assert "CARPOOL_SECRET_FILE" in pull(
        address, "model", status=1, CARPOOL_SECRET_FILE=folder / "other"
    )
    assert "twice" in command("export", "a", "a", "--listen", "127.0.0.1:0", status=1)
    assert "--listen" in command("export", "model", status=2)
    assert "in use" in command("export", "model", "--listen", address, status=1)
    assert "absent" in command("export", "absent", "--listen", "127.0.0.1:0", status=1)


def test_an_encrypted_export_serves_only_those_who_encrypt(export):
    carpool.publish("model", {"weight": b"secret weights. " * 100_000})
    exporter = export("model", "--encrypt")
    assert "only encrypted" in pull(exporter.address, "model", status=1)
    relay = Relay(exporter.address)
    assert exporter.checksum in pull(relay.address, "model", "--encrypt", CARPOOL_TRANSPORT="tcp")
    relay.close()
    assert sum(map(len, relay.streams.values())) > 1_600_000 and not relay.has_seen(b"secret")
