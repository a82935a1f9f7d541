"""Named memory that outlives processes, and one-sided transfers between them."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from carpool import _native
from carpool._errors import DeadlineExceeded
from carpool._memory import Buffer, DeviceInfo, alloc, devices
from carpool._publish import publish
from carpool._regions import Blocks, Region, RemoteRegion
from carpool._segments import Segment, SegmentInfo, Tensor, create, load, remove, segments
from carpool._segments import open as open
from carpool._transfer import Notification, Peer, Request, TransferEngine

__version__ = _native.version

# Leaves out open(), so that a star import does not hide the built-in.
__all__ = [
    "Blocks",
    "Buffer",
    "DeadlineExceeded",
    "DeviceInfo",
    "Notification",
    "Peer",
    "Region",
    "RemoteRegion",
    "Request",
    "Segment",
    "SegmentInfo",
    "Tensor",
    "TransferEngine",
    "alloc",
    "create",
    "devices",
    "load",
    "publish",
    "remove",
    "segments",
]

if TYPE_CHECKING:
    from carpool import torch as torch
else:

    def __getattr__(name: str) -> ModuleType:
        if name == "torch":  # PyTorch is optional, and slow to import
            return importlib.import_module("carpool.torch")
        raise AttributeError(f"module 'carpool' has no attribute {name!r}")
