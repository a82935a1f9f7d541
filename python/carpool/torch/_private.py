"""Measures how much of a module's tensors is not in the pool."""

import bisect
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from carpool import _native
from carpool.torch import _growing
from carpool.torch._objects import Named, all_tensors, is_a, reachable
from carpool.torch._tensors import listing, unhooked, why_opaque

_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}
PACKED = "it is packed for a kernel"


class Private(NamedTuple):
    name: str
    size: int
    reason: str  # "" if it could be in the pool


def _pool_mappings(source: str) -> list[list[int]]:
    """For each mapping of pool memory: its start, its end, and the bytes copied on write."""
    mappings: list[list[int]] = []
    in_pool = False
    with open(f"/proc/self/{source}", errors="replace") as lines:
        for line in lines:
            first, _, rest = line.partition(" ")
            if not first.endswith(":"):
                in_pool = "/memfd:carpool " in rest
                mappings += [[*(int(n, 16) for n in first.split("-")), 0]] if in_pool else []
            elif in_pool and first == "Anonymous:":
                mappings[-1][2] = int(rest.split()[0]) * 1024
    return mappings


def _storages(tensor: torch.Tensor) -> Iterator[tuple[int, int]]:
    """The address and size of each; a stand-in for the address where it is hidden. A wrapper has
    none, and its inner tensors are found by themselves."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return
    if tensor.layout in _SPARSE_PARTS:
        for part in _SPARSE_PARTS[tensor.layout]:
            yield from _storages(getattr(tensor.detach(), part)())
    elif tensor.is_mkldnn:
        yield id(tensor), tensor.numel() * tensor.element_size()
    elif not why_opaque(tensor) or tensor.is_quantized or type(tensor) is torch.Tensor:
        yield tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()


def _unpacked_size(packed: Any) -> int:
    """Of the weights that one of PyTorch's quantised layers keeps in an opaque object."""
    method = next((each for each in ("unpack", "__getstate__") if packed._has_method(each)), None)
    parts = [each for _, each in reachable(packed._get_method(method)())] if method else []
    tensors = [each for each in parts if is_a(each, torch.Tensor)]
    inner = [each for each in parts if is_a(each, torch.ScriptObject)]
    return sum(each.nbytes for each in tensors) + sum(map(_unpacked_size, inner))


def _onednn_size(module: torch.nn.Module, name: str, handler: Any) -> int:
    """vLLM has oneDNN copy a matrix, and leaves the layer an empty weight of the same dtype."""
    for part in name.split("."):
        module = module._modules.get(part) or module
    weight = getattr(module, "weight", None)
    return int(handler.n * handler.k * (1 if weight is None else weight.element_size()))


def _packed(module: torch.nn.Module, objects: Iterable[Named]) -> Iterator[Private]:
    for name, value in objects:
        if type(value) is torch.ScriptObject:
            yield Private(name, _unpacked_size(value), PACKED)
        elif type(value).__name__ == "CPUDNNLGEMMHandler":
            yield Private(name, _onednn_size(module, name, value), PACKED)


def _measure(module: torch.nn.Module, source: str) -> list[Private]:
    """`source` is "smaps", or "maps", which is quicker but leaves out pages copied on write.
    The largest come first."""
    mappings, objects = _pool_mappings(source), list(reachable(module))
    growing = _growing.growing(module)
    private: dict[int, Private] = {}
    with unhooked():
        for name, tensor in all_tensors(module, objects).items():
            reason = _growing.REASON if id(tensor) in growing else why_opaque(tensor)
            for address, size in _storages(tensor):
                index = bisect.bisect(mappings, address, key=lambda mapping: mapping[0]) - 1
                if index >= 0 and address < mappings[index][1]:
                    private[mappings[index][0]] = Private(name, mappings[index][2], "written to")
                elif not (_native.memory_is_attached(address) or _native.memory_is_buffer(address)):
                    private.setdefault(address, Private(name, size, reason))
        found = [*private.values(), *_packed(module, objects)]
    return sorted((each for each in found if each.size), key=lambda each: -each.size)


def describe_private(module: torch.nn.Module, words: str, usual_reason: str) -> str:
    """A warning that names the tensors outside the pool, or "" if there are none."""
    private = _measure(module, "maps")
    remarks = {each.name: each.reason or usual_reason for each in private}
    size = sum(each.size for each in private)
    return f"{size} bytes {words}: {listing(remarks)}" if private else ""


def private_bytes(module: torch.nn.Module) -> int:
    """How much of the module's tensors this process has to itself: those that are not in a segment,
    and the pages that it has written to."""
    return sum(each.size for each in _measure(module, "smaps"))
