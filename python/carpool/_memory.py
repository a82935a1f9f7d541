"""Buffers, and how all pool memory is offered to other libraries."""

import sys
from dataclasses import dataclass
from typing import SupportsIndex

from carpool import _arrays, _native
from carpool._arguments import Closeable, device_name, natural
from carpool._arrays import DLPACK_CPU, Array


class PoolMemory(_native.Exporter):
    """Offers DLPack and the buffer protocol. What is made from it keeps the memory alive."""

    def _array(self, scratch: bool = False) -> Array:
        """With `scratch`, read-only memory is given as a copy-on-write view."""
        raise NotImplementedError

    def _view(self) -> _native.View:
        return self._array().view()

    @property
    def address(self) -> int:
        return self._array().address

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CPU, 0

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError("the memory is on the host, and cannot be given on another device")
        versioned = max_version is not None and max_version[0] >= 1
        # An old capsule cannot say "read-only", and PyTorch ignores it. A write would crash them.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        array = self._array(scratch=not versioned or caller.partition(".")[0] == "torch")
        if array.dtype is None:
            raise BufferError("DLPack cannot describe these packed elements; use memoryview()")
        dtype = array.dtype
        if copy:
            array = _copy_of(array)
        lanes = array.item_size * 8 // dtype.bits
        return array.view().to_dlpack(dtype.dlpack_code, dtype.bits, lanes, versioned, bool(copy))


def _copy_of(array: Array) -> Array:
    copy = bytearray(array.size)
    _native.copy_array(copy, array.view())
    strides = _arrays.row_major(array.shape, array.item_size)
    address = _native.address_of(copy)
    return array._replace(owner=copy, address=address, read_only=False, strides=strides)


def inherited(address: int, what: str) -> int:
    if not address:
        raise ValueError(f"the {what} stayed with this process's parent")
    return address


class Buffer(PoolMemory, Closeable):
    """Private pool memory, from alloc(). As an array it is flat bytes."""

    def __init__(self, handle: _native.Handle, size: int, device: str) -> None:
        self._handle = handle
        self.size = size
        self.device = device

    def _array(self, scratch: bool = False) -> Array:
        handle = self._open_handle()
        address = inherited(_native.buffer_address(handle), "buffer")
        return _arrays.bytes_at(handle, address, self.size, read_only=False)

    def __repr__(self) -> str:
        return f"<carpool.Buffer of {self.size} bytes on {self.device}>"


def alloc(size: SupportsIndex, device: object = "host") -> Buffer:
    """Gives zeroed memory that peers can map. Raises MemoryError if the pool refuses; after that,
    touching it cannot fail."""
    size = natural(size, "size")
    handle, name = _native.buffer_alloc(size, device_name(device))
    return Buffer(handle, size, name)


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    capacity: int  # of its pool, in bytes
    used: int


def devices() -> list[DeviceInfo]:
    return [DeviceInfo(*fields) for fields in _native.device_list()]
