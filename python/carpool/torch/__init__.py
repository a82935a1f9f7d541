"""Carpool for PyTorch modules."""

from carpool.torch._groups import move
from carpool.torch._pool import MemPool
from carpool.torch._private import private_bytes
from carpool.torch._share import share

__all__ = ["MemPool", "move", "private_bytes", "share"]
