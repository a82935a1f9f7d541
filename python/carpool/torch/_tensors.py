"""Puts other memory behind tensors, keeping the objects, their classes and their ties.

It runs no code of a tensor's subclass, so callers are inside `unhooked()`."""

import bisect
import contextlib
import ctypes
import gc
import sys
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.dlpack import from_dlpack

from carpool import _arrays, _native
from carpool._arguments import device_name
from carpool._arrays import Array
from carpool._memory import FlatMemory, PoolMemory
from carpool.torch._objects import UNORDERED, Named, is_a

_TOUCHING = 64  # bytes of padding between neighbours in one storage


@contextlib.contextmanager
def unhooked() -> Iterator[None]:
    with torch._C.DisableTorchFunction():
        yield


def why_opaque(tensor: torch.Tensor) -> str:
    """Gives "" for a tensor that is an array in memory, of whatever class."""
    if torch.nn.parameter.is_lazy(tensor):
        return "it is not initialised"
    if tensor.layout != torch.strided:
        return f"its layout is {tensor.layout}"
    if tensor.is_quantized or tensor.is_nested:
        return "it is quantised" if tensor.is_quantized else "it is nested"
    if tensor.is_meta:
        return "it is on the meta device"
    try:
        storage = tensor.untyped_storage()
        is_backed = storage.device.type != "meta" and (storage.data_ptr() or not tensor.numel())
    except RuntimeError:
        is_backed = False
    return "" if is_backed else "it has no memory of its own"


def extent(tensor: torch.Tensor) -> tuple[int, int]:
    """The address of its first byte, and one past its last."""
    size = tensor.element_size()
    start = tensor.untyped_storage().data_ptr() + int(tensor.storage_offset()) * size
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (reach + 1) * size if tensor.numel() else start


def is_dense(tensor: torch.Tensor) -> bool:
    start, end = extent(tensor)
    return end - start == tensor.numel() * tensor.element_size()


def view_on(storage: torch.UntypedStorage, offset: int, like: torch.Tensor) -> torch.Tensor:
    """A plain tensor with the layout of `like`, from `offset` bytes into the storage."""
    view = torch.empty(0, dtype=like.dtype, device=storage.device)
    return view.set_(storage, offset // like.element_size(), like.shape, like.stride())


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor on the same memory, without any deferred conjugation or negation."""
    offset = int(tensor.storage_offset()) * tensor.element_size()
    return view_on(tensor.untyped_storage(), offset, tensor)


def with_signs(memory: torch.Tensor, is_conj: bool, is_neg: bool) -> torch.Tensor:
    memory = memory.conj() if is_conj else memory
    return torch._neg_view(memory) if is_neg else memory


def point(tensor: torch.Tensor, memory: torch.Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch._C._DisableTorchDispatch():
        data = with_signs(alias(memory), tensor.is_conj(), tensor.is_neg())
        torch.Tensor.data.__set__(tensor, data)  # type: ignore[attr-defined]


def same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether their items are equal, bit for bit."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    if not one.numel() or (extent(one), one.stride()) == (extent(other), other.stride()):
        return True
    flat = (alias(each).unsqueeze(-1).view(torch.uint8).cpu() for each in (one, other))
    return torch.equal(*flat)


class Cluster:
    """Tensors that must stay together in memory, and the bytes from the first to the last."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self.name, self.device = name, tensor.device
        self.tensors = {name: tensor}
        self.start, self.end = extent(tensor)

    @property
    def size(self) -> int:
        return self.end - self.start

    def distinct(self) -> list[torch.Tensor]:
        return list({id(each): each for each in self.tensors.values()}.values())

    def has_any(self, ids: set[int]) -> bool:
        return any(id(each) in ids for each in self.tensors.values())

    def lead(self) -> int:
        """The bytes to leave before it in aligned memory, so that each tensor is aligned."""
        widest = max(self.tensors.values(), key=torch.Tensor.element_size)
        return (self.start - extent(widest)[0]) % widest.element_size()

    def as_bytes(self) -> Array:
        place = "host" if self.device.type == "cpu" else device_name(self.device) or "host"
        return _arrays.bytes_at(self, self.start, self.size, True, place)

    def views_on(self, storage: torch.UntypedStorage, offset: int) -> dict[str, torch.Tensor]:
        """Its tensors as they would be if it began `offset` bytes into the storage."""
        return {
            name: view_on(storage, offset + extent(each)[0] - self.start, each)
            for name, each in self.tensors.items()
        }

    def point_at(self, views: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in self.tensors.items():
            point(tensor, views[name])

    def copy_out(self, place: torch.device) -> None:
        """Puts it in memory of PyTorch's own, which can be resized."""
        lead = self.lead()
        flat = torch.empty(lead + self.size, dtype=torch.uint8, device=place)
        for tensor in self.distinct():
            start, end = extent(tensor)
            source = tensor.untyped_storage()
            whole = torch.empty(0, dtype=torch.uint8, device=self.device).set_(source)
            part = whole[start - source.data_ptr() :][: end - start]
            flat[lead + start - self.start :][: end - start].copy_(part)
        self.point_at(self.views_on(flat.untyped_storage(), lead))
        self.device, self.start, self.end = (
            flat.device,
            flat.data_ptr() + lead,
            flat.data_ptr() + len(flat),
        )

    def is_on(self, card: object) -> bool:
        """Whether it takes room on that accelerator, outside the pool or in a buffer."""
        is_there = self.device.type != "cpu" and device_name(self.device) == device_name(card)
        return bool(is_there and self.size and not _native.memory_is_attached(self.start))

    def is_shared_already(self) -> bool:
        """Whether others can see writes to it, or it is in the pool."""
        storage = self.tensors[self.name].untyped_storage()
        is_shared = self.device.type == "cpu" and storage.is_shared()
        return bool(is_shared or _native.memory_is_attached(self.start))


def clusters(tensors: Mapping[str, torch.Tensor]) -> list[Cluster]:
    """Groups tensors that overlap, or that are neighbours in one storage. A cluster has the first
    of its names, and an empty tensor is alone."""
    order = {name: index for index, name in enumerate(tensors)}
    found: list[Cluster] = []
    singles = [Cluster(name, each) for name, each in tensors.items()]
    last_storage = 0
    for single in sorted(singles, key=lambda each: (not each.size, str(each.device), each.start)):
        storage = single.tensors[single.name].untyped_storage()._cdata
        slack = _TOUCHING if storage == last_storage else 0
        last = found[-1] if found and single.size and found[-1].device == single.device else None
        if last and single.start < last.end + slack:
            last.tensors |= single.tensors
            last.end = max(last.end, single.end)
            last.name = min(last.name, single.name, key=order.__getitem__)
        else:
            found.append(single)
        last_storage = storage
    return sorted(found, key=lambda each: order[each.name])


@contextlib.contextmanager
def off_the_card(found: Iterable[Cluster], card: object) -> Iterator[None]:
    """For a card that has no room for the clusters twice. Those that are there move to the host,
    and back if the block fails."""
    places = {each: each.device for each in found if each.is_on(card)}
    try:
        with unhooked():
            for cluster in places:
                cluster.copy_out(torch.device("cpu"))
        gc.collect()
        return_freed_memory()
        yield
    except BaseException:
        with unhooked():
            for cluster, place in places.items():
                if cluster.device != place:
                    cluster.copy_out(place)
        raise


def without_large_bases(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A small view keeps all of its base alive. Such a base is not worth room in the pool."""
    used: dict[int, int] = {}
    for tensor in tensors.values():
        start, end = extent(tensor)
        used[id(tensor._base)] = used.get(id(tensor._base), 0) + end - start
    return {
        name: each
        for name, each in tensors.items()
        if not name.endswith("._base") or each.nbytes <= 2 * used.get(id(each), 0) + 2**16
    }


class Slice(PoolMemory):
    """Bytes as an array."""

    def __init__(self, part: Array) -> None:
        self.device = part.device
        self._part = part

    def _array(self, scratch: bool = False) -> Array:
        return self._part


class _WarnsWhenSent:
    """PyTorch moves a storage to shared memory of its own to send it to another process."""

    __slots__ = "_method", "_owner", "_storage"

    def __init__(self, storage: torch.UntypedStorage, method: str, owner: str) -> None:
        self._storage, self._method, self._owner = weakref.ref(storage), method, owner

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        storage = self._storage()
        assert storage is not None
        if not storage.is_shared():
            warnings.warn(
                f"sending {self._owner} to another process, or share_memory(), copies its tensors "
                "out of the pool, in this process too; call carpool.torch.share in each process",
                stacklevel=2,
            )
        return getattr(torch.UntypedStorage, self._method)(storage, *arguments, **options)


def storage_in(memory: FlatMemory, offset: int, size: int, owner: str) -> torch.UntypedStorage:
    """Pool memory as a storage. `owner` is what a warning calls it."""
    storage: torch.UntypedStorage = from_dlpack(Slice(memory._part(offset, size))).untyped_storage()
    for method in ("_share_fd_cpu_", "_share_filename_cpu_"):
        setattr(storage, method, _WarnsWhenSent(storage, method, sys.intern(owner)))
    return storage


def place_of(memory: FlatMemory) -> torch.device:
    return from_dlpack(Slice(memory._part(0, min(memory._array().size, 1)))).device


class Departure:
    """Made before clusters get other memory, to find what still refers to the old."""

    def __init__(self, leaving: Iterable[Cluster], objects: Iterable[Named]) -> None:
        # A tensor that only pickling finds was made for the pickle.
        leaving = [each for each in leaving if each.size and not each.name.startswith(UNORDERED)]
        watch: Any = StorageWeakRef
        self._storages = {
            each.name: [watch(tensor.untyped_storage()) for tensor in each.distinct()]
            for each in leaving
        }
        self.pointers: dict[str, str] = {}
        leaving.sort(key=lambda each: each.start)
        for name, value in objects:
            address = _address_in(value)
            index = bisect.bisect(leaving, address, key=lambda each: each.start) if address else 0
            if index and address < leaving[index - 1].end:
                self.pointers[leaving[index - 1].name] = name

    def left_behind(self) -> dict[str, str]:
        """For each tensor whose old memory is still in use, by what."""
        if self._held():
            gc.collect()
        unknown = "a view or an array that is not part of the module"
        return self.pointers | {name: self.pointers.get(name, unknown) for name in self._held()}

    def _held(self) -> list[str]:
        return [name for name, old in self._storages.items() if not all(s.expired() for s in old)]


def _address_in(value: Any) -> int:
    """Of a NumPy array or a bare pointer; or 0."""
    if is_a(value, getattr(sys.modules.get("numpy"), "ndarray", ())):
        return int(value.__array_interface__["data"][0]) if value.size else 0
    return value if type(value) is int else 0


def listing(items: Mapping[str, str]) -> str:
    """For a message: the first few names, each with its remark."""
    shown = [f"{name} ({remark})" for name, remark in list(items.items())[:5]]
    return ", ".join(shown) + (f" and {len(items) - 5} more" if len(items) > 5 else "")


def warn_left_behind(left: Mapping[str, str], stacklevel: int) -> None:
    if left:
        words = "these tensors have new memory, and what refers to the old no longer follows them"
        warnings.warn(f"{words}: {listing(left)}", stacklevel=stacklevel + 1)


def return_freed_memory() -> None:
    """Or the C library and PyTorch would keep what a module's own copies were in."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    torch.cuda.empty_cache()
