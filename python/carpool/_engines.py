"""Engines: the endpoints of transfers."""

from dataclasses import dataclass
from typing import Literal, Self

from carpool import _arrays, _native
from carpool._arguments import natural, nonzero_seconds, seconds
from carpool._holding import Hold, Watch, Watches
from carpool._peers import Peer
from carpool._regions import CLOSE_TIMEOUT, Region
from carpool._requests import Data, Request, as_bytes

_LARGEST_METADATA = 1024
_MOST_NOTIFICATIONS = 65536  # in one result, so that a busy sender cannot keep the call going


def _address(address: str) -> str:
    if not isinstance(address, str):
        raise TypeError(f'an address is a str such as "10.0.0.1:7000", not {address!r}')
    return address


@dataclass(frozen=True)
class Notification:
    data: bytes
    peer: Peer


class TransferEngine:
    """An endpoint for transfers. Its own threads serve peers, so the program need make no call.

    Without `listen` it opens no port, and only this machine can reach its `address`. Like a socket,
    it closes once nothing refers to it; its peers, regions and requests do.

    With `encrypt`, or `CARPOOL_ENCRYPT=1`, every TCP connection uses TLS 1.3."""

    def __init__(
        self,
        listen: str | None = None,
        advertise: str | None = None,
        *,
        threads: int | None = None,
        peer_timeout: float | None = 10.0,
        encrypt: bool = False,
    ) -> None:
        if threads is not None and natural(threads, "number of threads", 64) == 0:
            raise ValueError("an engine needs at least one thread")
        patience = nonzero_seconds(peer_timeout, "peer timeout")
        self._handle, self.address = _native.engine_create(
            listen, advertise, threads or 0, patience, encrypt
        )
        self._regions: set[_native.Handle] = set()
        self._watches = Watches()

    def register(
        self,
        memory: object,
        name: str | None = None,
        access: Literal["r", "rw"] = "r",
        *,
        metadata: Data = b"",
        suspend: bool = False,
    ) -> Region:
        """Registers a buffer, a segment or any dense array, in storage order. Peers can reach only
        a named region, and `access` says what they may do. With `suspend` its group can sleep, and
        transfers then wait for the wake. Until it is deregistered, the array cannot be resized."""
        if access not in ("r", "rw"):
            raise ValueError(f'the access must be "r" or "rw", not {access!r}')
        array = _arrays.describe(memory)
        if not array.is_dense():
            raise ValueError(
                "the array has gaps or repeats, and a copy would not see transfers; register the "
                "array that it is a view of, and use blocks()"
            )
        address, size = array.extent()[0], array.size
        metadata = as_bytes(metadata, "a region's metadata", _LARGEST_METADATA)
        hold, rights = Hold(memory, array.owner), (access == "rw", array.read_only, suspend)
        try:
            handle = _native.region_register(
                self._handle, hold, address, size, name, *rights, array.device, metadata
            )
            locators = hold.locators
        finally:
            del hold  # a traceback must not keep the array from being resized
        self._regions.add(handle)
        region = Region(self, handle, name, size, access, array.device, metadata)
        if locators:
            label = f"an unnamed region of {size} bytes" if name is None else f"the region {name!r}"
            region._watch = Watch(label, locators)
            self._watches.add(handle, region._watch)
        return region

    def connect(
        self, address: str, transport: str | None = None, timeout: float | None = 10.0
    ) -> Peer:
        """Both sides prove that they have the shared secret. `transport` forces "mapped", "copy",
        "ucx" or "tcp"; by default each region gets the fastest that can serve it."""
        limit = nonzero_seconds(timeout, "timeout")
        return Peer(self, _native.peer_connect(self._handle, _address(address), transport, limit))

    def connect_async(
        self, address: str, transport: str | None = None, timeout: float | None = 10.0
    ) -> Request[Peer]:
        """Returns at once. The timeout is the request's deadline."""
        limit = nonzero_seconds(timeout, "timeout")
        handle = _native.peer_connect_async(self._handle, _address(address), transport, limit)
        return Request(self, handle, lambda ended: Peer(self, _native.request_peer(ended)))

    def fileno(self) -> int:
        """It becomes readable when a notification comes or a request ends, and stays so until
        notifications() is called. So call that first, and then look at your requests."""
        return _native.engine_fd(self._handle)

    async def notifications_async(self) -> list[Notification]:
        """Waits for one, and gives all that have come."""
        from carpool import _loops  # asyncio is slow to import

        fd = self.fileno()
        while not (received := self.notifications()):
            await _loops.readable(fd)
        return received

    def notifications(self, timeout: float | None = 0) -> list[Notification]:
        """Waits for one, and gives all that have come. Empty after the timeout."""
        received: list[Notification] = []
        wait = seconds(timeout)
        self._watches.check_some()
        while len(received) < _MOST_NOTIFICATIONS:
            try:
                fields = _native.notification_receive(self._handle, 0 if received else wait)
            except ValueError:  # closed by another thread; what was taken must not be lost
                if not received:
                    raise
                break
            if fields is None:
                break
            received.append(Notification(fields[0], Peer(self, fields[1])))
        return received

    def close(self, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Cancels requests, disconnects peers and deregisters regions. Times out as
        Region.deregister() does, and may be repeated."""
        _native.engine_shutdown(self._handle, seconds(timeout))
        regions = list(self._regions)
        for handle in regions:
            _native.region_deregister(handle, 0)
        self._regions.clear()
        self._watches.end(regions)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<carpool.TransferEngine {self.address}>"
