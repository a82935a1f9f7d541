"""Attaching and loading beside the usual ways, and what sharing a model costs in memory."""

import mmap
import os
import tempfile
from collections.abc import Iterator
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

import carpool
from harness import OURS, Footprint, Remote, Result, compare, memory_of

GIB, MIB = 2**30, 2**20
TENSORS = 64
WORDS = GIB // 8
PER_PAGE = 4096 // 8
WORKERS = 8


def save_checkpoint(folder: str) -> Path:
    """Word i of its data is i."""
    path = Path(folder) / "model.safetensors"
    parts = np.arange(WORDS).reshape(TENSORS, -1)
    safetensors.numpy.save_file({f"{i:02}": part for i, part in enumerate(parts)}, path)
    with path.open("rb") as file:  # so that it is in the page cache as reading leaves it
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        while file.read(16 * MIB):
            continue
    return path


def attach() -> Iterator[Result]:
    """Each contender gives the sum of a word from every page, and what to release afterwards."""
    import torch  # only for PyTorch does safetensors map its file rather than copy from it

    def by_carpool() -> tuple[int, Any]:
        arrays = [np.from_dlpack(each) for each in carpool.open("model").tensors().values()]
        return sum(each[::PER_PAGE].sum() for each in arrays), arrays

    def by_shared_memory() -> tuple[int, Any]:
        attached = SharedMemory(shared.name)
        return np.frombuffer(attached.buf, np.int64)[::PER_PAGE].sum(), attached

    def by_safetensors() -> tuple[int, Any]:
        with safetensors.safe_open(path, "pt") as file:
            arrays = [file.get_tensor(name).numpy() for name in file.keys()]  # noqa: SIM118
        return sum(each[::PER_PAGE].sum() for each in arrays), arrays

    torch.set_num_threads(1)
    shared = SharedMemory(create=True, size=GIB)
    with tempfile.TemporaryDirectory() as folder:
        try:
            np.frombuffer(shared.buf, np.int64)[:] = np.arange(WORDS)
            path = save_checkpoint(folder)
            carpool.load("model", path).close()
            rival = "multiprocessing.shared_memory"
            contenders = {
                OURS: by_carpool,
                rival: by_shared_memory,
                "safetensors' mmap": by_safetensors,
            }
            expected = np.arange(0, WORDS, PER_PAGE).sum()
            samples = compare(contenders, lambda result: result[0] == expected, 21)
            carpool.remove("model")
        finally:
            shared.unlink()
    yield Result("Attach to 1 GiB and read every page", samples, {rival: 5})


def load() -> Iterator[Result]:
    def read(advice: int) -> mmap.mmap:
        memory = mmap.mmap(-1, GIB, flags=mmap.MAP_PRIVATE)
        memory.madvise(advice)
        with path.open("rb", buffering=0) as file:
            file.seek(-GIB, os.SEEK_END)
            file.readinto(memory)
        return memory

    def verify(memory: Any) -> bool:
        if isinstance(memory, carpool.Segment):
            carpool.remove("model")
        return np.array_equal(np.frombuffer(memory, np.int64), expected)

    expected = np.arange(WORDS)
    with tempfile.TemporaryDirectory() as folder:
        path = save_checkpoint(folder)
        contenders = {
            OURS: lambda: carpool.load("model", path, progress=False),
            "read": lambda: read(mmap.MADV_NORMAL),
            "read into huge pages": lambda: read(mmap.MADV_HUGEPAGE),
        }
        samples = compare(contenders, verify, 7)
    yield Result("Load 1 GiB from the page cache", samples, {"read": 0.8}, GIB)


class Worker:
    """The weights are converted to bfloat16 as they load, as is usual in serving. So a worker
    without Carpool has its own copy, rather than a mapping of the checkpoint."""

    def __init__(self) -> None:
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        self.kind, self.prompt = transformers.GPT2LMHeadModel, torch.tensor([[464, 3290, 318]])
        self.models: list[Any] = []

    def warm_up(self) -> None:
        """With a tiny model, so that the code that loads and runs one does not count as weights."""
        with tempfile.TemporaryDirectory() as folder:
            self.kind(self.kind.config_class(n_embd=12, n_layer=1)).save_pretrained(folder)
            self.start(folder, shared=False)

    def start(self, folder: str, shared: bool) -> tuple[list[int], float]:
        def build() -> Any:
            return self.kind.from_pretrained(folder, dtype="bfloat16")

        model = carpool.torch.share("model", build) if shared else build()
        self.models.append(model)
        size = sum(each.nbytes for each in model.parameters()) / MIB
        return model(self.prompt).logits.argmax(-1).tolist(), size


def workers() -> Iterator[Footprint]:
    from huggingface_hub import snapshot_download

    def total_pss() -> float:
        return sum(memory_of(each.process.pid, "Pss") for each in crew)

    folder = snapshot_download(
        "distilbert/distilgpt2", allow_patterns=["*.json", "model.safetensors"]
    )
    crew = [Remote(Worker) for _ in range(WORKERS)]
    for each in crew:
        each("warm_up")
    answers = []
    for shared in (True, False):
        before = total_pss()
        answers += [each("start", folder, shared) for each in crew]
        size = answers[0][1]
        what = f"8 workers on {size:.0f} MiB of weights, {'with' if shared else 'without'} Carpool"
        copies = (total_pss() - before) / size
        yield Footprint(f"{what}: PSS added", copies, "copies", 1.1 if shared else None)
    for each in crew:
        each.close()
    if any(answer != answers[0] for answer in answers):
        raise RuntimeError("the workers disagree")
    carpool.remove("model")
