"""Waiting in asyncio, with no thread in between."""

import asyncio
import itertools
import os
import weakref

from carpool import _native


class _Mailbox:
    """One loop's. It refers to that loop only while something waits."""

    def __init__(self) -> None:
        self._handle, self._fd = _native.mailbox_create()
        self._waiting: dict[int, asyncio.Future[None]] = {}
        self._tags = itertools.count()

    def _deliver(self) -> None:
        for tag in reversed(_native.mailbox_take(self._handle)):
            if tag in self._waiting:
                _resolve(self._waiting[tag])

    async def wait(self, request: _native.Handle) -> None:
        loop, tag = asyncio.get_running_loop(), next(self._tags)
        if not self._waiting:
            loop.add_reader(self._fd, self._deliver)
        self._waiting[tag] = loop.create_future()
        try:
            _native.mailbox_watch(self._handle, request, tag)
            await self._waiting[tag]
        finally:
            del self._waiting[tag]
            if not self._waiting:
                loop.remove_reader(self._fd)


_mailboxes: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Mailbox] = (
    weakref.WeakKeyDictionary()
)


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


async def request_end(request: _native.Handle) -> None:
    loop = asyncio.get_running_loop()
    if loop not in _mailboxes:
        _mailboxes[loop] = _Mailbox()
    await _mailboxes[loop].wait(request)


async def readable(fd: int) -> None:
    """A loop has one reader for an fd, and the program may be that; so this watches a copy."""
    loop, copy = asyncio.get_running_loop(), os.dup(fd)
    try:
        future = loop.create_future()
        loop.add_reader(copy, _resolve, future)
        await future
    finally:
        loop.remove_reader(copy)
        os.close(copy)
