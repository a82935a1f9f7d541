"""Communication from inside kernels. The cases are in tests/shmem/kernels."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import carpool
from cuda_headers import TOOLKIT
from jobs import occupy, run
from pes import OSHRUN, SOURCES, Cluster, begin, build, finish, launch
from support import ROOT, eventually, listing

pytestmark = pytest.mark.slow

ROUTES = {
    "mapped": {},
    "proxy": {"CARPOOL_SHMEM_PROXY": "always"},
    "tcp": {"CARPOOL_TRANSPORT": "tcp"},
}
PACKAGE = Path(carpool.__file__).parent
every_route = pytest.mark.parametrize("route", ROUTES)


@pytest.fixture(autouse=True)
def opencl(monkeypatch, daemon):
    monkeypatch.delenv("OCL_ICD_VENDORS")
    monkeypatch.setenv("KERNEL_FOLDER", str(SOURCES / "kernels"))


@every_route
@pytest.mark.parametrize("pes", [1, 3])
def test_every_operation_on_opencl_and_on_threads(cases, pes, route):
    output, complaints = launch(pes, cases, "threads", "opencl", **ROUTES[route])
    assert len(output.splitlines()) == 6
    for words in (
        "the kernel waits waits, so its work-groups must all be resident",
        ".cl:2:1: unknown type name 'nonsense'",
        "was not built by shmemx_cl_build",
        "it lacks atomics on shared memory",
    ):
        assert words in complaints


def test_direct_proxy_network_and_host_atomics_meet_on_one_word(cases):
    routes = "1/*) export CARPOOL_SHMEM_PROXY=always;; 2/*) export CARPOOL_TRANSPORT=tcp;;"
    script = f'case $CARPOOL_LAUNCH in {routes} esac; exec "$@"'
    output, _ = launch(4, "sh", "-c", script, "sh", cases, "the_kernels_on_opencl")
    assert output == "opencl the_kernels_on_opencl\n"


@pytest.mark.parametrize("route", ["proxy", "tcp"])
def test_finalizing_drains_the_rings_and_can_report(cases, route):
    _, complaints = launch(2, cases, "finalize_drains", CARPOOL_SHMEM_STATS=1, **ROUTES[route])
    assert complaints.count("0 gets, 40000 atomics") == 2


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two processors")
def test_a_second_kernel_joins_one_that_was_alone(cases):
    launch(1, cases, "a_second_kernel_joins_one_that_was_alone", **ROUTES["proxy"])


def test_the_proxy_sleeps_when_no_kernel_runs(cases):
    job = begin(cases, "the_proxy_sleeps", **ROUTES["proxy"])
    tasks = Path(f"/proc/{int(job.stdout.readline())}/task").iterdir()
    (proxy,) = [task for task in tasks if (task / "comm").read_text() == "carpool-proxy\n"]

    def is_still():
        before = (proxy / "schedstat").read_text()
        time.sleep(0.2)
        return (proxy / "schedstat").read_text() == before

    eventually(is_still)
    finish(job)


@pytest.mark.parametrize(
    ("how", "status", "words"),
    [
        (1, 1, "PE 1: a kernel: there is no PE 7; its team has 2"),
        (2, 1, "PE 1: a kernel's put: the address 0x1000 is not symmetric"),
        (3, 1, "PE 1: a kernel: it waits, but has more work-groups"),
        (4, 5, "PE 1 called shmem_global_exit(5)"),
    ],
)
def test_a_kernel_ends_the_job_while_another_waits(cases, how, status, words):
    assert words in launch(2, cases, "a_kernel_fails", status=status, HOW=how)[1]


def test_a_wait_in_a_kernel_ends_when_its_job_fails(cases):
    assert launch(2, cases, "a_kernel_fails", status=3, HOW="exit")[0] == "the wait has ended\n"


def test_a_bad_setting_is_named(cases):
    _, complaints = launch(1, cases, "finalize_drains", status=99, CARPOOL_SHMEM_PROXY="yes")
    assert 'CARPOOL_SHMEM_PROXY is "yes"' in complaints


@pytest.mark.kinds("opencl")
@pytest.mark.parametrize("inside", [False, True])
def test_under_run_kernels_are_not_cut_and_a_jobs_pes_start_together(cases, spawn, device, inside):
    prefixes = [run("--preempt", "guard", "--priority", "low"), [OSHRUN, "-np", 2]]
    job = begin(*prefixes[inside], *prefixes[not inside], cases, "launch_in_turn")

    def states():
        return [row["state"] for row in listing("ps") if row["level"] and row["priority"] < 0]

    assert job.stdout.readline() == "next\n"
    print(end="x", file=job.stdin, flush=True)
    assert job.stdout.readline() == "next\n"
    eventually(lambda: "running" in states())
    rival = occupy(spawn, device)
    rows = [row for row in listing("ps") if row["level"] and row["priority"] < 0]
    assert [row["level"] for row in rows] == ["gate", "gate"]
    assert all("communicates through OpenSHMEM" in row["reason"] for row in rows)
    finish(job)  # although the rival still has the device
    rival("programs.vacate()")


@pytest.fixture(scope="module", params=["stencil", "experts"])
def example(request, tmp_path_factory):
    source = ROOT / "examples" / "kernels" / f"{request.param}.c"
    return build(tmp_path_factory.mktemp("examples") / request.param, "-O2", source, "-lOpenCL")


def test_the_examples_on_both_routes(example):
    for route in "mapped", "proxy":
        assert "by mapped: 0 " in launch(3, example, **ROUTES[route])[0]


def test_the_examples_on_two_hosts(example, spawn, folder):
    assert "by tcp: 0 " in finish(Cluster(spawn, folder).begin(2, 1, example))[0]


def test_the_benchmark_runs():
    rows = listing("bench", "kernels", "--quick")
    assert len(rows) == 10 and all(row["seconds"] > 0 for row in rows)


@pytest.mark.kinds("cuda", "hip")
@pytest.mark.parametrize("route", ["mapped", "tcp"])
def test_the_host_and_the_proxy_reach_a_heap_on_a_card(cases, device, route):
    environment = {"KIND": device.kind, **ROUTES[route]}
    output, complaints = launch(3, cases, "card", **environment)
    assert output.startswith("card ") and "give shmemx_gpu_init a larger size" in complaints
    if device.kind == "cuda":
        _, complaints = launch(2, cases, "card", status=route == "tcp", ADDS=1, **environment)
        assert ("atomics do not reach from here" in complaints) == (route == "tcp")


def test_cuda_compiles_for_two_cards_and_refuses_to_run_without_one(tmp_path):
    program = tmp_path / "gpu"
    subprocess.run([ROOT / "tests/gpu/build-kernels", TOOLKIT, PACKAGE, tmp_path], check=True)
    for architecture in b"sm_80", b"sm_90":
        assert architecture in program.read_bytes()
    found = {"LD_LIBRARY_PATH": PACKAGE / "lib", "CUDA_VISIBLE_DEVICES": ""}
    assert "shmemx_gpu_init: " in launch(2, program, status=1, **found)[1]


@pytest.mark.kinds("cuda")
def test_no_launch_has_to_load_its_kernel_and_a_long_put_fills_the_card(device, place, folder):
    if not device.is_double:
        pytest.skip("it looks inside the double")
    program, runtime = folder / "streams", os.environ["LD_PRELOAD"]
    options = ["-cudart=none", "-arch=sm_90", f"-I{PACKAGE}/include/carpool-shmem", "-o", program]
    options += [f"-L{TOOLKIT}/lib", "-l:libcudart.so.13", f"-L{PACKAGE}/lib"]
    source = SOURCES / "kernels" / "streams.cu"
    nvcc = [TOOLKIT / "bin" / "nvcc", *options, source, "-l:libcarpool-shmem.so.1"]
    subprocess.check_call(nvcc, env={**os.environ, "LD_PRELOAD": ""})
    libraries = f"{PACKAGE}/lib:{os.environ['LD_LIBRARY_PATH']}"
    launch(1, program, LD_LIBRARY_PATH=libraries, LD_PRELOAD=runtime)
    grids = (folder / "cards" / "grids").read_text().split()
    assert grids[-7:] == ["1", "3", "1", "1024", "257", "1024", "1"]
    assert not (folder / "cards" / "lazy").exists()


@pytest.mark.skipif(not shutil.which("hipcc"), reason="needs hipcc")
def test_the_same_source_compiles_as_hip(tmp_path):
    source, headers = SOURCES / "kernels" / "gpu.cu", PACKAGE / "include" / "carpool-shmem"
    command = ["hipcc", "--offload-arch=gfx90a", "-Wall", "-Werror", f"-I{headers}", "-c", source]
    subprocess.run(command, check=True, cwd=tmp_path, env={**os.environ, "HIP_PLATFORM": "amd"})
