"""PyTorch inference beside an idle and a busy training loop, with and without `carpool run`. The
training must end with the same weights each time, except in a rehearsal, where no kernel runs."""

import os
import select
import statistics
import subprocess
import sys
import time

REHEARSAL = "CARPOOL_DOUBLE_FOLDER" in os.environ
WIDTH, REQUESTS, STEPS = (32, 5, 3) if REHEARSAL else (2048, 250, 60)
RUN = [sys.executable, "-m", "carpool", "run", "--priority"]


def build():
    import torch

    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    layers = [(torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU()) for _ in range(24)]
    return torch, torch.nn.Sequential(*sum(layers, ())).cuda()


def serve():
    torch, model = build()
    request = torch.randn(32, WIDTH, device="cuda")
    with torch.inference_mode():
        model(request).sum().item()
        print("ready", flush=True)
        for _ in sys.stdin:
            times = []
            for _ in range(REQUESTS):
                time.sleep(0.02 - time.monotonic() % 0.02)
                began = time.perf_counter()
                model(request).sum().item()
                times.append((time.perf_counter() - began) * 1e3)
            p50, p99 = (statistics.quantiles(times, n=100)[each] for each in (49, 98))
            print(f"P50 {p50:.2f} ms, P99 {p99:.2f} ms", flush=True)


def train():
    torch, model = build()
    batch, optimizer = torch.randn(4096, WIDTH, device="cuda"), torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        (model(batch) - batch).square().mean().backward()
        optimizer.step()

    step()
    print("ready", flush=True)
    sys.stdin.readline()
    steps, began = 0, time.monotonic()
    while steps < STEPS or not select.select([sys.stdin], [], [], 0)[0]:
        step()
        if (steps := steps + 1) == STEPS:
            total = sum(each.double().sum().item() for each in model.parameters())
    print(total.hex(), f"{steps / (time.monotonic() - began):.1f}")


def start(prefix, role):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([*prefix, sys.executable, __file__, role], **pipes)


def tell(process):
    print(file=process.stdin, flush=True)


def main():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    totals = set()
    for name, ahead, behind in ("plain", [], []), ("run", [*RUN, "high"], [*RUN, "low"]):
        with start(ahead, "serve") as server, start(behind, "train") as trainer:
            assert server.stdout.readline() == trainer.stdout.readline() == "ready\n"
            tell(server)
            print(f"{name}, beside an idle rival: {server.stdout.readline()}", end="")
            tell(trainer)
            tell(server)
            print(f"{name}, beside training: {server.stdout.readline()}", end="")
            if ahead:
                subprocess.run([*RUN[:3], "ps"], check=True)
            total, rate = trainer.communicate()[0].split()
            print(f"{name}, training: {rate} steps a second; the weights add up to {total}")
            totals.add(total)
    sys.exit(len(totals) != 1 and not REHEARSAL and "the training's results differ")


if __name__ == "__main__":
    {"serve": serve, "train": train, "main": main}[[*sys.argv, "main"][1]]()
