"""PyTorch's tensors in a group: moving a module there, and allocating from it."""

import threading
import warnings
from typing import Any, TypeVar

import torch
from torch.utils.dlpack import from_dlpack

from carpool import _arrays, _groups, _native
from carpool._arguments import device_name
from carpool._arrays import LARGEST_ITEM, Array
from carpool._groups import Group
from carpool._memory import Buffer, OnSleep, PoolMemory, on_sleep_code
from carpool.torch._tensors import is_plain, named_tensors, return_freed_memory

Module = TypeVar("Module", bound=torch.nn.Module)

_ALIGNMENT = 512  # as PyTorch's own allocator gives on a card


class _Slice(PoolMemory):
    """So that tensors that shared no storage still share none."""

    def __init__(self, buffer: Buffer, offset: int, size: int) -> None:
        self.device = buffer.device
        self._part = buffer._part(offset, size)

    def _array(self, scratch: bool = False) -> Array:
        return self._part


class _Storage:
    """The tensors in one storage, and the bytes of it that they reach."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.start, self.end = 2**63, 0
        self.offset = 0  # in the buffer

    def add(self, tensor: torch.Tensor) -> None:
        first = int(tensor.storage_offset())
        reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        self.start = min(self.start, first * tensor.element_size() // LARGEST_ITEM * LARGEST_ITEM)
        self.end = max(self.end, (first + reach + 1) * tensor.element_size())
        self.tensors.append(tensor)

    def copy_to(self, buffer: Buffer) -> None:
        first = self.tensors[0]
        address = first.untyped_storage().data_ptr() + self.start
        device = "host" if first.is_cpu else device_name(first.device)
        source = _arrays.bytes_at(first, address, self.end - self.start, True, device or "host")
        _arrays.copy_into(buffer._part(self.offset, source.size), source)

    def point_at(self, buffer: Buffer) -> None:
        flat = from_dlpack(_Slice(buffer, self.offset, self.end - self.start))
        for tensor in self.tensors:
            offset = int(tensor.storage_offset()) - self.start // tensor.element_size()
            with torch.inference_mode(tensor.is_inference()):
                moved = torch.empty(0, dtype=tensor.dtype, device=flat.device)
                tensor.data = moved.set_(
                    flat.untyped_storage(), offset, tensor.shape, tensor.stride()
                )


def _storages_of(module: torch.nn.Module) -> list[_Storage]:
    for name, part in module.named_modules():
        if isinstance(vars(part).get("_packed_params"), torch.ScriptObject):
            raise ValueError(f"cannot move {name}: its weights are quantised and packed")
    storages: dict[tuple[torch.device, int], _Storage] = {}
    for name, tensor in {id(each): (name, each) for name, each in named_tensors(module)}.values():
        if not is_plain(tensor):
            raise ValueError(
                f"cannot move {name}: it is sparse, quantised, a subclass, on meta, "
                "or a lazy conjugate or negation"
            )
        if tensor.numel():
            key = tensor.device, tensor.untyped_storage().data_ptr()
            storages.setdefault(key, _Storage()).add(tensor)
    return list(storages.values())


def move(
    module: Module,
    group: Group | None = None,
    device: object = None,
    *,
    tag: str | None = "weights",
    on_sleep: OnSleep = "save",
) -> Module:
    """Moves a module's tensors into one buffer of the group, on `device` or else where they are.
    The tensors stay the same objects, with their ties and views. If it raises, none has moved."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not a {type(module).__name__}")
    group, storages = _groups.or_default(group), _storages_of(module)
    addresses = (storage.tensors[0].data_ptr() for storage in storages)
    if any(_native.memory_is_in_other_group(address, group._handle) for address in addresses):
        warnings.warn(
            f"tensors are moving from another group to {group!r}; a module that shares them now "
            "needs that group's turn too",
            stacklevel=2,
        )
    if device is None:
        places = {storage.tensors[0].device for storage in storages} or {torch.device("cpu")}
        if len(places) > 1:
            raise ValueError(f"the module is on {sorted(map(str, places))}; name one device")
        device = places.pop()
    size = 0
    for storage in storages:
        storage.offset = size
        size += -(-(storage.end - storage.start) // _ALIGNMENT) * _ALIGNMENT
    with group.alloc(size, device, tag=tag, on_sleep=on_sleep) as buffer:
        place = from_dlpack(_Slice(buffer, 0, min(size, 1))).device
        for storage in storages:
            storage.copy_to(buffer)
        for storage in storages:
            storage.point_at(buffer)
    for _, tensor in named_tensors(module):
        if tensor.device != place:  # it is empty
            tensor.data = tensor.data.to(place)
        if tensor.is_leaf and tensor.grad is not None:
            tensor.grad.data = tensor.grad.data.to(place)
    return_freed_memory()
    return module


# PyTorch keeps bare pointers to these, for as long as any tensor from them lives.
_allocators: dict["_native.BufferOptions", tuple[int, Any]] = {}
_allocators_lock = threading.Lock()
# PyTorch aborts if a pool is collected while any graph is being captured.
_open_pools: list["MemPool"] = []


def _allocator_for(options: "_native.BufferOptions", ordinal: int) -> tuple[int, Any]:
    with _allocators_lock:
        if options not in _allocators:
            slot = _native.allocator_bind(options, ordinal)
            names = f"carpool_torch_alloc_{slot:02x}", "carpool_torch_free"
            allocator = torch.cuda.memory.CUDAPluggableAllocator(_native.__file__, *names)
            _allocators[options] = slot, allocator
        return _allocators[options]


class MemPool(torch.cuda.MemPool):
    """A pool for torch.cuda.use_mem_pool() and torch.cuda.graph(), whose memory is the group's. Its
    tensors, and graphs that use them, keep their addresses through sleep."""

    def __init__(
        self,
        group: Group | None = None,
        device: object = "cuda",
        *,
        tag: str | None = None,
        on_sleep: OnSleep = "save",
    ) -> None:
        if not torch.cuda.is_available():
            raise ValueError("PyTorch has no CUDA device here; on the CPU, use carpool.torch.move")
        place = torch.device(str(device).replace("hip", "cuda"))
        if place.type != "cuda":
            raise ValueError(f"a MemPool is for a card; for {device}, use carpool.torch.move")
        ordinal = torch.cuda.current_device() if place.index is None else place.index
        handle = _groups.or_default(group)._use(tag)
        name = device_name(torch.device("cuda", ordinal))
        options = handle, name, tag, on_sleep_code(on_sleep)
        _native.buffer_check(options)
        self._slot, allocator = _allocator_for(options, ordinal)
        with torch.cuda.device(ordinal):
            # cuBLAS takes a workspace at its first use, and every model would then share it.
            square = torch.ones(8, 8, device=torch.device("cuda", ordinal))
            torch.nn.functional.linear(square @ square, square, square[0])
            super().__init__(allocator.allocator())
        _open_pools.append(self)

    def close(self) -> None:
        """Lets the pool's memory go, once this object and its tensors have."""
        _open_pools[:] = [each for each in _open_pools if each is not self]

    @property
    def refusal(self) -> str:
        """Why Carpool last refused this pool memory. PyTorch's own error cannot say."""
        return _native.allocator_refusal(self._slot)
