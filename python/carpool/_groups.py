"""Groups: memory that sleeps and wakes together, and the turns in which it is resident."""

import contextvars
import itertools
import threading
import warnings
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol, Self, SupportsIndex

from carpool import _native, _segments
from carpool._arguments import device_name, integer, natural, nonzero_seconds, seconds
from carpool._elastic import ElasticBuffer
from carpool._memory import Buffer, OnSleep, on_sleep_code
from carpool._segments import Segment

if TYPE_CHECKING:
    from concurrent.futures import Future

Tags = str | Iterable[str]
WAKE_TIMEOUT = 10.0


class Allocator(Protocol):
    """Something that hands out parts of a group's buffers, and so knows which of them to save."""

    def _before_turn_ends(self, is_wanted: bool) -> None: ...

    def _before_sleep(self, tags: tuple[str, ...] | None) -> None: ...


class _Entry:
    """One entry to a turn. Those that its task, or the tasks that it starts, make while it is open
    are nested in it."""

    _labels = itertools.count(1)
    _latest: contextvars.ContextVar["_Entry"] = contextvars.ContextVar("carpool turn")

    def __init__(self) -> None:
        self.label = next(self._labels)
        self.is_open = False
        self.outer = self._latest.get(None)
        while self.outer and not self.outer.is_open:
            self.outer = self.outer.outer
        self.labels = self.label, self.outer.label if self.outer else 0

    def open(self) -> None:
        self.is_open = True
        self._latest.set(self)


def _end_unwanted(begun: "Future[_native.Handle]") -> None:
    if not begun.exception():
        _native.turn_end(begun.result())


class Turn:
    """For `with` or `async with`. It may be left on another thread than it was entered on."""

    def __init__(self, group: "Group", timeout: float | None, time_slice: float | None) -> None:
        self.group = group
        self.lost: list[Buffer] = []  # discarded in their sleep, and now zeros
        length = 0.0 if time_slice is None else nonzero_seconds(time_slice, "time slice")
        self._arguments = group._handle, seconds(timeout), length, group._losses
        self._entries: list[tuple[_Entry, _native.Handle]] = []

    @property
    def wanted(self) -> bool:
        """Whether ending the group's turns would let in a rival whose time has come. It makes no
        system call."""
        latest = self._entries[-1:]
        return bool(latest) and _native.turn_wanted(latest[0][1])

    def _entered(self, handle: _native.Handle, entry: _Entry) -> Self:
        lost = self.group._take_losses()
        self.lost = self.lost + lost if self._entries else lost
        self._entries.append((entry, handle))
        entry.open()
        return self

    def __enter__(self) -> Self:
        entry = _Entry()
        return self._entered(_native.turn_begin(*self._arguments, *entry.labels), entry)

    def __exit__(self, *exception: object) -> None:
        if not self._entries:
            raise ValueError("the turn has not been entered")
        entry, handle = self._entries.pop()
        entry.is_open = False
        try:
            for allocator in self.group._allocators:
                allocator._before_turn_ends(_native.turn_wanted(handle))
        finally:
            _native.turn_end(handle)

    async def __aenter__(self) -> Self:
        import asyncio
        from concurrent.futures import Future

        entry, loop_thread, cancel = _Entry(), _native.thread_id(), bytearray(1)
        begun: Future[_native.Handle] = Future()
        begun.set_running_or_notify_cancel()

        def begin() -> None:
            try:
                begun.set_result(
                    _native.turn_begin(*self._arguments, *entry.labels, loop_thread, cancel)
                )
            except BaseException as error:
                begun.set_exception(error)

        # Not the loop's executor: waiting entries would fill it, and starve the turns that use it.
        threading.Thread(target=begin, name="carpool-turn", daemon=True).start()
        try:
            return self._entered(await asyncio.wrap_future(begun), entry)
        except BaseException:
            cancel[0] = 1
            begun.add_done_callback(_end_unwanted)
            raise

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__()


class Group:
    """Buffers and attachments that sleep and wake together, usually one model's. Among jobs of
    equal priority, the group with the larger `priority` goes first and sleeps last."""

    _handle: _native.Handle | None = None  # which stands for the default group

    def __init__(self, name: str, priority: SupportsIndex = 0) -> None:
        self._begin(name, integer(priority, "priority", -(2**31), 2**31 - 1))
        self._handle = _native.group_create(name, self.priority)

    def _begin(self, name: str, priority: int) -> None:
        self._name = name
        self._priority = priority
        self._buffers: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()
        self._losses: list[_native.Loss] = []  # heard from the library, and not yet passed on
        self._tags: set[str | None] = set()  # that have ever been used
        self._allocators: tuple[Allocator, ...] = ()

    @property
    def name(self) -> str:
        return self._name

    @property
    def priority(self) -> int:
        return self._priority

    def _use(self, tag: str | None) -> _native.Handle | None:
        if tag is not None and not isinstance(tag, str):
            raise TypeError(f"a tag must be a str, not {tag!r}")
        self._tags.add(tag)
        return self._handle

    def _choose(self, tags: Tags | None) -> tuple[str, ...] | None:
        if tags is None:
            return None
        chosen = (tags,) if isinstance(tags, str) else tuple(tags)
        for tag in chosen:
            if isinstance(tag, str) and tag not in self._tags:
                warnings.warn(f"{self!r} has never had the tag {tag!r}", stacklevel=3)
        return chosen

    def _take_losses(self) -> list[Buffer]:
        lost = []
        try:
            while True:
                address, size, device, tag = self._losses.pop()
                known = self._buffers.get(address)
                is_open = known is not None and known._handle is not None
                lost.append(known if known and is_open else Buffer(None, size, device, tag))
        except IndexError:
            return lost

    def alloc(
        self,
        size: SupportsIndex,
        device: object = "host",
        *,
        tag: str | None = None,
        on_sleep: OnSleep = "save",
    ) -> Buffer:
        """Gives zeroed memory. Raises MemoryError if the pool or a quota refuses; after that,
        touching it cannot fail. "constant" memory is saved at its first sleep only."""
        size = natural(size, "size")
        options = self._use(tag), device_name(device), tag, on_sleep_code(on_sleep)
        handle, name, address = _native.buffer_alloc(size, options)
        buffer = self._buffers[address] = Buffer(handle, size, name, tag)
        return buffer

    def elastic(
        self,
        size: SupportsIndex,
        device: object = "host",
        *,
        minimum: SupportsIndex = 0,
        tag: str | None = None,
        on_sleep: OnSleep = "save",
        page_size: SupportsIndex | None = None,
    ) -> ElasticBuffer:
        """Gives addresses with no page committed. `minimum` is charged while the buffer is awake,
        so no commit up to that is refused."""
        size = natural(size, "size")
        options = self._use(tag), device_name(device), tag, on_sleep_code(on_sleep)
        page = 0 if page_size is None else integer(page_size, "page size", 1, 2**63 - 1)
        sizes = natural(minimum, "minimum"), page
        handle, name, address = _native.elastic_create(size, options, *sizes)
        buffer = self._buffers[address] = ElasticBuffer(handle, size, name, tag)
        return buffer

    def open(self, name: str, device: object = None, **options: Any) -> Segment:
        """carpool.open(), into this group."""
        return _segments.open(name, device, group=self, **options)

    def load(self, name: str, path: Any, device: object = "host", **options: Any) -> Segment:
        """carpool.load(), into this group."""
        return _segments.load(name, path, device, group=self, **options)

    def sleep(
        self, tags: Tags | None = None, discard: Tags = (), *, timeout: float | None = None
    ) -> None:
        """Gives back the memory with these tags, or all, and keeps its addresses. Buffers with a
        tag in `discard` are not saved this time. If it raises, nothing has changed."""
        arguments = seconds(timeout), (chosen := self._choose(tags)), self._choose(discard)
        for allocator in self._allocators:
            allocator._before_sleep(chosen)
        _native.group_sleep(self._handle, *arguments)

    def wake(
        self, tags: Tags | None = None, *, timeout: float | None = WAKE_TIMEOUT
    ) -> list[Buffer]:
        """All or nothing. Gives the buffers that were discarded, and now read as zeros."""
        _native.group_wake(self._handle, seconds(timeout), self._choose(tags), self._losses)
        return self._take_losses()

    def turn(self, timeout: float | None = None, *, time_slice: float | None = None) -> Turn:
        """Keeps the group resident for a `with` block, putting idle groups to sleep to make room.
        From its first turn on, this group may be put to sleep whenever it is outside one.
        A rival of equal priority makes the turn `wanted` only after `time_slice`, which by default
        follows the cost of a swap."""
        return Turn(self, timeout, time_slice)

    def close(self) -> None:
        """Closes its buffers. As ever, arrays keep their own memory alive."""
        for buffer in list(self._buffers.values()):
            buffer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<carpool.Group {self.name!r}>"


default = Group.__new__(Group)
default._begin("default", 0)


def or_default(group: Group | None) -> Group:
    if group is not None and not isinstance(group, Group):
        raise TypeError(f"expected a carpool.Group, not {group!r}")
    return group or default
