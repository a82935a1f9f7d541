"""Uses an installed package, so that each library inside it has work to do.

With "bare", the machine must lack those libraries, UCX and PMIx. Else it must have the last two,
and OpenSSL.
"""

import ctypes
import json
import os
import pty
import select
import subprocess
import sys
import tempfile
from pathlib import Path

import carpool

TOOLS, LIBRARIES = Path(sys.executable).parent, Path(carpool.__file__).parent / "lib"
IS_BARE = sys.argv[1:] == ["bare"]
PE = f"""import ctypes
shmem = ctypes.CDLL("{LIBRARIES}/libcarpool-shmem.so.1")
shmem.shmem_init(); print(end=str(shmem.shmem_n_pes()), flush=True); shmem.shmem_finalize()"""


def output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True, timeout=60)


def use_segments(folder: Path) -> None:
    header = json.dumps({"a": {"dtype": "U8", "shape": [5], "data_offsets": [0, 5]}}).encode()
    path = folder / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"hello")
    output(TOOLS / "carpool", "load", "by-command", path)
    for segment in carpool.open("by-command"), carpool.load("by-python", path):
        assert bytes(segment.tensors()["a"]) == b"hello"


def transfer(transport: str, encrypt: bool = False) -> None:
    with (
        carpool.TransferEngine("127.0.0.1:0" if encrypt else None, encrypt=encrypt) as target,
        carpool.TransferEngine(encrypt=encrypt) as source,
    ):
        memory = carpool.alloc(5)
        target.register(memory, "memory", "rw")
        peer = source.connect(target.address, transport)
        peer.write(source.register(b"hello"), peer.region("memory"), [(0, 0, 5)]).wait()
        assert bytes(memory) == b"hello"


def use_plugins() -> None:
    if IS_BARE:
        try:
            transfer("ucx")
        except OSError as error:
            assert "libucp" in str(error), error
        else:
            raise AssertionError("UCX is here")
        return
    transfer("tcp", encrypt=True)
    transfer("ucx")
    mpirun = [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--mca",
        "oob_tcp_if_include",
        "lo",
    ]
    standard = Path(output(TOOLS / "carpool-oshcc", "--showme:bindir").strip())
    for launcher in mpirun, [standard / "oshrun"]:
        assert output(*launcher, "-np", "2", sys.executable, "-c", PE) == "22"


def use_launchers() -> None:
    assert output(TOOLS / "carpool-oshrun", "-np", "3", sys.executable, "-c", PE) == "333"
    program = "print(open('/proc/self/maps').read())"
    assert "preload" in output(TOOLS / "carpool", "run", "--", sys.executable, "-c", program)
    for name in "cuda", "opencl":
        ctypes.CDLL(str(LIBRARIES / f"libcarpool-{name}.so.1"), os.RTLD_NOW)
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    assert len([path for path in mapped if "libcarpool.so" in path]) == 1


def use_top(terminal: str) -> None:
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "env": {**os.environ, "TERM": terminal}}
    with subprocess.Popen([TOOLS / "carpool", "top"], **streams) as top:
        screen = b""
        while b"host" not in screen and select.select([ours], [], [], 10)[0]:
            screen += os.read(ours, 65536)
        os.write(ours, b"q")
    assert top.returncode == 0 and b"host" in screen and b"\x1b[" in screen, screen


def main() -> None:
    for name in "sodium", "jansson", "yajl", "ncursesw", "zstd", "lz4":
        assert not (IS_BARE and list(Path("/usr").rglob(f"lib{name}.so*")))
    with tempfile.TemporaryDirectory() as folder:
        os.environ.pop("CARPOOL_SOCKET", None)
        os.environ.update(XDG_RUNTIME_DIR=folder, XDG_CONFIG_HOME=folder, CARPOOL_INTERFACE="lo")
        os.environ.update(UCX_TLS="tcp", UCX_NET_DEVICES="lo")
        try:
            use_segments(Path(folder))
            transfer("mapped")
            transfer("tcp")
            use_plugins()
            use_launchers()
            use_top("xterm-256color" if IS_BARE else "rxvt")  # built in, and not
        finally:
            output(TOOLS / "carpool", "stop", "--force")
    print(f"It works with Python {sys.version.split()[0]} and {os.confstr('CS_GNU_LIBC_VERSION')}")


main()
