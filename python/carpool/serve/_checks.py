"""Refuses what cannot work before vLLM is imported, which is slow. What is in doubt passes, and
is left to the model's server."""

import importlib.metadata
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import carpool
from carpool.serve._messages import Failure, size_text
from carpool.serve._settings import Model

# With one of these, a device may hold much less than the checkpoint.
SHRINKING_OPTIONS = (
    *("--quantization", "-q", "--quantization-config", "--hf-overrides"),
    *("--language-model-only", "--load-format", "--config"),
)
# A checkpoint can hold tensors that vLLM leaves out, such as masks and heads for speculation.
LEAST_PART_LOADED = 0.75
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
HUB_TIMEOUT = 10

Tensors = Iterator[tuple[str, str, list[int]]]  # the name, type and shape of each


def vllm_version() -> str:
    try:
        return importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        raise Failure(
            "'serve' needs vLLM in Carpool's Python environment: install Carpool with its extra, "
            "as in pip install '.[vllm]', or without a GPU try 'scripts/demo serve'"
        ) from None


def device_of(model: Model) -> carpool.DeviceInfo:
    """The device that the model asks for, or else the one that vLLM would choose. A model of
    several ranks also has the GPUs that follow it."""
    devices = {each.name: each for each in carpool.devices()}
    for_cpu = os.environ.get("VLLM_TARGET_DEVICE") == "cpu" or "cpu" in vllm_version()
    name = model.device or ("cuda:0" if "cuda:0" in devices and not for_cpu else "host")
    wanted = [name]
    if name != "host" and (model.device or "CUDA_VISIBLE_DEVICES" not in model.environment):
        wanted = [f"cuda:{int(name.partition(':')[2]) + i}" for i in range(model.rank_count)]
    if not devices.keys() >= set(wanted):
        raise Failure(
            f'cannot serve "{model.name}" on {", ".join(wanted)}: this machine has '
            f"{', '.join(devices)}; see 'carpool devices'"
        )
    return devices[name]


def _read_json(file: BinaryIO, length: int) -> Any:
    """Refuses text that would take many times its size in memory, as no usual checkpoint does."""
    text = file.read(min(length, MAX_HEADER_BYTES))
    if (
        250 * text.count(b"{") + 100 * (text.count(b"[") + text.count(b","))
        > 12 * len(text) + 2**16
    ):
        raise ValueError("it has too many values")
    return json.loads(text)


def _weight_files(folder: Path) -> list[Path]:
    """Without the variants, such as fp16, that hold the same weights again."""
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    with index.open("rb") as file:
        shards = set(_read_json(file, index.stat().st_size)["weight_map"].values())
    return [path for path in folder.glob("*.safetensors") if path.name in shards]


def _tensors_in_folder(folder: Path) -> Tensors:
    for path in _weight_files(folder):
        with path.open("rb") as file:
            header = _read_json(file, int.from_bytes(file.read(8), "little"))
        header.pop("__metadata__", None)
        yield from ((name, each["dtype"], each["shape"]) for name, each in header.items())


def _tensors_on_hub(model: Model) -> Tensors:
    import huggingface_hub as hub

    revision = model.option("--revision")
    config = hub.try_to_load_from_cache(model.model, "config.json", revision=revision)
    if isinstance(config, str):
        yield from _tensors_in_folder(Path(config).parent)
        return
    try:
        url = hub.hf_hub_url(model.model, "config.json", revision=revision)
        hub.get_hf_file_metadata(url, timeout=HUB_TIMEOUT)
    except hub.errors.EntryNotFoundError:
        return
    except hub.errors.HfHubHTTPError as error:
        if error.response.status_code not in (401, 403, 404):
            raise
        raise Failure(
            f'cannot serve "{model.name}": {model.model} is not a folder, and Hugging Face has no '
            f"such model for you ({error.response.status_code}); check the name, or for a private "
            "or gated model run 'hf auth login'"
        ) from None
    metadata = hub.get_safetensors_metadata(model.model, revision=revision, timeout=HUB_TIMEOUT)
    for file in metadata.files_metadata.values():
        yield from ((name, each.dtype, each.shape) for name, each in file.tensors.items())


def _tensors(model: Model) -> Tensors:
    path = Path(model.model)
    if os.path.isdir(path):
        if not any((path / name).exists() for name in ("config.json", "params.json")):
            raise Failure(f'cannot serve "{model.name}": the folder {path} has no config.json')
        yield from _tensors_in_folder(path)
    elif os.path.exists(path) or ":" in model.model or "VLLM_USE_MODELSCOPE" in os.environ:
        return
    elif re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model.model, re.ASCII):
        yield from _tensors_on_hub(model)
    else:
        raise Failure(f'cannot serve "{model.name}": there is no folder {model.model}')


def _weight_bytes(model: Model) -> int:
    """An estimate from below; 0 if the checkpoint cannot be read from here."""
    float_bytes = 4 if model.option("--dtype") in ("float32", "float") else 2
    widths = {"F32": float_bytes, "F16": float_bytes, "BF16": float_bytes, "I32": 4}
    try:
        return sum(
            math.prod(shape) * widths.get(kind, 1)
            for name, kind, shape in _tensors(model)
            if name != "lm_head.weight"  # it may be the embedding again
        )
    except Failure:
        raise
    except Exception:  # no network, or a format that only vLLM knows
        return 0


def check_model(model: Model, device: carpool.DeviceInfo) -> None:
    gpus = 1 if device.name == "host" else model.rank_count
    size = _weight_bytes(model) // gpus
    if size * LEAST_PART_LOADED > device.capacity and model.option(*SHRINKING_OPTIONS) is None:
        each = " on each GPU" if gpus > 1 else ""
        raise Failure(
            f'"{model.name}" can never fit: its weights take about {size_text(size)}{each}, and '
            f"the whole pool on {device.name} is {size_text(device.capacity)}; choose a smaller or "
            "quantised model, or see 'carpool daemon --pool'"
        )
