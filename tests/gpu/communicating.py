"""Runs the CUDA programs that communicate from kernels. Kernels of two PEs run at once only on two
cards that share atomics, or under MPS, which this does not start. Otherwise one PE's kernel
faces the other's host."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import torch

import carpool


def cards_share_atomics():
    driver, native = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    return (
        not (driver.cuInit(0) or driver.cuDeviceGetP2PAttribute(ctypes.byref(native), 3, 0, 1))
        and native.value
    )


bundle = Path(sys.argv[1])
libraries = [Path(carpool.__file__).parent / "lib", bundle / "lib"]
libraries += Path(torch.__file__).parents[1].glob("nvidia/nvshmem/lib")
os.environ["LD_LIBRARY_PATH"] = ":".join(
    [*map(str, libraries), os.environ.get("LD_LIBRARY_PATH", "")]
)
has_mps = (
    torch.cuda.device_count() == 1
    and Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists()
)
apart = [] if has_mps or cards_share_atomics() else ["host"]
print("A kernel faces a host" if apart else "Kernels face kernels", flush=True)


def run(pes, program, *arguments, **environment):
    print(f"== {program} on {pes} PEs {environment or ''}", flush=True)
    command = [bundle / "bin/carpool-oshrun", "-np", str(pes), bundle / "bin" / program, *arguments]
    return subprocess.run(["timeout", "20", *command], env={**os.environ, **environment}).returncode


failures = [
    run(1, "gpu"),
    run(1, "gpu", CARPOOL_SHMEM_PROXY="always"),
    run(2, "gpu", *apart),
    run(2, "kernel_speed", *apart),
    run(2, "kernel_speed", "host", CARPOOL_TRANSPORT="tcp"),
]
if not apart and (bundle / "bin/kernel_speed_nvshmem").exists():
    run(2, "kernel_speed_nvshmem")  # its failure is not ours
sys.exit(any(failures))
