"""What the scheduler does about its workers' caches, so that vLLM uses only blocks that have their
memory and their contents.

An elastic cache comes in units of neighbouring blocks. vLLM's queue of free blocks has only those
of the units that have memory. It counts the others as free all the same, and a request that needs
them has the cache grow first, or else waits as it would for any full cache."""

import collections
import logging
import math
import time
from typing import Any

from carpool.vllm import _internals
from carpool.vllm._elastic import Need, Refusal, Usage
from carpool.vllm._ranks import Ranks

log = logging.getLogger("vllm.carpool")

# How long a step waits for room that has been asked for. A running request would otherwise be
# computed again; if it is the only one, there is nothing else to do meanwhile. For a new request,
# the wait is about what an idle server takes to shrink.
_WAIT_SECONDS, _WAIT_SECONDS_ALONE, _WAIT_SECONDS_NEW = 0.25, 2.0, 0.02
_POLL_SECONDS = 0.002  # at first
_AGAIN_SECONDS = 0.02  # between two tries to grow or to shrink, while work goes on
_PAUSE_SECONDS = 1.0  # after a wait in vain, or a refusal of room for prefixes
_WARN_SECONDS = 10.0


class FixedBlocks:
    def __init__(self, scheduler: Any, ranks: Ranks) -> None:
        self._scheduler, self._ranks = scheduler, ranks

    def begin_turn(self) -> None:
        answers = self._ranks.call("restore_cache")
        if (kept := next((each for each in answers if each is not None), None)) is not None:
            _internals.forget_blocks(self._scheduler, but=kept)

    def before_step(self, holds_back: bool) -> None:
        pass

    def contents(self) -> list[int]:
        return _internals.blocks_in_use(self._scheduler)


class ElasticBlocks:
    def __init__(self, scheduler: Any, ranks: Ranks, unit: int, usual_part: float) -> None:
        self._scheduler, self._ranks, self._unit = scheduler, ranks, unit
        self._pool = _internals.PartialPool(scheduler, unit, self._admit, self._keep_prefixes)
        self._usual_blocks = usual_part * self._pool.size
        self._units = {0}
        self._guaranteed: str | None = None  # the request for which the minimum has been raised
        self._too_large: Any = None  # a waiting request for which no room could be made
        self._is_wanted = self._holds_back = False
        self._shrinks_at = self._grows_at = self._keeps_prefixes_at = 0.0
        self._waits_at = {False: 0.0, True: 0.0}  # for new requests, and for running ones
        self._warns_at: float | None = None
        ranks.call("begin_elastic_cache", unit)

    def _blocks_of(self, unit: int) -> range:
        return range(unit * self._unit, min((unit + 1) * self._unit, self._pool.size))

    def _forget(self, answers: list[set[int]]) -> None:
        for unit in self._units.intersection(set().union(*answers)):
            self._units.remove(unit)
            self._pool.withhold(self._blocks_of(unit))

    def begin_turn(self) -> None:
        self._forget([each for each in self._ranks.call("restore_cache") if each])
        self._guaranteed = None

    def before_step(self, holds_back: bool) -> None:
        """With `holds_back`, the step begins no request."""
        self._holds_back = holds_back
        if self._too_large:
            _internals.send_to_back(self._scheduler, self._too_large)
            self._too_large = None
        if self._guaranteed and self._guaranteed not in self._scheduler.requests:
            self._guaranteed = None
            self._ranks.call("relax_cache")
        self._is_wanted = self._ranks.is_cache_wanted
        if self._is_wanted and time.monotonic() >= self._shrinks_at:
            self._forget(self._ranks.call("shrink_cache", self.contents()))
            self._is_wanted = self._ranks.is_cache_wanted
            self._shrinks_at = time.monotonic() + _AGAIN_SECONDS

    def contents(self) -> Usage:
        """A unit is as useful as the last of its blocks that vLLM would evict."""
        free: collections.Counter[int] = collections.Counter()
        spare, cached = [], set()
        for block, is_cached in self._pool.free_blocks():
            unit = block // self._unit
            free[unit] += 1
            if is_cached:
                cached.add(unit)
            if free[unit] == len(self._blocks_of(unit)):
                spare.append(unit)
        spare.sort(key=cached.__contains__)
        useful = min(len(cached.intersection(spare)), math.ceil(self._usual_blocks / self._unit))
        busy = self._units.difference(spare, [] if self._pool.is_in_use else [0])
        return Usage(sorted(busy), spare, len(spare) - useful)

    def _choose_units(self, blocks: int) -> list[int] | None:
        """The lowest, so that the pages lie in few runs."""
        chosen = []
        for unit in range(math.ceil(self._pool.size / self._unit)):
            if unit not in self._units:
                chosen.append(unit)
                blocks -= len(self._blocks_of(unit))
                if blocks <= 0:
                    return chosen
        return None

    def _try_to_grow(self, units: list[int], need: Need) -> Refusal | None:
        refusals = [each for each in self._ranks.call("grow_cache", units, need) if each]
        if not refusals:
            self._units.update(units)
            self._pool.offer([block for unit in units for block in self._blocks_of(unit)])
        return min(refusals, key=lambda each: each.may_pass, default=None)

    def _grow(self, units: list[int], need: Need, seconds: float) -> Refusal | None:
        until, pause = time.monotonic() + seconds, _POLL_SECONDS
        while refusal := self._try_to_grow(units, need):
            is_worth_waiting = refusal.may_pass or need == "minimum"
            if not is_worth_waiting or time.monotonic() >= until or self._ranks.wanted:
                break
            time.sleep(pause)
            pause = min(1.5 * pause, _AGAIN_SECONDS)
        return refusal

    def _grow_for_only_request(self, units: list[int], request: Any, is_running: bool) -> bool:
        """No other request can give it room by ending, so its blocks become the minimum."""
        if self._try_to_grow(units, "free") is None:
            return True
        self._guaranteed = request.request_id
        refusal = self._grow(units, "minimum", _WAIT_SECONDS_ALONE if is_running else _WAIT_SECONDS)
        if refusal is None or refusal.may_pass:
            self._warns_at = None
            return refusal is None
        self._too_large = request
        if (warns_at := self._warns_at) is None:
            self._warns_at = time.monotonic() + _WARN_SECONDS
        elif time.monotonic() > warns_at:
            self._warns_at = math.inf
            log.warning("A request is waiting for room in the KV cache: %s", refusal.cause)
        return False

    def _admit(self, request: Any, blocks: int) -> bool:
        """Whether the request may take that many free blocks."""
        running = self._scheduler.running
        is_running = _internals.is_running(request)
        is_alone = len(running) <= is_running
        is_held_back = not is_running and (self._holds_back or (self._is_wanted and not is_alone))
        if is_held_back or not self._ranks.is_open:
            return False
        lack = blocks - self._pool.free_count
        if lack <= 0 or (units := self._choose_units(lack)) is None:
            return lack <= 0
        if is_alone:
            return self._grow_for_only_request(units, request, is_running)
        now = time.monotonic()
        if not is_running and now < self._grows_at:
            return False
        is_usual = (len(self._units) + len(units)) * self._unit <= self._usual_blocks
        seconds = _WAIT_SECONDS if is_running else _WAIT_SECONDS_NEW
        waits = now >= self._waits_at[is_running]
        refusal = self._grow(units, "sleep" if is_usual else "shrink", seconds * waits)
        if refusal:
            self._grows_at = time.monotonic() + _AGAIN_SECONDS
            if waits and refusal.may_pass:
                self._waits_at[is_running] = time.monotonic() + _PAUSE_SECONDS
        return refusal is None

    def _keep_prefixes(self, blocks: int) -> None:
        """vLLM is about to take that many. Room that nobody wants is better than an eviction."""
        now = time.monotonic()
        if self._is_wanted or now < self._keeps_prefixes_at:
            return
        lack = blocks - self._pool.count_empty(blocks)
        if lack and self._pool.free_count < self._usual_blocks:
            units = self._choose_units(lack)
            if units is None or self._try_to_grow(units, "free"):
                self._keeps_prefixes_at = now + _PAUSE_SECONDS


def blocks_for(scheduler: Any, ranks: Ranks) -> FixedBlocks | ElasticBlocks:
    shapes = [each for each in ranks.call("describe_elastic_cache") if each]
    if not shapes:
        return FixedBlocks(scheduler, ranks)
    units, usual_parts = zip(*shapes, strict=True)
    return ElasticBlocks(scheduler, ranks, max(units), max(usual_parts))
