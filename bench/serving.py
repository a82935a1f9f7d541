"""Measures `carpool serve` beside a stock vLLM server of the same build. Fails if a target is
missed. Every answer is compared with the stock server's."""

import asyncio
import contextlib
import functools
import itertools
import mmap
import os
import re
import signal
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import safetensors.torch

import carpool
import carpool.vllm
from harness import OURS, Footprint, Result, memory_of
from servers import (
    LONG,
    MIB,
    OPTIONS,
    Client,
    Figures,
    Served,
    interleave,
    main,
    running,
    served,
    wait_for,
)

CACHE = 96 * MIB
ROOM_FOR_ONE, ROOM_FOR_AN_UPDATE = "host=700M", "host=2G"
SIZED = f"--kv-cache-memory-bytes {CACHE}"
# The stock server gets the two processes that ours has, in place of three; and a route to reload.
STOCK_ENVIRONMENT = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_SERVER_DEV_MODE": "1"}
STOCK, ENDPOINT = "stock vLLM", "through the endpoint"


def memory_outside_the_pool(pid: int) -> float:
    """In MiB, for a process and its descendants. Libraries' pages are shared by any servers."""
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return sum(memory_of(each.pid, "Pss_Anon") for each in family)


@dataclass
class Stock:
    client: Client
    pid: int
    start_seconds: float  # to its first answer


@contextlib.asynccontextmanager
async def stock_server(folder: Path, expected: list[int]) -> AsyncIterator[Stock]:
    path, log = folder / "stock.socket", folder / "stock.log"
    path.unlink(missing_ok=True)
    words = [f"{sys.prefix}/bin/vllm", "serve", str(folder / "a"), *f"{OPTIONS} {SIZED}".split()]
    words += ["--served-model-name", "a", "--uds", str(path)]
    client, began = Client(path, "a", expected), time.perf_counter()
    async with client.http:
        with running(words, log, **STOCK_ENVIRONMENT) as process:
            await wait_for("Application startup complete", process, log)
            await asyncio.sleep(0.02)  # it listens just after it says that
            await client.ask(1)
            yield Stock(client, process.pid, time.perf_counter() - began)


async def resident(stock: Stock, ours: Served, rounds: int) -> Figures:
    clients = {OURS: ours.direct, ENDPOINT: ours.clients[0], STOCK: stock.client}
    for count, tokens in (1, 24), (8, 12):
        work = {
            name: lambda client=client, count=count, tokens=tokens: client.streams(count, tokens)
            for name, client in clients.items()
        }
        samples = await interleave(work, rounds)
        for name, least in (OURS, 0.97), (ENDPOINT, 0.95):
            pair = {OURS: samples[name], STOCK: samples[STOCK]}
            result = Result("", pair, {}, paired=True)
            rates = " against ".join(f"{count * tokens / result.seconds(n):.1f}" for n in pair)
            what = f"{count} at once, {'direct' if name == OURS else name}, {rates} tokens/s"
            yield Footprint(what, result.speedup(STOCK), "of stock", least=least)


def bare_read(path: Path) -> float:
    """From the page cache, where sleeping weights lie, into new huge pages."""
    began = time.perf_counter()
    with path.open("rb", buffering=0) as file:
        memory = mmap.mmap(-1, size := path.stat().st_size, mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        count = file.readinto(memory)
    seconds = time.perf_counter() - began
    if count != size or memory[-4:] != b"last":
        raise RuntimeError("the bare read gave the wrong bytes")
    return seconds


async def wake(ours: Served, folder: Path, size: int, start: float, rounds: int) -> Figures:
    async def asleep() -> float:
        await ours.clients[1].ask(1)
        return await ours.clients[0].first_token()

    async def awake() -> float:
        await ours.clients[0].ask(1)
        return await ours.clients[0].first_token()

    async def read() -> float:
        # In a virtual machine, memory that has lain free for a while is slow to touch again.
        return min(bare_read(folder / "bytes") for _ in range(2))

    (folder / "bytes").write_bytes(b"last".rjust(size, b"\1"))
    os.sync()
    samples = await interleave({"asleep": asleep, "awake": awake, "read": read}, rounds)
    cold, warm, bare = map(Result("", samples, {}).seconds, samples)
    added = cold - warm
    what = f"Sleep adds {added * 1e3:.0f} ms to the first token's {warm * 1e3:.0f} ms"
    yield Footprint(what, added / bare, f"times a bare read of {bare * 1e3:.0f} ms", 1.5)
    yield Footprint(f"A stock start takes {start:.1f} s", start / added, "times that", least=100)


async def rate_of(clients: list[Client], seconds: float) -> float:
    """Gives the seconds for each token, with steady traffic on every client."""
    async with contextlib.AsyncExitStack() as stack:
        traffic = [await stack.enter_async_context(client.traffic()) for client in clients]
        began = time.perf_counter()
        await asyncio.sleep(seconds)
        counts = [sum(when > began for each in one for when in each.times) for one in traffic]
        if not all(counts):
            raise RuntimeError("a busy model had no turn")
        return (time.perf_counter() - began) / sum(counts)


async def rivals(ours: Served, rounds: int) -> Figures:
    first, second = ours.clients
    waits = []
    async with first.traffic():
        for number in range(rounds):
            await asyncio.sleep(0.4 + 2 * number / rounds)  # early and late in a time slice
            waits.append(await second.first_token())
    what = "First token beside steady traffic on another model"
    yield Footprint(f"{what}, median", statistics.median(waits), "s")
    yield Footprint(f"{what}, worst of {rounds}", max(waits), "s", 2)

    work = {OURS: lambda: rate_of([first, second], 10), "one": lambda: rate_of([first], 4)}
    result = Result("", await interleave(work, max(rounds // 3, 1)), {}, paired=True)
    what = f"Two busy models, {1 / result.seconds(OURS):.1f} tokens/s together"
    unit = f"of one's {1 / result.seconds('one'):.1f}"
    yield Footprint(what, result.speedup("one"), unit, least=0.85)


async def restart(ours: Served) -> float:
    pid = re.findall(r"carpool: a: ready .* pid (\d+)", ours.log.read_text())[-1]
    os.killpg(int(pid), signal.SIGKILL)
    return await ours.clients[0].first_token()


async def longest_gap(client: Client, update: Callable[[], Awaitable[Any]]) -> tuple[float, float]:
    """The longest wait for a token beyond the usual one, and how long the update took."""
    async with client.traffic() as answers:
        began = time.perf_counter()
        await update()
        took = time.perf_counter() - began
        await asyncio.sleep(0.5)
    gaps = [pair for each in answers for pair in itertools.pairwise(each.times)]
    usual = statistics.median(b - a for a, b in gaps if b < began)
    return max(b - a for a, b in gaps if b >= began) - usual, took


async def update(stock: Stock, ours: Served, folder: Path, rounds: int) -> Figures:
    """Both take the checkpoint's own values again, so that every token can still be compared."""

    async def reload() -> None:
        order = {"method": "reload_weights"}
        async with stock.client.http.post("/collective_rpc", json=order, raise_for_status=True):
            pass

    async def publish() -> None:
        before = max(each.version for each in carpool.segments() if each.attached and each.size)
        await asyncio.to_thread(carpool.vllm.publish, folder / "a", tensors)
        await ours.clients[0].ask(1)
        if (
            max(each.version for each in carpool.segments() if each.attached and each.size)
            == before
        ):
            raise RuntimeError("the weights have no new version")

    tensors = safetensors.torch.load_file(folder / "a" / "model.safetensors")
    runs = []
    for _ in range(rounds):
        delay, took = await longest_gap(ours.clients[0], publish)
        noise, _ = await longest_gap(ours.clients[0], functools.partial(asyncio.sleep, took))
        runs.append((delay, took, noise, (await longest_gap(stock.client, reload))[0]))
    delay, took, noise, stock_delay = map(statistics.median, zip(*runs, strict=True))
    logged = re.findall(r"took up version \d+ in (\S+) ms", ours.log.read_text())
    pause = statistics.median(map(float, logged)) / 1e3
    unit = f"of a reload's {stock_delay * 1e3:.0f} ms"
    what = f"An update, which takes {took:.1f} s, pauses the engine for {pause * 1e3:.0f} ms"
    yield Footprint(what, pause / stock_delay, unit, 0.1)
    what = f"With its work on the same cores, it delays a token by at most {delay * 1e3:.0f} ms"
    yield Footprint(what, delay / stock_delay, unit, 0.1)
    yield Footprint("The same delay with no update", noise * 1e3, "ms")


async def measure(folder: Path, rounds: int) -> Figures:
    async with stock_server(folder, []) as stock:  # this start fills vLLM's and the kernel's caches
        expected = (await stock.client.ask(LONG)).tokens
    async with stock_server(folder, expected) as stock:
        starts = [stock.start_seconds]
        await stock.client.ask(16)
        stock_memory = memory_outside_the_pool(stock.pid)
        async with served(folder, "a", ROOM_FOR_AN_UPDATE, expected, SIZED) as ours:
            memory_for_one = memory_outside_the_pool(ours.pid)
            size = max(each.size for each in carpool.segments())
            async for figure in resident(stock, ours, rounds):
                yield figure
            async for figure in update(stock, ours, folder, max(rounds // 3, 1)):
                yield figure
    async with served(folder, "ab", ROOM_FOR_ONE, expected, SIZED) as ours:
        added = memory_outside_the_pool(ours.pid) - memory_for_one
        rest = stock_memory - (size + CACHE) / MIB
        what = (
            f"Outside the pool, one model takes {memory_for_one:.0f} MiB, and the next {added:.0f}"
        )
        unit = f"of a stock server's {rest:.0f} MiB beside its weights and cache"
        yield Footprint(what, added / rest, unit, 0.5)

        restarts = [await restart(ours)]
        async with stock_server(folder, expected) as stock:
            starts.append(stock.start_seconds)
        restarts += [await restart(ours), await restart(ours)]
        start, again = min(starts), statistics.median(restarts)
        what = f"From kill -9 to the next answer, {again:.1f} s"
        yield Footprint(what, again / start, f"of a stock start's {start:.1f} s", 0.333)

        async for figure in wake(ours, folder, size, start, rounds):
            yield figure
        async for figure in rivals(ours, rounds):
            yield figure


if __name__ == "__main__":
    sys.exit(asyncio.run(main("serving", __doc__, measure)))
