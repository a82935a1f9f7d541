"""What is particular to UCX. The suite has the system's, and here a current one too."""

import importlib.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import carpool
from pairs import SIZE, Pair, noise
from support import MIB, needs_root

pytestmark = pytest.mark.slow

CURRENT = Path(importlib.util.find_spec("libucx").origin).parent / "lib"
# Tests of the engine's own books and messages, in which UCX's version has no part.
ABOVE_UCX = ["notification", "metadata", "registered", "refused", "ctrl_c", "old_value", "by_id"]
ABOVE_UCX += ["one_peer", "unequal_ranks", "does_not_signal", "in_the_sleep", "sleep_that_fails"]
JOIN = """engine = carpool.TransferEngine(); engine.register(b'x', 'x')
peer = engine.connect(engine.address, 'ucx')"""


@pytest.mark.timeout(400)
def test_the_suite_passes_with_a_current_ucx(spawn):
    child = spawn(LD_LIBRARY_PATH=str(CURRENT))
    child(JOIN + "; peer.region('x')")
    assert str(CURRENT) in Path(f"/proc/{child.pid}/maps").read_text()
    names = ("transfers", "transfer_faults", "atomics", "suspension", "network")
    files = [Path(__file__).with_name(f"test_{name}.py") for name in names]
    chosen = f"ucx and not ({' or '.join(ABOVE_UCX)})"
    order = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen, *files]
    result = subprocess.run(
        order, env={**os.environ, "LD_LIBRARY_PATH": CURRENT}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-5000:]


@pytest.mark.parametrize("libraries", ["", str(CURRENT)], ids=["system", "current"])
def test_ucx_is_a_quiet_guest(spawn, libraries, capfd):
    child = spawn(LD_LIBRARY_PATH=libraries)
    child("""
import ctypes, pathlib, subprocess
def state():
    status = pathlib.Path('/proc/self/status').read_text()
    caught = int(status.split('SigCgt:')[1].split()[0], 16) & 0x7FFFFFFF
    calls = (ctypes.CDLL('libc.so.6')[name] for name in ('mmap', 'munmap', 'madvise', 'brk'))
    variables = subprocess.getoutput("env | sort")
    return caught, variables, [ctypes.string_at(call, 16) for call in calls]
""")
    before = child("state()")
    child(JOIN + "; peer.read(engine.register(bytearray(1)), peer.region('x'), [(0, 0, 1)]).wait()")
    assert child("state()") == before
    child("engine.close()")
    assert capfd.readouterr() == ("", "")


def test_without_the_plugin_ucx_fails_by_name(spawn, folder):
    ignored = shutil.ignore_patterns("libcarpool-ucx*")
    shutil.copytree(Path(carpool.__file__).parent, folder / "carpool", ignore=ignored)
    with pytest.raises(OSError, match=r"plugin for UCX does not load.*libcarpool-ucx"):
        spawn(PYTHONPATH=str(folder))(JOIN + "; peer.region('x')")


def test_an_engine_that_is_set_to_tcp_refuses_ucx(spawn):
    with pytest.raises(OSError, match="refuses it"):
        Pair(spawn(CARPOOL_TRANSPORT="tcp"), "ucx")


@needs_root
def test_another_user_is_refused_ucx(spawn):
    with pytest.raises(OSError, match="another user"):
        Pair(spawn().become(61001), "ucx")


def test_a_fence_waits_for_a_stopped_peers_answer(spawn):
    engine, writer = carpool.TransferEngine(), spawn()
    region = engine.register(bytearray(8), "kv", "rw")
    writer("kv = carpool.TransferEngine().connect(to, 'ucx').region('kv')", to=engine.address)
    writer.stop()
    for call in (region.fence, region.deregister):
        with pytest.raises(TimeoutError, match="by UCX"):
            call(timeout=0.3)
    writer.kill()
    region.deregister(timeout=30)


def test_a_target_outlives_a_write_that_was_given_up_while_it_was_stopped(spawn):
    pair = Pair(spawn(), "ucx")
    pair.write([(0, 0, SIZE)]).wait()
    time.sleep(0.01)
    pair.far.stop()
    with pytest.raises(carpool.DeadlineExceeded):
        pair.write([(0, 0, SIZE)], deadline=0.1).wait()
    pair.far.resume()
    pair.far("region.fence(timeout=30); time.sleep(0.1)")


# As an RDMA adapter does, which UCX always asks for the right to write.
REFUSE_READ_ONLY = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/mman.h>
#include <ucp/api/ucp.h>
ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *what, ucp_mem_h *made) {
    typeof(ucp_mem_map) *real = dlsym(dlopen("libucp.so.0", RTLD_LAZY), "ucp_mem_map");
    void *page = (void *)((uintptr_t)what->address & -4096L);
    return madvise(page, 1, MADV_POPULATE_WRITE) ? UCS_ERR_IO_ERROR : real(context, what, made);
}"""


def test_what_ucx_cannot_register_is_staged_on_either_side(spawn, folder):
    build = ["cc", "-xc", "-", "-shared", "-fPIC", "-o", folder / "adapter.so"]
    subprocess.run(build, input=REFUSE_READ_ONLY, text=True, check=True)
    data, size = noise(2, 20 * MIB), 20 * MIB
    carpool.publish("sealed", {"bytes": data}).close()
    far, near = (spawn(LD_PRELOAD=str(folder / "adapter.so")) for _ in range(2))
    for each in far, near:
        each("engine, plain = carpool.TransferEngine(), np.zeros(size, np.uint8)", size=size)
        each("sealed = engine.register(carpool.open('sealed'), 'sealed')")
        each("mine = engine.register(plain, 'plain', 'rw')")
    near("peer = engine.connect(to, 'ucx')", to=far("engine.address"))
    near("peer.read(mine, peer.region('sealed'), [(0, 0, size)]).wait()")
    near("peer.write(sealed, peer.region('plain'), [(0, 0, size)]).wait()")
    assert near("peer.region('sealed').transport") == "ucx"
    assert all(np.array_equal(each("plain"), data) for each in (far, near))
    ids = np.random.default_rng(1).permutation(size // 4096)
    near("blocks = mine.blocks(4096), range(len(ids)), peer.region('sealed').blocks(4096)", ids=ids)
    near("peer.read_blocks(*blocks, ids).wait()")
    assert np.array_equal(near("plain"), data.reshape(-1, 4096)[ids].ravel())
