"""The first release's own package beside today's: as a client, as a daemon that is upgraded, and as
a peer. scripts/first-release builds it."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import carpool
from pairs import MAIN_ROUTES, ROUTES, SERVE
from pes import FAMILIES, launch, passed_cases, written_cases
from support import COMMAND, MIB, ROOT, command, eventually, listing, noise, row_of, used

RELEASE = ROOT / "build" / "first-release"
OLD_COMMAND = RELEASE / "carpool" / "bin" / "carpool"
DATA = noise(4 * MIB)

pytestmark = pytest.mark.skipif(
    not RELEASE.exists(), reason="scripts/first-release needs the git history"
)

MODEL = """
group = carpool.Group("model")
with group.turn(30):
    weights, cache = group.alloc(len(data)), group.alloc(len(data), on_sleep="discard")
    weights.write(data)
"""
CHECK = """
with group.turn(30) as turn:
    assert weights.read() == data and turn.lost == [cache]
"""
EXCHANGE = """
engine, memory = carpool.TransferEngine(), np.frombuffer(bytearray(data), np.uint8)
mine, peer = engine.register(memory), engine.connect(address, transport=forced)
theirs, half = peer.region("kv"), len(data) // 2
peer.write(mine, theirs, [(0, 0, half)], notify=b"written").wait()
peer.read(mine, theirs, [(half, 0, half)]).wait()
"""


@pytest.fixture
def start(spawn):
    """start("old") or start("new") gives a process with that package."""

    def start_one(age, **options):
        child = spawn(**options, **({"PYTHONPATH": str(RELEASE)} if age == "old" else {}))
        assert child("carpool.__file__").startswith(str(RELEASE)) == (age == "old")
        return child

    return start_one


@pytest.fixture
def upgrade(daemon, folder):
    """Replaces the test's daemon with the release's, and gives the function that upgrades it."""
    for part in "bin", "lib":
        shutil.copytree(RELEASE / "carpool" / part, folder / part)
    daemon.end()
    daemon.__init__("--pool", "host=12M", program=folder / "bin" / "carpool")

    def install():
        for part in "bin", "lib":
            for file in filter(Path.is_file, (Path(COMMAND).parents[1] / part).iterdir()):
                os.rename(shutil.copy(file, folder / "new"), folder / part / file.name)
        return (folder / "bin" / "carpool").stat().st_ino

    return install


def old_command(*arguments):
    return subprocess.check_output([OLD_COMMAND, *arguments], text=True)


def test_its_programs_share_segments_with_todays(start):
    old = start("old")
    old("carpool.publish('old', {'a': np.arange(9.0).reshape(3, 3)}).close()")
    assert (
        np.from_dlpack(carpool.open("old").tensors()["a"]) == np.arange(9.0).reshape(3, 3)
    ).all()
    carpool.publish("new", {"b": np.arange(5, dtype=np.int16)}).close()
    assert old("np.from_dlpack(carpool.open('new').tensors()['b']).tolist()") == [0, 1, 2, 3, 4]
    assert old("sorted(each.name for each in carpool.segments())") == ["new", "old"]
    old_command("rm", "new")
    assert "old" in old_command("ls") and "new" not in old_command("ls")


@pytest.mark.parametrize("ages", [("old", "new"), ("new", "old")])
def test_its_groups_take_turns_with_todays(restart, start, ages):
    restart("--pool", "host=12M")
    first, second = map(start, ages)
    for child in first, second:
        child(MODEL, data=DATA)
    for child, other in (first, second), (second, first):
        assert child("weights.asleep")
        child(CHECK)
        assert other("weights.asleep")


@pytest.mark.parametrize("how", ["its own restart", "restart", "crash"])
def test_an_upgrade_from_its_daemon_loses_nothing(upgrade, daemon, start, how):
    holder, awake = start("old", CARPOOL_JOB="held"), start("old")
    holder(MODEL + "group.sleep()", data=DATA)
    holder("carpool.set_job(priority=7)")
    awake("carpool.publish('s', {'a': data}).close(); buffer = carpool.alloc(2**21)", data=DATA)
    before, installed = used(), upgrade()
    if how == "crash":
        daemon.crash()
    else:
        (command if how == "restart" else old_command)("restart")
    report = listing("doctor")
    assert os.stat(f"/proc/{report['daemon_pid']}/exe").st_ino == installed
    eventually(lambda: {holder.pid, awake.pid} <= {row["pid"] for row in listing("ps")})
    eventually(lambda: used() == before)
    assert bytes(carpool.open("s")) == DATA and row_of(holder)["priority"] == 7
    awake("buffer.close(); carpool.remove('s')")
    holder(CHECK)


def test_todays_programs_work_with_its_daemon(upgrade, start):
    new = start("new")
    new("carpool.publish('s', {'a': data}).close()", data=DATA)
    assert start("old")("bytes(carpool.open('s'))") == DATA
    new(MODEL + "group.sleep()")
    new(CHECK)
    with pytest.raises(OSError, match="too old for this; restart it"):
        new("carpool.elastic(1)")


@pytest.mark.parametrize("route", MAIN_ROUTES)
@pytest.mark.parametrize("ages", [("old", "new"), ("new", "old")])
def test_its_engine_is_a_peer(start, ages, route):
    (initiator, target), (pooled, listen, forced, transport) = map(start, ages), ROUTES[route]
    target(SERVE, listen=listen, size=len(DATA), pooled=pooled)
    initiator(EXCHANGE, data=DATA, address=target("engine.address"), forced=forced)
    half = DATA[: len(DATA) // 2]
    assert initiator("theirs.transport, memory.tobytes()") == (transport, half * 2)
    assert target("[each.data for each in engine.notifications(timeout=30)]") == [b"written"]
    assert target("memory.tobytes()") == half + bytes(len(half))


def test_its_engine_cannot_touch_a_page_that_is_not_committed(start):
    old, new = start("old"), start("new")
    new("engine, kv = carpool.TransferEngine(), carpool.elastic(len(data))", data=DATA)
    new("region = engine.register(kv, 'kv', 'rw'); kv.commit(0, kv.size // 2)")
    old(EXCHANGE, data=DATA, address=new("engine.address"), forced=None)
    with pytest.raises(OSError, match="refuses this access"):
        old("peer.write(mine, theirs, [(0, half, 8)]).wait()")
    assert new("kv.read()") == DATA[: 2 * MIB] + bytes(2 * MIB)


def test_its_engine_is_refused_by_one_that_encrypts_and_named(start):
    old = start("old")
    old("engine = carpool.TransferEngine('127.0.0.1:0')")
    with carpool.TransferEngine("127.0.0.1:0", encrypt=True) as new:
        with pytest.raises(ConnectionError, match=f"{old('engine.address')}: it does not encrypt"):
            new.connect(old("engine.address"))
        with pytest.raises(ConnectionError):
            old("engine.connect(address)", address=new.address)


def launch_mixed(cases, *names, **options):
    """PE 1 of 3 has the release's library."""
    old = f"LD_LIBRARY_PATH={RELEASE}/carpool/lib"
    script = f'case $CARPOOL_LAUNCH in 1/*) export {old};; esac; exec "$@"'
    return launch(3, "sh", "-c", script, "sh", cases, *names, CARPOOL_TRANSPORT="tcp", **options)


@pytest.mark.slow
def test_its_pe_works_in_a_job_of_todays_unless_that_encrypts(cases):
    output, _ = launch_mixed(cases, *FAMILIES)
    assert passed_cases(output) == written_cases()
    _, complaints = launch_mixed(cases, "rma", status=1, CARPOOL_ENCRYPT=1)
    assert "must encrypt, but PE 1 has a release that cannot" in complaints
