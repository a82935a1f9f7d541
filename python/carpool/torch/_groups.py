"""Moving a module into a group."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from carpool import _arrays, _groups, _native
from carpool._arguments import device_name
from carpool._groups import Group
from carpool._memory import Buffer, OnSleep
from carpool.torch import _growing
from carpool.torch._objects import all_tensors, is_a, reachable
from carpool.torch._private import describe_private
from carpool.torch._tensors import (
    Cluster,
    Departure,
    clusters,
    off_the_card,
    place_of,
    return_freed_memory,
    storage_in,
    unhooked,
    warn_left_behind,
    why_opaque,
    without_large_bases,
)

Module = TypeVar("Module", bound=torch.nn.Module)

_ALIGNMENT = 512  # as PyTorch's own allocator gives on a card
# A rival can wake into a buffer's room only once all of that is saved. So a module that is saved at
# each sleep gets several, and the two directions of a swap overlap.
_MOST_PARTS = 16
_SMALLEST_PART = 256 << 20


def _own_arrays(module: torch.nn.Module) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """The module's own tensors with wrappers replaced by what is in them, and the wrappers."""
    for name, part in module.named_modules():
        if isinstance(vars(part).get("_packed_params"), torch.ScriptObject):
            raise ValueError(f"cannot move {name}: its weights are quantised and packed")
    arrays: dict[str, torch.Tensor] = {}
    wrappers = {}
    for name, tensor in all_tensors(module, []).items():
        parts = {name: tensor}
        if why_opaque(tensor) and type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            inner = {f"{name}.{k}": v for k, v in reachable(tensor) if is_a(v, torch.Tensor)}
            inner = {k: v for k, v in inner.items() if not why_opaque(v)}
            parts = without_large_bases(inner) or parts
            wrappers[name] = tensor
        for part_name, each in parts.items():
            if reason := why_opaque(each):
                raise ValueError(f"cannot move {part_name}: {reason}")
        arrays |= parts
    return arrays, wrappers


def _one_device(found: Sequence[Cluster]) -> torch.device:
    places = {each.device for each in found if each.size} or {torch.device("cpu")}
    if len(places) > 1:
        raise ValueError(f"the module is on {sorted(map(str, places))}; name one device")
    return places.pop()


def _room_for(cluster: Cluster) -> int:
    return -(-(cluster.lead() + cluster.size) // _ALIGNMENT) * _ALIGNMENT


def _parts(found: Sequence[Cluster]) -> list[Sequence[Cluster]]:
    least = max(sum(map(_room_for, found)) // _MOST_PARTS, _SMALLEST_PART)
    parts: list[Sequence[Cluster]] = []
    start = size = 0
    for end, cluster in enumerate(found, 1):
        size += _room_for(cluster)
        if size >= least or end == len(found):
            parts, start, size = [*parts, found[start:end]], end, 0
    return parts or [found]


def _fill(buffer: Buffer, part: Sequence[Cluster]) -> list[int]:
    offsets = [0, *itertools.accumulate(map(_room_for, part))][:-1]
    for cluster, offset in zip(part, offsets, strict=True):
        _arrays.copy_into(buffer._part(offset + cluster.lead(), cluster.size), cluster.as_bytes())
    return offsets


def _move_parts(
    parts: list[Sequence[Cluster]],
    allocate: Callable[[int], Buffer],
    owner: str,
    check: Callable[[torch.device], None],
) -> torch.device:
    with contextlib.ExitStack() as stack:
        buffers = [stack.enter_context(allocate(sum(map(_room_for, each)))) for each in parts]
        check(place := place_of(buffers[0]))
        filled = [_fill(buffer, part) for buffer, part in zip(buffers, parts, strict=True)]
        for buffer, part, offsets in zip(buffers, parts, filled, strict=True):
            for cluster, offset in zip(part, offsets, strict=True):
                if cluster.size:
                    lead = cluster.lead()
                    storage = storage_in(buffer, offset, lead + cluster.size, owner)
                    cluster.point_at(cluster.views_on(storage, lead))
                else:
                    cluster.copy_out(place)
    return place


def move_clusters(
    found: Sequence[Cluster],
    group: Group,
    device: object,
    tag: str | None,
    on_sleep: OnSleep,
    check: Callable[[torch.device], None] = lambda place: None,
) -> torch.device:
    """Gives PyTorch's name for the device, which `check` may refuse before anything has moved."""

    def allocate(size: int) -> Buffer:
        return group.alloc(size, device, tag=tag, on_sleep=on_sleep)

    def move_all() -> torch.device:
        owner, name = f"a module of {group!r}", device_name(device) or "host"
        is_saved_over_a_bus = on_sleep == "save" and name.startswith(("cuda", "hip", "ascend"))
        if is_saved_over_a_bus and len(parts := _parts(found)) > 1:
            # In one piece it needs less, and can wait for a rival that is also half-way.
            with contextlib.suppress(MemoryError):
                return _move_parts(parts, allocate, owner, check)
        return _move_parts([found], allocate, owner, check)

    try:
        return move_all()
    except MemoryError:
        if not any(each.is_on(device) for each in found):
            raise
    with off_the_card(found, device):
        return move_all()


def _move(
    module: torch.nn.Module, group: Group, device: object, tag: str | None, on_sleep: OnSleep
) -> dict[str, str]:
    """Gives what is left behind, as Departure does."""
    (own, wrappers), objects = _own_arrays(module), list(reachable(module))
    others = {k: v for k, v in all_tensors(module, objects).items() if not why_opaque(v)}
    storages, growing = (
        {each.untyped_storage()._cdata for each in own.values()},
        _growing.growing(module),
    )
    # What a hook or a helper holds apart from these may be in use outside the group's turns.
    ids = {
        id(each) for each in (others | own).values() if each.untyped_storage()._cdata in storages
    }
    found = [each for each in clusters(without_large_bases(others | own)) if each.has_any(ids)]
    if any(_native.memory_is_in_other_group(each.start, group._handle) for each in found):
        warnings.warn(
            f"tensors are moving from another group to {group!r}; a module that shares them now "
            "needs that group's turn too",
            stacklevel=3,
        )

    def check(place: torch.device) -> None:
        for name, wrapper in wrappers.items():
            if wrapper.device != place:
                raise ValueError(f"cannot move {name} to {place}: it wraps other tensors")

    departure = Departure(found, objects)
    moving = [each for each in found if not each.has_any(growing)]
    device = _one_device(found) if device is None else device
    place = move_clusters(moving, group, device, tag, on_sleep, check)
    for cluster in found:
        if cluster.has_any(growing):
            cluster.copy_out(place)
    for tensor in own.values():
        if tensor.is_leaf and tensor.grad is not None:
            tensor.grad.data = tensor.grad.data.to(place)
    return departure.left_behind()


def move(
    module: Module,
    group: Group | None = None,
    device: object = None,
    *,
    tag: str | None = "weights",
    on_sleep: OnSleep = "save",
) -> Module:
    """Moves a module's tensors into the group, on `device` or else where they are.
    The tensors stay the same objects, with their ties and views. If it raises, none has moved.
    A warning names any that stay outside the group."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not a {type(module).__name__}")
    group = _groups.or_default(group)
    with unhooked():
        left_behind = _move(module, group, device, tag, on_sleep)
    return_freed_memory()
    warn_left_behind(left_behind, stacklevel=2)
    reason = "it is not a parameter, a buffer or an attribute"
    if outside := describe_private(module, f"of the module stay outside {group!r}", reason):
        warnings.warn(outside, stacklevel=2)
    return module
