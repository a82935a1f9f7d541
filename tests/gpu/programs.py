"""Unmodified PyTorch, Triton, CuPy and JAX programs, natively and under `carpool run`. Each prints
a digest of its results, which must be the same every way.

A rehearsal has small sizes, and only what the doubles run: PyTorch, and Triton's launches."""

import contextlib
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

RUN = [sys.executable, "-m", "carpool", "run"]
REHEARSAL = "CARPOOL_DOUBLE_FOLDER" in os.environ
QUOTA, STEPS = (64 << 20, 2) if REHEARSAL else (4 << 30, 20)
WAYS = {
    "native": [],
    "gate": [*RUN, "--priority", "low", "--"],
    "guard": [*RUN, "--priority", "low", "--preempt", "guard", "--"],
    "swap": [*RUN, "--swap", "--memory", str(2 * QUOTA), "--"],
}


def start_pytorch():
    import torch

    import host_kernels

    host_kernels.start()
    return torch


def pytorch():
    """Trains on two streams, and replays a graph."""
    torch = start_pytorch()
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    model = torch.nn.Sequential(
        *[torch.nn.Conv1d(64, 64, 3, padding=1)] * (not REHEARSAL),  # there is no double of cuDNN
        torch.nn.Linear(256, 256)
        if REHEARSAL
        else torch.nn.TransformerEncoderLayer(256, 4, dropout=0, batch_first=True),
    ).cuda()
    batch, optimizer = torch.randn(64, 64, 256).cuda(), torch.optim.Adam(model.parameters())
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    for step in range(STEPS):
        torch.cuda.synchronize()
        with torch.cuda.stream(side if step % 2 else None):
            optimizer.zero_grad()
            (model(batch) - batch).square().mean().backward()
            optimizer.step()
    with torch.no_grad(), torch.cuda.graph(graph, stream=side):
        batch.lerp_(model(batch), 0.5)
    for _ in range(STEPS):
        graph.replay()
    return batch.cpu().numpy()


def triton():
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def step_on(values, term):
        at = values + tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(at, tl.load(at) * 1664525 + term)

    values = torch.arange(QUOTA >> 8, dtype=torch.int32).cuda()
    for term in range(2, 25 * STEPS):
        step_on[(len(values) >> 10,)](values, 2 * term + 1)
    return values.cpu().numpy()


def cupy():
    import cupy

    source = """extern "C" __global__ void step_on(unsigned *values, unsigned term) {
        unsigned *at = values + blockIdx.x * blockDim.x + threadIdx.x, x = *at;
        for (int i = 0; i < 4000; i++)
            x = x * x + term;
        *at += x;
    }"""
    step_on, values = cupy.RawKernel(source, "step_on"), cupy.arange(1 << 24, dtype=cupy.uint32)
    for term in range(100):
        step_on((1 << 16,), (256,), (values, cupy.uint32(term)))
    return cupy.fft.fft(cupy.sort(values).cumsum()[::256].astype(cupy.float64)).get()


def jax():
    import jax

    step_on = jax.jit(lambda values: jax.numpy.sort(values * 1664525 + 1).cumsum())
    values = jax.numpy.arange(1 << 20, dtype="uint32")
    for _ in range(100):
        values = step_on(values)
    assert values.device.platform == "gpu"
    return jax.device_get(values)


def pester():
    import torch

    word = torch.zeros(1, device="cuda")
    while True:
        word.add_(1).item()
        time.sleep(0.002)


def fill_the_quota():
    import torch

    assert torch.cuda.mem_get_info()[1] == QUOTA, torch.cuda.mem_get_info()
    held = []
    with contextlib.suppress(torch.OutOfMemoryError):
        while len(held) < 40:
            held.append(torch.ones(QUOTA // 16, dtype=torch.uint8, device="cuda"))
    assert 14 <= len(held) <= 16, f"it got {len(held)} sixteenths"
    print(f"{len(held)} sixteenths of its quota")


def ask_nvidia_smi():
    question = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    total = int(subprocess.check_output(question).split()[0])
    assert total == QUOTA >> 20, f"it shows {total} MiB"
    print("it shows the quota")


def crowd():
    """Two of these do not fit in their job's quota together."""
    torch = start_pytorch()
    parts = [torch.zeros(QUOTA // 16, dtype=torch.int32, device="cuda") for _ in range(3)]
    for _ in range(STEPS):
        for part in parts:
            part.add_(1)
        time.sleep(0.15)
    assert all(part.min() == part.max() == STEPS for part in parts)
    print("right")


def attempt(prefix, role, **environment):
    began, command = time.monotonic(), [*prefix, sys.executable, __file__, role]
    ended = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    outcome = f"FAILED with {ended.returncode}:\n{ended.stderr[-2500:]}"
    outcome = outcome if ended.returncode else ended.stdout.strip()
    words = " ".join([role, *prefix[len(RUN) : -1], *environment.values()])
    print(f"{words} ({time.monotonic() - began:.0f} s): {outcome}", flush=True)
    return None if ended.returncode else outcome


def main():
    os.environ.update(CUBLAS_WORKSPACE_CONFIG=":4096:8", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    optional = ["triton"] if REHEARSAL else ["triton", "cupy", "jax"]
    names = ["pytorch", *filter(importlib.util.find_spec, optional)]
    rival = subprocess.Popen([*RUN, "--priority", "high", sys.executable, __file__, "pester"])
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        digests = {
            name: [threads.submit(attempt, prefix, name) for prefix in WAYS.values()]
            for name in names
        }
        quota = [*RUN, "--memory", str(QUOTA), "--"]
        others = [
            threads.submit(attempt, quota, "fill_the_quota", PYTORCH_CUDA_ALLOC_CONF=setting)
            for setting in ("", "expandable_segments:True", "backend:cudaMallocAsync")
        ]
        if shutil.which("nvidia-smi") and not REHEARSAL:
            others.append(threads.submit(attempt, quota, "ask_nvidia_smi"))
        crowded = [*RUN, "--name", "crowd", "--swap", "--memory", str(QUOTA), "--"]
        others += [threads.submit(attempt, crowded, "crowd") for _ in range(2)]
    ended_early = rival.poll() is not None
    rival.kill()
    seen = {name: {run.result() for run in runs} for name, runs in digests.items()}
    wrong = [name for name in names if len(seen[name]) != 1 or None in seen[name]]
    wrong += ["memory"] * (not all(run.result() for run in others)) + ["the rival"] * ended_early
    sys.exit(f"wrong: {', '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    if (result := globals()[[*sys.argv, "main"][1]]()) is not None:
        print(hashlib.sha256(result.tobytes()).hexdigest()[:16])
