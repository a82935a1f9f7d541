"""Elastic buffers: addresses whose pages are committed and decommitted."""

import contextlib
import math
import time
from typing import Any, Literal, SupportsIndex

from carpool import _captures, _native
from carpool._arguments import natural, nonzero_seconds, seconds
from carpool._memory import Buffer

Room = Literal["sleep", "shrink", "free"]
_ROOM_CODES = {"sleep": 0, "shrink": 1, "free": 2}
DECOMMIT_TIMEOUT = 5.0
_LONGEST_WAIT = 1.0  # a wait keeps the memory alive, although another thread has closed it


def _ranges(offset: Any, size: SupportsIndex | None) -> object:
    if size is not None:
        return [(natural(offset, "offset"), natural(size, "size"))]
    if isinstance(offset, int):
        raise TypeError("give an offset and a size, or a list of such pairs")
    return offset


def _time_for_room(timeout: float | None) -> float:
    return 0.0 if timeout is None else nonzero_seconds(timeout, "timeout")


class ElasticBuffer(Buffer):
    """From Group.elastic(). A page that is not committed reads as zeros, and cannot be written."""

    @property
    def page_size(self) -> int:
        return _native.elastic_sizes(self._open_handle())[0]

    @property
    def committed(self) -> int:
        return _native.elastic_sizes(self._open_handle())[1]

    @property
    def minimum(self) -> int:
        return _native.elastic_sizes(self._open_handle())[2]

    @property
    def wanted(self) -> int:
        """The bytes that the daemon asks to have decommitted. It makes no system call."""
        return _native.elastic_wanted(self._open_handle())

    def wait_until_wanted(self, timeout: float | None = None) -> int:
        """Gives `wanted` once it is not 0. Gives 0 at the timeout, or if the buffer is closed."""
        until = math.inf if timeout is None else time.monotonic() + seconds(timeout)
        wanted = self.wanted
        while not wanted and (left := until - time.monotonic()) > 0:
            try:
                with contextlib.suppress(TimeoutError):
                    _native.elastic_wait(self._open_handle(), min(left, _LONGEST_WAIT))
                wanted = self.wanted
            except ValueError:
                break
        return wanted

    def commit(
        self,
        offset: Any,
        size: SupportsIndex | None = None,
        *,
        timeout: float | None = None,
        room: Room = "sleep",
    ) -> None:
        """Commits every page that the range touches, or none. It also takes a list or an array of
        (offset, size). The timeout is by default that of the group's turn, or else 10 s. `room` is
        the most that others are made to do: "sleep", "shrink", or with "free" nothing."""
        if room not in _ROOM_CODES:
            raise ValueError(f'room must be "sleep", "shrink" or "free", not {room!r}')
        _captures.watch()
        waiting = _time_for_room(timeout), _ROOM_CODES[room]
        _native.elastic_change(self._open_handle(), _ranges(offset, size), *waiting)

    def decommit(
        self,
        offset: Any,
        size: SupportsIndex | None = None,
        *,
        timeout: float | None = DECOMMIT_TIMEOUT,
    ) -> None:
        """Takes whole pages, given as for commit(). The timeout is for a peer that is copying."""
        _captures.watch()
        _native.elastic_change(self._open_handle(), _ranges(offset, size), seconds(timeout))

    def set_minimum(self, minimum: SupportsIndex, *, timeout: float | None = None) -> None:
        """A larger one gets its room as an allocation does. The timeout is as for commit()."""
        size = natural(minimum, "minimum")
        _native.elastic_set_minimum(self._open_handle(), size, _time_for_room(timeout))

    def __repr__(self) -> str:
        return super().__repr__().replace("Buffer", "ElasticBuffer", 1)
