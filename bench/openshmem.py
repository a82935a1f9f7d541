"""One program, shmem.c, built for Carpool and for Open MPI. Each is started by its own launcher."""

import math
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from harness import BUILD, OURS, Footprint, Result, Samples

THEIRS = "Open MPI"
TOOLS = Path(sys.executable).parent
ROUNDS = 7

# Open MPI 4.1 crashes in finalize with its memory patcher.
MPIRUN = ["oshrun", "--allow-run-as-root", "--oversubscribe", "--mca", "memory", "^patcher"]

WORKS = {
    "latency": ("Put 8 bytes, until the target sees them", 1 / 1.1),
    "rate": ("Put 8 bytes, in a stream", 1.5),
    "get": ("Get 8 bytes", 1.5),
    "add": ("Fetch and add", 1.5),
    "static_latency": ("Put 8 bytes to a static, until seen", 3),
    "static_rate": ("Put 8 bytes to statics, in a stream", 3),
    "static_get": ("Get 8 bytes of a static", 3),
    "static_add": ("Fetch and add on a static", 3),
    "big_put": ("Put 1 MiB", 1 / 1.1),
    "barrier": ("Barrier", 1 / 1.1),
    "sum": ("Sum of one double", 1 / 1.1),
    "big_sum": ("Sum of 128k doubles", 1.5),
}


@cache
def program(name: str) -> Path:
    compiler = TOOLS / "carpool-oshcc" if name == OURS else "oshcc"
    path = BUILD / "bin" / f"bench_shmem_{name.replace(' ', '')}"
    subprocess.run([compiler, "-O2", Path(__file__).with_name("shmem.c"), "-o", path], check=True)
    return path


def run(name: str, pes: int, works: Sequence[str], *prefix: str) -> list[float]:
    launcher = [TOOLS / "carpool-oshrun"] if name == OURS else MPIRUN
    command = [*prefix, *launcher, "-np", str(pes), program(name), *works]
    return [float(word) for word in subprocess.check_output(command, timeout=300).split()]


def compare(pes: int, works: Sequence[str], *prefix: str) -> list[Samples]:
    """With no works, the time to start and end."""
    samples: list[Samples] = [defaultdict(list) for _ in works or [None]]
    for _ in range(ROUNDS):
        for name in OURS, THEIRS:
            for each, seconds in zip(samples, run(name, pes, works, *prefix), strict=True):
                each[name].append((seconds, math.nan))
    return samples


def launch_time(pes: int) -> float:
    start = time.perf_counter()
    run(OURS, pes, [])
    return time.perf_counter() - start


def shmem() -> Iterator[Result | Footprint]:
    for (what, target), samples in zip(WORKS.values(), compare(2, list(WORKS)), strict=True):
        yield Result(what, samples, {THEIRS: round(target, 2)})
    yield Result("Barrier of 8 PEs", compare(8, ["barrier"])[0], {THEIRS: 0.91})
    yield Result("Initialize, allocate and finalize", compare(2, [])[0], {THEIRS: 10})
    times = [[launch_time(pes) for pes in (8, 64)] for _ in range(ROUNDS)]
    few, many = (statistics.median(each) for each in zip(*times, strict=True))
    what = f"A whole job of 64 PEs takes {many * 1e3:.0f} ms; for each PE"
    yield Footprint(what, many / few / 8, "times as long as with 8", 1.25)


def shmem_tcp() -> Iterator[Result]:
    """Both over the loopback."""
    works = ["latency", "rate", "get", "add", "big_put", "barrier", "sum", "big_sum"]
    tcp = ["env", "CARPOOL_TRANSPORT=tcp", "UCX_TLS=tcp,self", "UCX_NET_DEVICES=lo"]
    for work, samples in zip(works, compare(2, works, *tcp, "OMPI_MCA_btl=tcp,self"), strict=True):
        yield Result(f"TCP: {WORKS[work][0]}", samples, {})
