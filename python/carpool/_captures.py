"""Tells the library while PyTorch captures a CUDA graph. Closing memory waits for the device, which
would break the capture, and the garbage collector closes at any moment. Nothing here imports
PyTorch."""

import sys
from typing import Any

from carpool import _native

_is_watching = False


def _note(stream: Any, is_capturing: bool) -> None:
    kind = "hip" if sys.modules["torch"].version.hip else "cuda"
    _native.memory_note_capture(f"{kind}:{stream.device.index}", is_capturing * stream.cuda_stream)


def watch() -> None:
    """Call it wherever memory on a GPU may be made or handed out, since PyTorch may just have been
    imported."""
    global _is_watching
    graphs: Any = None if _is_watching else sys.modules.get("torch.cuda.graphs")
    if hasattr(graphs, "register_graph_capture_end_hook"):
        _is_watching, current = True, graphs.torch.cuda.current_stream
        graphs.register_graph_capture_start_hook(lambda graph: _note(current(), True))
        graphs.register_graph_capture_end_hook(lambda graph: _note(current(), False))
