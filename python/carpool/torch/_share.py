"""One copy of a PyTorch module for all the processes that run it.

What is shared is the built module, not its checkpoint: so tied weights, buffers that are never
saved, and weights that were fused or converted at load are all shared too. The segment holds the
tensors, and a pickle of everything else in the module if that is shown to give the module back."""

import contextlib
import hashlib
import json
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch

from carpool import _arrays, _native, _segments
from carpool._groups import Group
from carpool._publish import Contents
from carpool._segments import Segment
from carpool.torch import _pickling, _stored, _surroundings
from carpool.torch._built import Built, keep_growing_private
from carpool.torch._objects import is_a, printable
from carpool.torch._private import describe_private
from carpool.torch._tensors import (
    place_of,
    return_freed_memory,
    unhooked,
    warn_left_behind,
)

Module = TypeVar("Module", bound=torch.nn.Module)

_LOADED = "path:"  # begins the key that carpool.load gives a segment
# Names in the metadata.
_FORMAT = "carpool.torch"  # "1": the table has the module's tensors by name
_PACKAGES = "carpool.torch.packages"  # the versions that the pickle was made with
_CHANGES = "carpool.torch.changes"  # what build() did to its process
_DIGEST = "carpool.torch.sha256"  # of the pickle, since whoever can read a card can write it
_REFUSAL = "carpool.torch.refusal"  # why there is no pickle
_LEFT_BEHIND = "carpool.torch.left"  # what came apart from the builder's tensors
_CARDS = "carpool.torch.cards"  # where build() left the module, if that was on accelerators
# Names in the table.
_PICKLE = "~pickle"
_FIRST_PICKLE = "~module"  # as Carpool 0.1.0 made it


def _package_versions(names: Iterable[str]) -> dict[str, str]:
    return {name: str(getattr(sys.modules.get(name), "__version__", "")) for name in names}


def _private_view(handle: _native.Handle) -> Segment:
    """On a card, nothing can be copied on write."""
    plain = Segment(handle, "r")
    return (
        Segment(handle, "copy_on_write", scratch=True)
        if _arrays.is_on_host(plain.device)
        else plain
    )


def _check_origin(segment: Segment, key: str | None) -> None:
    """A pickle can run code."""
    if not segment.trusted:
        raise ValueError("it was pickled by another user, or through another socket")
    if segment.writable:
        raise ValueError("it is writable, so others could change its pickle")
    if segment.key != key and (segment.key or "").startswith(_LOADED):
        raise ValueError("it was loaded from a file, and a file's pickle is not run")


def _read_pickle(segment: Segment) -> bytearray:
    entries, metadata = segment.tensors(), segment.metadata
    entry = entries.get(_PICKLE) or entries.get(_FIRST_PICKLE)
    if entry is None:
        raise ValueError(metadata.get(_REFUSAL, "it cannot be pickled"))
    pickled = segment.read(entry.offset, entry.size)
    is_sealed = _arrays.is_on_host(segment.device)
    if not is_sealed and hashlib.sha256(pickled).hexdigest() != metadata.get(_DIGEST):
        raise ValueError("its pickle may have been changed, since a card's memory is not sealed")
    return pickled


def _unpickle(segment: Segment, key: str | None) -> torch.nn.Module:
    """Raises if this process cannot, or should not, trust the pickle."""
    if _FORMAT not in segment.metadata:
        raise ValueError(f"version {segment.version} holds only weights")
    pickled = _read_pickle(segment)
    _check_origin(segment, key)
    with unhooked():
        views = _stored.views_of(segment)
    module = _pickling.load(pickled, views)
    theirs = json.loads(segment.metadata[_PACKAGES])
    if _package_versions(theirs) != theirs:
        raise ValueError(f"it was pickled with other versions: {theirs}")
    if missing := _surroundings.first_missing(json.loads(segment.metadata.get(_CHANGES, "[]"))):
        raise ValueError(f"the builder has changed {missing}, and this process has not")
    return cast(torch.nn.Module, module)


class _Sharing:
    """One call of share(), which builds at most once."""

    def __init__(self, name: str, build: Callable[[], torch.nn.Module], key: str | None) -> None:
        self._name, self._build, self._key = name, build, key
        self._built: Built | None = None
        self._contents: tuple[dict[str, object], dict[str, str]] | None = None
        self.left_behind: dict[str, str] = {}

    def _prepare(self) -> tuple[dict[str, object], dict[str, str]]:
        """Builds. Gives the table's entries for the pickle, and the metadata."""
        before = _surroundings.Snapshot()
        built = self._built = Built(self._build)
        parts = [each for _, each in built.objects if is_a(each, torch.nn.Module | torch.Tensor)]
        packages = {type(each).__module__.partition(".")[0] for each in parts}
        metadata = {_FORMAT: "1", _PACKAGES: json.dumps(_package_versions(sorted(packages)))}
        metadata |= {_CARDS: ", ".join(built.cards())} if built.cards() else {}
        changes, tensors = before.changes(built.objects), dict(built.tensors)
        del before
        try:
            pickled = _pickling.dump(built.module, built.objects, tensors)
        except ValueError as error:
            words = f"each process must build {self._name!r} before sharing it"
            warnings.warn(f"{words}: {error}", stacklevel=4)
            return {}, metadata | {_REFUSAL: printable(str(error)[:1000])}
        built.tensors = tensors
        digest = hashlib.sha256(pickled).hexdigest()
        return {_PICKLE: pickled}, metadata | {_CHANGES: json.dumps(changes), _DIGEST: digest}

    def _store(
        self, draft: _native.Handle, entries: dict[str, object], metadata: dict[str, str]
    ) -> None:
        assert self._built
        contents = Contents(self._built.table() | entries)
        try:
            _native.segment_reserve(draft, contents.size)
            contents.fill(draft, metadata)
            _native.segment_publish(draft, False)
        except FileExistsError:
            raise _OvertakenError from None

    def publish(self, draft: _native.Handle) -> torch.nn.Module:
        """Raises _OvertakenError if the name was published meanwhile."""
        entries, metadata = self._contents = self._contents or self._prepare()
        assert self._built
        metadata = metadata | {_LEFT_BEHIND: json.dumps(self._built.pointers())}
        try:
            self._store(draft, entries, metadata)
        except MemoryError as error:
            error.__traceback__ = None  # which refers to the tensors' memory
            with self._built.off_the_card(Segment(draft, "r").device) as has_left:
                if not has_left:
                    raise
                self._store(draft, entries, metadata)
        self.left_behind = self._built.point_at_own(_private_view(draft))
        return self._built.module

    def attach(self, handle: _native.Handle, newer: Callable[[int], Any]) -> torch.nn.Module:
        segment = _private_view(handle)
        if segment.metadata.get(_FORMAT, "1") != "1":
            raise FileExistsError(f"the segment {self._name!r} was made by a newer Carpool")
        try:
            if self._built:
                raise ValueError("it was published while this process built it")
            module = _unpickle(segment, self._key)
            self.left_behind = json.loads(segment.metadata.get(_LEFT_BEHIND, "{}"))
            return module
        except Exception as error:  # a pickle can raise anything
            reason = str(error)
        warnings.warn(f"building {self._name!r} before sharing it: {reason}", stacklevel=3)
        built = self._built or Built(self._build)
        with contextlib.suppress(FileNotFoundError):
            segment = _private_view(newer(segment.version))
        self._point_at(built, segment)
        return built.module

    def _point_at(self, built: Built, segment: Segment) -> None:
        is_module = _FORMAT in segment.metadata
        try:
            point = built.point_at_module if is_module else built.point_at_state_dict
            self.left_behind = point(segment)
        except ValueError as error:
            if is_module:
                raise ValueError(
                    f"the segment {self._name!r} holds another module: {error}"
                ) from None
            raise FileExistsError(
                f"the segment {self._name!r} was not made by carpool.torch.share, and is not the "
                f"module's state dict: {error}"
            ) from None


class _OvertakenError(Exception):
    pass


class _Default(str):
    """Equal to the usual value, and tells that the caller gave none."""


_HOST = _Default("host")


def share(
    name: str,
    build: Callable[[], Module],
    device: object = _HOST,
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

    def newer(version: int) -> _native.Handle:
        options = _segments.options(device=device, key=key, newer_than=version, group=group)
        return _native.segment_open(name, options, False)

    sharing, module = _Sharing(name, build, key), None
    while module is None:
        handle = _native.segment_open(name, chosen, True)
        try:
            is_draft = Segment(handle, "r").version == 0
            module = sharing.publish(handle) if is_draft else sharing.attach(handle, newer)
        except _OvertakenError:
            _native.segment_abandon(handle)
        except BaseException:
            _native.segment_abandon(handle)  # a traceback must not keep the others waiting
            raise
    keep_growing_private(module, place_of(Segment(handle, "r")))
    if device is _HOST and (cards := Segment(handle, "r").metadata.get(_CARDS)):
        words = f"{name!r} was built on {cards}, and is now on the CPU"
        warnings.warn(f"{words}; to share it on a GPU, pass device=", stacklevel=2)
    warn_left_behind(sharing.left_behind, stacklevel=2)
    del sharing
    words = f"of {name!r} stay private to this process"
    if private := describe_private(module, words, "it is not in the segment"):
        warnings.warn(private, stacklevel=2)
    return_freed_memory()
    return cast(Module, module)
