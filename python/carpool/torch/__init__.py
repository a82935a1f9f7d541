"""Carpool for PyTorch modules."""

from carpool.torch._groups import MemPool, move
from carpool.torch._share import share
from carpool.torch._tensors import private_bytes

__all__ = ["MemPool", "move", "private_bytes", "share"]
