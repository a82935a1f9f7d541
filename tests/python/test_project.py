"""The shape of the source, what is installed, and the code in the manual."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import carpool
from support import ROOT

FLOORS = {
    "base": 0,
    "device": 1,
    "protocol": 1,
    "syntax": 1,
    "client": 2,
    "daemon": 2,
    "formats": 2,
    "loader": 3,
    "transfer": 3,
    "preempt": 4,
    "shmem": 4,
    "ucx": 4,
    "pmix": 5,
    "launch": 5,
    "kernel_bench": 5,
    "cli": 5,
}
LIBRARY = Path(carpool.__file__).parent / "lib" / "libcarpool.so.1"


def output(*arguments, **options):
    return subprocess.check_output(arguments, text=True, **options)


def test_includes_point_only_to_lower_floors():
    edges = {
        (path.relative_to(ROOT / "src").parts[0], included)
        for path in (ROOT / "src").rglob("*.[ch]")
        for included in re.findall(r'#include "([^/"]+)', path.read_text())
    }
    assert ("client", "protocol") in edges
    assert {(a, b) for a, b in edges if a != b and FLOORS[b] >= FLOORS[a]} == set()


def test_the_library_exports_its_header_and_nothing_else():
    header = re.sub(r"typedef void .*", "", (ROOT / "include" / "carpool.h").read_text())
    declared = set(re.findall(r"\b(carpool_\w+)\(", header))
    symbols = re.findall(r" [A-Z] (\w+)@@(\S+)", output("nm", "-D", "--defined-only", LIBRARY))
    assert {name for name, node in symbols if node != "CARPOOL_PRIVATE"} == declared


def test_the_library_is_a_guest():
    imported = set(re.findall(r" U (\w+)", output("nm", "-D", "--undefined-only", LIBRARY)))
    assert "mmap" in imported or "mmap64" in imported
    assert not imported & {
        "exit",
        "_exit",
        "abort",
        "signal",
        "sigaction",
        "stdout",
        "stderr",
        "puts",
    }
    needed = re.findall(r"NEEDED +(\w+)", output("objdump", "-p", LIBRARY))
    assert set(needed) - {"ld"} == {"libsodium", "libc"}


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """A plain build, without optimisation to save time, installed, and then moved."""
    folder = tmp_path_factory.mktemp("c")
    output("cmake", "-S", ROOT, "-B", folder / "build", "-G", "Ninja", "-DCMAKE_BUILD_TYPE=None")
    output("cmake", "--build", folder / "build")
    output("cmake", "--install", folder / "build", "--prefix", folder / "installed")
    (folder / "build").rename(folder / "gone")
    return (folder / "installed").rename(folder / "moved")


def test_the_segment_example_with_pkg_config(prefix, tmp_path, folder, monkeypatch):
    (package,) = prefix.rglob("carpool.pc")
    flags = output("pkg-config", "--cflags", "--libs", package).split()
    program = tmp_path / "segment"
    output("cc", ROOT / "examples" / "segment.c", "-o", program, *flags)
    monkeypatch.delenv("CARPOOL_SOCKET")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder))
    environment = {**os.environ, "LD_LIBRARY_PATH": str(package.parents[1])}
    try:
        first = output(program, env=environment)
        assert first.startswith("hello from process")
        assert output(program, env=environment) == first
    finally:
        output(prefix / "bin" / "carpool", "stop", "--force")


def test_the_transfer_example_with_cmake(prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.21)
        project(user C)
        find_package(carpool 0.1 REQUIRED)
        add_executable(transfer "{ROOT}/examples/transfer.c")
        target_link_libraries(transfer carpool::carpool)""")
    output("cmake", "-S", tmp_path, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    output("cmake", "--build", tmp_path)
    with subprocess.Popen([tmp_path / "transfer"], stdout=subprocess.PIPE, text=True) as target:
        try:
            assert (
                output(tmp_path / "transfer", target.stdout.readline().strip())
                == "sent by mapped\n"
            )
            assert (target.stdout.read(), target.wait()) == ('received "hello"\n', 0)
        finally:
            target.kill()


def test_openshmem_with_its_wrapper_pkg_config_and_cmake(prefix, tmp_path):
    ring, (package,) = ROOT / "examples" / "ring.c", prefix.rglob("carpool-shmem.pc")
    output(prefix / "bin" / "carpool-oshcc", ring, "-o", tmp_path / "wrapped")
    flags = output("pkg-config", "--cflags", "--libs", package).split()
    output("cc", ring, "-o", tmp_path / "flagged", *flags, f"-Wl,-rpath,{package.parents[1]}")
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.21)
        project(user C)
        find_package(carpool REQUIRED)
        add_executable(found "{ring}")
        target_link_libraries(found carpool::shmem)""")
    output("cmake", "-S", tmp_path, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    output("cmake", "--build", tmp_path)
    for name in "wrapped", "flagged", "found":
        said = output(prefix / "bin" / "carpool-oshrun", "-np", "2", tmp_path / name)
        assert said == "2 PEs were sent 3 in all\n"
    assert not (prefix / "include" / "shmem.h").exists()


def test_the_header_is_also_cpp():
    output(
        "c++",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-fsyntax-only",
        "-xc++",
        ROOT / "include" / "carpool.h",
    )


PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_in_the_manual_runs(page, tmp_path, distilgpt2):
    (tmp_path / "path" / "to").mkdir(parents=True)
    (tmp_path / "path" / "to" / "distilgpt2").symlink_to(distilgpt2)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    output(sys.executable, "-c", code, cwd=tmp_path)
