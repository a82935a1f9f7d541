"""No way of finding the CUDA driver leads past the shim. Only the driver is a double."""

import re
import subprocess
import sys

import pytest

from cuda_headers import TOOLKIT, entry_points, hooks
from jobs import occupy, reaches, run, start
from support import row_of

pytestmark = pytest.mark.kinds("cuda")


def test_the_hooks_agree_with_the_header():
    points = {(each.name, each.version, each.per_thread): each for each in entry_points()}
    for hook in hooks():
        point = points[hook.name, hook.version, "_pt" in hook.symbol]
        assert point.symbol == hook.symbol and len(point.parameters) <= 16
        streams = [at for at, text in enumerate(point.parameters) if "CUstream " in text]
        if (
            hook.handler in ("work", "launch", "launch_cooperative", "launch_graph")
            or "allocate" in hook.handler
        ):
            assert streams == [hook.stream][: hook.stream + 1], hook
        assert hook.stream < 0 or hook.stream in streams, hook
        assert hook.size < 0 or "size_t " in point.parameters[hook.size], hook
        assert not re.search(r"(float|double) \w", ",".join(point.parameters)), hook


def test_every_launch_copy_and_fill_in_the_header_is_hooked():
    works = r"cu(Launch(?!HostFunc)|GraphLaunch|Memcpy|Memset|Mem\w*Prefetch)"
    wanted = {
        each.symbol
        for each in entry_points()
        if re.match(works, each.name) and (each.version >= 3020 or "Launch" in each.name)
    }
    assert len(wanted) > 80 and wanted - {hook.symbol for hook in hooks()} == set()


def test_each_of_them_is_held_on_every_kind_of_stream(spawn, device):
    # The double refuses the others when they are let through.
    written = {"cuMemcpyAsync", "cuMemsetD8Async", "cuMemcpyBatchAsync_v2"}
    symbols = [h.symbol for h in hooks() if h.handler == "work" and h.symbol not in written]
    child = start(spawn, device, "--priority", "low")
    child("""
import ctypes, threading
from cuda_programs import *
function, values, other = load(), Values(), Values()
call(driver, "cuStreamBeginCapture_v2", stream, 0)
values.launch(function)
call(driver, "cuStreamEndCapture", stream, ctypes.byref(graph := ctypes.c_void_p()))
graph = made("cuGraphInstantiateWithFlags", graph, 0)""")
    rival = occupy(spawn, device)
    child(
        """
actions = [lambda name=name: getattr(driver, name)(*[None] * 14) for name in symbols]
for on in stream, LEGACY, PER_THREAD:
    actions.append(lambda on=on: call(driver, "cuMemsetD8Async", word, 0, 4, on))
    actions.append(lambda on=on: call(driver, "cuMemcpyAsync", word, other.address, 4, on))
batch = [ctypes.byref(ctypes.c_uint64(each)) for each in (word, other.address, 4)]
batch += [1, struct.pack("I20x", 1), ctypes.byref(ctypes.c_size_t()), 1, stream]
actions.append(lambda: call(driver, "cuMemcpyBatchAsync_v2", *batch))
for on in stream, 0, LEGACY, PER_THREAD:
    actions.append(lambda on=on: call(driver, "cuGraphLaunch", graph, on))
    for how in "Kernel", "Kernel_ptsz", "KernelEx", "CooperativeKernel":
        actions.append(lambda on=on, how=how: other.launch(function, on, "cuLaunch" + how))
ended = []
def work(action):
    enter(Device("cuda:0"))
    action()
    ended.append(action)
threads = [threading.Thread(target=work, args=[action]) for action in actions]
for each in threads:
    each.start()
time.sleep(0.3)""",
        symbols=symbols,
    )
    reaches(child, "held")
    assert child("len(ended), launched()") == (0, [])
    rival("programs.vacate()")
    assert child("[each.join() for each in threads] and len(ended)") == len(symbols) + 27
    assert child("len(launched())") == 20


def test_a_stream_under_capture_is_not_held(spawn, device):
    child = start(spawn, device, "--preempt", "guard")
    child("from cuda_programs import *; function, values = load(), Values()")
    occupy(spawn, device)
    child('call(driver, "cuStreamBeginCapture_v2", stream, 0); values.launch(function)')
    assert row_of(child)["preemptions"] == 0


RUNTIME = """
#define _GNU_SOURCE
#include <dlfcn.h>
int cudaGetDeviceCount(int *);
int main(void) {
    int count;
    cudaGetDeviceCount(&count);
    ((void (*)(void))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "double_print_answers"))();
}"""


@pytest.mark.parametrize("runtime", ["libcudart.so.13", "libcudart_static.a"])
def test_the_real_runtime_is_given_the_hooks(device, tmp_path, runtime):
    library, program = TOOLKIT / "lib" / runtime, tmp_path / "program"
    flags = ["-xnone", library, f"-Wl,-rpath,{library.parent}", "-o", program]
    subprocess.run(["cc", "-xc", "-", *flags], input=RUNTIME, text=True, check=True)
    lines = subprocess.check_output([*run(), program], text=True).splitlines()
    given = {line.split()[0]: line.split()[1:] for line in lines}
    hooked = {hook.symbol for hook in hooks()}
    assert {"cuLaunchKernel", "cuLaunchKernel_ptsz", "cuMemAlloc_v2", "cuInit"} <= given.keys()
    for symbol, where in given.items():
        owner = "libcarpool-preload.so.1" if symbol in hooked else "libcuda.so.1"
        assert where == [owner, symbol]


LINKED = """
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
int main(void) {
    size_t size = 0, other = 0;
    CUdevice device;
    cuInit(0);
    cuDeviceGet(&device, 0);
    cuDeviceTotalMem(&size, device);
    ((typeof(cuDeviceTotalMem) *)dlsym(RTLD_DEFAULT, "cuDeviceTotalMem_v2"))(&other, device);
    printf("%zu %zu", size >> 20, other >> 20);
}"""
WRAPPER = """
#define _GNU_SOURCE
#include <dlfcn.h>
int cuDeviceTotalMem_v2(unsigned long *size, int device) {
    int result = ((int (*)(void *, int))dlsym(RTLD_NEXT, "cuDeviceTotalMem_v2"))(size, device);
    return *size /= 2, result;
}"""


def test_a_linked_program_and_another_tools_rtld_next(device, doubles, tmp_path, monkeypatch):
    def build(source, name, *flags):
        flags = [f"-I{TOOLKIT}/include", "-xnone", *flags, "-o", tmp_path / name]
        subprocess.run(["cc", "-xc", "-", *flags], input=source, text=True, check=True)
        return tmp_path / name

    program = [*run("--memory", "48M"), build(LINKED, "linked", doubles / "libcuda.so.1")]
    assert subprocess.check_output(program) == b"48 48"
    monkeypatch.setenv("LD_PRELOAD", str(build(WRAPPER, "tool.so", "-shared", "-fPIC")))
    assert subprocess.check_output(program) == b"24 24"


def test_nvidias_python_bindings(device):
    code = """
from cuda.bindings import driver
driver.cuInit(0)
print(driver.cuDeviceTotalMem(driver.cuDeviceGet(0)[1])[1] >> 20)"""
    assert subprocess.check_output([*run("--memory", "48M"), sys.executable, "-c", code]) == b"48\n"


ASK_NVML = """
import ctypes, struct
nvml, sizes = ctypes.CDLL("libnvidia-ml.so.1"), []
nvml.nvmlInit_v2()
for index in 0, 1:
    nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(card := ctypes.c_void_p()))
    first, second = (ctypes.c_uint64 * 3)(), (ctypes.c_uint64 * 5)(2 << 24 | 40)
    assert not nvml.nvmlDeviceGetMemoryInfo(card, first)
    assert not nvml.nvmlDeviceGetMemoryInfo_v2(card, second)
    assert list(first) == [second[1], second[3], second[4]]
    sizes.append([each >> 20 for each in first])
"""


def test_nvml_shows_the_quota_of_each_card(spawn, device):
    child = spawn(run("--memory", "cuda:0=48M"))
    child(ASK_NVML)  # before the driver is even loaded
    assert child("sizes") == [[48, 48, 0], [512, 512, 0]]
    child("import devices; devices.Ordinary(device, 20 << 20)", device=device)
    child(ASK_NVML)
    assert child("sizes")[0] == [48, 28, 20]
