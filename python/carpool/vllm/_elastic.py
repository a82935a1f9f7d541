"""A worker's KV cache that has memory only for some units of blocks. The scheduler says which: see
_blocks.py. Unit 0 has vLLM's null block, to which padding is written, and always has memory."""

import contextlib
import itertools
import logging
import math
import threading
import time
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from carpool._elastic import Room
from carpool.vllm._cache import TAG, Cache
from carpool.vllm._turns import Turns

log = logging.getLogger("vllm.carpool")

_HOST_PAGE = 64 << 10  # bytes; huge pages would make each step 2 MiB in every layer
_MOST_PAGES = 1 << 22
_MOST_RUNS = 16384  # on the host each is a mapping, and a process may have 65,530
_IDLE_SECONDS = 2.0  # after which a server gives back what it has no use for

Ranges = npt.NDArray[np.int64]  # rows of an offset and a size
# How a cache may get room. For a "minimum", it goes first as any allocation does.
Need = Room | Literal["minimum"]


class Usage(NamedTuple):
    """The scheduler's units. It keeps none of its own that is not listed."""

    busy: list[int]  # requests have blocks in these
    spare: list[int]  # and in these not; the least useful first
    surplus: int  # how many of those are not worth keeping even while nobody wants the room


class Refusal(NamedTuple):
    cause: str
    may_pass: bool  # others have been asked for the room


class ElasticCache(Cache):
    """Outside a turn, call its methods with the lock of the turns."""

    def __init__(self, turns: Turns, device: torch.device, size: int, usual_size: int) -> None:
        page = _HOST_PAGE * math.ceil(size / _HOST_PAGE / _MOST_PAGES)
        page_size = page if device.type == "cpu" else None
        self.pages = turns.group.elastic(size, device, tag=TAG, page_size=page_size)
        super().__init__(self.pages, size, min(size, usual_size))
        self._turns, turns.lighten = turns, self._empty
        self._blocks = self._unit = 1
        self._pieces: Ranges = np.empty((0, 3), np.int64)  # block 0's offset and size; the stride
        self._units: set[int] = set()
        self._least = 0  # bytes of the minimum
        self._is_asking = False  # the daemon may still have a request for room
        self._idle_usage: Usage | None = None  # between turns
        self._idle_since = 0.0
        self._dropped: set[int] = set()  # of which the scheduler has not heard

    def bind(self, layers: Iterable[torch.Tensor], blocks: int) -> None:
        super().bind(layers, blocks)
        pieces = set()
        for layer in self._layers:
            stride = layer.stride(0)
            dimensions = list(zip(layer.shape[1:], layer.stride()[1:], strict=True))
            size = 1 + sum((count - 1) * step for count, step in dimensions if step < stride)
            outer = [range(0, count * step, step) for count, step in dimensions if step >= stride]
            start = layer.data_ptr() - self._memory.data_ptr()
            pieces |= {(start + sum(each), size, stride) for each in itertools.product(*outer)}
        self._pieces, self._blocks = np.array(sorted(pieces), np.int64), blocks

    def commit_for_warm_up(self) -> None:
        """Blocks 0 and 1. It waits for rivals."""
        ranges = self._ranges(np.array([0]), np.array([min(2, self._blocks)]))
        self.pages.set_minimum(self._size_of(ranges))
        self.pages.commit(ranges)

    def least_unit(self) -> int:
        """The fewest blocks that fill a page of a layer, and that cannot make too many runs."""
        per_page = self.pages.page_size // int(self._pieces[:, 2].min())
        most_runs = _MOST_RUNS if self._memory.is_cpu else math.inf
        return max(1, per_page, math.ceil(self._blocks * len(self._pieces) / 2 / most_runs))

    def begin(self, unit: int, minimum: int) -> None:
        """Call it in a turn, after the warm-up."""
        self._unit, self._units = unit, {0}
        self._least = min(self.size, max(minimum, self._size_of(self._ranges_of([0]))))
        self.pages.decommit(self._gaps(self._ranges_of([0])))
        self.pages.set_minimum(self._least)
        self.pages.commit(self._ranges_of([0]))
        self.pages.wait_until_wanted(0)  # from here on, the daemon expects an answer
        threading.Thread(target=self._watch, name="carpool-cache", daemon=True).start()

    def _ranges(self, firsts: Ranges, ends: Ranges) -> Ranges:
        """The whole pages that runs of blocks touch. They may overlap."""
        offsets, sizes, strides = (column[:, None] for column in self._pieces.T)
        page = self.pages.page_size
        starts = ((offsets + firsts * strides) // page * page).ravel()
        stops = (-(-(offsets + (ends - 1) * strides + sizes) // page) * page).ravel()
        return np.stack([starts, stops - starts], axis=1)

    def _ranges_of(self, units: Iterable[int]) -> Ranges:
        ordered = np.array(sorted(units), np.int64)
        begins_run = np.diff(ordered, prepend=-2) > 1
        firsts, lasts = ordered[begins_run], ordered[np.roll(begins_run, -1)]
        return self._ranges(firsts * self._unit, np.minimum((lasts + 1) * self._unit, self._blocks))

    def _span(self) -> int:
        return -(-self.size // self.pages.page_size) * self.pages.page_size

    def _gaps(self, ranges: Ranges) -> Ranges:
        ranges = ranges[ranges[:, 0].argsort()]
        starts = np.append(0, np.maximum.accumulate(ranges.sum(axis=1)))
        sizes = np.append(ranges[:, 0], self._span()) - starts
        return np.stack([starts, sizes], axis=1).compress(sizes > 0, axis=0)

    def _size_of(self, ranges: Ranges) -> int:
        return self._span() - int(self._gaps(ranges)[:, 1].sum())

    def _guarantee(self, units: Iterable[int], timeout: float | None = None) -> None:
        size = max(self._least, self._size_of(self._ranges_of({0, *units})))
        self.pages.set_minimum(size, timeout=timeout)

    def relax(self) -> None:
        """Goes back to the usual minimum, which also withdraws any request for room."""
        if self.pages.minimum > self._least or self._is_asking:
            self._is_asking = False
            with contextlib.suppress(OSError):  # the next daemon is told
                self.pages.set_minimum(self._least, timeout=0)

    def grow(self, units: list[int], need: Need) -> Refusal | None:
        """Never waits for room. The daemon goes on looking for it while this is repeated."""
        try:
            if need == "minimum":
                self._guarantee(self._units.union(units), timeout=0)
            room = "sleep" if need == "minimum" else need
            self.pages.commit(self._ranges_of(units), timeout=0, room=room)
        except (MemoryError, OSError) as error:
            self._is_asking |= isinstance(error, TimeoutError)
            return Refusal(str(error), isinstance(error, TimeoutError))
        self._units.update(units)
        return None

    def _drop(self, units: list[int]) -> None:
        self._units.difference_update(units)
        self._dropped.update(units)
        try:
            self.pages.decommit(self._gaps(self._ranges_of(self._units)))
        except (MemoryError, OSError) as error:  # a later call takes these pages too
            log.warning("Carpool cannot shrink the KV cache just now: %s", error)

    def _list_droppable(self, usage: Usage) -> tuple[list[int], int]:
        """In order, and how many are surplus. First come those that another rank has lacked."""
        strays = list(self._units.difference([0], usage.busy, usage.spare))
        spare = [each for each in usage.spare if each in self._units]
        surplus = self._units.intersection(usage.spare[: usage.surplus])
        return strays + spare, len(strays) + len(surplus)

    def shrink(self, usage: Usage, amount: Literal["wanted", "surplus", "all"]) -> None:
        """Drops what is wanted, at least, as far as no request uses it. Whoever wants some will
        probably want more, so the surplus goes with it."""
        units, surplus = self._list_droppable(usage)
        count = {"wanted": surplus * self.is_wanted, "surplus": surplus, "all": len(units)}[amount]
        unit_size = max(1, self.size * self._unit // self._blocks)
        while units and (count := max(count, math.ceil(self.pages.wanted / unit_size))):
            self._drop(units[:count])
            units, count = units[count:], 0

    @property
    def is_wanted(self) -> bool:
        return self.pages.wanted > 0

    def take_dropped(self) -> set[int]:
        dropped, self._dropped = self._dropped, set()
        return dropped

    def end_turn(self, usage: Usage, gives_way: bool) -> None:
        """The minimum tells the daemon what it need not ask for, so that a sleep begins at once."""
        self._idle_usage, self._idle_since = usage, time.monotonic()
        self.shrink(usage, "all" if gives_way else "wanted")
        if usage.busy:
            with contextlib.suppress(MemoryError, OSError):
                self._guarantee(usage.busy, timeout=0)
        else:
            self.relax()

    def begin_turn(self) -> set[int]:
        """Gives the units that have been dropped since the last turn."""
        self._idle_usage = None
        self.relax()
        return self.take_dropped()

    def _empty(self) -> bool:
        """Between turns: keeps only what requests use. Gives whether it had more."""
        with self._turns.lock:
            before = self.pages.committed
            if self._idle_usage and not self._turns.is_open:
                self.shrink(self._idle_usage, "all")
            return self.pages.committed < before

    def _has_idle_units(self) -> bool:
        usage = self._idle_usage
        return not self._turns.is_open and bool(usage and self._list_droppable(usage)[0])

    def _watch(self) -> None:
        """The engine's thread waits for requests, so this one answers the daemon."""
        while True:
            with self._turns.lock:
                if self._idle_usage and not self._turns.is_open:
                    is_old = time.monotonic() - self._idle_since >= _IDLE_SECONDS
                    self.shrink(self._idle_usage, "surplus" if is_old else "wanted")
                self._turns.lock.wait_for(self._has_idle_units)
            self.pages.wait_until_wanted(_IDLE_SECONDS / 2)
