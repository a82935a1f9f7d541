"""Contenders take turns within each round, the median counts, and every run is verified."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

BUILD = Path(__file__).resolve().parents[1] / "build" / "gcc"
OURS = "Carpool"

Samples = dict[str, list[tuple[float, float]]]  # by contender: seconds, and CPU seconds


@dataclass
class Result:
    work: str
    samples: Samples
    targets: dict[str, float]  # how many times as fast as that contender Carpool must be
    size: int = 0  # bytes moved, for a rate
    paired: bool = False  # compare within each round, since the machine changes between them

    def seconds(self, name: str) -> float:
        return statistics.median(wall for wall, _ in self.samples[name])

    def cpu_seconds(self, name: str) -> float:
        return statistics.median(cpu for _, cpu in self.samples[name])

    def speedup(self, name: str) -> float:
        if self.paired:
            rounds = zip(self.samples[name], self.samples[OURS], strict=True)
            return statistics.median(theirs / ours for (theirs, _), (ours, _) in rounds)
        return self.seconds(name) / self.seconds(OURS)


@dataclass
class Footprint:
    what: str
    value: float
    unit: str
    limit: float | None = None
    least: float | None = None


def cpu_seconds(pid: int) -> float:
    """Of all the threads of a process. This is the clock id that clock_getcpuclockid() gives."""
    return time.clock_gettime(~pid << 3 | 2)


def memory_of(pid: int, *fields: str) -> float:
    """In MiB."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.split(":")[0] in fields) / 1024


def compare(
    contenders: Mapping[str, Callable[[], Any]],
    verify: Callable[[Any], bool],
    rounds: int,
    prepare: Callable[[str], None] = lambda name: None,
    helpers: Sequence[int] = (),
) -> Samples:
    """`verify` is given a contender's result. The first round warms up, and is not counted."""

    def used() -> float:
        return time.process_time() + sum(map(cpu_seconds, helpers))

    names = list(contenders)
    samples: Samples = {name: [] for name in names}
    for number in range(rounds + 1):
        for turn in range(len(names)):
            name = names[(number + turn) % len(names)]
            prepare(name)
            cpu, began = used(), time.perf_counter()
            result = contenders[name]()
            samples[name].append((time.perf_counter() - began, used() - cpu))
            if not verify(result):
                raise RuntimeError(f"{name} gave the wrong bytes")
            del result
    return {name: runs[1:] for name, runs in samples.items()}


def _serve(kind: type, arguments: tuple[Any, ...], pipe: Connection) -> None:
    instance = kind(*arguments)
    while order := pipe.recv():
        pipe.send(getattr(instance, order[0])(*order[1:]))


class Remote:
    """An object in a process of its own. Calling this calls the method that is named."""

    def __init__(self, kind: type, *arguments: Any) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        self.process = context.Process(target=_serve, args=(kind, arguments, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def begin(self, method: str, *arguments: Any) -> None:
        self._pipe.send((method, *arguments))

    def finish(self) -> Any:
        return self._pipe.recv()

    def __call__(self, method: str, *arguments: Any) -> Any:
        self.begin(method, *arguments)
        return self.finish()

    def close(self) -> None:
        self._pipe.send(None)
        self.process.join()
