"""The suite "switch" of `carpool bench`: the time from asking for the other model to its first
answer. Prints the rows as JSON."""

import contextlib
import gc
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import carpool

MODELS = ("distilbert/distilgpt2", "openai-community/gpt2")
ROUNDS = 4  # each switches to both models
RESTART_ROUNDS = 1
Switch = Callable[[int], list[float]]


def load(name: str, place: str) -> Any:
    transformers = importlib.import_module("transformers")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return transformers.AutoModelForCausalLM.from_pretrained(name).to(place)


def answer(model: Any) -> list[float]:
    with torch.no_grad():
        logits = model(torch.arange(1, 9, device=model.device)[None]).logits
    return list(logits[0, -1, :64].tolist())


def fetch(name: str) -> str:
    """So that no contender asks the network."""
    if os.path.isdir(name):
        return name
    hub = importlib.import_module("huggingface_hub")
    return str(hub.snapshot_download(name, allow_patterns=["config.json", "model*.safetensors*"]))


@contextlib.contextmanager
def own_daemon(pool: str) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CARPOOL_SOCKET"] = f"{folder}/socket"
        command = [sys.executable, "-m", "carpool", "daemon", "--pool", pool]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
            assert daemon.stderr
            try:
                if "serving" not in (line := daemon.stderr.readline()):
                    sys.exit(line)
                yield
            finally:
                daemon.terminate()


def by_turns(models: list[Any], device: str) -> Switch:
    groups = [carpool.Group(f"model {index}") for index in range(len(models))]
    for group, model in zip(groups, models, strict=True):
        with group.turn():
            carpool.torch.move(model, group, device, on_sleep="constant")

    def switch(index: int) -> list[float]:
        with groups[index].turn():
            return answer(models[index])

    return switch


def by_restarting(folder: str, place: str) -> list[float]:
    code = f"from carpool.torch._switch import *; print(answer(load({folder!r}, {place!r})))"
    return list(json.loads(subprocess.check_output([sys.executable, "-c", code])))


def measure(contenders: dict[str, Switch], expected: list[list[float]]) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(ROUNDS + 1):
        for name, switch in contenders.items():
            if name == "restart the process" and not 0 < number <= RESTART_ROUNDS:
                continue
            began = time.perf_counter()
            answers = [switch(0), switch(1)]
            samples[name] += [(time.perf_counter() - began) / 2] if number else []
            torch.testing.assert_close(answers, expected, rtol=1e-3, atol=1e-3)
            gc.collect()
    return {name: statistics.median(times) for name, times in samples.items()}


def main(device: str, *names: str) -> None:
    place = "cpu" if device.startswith(("host", "cpu", "opencl")) else device.replace("hip", "cuda")
    folders = [fetch(name) for name in names or MODELS]
    models = [load(folder, place) for folder in folders]
    expected = [answer(model) for model in models]
    sizes = [carpool.torch.private_bytes(model) for model in models]
    resident = [load(folder, place) for folder in folders]
    with own_daemon(f"{device}={max(sizes) + min(sizes) // 2}"):
        seconds = measure(
            {
                "carpool": by_turns(models, device),
                "reload in the process": lambda index: answer(load(folders[index], place)),
                "restart the process": lambda index: by_restarting(folders[index], place),
                "keep both resident": lambda index: answer(resident[index]),
            },
            expected,
        )
    work = f"switch models of {sizes[0] >> 20} and {sizes[1] >> 20} MiB"
    blank = dict.fromkeys(["cpu_seconds", "gigabytes_per_second", "messages", "carpool_speedup"])
    rows = [
        {**blank, "work": work, "method": name, "seconds": took}
        | ({} if name == "carpool" else {"carpool_speedup": took / seconds["carpool"]})
        for name, took in seconds.items()
    ]
    json.dump(rows, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
