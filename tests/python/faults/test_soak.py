"""All the capabilities on one daemon, which is killed at random, as are its tenants. Each role in
soak.py has a survivor, and a mortal that is started again. --soak SECONDS makes it longer."""

import contextlib
import fcntl
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from jobs import run, start
from support import MIB, command, eventually, fd_count, listing, returns_to

pytestmark = pytest.mark.slow

ROLES = ("segments", "turns", "elastic", "transfers", "preemption", "openshmem")
NAMES = [f"{role}-{fate}" for role in ROLES for fate in ("survivor", "mortal")]
PREFIXES = {
    "preemption-survivor": run("--priority", "low", "--preempt", "guard"),
    "preemption-mortal": run("--priority", "high", "--max-share", 50),
    **{
        f"elastic-{fate}": run("--name", "elastic", "--memory", "host=4M")
        for fate in ("survivor", "mortal")
    },
}


class Soak:
    def __init__(self, folder, daemon):
        self.folder, self.daemon, self.workers = folder, daemon, {}
        self.random = random.Random(1)
        self.kills = self.crashes = 0
        for name in ("working", *NAMES):
            (folder / name).touch()

    def begin(self, name):
        line = [sys.executable, Path(__file__).with_name("soak.py"), self.folder]
        line = [*PREFIXES.get(name, ()), *line, name.partition("-")[0], name]
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
        self.workers[name] = subprocess.Popen(line, process_group=0, env=environment)

    def kill(self, name):
        worker = self.workers.pop(name)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        return worker.wait()

    def rounds(self):
        assert {name: each.returncode for name, each in self.workers.items() if each.poll()} == {}
        return {name: (self.folder / name).stat().st_size for name in NAMES}

    def go(self, seconds, crashing):
        """Until every worker has done more. A mortal is killed only once it has got to work."""
        for name in set(NAMES) - set(self.workers):
            self.begin(name)
        before, deadline = self.rounds(), time.monotonic() + seconds
        born = dict(before)
        while time.monotonic() < deadline or any(self.rounds()[n] == before[n] for n in NAMES):
            assert time.monotonic() < deadline + 120, self.rounds()
            time.sleep(self.random.uniform(0, 0.3))
            name = self.random.choice(NAMES)
            if name.endswith("mortal") and self.rounds()[name] > born[name]:
                assert self.kill(name) == -signal.SIGKILL
                born[name] = self.rounds()[name]
                self.begin(name)
                self.kills += 1
            elif name.endswith("survivor") and crashing:
                self.daemon.crash()
                self.crashes += 1

    @contextlib.contextmanager
    def at_rest(self):
        """Gives the pids of those that last."""
        for name in NAMES[1::2]:
            assert self.kill(name) == -signal.SIGKILL
        (self.folder / "pause").touch()
        with open(self.folder / "working") as working:
            eventually(lambda: is_free(working), timeout=120)
            lasting = {os.getpid(), *(each.pid for each in self.workers.values())}
            eventually(lambda: {row["pid"] for row in listing("ps")} <= lasting)
            eventually(lambda: not self.daemon.problems())
            # It works unscheduled for a while after a crash, and its seat takes fds in the daemon.
            seated = self.workers["preemption-survivor"].pid
            eventually(lambda: any(row["pid"] == seated and row["level"] for row in listing("ps")))
            yield [
                self.daemon.pid,
                self.daemon.process.pid,
                *(w.pid for w in self.workers.values()),
            ]
        (self.folder / "pause").unlink()


def is_free(file):
    with contextlib.suppress(BlockingIOError):
        return not fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def private_memory(pid):
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


@pytest.mark.timeout(0)  # each of its waits is bounded
@pytest.mark.kinds("opencl")
def test_everything_at_once(device, daemon, spawn, folder, cases, request):
    daemon.replace("--pool", "host=1G", "--pool", f"{device}=4M")
    native = start(spawn, device)
    (folder / "native").write_bytes(native("programs.once(programs.kernel_of(programs.GROUPED))"))
    (folder / "cases").symlink_to(cases)
    settled = listing("devices")
    soak, seconds = Soak(folder, daemon), request.config.option.soak / 3
    try:
        soak.go(0, crashing=False)
        soak.go(seconds, crashing=True)
        soak.go(0, crashing=False)  # so that all have used this daemon
        with soak.at_rest() as pids:
            fds, memory = list(map(fd_count, pids)), list(map(private_memory, pids))
        soak.go(seconds, crashing=True)
        soak.go(seconds, crashing=False)  # so that a leak in the daemon has time to show
        with soak.at_rest() as pids:
            print(soak.kills, "kills,", soak.crashes, "crashes; rounds:", soak.rounds())
            print("fds", fds, list(map(fd_count, pids)))
            print("bytes", memory, list(map(private_memory, pids)))
            returns_to(fds, lambda: list(map(fd_count, pids)))
            returns_to([size + 4 * MIB for size in memory], lambda: list(map(private_memory, pids)))
    finally:
        for name in list(soak.workers):
            soak.kill(name)
    command("rm", "segments-survivor", "segments-mortal")
    eventually(
        lambda: all(
            a["used"] <= b["used"] for a, b in zip(listing("devices"), settled, strict=True)
        )
    )
