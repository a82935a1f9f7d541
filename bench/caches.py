"""Measures elastic KV caches beside fixed ones, under `carpool serve`. Fails if a target is missed.
Every answer is compared with that of a server whose cache is fixed."""

import asyncio
import contextlib
import functools
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import numpy as np

import carpool
from harness import OURS, Footprint, Remote, Result
from servers import CARPOOL, MIB, Answer, Client, Figures, Served, interleave, main, served

WEIGHTS, LAYERS, BLOCK_TOKENS = 514 * MIB, 30, 128
BLOCK = LAYERS * BLOCK_TOKENS * 1536  # bytes
PAGE = 64 << 10  # the plug-in's, on the host
BURST, BURST_TOKENS = 32, 12  # requests, of a block each; and the tokens of each
ROOM = (BURST + 2) * BLOCK + 4 * MIB  # beside the weights; vLLM sets a block of each cache aside
POOL = 2 * WEIGHTS + ROOM
LARGE_BLOCKS, STREAMS, STREAM_BLOCKS = 360, 6, 6  # a tenth is in use
LARGE = LARGE_BLOCKS * BLOCK
FIXED = {"CARPOOL_VLLM_CACHE": "fixed"}
ELASTIC, HALVES, TURNS = OURS, "fixed halves", "turns"


class Rival:
    """Another tenant of a server's daemon. Its methods give their seconds."""

    def __init__(self, socket: str) -> None:
        os.environ["CARPOOL_SOCKET"] = socket
        self.group = carpool.Group("rival", priority=1)

    def claim(self, size: int, in_turn: bool) -> float:
        """A minimum is charged, and takes no time to fill."""
        began = time.perf_counter()
        turn = self.group.turn(60) if in_turn else contextlib.nullcontext()
        with turn, self.group.elastic(size, minimum=size, page_size=PAGE):
            return time.perf_counter() - began

    def save(self, size: int) -> float:
        """The server is made to sleep first, so that the cores are free."""
        group, cache = self.group, carpool.Group("fixed")
        with group.turn(60), group.elastic(WEIGHTS, minimum=WEIGHTS), cache.alloc(size) as memory:
            np.from_dlpack(memory)[:] = 1
            began = time.perf_counter()
            cache.sleep()
            return time.perf_counter() - began


@contextlib.contextmanager
def rival_of(ours: Served) -> Iterator[Remote]:
    with contextlib.closing(Remote(Rival, ours.socket)) as rival:
        yield rival


def caches_of(ours: Served) -> list[dict[str, int]]:
    text = subprocess.check_output(
        [*CARPOOL, "ps", "--json"], env=os.environ | {"CARPOOL_SOCKET": ours.socket}
    )
    return [group for row in json.loads(text) for group in row["groups"] if group["minimum"]]


def prompts(seed: int, count: int, length: int) -> list[list[int]]:
    generator = random.Random(seed)
    return [generator.choices(range(1000, 40000), k=length) for _ in range(count)]


async def ask_all(client: Client, texts: list[list[int]], tokens: int) -> list[list[int]]:
    answers = await asyncio.gather(*(client.ask(tokens, prompt=each) for each in texts))
    return [each.tokens for each in answers]


async def rates(elastic: Client, fixed: Client, rounds: int) -> Figures:
    """The prompts are new in each round, so that the cache must grow for them."""
    for count, length, tokens in (1, 120, 24), (8, 16, 24):
        answers: dict[str, list[object]] = {OURS: [], "fixed": []}

        async def run(client: Client, log: list[object], shape: tuple[int, int, int]) -> float:
            began = time.perf_counter()
            log.append(await ask_all(client, prompts(len(log), *shape[:2]), shape[2]))
            return time.perf_counter() - began

        work = {
            name: functools.partial(run, client, answers[name], (count, length, tokens))
            for name, client in ((OURS, elastic), ("fixed", fixed))
        }
        result = Result("", await interleave(work, 3 * rounds), {}, paired=True)
        if answers[OURS] != answers["fixed"]:
            raise RuntimeError("the elastic cache gave other tokens")
        both = " against ".join(f"{count * tokens / result.seconds(name):.1f}" for name in work)
        what = f"{count} at once, {both} tokens/s"
        yield Footprint(what, result.speedup("fixed"), "of a fixed cache", least=0.97)


def most_in_flight(answers: list[Answer]) -> int:
    """The tokens, at the best moment, of the requests that have begun and not ended."""

    def at(moment: float) -> int:
        begun = (each for each in answers if each.times[0] <= moment <= each.times[-1])
        return sum(when <= moment for each in begun for when in each.times)

    return max(at(each.times[-1]) for each in answers)


async def bursts(everyone: dict[str, Served], rounds: int) -> Figures:
    seen: dict[str, list[list[Answer]]] = {name: [] for name in everyone}

    async def alternate(name: str) -> float:
        began = time.perf_counter()
        for client in everyone[name].clients:
            asking = (client.ask(BURST_TOKENS) for _ in range(BURST))
            seen[name].append(await asyncio.gather(*asking))
        return time.perf_counter() - began

    work = {name: functools.partial(alternate, name) for name in everyone}
    result = Result("", await interleave(work, rounds), {})
    flying = {name: statistics.median(map(most_in_flight, seen[name][2:])) for name in seen}
    what = f"Alternating bursts of {BURST} requests: {flying[ELASTIC]:.0f} tokens in flight"
    unit = f"times the {flying[HALVES]:.0f} of fixed halves"
    yield Footprint(what, flying[ELASTIC] / flying[HALVES], unit, least=1.8)
    for name in everyone:
        waits = [each.times[0] - each.began for burst in seen[name][2:] for each in burst]
        what = f"{name}: {flying[name]:.0f} in flight, {result.seconds(name) / 2:.2f} s a burst"
        yield Footprint(f"{what}; P99 of the first token", float(np.percentile(waits, 99)), "s")


async def idle(ours: Served, fixed: Client, rounds: int) -> Figures:
    """Its cache holds prefixes, of which every other one has been used again."""
    times, excesses, before = [], [], []
    with rival_of(ours) as rival:
        for number in range(rounds):
            texts = prompts(1000 + number, 6, BLOCK_TOKENS + 4)
            expected = await ask_all(fixed, texts, 2)
            if await ask_all(ours.clients[0], texts, 2) != expected:
                raise RuntimeError("the elastic cache gave other tokens")
            await ask_all(ours.clients[0], texts[::2], 2)
            caches = caches_of(ours)
            before.append(sum(each["committed"] - each["minimum"] for each in caches))
            rest = POOL - 2 * WEIGHTS - sum(each["minimum"] for each in caches)
            times.append(rival("claim", rest // PAGE * PAGE, False))
            excesses += [each["committed"] - each["minimum"] for each in caches_of(ours)]
    what = f"An idle server is asked for its {statistics.median(before) / MIB:.0f} MiB of prefixes"
    yield Footprint(f"{what}; worst of {rounds}", max(times) * 1e3, "ms", 1000)
    yield Footprint("It keeps, over its minimum", max(excesses) / LAYERS / PAGE, "pages a layer", 2)


@contextlib.asynccontextmanager
async def streaming(client: Client, texts: list[list[int]]) -> AsyncIterator[list[Answer]]:
    answers = [Answer() for _ in texts]
    async with asyncio.TaskGroup() as group:
        count = 1024 - len(texts[0])
        tasks = [
            group.create_task(client.ask(count, *each)) for each in zip(answers, texts, strict=True)
        ]
        yield answers
        for task in tasks:
            task.cancel()


async def giving_way(ours: Served, fixed: Client, rounds: int) -> Figures:
    async def more_tokens() -> None:
        goal = min(len(each.tokens) for each in answers) + 3
        while min(len(each.tokens) for each in answers) < goal:
            await asyncio.sleep(0.01)

    async def give_way() -> float:
        await more_tokens()
        await asyncio.sleep(random.uniform(0, 0.3))  # to any moment of a step
        return await asyncio.to_thread(rival, "claim", WEIGHTS + LARGE, True)

    async def save() -> float:
        return await asyncio.to_thread(rival, "save", LARGE)

    texts = prompts(0, STREAMS, (STREAM_BLOCKS - 1) * BLOCK_TOKENS + 1)
    with rival_of(ours) as rival:
        async with streaming(ours.clients[0], texts) as answers:
            await more_tokens()
            (cache,) = caches_of(ours)
            result = Result("", await interleave({OURS: give_way, "save": save}, rounds), {})
            await more_tokens()
    count = min(len(each.tokens) for each in answers)
    if [each.tokens[:count] for each in answers] != await ask_all(fixed, texts, count):
        raise RuntimeError("the elastic cache gave other tokens")
    step = statistics.median(np.diff(answers[0].times))
    what = (
        f"Giving way with {cache['committed'] / MIB:.0f} of {LARGE / MIB:.0f} MiB in use, and "
        f"steps of {step * 1e3:.0f} ms: {result.seconds(OURS) * 1e3:.0f} ms"
    )
    unit = f"of the {result.seconds('save') * 1e3:.0f} ms that saving a fixed cache takes"
    yield Footprint(what, 1 / result.speedup("save"), unit, 0.2)


async def measure(folder: Path, rounds: int) -> Figures:
    expected: list[int] = []

    def start(
        label: str, names: str, pool: int, blocks: int = 0, **environment: str
    ) -> contextlib.AbstractAsyncContextManager[Served]:
        options = f"--kv-cache-memory-bytes {blocks * BLOCK}" if blocks else ""
        environment["CARPOOL_SOCKET"] = f"{folder}/{label}.socket"
        return served(folder, names, f"host={pool}", expected, options, **environment)

    async with start("turns", "ab", POOL, BURST + 1, **FIXED) as turns:
        fixed = turns.clients[0]
        expected += (await fixed.ask(16)).tokens
        async with (
            start("elastic", "ab", POOL) as ours,
            start("halves", "ab", POOL, BURST // 2 + 1, **FIXED) as halves,
        ):
            async for figure in rates(ours.clients[0], fixed, rounds):
                yield figure
            async for figure in bursts({ELASTIC: ours, HALVES: halves, TURNS: turns}, rounds):
                yield figure
            async for figure in idle(ours, fixed, rounds):
                yield figure
        async with start("large", "a", WEIGHTS + LARGE + 4 * MIB, LARGE_BLOCKS) as ours:
            async for figure in giving_way(ours, fixed, rounds):
                yield figure


if __name__ == "__main__":
    sys.exit(asyncio.run(main("caches", __doc__, measure)))
