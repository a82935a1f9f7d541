"""Starts OpenSHMEM from torch.distributed:  torchrun --nproc-per-node=2 torchrun.py"""

import ctypes
from pathlib import Path

import torch.distributed as distributed

import carpool

shmem = ctypes.CDLL(str(Path(carpool.__file__).parent / "lib" / "libcarpool-shmem.so.1"))
shmem.shmem_calloc.restype = ctypes.POINTER(ctypes.c_int)

distributed.init_process_group("gloo")
rank, size = distributed.get_rank(), distributed.get_world_size()
made = ctypes.create_string_buffer(256)
if rank == 0 and shmem.shmemx_get_uniqueid(made):
    raise SystemExit(1)
shared = [made.raw]
distributed.broadcast_object_list(shared)
if shmem.shmemx_init_uniqueid(shared[0], rank, size):
    raise SystemExit(1)

counter = shmem.shmem_calloc(ctypes.c_size_t(1), ctypes.c_size_t(4))
shmem.shmem_int_atomic_inc(counter, 0)
shmem.shmem_barrier_all()
if rank == 0:
    print(f"{size} PEs have counted to {counter[0]}")
shmem.shmem_finalize()
distributed.destroy_process_group()
