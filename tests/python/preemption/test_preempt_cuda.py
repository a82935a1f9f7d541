"""CUDA programs under `carpool run`: exactness, levels and memory. On a double unless --real."""

import mmap
import re
import struct
import subprocess
import sys

import pytest

from cuda_headers import PTXAS, TOOLKIT
from devices import POOL
from jobs import occupy, pester, reaches, start
from support import MIB, command, eventually, row_of

pytestmark = [pytest.mark.slow, pytest.mark.kinds("cuda")]

NO_MEMORY = 2


@pytest.fixture
def double(device):
    if not device.is_double:
        pytest.skip("it looks inside the double")


def program(spawn, device, *options, **environment):
    child = start(spawn, device, *options, **environment)
    child("import jobs, threading; from cuda_programs import *")
    return child


@pytest.mark.parametrize("level", ["gate", "guard"])
def test_a_thousand_stops_change_nothing(spawn, device, level):
    pester(spawn, device)
    child = program(spawn, device, "--preempt", level)
    assert child("step_until(lambda: jobs.stops() >= 1000)")
    assert (row_of(child)["level"], row_of(child)["reason"]) == (level, None)


def test_a_guarded_kernel_stops_part_way_and_nothing_comes_between(spawn, device, double):
    child = program(spawn, device, "--preempt", "guard")
    pester(spawn, device)
    child("""
function, values = load(), Values()
call(driver, "cuFuncSetAttribute", function, 8, 1 << 16)
def meddle():
    enter(Device("cuda:0"))
    while not enough:
        snapshot = np.empty(ITEMS, np.uint32)
        copy(snapshot.ctypes.data, values.address, snapshot.nbytes)
        whole.append(len(set(np.diff(snapshot))) == 1)
        call(driver, "cuDevicePrimaryCtxRelease_v2", 40)
        time.sleep(0.001)
enough, whole, other = False, [], threading.Thread(target=meddle)
other.start()
while launched().count("step_on_carpool_guarded") < len(values.terms) + 30:
    values.launch(function, shared=1 << 16)
enough = True
other.join()""")
    assert child("values.are_right(), set(whole)") == (True, {True})


@pytest.mark.parametrize(
    ("code", "environment", "reason"),
    [
        ("values.launch(load(), how='cuLaunchCooperativeKernel')", {}, "launched as cooperative"),
        ("values.launch(load(), how='cuLaunchKernelEx', attribute=(4, 2, 1, 1))", {}, "clusters"),
        ("Values().launch(load(b'\\x7fELF'))", {}, "comes without PTX"),
        ("values.launch(load())", {"CARPOOL_DOUBLE_OLD": "1"}, "does not compile with a guard"),
        ("values.launch(load_library())", {"CARPOOL_DOUBLE_OLD": "1"}, "does not compile"),
    ],
)
def test_what_cannot_be_guarded_is_left_whole_and_says_so(
    spawn, device, double, code, environment, reason
):
    child = program(spawn, device, "--preempt", "guard", "--max-share", 99, **environment)
    child(f"values = Values(); {code}")
    assert child("values.are_right(), launched()") == (True, ["step_on"])
    assert row_of(child)["level"] == "gate" and reason in row_of(child)["reason"]


def test_asking_for_slices_gives_the_gate(spawn, device):
    row = row_of(program(spawn, device, "--preempt", "slice"))
    assert row["level"] == "gate" and "cannot be sliced" in row["reason"]


def test_little_is_in_flight_when_a_rival_may_come(spawn, device, double):
    child, _ = (program(spawn, device, "--priority", each) for each in ("low", "high"))
    child("function, values = load(), Values(); occupy()")
    child(
        "threading.Thread(target=lambda: enter(Device('cuda:0')) and "
        "[values.launch(function) for _ in range(200)]).start()"
    )
    assert child("time.sleep(0.05) or len(launched())") < 100
    child("vacate()")
    eventually(lambda: child("len(launched())") == 200)


KERNELS = b"""
struct pair { double a; char b[40]; };
__device__ int total;
__constant__ float weights[4];
__device__ __noinline__ float weigh(float x) { return x * weights[threadIdx.x % 4]; }
extern "C" {
__global__ void no_parameters() { atomicAdd(&total, 1); }
__global__ void __launch_bounds__(128, 2) bounded(float *v, const __grid_constant__ pair p) {
    __shared__ float own[128];
    extern __shared__ float given[];
    own[threadIdx.x] = weigh(v[threadIdx.x]);
    __syncthreads();
    if (threadIdx.x > p.a)
        return;
    for (int i = 0; i < p.b[3]; i++)
        v[i] += own[i] + given[i];
    printf("{ .entry // %f", v[0]);
}
__global__ void polls(volatile int *flag) { while (!*flag); }
__global__ void locks(int *lock) { while (atomicCAS(lock, 0, 1)); }
__global__ void __cluster_dims__(2, 1, 1) clustered(int *v) { *v = 1; }
}"""


def twins_after_loading(child, folder, image):
    """Assembles what the driver was given."""
    source = folder / "cards" / "module.ptx"
    source.unlink(missing_ok=True)
    child("made('cuModuleLoadData', image)", image=image)
    if not source.exists():
        return []
    source.write_text(re.sub(r"\.version .*", ".version 8.8", source.read_text()))  # it is older
    subprocess.check_call([PTXAS, "-arch=sm_90", source, "-o", folder / "module.cubin"])
    return re.findall(r"\.entry (\w+)_carpool_guarded", source.read_text())


@pytest.mark.parametrize("options", [[], [b"-lineinfo"], [b"-G"]])
def test_the_compilers_ptx_assembles_with_guards(spawn, device, double, folder, options):
    from cuda.bindings import nvrtc

    _, source = nvrtc.nvrtcCreateProgram(KERNELS, b"kernels.cu", 0, [], [])
    nvrtc.nvrtcCompileProgram(source, len(options) + 1, [b"-arch=compute_90", *options])
    nvrtc.nvrtcGetPTX(source, ptx := bytes(nvrtc.nvrtcGetPTXSize(source)[1]))
    twins = twins_after_loading(program(spawn, device, "--preempt", "guard"), folder, ptx)
    assert not {"polls", "locks", "clustered"} & set(twins)
    assert twins == ["no_parameters", "bounded"] or options == [b"-G"]


def fatbins(library):
    """Those with PTX for sm_90, the smallest first, each with that member's options."""
    with open(TOOLKIT / "lib" / library, "rb") as file:
        data, found, end = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), [], 0
    while (start := data.find(b"\x50\xed\x55\xba\x01\x00\x10\x00", end)) >= 0:
        at, end = start + 16, start + 16 + struct.unpack_from("Q", data, start + 8)[0]
        while at < end:
            kind, header, size, options, architecture = struct.unpack_from("H2xIQ4xI4xI", data, at)
            if (kind, architecture) == (1, 90):
                place, length = struct.unpack_from("II", data, at + options)
                found.append((data[start:end], data[at + place : at + place + length]))
            at += header + size
    return sorted(found, key=lambda each: len(each[0]))


@pytest.mark.parametrize("library", ["libcufft.so.12", "libcusolverMg.so.12"], ids=["lz4", "zstd"])
def test_nvidias_own_fatbins_are_unpacked_and_guarded(spawn, device, double, folder, library):
    child, found = program(spawn, device, "--preempt", "guard"), fatbins(library)
    assert any(twins_after_loading(child, folder, image) for image, given in found if not given)
    assert not any(twins_after_loading(child, folder, image) for image, given in found if given)


TAKE = """
def take(name, *arguments):
    wide = [ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments]
    return getattr(driver, name)(byref(kept), *wide)
def sizes():
    call(driver, "cuMemGetInfo_v2", byref(free := c_void_p()), byref(total := c_void_p()))
    return (free.value or 0) >> 20, total.value >> 20
kept = c_void_p()"""


def test_every_allocator_is_held_to_the_quota(spawn, device):
    child = program(spawn, device, "--memory", "32M")
    child(TAKE + "\ncall(driver, 'cuMemFree_v2', word)")
    on_card = struct.pack("4I16x", 1, 1, 1, 0)
    for taking, freeing in [
        ("'cuMemAlloc_v2', size", "'cuMemFree_v2', kept"),
        ("'cuMemAllocManaged', size, 1", "'cuMemFree_v2', kept"),
        ("'cuMemAllocPitch_v2', byref(c_void_p()), 4096, size >> 12, 4", "'cuMemFree_v2', kept"),
        (
            "'cuArrayCreate_v2', struct.pack('QQII', 4096, size >> 12, 1, 1)",
            "'cuArrayDestroy', kept",
        ),
        (f"'cuMemCreate', size, {on_card}, 0", "'cuMemRelease', kept"),
    ]:
        assert child(f"take({taking})", size=34 * MIB) == NO_MEMORY, taking
        assert child(f"take({taking}), sizes()", size=20 * MIB) == (0, (12, 32)), taking
        assert row_of(child)["resident"] == 20 * MIB
        assert child(f"call(driver, {freeing}) or sizes()") == (32, 32)


def test_what_the_drivers_pools_keep_counts_and_is_given_up_for_others(spawn, device, double):
    child = program(spawn, device, "--memory", "32M")
    child(TAKE + "\ncall(driver, 'cuMemFree_v2', word)")
    assert child("take('cuMemAllocAsync', 34 << 20, stream)") == NO_MEMORY
    for size in 10, 20, 30:  # none fits in what the pool has kept of the last
        assert child("take('cuMemAllocAsync', size << 20, stream)", size=size) == 0
        child("call(driver, 'cuMemFreeAsync', kept, stream)")
        assert 512 * MIB - free_on_card_of(device) == row_of(child)["resident"] <= 32 * MIB
    assert child("sizes(), take('cuMemAlloc_v2', 20 << 20), sizes()") == ((2, 32), 0, (12, 32))


def test_a_pool_is_charged_on_its_own_card_until_it_has_really_gone(spawn, device, double):
    child = program(spawn, device, "--memory", "cuda:0=32M")
    child(TAKE + "\ncall(driver, 'cuMemFree_v2', word)")
    child("pools = [made('cuMemPoolCreate', struct.pack('4I72x', 1, 0, 1, i)) for i in (0, 1)]")
    assert child("take('cuMemAllocFromPoolAsync', 40 << 20, pools[1], stream)") == 0
    assert child("take('cuMemAllocFromPoolAsync', 20 << 20, pools[0], stream)") == 0
    assert child("call(driver, 'cuMemPoolDestroy', pools[0]) or sizes()") == (12, 32)
    assert child("call(driver, 'cuMemFreeAsync', kept, stream) or sizes()") == (32, 32)


def free_on_card_of(device):
    code = f"import devices; print(devices.free_on_card(devices.Device('{device}')))"
    return int(subprocess.check_output([sys.executable, "-c", code]))


def test_a_graphs_own_memory_is_held_to_the_quota(spawn, device):
    child = program(spawn, device, "--memory", "256M")
    child(TAKE)
    child("""
def launch(size):
    call(driver, "cuStreamBeginCapture_v2", stream, 0)
    assert take("cuMemAllocAsync", size, stream) == 0
    call(driver, "cuMemFreeAsync", kept, stream)
    call(driver, "cuStreamEndCapture", stream, byref(graph := c_void_p()))
    ready = c_void_p(made("cuGraphInstantiateWithFlags", graph, 0))
    return driver.cuGraphLaunch(ready, c_void_p(stream))""")
    assert child("launch(300 << 20)") == NO_MEMORY and child("sizes()")[0] > 200
    assert child("launch(128 << 20)") == 0 and child("sizes()")[0] <= 128


def test_an_idle_rival_adds_no_calls_to_the_urgent_jobs_launches(spawn, device, double):
    urgent = program(spawn, device, "--priority", "high")
    urgent("""
function, values = load(b"\\x7fELF"), Values()
def count():
    before = driver.double_entries()
    for _ in range(2000):
        call(driver, "cuLaunchKernel", function, *[1] * 6, 0, stream, None, None)
    call(driver, "cuStreamSynchronize", stream)
    return driver.double_entries() - before""")
    alone = min(urgent("count()") for _ in range(5))
    rival = program(spawn, device, "--priority", "low")
    rival("blink()")
    reaches(rival, "idle")
    beside = min(urgent("count()") for _ in range(5))
    assert beside <= 1.1 * alone


def test_the_quota_is_the_whole_trees_and_ends_with_a_context(spawn, device):
    child = program(spawn, device, "--memory", "cuda:0=32M")
    child(TAKE + "\nfrom support import Child; other = Child()")
    child("other('import cuda_programs; cuda_programs.set_up(); from cuda_programs import *')")
    child("other(TAKE)", TAKE=TAKE)
    take = "take('cuMemAlloc_v2', 20 << 20)"
    assert child(f"{take}, other({take!r})") == (0, NO_MEMORY)
    child("call(driver, 'cuDevicePrimaryCtxReset_v2', made('cuDeviceGet', 0) or 0)")
    assert child(f"other({take!r})") == 0


def test_with_swap_programs_that_do_not_fit_take_turns(spawn, device):
    children = [program(spawn, device, "--swap") for _ in range(2)]
    for child in children:
        child(TAKE + f"\nfunction, values = load(), Values({POOL * 5 // 8})")
        assert child("sizes()[1], take('cuMemAlloc_v2', 1 << 27)") == (POOL // MIB, NO_MEMORY)
    for awake, asleep in children, children[::-1], children:
        assert awake("values.launch(function) or values.are_right()")
        assert row_of(asleep)["asleep"] >= POOL // 2
    command("sleep", str(children[0].pid))
    reaches(children[0], "asleep")
    for child in children:
        child.begin("[values.launch(function) for _ in range(20)] and values.are_right()")
    assert [child.finish() for child in children] == [True, True]
    children[0]("call(driver, 'cuDevicePrimaryCtxReset_v2', made('cuDeviceGet', 0) or 0)")
    assert children[0]("sizes()") == (POOL // MIB, POOL // MIB)


def test_a_job_that_is_held_gives_up_its_memory(spawn, device, double):
    child = program(spawn, device, "--swap")
    child("function, values = load(), Values(1 << 24)")
    rival = occupy(spawn, device)
    child.begin("values.launch(function) or values.are_right()")
    reaches(child, "held")
    command("sleep", str(child.pid))
    rival("programs.vacate()")
    assert child.finish()
