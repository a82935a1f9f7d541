"""The two halves of a request. Each runs in its own process, on the same copy of the weights."""

import json
import math
import random
import time
from dataclasses import dataclass
from typing import Any, Protocol

import carpool
from gpt2 import BLOCK_TOKENS, Cache, Config, Model

PATIENCE = 120  # seconds, for the other side's next step


class Channel(Protocol):
    def send(self, message: Any, /) -> None: ...
    def recv(self) -> Any: ...


@dataclass(frozen=True)
class Job:
    segment: str
    config: Config
    prompt: list[int]
    length: int  # with the new tokens


def next_notification(
    engine: carpool.TransferEngine, timeout: float | None
) -> carpool.Notification:
    """The two sides speak in turn, so there is never more than one."""
    for notification in engine.notifications(timeout):
        return notification
    raise TimeoutError("the other side has gone quiet")


class Worker:
    def __init__(self, job: Job) -> None:
        began = time.perf_counter()
        self.weights = carpool.open(job.segment)
        self.model = Model(job.config, self.weights)
        self.attach_seconds = time.perf_counter() - began

        # As in a server that has been running for a while, the free blocks are scattered.
        needed = math.ceil(job.length / BLOCK_TOKENS)
        self.cache = Cache(job.config, 4 * needed)
        self.table = random.sample(range(4 * needed), needed)

    def weight_memory(self) -> dict[str, int]:
        """The kernel's count of the weights that this process maps (Rss), and its share (Pss)."""
        with open("/proc/self/smaps") as file:
            lines = file.read().split(f"\n{self.weights.address:x}-")[1].splitlines()
        fields = {line.split(":")[0]: line.split()[1:] for line in reversed(lines[1:10])}
        return {name: int(fields[name][0]) * 1024 for name in ("Rss", "Pss")}

    def report(self, parent: Channel, **results: object) -> None:
        parent.send({"attach_seconds": self.attach_seconds, **results})
        parent.recv()  # both workers have finished, and are still attached
        parent.send(self.weight_memory())
        parent.recv()


def decode(job: Job, parent: Channel, engine: carpool.TransferEngine | None = None) -> None:
    worker, engine = Worker(job), engine or carpool.TransferEngine()
    engine.register(worker.cache.buffer, name="kv", access="rw", metadata=worker.cache.layout)
    parent.send((engine.address, worker.table))
    handed_over = next_notification(engine, PATIENCE)
    tokens = [*job.prompt, json.loads(handed_over.data)["first_token"]]
    worker.model.extend(tokens, job.length, worker.cache, worker.table)
    worker.report(parent, tokens=tokens)


def prefill(job: Job, parent: Channel) -> None:
    worker = Worker(job)
    cache = worker.cache
    address, their_table = parent.recv()
    with carpool.TransferEngine() as engine:
        mine = cache.layers(engine.register(cache.buffer))
        peer = engine.connect(address)
        region = peer.region("kv")
        if region.metadata != cache.layout:
            raise SystemExit(f"demo: decode's cache is {region.metadata}, not {cache.layout}")
        theirs = cache.layers(region)

        first_token = worker.model.next_token(job.prompt, 0, cache, worker.table)
        used = math.ceil(len(job.prompt) / BLOCK_TOKENS)
        message = json.dumps({"first_token": first_token}).encode()
        began = time.perf_counter()
        peer.write_blocks(
            mine, worker.table[:used], theirs, their_table[:used], notify=message
        ).wait()
        seconds = time.perf_counter() - began
    blocks = used * len(mine)
    worker.report(
        parent,
        transport=region.transport,
        blocks=blocks,
        size=blocks * mine[0].size,
        seconds=seconds,
    )


def alone(job: Job) -> list[int]:
    """The same request in one process."""
    worker = Worker(job)
    tokens = [*job.prompt, worker.model.next_token(job.prompt, 0, worker.cache, worker.table)]
    worker.model.extend(tokens, job.length, worker.cache, worker.table)
    return tokens
