"""Serves three real models from a pool that fits one, and shows the swaps."""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import openai

CARPOOL = [sys.executable, "-m", "carpool"]
POOL = "640M"
MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",  # 513 MiB in float32
    "gpt2": "openai-community/gpt2",  # 475 MiB
    "distilgpt2": "distilbert/distilgpt2",  # 313 MiB
}
OPTIONS = "--dtype float32 --max-model-len 1024 --enforce-eager"
PROMPT = "The best way to share a car is"


@contextlib.contextmanager
def running(*words: str) -> Iterator[str]:
    """Runs a command of Carpool's, and gives the line in which it says that it is serving."""

    def echo() -> None:
        for line in process.stderr:
            print(line, end="", flush=True)

    print("\n$ carpool", *words, flush=True)
    process = subprocess.Popen(
        [*CARPOOL, *words], stderr=subprocess.PIPE, text=True, process_group=0
    )
    rest = threading.Thread(target=echo)
    try:
        for line in process.stderr:
            print(line, end="", flush=True)
            if line.startswith("carpool: serving"):
                break
        else:
            sys.exit(f"'carpool {words[0]}' has failed")
        rest.start()
        yield line
    finally:
        process.terminate()
        process.wait()
        if rest.is_alive():
            rest.join()


def ask(client: openai.OpenAI, model: str, tokens: int) -> list[tuple[float, str]]:
    """Gives each piece of the answer, with the seconds from the request to its arrival."""
    began = time.monotonic()
    options = {"temperature": 0, "stream": True, "extra_body": {"ignore_eos": True}}
    stream = client.completions.create(model=model, prompt=PROMPT, max_tokens=tokens, **options)
    return [(time.monotonic() - began, chunk.choices[0].text) for chunk in stream]


def text_of(pieces: list[tuple[float, str]]) -> str:
    return "".join(text for _, text in pieces)


def show_swaps(client: openai.OpenAI) -> None:
    print(f'\nEach request wakes its model, and the one before it sleeps. "{PROMPT}..."\n')
    print(f"{'MODEL':<12}{'WAS':<8}{'FIRST TOKEN':>11}  {'AWAKE NOW':<12}ANSWER")
    for model in [*MODELS, *MODELS, "distilgpt2"]:
        before = client.models.retrieve(model).state
        pieces = ask(client, model, 10)
        awake = " ".join(each.id for each in client.models.list() if each.state == "awake")
        print(
            f"{model:<12}{before:<8}{pieces[0][0] * 1e3:>8.0f} ms  {awake:<12}{text_of(pieces)!r}"
        )


def show_turns(client: openai.OpenAI, tokens: int = 100, columns: int = 70) -> None:
    print(f"\nAsked for {tokens} tokens at once, they take turns. # marks when tokens came.\n")
    with ThreadPoolExecutor() as threads:
        answers = list(threads.map(lambda model: ask(client, model, tokens), MODELS))
    span = max(pieces[-1][0] for pieces in answers)
    for model, pieces in zip(MODELS, answers, strict=True):
        busy = {round(when / span * (columns - 1)) for when, _ in pieces}
        print(f"{model:<12}{''.join('#' if at in busy else '.' for at in range(columns))}")
    print(f"{'':<12}0{f'{span:.1f} s':>{columns - 1}}", flush=True)
    for model, pieces in zip(MODELS, answers, strict=True):
        if text_of(pieces) != text_of(ask(client, model, tokens)):
            sys.exit(f"{model} gives another answer when it is alone")
    print("\nEach answer is the one that the model gives alone.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/demo serve", description=__doc__)
    parser.add_argument("--stay", action="store_true", help="then go on serving, until Ctrl-C")
    stay = parser.parse_args().stay
    models = [f"{name}={model}" for name, model in MODELS.items()]
    # The client frowns on plain completions, but GPT-2 cannot chat.
    warnings.simplefilter("ignore", DeprecationWarning)
    os.environ.pop("VLLM_API_KEY", None)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CARPOOL_SOCKET"] = f"{folder}/socket"  # a daemon of its own, for a small pool
        with (
            running("daemon", "--pool", f"host={POOL}"),
            running("serve", *models, "--port", "0", "--", *OPTIONS.split()) as line,
        ):
            url = re.search(r"http://\S+", line)[0]
            client = openai.OpenAI(base_url=url, api_key="none")
            show_swaps(client)
            show_turns(client)
            print("\n$ carpool ps", flush=True)
            subprocess.run([*CARPOOL, "ps"], check=True)
            print(flush=True)
            if stay:
                print(f"Serving at {url} until Ctrl-C. To watch:", flush=True)
                print(f"CARPOOL_SOCKET={folder}/socket {sys.prefix}/bin/carpool top", flush=True)
                threading.Event().wait()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
