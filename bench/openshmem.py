"""One program, shmem.c, built for Carpool and for Open MPI. Each is started by its own launcher."""

import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from harness import BUILD, OURS, Footprint, Result, Samples
from paths import Route, delayed

THEIRS, PUTS = "Open MPI", "Carpool's puts"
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
TCP_TARGETS = {"rate": 0, "big_put": 0} | dict.fromkeys(
    ["latency", "get", "add", "barrier", "sum", "big_sum"], 1
)


@cache
def program(name: str) -> Path:
    compiler = TOOLS / "carpool-oshcc" if name == OURS else "oshcc"
    path = BUILD / "bin" / f"bench_shmem_{name.replace(' ', '')}"
    subprocess.run([compiler, "-O2", Path(__file__).with_name("shmem.c"), "-o", path], check=True)
    return path


def run(name: str, pes: int, work: str | None, *prefix: str, hosts: Sequence[str] = ()) -> float:
    launcher = [TOOLS / "carpool-oshrun"] if name == OURS and not hosts else [*MPIRUN, *hosts]
    command = [*prefix, *launcher, "-np", str(pes), program(name), *filter(None, [work])]
    return float(subprocess.check_output(command, timeout=300))


def compare(pes: int, work: str | None, *prefix: str, hosts: Sequence[str] = ()) -> Samples:
    """With no work, the time to start and end."""
    samples: Samples = defaultdict(list)
    for _ in range(3 * ROUNDS if work == "latency" and not prefix else ROUNDS):
        for name in OURS, THEIRS:
            samples[name].append((run(name, pes, work, *prefix, hosts=hosts), math.nan))
    return samples


def launch_time(pes: int) -> float:
    start = time.perf_counter()
    run(OURS, pes, None)
    return time.perf_counter() - start


def shmem() -> Iterator[Result | Footprint]:
    for work, (what, target) in WORKS.items():
        yield Result(what, compare(2, work), {THEIRS: round(target, 2)}, paired=True)
    yield Result("Barrier of 8 PEs", compare(8, "barrier"), {THEIRS: 0.91})
    yield Result("Initialize, allocate and finalize", compare(2, None), {THEIRS: 10})
    times = [[launch_time(pes) for pes in (8, 64)] for _ in range(ROUNDS)]
    few, many = (statistics.median(each) for each in zip(*times, strict=True))
    what = f"A whole job of 64 PEs takes {many * 1e3:.0f} ms; for each PE"
    yield Footprint(what, many / few / 8, "times as long as with 8", 1.25)


def over_tcp(route: Route, hosts: Sequence[str] = ()) -> Iterator[Result]:
    device = route.near.device
    tcp = [*route.near.prefix, "env", "CARPOOL_TRANSPORT=tcp", "UCX_TLS=tcp,self"]
    tcp += [f"UCX_NET_DEVICES={device}", "OMPI_MCA_btl=tcp,self"]
    tcp += [f"OMPI_MCA_{part}_tcp_if_include={device}" for part in ("btl", "oob")]
    for work, target in TCP_TARGETS.items():
        samples = compare(2, work, *tcp, hosts=hosts)
        yield Result(f"{route.name}: {WORKS[work][0]}", samples, {THEIRS: target}, paired=True)
    if not hosts:
        samples = compare(8, "barrier", *tcp)
        yield Result(f"{route.name}: Barrier of 8 PEs", samples, {THEIRS: 1}, paired=True)
    samples = defaultdict(list)
    for _ in range(ROUNDS):
        for label, name, work in (
            (OURS, OURS, "adds"),
            (PUTS, OURS, "puts"),
            (THEIRS, THEIRS, "adds"),
        ):
            samples[label].append((run(name, 2, work, *tcp, hosts=hosts), math.nan))
    yield Result(f"{route.name}: Random atomic adds", samples, {PUTS: 0.5, THEIRS: 10}, paired=True)


def shmem_tcp() -> Iterator[Result]:
    return over_tcp(Route())


def shmem_delayed() -> Iterator[Result]:
    """Open MPI's launcher starts both, with a daemon of its own in the far namespace."""
    with delayed() as route, tempfile.TemporaryDirectory() as folder:
        shell, far = Path(folder) / "shell", " ".join(route.far.prefix)
        shell.write_text(f'#!/bin/sh\nshift\nTMPDIR={folder} exec {far} sh -c "$*"\n')
        shell.chmod(0o755)
        hosts = ["--mca", "plm_rsh_agent", str(shell), "--bind-to", "none"]
        yield from over_tcp(route, [*hosts, "--host", f"{route.near.host},{route.far.host}"])
