"""The plug-in's settings, which are environment variables."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self, TypeVar

from carpool._arguments import integer, seconds, size_in_bytes
from carpool._jobs import PRIORITIES

Value = TypeVar("Value")


def _read(
    environment: Mapping[str, str], name: str, parse: Callable[[str], Value], expected: str
) -> Value | None:
    text = environment.get(name, "").strip()
    try:
        return parse(text.lower()) if text else None
    except (KeyError, ValueError):
        raise ValueError(f"{name} must be {expected}, not {text!r}") from None


def _priority(text: str) -> int:
    number = PRIORITIES[text] if text in PRIORITIES else int(text)
    return integer(number, "priority", -(2**31), 2**31 - 1)


def _size(text: str) -> int:
    return 0 if text == "0" else size_in_bytes(text)


def is_switched_on() -> bool:
    return bool(_read(os.environ, "CARPOOL_VLLM", {"0": False, "1": True}.__getitem__, "0 or 1"))


@dataclass(frozen=True)
class Settings:
    priority: int = 0
    time_slice: float | None = None  # None follows the cost of a swap
    private_weights: bool = False
    name: str | None = None  # of the weights; None is the model's own
    elastic_cache: bool | None = None  # None follows the model and its options
    cache_minimum: int = 0

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Self:
        """Raises ValueError, naming the variable, for a value that is not understood."""
        priority = _read(
            environment, "CARPOOL_VLLM_PRIORITY", _priority, "a whole number, high, normal or low"
        )
        time_slice = _read(
            environment,
            "CARPOOL_VLLM_SLICE",
            lambda text: seconds(float(text)),
            "a number of seconds, or inf",
        )
        is_private = {"shared": False, "private": True}.__getitem__
        private = _read(environment, "CARPOOL_VLLM_WEIGHTS", is_private, "shared or private")
        name = environment.get("CARPOOL_VLLM_NAME", "").strip()
        is_elastic = {"fixed": False, "elastic": True}.__getitem__
        elastic = _read(environment, "CARPOOL_VLLM_CACHE", is_elastic, "elastic or fixed")
        minimum = _read(environment, "CARPOOL_VLLM_MINIMUM", _size, "a size such as 2G")
        return cls(priority or 0, time_slice, bool(private), name or None, elastic, minimum or 0)
