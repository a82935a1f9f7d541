"""An OpenSHMEM job's hub, among connections that are not its PEs'."""

import select
import socket
import struct
from pathlib import Path

import pytest

import carpool
from support import eventually, fd_count

LIBRARY = str(Path(carpool.__file__).parent / "lib" / "libcarpool-shmem.so.1")
GREETING, JOIN, REFUSAL, OFFER, TABLE = 1, 2, 3, 4, 5
MESSAGE = struct.Struct("<IiiIQ64s")


class Hub:
    """In a process that has made a job's id."""

    def __init__(self, maker):
        self.maker = maker
        maker("import ctypes, resource; id = ctypes.create_string_buffer(256)")
        assert maker("ctypes.CDLL(path).shmemx_get_uniqueid(id)", path=LIBRARY) == 0
        self.name, self.ticket = struct.unpack_from("<8xQ16s", maker("id.raw"))

    def connect(self):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(f"\0carpool-hub-{self.name:016x}")
        connection.settimeout(30)
        return connection

    def join(self, pe, size, offers=True):
        connection = self.connect()
        connection.sendall(MESSAGE.pack(JOIN, pe, 1, 0, size, self.ticket))
        if offers:
            connection.sendall(MESSAGE.pack(OFFER, 0, 0, 0, 0, b""))
        assert receive(connection)[0] == GREETING
        return connection


def receive(connection):
    return MESSAGE.unpack(connection.recv(MESSAGE.size, socket.MSG_WAITALL))


@pytest.fixture
def hub(spawn):
    return Hub(spawn())


def test_silent_strangers_are_bounded_and_do_not_end_the_job(spawn):
    roomy, short = hubs = Hub(spawn()), Hub(spawn())
    firsts, before = [hub.join(0, 2) for hub in hubs], fd_count(roomy.maker.pid)
    short.maker("resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))")
    strangers = [hub.connect() for hub in hubs for _ in range(200)]
    eventually(lambda: fd_count(roomy.maker.pid) >= before + 128)
    assert not select.select([strangers[199]], [], [], 0.2)[0]
    assert fd_count(roomy.maker.pid) <= before + 129
    seconds = [hub.join(1, 2) for hub in hubs]
    assert [receive(each)[0] for each in firsts + seconds] == [TABLE] * 4


def test_every_pe_that_is_yet_to_join_has_a_place(hub):
    first = hub.join(0, 400)
    slow = [hub.connect() for _ in range(399)]
    assert {receive(each)[0] for each in slow} == {GREETING}
    for pe, each in enumerate(slow, 1):
        each.sendall(
            MESSAGE.pack(JOIN, pe, 1, 0, 400, hub.ticket) + MESSAGE.pack(OFFER, *[0] * 4, b"")
        )
    assert receive(first)[0] == TABLE


def test_a_hub_that_lacks_memory_says_so(hub):
    hub.maker("""
taken = int(open("/proc/self/status").read().split("VmData:")[1].split()[0]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (taken + 2 * 2**20, -1))  # Python may take 1 MiB
""")
    kind, *_, why = receive(hub.join(0, 65536, offers=False))
    assert kind == REFUSAL and b"out of memory" in why


def test_memory_may_run_out_as_soon_as_there_is_an_id(spawn):
    """On one processor, a new thread of this policy does not run until its creator waits."""
    maker = spawn()
    maker("""
import ctypes, resource
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
def run_out(path):
    id, library, none = ctypes.create_string_buffer(256), ctypes.CDLL(path), (4096, -1)
    status = library.shmemx_get_uniqueid(id)
    resource.setrlimit(resource.RLIMIT_DATA, none)
    time.sleep(0.05)
    resource.setrlimit(resource.RLIMIT_DATA, (-1, -1))
    return status
""")
    assert maker("run_out(path)", path=LIBRARY) == 0
