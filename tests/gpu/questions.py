"""Asks the CUDA driver what its documents leave open. It uses no part of Carpool. Each question has
a process of its own; "no" is an answer, and only a question that cannot be asked is a failure."""

import ctypes
import fcntl
import mmap
import os
import socket
import statistics
import struct
import subprocess
import sys
import time
from ctypes import byref, c_int, c_uint32, c_uint64

MIB = 2**20
BY_FD, PORTABLE_AND_MAPPED, READ_ONLY, AT_LEAST = 1, 3, 8, 0
PROPERTIES = struct.pack("IIIi16x", 1, BY_FD, 1, 0)


class RefusedError(Exception):
    pass


def cu(name, *arguments):
    wide = [c_uint64(each) if isinstance(each, int) else each for each in arguments]
    if result := getattr(cu.library, name)(*wide):
        raise RefusedError(f"{name} gives error {result}")


def make(name, *arguments, kind=c_uint64):
    cu(name, byref(made := kind()), *arguments)
    return made.value


def start(context=True):
    cu.library = ctypes.CDLL("libcuda.so.1")
    cu("cuInit", 0)
    if context:
        device = make("cuDeviceGet", 0, kind=c_int)
        cu("cuCtxPushCurrent_v2", make("cuDevicePrimaryCtxRetain", device))


def create(size):
    return make("cuMemCreate", size, PROPERTIES, 0)


def export(handle):
    return make("cuMemExportToShareableHandle", handle, BY_FD, 0, kind=c_int)


def map_handle(handle, size):
    address = make("cuMemAddressReserve", size, 0, 0, 0)
    cu("cuMemMap", address, size, 0, handle, 0)
    cu("cuMemSetAccess", address, size, struct.pack("IiI", 1, 0, 3), 1)
    return address


def read(address, size):
    stream, room = make("cuStreamCreate", 1), ctypes.create_string_buffer(size)
    cu("cuMemcpyAsync", room, address, size, stream)
    cu("cuStreamSynchronize", stream)
    return room.raw


def fd_from_a_killed_exporter(**environment):
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        try:
            os.environ.update(environment)
            start()
            handle, stream = create(2 * MIB), make("cuStreamCreate", 1)
            cu("cuMemsetD8Async", map_handle(handle, 2 * MIB), 42, 2 * MIB, stream)
            cu("cuStreamSynchronize", stream)
            socket.send_fds(theirs, [b"x"], [export(handle)])
        finally:
            os.kill(os.getpid(), 9)
    theirs.close()
    (fd,) = socket.recv_fds(ours, 1, 1)[1]
    os.wait()
    return fd


def verdict(attempt):
    try:
        return "yes" if attempt() is not False else "no: the bytes are wrong"
    except RefusedError as refusal:
        return f"no: {refusal}"


def holds_the_bytes(fd):
    handle = make("cuMemImportFromShareableHandle", fd, BY_FD)
    return read(map_handle(handle, 2 * MIB), 2 * MIB) == bytes([42]) * (2 * MIB)


def fd_keeps_memory():
    """Does an fd in a process without a context keep memory after its exporter is killed?"""
    fd = fd_from_a_killed_exporter()
    time.sleep(1)
    start()
    return verdict(lambda: holds_the_bytes(fd))


def export_again():
    """Can an imported handle be exported again?"""
    fd = fd_from_a_killed_exporter()
    start()
    return verdict(lambda: export(make("cuMemImportFromShareableHandle", fd, BY_FD)))


def import_from_a_hidden_card():
    """Can memory be imported from a card that this process cannot see?"""
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    try:
        fd = fd_from_a_killed_exporter(CUDA_VISIBLE_DEVICES=cards[1])
    except (IndexError, ValueError):
        return "unknown: it takes two cards"
    os.environ["CUDA_VISIBLE_DEVICES"] = cards[0]
    start()
    return verdict(lambda: holds_the_bytes(fd))


def mapping_beside_copies():
    """Which calls wait for queued work? Microseconds, idle and with work queued."""
    start()
    work, size, times = Background(), 32 * MIB, []
    for count in 0, 0, 8:
        work.issue(count, 100, False)
        times.append(time_one_extent(size))
        is_pending = work.done.value < work.issued
        cu("cuStreamSynchronize", work.stream)
    figures = ", ".join(f"{step} {times[1][step]:.0f} / {times[2][step]:.0f}" for step in times[0])
    return f"{figures}; the work had {'not ' * is_pending}ended by then"


def without_context():
    """Can memory be created, exported and released without a context?"""
    start(context=False)
    return verdict(lambda: (export(handle := create(2 * MIB)), cu("cuMemRelease", handle)))


def register_memfd():
    """Does cuMemHostRegister take a memfd?"""
    start()
    libc = ctypes.CDLL(None)
    libc.mmap.restype = c_uint64
    answers = []
    for sealed in False, True:
        fd = os.memfd_create("question", os.MFD_ALLOW_SEALING)
        os.write(fd, bytes([7]) * (2 * MIB))
        if sealed:
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)
            fd = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
        rights = mmap.PROT_READ | (0 if sealed else mmap.PROT_WRITE)
        address = libc.mmap(None, c_uint64(2 * MIB), rights, mmap.MAP_SHARED, fd, c_uint64(0))

        def attempt(address=address, flags=PORTABLE_AND_MAPPED | (READ_ONLY if sealed else 0)):
            cu("cuMemHostRegister_v2", address, 2 * MIB, flags)
            return read(make("cuMemHostGetDevicePointer_v2", address, 0), 8) == bytes([7]) * 8

        answers.append(f"{'sealed' if sealed else 'writable'}: {verdict(attempt)}")
    return "; ".join(answers)


def time_one_extent(size):
    def timed(step, action, *arguments):
        began = time.perf_counter()
        result = action(*arguments)
        times[step] = (time.perf_counter() - began) * 1e6
        return result

    times = {}
    handle = timed("create", create, size)
    fd = timed("export", export, handle)
    imported = timed("import", make, "cuMemImportFromShareableHandle", fd, BY_FD)
    address = timed("map", map_handle, imported, size)
    timed("unmap", cu, "cuMemUnmap", address, size)
    cu("cuMemAddressFree", address, size)
    cu("cuMemRelease", imported)
    os.close(fd)
    timed("release", cu, "cuMemRelease", handle)
    return times


def costs():
    """What do the calls cost, by size? Medians, in microseconds."""
    start()
    cu("cuMemGetInfo_v2", byref(free := c_uint64()), byref(c_uint64()))
    lines = [""]
    for size in (size * MIB for size in (2, 32, 256, 2048, 16384) if size * MIB < free.value):
        runs = [time_one_extent(size) for _ in range(5)]
        medians = (f"{step} {statistics.median(run[step] for run in runs):.0f}" for step in runs[0])
        lines.append(f"  {size // MIB} MiB: {', '.join(medians)}")
    return "\n".join(lines)


class Background:
    """Issues fills of 256 MiB, each followed by a count that the host can read."""

    def __init__(self):
        self.address, self.stream = (
            map_handle(create(256 * MIB), 256 * MIB),
            make("cuStreamCreate", 1),
        )
        pinned = make("cuMemHostAlloc", 4096, 2)
        self.on_card = make("cuMemHostGetDevicePointer_v2", pinned, 0)
        self.done, self.gate = c_uint32.from_address(pinned), c_uint32.from_address(pinned + 64)
        self.done.value, self.gate.value, self.issued = 0, 1, 0

    def issue(self, count, depth, waits):
        for _ in range(count):
            while self.issued - self.done.value >= depth:
                cu.library.cuStreamQuery(c_uint64(self.stream))
            if waits:
                cu("cuStreamWaitValue32_v2", self.stream, self.on_card + 64, 1, AT_LEAST)
            self.issued += 1
            cu("cuMemsetD8Async", self.address, 1, 256 * MIB, self.stream)
            cu("cuStreamWriteValue32_v2", self.stream, self.on_card, self.issued, 0)

    def seconds_each(self, count, depth, waits):
        began = time.perf_counter()
        self.issue(count, depth, waits)
        cu("cuStreamSynchronize", self.stream)
        return (time.perf_counter() - began) / count

    def seconds_to_stop(self, count, depth, waits):
        self.issue(count, depth, waits)
        self.gate.value, seen = 0, self.done.value
        began = last = time.perf_counter()
        while (now := time.perf_counter()) - last < 0.01:
            seen, last = self.done.value, last if self.done.value == seen else now
        self.gate.value = 1
        cu("cuStreamSynchronize", self.stream)
        return last - began


def gates():
    """How near does holding the launch call come to stream waits?"""
    start()
    work = Background()
    alone = min(work.seconds_each(4, 100, False) for _ in range(2))
    count, held = max(int(0.02 / alone), 2), max(round(0.001 / alone), 2)
    ways = {"no gate": (100, False), "held calls": (held, False), "stream waits": (100, True)}
    lines = [""]
    for name, way in ways.items():
        each = statistics.median(work.seconds_each(count, *way) for _ in range(5))
        stop = statistics.median(work.seconds_to_stop(count, *way) for _ in range(5))
        lines.append(f"  {name}: {each * 1e6:.1f} us a command; stops in {stop * 1e6:.0f} us")
    return "\n".join(lines)


QUESTIONS = [
    fd_keeps_memory,
    export_again,
    import_from_a_hidden_card,
    without_context,
    register_memfd,
    costs,
    mapping_beside_copies,
    gates,
]

if __name__ == "__main__":
    if len(sys.argv) > 1:
        question = QUESTIONS[int(sys.argv[1])]
        print(question.__doc__, end=" ", flush=True)
        print(question())
    else:
        runs = [subprocess.run([sys.executable, __file__, str(i)]) for i in range(len(QUESTIONS))]
        sys.exit(any(run.returncode for run in runs))
