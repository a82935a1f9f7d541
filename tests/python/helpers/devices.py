"""The devices that the conformance suite runs over, and work that a program would queue on them."""

import ctypes
import functools
import inspect
import os
import sys
from pathlib import Path

import carpool
from support import MIB

DOUBLED = ("cuda", "hip", "ascend")
KINDS = ("host", "opencl", *DOUBLED)
LIBRARIES = {"cuda": "libcuda.so.1", "hip": "libamdhip64.so", "ascend": "libascendcl.so"}
POOL = 64 * MIB


class Device(str):
    """Its name. The test's daemon has a pool of POOL bytes on it."""

    @property
    def kind(self):
        return self.partition(":")[0]

    @property
    def is_card(self):
        return self.kind in DOUBLED

    @property
    def is_double(self):
        return self.is_card and "CARPOOL_DOUBLE_FOLDER" in os.environ

    @property
    def pools(self):
        return "--pool", "host=1G", "--pool", f"{self}={POOL}"

    def driver(self):
        return ctypes.CDLL(LIBRARIES[self.kind])

    def objects(self):
        """The handles, reservations and pins that this process has in a double."""
        return self.driver().double_objects() if self.is_double else 0

    def calls(self):
        """How many this process has made to a double, but for those that clean up."""
        return self.driver().double_calls() if self.is_double else 0


def set_fuse(calls):
    """Makes the double fail the n-th call from now, in any process. Gives what was left before."""
    with Path(os.environ["CARPOOL_DOUBLE_FOLDER"], "fuse").open("r+b") as file:
        left = int.from_bytes(file.read(8), sys.byteorder)
        file.seek(0)
        file.write(calls.to_bytes(8, sys.byteorder))
    return left


def call(library, name, *arguments):
    """Passes each integer as 64 bits."""
    wide = [ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments]
    result = getattr(library, name)(*wide)
    assert result == 0, f"{name} gave {result}"


def enter(device):
    """Makes the device current, as a program would. Gives its driver."""
    driver, ordinal = device.driver(), int(device.partition(":")[2])
    if device.kind == "cuda":
        handle, context = ctypes.c_int(), ctypes.c_void_p()
        call(driver, "cuInit", 0)
        call(driver, "cuDeviceGet", ctypes.byref(handle), ordinal)
        call(driver, "cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
        call(driver, "cuCtxGetCurrent", ctypes.byref(previous := ctypes.c_void_p()))
        if previous:
            call(driver, "cuCtxPopCurrent_v2", ctypes.byref(previous))
        call(driver, "cuCtxPushCurrent_v2", context)
    elif device.kind == "hip":
        call(driver, "hipSetDevice", ordinal)
    else:
        driver.aclInit(None)
        call(driver, "aclrtSetDevice", ordinal)
    return driver


def free_on_card(device, driver=None):
    """With a driver, on whichever device is current."""
    driver, free, total = driver or enter(device), ctypes.c_size_t(), ctypes.c_size_t()
    name, first = {
        "cuda": ("cuMemGetInfo_v2", ()),
        "hip": ("hipMemGetInfo", ()),
        "ascend": ("aclrtGetMemInfo", (1,)),
    }[device.kind]
    call(driver, name, *first, ctypes.byref(free), ctypes.byref(total))
    return free.value


class Ordinary:
    """Memory from the vendor's own allocator, as an array of bytes. It is never freed."""

    def __init__(self, device, size, address=None):
        self.device, self.size, self.address = device, size, address
        if address is None:
            name = {"cuda": "cuMemAlloc_v2", "hip": "hipMalloc", "ascend": "aclrtMalloc"}[
                device.kind
            ]
            call(enter(device), name, ctypes.byref(pointer := ctypes.c_void_p()), size, 0)
            self.address = pointer.value

    def _array(self):
        return carpool._arrays.bytes_at(self, self.address, self.size, False, str(self.device))

    def __dlpack__(self, **options):
        place = carpool._arrays.dlpack_device(self.device)
        return self._array().view().to_dlpack(1, 8, 1, *place, True, False)

    def device_address(self, device):
        return self.address

    def write(self, data):
        carpool._arrays.copy_into(self._array(), carpool._arrays.describe(data))

    def read(self):
        result = bytearray(self.size)
        carpool._arrays.copy_into(carpool._arrays.describe(result), self._array())
        return result


# Slow enough to be still running when the test goes on.
_KERNEL = """
kernel void fill(global volatile uchar *bytes, uchar value, uint size) {
    for (uint round = 0; round < 20000000 / size + 1; round++)
        for (uint i = 0; i < size; i++)
            bytes[i] = round == 20000000 / size ? value : 255;
}"""


@functools.cache
def opencl_queue():
    import pyopencl

    device = pyopencl.get_platforms()[0].get_devices()[0]
    queue = pyopencl.CommandQueue(pyopencl.Context([device]))
    return queue, pyopencl.Program(queue.context, _KERNEL).build().fill


def queue_fill(device, memory, value):
    """Has the device fill the memory with a byte. Gives a function that waits for it."""
    if device.kind == "host":
        ctypes.memset(memory.device_address(device), value, memory.size)
        return lambda: None
    if device.kind == "opencl":
        import numpy as np

        queue, fill = opencl_queue()
        fill(queue, (1,), None, memory.cl_mem(queue), np.uint8(value), np.uint32(memory.size))
        queue.flush()
        return queue.finish
    address, size = memory.device_address(device), memory.size
    driver, stream = enter(device), ctypes.c_void_p()
    if device.kind == "cuda":
        call(driver, "cuStreamCreate", ctypes.byref(stream), 1)
        call(driver, "cuMemsetD8Async", address, value, size, stream)
    elif device.kind == "hip":
        call(driver, "hipStreamCreateWithFlags", ctypes.byref(stream), 1)
        call(driver, "hipMemsetAsync", address, value, size, stream)
    else:
        call(driver, "aclrtCreateStream", ctypes.byref(stream))
        call(driver, "aclrtMemsetAsync", address, size, value, size, stream)
    waits = {"cuda": "cuStreamSynchronize", "hip": "hipStreamSynchronize"}
    wait = functools.partial(call, driver, waits.get(device.kind, "aclrtSynchronizeStream"), stream)
    wait.stream = stream.value
    return wait


_RUN = """
import importlib, traceback
try:
    if arguments.get("place", "cpu") != "cpu":
        importlib.import_module("host_kernels").start()
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)
except BaseException:
    raise AssertionError(traceback.format_exc()) from None
"""


def in_child(test):
    """Runs a test in a fresh process, since a process finds its drivers only once."""

    @functools.wraps(test)
    def run(spawn, **arguments):
        spawn()(_RUN, module=test.__module__, name=test.__name__, arguments=arguments)

    spawn = inspect.Parameter("spawn", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    run.__signature__ = inspect.Signature([spawn, *inspect.signature(test).parameters.values()])
    return run
