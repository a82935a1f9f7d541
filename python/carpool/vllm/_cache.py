"""A KV cache in a group, on any device; and the kind that has all its memory from the start."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.dlpack import from_dlpack

import carpool

TAG = "kv_cache"
_MARK = b"\1"  # the byte after the cache
_LARGEST_COPY = 64 << 20  # bytes; a GPU holds one such copy outside the pool


class _Allocation(TorchFunctionMode):
    """The CPU has no pluggable allocator, and vLLM's whole cache is one call of torch.zeros."""

    def __init__(self, memory: torch.Tensor) -> None:
        self._memory = memory

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_bytes = func is torch.zeros and kwargs.get("dtype") == torch.int8
        return self._memory if is_bytes and args == (len(self._memory),) else func(*args, **kwargs)


class Cache:
    """`usual_size` is as much as the server may put other models to sleep for."""

    def __init__(self, buffer: carpool.Buffer, size: int, usual_size: int) -> None:
        self.size, self.usual_size = size, usual_size
        self._buffer = buffer
        self._memory = from_dlpack(buffer).view(torch.int8)[:size]
        self._layers: list[torch.Tensor] = []  # as bytes, with a row for each block

    def allocation(self) -> TorchFunctionMode:
        """A context in which torch.zeros(size, dtype=torch.int8) gives this cache's memory."""
        return _Allocation(self._memory)

    def bind(self, layers: Iterable[torch.Tensor], blocks: int) -> None:
        """Takes each layer's view of the memory. A block is one or more rows of each."""
        start = self._memory.data_ptr()
        for layer in {(each.data_ptr(), each.shape): each for each in layers}.values():
            if not 0 <= layer.data_ptr() - start < self.size:
                raise RuntimeError("vLLM allocated a KV cache outside Carpool's pool")
            if layer.ndim < 2 or len(layer) % blocks:
                raise ValueError("Carpool does not support this model's layout of the KV cache")
            self._layers.append(layer.view(torch.uint8).unflatten(0, (blocks, -1)))
        if not self._layers:
            raise RuntimeError("vLLM did not say where the KV cache's layers are")


class FixedCache(Cache):
    """Saving it whole at each sleep would cost more than the weights do, so it is discarded. The
    blocks that requests are using are copied out before the turn ends, and back in if it was.

    Every method needs the group's turn, except to save no blocks."""

    def __init__(self, group: carpool.Group, device: torch.device, size: int) -> None:
        buffer = group.alloc(size + len(_MARK), device, tag=TAG, on_sleep="discard")
        buffer.write(_MARK, size)
        super().__init__(buffer, size, size)
        self._saved_blocks: list[int] = []
        self._saved: list[torch.Tensor] = []

    def _pieces(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        if self._saved_blocks:
            blocks = torch.tensor(self._saved_blocks, device=self._memory.device)
            for layer in self._layers:
                for some in blocks.split(max(1, _LARGEST_COPY // layer[0].numel())):
                    yield layer, some

    def save(self, blocks: list[int]) -> None:
        """Call it last in a turn, with the blocks whose contents must outlive a sleep."""
        if blocks and self._memory.is_cuda:
            torch.cuda.synchronize(self._memory.device)  # a step may still be running
        self._saved_blocks = blocks
        self._saved = [layer.index_select(0, some).cpu() for layer, some in self._pieces()]

    def restore(self) -> set[int] | None:
        """Call it first in a turn. If the cache was discarded, gives the blocks that were kept.

        A mark in the memory tells, and not Turn.lost, which any other thread's turn may hear."""
        kept = None
        if self._buffer.read(self.size) != _MARK:
            for (layer, some), saved in zip(self._pieces(), self._saved, strict=True):
                _put_rows(layer, some, saved)
            self._buffer.write(_MARK, self.size)
            kept = set(self._saved_blocks)
        self._saved_blocks, self._saved = [], []
        return kept


def _put_rows(layer: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
    with torch.inference_mode():  # the layers may have been made in it
        layer.index_copy_(0, rows, values.to(layer.device))
