"""Whether an elastic buffer gets slower, or takes more fds, as it gets more pages."""

import mmap
import os
import select
import signal
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np

import carpool
from harness import Footprint, Remote
from service import examine

FEW, MANY, PAGE = 1000, 35_000, mmap.PAGESIZE
REPEATS, ROUNDS = 500, 15


class Tenant:
    """Each timed method gives its seconds."""

    def __init__(self, count: int) -> None:
        self.count, self.group = count, carpool.Group("pages")
        self.kv = self.group.elastic((count + 1) * PAGE, page_size=PAGE)
        self.marks = np.from_dlpack(self.kv).view(np.uint64)[:: PAGE // 8][:count]
        for index in range(count):
            self.kv.commit(index * PAGE, PAGE)
        self.marks[:] = np.arange(count)
        self.places = np.random.default_rng(0).integers(count, size=REPEATS).tolist()

    def _time(self, work: Callable[[int], object]) -> float:
        began = time.perf_counter()
        for index in self.places:
            work(index * PAGE)
        return (time.perf_counter() - began) / REPEATS

    def commit(self) -> float:
        def renew(offset: int) -> None:
            self.kv.decommit(offset, PAGE)
            self.kv.commit(offset, PAGE)

        seconds = self._time(renew)
        self.marks[self.places] += np.array(self.places, np.uint64)
        return seconds

    def look_up(self) -> float:
        """A write finds the buffer by its address, and then whether the page is committed."""
        return self._time(lambda offset: self.kv.write(b"x", offset + 8))

    def wake(self) -> float:
        self.group.sleep()
        began = time.perf_counter()
        self.group.wake()
        return (time.perf_counter() - began) / self.count

    def reconnect(self) -> float:
        """From a kill of the daemon until a larger charge is granted."""
        daemon = os.pidfd_open(examine()[0])
        began = time.perf_counter()
        signal.pidfd_send_signal(daemon, signal.SIGKILL)
        select.select([daemon], [], [])
        self.kv.set_minimum(self.kv.size)
        seconds = time.perf_counter() - began
        self.kv.set_minimum(0)
        os.close(daemon)
        return seconds

    def count_fds(self) -> int:
        return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in (os.getpid(), examine()[0]))

    def is_whole(self) -> bool:
        return bool((self.marks == np.arange(self.count)).all())


WORKS = {
    "commit": "Decommit and commit a page",
    "look_up": "Look up a page, and write a byte",
    "wake": "Wake, for each page",
    "reconnect": "Reconnect",
}


def pages() -> Iterator[Footprint]:
    times: dict[tuple[str, int], list[float]] = {}
    fds = {}
    for count in (FEW, MANY) * 3:  # one at a time, since a new daemon waits for every tenant
        tenant = Remote(Tenant, count)
        for method in WORKS:
            times.setdefault((method, count), []).extend(tenant(method) for _ in range(ROUNDS // 3))
            if not tenant("is_whole"):
                raise RuntimeError("a page has the wrong bytes")
        fds[count] = tenant("count_fds")
        tenant.close()
    for method, work in WORKS.items():
        few, many = (statistics.median(times[method, count]) for count in (FEW, MANY))
        what = f"{work}: {many * 1e6:.1f} µs with {MANY} pages, against {FEW}"
        yield Footprint(what, many / few, "times as long", 1.5)
    yield Footprint("More fds for that, in the tenant and the daemon", fds[MANY] - fds[FEW], "", 0)
