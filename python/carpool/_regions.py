"""Memory that takes part in transfers: this engine's regions, a peer's, and blocks of either."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, SupportsIndex

from carpool import _native
from carpool._arguments import Closeable, natural, seconds
from carpool._holding import Watch

if TYPE_CHECKING:
    from carpool._engines import TransferEngine
    from carpool._peers import Peer

CLOSE_TIMEOUT = 5.0


def _fit(
    size: int,
    offset: int,
    stride: SupportsIndex | None,
    count: SupportsIndex | None,
    what: str,
    whose: str,
    room: int,
) -> tuple[int, int]:
    """Gives the stride and the count."""
    stride = size if stride is None else natural(stride, "stride")
    if size == 0 or stride < size:
        raise ValueError(f"{what}s of {size} bytes, {stride} apart, are empty or overlap")
    fitting = max((room - offset - size) // stride + 1, 0)
    count = max(fitting, 1) if count is None else natural(count, "count")
    if not 0 < count <= fitting:
        raise ValueError(
            f"cannot take {count} {what}(s) of {size} bytes from offset {offset}: "
            f"{fitting} fit in {whose} {room} bytes"
        )
    return stride, count


@dataclass(frozen=True)
class Blocks:
    """A strided view of a region: block i has `size` bytes at offset + i * stride."""

    region: "AnyRegion"
    size: int
    offset: int
    stride: int
    count: int
    _runs: tuple[int, int] = (0, 0)  # the size and stride of a slice's runs

    def slice(
        self,
        offset: SupportsIndex,
        size: SupportsIndex,
        *,
        stride: SupportsIndex | None = None,
        count: SupportsIndex | None = None,
    ) -> "Blocks":
        """Of each block, `size` bytes from `offset`. With a stride, that is repeated `count` times,
        or as often as fits: some of the heads of every token, say."""
        if self._runs[0]:
            raise ValueError("these blocks are a strided slice already")
        offset, size = natural(offset, "offset"), natural(size, "size")
        count = 1 if stride is None and count is None else count
        stride, count = _fit(size, offset, stride, count, "run", "a block's", self.size)
        runs = (size, stride) if count > 1 and stride > size else (0, 0)
        return Blocks(
            self.region, size * count, self.offset + offset, self.stride, self.count, runs
        )

    def __len__(self) -> int:
        return self.count


class AnyRegion(Closeable):
    size: int
    access: str  # what the peers of its owner may do: "r" or "rw"
    metadata: bytes
    _watch: Watch | None = None

    def blocks(
        self,
        size: SupportsIndex,
        *,
        offset: SupportsIndex = 0,
        stride: SupportsIndex | None = None,
        count: SupportsIndex | None = None,
    ) -> Blocks:
        """By default the blocks are adjacent, and as many as fit."""
        size, offset = natural(size, "block size"), natural(offset, "offset")
        stride, count = _fit(size, offset, stride, count, "block", "the region's", self.size)
        return Blocks(self, size, offset, stride, count)


class Region(AnyRegion):
    """Memory registered with an engine. It stays so, and alive, until deregistered."""

    def __init__(
        self,
        engine: "TransferEngine",
        handle: _native.Handle,
        name: str | None,
        size: int,
        access: str,
        device: str,
        metadata: bytes,
    ) -> None:
        self._engine = engine
        self._handle = handle
        self.name = name
        self.size = size
        self.access = access
        self.device = device
        self.metadata = metadata

    def fence(self, peer: "Peer | None" = None, timeout: float | None = 5.0) -> None:
        """On return, nothing that `peer` (None: anyone) posted earlier touches the region any more.
        Raises TimeoutError while a peer is stopped in the middle of a copy."""
        if peer is not None and not hasattr(peer, "incarnation"):
            raise TypeError(f"fence() takes a peer first, not {peer!r}; pass the timeout by name")
        only = () if peer is None else (peer._handle,)
        _native.region_fence(self._open_handle(), seconds(timeout), *only)
        if watch := self._watch:
            watch.check()

    def deregister(self, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """A last fence. After a TimeoutError the memory stays held; the call may be repeated."""
        handle = self._handle
        if handle is not None:
            _native.region_deregister(handle, seconds(timeout))
            self._engine._regions.discard(handle)
            self._handle = None
            self._engine._watches.end([handle])

    def close(self) -> None:
        self.deregister()

    def __repr__(self) -> str:
        return f"<carpool.Region {self.name!r} of {self.size} bytes>"


class RemoteRegion(AnyRegion):
    """A peer's region. `transport` says how bytes reach it: "mapped", "copy", "ucx" or "tcp".
    `transport_reason` says why each faster one cannot, and is None for "mapped"."""

    def __init__(self, peer: "Peer", name: str, fields: "_native.RemoteFields") -> None:
        self._handle, self.size, self.access, self.transport, self.transport_reason = fields[:5]
        self.metadata = fields[5]
        self.peer = peer
        self.name = name

    def __repr__(self) -> str:
        return f"<carpool.RemoteRegion {self.name!r} of {self.size} bytes, by {self.transport}>"


def handle_of(region: object, kind: type[AnyRegion]) -> _native.Handle:
    if not isinstance(region, kind):
        source = "engine.register()" if kind is Region else "peer.region()"
        raise ValueError(
            f"expected a {kind.__name__} from {source}, not a {type(region).__name__}; "
            "this engine's side always comes first"
        )
    if watch := region._watch:
        watch.check()
    return region._handle or region._open_handle()
