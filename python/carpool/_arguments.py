"""Checks and conversions of arguments, and the life of a handle."""

import operator
import re
import sys
from typing import Self, SupportsIndex

from carpool import _captures, _native

FOREVER = -1.0
LEAST_BARE_SIZE = 1024  # a smaller number without a unit is not meant as bytes


def seconds(value: float | None, what: str = "timeout") -> float:
    if value is None:
        return FOREVER
    if not hasattr(value, "__float__"):
        raise TypeError(f"the {what} must be None or a number of seconds, not {value!r}")
    if not value >= 0:
        raise ValueError(f"the {what} must be None or a number of seconds, not {value!r}")
    return float(value)


def nonzero_seconds(value: float | None, what: str) -> float:
    """For the options in which the C API takes 0 to mean its default."""
    return seconds(value, what) or 1e-9


def integer(value: SupportsIndex, what: str, least: int, most: int) -> int:
    number = operator.index(value)
    if not least <= number <= most:
        raise ValueError(f"the {what} must be from {least} to {most}, not {number}")
    return number


def natural(value: SupportsIndex, what: str, limit: int = 2**63 - 1) -> int:
    return integer(value, what, 0, limit)


def size_in_bytes(value: object) -> int:
    """From a size as people type it. The error's text follows the setting's name."""
    text = str(value).strip().lower()
    match = re.fullmatch(r"((?:[0-9]{0,15}\.)?[0-9]{1,15})\s*(?:([kmgt])i?)?b?", text)
    size = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if size < 1:
        raise ValueError(f"must be a size such as 32M, not {value!r}")
    if size < LEAST_BARE_SIZE and text[-1].isdigit():
        raise ValueError(f"needs a unit, as in {text}M: {value!r} alone would be bytes")
    return size


def device_name(device: object) -> str | None:
    """PyTorch has its own names for AMD's and Ascend's cards, and a current device."""
    if device is None:
        return None
    name, torch = str(device), sys.modules.get("torch")
    if name == "host":
        return name
    _captures.watch()
    word = name.strip().lower()
    kind, colon, ordinal = word.partition(":")
    if kind == "npu":
        return f"ascend{colon}{ordinal}"
    if kind != "cuda" or not hasattr(torch, "cuda") or torch is None:
        return word
    if not colon:
        ordinal = str(torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
    return f"{'hip' if torch.version.hip else 'cuda'}:{ordinal}"


class Closeable:
    """Closing drops this object's reference to its handle. Calls in progress and arrays have their
    own, so nothing is freed under them."""

    _handle: _native.Handle | None

    def _open_handle(self) -> _native.Handle:
        handle = self._handle
        if handle is None:
            raise ValueError(f"the {type(self).__name__} is closed")
        return handle

    def close(self) -> None:
        self._handle = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
