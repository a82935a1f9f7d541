"""What the daemon costs when idle, and how soon it is back after a kill."""

import json
import os
import select
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import carpool
from harness import Footprint, Remote, cpu_seconds, memory_of

SEGMENTS, TENANTS, KILLS = 1000, 10, 21


def examine() -> tuple[int, int]:
    """Gives the daemon's pid and the keeper's, and fails if doctor finds a problem."""
    report = json.loads(
        subprocess.check_output([sys.executable, "-m", "carpool", "doctor", "--json"])
    )
    return report["daemon_pid"], report["keeper_pid"]


def idle() -> Iterator[Footprint]:
    pids = examine()
    with carpool.publish("held", {"a": bytes(256 << 20)}):
        time.sleep(0.1)
        before = sum(map(cpu_seconds, pids))
        time.sleep(5)
        used = sum(map(cpu_seconds, pids)) - before
        resident = sum(memory_of(pid, "Rss") for pid in pids)
        yield Footprint("Idle daemon and keeper, with a segment: RSS", resident, "MiB", 10)
        yield Footprint("The same: CPU time in 5 s", used * 1e6, "us", 0)
    carpool.remove("held")


class Holder:
    def __init__(self) -> None:
        self.held = [carpool.open(f"kept{number}") for number in range(SEGMENTS)]

    def is_whole(self) -> bool:
        return all(bytes(each) == b"%d" % number for number, each in enumerate(self.held))


def time_a_kill() -> tuple[float, float]:
    """Gives the milliseconds until a segment opens, and until new memory is granted."""
    daemon = os.pidfd_open(examine()[0])
    began = time.perf_counter()
    signal.pidfd_send_signal(daemon, signal.SIGKILL)
    select.select([daemon], [], [])
    with carpool.open("kept7") as segment:
        opened = time.perf_counter()
        assert bytes(segment) == b"7"
    carpool.create("new", 4096).close()
    granted = time.perf_counter()
    os.close(daemon)
    return (opened - began) * 1e3, (granted - began) * 1e3


def recovery() -> Iterator[Footprint]:
    for number in range(SEGMENTS):
        carpool.publish(f"kept{number}", {"a": b"%d" % number}).close()
    holders = [Remote(Holder) for _ in range(TENANTS)]
    assert all(holder("is_whole") for holder in holders)
    opens, grants = zip(*(time_a_kill() for _ in range(KILLS)), strict=True)
    assert all(holder("is_whole") for holder in holders) and Holder().is_whole()
    assert [each.attached for each in carpool.segments()] == [TENANTS] * SEGMENTS
    for holder in holders:
        holder.close()
    for what, times in ("a segment opens", opens), ("memory is granted", grants):
        what = f"After a kill, {TENANTS} tenants each holding {SEGMENTS} segments: {what}"
        yield Footprint(f"{what}, median", statistics.median(times), "ms", 1000)
        yield Footprint("The same, at worst", max(times), "ms", 1000)
    for number in range(SEGMENTS):
        carpool.remove(f"kept{number}")
