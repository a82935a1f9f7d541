"""OpenSHMEM's routines and memory. The cases themselves are in tests/shmem."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import carpool
from pes import (
    FAMILIES,
    OSHRUN,
    SOURCES,
    TOOLS,
    begin,
    build,
    finish,
    launch,
    passed_cases,
    written_cases,
)
from support import COMMAND, MIB, ROOT, eventually, listing, used

pytestmark = pytest.mark.slow

RING = ROOT / "examples" / "ring.c"


@pytest.mark.parametrize(
    ("pes", "transport"),
    [*((pes, "mapped") for pes in (1, 2, 3, 8)), *((pes, "tcp") for pes in (1, 2, 3, 5))],
)
def test_the_specification(cases, pes, transport):
    output, complaints = launch(
        pes, cases, *FAMILIES, "say_transports", CARPOOL_TRANSPORT=transport
    )
    assert (passed_cases(output), complaints) == (written_cases(), "")
    assert output.splitlines()[-pes - 1 : -1] == ["mapped"] + [transport] * (pes - 1)


def test_the_specification_when_one_pe_asks_for_encryption(cases):
    asks = 'case $CARPOOL_LAUNCH in 1/*) export CARPOOL_ENCRYPT=1;; esac; exec "$@"'
    options = {"CARPOOL_TRANSPORT": "tcp", "SHMEM_DEBUG": 1}
    output, said = launch(4, "sh", "-c", asks, "sh", cases, *FAMILIES, **options)
    assert passed_cases(output) == written_cases()
    assert said.count("by tcp, encrypted") == said.count("by tcp") == 12


def test_small_operations_take_no_memory_no_other_thread_and_few_sends(tmp_path):
    frugal = build(tmp_path / "frugal", SOURCES / "programs" / "frugal.c", "-D_GNU_SOURCE")
    first, second = launch(2, frugal, CARPOOL_TRANSPORT="tcp")[0].splitlines()
    for allocations, sends in map(str.split, (first, second)):
        assert int(allocations) == 0 and int(sends) < 100


def test_the_specification_over_ucx(cases):
    ucx = {"CARPOOL_TRANSPORT": "ucx", "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    output, _ = launch(2, cases, *FAMILIES, "say_transports", **ucx)
    assert passed_cases(output) == written_cases() and "\nucx\n" in output


def test_the_specification_with_some_pes_mapped_and_some_not(cases):
    apart = 'case $CARPOOL_LAUNCH in [25]/*) export CARPOOL_TRANSPORT=tcp;; esac; exec "$@"'
    output, _ = launch(6, "sh", "-c", apart, "sh", cases, *FAMILIES, "say_transports")
    assert passed_cases(output) == written_cases()
    assert [word == "mapped" for word in output.split()[-8:-2]] == [1, 1, 0, 1, 1, 0]


def test_more_pes_than_meet_in_two_rounds(cases):
    names = ["back_to_back_on_overlapping_teams", "active_sets_restore_their_work_array"]
    assert len(passed_cases(launch(67, cases, *names)[0])) == 2


def test_a_hundred_thousand_collectives_on_too_few_cores(cases):
    assert "mixed_collectives" in launch(5, cases, "long")[0]


def test_limits_are_refused_with_the_reason(cases):
    output, complaints = launch(2, cases, "limits")
    assert len(output.splitlines()) == 2
    for words in "at most 256 teams", "raise SHMEM_SYMMETRIC_SIZE", "24 is not a power of two":
        assert words in complaints


@pytest.mark.parametrize(
    ("name", "value", "blocks"),
    [("SHMEM", "24m", 3), ("SHMEM", ".04Gxyz", 5), ("SMA", "16777216", 2), ("SHMEM", "0", 0)],
)
def test_the_heap_has_the_size_that_is_asked_for(cases, name, value, blocks):
    output, _ = launch(2, cases, "fill_the_heap", **{f"{name}_SYMMETRIC_SIZE": value})
    assert output.split()[:2] == [str(blocks)] * 2


@pytest.mark.parametrize("value", ["lots", "-1", "5x", "1,5G", "nan", "900T"])
def test_a_bad_size_is_named(cases, value):
    _, complaints = launch(2, cases, "rma", status=1, SHMEM_SYMMETRIC_SIZE=value)
    assert f'SHMEM_SYMMETRIC_SIZE is "{value}"' in complaints


def test_the_standard_variables_print(cases):
    version = f"Carpool {carpool.__version__}, OpenSHMEM 1.6\n"
    assert launch(2, cases, "say_transports", SMA_VERSION=1)[0].count(version) == 1
    assert "SHMEM_SYMMETRIC_SIZE" in launch(1, cases, "say_transports", SHMEM_INFO=1)[0]
    assert "2 of 2 PEs are mapped" in launch(2, cases, "say_transports", SHMEM_DEBUG=1)[1]


def backed(pid):
    (heap,) = [fd for fd in Path(f"/proc/{pid}/fd").iterdir() if "heap" in str(fd.resolve())]
    return heap.stat().st_blocks * 512


def test_the_heap_is_backed_and_charged_as_it_is_allocated(cases):
    job = begin(OSHRUN, "-np", 2, cases, "allocate_on_demand")
    for mebibytes, is_given in (100, True), (600, False), (70, True), (0, False):
        print(mebibytes, file=job.stdin, flush=True)
        assert job.stdout.readline() == f"{is_given:d}\n"
        wanted = mebibytes * MIB * is_given
        eventually(lambda wanted=wanted: used() == 2 * wanted)
        rows = [row for row in listing("ps") if row["job"] == "cases"]
        eventually(lambda r=rows, w=wanted: [backed(row["pid"]) for row in r] == [w, w])
    subprocess.run([COMMAND, "set", "cases", "--priority", "7"], check=True)
    assert [row["priority"] for row in listing("ps") if row["job"] == "cases"] == [7, 7]
    assert "shmem_malloc: cannot allocate 600 MiB" in finish(job)[1]


def test_a_quota_binds_the_whole_job(cases):
    job = begin(COMMAND, "run", "--memory", "50M", "--", OSHRUN, "-np", 2, cases, "fill_the_heap")
    output, complaints = finish(job)
    assert output.split()[:2] == ["3", "3"] and "quota" in complaints


@pytest.mark.parametrize(
    "flags",
    [
        "-O2",
        "-no-pie -fno-pic",
        "-Wl,-z,norelro",
        "-Wl,-z,now -Wl,--as-needed",
        "-fsanitize=address -O1",
        "-std=c11 -pedantic",
    ],
)
def test_globals_are_symmetric_however_the_program_is_built(tmp_path, flags):
    ring = build(tmp_path / "ring", RING, *flags.split())
    fixed = ["setarch", "--addr-no-randomize"] if "sanitize" in flags else []
    assert launch(3, *fixed, ring) == ("3 PEs were sent 6 in all\n", "")


def test_gigabytes_of_untouched_globals_take_no_memory(tmp_path):
    (tmp_path / "big.c").write_text("""
        #include <shmem.h>
        #include <stdio.h>
        #include <sys/resource.h>
        static char big[3L << 30], small;
        int main(void) {
            struct rusage usage;
            shmem_init();
            shmem_char_p(big + sizeof big - 1, 1, !shmem_my_pe());
            shmem_char_p(&small, 2, !shmem_my_pe());
            shmem_finalize();
            getrusage(RUSAGE_SELF, &usage);
            printf("%d\\n", big[sizeof big - 1] + small + (usage.ru_minflt > 10000));
        }""")
    big = build(tmp_path / "big", tmp_path / "big.c", "-mcmodel=medium")
    assert launch(2, big)[0] == "3\n3\n"


def test_cpp_and_a_profiler(tmp_path):
    source = SOURCES / "programs"
    for compiler in "c++", "clang++":
        options = {"compiler": "carpool-oshc++", "CARPOOL_CXX": compiler}
        launch(3, build(tmp_path / "cpp", source / "overloads.cpp", **options))
    assert launch(2, build(tmp_path / "profiled", source / "profiled.c"))[0] == "1\n1\n"


def test_a_type_without_a_routine_does_not_compile(tmp_path):
    (tmp_path / "a.c").write_text(
        "#include <shmem.h>\nvoid f(float *x) { shmem_atomic_inc(x, 0); }"
    )
    job = begin(TOOLS / "carpool-oshcc", "-c", tmp_path / "a.c", "-o", tmp_path / "a.o")
    assert "no_routine_for_this_type" in finish(job, 1)[1]


def test_the_library_exports_its_headers_and_nothing_else(tmp_path):
    (tmp_path / "a.c").write_text("#include <pshmem.h>\n#include <shmemx_opencl.h>\n")
    text, _ = finish(begin(TOOLS / "carpool-oshcc", "-std=c99", "-E", tmp_path / "a.c"))
    declared = set(re.findall(r"\b(p?(?:sh[mrf]\w+|start_pes|_my_pe|_num_pes)) *\(", text))
    library = Path(carpool.__file__).parent / "lib" / "libcarpool-shmem.so.1"
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    assert len(declared) > 3000 and set(re.findall(r" [TW] (?!carpool_)(\w+)", symbols)) == declared


def standard_path():
    folder = finish(begin(TOOLS / "carpool-oshcc", "--showme:bindir"))[0].strip()
    return f"{folder}:{os.environ['PATH']}"


def test_the_standard_names_are_in_a_folder_of_their_own(tmp_path):
    orders = (
        f"oshcc {RING} -o a && oshc++ -x c++ {RING} -o b && oshrun -np 2 ./a && oshrun -n 3 ./b"
    )
    output, _ = finish(begin("sh", "-c", f"cd {tmp_path} && {orders}", PATH=standard_path()))
    assert output == "2 PEs were sent 3 in all\n3 PEs were sent 6 in all\n"
    assert not (TOOLS / "oshcc").exists()


@pytest.mark.timeout(600)
def test_shmem4py_installs_as_the_manual_says(tmp_path):
    (recipe,) = re.findall(".*pip install shmem4py.*", (ROOT / "docs" / "openshmem.md").read_text())
    quickly = {"CFLAGS": "-O0 -g0 -w", "PIP_NO_CACHE_DIR": "1"}
    path = f"{TOOLS}:{os.environ['PATH']}"
    order = f"{recipe} --target {tmp_path}"
    subprocess.run(order, shell=True, check=True, env={**os.environ, **quickly, "PATH": path})
    code = """if True:
        from shmem4py import shmem
        me, count, total = shmem.my_pe(), shmem.zeros(1, "l"), shmem.zeros(1, "l")
        shmem.atomic_add(count, me + 1, (me + 1) % 3)
        shmem.barrier_all()
        shmem.sum_reduce(total, count, team=shmem.TEAM_WORLD.split_strided(0, 1, 3))
        print(total[0], end="")"""
    assert launch(3, sys.executable, "-c", code, PYTHONPATH=tmp_path)[0] == "666"
