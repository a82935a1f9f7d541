"""Running `carpool serve` for a benchmark, and asking it for tokens."""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
from huggingface_hub import snapshot_download

from harness import Footprint, Result
from report import show

MIB = 2**20
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = "--dtype float32 --max-model-len 1024 --enforce-eager"
CARPOOL = [sys.executable, "-m", "carpool"]
PROMPT = "The best way to share a car is"
LONG = 200  # tokens in each request of steady traffic

Figures = AsyncIterator[Result | Footprint]


@dataclass
class Answer:
    began: float = field(default_factory=time.perf_counter)
    times: list[float] = field(default_factory=list)  # of each token
    tokens: list[int] = field(default_factory=list)


class Client:
    """For one model. `expected` holds the tokens that every answer must begin with."""

    def __init__(self, address: str | Path, model: str, expected: list[int]) -> None:
        is_path = isinstance(address, Path)
        connector = aiohttp.UnixConnector(str(address), force_close=True) if is_path else None
        url = "http://localhost" if is_path else address
        self.http = aiohttp.ClientSession(url, connector=connector)
        self.model, self.expected = model, expected

    async def ask(
        self, count: int, answer: Answer | None = None, prompt: object = PROMPT
    ) -> Answer:
        """The answer to any other prompt is for the caller to check."""
        answer, expected = answer or Answer(), self.expected if prompt == PROMPT else []
        request = {"model": self.model, "prompt": prompt, "max_tokens": count, "temperature": 0}
        request |= {"stream": True, "ignore_eos": True, "return_token_ids": True}
        async with self.http.post("/v1/completions", json=request, raise_for_status=True) as reply:
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    new = json.loads(line[6:])["choices"][0]["token_ids"]
                    answer.times += [time.perf_counter()] * len(new)
                    answer.tokens += new
                    if expected and answer.tokens != expected[: len(answer.tokens)]:
                        raise RuntimeError(f"{self.model} gave the wrong tokens")
        if len(answer.tokens) != count:
            raise RuntimeError(f"{self.model} gave {len(answer.tokens)} tokens of {count}")
        return answer

    async def first_token(self) -> float:
        answer = await self.ask(1)
        return answer.times[0] - answer.began

    async def streams(self, count: int, tokens: int) -> float:
        began = time.perf_counter()
        await asyncio.gather(*(self.ask(tokens) for _ in range(count)))
        return time.perf_counter() - began

    @contextlib.asynccontextmanager
    async def traffic(self) -> AsyncIterator[list[Answer]]:
        """Two streams that overlap, so that the server is never idle."""

        async def keep_asking(first: int) -> None:
            for count in itertools.chain([first], itertools.repeat(LONG)):
                answers.append(answer := Answer())
                await self.ask(count, answer)

        answers: list[Answer] = []
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(keep_asking(first)) for first in (LONG // 2, LONG)]
            while sum(len(each.tokens) for each in answers) < 16:
                await asyncio.sleep(0.1)
            yield answers
            for task in tasks:
                task.cancel()


async def interleave(
    contenders: Mapping[str, Callable[[], Awaitable[float]]], rounds: int
) -> dict[str, list[tuple[float, float]]]:
    """Each contender gives its own seconds. The first round warms up, and is not counted."""
    names = list(contenders)
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    for number, turn in itertools.product(range(rounds + 1), range(len(names))):
        name = names[(number + turn) % len(names)]
        samples[name].append((await contenders[name](), float("nan")))
    return {name: runs[1:] for name, runs in samples.items()}


@contextlib.contextmanager
def running(words: list[str], log: Path, **environment: str) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("w") as output:
        process = subprocess.Popen(
            words, stdout=output, stderr=output, env=os.environ | environment, process_group=0
        )
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


async def wait_for(pattern: str, process: subprocess.Popen[bytes], log: Path) -> re.Match[str]:
    while not (found := re.search(pattern, log.read_text())):
        if process.poll() is not None:
            raise RuntimeError(log.read_text())
        await asyncio.sleep(0.05)
    return found


@dataclass
class Served:
    clients: list[Client]  # through the endpoint
    direct: Client  # to the first model's server
    pid: int
    log: Path
    socket: str  # the daemon's


@contextlib.asynccontextmanager
async def served(
    folder: Path, names: str, pool: str, expected: list[int], options: str = "", **environment: str
) -> AsyncIterator[Served]:
    """It has a daemon of its own, at CARPOOL_SOCKET."""
    own = Path(tempfile.mkdtemp(dir=folder))
    log, daemon_log = own / "serve.log", own / "daemon.log"
    models = [f"{name}={folder / name}" for name in names]
    words = [*CARPOOL, "serve", *models, "--port", "0", "--verbose", "--"]
    words += f"{OPTIONS} {options}".split()
    environment = {"CARPOOL_SOCKET": os.environ["CARPOOL_SOCKET"], "TMPDIR": str(own)} | environment
    async with contextlib.AsyncExitStack() as stack:
        starting = running([*CARPOOL, "daemon", "--pool", pool], daemon_log, **environment)
        await wait_for("serving", stack.enter_context(starting), daemon_log)
        process = stack.enter_context(running(words, log, **environment))
        url = (await wait_for(r"carpool: serving .* at (\S+)/v1", process, log))[1]
        clients = [Client(url, name, expected) for name in names]
        direct = Client(next(own.glob("carpool-serve-*/0.socket")), names[0], expected)
        for client in [*clients, direct]:
            await stack.enter_async_context(client.http)
            await client.ask(16)
        yield Served(clients, direct, process.pid, log, environment["CARPOOL_SOCKET"])


async def main(name: str, purpose: str, measure: Callable[[Path, int], Figures]) -> int:
    """Gives `measure` the number of rounds, and a folder with the models "a" and "b"."""
    parser = argparse.ArgumentParser(prog=f"scripts/bench {name}", description=purpose)
    parser.add_argument("--rounds", type=int, default=9, help="of each comparison (default: 9)")
    rounds = max(parser.parse_args().rounds, 1)
    checkpoint = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    os.environ.pop("VLLM_API_KEY", None)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are ended
    with tempfile.TemporaryDirectory(dir="/var/tmp") as path:
        os.environ["CARPOOL_SOCKET"] = f"{path}/socket"
        for copy in "ab":  # two copies, which are two models to Carpool
            shutil.copytree(checkpoint, Path(path, copy))
        return 0 if all([show(figure) async for figure in measure(Path(path), rounds)]) else 1
