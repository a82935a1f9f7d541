"""One copy of a PyTorch module for all the processes that run it.

What is shared is the built module, not its checkpoint: so tied weights, buffers that are never
saved, and weights that were fused or converted at load are all shared too. The segment holds the
tensors, and a pickle of everything else in the module."""

import copy
import io
import json
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch.utils.dlpack import from_dlpack

from carpool import _arrays, _native, _segments
from carpool._groups import Group
from carpool._publish import Contents
from carpool._segments import Segment
from carpool.torch._tensors import is_plain, measure_private, named_tensors, return_freed_memory

Module = TypeVar("Module", bound=torch.nn.Module)

_FORMAT = "carpool.torch"  # a metadata name; its value is the format's version
_PACKAGES = "carpool.torch.packages"  # the versions that the pickle was made with
_PICKLE = "~module"


def _package_versions(names: Iterator[str]) -> dict[str, str]:
    return {name: str(getattr(sys.modules.get(name), "__version__", "")) for name in names}


class _Pickler(pickle.Pickler):
    """Leaves plain tensors out, and adds any that have no name yet to `tensors`."""

    def __init__(self, file: io.BytesIO, tensors: dict[str, torch.Tensor]) -> None:
        super().__init__(file, protocol=5)
        self._tensors = tensors
        self._names = {id(tensor): name for name, tensor in tensors.items()}

    def persistent_id(self, value: Any) -> object:
        if not is_plain(value):
            return None
        name = self._names.setdefault(id(value), f"~{len(self._tensors)}")
        self._tensors[name] = value
        return name, type(value), value.requires_grad, vars(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, segment: Segment) -> None:
        self._stored = segment.tensors()
        self._made: dict[str, torch.Tensor] = {}
        pickled = self._stored[_PICKLE]
        super().__init__(io.BytesIO(segment.read(pickled.offset, pickled.size)))

    def persistent_load(self, fields: Any) -> torch.Tensor:
        name, kind, requires_grad, attributes = fields
        if name not in self._made:
            tensor = from_dlpack(self._stored[name])
            if kind is torch.nn.Parameter:
                tensor = torch.nn.Parameter(tensor, requires_grad=False)
            vars(tensor).update(attributes)
            self._made[name] = tensor.requires_grad_(requires_grad)
        return self._made[name]


def _private_view(handle: _native.Handle) -> Segment:
    """On a card, nothing can be copied on write."""
    plain = Segment(handle, "r")
    return (
        Segment(handle, "copy_on_write", scratch=True)
        if _arrays.is_on_host(plain.device)
        else plain
    )


def _build(build: Callable[[], Module]) -> tuple[Module, dict[str, torch.Tensor]]:
    module = build()
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"build() must return a torch.nn.Module, not a {type(module).__name__}")
    return module, {name: tensor for name, tensor in named_tensors(module) if is_plain(tensor)}


def _point_at(segment: Segment, tensors: dict[str, torch.Tensor]) -> None:
    """Swaps each tensor's memory for the segment's, keeping the objects and so their ties."""
    stored = segment.tensors()
    for name, tensor in tensors.items():
        with torch.inference_mode(tensor.is_inference()):
            shared = from_dlpack(stored[name]) if name in stored else None
            if shared is None or (shared.shape, shared.dtype) != (tensor.shape, tensor.dtype):
                raise ValueError(
                    f"the segment {segment.name!r} holds another module: {name} does not match"
                )
            tensor.data = shared
    return_freed_memory()


def _publish(draft: _native.Handle, build: Callable[[], Module]) -> Module:
    module, tensors = _build(build)
    found, file = dict(tensors), io.BytesIO()
    try:
        _Pickler(file, found).dump(module)
        contents = Contents({**found, _PICKLE: file.getbuffer()})
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        warnings.warn(
            f"the module cannot be pickled, so each process must build it before sharing: {error}",
            stacklevel=3,
        )
        found, contents = tensors, Contents(tensors)
    packages = (type(part).__module__.partition(".")[0] for part in module.modules())
    _native.segment_reserve(draft, contents.size)
    contents.fill(draft, {_FORMAT: "1", _PACKAGES: json.dumps(_package_versions(packages))})
    _native.segment_publish(draft, False)
    del contents
    _point_at(_private_view(draft), found)
    return module


def _register_classes(module: torch.nn.Module) -> None:
    """Unpickling runs no constructor. That of a transformers model also registers its class,
    without which it gives no hidden states or attentions; so it is run on a spare object."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    for part in module.modules():
        if base and isinstance(part, base):
            base.__init__(object.__new__(type(part)), copy.deepcopy(part.config))


def _unpickle(segment: Segment) -> object:
    """Raises if this process cannot, or should not, trust the pickle."""
    if _PICKLE not in segment.tensors():
        raise ValueError("it cannot be pickled")
    if segment.owner not in (0, os.geteuid()):
        raise ValueError("it was pickled by another user")
    theirs = json.loads(segment.metadata[_PACKAGES])
    module = _Unpickler(segment).load()
    if _package_versions(iter(theirs)) != theirs:
        raise ValueError(f"it was pickled with other versions: {theirs}")
    _register_classes(module)
    return module


def _attach(segment: Segment, build: Callable[[], Module]) -> Module:
    if segment.metadata.get(_FORMAT) != "1":
        raise FileExistsError(f"the segment {segment.name!r} was not made by carpool.torch.share")
    try:
        return cast(Module, _unpickle(segment))
    except Exception as error:  # a pickle can raise anything
        warnings.warn(f"building {segment.name!r} before sharing it: {error}", stacklevel=3)
    module, tensors = _build(build)
    _point_at(segment, tensors)
    return module


def share(
    name: str,
    build: Callable[[], Module],
    device: object = "host",
    *,
    timeout: float | None = None,
    replace: bool = False,
    key: str | None = None,
    mode: int = 0o600,
    group: Group | None = None,
) -> Module:
    """Gives the module that `build` returns, with its tensors in the segment `name`.

    The first caller builds. The others wait, for up to `timeout`, and attach without calling
    `build`. On the host, writes to the tensors stay private to the caller; on a card they are
    faults. A warning says if any bytes could not be shared, or if this process had to build too."""
    if isinstance(build, torch.nn.Module):
        raise TypeError(
            "pass a function that builds the module, so that only one process need run it"
        )
    chosen = _segments.options(
        device=device, key=key, timeout=timeout, mode=mode, replace=replace, group=group
    )
    handle = _native.segment_open(name, chosen, True)
    try:
        is_draft = Segment(handle, "r").version == 0
        module = _publish(handle, build) if is_draft else _attach(_private_view(handle), build)
    except BaseException:
        _native.segment_abandon(handle)  # a traceback must not keep the others waiting
        raise
    left = measure_private(module, "maps")
    if left:
        warnings.warn(f"{left} bytes of {name!r} stay private to this process", stacklevel=2)
    return module
