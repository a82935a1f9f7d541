"""A module that this process has built, and how its tensors come to be in a segment."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch

from carpool._segments import Segment
from carpool.torch import _growing, _stored
from carpool.torch._objects import UNORDERED, all_tensors, is_a, own_tensors, reachable
from carpool.torch._tensors import (
    Departure,
    clusters,
    extent,
    off_the_card,
    place_of,
    unhooked,
    why_opaque,
    without_large_bases,
)

_MOST_CAPTURED = 100_000  # objects; a function may capture a whole data set


def _existing_tensors(build: object) -> list[torch.Tensor]:
    """Those that build() could hand to a hook without making them."""
    values = [each for _, each in itertools.islice(reachable(build), _MOST_CAPTURED)]
    values += vars(sys.modules["__main__"]).values()
    values += getattr(build, "__globals__", {}).values()
    return [each for each in values if is_a(each, torch.Tensor)]


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.device, extent(tensor), tensor.dtype, tensor.shape, tensor.stride()


def keep_growing_private(module: torch.nn.Module, place: torch.device) -> None:
    if growing := _growing.growing(module):
        with unhooked():
            found = all_tensors(module, reachable(module))
            for cluster in clusters({k: each for k, each in found.items() if not why_opaque(each)}):
                if cluster.has_any(growing):
                    cluster.copy_out(place)


class Built:
    """`tensors` are those that belong in a segment."""

    def __init__(self, build: Callable[[], torch.nn.Module]) -> None:
        existing = {id(each) for each in _existing_tensors(build)}
        self.module = build()
        if not isinstance(self.module, torch.nn.Module):
            kind = type(self.module).__name__
            raise TypeError(f"build() must return a torch.nn.Module, not a {kind}")
        existing &= {id(each) for each in _existing_tensors(build)}
        self.objects = list(reachable(self.module))
        self._own = {id(each) for _, each in own_tensors(self.module)}
        with unhooked():
            found = all_tensors(self.module, self.objects)
            found = without_large_bases({k: v for k, v in found.items() if not why_opaque(v)})
            # A tensor that a hook or a helper merely refers to may differ from worker to worker.
            others = {
                name
                for each in clusters(found)
                if not each.has_any(self._own)
                and (each.has_any(existing) or each.is_shared_already())
                for name in each.tensors
            }
        self.tensors = {name: each for name, each in found.items() if name not in others}

    def table(self) -> dict[str, object]:
        with unhooked():
            found = _stored.table_of(clusters(self.tensors))
        return {name: found[name] for name in self.tensors} | found

    def cards(self) -> list[str]:
        """The accelerators that the module's own tensors are on."""
        places = {each.device for each in self.tensors.values() if id(each) in self._own}
        return sorted(str(each) for each in places if each.type != "cpu")

    @contextlib.contextmanager
    def off_the_card(self, card: object) -> Iterator[bool]:
        """Gives whether any of the tensors were there."""
        with unhooked():
            found = [each for each in clusters(self.tensors) if each.is_on(card)]
        with off_the_card(found, card):
            yield bool(found)

    def pointers(self) -> dict[str, str]:
        """What a pickle cannot keep tied to the tensors, as Departure gives it."""
        with unhooked():
            return Departure(clusters(self.tensors), self.objects).pointers

    def point_at_own(self, segment: Segment) -> dict[str, str]:
        """The segment was made from table(). Gives what is left behind, as Departure does."""
        with unhooked():
            return self._adopt(segment, self._by_name(_stored.views_of(segment), self.tensors))

    def point_at_module(self, segment: Segment) -> dict[str, str]:
        """Another process made the segment from the same module, or this raises ValueError."""
        with unhooked():
            names = [name for name in self.tensors if UNORDERED not in name or self._is_own(name)]
            given = self._by_name(_stored.views_of(segment), names)
            for name in names:
                tensor = self.tensors[name]
                is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
                is_plain = is_plain and not (tensor.is_conj() or tensor.is_neg())
                is_needed = is_plain or name in segment.tensors()  # older segments have no others
                if name not in given and self._is_own(name) and is_needed:
                    raise ValueError(f"{name} does not match")
            return self._adopt(segment, given)

    def point_at_state_dict(self, segment: Segment) -> dict[str, str]:
        """The segment has the module's state dict, or this raises ValueError."""
        state = self.module.state_dict(keep_vars=True)
        with unhooked():
            views = _stored.views_of(segment)
            names = {_layout(each): name for name, each in self.tensors.items() if each.numel()}
            tensors = {key: each for key, each in state.items() if is_a(each, torch.Tensor)}
            for key, each in tensors.items():
                if why_opaque(each) or each.is_conj() or each.is_neg():
                    raise ValueError(f"{key} is not a plain array in the module")
                if each.numel() and _layout(each) not in names:
                    raise ValueError(f"the module computes {key} for its state dict")
            self.tensors |= {f"{UNORDERED}{key}": each for key, each in tensors.items()}
            given = self._by_name(views, [name for name in self.tensors if name not in tensors])
            given |= self._by_key(views, tensors)
            if extra := [key for key in views if key not in tensors and key not in given]:
                raise ValueError(f"the module has no {extra[0]}")
            return self._adopt(segment, given)

    def _by_key(
        self, views: Mapping[str, torch.Tensor], state: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """One name of a tied tensor is enough, as in a checkpoint."""
        present = {_layout(each) for key, each in state.items() if key in views}
        for key, each in state.items():
            if key not in views and _layout(each) not in present:
                raise ValueError(f"it lacks {key}")
            if key in views and (views[key].dtype, views[key].shape) != (each.dtype, each.shape):
                found, wanted = (f"{t.dtype} {list(t.shape)}" for t in (views[key], each))
                raise ValueError(f"{key} is {found} there, and {wanted} in the module")
        return {f"{UNORDERED}{key}": views[key] for key in state if key in views}

    def _is_own(self, name: str) -> bool:
        return id(self.tensors[name]) in self._own

    def _by_name(
        self, views: Mapping[str, torch.Tensor], names: Iterable[str]
    ) -> dict[str, torch.Tensor]:
        """The views that have the name, dtype and shape of one of these tensors."""
        given = {}
        for name in names:
            own, view = _stored.as_stored(self.tensors[name]), views.get(name)
            if view is not None and (view.dtype, view.shape) == (own.dtype, own.shape):
                given[name] = _stored.from_stored(view, self.tensors[name].dtype)
        return given

    def _adopt(self, segment: Segment, given: Mapping[str, torch.Tensor]) -> dict[str, str]:
        found, place = clusters(self.tensors), place_of(segment)
        leaving = [
            each
            for each in found
            if given.keys() & each.tensors or (each.device != place and each.has_any(self._own))
        ]
        departure = Departure(leaving, self.objects)
        for cluster in leaving:
            if views := {name: given[name] for name in cluster.tensors if name in given}:
                _stored.adopt(cluster, views)
            else:
                cluster.copy_out(place)
        return departure.left_behind()
