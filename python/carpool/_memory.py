"""Buffers, and how all pool memory is offered to other libraries."""

import importlib
import sys
from dataclasses import dataclass
from typing import Any, Literal, SupportsIndex

from carpool import _arrays, _captures, _native
from carpool._arguments import Closeable, device_name, natural
from carpool._arrays import DLPACK_CPU, Array

OnSleep = Literal["save", "discard", "constant"]
_ON_SLEEP_CODES = {"save": 0, "discard": 1, "constant": 2}
# DLPack forbids these, since they would be ambiguous.
_BAD_STREAMS = {"cuda": (0,), "hip": (1, 2)}


def on_sleep_code(on_sleep: OnSleep) -> int:
    if on_sleep not in _ON_SLEEP_CODES:
        raise ValueError(f'on_sleep must be "save", "discard" or "constant", not {on_sleep!r}')
    return _ON_SLEEP_CODES[on_sleep]


class PoolMemory(_native.Exporter):
    """Offers DLPack, and on the host the buffer protocol. What is made from it keeps the memory
    alive."""

    device: str

    def _place(self, scratch: bool = False) -> Array:
        """With `scratch`, read-only host memory is given as a copy-on-write view."""
        raise NotImplementedError

    @property
    def asleep(self) -> bool:
        raise NotImplementedError

    def _array(self, scratch: bool = False) -> Array:
        if self.asleep:
            raise BufferError("the memory is asleep; wake it, or take a turn")
        return self._place(scratch)

    def _view(self) -> _native.View:
        if not _arrays.is_on_host(self.device):
            raise BufferError(f"the memory is on {self.device}; use DLPack, or read() and write()")
        return self._array().view()

    @property
    def address(self) -> int:
        return self._place().address

    def device_address(self, device: object) -> int:
        """Where kernels on `device` find this memory. For a card, host memory is then pinned, and
        cannot sleep or be refreshed, until it is closed."""
        name = device_name(device)
        if name in (self.device, self.device.removesuffix(":0")):
            return self.address
        return _native.memory_device_address(self._array().address, name)

    def cl_mem(self, queue: Any) -> Any:
        """The memory as an OpenCL buffer, with no copy. A PyOpenCL queue gives a pyopencl.Buffer; a
        cl_command_queue as a number gives a cl_mem as a number, for the caller to release."""
        start, end = self._array().extent()
        if isinstance(queue, int):
            return _native.memory_cl_mem(start, end - start, queue)
        if type(queue).__name__ != "CommandQueue":
            raise TypeError(f"expected an OpenCL command queue, not a {type(queue).__name__}")
        made = _native.memory_cl_mem(start, end - start, queue.int_ptr)
        return importlib.import_module("pyopencl").Buffer.from_int_ptr(made, retain=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _arrays.dlpack_device(self.device)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        # Carpool leaves no work of its own queued, so the memory is ready on whichever stream.
        if stream in _BAD_STREAMS.get(self.device.partition(":")[0], ()):
            raise ValueError(f"DLPack does not allow the stream {stream} on {self.device}")
        _captures.watch()
        wanted = self.__dlpack_device__() if dl_device is None else tuple(dl_device)
        if wanted != self.__dlpack_device__():
            if wanted != (DLPACK_CPU, 0) or copy is False:
                raise BufferError(f"the memory is on {self.device}, not on the device asked for")
            copy = True
        versioned = max_version is not None and max_version[0] >= 1
        # An old capsule cannot say "read-only", and PyTorch ignores it. A write would crash them.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        array = self._array(scratch=not versioned or caller.partition(".")[0] == "torch")
        if array.dtype is None:
            raise BufferError("DLPack cannot describe these packed elements; use memoryview()")
        dtype = array.dtype
        if copy:
            array = _copy_of(array, "host" if wanted[0] == DLPACK_CPU else self.device)
        kind = dtype.dlpack_code, dtype.bits, array.item_size * 8 // dtype.bits
        place = _arrays.dlpack_device(array.device)
        return array.view().to_dlpack(*kind, *place, versioned, bool(copy))


def _copy_of(array: Array, device: str) -> Array:
    if device == "host":
        room = _arrays.describe(_arrays.host_bytes(array.size))
    else:
        handle, _, address = _native.buffer_alloc(array.size, (None, device, None, 0))
        room = _arrays.bytes_at(handle, address, array.size, False, device)
    _arrays.copy_into(room, array)
    strides = _arrays.row_major(array.shape, array.item_size)
    return room._replace(
        dtype=array.dtype, item_size=array.item_size, shape=array.shape, strides=strides
    )


class FlatMemory(PoolMemory):
    """Bytes that can be copied in and out on any device, after this process's work there ends."""

    def _part(self, offset: SupportsIndex, size: SupportsIndex | None) -> Array:
        whole, start = self._array(), natural(offset, "offset")
        count = max(whole.size - start, 0) if size is None else natural(size, "size")
        if start + count > whole.size:
            raise ValueError(f"{count} bytes from offset {start} do not fit in {whole.size}")
        return whole._replace(address=whole.address + start, shape=(count,))

    def read(self, offset: SupportsIndex = 0, size: SupportsIndex | None = None) -> bytearray:
        part = self._part(offset, size)
        result = _arrays.host_bytes(part.size)
        _arrays.copy_into(_arrays.describe(result), part)
        return result

    def write(self, data: object, offset: SupportsIndex = 0) -> None:
        """Takes bytes, or any array in row-major order."""
        source, signed = _arrays.describe_values(data)
        part = self._part(offset, source.size)
        if part.read_only:
            raise PermissionError("the memory is read-only")
        _arrays.copy_into(part, source if signed is None else _arrays.resolved(signed))


def inherited(address: int, what: str) -> int:
    if not address:
        raise ValueError(f"the {what} stayed with this process's parent")
    return address


class Buffer(FlatMemory, Closeable):
    """Private pool memory, from alloc(). As an array it is flat bytes."""

    def __init__(
        self, handle: _native.Handle | None, size: int, device: str, tag: str | None
    ) -> None:
        self._handle = handle
        self.size = size
        self.device = device
        self.tag = tag

    def _place(self, scratch: bool = False) -> Array:
        handle = self._open_handle()
        address = inherited(_native.buffer_address(handle), "buffer")
        return _arrays.bytes_at(handle, address, self.size, False, self.device)

    @property
    def asleep(self) -> bool:
        return _native.buffer_asleep(self._open_handle())

    def __repr__(self) -> str:
        tag = f" {self.tag!r}" if self.tag else ""
        return f"<carpool.Buffer{tag} of {self.size} bytes on {self.device}>"


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    capacity: int  # of its pool, in bytes
    used: int


def devices() -> list[DeviceInfo]:
    """Those that can be used, the host first. 'carpool devices' also says why others cannot."""
    return [DeviceInfo(*fields) for fields in _native.device_list()]
