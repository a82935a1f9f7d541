"""Kills each party at every step of every operation, and fails every call in turn. The work is in
tests/sweep."""

import os
import subprocess
from pathlib import Path

import pytest

from support import COMMAND, ROOT, command, write_safetensors

pytestmark = pytest.mark.slow

OPERATIONS = [
    "alloc",
    "publish",
    "open",
    "replace",
    "sleep",
    "turn",
    "job",
    "transfer",
    "load",
    "restart",
    "elastic",
]
SMALL = 5000
SOURCES = ROOT / "tests" / "sweep"
FAULTS = [(victim, harm) for victim in ("client", "daemon", "keeper") for harm in ("kill", "fail")]


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    libraries = Path(COMMAND).parents[1] / "lib"
    cc = ["cc", "-D_GNU_SOURCE", f"-I{ROOT}/src", f"-I{ROOT}/include"]
    sources = [SOURCES / f"{name}.c" for name in ("sweep", "operations", "witness")]
    link = [f"-L{ROOT}/build/wheel", "-lcarpool_loader", "-lcarpool_base", "-lyajl"]
    link += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-l:libcarpool.so.1"]
    subprocess.check_call([*cc, "-o", folder / "sweep", *sources, *link])
    subprocess.check_call([*cc, "-shared", "-fPIC", "-o", folder / "fault.so", SOURCES / "fault.c"])
    return folder


@pytest.fixture
def sweep(device, daemon, built, folder, monkeypatch):
    """Gives how many steps it struck."""
    (folder / "fault").write_bytes(bytes(64))
    header = {"t": {"dtype": "U8", "shape": [SMALL], "data_offsets": [0, SMALL]}}
    write_safetensors(folder / "model", header, (1).to_bytes(8, "little") * (SMALL // 8))
    monkeypatch.setenv("CARPOOL_TEST_FAULT", str(folder / "fault"))
    preload = {"LD_PRELOAD": str(built / "fault.so")}
    daemon.end()
    daemon.__init__("--pool", "host=1G", "--pool", f"{device}=12M", **preload)

    def run(*words):
        line = [built / "sweep", device, *words]
        return int(subprocess.check_output(line, env={**os.environ, **preload}, cwd=folder))

    yield run
    command("stop", "--force")  # the first keeper may have gone
    daemon.end()


@pytest.mark.kinds("host", "cuda")
@pytest.mark.parametrize(("victim", "harm"), FAULTS)
def test_nothing_is_lost(sweep, victim, harm):
    steps = {each: sweep(each, victim, harm) for each in OPERATIONS}
    print(steps)
    assert steps["replace"] - sweep("nothing", victim, harm) >= 5
    assert victim != "client" or all(steps.values())


@pytest.mark.kinds("host", "cuda")
def test_a_stopped_keeper_holds_nothing_up(sweep):
    assert all(sweep(each, "keeper", "stop") for each in ("replace", "sleep", "restart"))


@pytest.mark.kinds("host")
@pytest.mark.parametrize("harm", ["kill", "stop"])
def test_a_restart_needs_no_keeper_at_any_of_its_steps(sweep, harm):
    assert sweep("restart", "bystander", harm) > 100


@pytest.mark.kinds("cuda", "hip")
def test_nothing_is_lost_when_the_driver_fails(sweep):
    steps = {each: sweep(each, "driver", "fail") for each in OPERATIONS}
    print(steps)
    assert steps["sleep"] >= 10
