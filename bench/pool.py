"""Runs the pool's suites of `carpool bench`, and gives them their targets."""

import itertools
import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from harness import OURS, Footprint, Result

# By the first word of the work, and the method.
TARGETS = {
    ("allocate,", "mmap"): 3,
    ("commit", "mmap"): 0.8,
    ("sleep", "write"): 0.8,
    ("wake", "read into new memory"): 0.8,
    ("read", "bare socket, blocking"): 0.9,
    ("read", "bare socket, spinning"): 0.9,
}


def works(suite: str) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    output = subprocess.check_output([sys.executable, "-m", "carpool", "bench", suite, "--json"])
    for work, rows in itertools.groupby(json.loads(output), key=lambda row: row["work"]):
        yield work, list(rows)


def timed(suite: str) -> Iterator[Result | Footprint]:
    for work, rows in works(suite):
        names = [OURS, *(row["method"] for row in rows[1:])]
        times = ([(row["seconds"], row["cpu_seconds"] or float("nan"))] for row in rows)
        targets = {
            name: TARGETS[key] for name in names if (key := (work.split()[0], name)) in TARGETS
        }
        yield Result(work[0].upper() + work[1:], dict(zip(names, times, strict=True)), targets)
        if work == "allocate and free 1 KiB" or suite == "elastic":
            yield Footprint("Messages to the daemon for that", rows[0]["messages"], "each", 0)


def alloc() -> Iterator[Result | Footprint]:
    return timed("alloc")


def elastic() -> Iterator[Result | Footprint]:
    return timed("elastic")


def sleep() -> Iterator[Result | Footprint]:
    return timed("sleep")


def switch() -> Iterator[Result | Footprint]:
    return timed("switch")


def scale() -> Iterator[Footprint]:
    for work, (many, few) in works("scale"):
        what = (
            f"{work}: {many['seconds'] * 1e6:.0f} µs with {many['method']}, against {few['method']}"
        )
        yield Footprint(what, many["seconds"] / few["seconds"], "times as long", 2)
