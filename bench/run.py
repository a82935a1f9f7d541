"""Measures Carpool beside other tools and the machine's limits. Fails if a target is missed."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import network
import openshmem
import paging
import pool
import preemption
import programs
import segments
import service
import transfers
from harness import OURS, Result
from report import duration, show
from workloads import PROGRAMS

MODULES = (transfers, network, segments, service, pool, paging, preemption, programs, openshmem)

SUITES = (
    "blocks",
    "small",
    "tcp",
    "beside_bulk",
    "encrypted",
    "tcp_delayed",
    "crowd",
    "attach",
    "load",
    "workers",
    "idle",
    "recovery",
    "alloc",
    "elastic",
    "pages",
    "sleep",
    "scale",
    "switch",
    "preempt",
    "unrivalled",
    "bandwidth",
    "programs",
    "shares",
    "shmem",
    "shmem_tcp",
    "shmem_delayed",
)


@contextmanager
def own_daemon() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CARPOOL_SOCKET"] = f"{folder}/socket"
        command = [sys.executable, "-m", "carpool", "daemon"]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as daemon:
            daemon.stderr.readline()
            try:
                yield
            finally:
                daemon.terminate()


def draw(results: list[Result], path: Path) -> None:
    import matplotlib

    matplotlib.use("agg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "carpool", "font.size": 9})
    from matplotlib import pyplot

    size = (7.5, 1.05 * len(results))
    figure, axes = pyplot.subplots(len(results), squeeze=False, figsize=size, layout="constrained")
    for result, (axis,) in zip(results, axes, strict=True):
        names = list(result.samples)
        times = [result.seconds(name) for name in names]
        colors = ["#1769aa" if name == OURS else "#b0b7bf" for name in names]
        axis.bar_label(axis.barh(names, times, color=colors), list(map(duration, times)), padding=3)
        axis.set_title(result.work, loc="left", fontsize=9, fontweight="bold")
        axis.set(xticks=[], xlim=(0, max(times) * 1.15))
        axis.invert_yaxis()
        axis.tick_params(left=False)
        axis.spines[:].set_visible(False)
    figure.supxlabel("Median time; shorter is better", fontsize=9)
    figure.savefig(path, metadata={"Date": None})


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)"
    )
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="draw the times, as .svg or .png"
    )
    tuning = parser.add_argument_group("for a shorter run of the suite 'programs'")
    tuning.add_argument("--program", action="append", choices=PROGRAMS, help="(default: all)")
    tuning.add_argument(
        "--samples",
        type=int,
        default=preemption.SAMPLES,
        metavar="N",
        help="of the foreground's latency, from 100 (default: %(default)s)",
    )
    arguments = parser.parse_args()
    if arguments.samples < 100:
        parser.error("a P99 needs 100 samples or more")
    options = {"programs": (arguments.program or PROGRAMS, arguments.samples)}
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}")
    os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
    timed, met = [], True
    with own_daemon():
        for suite in arguments.suites or SUITES:
            (run,) = (vars(each)[suite] for each in MODULES if suite in vars(each))
            for result in run(*options.get(suite, ())):
                met &= show(result)
                timed += [result] if isinstance(result, Result) and len(result.samples) > 1 else []
    if arguments.chart and timed:
        draw(timed, arguments.chart)
    return 0 if met else 1


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    os._exit(status)  # a library in NIXL's wheel crashes in its destructor
