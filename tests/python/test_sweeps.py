"""Kills each party at every step of every operation, and fails every call in turn. The work is in
tests/sweep. scripts/sweep adds the sweeps that are too slow for every run."""

import os
import subprocess
from pathlib import Path

import pytest

from support import COMMAND, ROOT, command, listing

OPERATIONS = ["alloc", "publish", "open", "replace", "sleep", "turn", "job", "transfer", "restart"]
SOURCES = ROOT / "tests" / "sweep"
FAULTS = [(victim, harm) for victim in ("client", "daemon") for harm in ("kill", "fail")]
FAULTS += [("keeper", "kill"), ("keeper", "fail"), ("driver", "fail")]


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    libraries = Path(COMMAND).parents[1] / "lib"
    cc = [
        "cc",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-D_GNU_SOURCE",
        f"-I{ROOT}/src",
        f"-I{ROOT}/include",
    ]
    sources = [SOURCES / f"{name}.c" for name in ("sweep", "operations", "witness")]
    link = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-l:libcarpool.so.1"]
    subprocess.check_call([*cc, "-o", folder / "sweep", *sources, *link])
    subprocess.check_call([*cc, "-shared", "-fPIC", "-o", folder / "fault.so", SOURCES / "fault.c"])
    return folder


@pytest.mark.kinds("host", "cuda")
@pytest.mark.parametrize(("victim", "harm"), FAULTS)
def test_nothing_is_lost(device, daemon, built, folder, monkeypatch, victim, harm):
    if victim == "driver" and device == "host":
        pytest.skip("the host has no driver")
    (folder / "fault").write_bytes(bytes(64))
    monkeypatch.setenv("CARPOOL_TEST_FAULT", str(folder / "fault"))
    preload = {"LD_PRELOAD": str(built / "fault.so")}
    daemon.end()
    daemon.__init__("--pool", "host=1G", "--pool", f"{device}=12M", **preload)
    steps = {}
    try:
        for operation in os.environ.get("OPS", " ".join(OPERATIONS)).split():
            line = [built / "sweep", device, operation, victim, harm]
            import time

            t = time.time()
            result = subprocess.run(
                line, capture_output=True, text=True, env={**os.environ, **preload}
            )
            print(operation, result.stdout.strip(), result.stderr, round(time.time() - t, 1))
            steps[operation] = result.returncode
            if result.returncode:
                subprocess.run([COMMAND, "rm", "kept", "swept"], capture_output=True)
        assert listing("doctor")["problems"] == []
        assert not any(steps.values())
    finally:
        command("stop", "--force")
        daemon.end()
