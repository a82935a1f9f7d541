"""The side that goes on from the prompts."""

import contextlib
import json
import logging
import queue
import threading
import time
from collections.abc import Sequence

import carpool
from carpool.vllm._handover.cache import Cache, Layer
from carpool.vllm._handover.offer import LAYOUT, PARKED, WORD_BYTES, WORDS, Offer

log = logging.getLogger("vllm.carpool")

_LOOK_SECONDS = 0.05  # between looks at the word, while the peer's cache does not answer
_MOST_LINKS = 256


def _left(deadline: float) -> float:
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError("the hand-over took too long")
    return left


class _Link:
    """What is kept of a peer between hand-overs."""

    def __init__(self, engine: carpool.TransferEngine, peer: carpool.Peer, deadline: float) -> None:
        self.peer = peer
        self._words = peer.region(WORDS, _left(deadline))
        layout = peer.region(LAYOUT, _left(deadline))
        text = bytearray(layout.size)
        with engine.register(text) as room:
            peer.read(room, layout, [(0, 0, len(text))], deadline=_left(deadline)).wait()
        self._layers = [Layer(*each) for each in json.loads(text)]
        self._cache: list[carpool.Blocks] = []
        self._reasons: set[str | None] = {None}  # that the log has had

    def open(self, layers: list[Layer]) -> list[carpool.Blocks]:
        names = {each.region for each in layers}
        regions = {name: self.peer.region(name, _LOOK_SECONDS) for name in names}
        for reason in {each.transport_reason for each in regions.values()} - self._reasons:
            self._reasons.add(reason)
            log.info("Carpool fetches caches by a slower transport: %s", reason)
        return [each.within(regions[each.region]) for each in layers]

    def cache(self) -> list[carpool.Blocks]:
        self._cache = self._cache or self.open(self._layers)
        return self._cache

    def look(self, offer: Offer, deadline: float) -> int:
        at = offer.slot * WORD_BYTES
        return self.peer.atomic(self._words, at, "fetch", deadline=_left(deadline)).wait()

    def take(self, offer: Offer, word: int, deadline: float) -> bool:
        """Ends the offer, if its word is still that."""
        at, limit = offer.slot * WORD_BYTES, _left(deadline)
        swap = self.peer.atomic(self._words, at, "compare_swap", 0, word, deadline=limit)
        return swap.wait() == word


class Fetches:
    """Each has a thread of its own, so neither a step nor another fetch waits for a slow peer."""

    def __init__(
        self, engine: carpool.TransferEngine, cache: Cache, transport: str | None, timeout: float
    ) -> None:
        self._engine, self._cache = engine, cache
        self._transport, self._timeout = transport, timeout
        self._links: dict[str, _Link] = {}
        self._ended: queue.SimpleQueue[tuple[str, bool]] = queue.SimpleQueue()
        self._added: list[threading.Thread] = []
        self.pending: set[str] = set()  # requests whose blocks may yet be written

    def add(self, request: str, offer: Offer, first: int, blocks: Sequence[int]) -> None:
        """From begin() on, reads the offer's blocks from the index `first` into `blocks`."""

        def run() -> None:
            succeeded = False
            try:
                self._fetch(offer, range(first, first + len(blocks)), blocks)
                succeeded = True
            except (OSError, ValueError, IndexError) as error:
                log.warning("Computing a prompt again, for its cache cannot be fetched: %s", error)
            finally:
                self._ended.put((request, succeeded))

        self.pending.add(request)
        self._added.append(threading.Thread(target=run, name="carpool-fetch", daemon=True))

    def begin(self) -> None:
        while self._added:
            self._added.pop(0).start()

    def decline(self, offer: Offer) -> None:
        """Lets the peer free the blocks before they expire."""

        def run() -> None:
            with contextlib.suppress(OSError, ValueError):
                self._fetch(offer, range(0), ())

        threading.Thread(target=run, name="carpool-fetch", daemon=True).start()

    def take_ended(self, timeout: float = 0) -> dict[str, bool]:
        """Gives whether each has succeeded. If any are pending, it waits that long for one."""
        ended: dict[str, bool] = {}
        with contextlib.suppress(queue.Empty):
            while len(ended) < len(self.pending):
                ended.update([self._ended.get(timeout=0 if ended else timeout)])
        self.pending -= ended.keys()
        return ended

    def _link(self, offer: Offer, deadline: float) -> tuple[_Link, int]:
        """Gives the offer's word too, since looking at that shows whether an old link works."""
        if link := self._links.get(offer.address):
            try:
                return link, link.look(offer, deadline)
            except ConnectionError:
                self._links.pop(offer.address, None)
        peer = self._engine.connect(offer.address, self._transport, _left(deadline))
        if len(self._links) >= _MOST_LINKS:
            self._links.clear()
        link = self._links[offer.address] = _Link(self._engine, peer, deadline)
        return link, link.look(offer, deadline)

    def _fetch(self, offer: Offer, indices: range, blocks: Sequence[int]) -> None:
        deadline = time.monotonic() + self._timeout
        link, word = self._link(offer, deadline)
        while word in (offer.ticket, offer.ticket + PARKED):
            has_all = not blocks or self._read(link, offer, word, indices, blocks, deadline)
            if has_all and link.take(offer, word, deadline):
                return
            word = link.look(offer, deadline)
        raise OSError("the offer has expired, or has been taken")

    def _read(
        self,
        link: _Link,
        offer: Offer,
        word: int,
        indices: range,
        blocks: Sequence[int],
        deadline: float,
    ) -> bool:
        """Gives False if it is worth looking at the word again: a cache whose offers have been
        parked may be asleep. In any case nothing writes to `blocks` afterwards."""
        try:
            if word == offer.ticket:
                views, theirs = link.cache(), [offer.blocks[i] for i in indices]
            else:
                views = link.open(self._cache.packed(offer.parked_region, len(offer.blocks)))
                theirs = list(indices)
        except (TimeoutError, FileNotFoundError):
            return False
        ours, limit = self._cache.views, _left(deadline)
        request = link.peer.read_blocks(ours, blocks, views, theirs, deadline=limit)
        try:
            while True:
                try:
                    request.wait(_LOOK_SECONDS)
                    return True
                except TimeoutError:
                    if link.look(offer, deadline) != word:
                        return False
                except OSError:
                    if link.look(offer, deadline) == word:
                        raise
                    return False
        finally:
            request.cancel()
