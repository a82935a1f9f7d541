"""The server's side of an update.

A thread makes the next version of the weights beside the one in use: it copies the segment, and has
the model's own loaders write the trainer's tensors into the copy. One replica does that for all.
The engine then pauses only to map the new version."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

import carpool
from carpool import _native, _segments
from carpool.vllm import _modules, _names
from carpool.vllm._turns import Turns
from carpool.vllm._weights import UPDATE, Weights

log = logging.getLogger("vllm.carpool")


def _check_shapes(tensors: Mapping[str, torch.Tensor], shapes: Mapping[str, list[int]]) -> None:
    """vLLM's loaders would cut a larger tensor down to size, and skip any bias that they lack."""
    for name, tensor in tensors.items():
        # Some checkpoints are of the base model, without the first part of each name.
        shape = shapes.get(name, shapes.get(name.partition(".")[2]))
        if shape is None and name.endswith(".bias"):
            raise ValueError(f"the model has no {name}")
        if shape not in (None, list(tensor.shape)):
            raise ValueError(f"{name} has the shape {list(tensor.shape)}, and must have {shape}")


def _check_ties(model: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    """vLLM's loaders skip the second name of a tied weight."""
    first_names: dict[int, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(id(parameter), name)
        if first != name and name in tensors:
            given = tensors[name].to(parameter.dtype)
            if not torch.equal(parameter[: len(given)].cpu(), given):
                raise ValueError(f"{name} is tied to {first}, and must have the same values")


def _copy_of(current: carpool.Segment, update: str, group: carpool.Group) -> carpool.Segment:
    draft = carpool.create(
        current.name, current.size, current.device, replace=True, group=group, sleeps=True
    )
    handle = draft._open_handle()
    for name, each in current.tensors().items():
        layout = *each.shape, *each.strides
        _native.segment_add_tensor(handle, name, each.dtype, each.offset, layout)
    for name, value in (current.metadata | {UPDATE: update}).items():
        _native.segment_add_metadata(handle, name, value)
    draft.write(current)
    return draft


class Updater:
    """Keeps shared weights at the newest update. `context` is what the model's loaders need.
    Weights that are not the whole model refuse every update."""

    def __init__(
        self,
        weights: Weights,
        turns: Turns,
        context: Callable[[], AbstractContextManager[Any]],
        is_whole: bool = True,
    ) -> None:
        assert weights.segment
        self._weights, self._segment = weights, weights.segment
        self._turns, self._context, self._is_whole = turns, context, is_whole
        self._checkpoint = _names.parent(self._segment.name)
        self._group = carpool.Group("update", turns.group.priority)
        self._note: carpool.Segment | None = None  # kept open, so that its versions count on
        self.is_behind = False  # the engine should refresh before its next step
        self.lacks_room = False  # the engine should begin no request
        self.do_requests_take_room: Callable[[], bool] = lambda: False

    def catch_up(self) -> None:
        """Takes up any earlier update. Call it outside a turn."""
        with contextlib.suppress(FileNotFoundError):
            self._note = carpool.open(_names.update_note(self._checkpoint), "host")
        if self._note and self._lacks(update := self._note.metadata["update"]):
            # An outcome from before this start may be of weights that have since been removed.
            with contextlib.suppress(FileNotFoundError):
                carpool.remove(_names.outcome_note(self._segment.name, update), "host")
            if refusal := self._take_up(update):
                raise ValueError(
                    f"cannot take up the update that was published for these weights: {refusal}; "
                    f"to start without it, run 'carpool rm {self._note.name}'"
                )

    def start(self) -> None:
        threading.Thread(target=self._watch, name="carpool-update", daemon=True).start()

    def _lacks(self, update: str) -> bool:
        return update not in ("", self._segment.metadata[UPDATE])

    def _watch(self) -> None:
        name = _names.update_note(self._checkpoint)
        while True:
            try:
                seen = self._note.version if self._note else None
                note = carpool.open(name, "host", newer_than=seen, timeout=None)
                if refusal := self._take_up(note.metadata["update"]):
                    log.error("Carpool refused an update of the weights: %s", refusal)
                self._note = note
            except Exception as error:  # most likely, the daemon is being replaced
                log.warning("Carpool cannot follow updates, and will try again: %s", error)
                time.sleep(5)

    def _take_up(self, update: str) -> str:
        """Gives the reason for refusing the update, or "" once this server has it."""
        if not self._lacks(update):
            return ""
        options = _segments.options(device="host", key=None, timeout=None)
        name = _names.outcome_note(self._segment.name, update)
        outcome, made = _native.segment_open(name, options, True), None
        if not carpool.Segment(outcome, "r").version:  # no other replica has done it
            try:
                refusal, made = "", self._convert_in_time(update)
            except Exception as error:  # a model's loaders can raise anything
                refusal = str(error)[:500] or repr(error)
            _native.segment_reserve(outcome, 0)
            _native.segment_add_metadata(outcome, "refusal", refusal)
            _native.segment_publish(outcome, False)
        refusal = carpool.Segment(outcome, "r").metadata["refusal"]
        if not refusal:
            self._follow()
        if made:
            self._group.sleep()  # a version can leave the pool only after a holder has slept
        return refusal

    def _convert_in_time(self, update: str) -> carpool.Segment:
        """Running requests may have the room for the second copy, in an elastic cache."""
        try:
            while True:
                may_get_room = self.do_requests_take_room()
                try:
                    return self._convert(update)
                except MemoryError:
                    if not (may_get_room or self.do_requests_take_room()):
                        raise
                self.lacks_room = True
                time.sleep(0.2)
        finally:
            self.lacks_room = False

    def _convert(self, update: str) -> carpool.Segment:
        group, weights = self._group, self._weights
        if not self._is_whole:  # one rank could take it and another not
            raise ValueError("a server with tensor or pipeline parallelism takes no updates")
        if derived := weights.record["derived"]:
            raise ValueError(f"vLLM computes {derived[0]} from the checkpoint when it loads")
        # With the server resident, an update is refused if there would be no room to move to it.
        with self._turns.awake(), group.turn():
            current = group.open(self._segment.name, self._segment.device, sleeps=True)
            if current.metadata[UPDATE] == update:
                return current
            source = group.open(
                _names.update_tensors(self._checkpoint, update), "host", sleeps=True
            )
            tensors = {name: from_dlpack(each) for name, each in sorted(source.tensors().items())}
            _check_shapes(tensors, weights.record["shapes"])
            draft = _copy_of(current, update, group)
            try:
                self._load(tensors, draft)
                return draft.publish()
            except BaseException:
                draft.close()
                raise

    def _load(self, tensors: Mapping[str, torch.Tensor], draft: carpool.Segment) -> None:
        device = self._weights.device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        memory = {name: from_dlpack(each) for name, each in draft.tensors().items()}
        model = _modules.twin(self._weights.model, memory)
        with torch.no_grad(), self._context():
            model.load_weights(iter(tensors.items()))
            _check_ties(model, tensors)
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    def _follow(self) -> None:
        """A busy engine refreshes between steps. For an idle one it is done here, or the old
        version would stay in the pool until the next request."""
        self.is_behind = True
        while self.is_behind:
            if self._turns.is_open:
                time.sleep(0.02)
                continue
            with self._turns.awake(), self._turns.lock:
                if not self._turns.is_open:
                    self.refresh()

    def refresh(self) -> None:
        """Needs the server's turn, and no step may run meanwhile."""
        was_behind, self.is_behind = self.is_behind, False
        began = time.perf_counter()
        try:
            if self._weights.refresh():
                took = (time.perf_counter() - began) * 1e3
                log.info("Carpool took up version %d in %.1f ms", self._segment.version, took)
        except BaseException:
            self.is_behind |= was_behind
            raise
