"""TCP, with and without a delay, beside bare sockets, NIXL and Mooncake; and an engine's scale."""

import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

import carpool
from contenders import SIZE, Bare, BareTls, Carpool, Mooncake, Nixl, Words
from harness import OURS, Footprint, Remote, Result, compare, cpu_seconds
from paths import LOOPBACK, Route, delayed
from pool import timed

BARE, NIXL, MOONCAKE = "bare sendmsg", "NIXL (UCX)", "Mooncake"
BARE_TLS, BLOCKING, SPINNING = "bare OpenSSL", "bare socket, blocking", "bare socket, spinning"
UCX_OVER_TCP = {"UCX_TLS": "tcp"}
CONTENDERS = {
    OURS: (Carpool, {"CARPOOL_TRANSPORT": "tcp"}),
    BARE: (Bare, {}),
    NIXL: (Nixl, UCX_OVER_TCP),
    MOONCAKE: (
        Mooncake,
        {
            "MC_FORCE_TCP": "1",
            "MC_TCP_ENABLE_CONNECTION_POOL": "1",
            "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "16384",
            "MC_TCP_SLICE_SIZE": "1048576",
            "MC_LOG_LEVEL": "ERROR",
        },
    ),
    "Carpool's ucx": (Carpool, {"CARPOOL_TRANSPORT": "ucx", **UCX_OVER_TCP}),
}
ENCRYPTED = {
    OURS: (Carpool, {"CARPOOL_TRANSPORT": "tcp", "CARPOOL_ENCRYPT": "1"}),
    BARE_TLS: (BareTls, {}),
    NIXL: CONTENDERS[NIXL],
    MOONCAKE: CONTENDERS[MOONCAKE],
}
KIB, MIB = 2**10, 2**20
SMALL_REPEATS = 1000


class Contest:
    """NIXL's target spins, so it is stopped during the others' turns."""

    def __init__(self, contenders: dict[str, tuple], route: Route = LOOPBACK) -> None:
        self.ends = {
            name: (Remote(*each, route.near), Remote(*each, route.far))
            for name, each in contenders.items()
        }
        self.bare = {name for name, (kind, _) in contenders.items() if issubclass(kind, Bare)}
        self.generator = np.random.default_rng(0)
        for name, (near, far) in self.ends.items():
            near.begin("connect", far("listen"))
            if name in self.bare:
                far("connect", None)
            near.finish()

    def let_run(self, name: str) -> None:
        if NIXL in self.ends:
            os.kill(
                self.ends[NIXL][1].process.pid, signal.SIGCONT if name == NIXL else signal.SIGSTOP
            )

    def run(self, write: bool, size: int, count: int, names: list[str], repeats: int = 1) -> Result:
        def prepare(name: str) -> None:
            self.let_run(name)
            self.near, self.far = self.ends[name]
            held = min(SIZE // size, max(2**17, 3 * count))
            self.ids = [self.generator.choice(held, count, replace=False) for _ in range(2)]
            self.near("prepare", write, size, *self.ids)
            if name in self.bare:
                self.far("prepare", not write, size, *self.ids[::-1])
            time.sleep(0.002)

        def move_both() -> None:
            self.far.begin("move", repeats)
            self.near("move", repeats)
            self.far.finish()

        def verify(_: object) -> bool:
            if write:
                return self.far("holds", size, *self.ids[::-1])
            return self.near("holds", size, *self.ids)

        self.let_run(NIXL)
        for name in names:
            self.ends[name][not write]("fill")
        moves = {
            n: move_both if n in self.bare else lambda: self.near("move", repeats) for n in names
        }
        pids = [end.process.pid for name in names for end in self.ends[name]]
        samples = compare(moves, verify, 15, prepare, pids)
        samples = {n: [(a / repeats, b / repeats) for a, b in runs] for n, runs in samples.items()}
        return Result("", samples, {}, size * count if repeats == 1 else 0)

    def close(self) -> None:
        for ends in self.ends.values():
            for end in ends:
                end.process.kill()
                end.process.join()


def tcp() -> Iterator[Result | Footprint]:
    names = list(CONTENDERS)
    contest = Contest(CONTENDERS)
    try:
        for size, count, label, targets in [
            (16 * KIB, 8192, "16 KiB", {BARE: 0.9, NIXL: 1, MOONCAKE: 1}),
            (4 * KIB, 8192, "4 KiB", {BARE: 0.85, NIXL: 3}),
            (MIB, 128, "1 MiB", {BARE: 0.9}),
        ]:
            for verb in ("Write", "Read"):
                result = contest.run(verb == "Write", size, count, names)
                result.work, result.targets = f"{verb} {count} x {label} over TCP", targets
                yield result
        result = contest.run(False, 8, 1, [name for name in names if name != BARE], SMALL_REPEATS)
        result.work = "Read 8 bytes over TCP, from Python"
        yield result
    finally:
        contest.close()
    yield from timed("latency")


def encrypted(route: Route = LOOPBACK) -> Iterator[Result]:
    """NIXL and Mooncake do not encrypt."""
    with closing(Contest(ENCRYPTED, route)) as contest:
        for verb in ("Write", "Read"):
            result = contest.run(verb == "Write", 16 * KIB, 8192, list(ENCRYPTED))
            result.work = f"{verb} 8192 x 16 KiB, TLS over {route.name}"
            result.targets = {BARE_TLS: 0.9, NIXL: 1, MOONCAKE: 1}
            yield result


def read_words(route: Route, in_bulk: bool, repeats: int, targets: dict[str, float]) -> Result:
    with closing(Contest({OURS: (Words, CONTENDERS[OURS][1])}, route)) as contest:
        near, far = contest.ends[OURS]
        near("open_socket", far("open_socket", None))
        near("accept_socket", False), far("accept_socket", True), far("fill")
        index = 0

        def prepare(_: str) -> None:
            nonlocal index
            index += 1

        def trade(spins: bool) -> int:
            far.begin("trade", 0, repeats, False, spins)
            return (near("trade", index, repeats, True, spins), far.finish())[0]

        ways = {
            OURS: lambda: near("read", index, repeats),
            BLOCKING: lambda: trade(False),
            SPINNING: lambda: trade(True),
        }
        if in_bulk:
            near("begin_bulk")
        samples = compare(ways, lambda word: word == index + 1, 21, prepare)
        if in_bulk:
            near("end_bulk")
    each = {name: [(a / repeats, math.nan) for a, _ in runs] for name, runs in samples.items()}
    return Result(f"Read 8 bytes{' beside bulk' * in_bulk}, {route.name}", each, targets)


def beside_bulk(route: Route = LOOPBACK) -> Iterator[Result]:
    repeats = 200 if route is LOOPBACK else 20
    yield read_words(route, True, repeats, {BLOCKING: 0.67, SPINNING: 0.67})


def tcp_delayed() -> Iterator[Result]:
    with delayed() as route:
        yield read_words(route, False, 20, {SPINNING: 0.9})
        yield from beside_bulk(route)
        yield from encrypted(route)


class Hub:
    def __init__(self) -> None:
        self.engine = carpool.TransferEngine("127.0.0.1:0")
        self.memory = np.ones(4 * MIB, np.uint8)
        self.engine.register(self.memory, "kv")

    def address(self) -> str:
        return self.engine.address

    def resident(self) -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def crowd() -> Iterator[Footprint]:
    contest = Contest({OURS: CONTENDERS[OURS]})
    few, many = (contest.run(True, KIB, n, [OURS]).seconds(OURS) / n for n in (10_000, 100_000))
    contest.close()
    what = (
        f"Time for each 1 KiB block: {many * 1e9:.0f} ns with 100,000 in a request, against 10,000"
    )
    yield Footprint(what, many / few, "times as long", 1.2)

    hub, peers, resident = Remote(Hub), [], {}
    while len(peers) < 64:
        engine, landing = carpool.TransferEngine(), np.zeros(4 * MIB, np.uint8)
        peer = engine.connect(hub("address"), "tcp")
        peers.append(theirs := peer.region("kv"))
        peer.read(engine.register(landing), theirs, [(0, 0, 4 * MIB)]).wait()
        if not landing.all():
            raise RuntimeError("a peer got the wrong bytes")
        resident[len(peers)] = hub("resident")
    early, late = ((resident[b] - resident[a]) / (b - a) / KIB for a, b in [(8, 32), (32, 64)])
    yield Footprint("Memory for each peer from 8 to 32", early, "KiB")
    yield Footprint("The same from 32 to 64", late, "KiB", round(1.2 * early))
    time.sleep(0.1)
    before = cpu_seconds(hub.process.pid)
    time.sleep(5)
    used = cpu_seconds(hub.process.pid) - before
    yield Footprint("An idle engine with 64 peers: CPU time in 5 s", used * 1e6, "us", 0)
    hub.close()
