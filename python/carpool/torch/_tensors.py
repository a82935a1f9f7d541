"""Finds a module's tensors, and measures how much of them is not shared."""

import bisect
import ctypes
from collections.abc import Iterator
from typing import Any

import torch

from carpool import _native


def is_plain(tensor: object) -> bool:
    return (
        isinstance(tensor, torch.Tensor)
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def _tensors_in(name: str, value: object, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, list | tuple | dict) and id(value) not in seen:
        seen.add(id(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_in(f"{name}.{key}", item, seen)


def named_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)
    for prefix, part in module.named_modules():
        for name, value in vars(part).items():
            if name not in ("_parameters", "_buffers"):
                yield from _tensors_in(f"{prefix}.{name}".lstrip("."), value, set())


def return_freed_memory() -> None:
    """Or the C library and PyTorch would keep what a module's own copies were in."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    torch.cuda.empty_cache()


def _pool_mappings(listing: str) -> list[list[int]]:
    """For each mapping of pool memory: its start, its end, and the bytes copied on write."""
    mappings: list[list[int]] = []
    in_pool = False
    with open(f"/proc/self/{listing}", errors="replace") as lines:
        for line in lines:
            first, _, rest = line.partition(" ")
            if not first.endswith(":"):
                in_pool = "/memfd:carpool " in rest
                mappings += [[*(int(n, 16) for n in first.split("-")), 0]] if in_pool else []
            elif in_pool and first == "Anonymous:":
                mappings[-1][2] = int(rest.split()[0]) * 1024
    return mappings


def _storages(tensor: torch.Tensor) -> Iterator[tuple[int, int]]:
    """The address and size of each; a stand-in for the address where it is hidden."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _storages(getattr(tensor, name))
    elif tensor.layout == torch.sparse_coo:
        yield from _storages(tensor._indices())
        yield from _storages(tensor._values())
    elif tensor.layout != torch.strided:
        yield id(tensor), tensor.numel() * tensor.element_size()
    elif not (tensor.is_meta or torch.nn.parameter.is_lazy(tensor)):
        yield tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()


def _unpacked(packed: Any) -> list[torch.Tensor]:
    """Copies of the weights that a quantised layer keeps in an opaque object."""
    parts = packed.unpack() if packed._has_method("unpack") else ()
    return [tensor for _, tensor in _tensors_in("", parts, set())]


def measure_private(module: torch.nn.Module, listing: str) -> int:
    """`listing` is "smaps", or "maps", which is quicker but leaves out pages copied on write."""
    mappings = _pool_mappings(listing)
    private: dict[int, int] = {}
    tensors = [tensor for _, tensor in named_tensors(module)]
    for part in module.modules():
        for value in vars(part).values():
            tensors += _unpacked(value) if isinstance(value, torch.ScriptObject) else []
    for tensor in tensors:
        for address, size in _storages(tensor):
            index = bisect.bisect(mappings, address, key=lambda mapping: mapping[0]) - 1
            if index >= 0 and address < mappings[index][1]:
                private[mappings[index][0]] = mappings[index][2]
            elif not _native.memory_is_attached(address):
                private[address] = size
    return sum(private.values())


def private_bytes(module: torch.nn.Module) -> int:
    """How much of the module's tensors this process has to itself: those that are not in a segment,
    and the pages that it has written to."""
    return measure_private(module, "smaps")
