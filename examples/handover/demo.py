"""Loads a model once. One process runs the prompt, and hands its KV cache to another to go on."""

import argparse
import contextlib
import multiprocessing
import os
import signal
import sys
import textwrap
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

import carpool
import remote
import workers
from gpt2 import Config

MODEL = "distilbert/distilgpt2"
PROMPT = (
    "Every morning, thousands of people in the valley drive to the same few offices, along the "
    "same road, at the same hour, each of them alone in a car with four empty seats. The road was "
    "built for half as many. For years the city planned to widen it, but there was no money. "
    "Then a small group of neighbors began to share their rides. They kept a list on a kitchen "
    "wall, took turns at the wheel, and split the cost of the fuel. Within a year, the"
)
MIB = 2**20


def fetch_model() -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    except Exception as error:
        raise OSError(f"cannot fetch {MODEL}; pass --model FOLDER instead: {error}") from None


def make_job(folder: Path, prompt: str, count: int) -> tuple[workers.Job, Tokenizer]:
    config = Config.read(folder)
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8-sig"))
    tokens = tokenizer.encode(prompt).ids
    if not tokens or count < 1 or len(tokens) + count > config.positions:
        raise ValueError(
            f"the prompt has {len(tokens)} tokens and {count} more are asked for; each must be at "
            f"least 1, and the model takes {config.positions} in all"
        )
    return workers.Job(f"demo-{os.getpid()}", config, tokens, len(tokens) + count), tokenizer


def start(role: Callable[[workers.Job, workers.Channel], None], job: workers.Job) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    context.Process(target=role, args=(job, theirs), daemon=True).start()
    theirs.close()
    return ours


def ask_all(pipes: list[workers.Channel]) -> list[Any]:
    for pipe in pipes:
        pipe.send(None)
    return [pipe.recv() for pipe in pipes]


def run(job: workers.Job, tokenizer: Tokenizer, decode_at: str | None) -> bool:
    decode = remote.ask(decode_at, job) if decode_at else start(workers.decode, job)
    prefill = start(workers.prefill, job)
    address, table = decode.recv()
    prefill.send((decode_at or address, table))
    sent, decoded = prefill.recv(), decode.recv()
    memory = ask_all([prefill, decode])
    for pipe in (prefill, decode):
        with contextlib.suppress(ConnectionError):  # it may go as soon as it has heard
            pipe.send(None)
    same = decoded["tokens"] == workers.alone(job)

    new = decoded["tokens"][len(job.prompt) :]
    mapped, paid = (sum(each[name] for each in memory) / MIB for name in ("Rss", "Pss"))
    saving = (
        f"Memory saved:   {mapped - paid:.0f} MiB (two workers use {mapped:.0f} MiB of weights, "
        f"and take {paid:.0f} MiB)\n"
    )
    print(f"\nPrompt:\n{textwrap.indent(textwrap.fill(tokenizer.decode(job.prompt), 90), '  ')}")
    print(f"Decode continues:\n{textwrap.indent(textwrap.fill(tokenizer.decode(new), 90), '  ')}\n")
    print(
        f"Attach time:    {sent['attach_seconds'] * 1e3:.1f} ms for prefill, "
        f"{decoded['attach_seconds'] * 1e3:.1f} ms for decode\n"
        f"{'' if decode_at else saving}"
        f"Transport:      {sent['transport']}\n"
        f"Transfer rate:  {sent['size'] / sent['seconds'] / 1e9:.1f} GB/s "
        f"({sent['blocks']} blocks, {sent['size'] / MIB:.1f} MiB, "
        f"in {sent['seconds'] * 1e3:.2f} ms)\n"
        f"Tokens:         all {len(new)} match one process doing it all"
        if same
        else "The tokens DIFFER from those of one process doing it all."
    )
    return same


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument(
        "--model", type=Path, metavar="FOLDER", help=f"of a GPT-2 (default: {MODEL})"
    )
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=40, help="how many to add (default: 40)")
    hosts = parser.add_argument_group(
        "two hosts", "Each needs the model, and the same CARPOOL_SECRET_FILE."
    ).add_mutually_exclusive_group()
    hosts.add_argument(
        "--serve-decode", metavar="ADDRESS", help="be decode, such as at 0.0.0.0:7000"
    )
    hosts.add_argument("--decode-at", metavar="ADDRESS", help="hand the cache to that host")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the segment is removed
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # idle BLAS threads would spin

    source, folder = arguments.model or MODEL, arguments.model or fetch_model()
    job, tokenizer = make_job(folder, arguments.prompt, arguments.tokens)
    began = time.perf_counter()
    with carpool.load(job.segment, folder) as weights:
        seconds = time.perf_counter() - began
        print(f"Loaded {source} once: {weights.size / MIB:.0f} MiB in {seconds:.2f} s")
    try:
        if arguments.serve_decode:
            remote.serve(arguments.serve_decode, job.segment, job.config)
            return 0
        return 0 if run(job, tokenizer, arguments.decode_at) else 1
    finally:
        carpool.remove(job.segment)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
    except (OSError, ValueError, MemoryError, EOFError) as error:
        sys.exit(f"demo: {str(error) or 'a worker has failed'}")
