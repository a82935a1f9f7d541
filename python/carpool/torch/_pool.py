"""A pool of PyTorch's caching allocator whose memory is a group's."""

import os
import sys
import threading
import time
from types import FrameType
from typing import Any

import torch

from carpool import _groups, _native
from carpool._arguments import device_name
from carpool._groups import Group
from carpool._memory import OnSleep, on_sleep_code

# A pool gets only what its own thread allocates, and transformers would load in other threads.
_LOAD_IN_ONE_THREAD = "HF_DEACTIVATE_ASYNC_LOAD"
_SECONDS_BETWEEN_REVIEWS = 1.0  # one takes about a millisecond

# PyTorch keeps bare pointers to these, for as long as any tensor from them lives.
_allocators: dict["_native.BufferOptions", tuple[int, Any]] = {}
_lock = threading.RLock()
# PyTorch aborts if a pool is collected while any graph is being captured.
_open_pools: list["MemPool"] = []
_uses: dict[object, "MemPool"] = {}  # by what stands for each open use_mem_pool()
_has_set_variable = False


def _allocator_for(options: "_native.BufferOptions", ordinal: int) -> tuple[int, Any]:
    with _lock:
        if options not in _allocators:
            slot = _native.allocator_bind(options, ordinal)
            names = f"carpool_torch_alloc_{slot:02x}", "carpool_torch_free"
            allocator = torch.cuda.memory.CUDAPluggableAllocator(_native.__file__, *names)
            _allocators[options] = slot, allocator
        return _allocators[options]


_entries: dict[object, int] = {}


def _entry(generator: FrameType) -> int:
    """Where its code first read a pool's id, which is where each use begins."""
    return _entries.setdefault(generator.f_code, generator.f_lasti)


def _follow_uses() -> None:
    global _has_set_variable
    if _uses and _LOAD_IN_ONE_THREAD not in os.environ:
        os.environ[_LOAD_IN_ONE_THREAD], _has_set_variable = "1", True
    elif _has_set_variable and not _uses:
        os.environ.pop(_LOAD_IN_ONE_THREAD, None)
        _has_set_variable = False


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
        self._group, self._tag, self._ordinal = _groups.or_default(group), tag, ordinal
        name = device_name(torch.device("cuda", ordinal))
        options = self._group._use(tag), name, tag, on_sleep_code(on_sleep)
        _native.buffer_check(options)
        self._slot, allocator = _allocator_for(options, ordinal)
        self._blocks: dict[int, frozenset[tuple[int, int]]] = {}  # in use, by segment
        self._is_saved, self._reviewed_at = on_sleep != "discard", 0.0
        with torch.cuda.device(ordinal):
            # cuBLAS takes a workspace at its first use, and every model would then share it.
            square = torch.ones(8, 8, device=torch.device("cuda", ordinal))
            torch.nn.functional.linear(square @ square, square, square[0])
            super().__init__(allocator.allocator())
        with _lock:
            _open_pools.append(self)
            self._group._allocators += (self,)

    @property
    def id(self) -> tuple[int, int]:
        """use_mem_pool() reads this as it begins and as it ends, and offers no other hook."""
        caller = sys._getframe(1)
        if caller.f_code.co_qualname.partition(".")[0] == "use_mem_pool":
            self._follow(caller)
        return super().id

    def _follow(self, caller: FrameType) -> None:
        """The caller is a generator, or in later releases of PyTorch a context manager."""
        use, step = caller.f_locals.get("self", caller), caller.f_code.co_name
        ends = step == "__exit__" or (step != "__enter__" and caller.f_lasti != _entry(caller))
        with _lock:
            if ends:
                _uses.pop(use, None)
            else:
                self._check_use(caller.f_locals.get("device_index", self._ordinal))
                _uses[use] = self
            _follow_uses()
        self._reviewed_at = 0.0

    def _check_use(self, ordinal: int) -> None:
        if ordinal != self._ordinal:
            raise ValueError(
                f"this pool is for cuda:{self._ordinal}, and would get nothing from "
                f"cuda:{ordinal}; call use_mem_pool(pool, {self._ordinal})"
            )
        if any(_native.memory_is_asleep(each["address"]) for each in self._segments()):
            raise BufferError("the pool's memory is asleep; wake it, or take a turn")

    def _segments(self) -> list[dict[str, Any]]:
        return list(torch.cuda.memory_snapshot(super().id))  # type: ignore[no-untyped-call]

    def _review(self) -> None:
        """PyTorch keeps what its tensors have freed, so it is asked which segments are in use."""
        with _lock:
            for segment in self._segments() if self._is_saved else ():
                in_use = [each for each in segment["blocks"] if each["state"] != "inactive"]
                blocks = frozenset((each["address"], each["size"]) for each in in_use)
                known = self._blocks.get(address := segment["address"])
                if known is None or not blocks <= known or (known and not blocks):
                    _native.allocator_note_use(address, bool(blocks))
                self._blocks[address] = blocks
            self._reviewed_at = time.monotonic()

    def _before_turn_ends(self, is_wanted: bool) -> None:
        """A graph that is captured into the pool may take a segment that was free."""
        is_due = time.monotonic() - self._reviewed_at >= _SECONDS_BETWEEN_REVIEWS
        if is_wanted or is_due or not all(self._blocks.values()) or self in _uses.values():
            self._review()

    def _before_sleep(self, tags: tuple[str, ...] | None) -> None:
        if tags is None or self._tag in tags:
            if self in _uses.values():
                raise BufferError("cannot put the group to sleep inside use_mem_pool() of its pool")
            self._review()

    def close(self) -> None:
        """Lets the pool's memory go, once this object and its tensors have."""
        with _lock:
            for address in [address for address, blocks in self._blocks.items() if not blocks]:
                _native.allocator_note_use(address, True)
            self._blocks = {}
            _open_pools[:] = [each for each in _open_pools if each is not self]
            others = [each for each in self._group._allocators if each is not self]
            self._group._allocators = tuple(others)

    @property
    def refusal(self) -> str:
        """Why Carpool last refused this pool memory. PyTorch's own error cannot say."""
        return _native.allocator_refusal(self._slot)
