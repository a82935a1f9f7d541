"""Peers, and posting requests to them."""

import reprlib
from collections.abc import Sequence
from typing import Any, Literal, Self, SupportsIndex

from carpool import _arrays, _errors, _native
from carpool._arguments import seconds
from carpool._regions import AnyRegion, Blocks, Region, RemoteRegion, handle_of
from carpool._requests import DEFAULT_DEADLINE, Atomic, Data, Operation, Request, request_options

Layers = Blocks | Sequence[Blocks]
Integers = Any  # a sequence or an array

_MOST_ROWS = 1 << 28
_MOST_LAYERS = 1 << 20
_SHORT_LIST = 256  # up to this many numbers, a list is quicker to make than a view


def _integers(values: Integers) -> object:
    """PyTorch's tensors have no buffer protocol, and are slow to iterate."""
    if not hasattr(values, "is_cuda"):
        return values
    rows = len(values) if values.ndim else 0
    if rows > _MOST_ROWS:
        raise ValueError(f"a request has at most {_MOST_ROWS} spans or ids, not {rows}")
    if max(rows, values.numel()) <= _SHORT_LIST:
        return values.tolist()
    array, signed = _arrays.describe_values(values.cpu())
    if array.dtype == _arrays.DTYPES["BOOL"]:
        array = array._replace(dtype=_arrays.DTYPES["U8"])
    if array.dtype is None or array.dtype.name[0] not in "IU":
        raise ValueError(f"spans and ids must be integers, not {values.dtype}")
    return memoryview((array if signed is None else _arrays.resolved(signed)).view())


def _side(blocks: object, kind: type[AnyRegion]) -> "_native.Side":
    if not isinstance(blocks, Blocks):
        raise ValueError(f"expected a view from blocks(), not {reprlib.repr(blocks)}")
    return handle_of(blocks.region, kind), blocks.offset, blocks.stride, blocks.count, *blocks._runs


def _layers(local: Layers, remote: Layers) -> tuple["_native.Layer", ...]:
    ours = local if isinstance(local, Sequence) else (local,)
    theirs = remote if isinstance(remote, Sequence) else (remote,)
    if len(ours) != len(theirs):
        raise ValueError(f"there are {len(ours)} local layers, but {len(theirs)} remote ones")
    if len(ours) > _MOST_LAYERS:
        raise ValueError(f"a request has at most {_MOST_LAYERS} layers, not {len(ours)}")
    layers = []
    for here, there in zip(ours, theirs, strict=True):
        sides = _side(here, Region), _side(there, RemoteRegion)
        if here.size != there.size:
            raise ValueError(f"local blocks have {here.size} bytes, but remote ones {there.size}")
        layers.append((here.size, *sides))
    return tuple(layers)


def _options(
    local: object,
    notify: Data | None,
    deadline: float | None,
    signal: Atomic | None,
    stream: object,
) -> "_native.RequestOptions":
    if stream is None:
        return request_options(notify, deadline, signal)
    local = local[0] if isinstance(local, Sequence) and local else local
    device = getattr(local.region if isinstance(local, Blocks) else local, "device", None)
    return request_options(notify, deadline, signal, stream, device)


class Peer:
    """A connection to another engine. Peers are equal if they lead to the same engine.

    The methods that post a request check their arguments and return at once. Nothing moves
    until the work now on `stream` has ended. Once every byte is applied, the `signal` is done,
    and then `notify` reaches the peer. `deadline` is in seconds from now."""

    def __init__(self, engine: object, fields: "_native.PeerFields") -> None:
        self._engine = engine
        self._handle = fields[0]
        self.address = fields[1]
        self.incarnation = fields[2]  # new each time an engine is created
        self.encrypted = fields[3]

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
        signal: Atomic | None = None,
        stream: object = None,
    ) -> Request[None]:
        """Each span is (local offset, remote offset, length)."""
        return self._post_spans(
            True, local, remote, spans, _options(local, notify, deadline, signal, stream)
        )

    def read(
        self,
        local: Region,
        remote: RemoteRegion,
        spans: Integers,
        *,
        notify: Data | None = None,
        deadline: float | None = DEFAULT_DEADLINE,
        signal: Atomic | None = None,
        stream: object = None,
    ) -> Request[None]:
        return self._post_spans(
            False, local, remote, spans, _options(local, notify, deadline, signal, stream)
        )

    def write_blocks(
        self,
        local: Layers,
        local_ids: Integers,
        remote: Layers,
        remote_ids: Integers,
        *,
        notify: Data | None = None,
        deadline: float | None = DEFAULT_DEADLINE,
        signal: Atomic | None = None,
        stream: object = None,
    ) -> Request[None]:
        """Copies block local_ids[i] to block remote_ids[i], in every layer."""
        options = _options(local, notify, deadline, signal, stream)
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
        signal: Atomic | None = None,
        stream: object = None,
    ) -> Request[None]:
        options = _options(local, notify, deadline, signal, stream)
        return self._post_blocks(False, _layers(local, remote), local_ids, remote_ids, options)

    def notify(self, data: Data, *, deadline: float | None = DEFAULT_DEADLINE) -> Request[None]:
        """Sends a notification alone. These arrive in the order posted."""
        options = request_options(data, deadline)
        return Request(self._engine, _native.post_notification(self._handle, options))

    def atomic(
        self,
        region: RemoteRegion,
        offset: SupportsIndex,
        operation: Operation,
        value: SupportsIndex | None = None,
        compare: SupportsIndex | None = None,
        *,
        bits: Literal[32, 64] = 64,
        deadline: float | None = DEFAULT_DEADLINE,
    ) -> Request[int]:
        """Its result is what the word held before, as an unsigned number."""
        fields = Atomic(region, offset, operation, value, compare, bits)._fields()
        handle = _native.post_atomic(self._handle, fields, request_options(None, deadline))
        return Request(self._engine, handle, _native.request_value)

    def _post_spans(
        self,
        write: bool,
        local: Region,
        remote: RemoteRegion,
        spans: Integers,
        options: "_native.RequestOptions",
    ) -> Request[None]:
        ends = handle_of(local, Region), handle_of(remote, RemoteRegion)
        handle = _native.post_spans(self._handle, write, *ends, _integers(spans), options)
        return Request(self._engine, handle)

    def _post_blocks(
        self,
        write: bool,
        layers: tuple["_native.Layer", ...],
        local_ids: Integers,
        remote_ids: Integers,
        options: "_native.RequestOptions",
    ) -> Request[None]:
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
