"""Accelerator and host memory that processes share, take turns with, and move between them."""

import importlib as _importlib
import typing as _typing

from carpool import _groups, _native
from carpool._elastic import ElasticBuffer
from carpool._engines import Notification, TransferEngine
from carpool._errors import DeadlineExceeded
from carpool._groups import Group, Turn
from carpool._jobs import set_job
from carpool._log import set_log
from carpool._memory import Buffer, DeviceInfo, devices
from carpool._peers import Peer
from carpool._publish import publish
from carpool._regions import Blocks, Region, RemoteRegion
from carpool._requests import Atomic, Request
from carpool._segments import Segment, SegmentInfo, Tensor, create, load, remove, segments
from carpool._segments import open as open

__version__ = _native.version

alloc = _groups.default.alloc
elastic = _groups.default.elastic
sleep = _groups.default.sleep
wake = _groups.default.wake
turn = _groups.default.turn

# Leaves out open(), so that a star import does not hide the built-in.
__all__ = [
    "Atomic",
    "Blocks",
    "Buffer",
    "DeadlineExceeded",
    "DeviceInfo",
    "ElasticBuffer",
    "Group",
    "Notification",
    "Peer",
    "Region",
    "RemoteRegion",
    "Request",
    "Segment",
    "SegmentInfo",
    "Tensor",
    "TransferEngine",
    "Turn",
    "alloc",
    "create",
    "devices",
    "elastic",
    "load",
    "publish",
    "remove",
    "segments",
    "set_job",
    "set_log",
    "sleep",
    "turn",
    "wake",
]

if _typing.TYPE_CHECKING:
    from carpool import torch as torch
else:

    def __getattr__(name: str) -> object:
        if name == "torch":  # PyTorch is optional, and slow to import
            return _importlib.import_module("carpool.torch")
        raise AttributeError(f"module 'carpool' has no attribute {name!r}")
