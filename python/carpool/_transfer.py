"""Engines, their peers, and the requests that move bytes between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from carpool import _arrays, _errors, _native
from carpool._arguments import natural, nonzero_seconds, seconds
from carpool._regions import CLOSE_TIMEOUT, AnyRegion, Blocks, Region, RemoteRegion

DEFAULT_DEADLINE = 60.0
_MOST_NOTIFICATIONS = 65536  # in one result, so that a busy sender cannot keep the call going

Layers = Blocks | Sequence[Blocks]
Integers = Any  # a sequence or an array
Data = bytes | bytearray | memoryview


class Request:
    """One transfer. Dropping it does not cancel it; leaving a `with` block waits for it."""

    __slots__ = ("_engine", "_handle")

    def __init__(self, engine: "TransferEngine", handle: _native.Handle) -> None:
        self._engine = engine
        self._handle = handle

    def wait(self, timeout: float | None = None) -> None:
        """Returns once every byte is visible at its destination. A TimeoutError leaves the request
        running. After any other error it has ended, though its writes may yet land at the peer."""
        _native.request_wait(self._handle, seconds(timeout))

    def done(self) -> bool:
        """Whether it has ended, in whatever way."""
        return _native.request_done(self._handle)

    def cancel(self) -> None:
        """Returns once it no longer touches local memory. If it had ended, its result stands."""
        _native.request_cancel(self._handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind is None:
            self.wait()
        else:
            self.cancel()


def _request_options(notify: Data | None, deadline: float | None) -> "_native.RequestOptions":
    if isinstance(notify, str | int):
        raise TypeError(f"a notification must be bytes, not {notify!r}")
    data = None if notify is None else bytes(memoryview(notify))
    return data, nonzero_seconds(deadline, "deadline")


def _integers(values: Integers) -> object:
    """PyTorch's tensors have no buffer protocol, and are slow to iterate."""
    return values.tolist() if hasattr(values, "is_cuda") else values


def _handle_of(region: object, kind: type[AnyRegion]) -> _native.Handle:
    if not isinstance(region, kind):
        source = "engine.register()" if kind is Region else "peer.region()"
        raise ValueError(
            f"expected a {kind.__name__} from {source}, not a {type(region).__name__}; "
            "this engine's side always comes first"
        )
    return region._open_handle()


def _side(blocks: object, kind: type[AnyRegion]) -> tuple[_native.Handle, int, int, int]:
    if not isinstance(blocks, Blocks):
        raise ValueError(f"expected a view from blocks(), not {blocks!r}")
    return _handle_of(blocks.region, kind), blocks.offset, blocks.stride, blocks.count


def _layers(local: Layers, remote: Layers) -> tuple["_native.Layer", ...]:
    ours = local if isinstance(local, Sequence) else (local,)
    theirs = remote if isinstance(remote, Sequence) else (remote,)
    if len(ours) != len(theirs):
        raise ValueError(f"there are {len(ours)} local layers, but {len(theirs)} remote ones")
    layers = []
    for here, there in zip(ours, theirs, strict=True):
        sides = _side(here, Region), _side(there, RemoteRegion)
        if here.size != there.size:
            raise ValueError(f"local blocks have {here.size} bytes, but remote ones {there.size}")
        layers.append((here.size, *sides))
    return tuple(layers)


class Peer:
    """A connection to another engine. Peers are equal if they lead to the same engine.

    The methods that post a request check their arguments and return at once. `notify` reaches the
    peer only after every byte has been applied. `deadline` is in seconds from now."""

    def __init__(self, engine: "TransferEngine", fields: "_native.PeerFields") -> None:
        self._engine = engine
        self._handle = fields[0]
        self.address = fields[1]
        self.incarnation = fields[2]  # new each time an engine is created

    def region(self, name: str, timeout: float | None = 10.0) -> RemoteRegion:
        """Waits for the peer to register `name`."""
        try:
            return RemoteRegion(
                self, name, _native.remote_open(self._handle, name, seconds(timeout))
            )
        except FileNotFoundError as error:
            raise _errors.after_waiting(error, timeout) from None

    def write(
        self,
        local: Region,
        remote: RemoteRegion,
        spans: Integers,
        *,
        notify: Data | None = None,
        deadline: float | None = DEFAULT_DEADLINE,
    ) -> Request:
        """Each span is (local offset, remote offset, length)."""
        return self._post_spans(True, local, remote, spans, _request_options(notify, deadline))

    def read(
        self,
        local: Region,
        remote: RemoteRegion,
        spans: Integers,
        *,
        notify: Data | None = None,
        deadline: float | None = DEFAULT_DEADLINE,
    ) -> Request:
        return self._post_spans(False, local, remote, spans, _request_options(notify, deadline))

    def write_blocks(
        self,
        local: Layers,
        local_ids: Integers,
        remote: Layers,
        remote_ids: Integers,
        *,
        notify: Data | None = None,
        deadline: float | None = DEFAULT_DEADLINE,
    ) -> Request:
        """Copies block local_ids[i] to block remote_ids[i], in every layer."""
        options = _request_options(notify, deadline)
        return self._post_blocks(True, _layers(local, remote), local_ids, remote_ids, options)

    def read_blocks(
        self,
        local: Layers,
        local_ids: Integers,
        remote: Layers,
        remote_ids: Integers,
        *,
        notify: Data | None = None,
        deadline: float | None = DEFAULT_DEADLINE,
    ) -> Request:
        options = _request_options(notify, deadline)
        return self._post_blocks(False, _layers(local, remote), local_ids, remote_ids, options)

    def notify(self, data: Data, *, deadline: float | None = DEFAULT_DEADLINE) -> Request:
        """Sends a notification alone. These arrive in the order posted."""
        options = _request_options(data, deadline)
        return Request(self._engine, _native.post_notification(self._handle, options))

    def _post_spans(
        self,
        write: bool,
        local: Region,
        remote: RemoteRegion,
        spans: Integers,
        options: "_native.RequestOptions",
    ) -> Request:
        ends = _handle_of(local, Region), _handle_of(remote, RemoteRegion)
        handle = _native.post_spans(self._handle, write, *ends, _integers(spans), options)
        return Request(self._engine, handle)

    def _post_blocks(
        self,
        write: bool,
        layers: tuple["_native.Layer", ...],
        local_ids: Integers,
        remote_ids: Integers,
        options: "_native.RequestOptions",
    ) -> Request:
        ids = _integers(local_ids), _integers(remote_ids)
        return Request(
            self._engine, _native.post_blocks(self._handle, write, layers, *ids, options)
        )

    def close(self) -> None:
        """Ends the connection now. Its requests fail, on both sides."""
        _native.peer_disconnect(self._handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Peer) and self.incarnation == other.incarnation

    def __hash__(self) -> int:
        return hash(self.incarnation)

    def __repr__(self) -> str:
        return f"<carpool.Peer {self.address}>"


@dataclass(frozen=True)
class Notification:
    data: bytes
    peer: Peer


class TransferEngine:
    """An endpoint for transfers. Its own threads serve peers, so the program need make no call.

    Without `listen` it opens no port, and only this machine can reach its `address`. Like a socket,
    it closes once nothing refers to it; its peers, regions and requests do."""

    def __init__(
        self, listen: str | None = None, advertise: str | None = None, *, threads: int | None = None
    ) -> None:
        if threads is not None and natural(threads, "number of threads", 64) == 0:
            raise ValueError("an engine needs at least one thread")
        self._handle, self.address = _native.engine_create(listen, advertise, threads or 0)
        self._regions: set[_native.Handle] = set()

    def register(
        self, memory: object, name: str | None = None, access: Literal["r", "rw"] = "r"
    ) -> Region:
        """Registers a buffer, a segment or any dense array, in storage order. Peers can reach only
        a named region, and `access` says what they may do."""
        if access not in ("r", "rw"):
            raise ValueError(f'the access must be "r" or "rw", not {access!r}')
        array = _arrays.describe(memory)
        if not _arrays.is_on_host(array.device):
            raise ValueError(f"transfers take host memory, and this is on {array.device}")
        if not array.is_dense():
            raise ValueError(
                "the array has gaps or repeats, and a copy would not see transfers; register the "
                "array that it is a view of, and use blocks()"
            )
        address, size = array.extent()[0], array.size
        handle = _native.region_register(
            self._handle, array.owner, address, size, name, access == "rw", array.read_only
        )
        self._regions.add(handle)
        return Region(self, handle, name, size, access)

    def connect(
        self, address: str, transport: str | None = None, timeout: float | None = 10.0
    ) -> Peer:
        """Both sides prove that they have the shared secret. `transport` forces "mapped", "copy" or
        "tcp"; by default each region gets the fastest that can serve it."""
        limit = nonzero_seconds(timeout, "timeout")
        return Peer(self, _native.peer_connect(self._handle, address, transport, limit))

    def notifications(self, timeout: float | None = 0) -> list[Notification]:
        """Waits for one, and gives all that have come. Empty after the timeout."""
        received: list[Notification] = []
        wait = seconds(timeout)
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
        for handle in list(self._regions):
            _native.region_deregister(handle, 0)
        self._regions.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<carpool.TransferEngine {self.address}>"
