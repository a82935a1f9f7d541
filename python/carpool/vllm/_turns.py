"""A server's turns. The engine's thread never waits long for one, so that it still hears of
cancellations, shutdowns and finished transfers while a rival has the room."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import carpool

log = logging.getLogger("vllm.carpool")

_RETRY_SECONDS = 0.25


class _Refusal(NamedTuple):
    first: float  # the times of a run of failed entries
    last: float
    cause: str


class Turns:
    """Only the engine's thread calls enter() and leave(). Another thread that holds `lock` and
    finds `is_open` false knows that no step runs until it lets go."""

    def __init__(self, group: carpool.Group, time_slice: float | None) -> None:
        self.group = group
        self.lock = threading.Condition()
        self.is_open = False
        self.lighten: Callable[[], bool] = lambda: False  # drops what a wake need not have, if any
        self._time_slice = time_slice
        self._turn: carpool.Turn | None = None  # granted, though perhaps not yet seen by enter()
        self._is_needed = False
        self._is_entering = False
        self._refusal: _Refusal | None = None

    @property
    def wanted(self) -> bool:
        return self._turn is not None and self._turn.wanted

    def refusal(self, seconds: float) -> str | None:
        """The cause, if every entry has failed for that long. Waiting for a rival is no failure."""
        refusal = self._refusal
        return refusal.cause if refusal and refusal.last - refusal.first >= seconds else None

    def enter(self, timeout: float) -> bool:
        """Gives whether the turn is open. If not, the entry stays in the queue until leave()."""
        with self.lock:
            self._is_needed = True
            if self._turn is None and not self._is_entering:
                self._is_entering = True
                threading.Thread(target=self._queue, name="carpool-turn", daemon=True).start()
            self.is_open = self.lock.wait_for(lambda: self._turn is not None, timeout)
            return self.is_open

    def leave(self) -> None:
        with self.lock:
            turn, self._turn, self._refusal = self._turn, None, None
            self.is_open = self._is_needed = False
            if turn:
                turn.__exit__()
            self.lock.notify_all()

    def _queue(self) -> None:
        while True:
            turn = self._try_to_enter()
            with self.lock:
                if turn or not self._is_needed:
                    self._turn, self._is_entering, self._refusal = turn, False, None
                    if not self._is_needed:
                        self.leave()
                    self.lock.notify_all()
                    return
            time.sleep(_RETRY_SECONDS)

    def _begin(self) -> carpool.Turn:
        try:
            return self.group.turn(time_slice=self._time_slice).__enter__()
        except MemoryError:
            if not self.lighten():
                raise
        return self._begin()

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        """A turn of its own, for any thread. It waits for as long as rivals take."""
        with contextlib.ExitStack() as stack:
            stack.push(self._begin())
            yield

    def _try_to_enter(self) -> carpool.Turn | None:
        try:
            return self._begin()
        except Exception as error:  # there is no daemon, or no room that waiting could make
            now, earlier = time.monotonic(), self._refusal
            if not earlier:
                log.warning("Carpool cannot wake the model, and will try again: %s", error)
            self._refusal = _Refusal(earlier.first if earlier else now, now, str(error))
            return None

    @contextlib.contextmanager
    def resident(self) -> Iterator[None]:
        """For the engine's work outside steps."""
        with contextlib.nullcontext() if self.is_open else self.awake(), self.lock:
            yield
