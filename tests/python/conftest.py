"""Each test gets its own folder, secret and daemon, and leaves no process behind."""

import gc
import os
import signal
import socket
import tempfile
from pathlib import Path

import hypothesis
import pytest

from pairs import ROUTES, Pair
from support import Child, Daemon

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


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
def daemon(folder, monkeypatch):
    (folder / "secret").write_text("a secret for tests\n")
    (folder / "secret").chmod(0o644)
    for name in ("CARPOOL_NAMESPACE", "CARPOOL_TRANSPORT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CARPOOL_SOCKET", str(folder / "socket"))
    monkeypatch.setenv("CARPOOL_SECRET_FILE", str(folder / "secret"))
    running = Daemon("--pool", "host=1G")
    yield running
    gc.collect()
    if running.process.poll() is None:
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
