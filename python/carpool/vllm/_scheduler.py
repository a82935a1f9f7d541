"""vLLM's scheduler, which schedules tokens only inside its workers' turn.

The turn is taken here and not in the worker, because a step's prefix hits are counted before the
worker runs: by then it would be too late to learn that blocks had been dropped."""

import logging
from typing import TYPE_CHECKING, Any

from carpool.vllm import _internals
from carpool.vllm._blocks import ElasticBlocks, blocks_for
from carpool.vllm._ranks import ranks_for

log = logging.getLogger("vllm.carpool")

# While it waits for a turn, the engine makes an empty step this often.
_WAIT_SECONDS, _WAIT_SECONDS_WITH_CONNECTOR = 0.25, 0.02

if TYPE_CHECKING:
    _Stock = Any
else:
    _Stock = object


class _TakesTurns(_Stock):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(vllm_config, *arguments, **options)
        _internals.check_attributes(self, _internals.SCHEDULER_ATTRIBUTES)
        self._ranks = ranks_for(vllm_config)
        self._blocks = blocks_for(self, self._ranks)
        self._worker = self._ranks.worker  # only a single one takes updates
        self._has_new_requests = False
        self._steps_in_flight = 0  # with tokens; the asynchronous scheduler overlaps them
        self._cached_version = self._weights_version()
        self._failure: str | None = None  # with which every request is about to end
        self._updater = self._worker and self._worker.updater
        if self._updater and isinstance(self._blocks, ElasticBlocks):
            self._updater.do_requests_take_room = lambda: _internals.has_blocks_in_use(self)

    def _weights_version(self) -> int:
        segment = self._worker and self._worker.weights.segment
        return segment.version if segment else 0

    def _is_fetching(self) -> bool:
        return bool(self.connector and self.connector.is_fetching())

    def _is_cache_in_use(self) -> bool:
        has_offers = self.connector and self.connector.has_offers_in_cache()
        return bool(self._steps_in_flight or has_offers or self._is_fetching())

    def _needs_turn(self) -> bool:
        return bool(self.has_unfinished_requests()) or self._is_cache_in_use()

    def _give_way_if_wanted(self) -> bool:
        """Gives False if empty steps must come first: they end those in flight, and park offers.
        A fetch cannot be hurried, so work goes on beside it."""
        if not (self._ranks.is_open and self._ranks.wanted) or self._is_fetching():
            return True
        if self._is_cache_in_use():
            return False
        self._leave(gives_way=True)
        return True

    def _enter(self) -> bool:
        if self._ranks.is_open:
            return True
        if not self._ranks.enter(_WAIT_SECONDS_WITH_CONNECTOR if self.connector else _WAIT_SECONDS):
            return False
        self._blocks.begin_turn()
        return True

    def _leave(self, gives_way: bool) -> None:
        self._ranks.leave(_internals.has_blocks_in_use(self), self._blocks.contents, gives_way)

    def _leave_if_idle(self) -> None:
        if not self._needs_turn():
            self._leave(gives_way=False)

    def _follow_updates(self) -> bool:
        """Gives False if there are newer weights, and no room to move to them. A new request asks
        the daemon, so that it cannot overtake the updater's thread."""
        updater = self._updater
        if updater and (updater.is_behind or self._has_new_requests):
            self._has_new_requests = False
            try:
                updater.refresh()
            except MemoryError as error:
                self._failure = f"Carpool cannot take up the newest weights: {error}"
                return False
            except OSError as error:
                log.warning("Carpool cannot look for newer weights: %s", error)
        if self._cached_version != self._weights_version():
            self._cached_version = self._weights_version()
            self._forget_old_weights()
        return True

    def _forget_old_weights(self) -> None:
        """Running requests keep their blocks, as in vLLM's own reload, but no other gets them."""
        _internals.forget_blocks(self, but=set())
        _internals.isolate_begun_requests(self)
        self.reset_encoder_cache()
        self._worker.reset_encoder_cache()

    def add_request(self, *arguments: Any, **options: Any) -> Any:
        self._has_new_requests = True
        return super().add_request(*arguments, **options)

    def schedule(self, *arguments: Any, **options: Any) -> Any:
        if (
            self._give_way_if_wanted()
            and self._needs_turn()
            and self._enter()
            and self._follow_updates()
        ):
            self._blocks.before_step(holds_back=bool(self._updater and self._updater.lacks_room))
            step = super().schedule(*arguments, **options)
            self._steps_in_flight += bool(step.total_num_scheduled_tokens)
            return step
        with _internals.scheduling_nothing(self):
            return super().schedule(*arguments, **options)

    def update_from_output(self, scheduler_output: Any, *arguments: Any, **options: Any) -> Any:
        outputs = super().update_from_output(scheduler_output, *arguments, **options)
        self._steps_in_flight -= bool(scheduler_output.total_num_scheduled_tokens)
        if refusal := self._ranks.refusal:
            self._failure = f"Carpool cannot wake the model: {refusal}"
        if self._failure:
            _internals.fail_requests(self, outputs, self._failure)
            self._failure = None
        self._leave_if_idle()
        return outputs

    def set_pause_state(self, *arguments: Any, **options: Any) -> None:
        super().set_pause_state(*arguments, **options)
        self._leave_if_idle()

    def has_requests(self) -> bool:
        """The engine asks this last, before it waits for a request."""
        if super().has_requests():
            return True
        self._leave_if_idle()
        return False


class Scheduler(_TakesTurns, _internals.find("scheduler")):  # type: ignore[misc]
    pass


class AsyncScheduler(_TakesTurns, _internals.find("async_scheduler")):  # type: ignore[misc]
    pass
