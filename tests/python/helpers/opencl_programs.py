"""Ordinary PyOpenCL programs. No kernel is idempotent, and each program gives all that it saw."""

import gc
import tempfile
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pyopencl as cl

ITEMS, GROUP = 1 << 13, 16
PRELUDE = """
uint churn(uint x) {
    for (uint n = 1000 + (x & 1); n; n--)
        x = x * 1664525u + 1013904223u + (x >> 7);
    return x;
}
"""
STEP = "kernel void step_on(global uint *v, uint add) { size_t i = get_global_id(0); %s }"
PLAIN = STEP % "v[i] = churn(v[i]) + add;"
GROUPED = STEP % "v[i] = churn(v[i]) + add + get_group_id(0) * get_num_groups(0);"
IDS = """
#define SEE(d) \\
    i = i * get_global_size(d) + get_global_id(d) - get_global_offset(d); \\
    seen = seen * 3 + get_group_id(d); \\
    seen = seen * 5 + get_num_groups(d); \\
    seen = seen * 7 + get_global_id(d) * 11 + get_local_id(d) * 13 + get_local_size(d);
kernel void step_on(global uint *v, uint add) {
    size_t i = 0;
    uint seen = get_work_dim() + add;
    SEE(2) SEE(1) SEE(0)
    v[i] = churn(v[i] + seen);
}"""

context = queue = flag = None
stuck = []


def set_up():
    global context, queue
    warnings.simplefilter("ignore")
    context = cl.Context(cl.get_platforms()[0].get_devices()[:1])
    queue = cl.CommandQueue(context)


def build(source, *options):
    """Without PyOpenCL's own cache, which would load a binary."""
    program = cl._cl._Program(context, PRELUDE + source)
    program.build(" ".join(options).encode(), None)
    return program


def kernel_of(source, *options):
    return cl.Kernel(build(source, *options), "step_on")


def fresh(count=ITEMS):
    values = np.arange(count, dtype=np.uint32)
    return cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values)


def read(buffer, on=None, **options):
    values = np.empty(buffer.size // 4, np.uint32)
    cl.enqueue_copy(on or queue, values, buffer, **options)
    return values.tobytes()


def launch(kernel, buffer, add=1, on=None, size=(ITEMS,), local=(GROUP,), more=(), **options):
    kernel.set_args(buffer, np.uint32(add), *more)
    return cl.enqueue_nd_range_kernel(on or queue, kernel, size, local, **options)


def once(kernel, **options):
    launch(kernel, buffer := fresh(), **options)
    return read(buffer)


def blink():
    cl.enqueue_fill_buffer(queue, fresh(1), np.uint32(0), 0, 4).wait()


def occupy():
    global flag
    flag = np.ones(1024, np.uint32)
    buffer = cl.Buffer(context, cl.mem_flags.USE_HOST_PTR, hostbuf=flag)
    kernel = kernel_of(STEP % "while (*(global volatile uint *)v);")
    launch(kernel, buffer, size=(1,), local=(1,))
    queue.flush()


def vacate():
    flag[0] = 0
    queue.finish()


# Each of these has one launch, which can be sliced; and guarded, unless it can skip a barrier or
# has none in a loop.


def an_offset():
    """Small enough for a guard; see a_large_offset()."""
    return once(kernel_of(IDS), global_work_offset=(60_001,))


def two_dimensions():
    return once(kernel_of(IDS), size=(64, 128), local=(8, 2), global_work_offset=(5, 3))


def three_dimensions():
    return once(kernel_of(IDS), size=(12, 21, 32), local=(4, 3, 2), global_work_offset=(0, 9, 1))


def no_local_size():
    kernel = kernel_of(STEP % "v[i] = churn(v[i] + get_global_size(0));")
    launch(kernel, buffer := fresh(30_030), size=(30_030,), local=None)
    return read(buffer)


def local_variables():
    source = """
    kernel void step_on(global uint *v, uint add, local uint *given) {
        local uint own[16];
        uint me = get_local_id(0);
        own[me] = churn(v[get_global_id(0)]);
        given[me] = own[me] >> 3;
        for (uint width = 8; width; width /= 2) {
            barrier(CLK_LOCAL_MEM_FENCE);
            if (me < width)
                own[me] += own[me + width] * 3 + given[15 - me];
        }
        if (me == 0)
            v[get_group_id(0) * 16] += own[0];
    }"""
    return once(kernel_of(source), more=[cl.LocalMemory(4 * GROUP)])


def early_returns():
    body = "uint x = churn(v[i]); if (x % 3 == 0) return; v[i] += x; if (x % 5) return; v[i] ^= 9;"
    return once(kernel_of(STEP % body))


def an_included_file():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "place.h").write_text("uint place(void) { return get_group_id(0) + BASE; }")
        source = '#include "place.h"\n' + STEP % "v[i] = churn(v[i]) + place() + __LINE__;"
        return once(kernel_of(source, "-I", folder, "-DBASE=4", "-cl-std=CL1.1"))


def every_kind_of_argument():
    source = """
    kernel void step_on(global uint *v, uint add, uint16 wide, read_only image2d_t image,
                        sampler_t sampler, global uint *shared, global uint *none) {
        size_t i = get_global_id(0);
        v[i] = churn(v[i]) + wide.sf + read_imageui(image, sampler, (int2)(i % 4, 1)).x + !none;
        shared[i] += v[i];
    }"""
    pixels = np.arange(64, dtype=np.uint32).reshape(4, 4, 4)
    shared = cl.fsvm_empty(context, ITEMS, np.uint32)
    shared[:] = 3
    sampler = cl.Sampler(context, False, cl.addressing_mode.CLAMP, cl.filter_mode.NEAREST)
    image = cl.image_from_array(context, pixels, 4)
    more = [pixels[0].tobytes(), image, sampler, cl.SVM(shared), None]
    return once(kernel_of(source), more=more), shared.tobytes()


def made_by_a_macro():
    source = "#define MAKE(name) " + GROUPED.replace("step_on", "name##_on") + "\nMAKE(step)"
    return once(kernel_of(source))


def branches_that_only_the_compiler_knows():
    source = """
    #if defined(cl_khr_byte_addressable_store) && __OPENCL_VERSION__ >= 110
    #define TERM get_group_id(0)
    #else
    #define TERM 0; while (!atomic_or(v, 0))
    #endif
    """
    return once(kernel_of(source + STEP % "v[i] = churn(v[i]) + TERM;"))


def a_slot_from_a_counter():
    body = "uint x = 0; while (x < 9) x += churn(v[i]) | 9; if (atomic_inc(count) < ~0u) v[i] += x;"
    counter = fresh(1)
    kernel = kernel_of((STEP % body).replace("add", "add, volatile global uint *count"))
    return once(kernel, more=[counter]), read(counter)


def a_bounds_check_after_a_barrier():
    body = """local uint tile[16];
        tile[i % 16] = churn(i);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (i < 8155) for (uint r = 0; r < add % 3 + 1; r++) v[i] += tile[15 - i % 16] + r;"""
    return once(kernel_of(STEP % body))


def tiles_in_a_loop():
    body = """local uint tile[16];
        uint x = v[i];
        for (uint round = 0; round <= add; round++) {
            tile[i % 16] = churn(x);
            barrier(CLK_LOCAL_MEM_FENCE);
            for (int k = 0; k < 16; k++) x = x * 3 + tile[k];
            barrier(CLK_LOCAL_MEM_FENCE);
        }
        if (i < 8000) v[i] = x;"""
    return once(kernel_of(STEP % body))


def a_reduction_with_a_branch():
    """PoCL 3.1 gets it wrong as it is, and crashes if its second loop begins with a pause."""
    source = """
    kernel void step_on(global uint *v, uint add,
                        local uint *restrict low, local uint *restrict high) {
        uint least = ~0u, most = 0;
        for (uint k = get_local_id(0); k < add * 256; k += get_local_size(0)) {
            uint x = churn(k + get_group_id(0));
            least = min(least, x), most = max(most, x);
        }
        low[get_local_id(0)] = least, high[get_local_id(0)] = most;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (uint step = 1; step < get_local_size(0); step *= 2) {
            if (get_local_id(0) + step < get_local_size(0) && get_local_id(0) % (2 * step) == 0) {
                low[get_local_id(0)] = min(low[get_local_id(0)], low[get_local_id(0) + step]);
                high[get_local_id(0)] = max(high[get_local_id(0)], high[get_local_id(0) + step]);
            }
            barrier(CLK_LOCAL_MEM_FENCE);
        }
        if (get_local_id(0) == 0)
            v[get_global_id(0)] += low[0] ^ high[0];
    }"""
    return once(kernel_of(source), local=(256,), more=[cl.LocalMemory(1024)] * 2)


def a_barrier_for_some_groups():
    body = """local uint tile[16];
        uint x = churn(v[i]), group = get_group_id(0) + add;
        if (group & 8) {
            tile[i % 16] = x;
            barrier(CLK_LOCAL_MEM_FENCE);
            x += tile[x % 16];
            barrier(CLK_LOCAL_MEM_FENCE);
            if (group % 3) { v[i] ^= x; return; }
        }
        if (i < 8000) v[i] += x;"""
    return once(kernel_of(STEP % body))


def large_ids():
    """Far past the offsets that PoCL expects of a launch as small as a slice."""
    body = """size_t group = get_group_id(0);
        v[group * get_local_size(0) + get_local_id(0)] += group / 3 + (group >> 17);
        v[i] += (i >> 18) + (i < 500000) + (i & ~3ul) + get_global_size(0);"""
    launch(kernel_of(STEP % body), buffer := fresh(3 << 20), size=(3 << 20,), local=(6,))
    return read(buffer)


def large_plain_ids():
    """It reads neither its group nor its size, and has more groups than there can be steps."""
    kernel, buffer = kernel_of(STEP % "v[i] += i ^ (i + 65536);"), fresh(3 << 20)
    launch(kernel, buffer, size=((3 << 20) - 100,), local=(4,), global_work_offset=(69,))
    return read(buffer)


def a_large_offset():
    return once(kernel_of(IDS), global_work_offset=(70_001,))


def a_large_round_offset():
    """PoCL 3.1 gets it wrong at its true offset, whole or sliced, if it specialises for size."""
    source = """kernel void step_on(global uint *v, uint n) {
        local uint tile[256];
        uint i = get_global_id(0) - 64 + get_global_size(0) *
            (get_global_id(1) - 0x180000 + get_global_size(1) * (get_global_id(2) - 5));
        uint me = get_local_id(0) + 4 * (get_local_id(1) + 32 * get_local_id(2));
        uint x = v[4 * 16384 + (i & 255)] + i, y = i * 51439u;
        tile[me] = x;
        barrier(CLK_LOCAL_MEM_FENCE);
        x = churn(x * 3 + tile[255 - me]);
        if (i < n)
            for (uint r = 0; r < min(n, 3u); r++) { v[4 * i + r] += y; v[4 * i + 3] += x ^ y; }
    }"""
    shape = {"size": (8, 32, 64), "local": (4, 32, 2), "global_work_offset": (64, 0x180000, 5)}
    launch(kernel_of(source), buffer := fresh(5 * 16384), add=14594, **shape)
    return read(buffer)


def binary_of(source, *options):
    return build(source, *options).get_info(cl.program_info.BINARIES)


def from_binary(binaries):
    return once(cl.Program(context, context.devices, binaries).build().step_on)


def through_the_cache(folder):
    """PyOpenCL's cache of binaries, which it uses on drivers other than PoCL and NVIDIA's."""
    from pyopencl.cache import create_built_program_from_source_cached as build_cached

    program, was_cached = build_cached(
        context, PRELUDE + GROUPED, b"", cache_dir=folder, include_path=[]
    )
    return was_cached, once(cl.Kernel(program, "step_on"))


def from_its_own_binary():
    return from_binary(binary_of(GROUPED.replace("add +", "TERM +"), "-DTERM=5"))


CUT = [
    made_by_a_macro,
    branches_that_only_the_compiler_knows,
    a_slot_from_a_counter,
    from_its_own_binary,
    large_ids,
    large_plain_ids,
    an_offset,
    two_dimensions,
    three_dimensions,
    no_local_size,
    early_returns,
    an_included_file,
    every_kind_of_argument,
]
WITH_BARRIERS = [local_variables, tiles_in_a_loop]


# These are about order, and what the program can find out.


def arguments_that_change():
    kernel, buffers = kernel_of(GROUPED), [fresh(), fresh()]
    for add in range(6):
        launch(kernel, buffers[add % 2], add)
        cl.enqueue_copy(queue, buffers[0], buffers[1], byte_count=64 * add + 4)
    return [read(each) for each in buffers]


def several_queues():
    unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    queues = [queue, cl.CommandQueue(context), cl.CommandQueue(context, properties=unordered)]
    kernel, buffers, last = kernel_of(GROUPED), [fresh(), fresh()], [[], []]
    for add in range(9):
        which = add % 2
        last[which] = [launch(kernel, buffers[which], add, queues[add % 3], wait_for=last[which])]
    cl.enqueue_barrier(queues[2], wait_for=last[0] + last[1])
    launch(kernel, buffers[0], 9, queues[2])
    done = cl.enqueue_marker(queues[2])
    return [read(each, queues[1], wait_for=[done]) for each in buffers]


def several_threads():
    def work(index):
        own, kernel, buffer = cl.CommandQueue(context), cl.Kernel(program, "step_on"), fresh()
        for add in range(3):
            launch(kernel, buffer, add + index, own)
        seen[index] = read(buffer, own)

    program, seen = build(GROUPED), {}
    threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    return [seen[index] for index in range(3)]


def user_events():
    kernel, buffers, other = kernel_of(GROUPED), [fresh(), fresh()], cl.CommandQueue(context)
    go = cl.UserEvent(context)
    waiting = launch(kernel, buffers[0], wait_for=[go])
    launch(kernel, buffers[1], 2, other)
    seen = [read(buffers[1], other), waiting.command_execution_status > 1]
    go.set_status(0)
    return [*seen, read(buffers[0]), waiting.command_execution_status]


def an_earlier_command_that_waits():
    unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    own, go = cl.CommandQueue(context, properties=unordered), cl.UserEvent(context)
    kernel, buffers = kernel_of(GROUPED), [fresh(), fresh()]
    launch(kernel, buffers[0], 1, own, wait_for=[go])
    launch(kernel, buffers[1], 2, own).wait()
    go.set_status(0)
    own.finish()
    return [read(each) for each in buffers]


def named_by_an_option():
    return once(kernel_of(GROUPED.replace("step_on", "NAME"), "-DNAME=step_on"))


def maps():
    kernel, buffer, seen = kernel_of(GROUPED), fresh(), []
    for blocking in True, False:
        launch(kernel, buffer)
        flags = cl.map_flags.READ | cl.map_flags.WRITE
        mapped, done = cl.enqueue_map_buffer(
            queue, buffer, flags, 0, (ITEMS,), np.uint32, is_blocking=blocking
        )
        if not blocking:
            done.wait()
        seen.append(mapped.tobytes())
        mapped += 1
        mapped.base.release(queue)
    return seen, read(buffer)


def profiling():
    timed = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    kernel, buffer, heard = kernel_of(GROUPED), fresh(), threading.Event()
    events = [launch(kernel, buffer, add, timed) for add in range(2)]
    events[1].set_callback(cl.command_execution_status.COMPLETE, lambda _: heard.set())
    timed.finish()
    first, second = (each.profile for each in events)
    times = [first.queued, first.submit, first.start, first.end, second.start, second.end]
    return (
        times == sorted(times),
        second.end - second.start > 1e6,  # no processor does all of it in a millisecond
        [(each.command_type, each.command_queue == timed) for each in events],
        heard.wait(30),
    )


def released_objects():
    own, go, buffer = cl.CommandQueue(context), cl.UserEvent(context), fresh()
    source = STEP.replace("add", "add, global uint *w") % "v[i] = churn(v[i]) + w[get_group_id(0)];"
    done = launch(kernel_of(source), buffer, 1, own, more=[extra := fresh()], wait_for=[go])
    del own, extra
    gc.collect()
    spoilers = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.zeros(ITEMS // 2))]
    go.set_status(0)
    return read(buffer, wait_for=[done]), len(spoilers)


def queries():
    program = build(GROUPED, "-cl-kernel-arg-info")
    once(kernel := cl.Kernel(program, "step_on"))
    options = program.get_build_info(queue.device, cl.program_build_info.OPTIONS)
    local = kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, queue.device)
    source = program.get_info(cl.program_info.SOURCE)
    return source, program.get_info(cl.program_info.KERNEL_NAMES), options, local, kernel.num_args


def mistakes():
    def code(action):
        try:
            action()
        except cl.Error as error:
            return error.code

    kernel, unset, buffer = kernel_of(GROUPED), kernel_of(GROUPED), fresh()
    alien = cl.UserEvent(cl.Context(context.devices))
    return [
        code(lambda: launch(kernel, buffer, local=(7,))),
        code(lambda: launch(kernel, buffer, size=(1 << 23,), local=(1 << 14,))),
        code(lambda: launch(kernel, buffer, wait_for=[alien])),
        code(lambda: kernel.set_arg(2, buffer)),
        code(lambda: cl.enqueue_nd_range_kernel(queue, unset, (ITEMS,), (GROUP,))),
        code(lambda: cl.enqueue_copy(queue, np.empty(ITEMS), buffer)),
        alien.set_status(0),
        read(buffer),
    ]


ORDER = [
    arguments_that_change,
    several_queues,
    several_threads,
    user_events,
    an_earlier_command_that_waits,
    named_by_an_option,
    maps,
    profiling,
    released_objects,
    queries,
    mistakes,
]


# These cannot be guarded, or cannot be cut.


def in_an_included_file():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "step.h").write_text(GROUPED)
        return once(kernel_of('#include "step.h"', "-I", folder))


def with_relaxed_math():
    return once(kernel_of(GROUPED, "-cl-fast-relaxed-math"))


def with_a_variable():
    source = (
        "global uint count;"
        + STEP % "v[i] = churn(v[i]); atomic_inc(&count); if (add > 1) v[i] = count > 8192;"
    )
    kernel, buffer = kernel_of(source, "-cl-std=CL2.0"), fresh()
    for add in 1, 2:
        launch(kernel, buffer, add)
    return read(buffer)


def linked():
    program = cl._cl._Program(context, PRELUDE + GROUPED)
    program.compile(b"", None, [])
    return once(cl.Kernel(cl._cl._Program.link(context, [program], b"", None), "step_on"))


def waiting_for_the_last_group():
    """It ends at once, since the word is not 0. But it could wait."""
    return once(kernel_of(STEP % "while (!atomic_or(v + 8191, 0)); if (i < 8191) v[i] = churn(i);"))


def two_long_groups(steps=4):
    body = "for (uint n = 0; n < 9000; n++) v[i] = churn(v[i] + add);"
    kernel, buffer = kernel_of(STEP % body), fresh(2)
    for step in range(steps):
        launch(kernel, buffer, step, size=(2,), local=(1,)).wait()
    return read(buffer)


def a_straight_line(times=4):
    kernel, buffer = kernel_of(STEP % "v[i] = v[i] * 3 + add;"), fresh(1 << 25)
    for _ in range(times):
        launch(kernel, buffer, size=(1 << 25,), local=(256,)).wait()
    return hash(tuple(np.frombuffer(read(buffer), np.uint32)[::4099].tolist()))


def an_include_that_changes():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "term.h").write_text("#define TERM 1")
        source = '#include "term.h"\n' + STEP % "v[i] = churn(v[i]) + TERM * get_group_id(0);"
        kernel = kernel_of(source, "-I", folder)
        Path(folder, "term.h").write_text("#define TERM 2")
        return once(kernel)


def an_unknown_local_size():
    return once(kernel_of(GROUPED), local=None)


def a_failed_wait():
    own, go, buffer = cl.CommandQueue(context), cl.UserEvent(context), fresh()
    done = launch(kernel_of(GROUPED), buffer, 1, own, wait_for=[go])
    go.set_status(-5)
    while done.command_execution_status > 0:
        time.sleep(0.01)
    stuck.extend([own, cl.enqueue_fill_buffer(own, fresh(), np.uint32(0), 0, 4, wait_for=[go])])
    return done.command_execution_status < 0, read(buffer)


def a_copy_behind_a_backlog():
    kernel, buffer = kernel_of(PLAIN), fresh()
    last = [launch(kernel, buffer) for _ in range(15)][-1]
    other = cl.CommandQueue(context)
    return cl.enqueue_copy(other, fresh(), buffer, wait_for=[last]), other


def rounds(count=None, until=None):
    """Steps on, and gives how often."""
    kernel, buffer, done = kernel_of(GROUPED), fresh(), 0
    while done != count and not (until and until()):
        for _ in range(50):
            launch(kernel, buffer, done, size=(ITEMS // 8,))
        queue.finish()
        done += 1
    return done, read(buffer)
