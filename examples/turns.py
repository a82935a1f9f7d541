"""Serves three models from a pool that fits one. Each request takes a turn of its model's group.

Needs PyTorch and transformers, and fetches 800 MB of models from Hugging Face. It runs on CUDA
where there is one, with a daemon of its own so that the pool can be that small."""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import carpool

POOL = "400M"


def generate(model: Any, tokenizer: Any, inputs: Any) -> str:
    stop = tokenizer.eos_token_id
    tokens = model.generate(**inputs, max_new_tokens=10, do_sample=False, pad_token_id=stop)
    return tokenizer.decode(tokens[0], skip_special_tokens=True)


def classify(model: Any, tokenizer: Any, inputs: Any) -> str:
    return model.config.id2label[int(model(**inputs).logits.argmax())]


MODELS = {
    "complete": ("distilbert/distilgpt2", transformers.AutoModelForCausalLM, generate),
    "translate": ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM, generate),
    "sentiment": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        transformers.AutoModelForSequenceClassification,
        classify,
    ),
}
REQUESTS = [
    ("complete", "The road to the city was"),
    ("translate", "translate English to German: We share the car."),
    ("sentiment", "What a lovely ride."),
    ("complete", "Four neighbors took turns"),
    ("sentiment", "We were stuck in traffic for hours."),
    ("translate", "translate English to French: Good morning."),
]


class Served:
    def __init__(self, source: str, kind: Any, run: Callable[..., str], device: str) -> None:
        self.group = carpool.Group(source.rpartition("/")[2])
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self.model = kind.from_pretrained(source)
        self.run = run
        with self.group.turn():
            carpool.torch.move(self.model, self.group, device, on_sleep="constant")

    def answer(self, text: str) -> str:
        inputs = self.tokenizer(text, return_tensors="pt").to(self.model.device)
        with torch.no_grad():
            return self.run(self.model, self.tokenizer, inputs)

    async def serve(self, text: str) -> None:
        began = time.perf_counter()
        async with self.group.turn(timeout=120):
            waited = time.perf_counter() - began
            reply = await asyncio.to_thread(self.answer, text)
        print(f"{self.group.name[:16]:<16} {waited * 1000:5.0f} ms  {text!r} -> {reply!r}")


async def serve(device: str) -> None:
    served = {name: Served(*fields, device) for name, fields in MODELS.items()}
    total = sum(each.model.get_memory_footprint() for each in served.values())
    print(f"{total >> 20} MiB of models, in a pool of {POOL}iB on {device}")
    print("\nOne request at a time, with the wait for its model:")
    for name, text in REQUESTS:
        await served[name].serve(text)
    print("\nAll at once:")
    await asyncio.gather(*(served[name].serve(text) for name, text in REQUESTS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "host")
    device = parser.parse_args().device
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CARPOOL_SOCKET"] = f"{folder}/socket"
        command = [sys.executable, "-m", "carpool", "daemon", "--pool", f"{device}={POOL}"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
            try:
                if "serving" not in (line := daemon.stderr.readline()):
                    sys.exit(line.strip())
                asyncio.run(serve(device))
            finally:
                daemon.terminate()


if __name__ == "__main__":
    main()
