"""A server's workers, as its scheduler sees them. They enter and leave their turns together, and
the daemon keeps another job from having a part of their GPUs meanwhile."""

import collections
import logging
import math
import os
import time
import weakref
from collections.abc import Callable
from typing import Any

from carpool.vllm import _internals, _options

log = logging.getLogger("vllm.carpool")

_WARN_SECONDS = 10.0  # for which some ranks have had their turns, and others not
_ASK_SECONDS = 0.01  # between two questions what is wanted
_all: "weakref.WeakValueDictionary[int, Ranks]" = weakref.WeakValueDictionary()


def ranks_for(config: Any) -> "Ranks":
    return _all[id(config)]


class Ranks:
    """One worker, in this process. Only the engine's thread uses it."""

    def __init__(self, config: Any, worker: Any = None) -> None:
        self.worker = worker  # None if there are several
        self.is_open = False
        self.refusal: str | None = None  # the cause, once entries have failed for a long time
        self._has_asked = False  # for a turn, since it last left
        self._has_saved = False
        self._warns_at: float | None = None
        _options.choose_scheduler(config)
        _all[id(config)] = self

    def call(self, method: str, *arguments: object) -> list[Any]:
        return [getattr(self.worker, method)(*arguments)]

    def _wants(self) -> list[tuple[bool, bool]]:
        return self.call("what_is_wanted")

    @property
    def wanted(self) -> bool:
        """The time slice is that of the last to enter, since no step could run before."""
        wants = self._wants()
        return bool(wants) and all(turn for turn, _ in wants)

    @property
    def is_cache_wanted(self) -> bool:
        return any(cache for _, cache in self._wants())

    def enter(self, timeout: float) -> bool:
        """Gives whether all have their turns. If not, the entries stay queued until leave()."""
        self._has_asked = True
        answers = self.call("enter_turn", timeout)
        self.is_open = all(is_open for is_open, _ in answers)
        self.refusal = next((refusal for _, refusal in answers if refusal), None)
        if not self.is_open and any(is_open for is_open, _ in answers):
            self._warns_at = self._warns_at or time.monotonic() + _WARN_SECONDS
            if time.monotonic() > self._warns_at:
                self._warns_at = math.inf
                log.warning("Carpool has room for only some of the workers; see 'carpool ps'")
        return self.is_open

    def leave(self, has_blocks: bool, contents: Callable[[], object], gives_way: bool) -> None:
        """`contents` says what the caches must keep. Outside a turn, it is news only that no
        request has blocks any more."""
        if self._has_asked or (self._has_saved and not has_blocks):
            is_news = self.is_open or not has_blocks
            self.call("leave_turn", contents() if is_news else None, gives_way)
            self._has_saved = has_blocks
        self.is_open = self._has_asked = False
        self.refusal = self._warns_at = None


class _InOtherProcesses(Ranks):
    def __init__(self, config: Any, executor: Any) -> None:
        super().__init__(config)
        self._executor = weakref.proxy(executor)
        self._question: Any = None
        self._asked_at = 0.0
        self._answers: list[tuple[bool, bool]] = []

    def call(self, method: str, *arguments: object) -> list[Any]:
        if method == "leave_turn":
            self._question, self._answers = None, []
        return list(self._executor.collective_rpc(method, args=arguments))

    def _wants(self) -> list[tuple[bool, bool]]:
        """The answer arrives with a later step's. Waiting for it would empty a pipeline."""
        if self._question and self._question.done():
            self._question, self._answers = None, self._question.result()
        if not self._question and time.monotonic() - self._asked_at >= _ASK_SECONDS:
            self._question = self._executor.collective_rpc("what_is_wanted", non_block=True)
            self._asked_at = time.monotonic()
        return self._answers


class Executor(_internals.find("executor")):  # type: ignore[misc]
    """vLLM's executor of several workers, each in a process of its own."""

    def __init__(self, vllm_config: Any, *arguments: Any, **options: Any) -> None:
        # Groups are ranks of each other only within a job.
        os.environ["CARPOOL_JOB"] = os.environ.get("CARPOOL_JOB") or f"vllm-{os.getpid()}"
        self._ranks = _InOtherProcesses(vllm_config, self)
        _internals.prepare_to_start_workers()
        super().__init__(vllm_config, *arguments, **options)
        self._check_room()

    def initialize_from_config(self, *arguments: Any, **options: Any) -> None:
        super().initialize_from_config(*arguments, **options)
        self._check_room()

    def _check_room(self) -> None:
        """Ranks that do not fit together would each wait in a turn for the other's."""
        needs: collections.Counter[tuple[str, int]] = collections.Counter()
        for device, capacity, size in self.collective_rpc("room_needed"):
            needs[device, capacity] += size
        for (device, capacity), size in needs.items():
            if size > capacity:
                raise MemoryError(
                    f"the workers on {device} need {size >> 20} MiB together, and its pool has "
                    f"{capacity >> 20} MiB; lower --kv-cache-memory-bytes, or enlarge the pool"
                )
