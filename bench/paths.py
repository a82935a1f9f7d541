"""Where the two ends of a benchmark are: on the loopback, or in namespaces with a delay between."""

import ctypes
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from harness import BUILD

DELAY_MICROSECONDS = 1000  # each way
CLONE_FS = 0x200


@dataclass(frozen=True)
class Place:
    host: str = "127.0.0.1"
    device: str = "lo"
    pid: int = 0  # of a process in its namespaces

    @property
    def prefix(self) -> list[str]:
        """Runs a command there."""
        enter = ["nsenter", "--net", "--mount", f"--wd={os.getcwd()}", f"--target={self.pid}"]
        return enter if self.pid else []

    def enter(self) -> None:
        """For this thread, and those that it starts."""
        libc = ctypes.CDLL(None)
        for kind in ("net", "mnt") if self.pid else ():
            with open(f"/proc/{self.pid}/ns/{kind}") as space:
                if libc.unshare(CLONE_FS) or libc.setns(space.fileno(), 0):
                    raise RuntimeError("cannot enter a namespace")


@dataclass(frozen=True)
class Route:
    name: str = "TCP"
    near: Place = Place()
    far: Place = Place()


LOOPBACK = Route()


@contextmanager
def running(*command: object) -> Iterator[int]:
    """Gives its pid, once it has printed a line."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
        try:
            if not process.stdout.readline():
                raise RuntimeError(f"{command[0]} has failed; a delay needs root")
            yield process.pid
        finally:
            process.kill()


@contextmanager
def delayed() -> Iterator[Route]:
    hold = "mount -t sysfs sysfs /sys && echo && exec sleep infinity"  # UCX looks there
    holder = "unshare", "--net", "--mount", "sh", "-c", hold
    with ExitStack() as stack:
        pids = [stack.enter_context(running(*holder)) for _ in range(2)]
        spaces = (f"/proc/{pid}/ns/net" for pid in pids)
        stack.enter_context(running(BUILD / "bin" / "bench_delay", DELAY_MICROSECONDS, *spaces))
        places = [Place(f"192.0.2.{n + 1}", "cable", pids[n]) for n in range(2)]
        for each in places:
            orders = (
                f"link set lo up\naddress add {each.host}/24 dev cable\n"
                "link set cable mtu 65520 txqueuelen 4096 up"
            )
            subprocess.run([*each.prefix, "ip", "-batch", "-"], input=orders, text=True, check=True)
        yield Route("delayed TCP", *places)
