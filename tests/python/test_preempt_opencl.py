"""OpenCL programs under `carpool run`, on PoCL, beside the same programs run natively."""

import subprocess

import pytest

from jobs import LEVELS, occupy, pester, reaches, run, start
from support import MIB, command, eventually, row_of

pytestmark = pytest.mark.kinds("opencl")

NATIVE = {}


def natively(spawn, device, code):
    if code not in NATIVE:
        NATIVE[code] = start(spawn, device)(code)
    return NATIVE[code]


def background(spawn, device, level):
    pester(spawn, device)
    child = start(spawn, device, "--preempt", level, CARPOOL_SLICE="100")
    child("import jobs")
    return child


@pytest.mark.parametrize("level", LEVELS)
def test_a_thousand_stops_change_nothing(spawn, device, level):
    child = background(spawn, device, level)
    count, seen = child("programs.rounds(until=lambda: jobs.stops() >= 1000)")
    assert start(spawn, device)(f"programs.rounds({count})") == (count, seen)
    assert (row_of(child)["level"], row_of(child)["reason"]) == (level, None)


@pytest.mark.parametrize("level", ["slice", "guard"])
def test_launches_of_every_shape_are_cut_and_exact(spawn, device, level):
    expected = natively(spawn, device, "{each.__name__: each() for each in programs.CUT}")
    child = background(spawn, device, level)

    def is_cut(name):
        before = child("jobs.stops()")
        assert child(f"programs.{name}()") == expected[name], name
        return child("jobs.stops()") - before > 2  # a launch and a read can each be held once

    for name in expected:
        eventually(lambda name=name: is_cut(name))
    assert (row_of(child)["level"], row_of(child)["reason"]) == (level, None)


@pytest.mark.parametrize("level", LEVELS)
def test_order_is_kept_and_the_program_cannot_tell(spawn, device, level):
    expected = natively(spawn, device, "{each.__name__: each() for each in programs.ORDER}")
    child = background(spawn, device, level)
    for name, seen in expected.items():
        assert child(f"programs.{name}()") == seen, name
    assert row_of(child)["preemptions"]


@pytest.mark.parametrize("options", [("--name", "alone"), ("--max-share", 99)])
def test_a_wait_that_fails_ends_the_launch(spawn, device, options):
    expected = natively(spawn, device, "programs.a_failed_wait()")
    child = start(spawn, device, *options)
    assert child("programs.a_failed_wait()") == expected
    reaches(child, "idle")


@pytest.mark.parametrize(
    ("program", "level", "reason"),
    [
        ("made_by_a_macro", "slice", "step_on is made by a macro"),
        ("from_a_binary", "gate", "step_on was not built from source"),
        ("an_include_that_changes", "gate", "includes a file that has changed"),
        ("an_unknown_local_size", "gate", "local size that it leaves to the driver"),
    ],
)
def test_what_cannot_be_guarded_takes_the_next_level_and_says_so(
    spawn, device, program, level, reason
):
    child = start(spawn, device, "--preempt", "guard", "--max-share", 99)
    assert child(f"programs.{program}()") == natively(spawn, device, f"programs.{program}()")
    assert row_of(child)["level"] == level and reason in row_of(child)["reason"]
    assert reason in command("ps")


@pytest.mark.parametrize("level", ["slice", "guard"])
def test_a_running_kernel_stops_part_way(spawn, device, level):
    child = start(spawn, device, "--preempt", level, "--max-share", 99)
    child("""
import pyopencl as cl
marks = np.zeros(1 << 22, np.uint32)
buffer = cl.Buffer(programs.context, cl.mem_flags.USE_HOST_PTR, hostbuf=marks)
kernel = programs.kernel_of(programs.STEP % "v[i] = churn(churn(get_global_size(0) + i)) | 1;")
""")
    rival = start(spawn, device, "--priority", "high")
    rival("programs.occupy(); programs.vacate()")
    child("programs.launch(kernel, buffer, size=marks.shape); programs.queue.flush()")
    eventually(lambda: child("marks.any()"))
    rival("programs.occupy()")
    eventually(lambda: row_of(child)["preemptions"] and row_of(child)["state"] == "held")
    count = "np.count_nonzero(marks)"  # the slice that was in flight may still add to it
    eventually(lambda: child(f"{count} == (time.sleep(0.3) or {count})"))
    done = child(count)
    assert done < 1 << 22
    rival("programs.vacate()")
    eventually(lambda: child("np.count_nonzero(marks)") > done)


def test_a_job_that_is_capped_with_a_backlog_goes_on(spawn, device):
    child = start(spawn, device, "--name", "capped")
    child("programs.once(programs.kernel_of(programs.PLAIN))")
    child("done, other = programs.a_copy_behind_a_backlog(); carpool.set_job(max_share=25)")
    child("done.wait()")
    assert row_of(child)["preemptions"]


def test_work_that_waits_for_its_own_program_holds_nobody(spawn, device):
    urgent, child = (start(spawn, device, "--priority", each) for each in ("high", "low"))
    urgent("go = programs.cl.UserEvent(programs.context)")
    urgent("programs.launch(programs.kernel_of(programs.PLAIN), programs.fresh(), wait_for=[go]);")
    child("programs.blink()")
    urgent("go.set_status(0); programs.queue.finish()")
    occupy(spawn, device, "--priority", 0)
    child.begin("programs.blink()")
    reaches(child, "held")


@pytest.mark.parametrize("level", ["slice", "guard"])
def test_clblast_passes_as_it_does_natively(spawn, device, level):
    def results(*prefix):
        program = [*prefix, "clblast_test_xdot"]
        return subprocess.run(program, capture_output=True, text=True, check=True).stdout

    if "clblast" not in NATIVE:
        NATIVE["clblast"] = results()
    pester(spawn, device)
    assert "test(s) passed" in NATIVE["clblast"]
    assert results("env", "CARPOOL_SLICE=1", *run("--preempt", level)) == NATIVE["clblast"]


def test_the_quota_is_the_size_of_the_device_for_the_whole_tree(spawn, device):
    child = start(spawn, device, "--memory", "32M")
    child("import pyopencl as cl; from support import MIB, Child")
    sizes = "programs.queue.device.global_mem_size, programs.queue.device.max_mem_alloc_size"
    assert child(sizes) == (32 * MIB, 32 * MIB)
    take = """
try:
    kept, code = programs.cl.Buffer(programs.context, 0, 20 << 20), 0
except programs.cl.Error as error:
    code = error.code"""
    child(take)
    assert (child("code"), row_of(child)["resident"]) == (0, 20 * MIB)
    child("other = Child(); other('import opencl_programs as programs; programs.set_up()')")
    assert child("other(take) or other('code')", take=take) == -4
    child("del kept")
    assert child("other(take) or other('code')") == 0
    child(take)
    assert child("code") == -4
    command("set", str(child.pid), "--memory", "64M")
    child(take)
    assert (child("code"), child(sizes)[0]) == (0, 64 * MIB)
