"""Each test gets its own folder, secret and daemon, leaves no process behind, and must
leave the daemon's books in order."""

import contextlib
import fcntl
import gc
import os
import signal
import socket
import tempfile
from pathlib import Path

import pytest

import pes
from devices import DOUBLED, KINDS, Device
from pairs import ROUTES, Pair
from support import ROOT, Child, Daemon

with contextlib.suppress(ImportError):  # scripts/gpu-check runs without it
    import hypothesis

    hypothesis.settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=60,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--kind", choices=KINDS, help="run the device tests on this kind alone")
    parser.addoption("--real", action="store_true", help="use the machine's drivers, not doubles")
    parser.addoption("--doubles", type=Path, default=ROOT / "build" / "gcc" / "doubles")
    parser.addoption("--cuda-vllm", type=Path, default=ROOT / "build" / "vllm", help="its folder")
    parser.addoption("--soak", type=float, default=9, help="seconds that the soak lasts")
    parser.addoption("--all-work", action="store_true", help="all of bench/workloads, not a part")


def pytest_configure(config):
    # Or a thread that outlasts its test could start a daemon, and later tests would talk to that.
    os.environ["CARPOOL_SOCKET"] = "/nonexistent/between-tests"
    config.addinivalue_line("markers", "kinds(*kinds): the kinds of device that a test is for")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        marker, only = metafunc.definition.get_closest_marker("kinds"), metafunc.config.option.kind
        kinds = [kind for kind in (marker.args if marker else KINDS) if only in (None, kind)]
        metafunc.parametrize("device", kinds, indirect=True)


def pytest_collection_finish():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    gc.freeze()  # so that collecting after each test is quick


@pytest.fixture
def folder():
    """Its path is short enough for a socket, and other users can reach it."""
    with tempfile.TemporaryDirectory(prefix="carpool-test-", dir="/tmp") as path:
        os.chmod(path, 0o755)
        yield Path(path)


@pytest.fixture(autouse=True)
def daemon(request, folder, monkeypatch):
    (folder / "secret").write_text("a secret for tests\n")
    (folder / "secret").chmod(0o644)
    for name in ("CARPOOL_NAMESPACE", "CARPOOL_TRANSPORT", "CARPOOL_JOB", "CARPOOL_ENCRYPT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CARPOOL_SOCKET", str(folder / "socket"))
    monkeypatch.setenv("CARPOOL_SECRET_FILE", str(folder / "secret"))
    monkeypatch.setenv("CARPOOL_INTERFACE", "lo")
    monkeypatch.setenv("CARPOOL_SPILL_DIR", str(folder))
    monkeypatch.setenv("OCL_ICD_VENDORS", str(folder))  # finding PoCL takes a while
    for modules in Path(__file__).with_name("helpers"), request.path.parent:
        monkeypatch.setenv("PYTHONPATH", str(modules), prepend=os.pathsep)
    running = Daemon("--pool", "host=1G")
    yield running
    gc.collect()
    if running.process.poll() is None:
        try:
            with contextlib.suppress(ProcessLookupError):
                os.kill(running.pid, signal.SIGCONT)
            assert running.problems() == []
        finally:
            assert running.end() == 0


@pytest.fixture
def spawn(daemon):
    children = []

    def start(*arguments, **environment):
        children.append(Child(*arguments, **environment))
        return children[-1]

    yield start
    for child in children:
        child.kill()


@pytest.fixture
def restart(daemon):
    """restart(*arguments) replaces the test's daemon."""
    return daemon.replace


@pytest.fixture(scope="session")
def doubles(request):
    assert request.config.option.doubles.is_dir(), "scripts/test builds the doubles"
    return request.config.option.doubles.resolve()


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    """The program in tests/shmem, built once for all of pytest's workers."""
    base = tmp_path_factory.getbasetemp()
    program = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cases"
    with open(f"{program}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        sources = [*pes.SOURCES.glob("*.c"), *pes.SOURCES.glob("kernels/*.c")]
        flags = [
            "-D_GNU_SOURCE",
            "-rdynamic",
            f"-I{ROOT}/include",
            "-l:libcarpool.so.1",
            "-lOpenCL",
        ]
        return program if program.exists() else pes.build(program, *sources, *flags)


@pytest.fixture
def device(request, daemon, folder, monkeypatch):
    """Each kind in turn. On a double, a call that the vendor forbids fails the test."""
    kind = request.param
    if kind == "opencl":
        monkeypatch.delenv("OCL_ICD_VENDORS", raising=False)
        # What Carpool caches is the test's own. PoCL's compiled kernels are worth sharing.
        compiled = os.environ.get("POCL_CACHE_DIR", Path.home() / ".cache" / "pocl" / "kcache")
        monkeypatch.setenv("POCL_CACHE_DIR", str(compiled))
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    if kind in DOUBLED and not request.config.option.real:
        (folder / "cards").mkdir()
        monkeypatch.setenv("CARPOOL_DOUBLE_FOLDER", str(folder / "cards"))
        monkeypatch.setenv("LD_LIBRARY_PATH", str(request.getfixturevalue("doubles")), prepend=":")
        for name in ("CUDA", "HIP", "ASCEND_RT"):
            monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    chosen = Device(kind if kind == "host" else f"{kind}:0")
    daemon.replace(*chosen.pools)
    yield chosen
    violations = folder / "cards" / "violations"
    assert not violations.exists(), violations.read_text()


@pytest.fixture
def place(request, device, monkeypatch):
    """PyTorch's name for the device. On a double, children get the stand-in for CUDA's runtime."""
    monkeypatch.setenv("USE_HUB_KERNELS", "0")  # on a GPU, transformers would fetch some
    if device.is_double:
        runtime = request.getfixturevalue("doubles") / "runtime" / "libcudart.so.13"
        monkeypatch.setenv("LD_PRELOAD", str(runtime))
        monkeypatch.setenv("CARPOOL_DOUBLE_ORDINALS", "1")
    return str(device) if device.is_card else "cpu"


@pytest.fixture(scope="session")
def distilgpt2():
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download("distilbert/distilgpt2", allow_patterns=patterns))


@pytest.fixture(params=ROUTES)
def pair(request, spawn):
    if request.param == "tcp-ipv6":
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("this machine has no IPv6 loopback")
    joined = Pair(spawn(), request.param)
    yield joined
    joined.engine.close()
