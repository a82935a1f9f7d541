"""The soak's workers. `soak.py FOLDER ROLE NAME` repeats a round that checks its own results, and
adds a byte to the file NAME for each."""

import contextlib
import fcntl
import itertools
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import carpool

MIB = 2**20


def noise(seed, size):
    return random.Random(seed).randbytes(size)


def segments(name):
    for seed in itertools.count(os.getpid() << 20):
        contents = seed.to_bytes(8, "little") + noise(seed, 50_000)
        carpool.publish(name, {"a": contents}, replace=True).close()
        for each in carpool.segments():
            with carpool.open(each.name) as segment:
                seen = bytes(segment)
            assert seen[8:] == noise(int.from_bytes(seen[:8], "little"), 50_000)
        yield


def turns(name):
    """The pool has room for one of the two at a time."""
    group = carpool.Group(name)
    with group.turn(timeout=60):
        buffer, contents = group.alloc(3 * MIB, device="opencl:0"), bytes(3 * MIB)
    for seed in itertools.count():
        with group.turn(timeout=60):
            assert buffer.read(0, 3 * MIB) == contents
            contents = noise(seed, MIB // 16) * 48
            buffer.write(contents)
        yield


def elastic(name):
    """The two are one job, whose quota holds what either wants alone. Each page has a mark."""
    page, generator = 64 << 10, random.Random(os.getpid())
    kv, marks = carpool.Group(name).elastic(64 * page, minimum=4 * page, page_size=page), []
    while True:
        count = min(len(marks) + generator.randrange(-16, 32), 56)
        if kv.wanted:
            count = min(count, len(marks) - kv.wanted // page)
        marks = marks[: max(count, 0)]
        kv.decommit(len(marks) * page, kv.size - len(marks) * page)
        with contextlib.suppress(MemoryError, TimeoutError):
            kv.commit(0, max(count, 4) * page, timeout=0)
        for index in range(len(marks), kv.committed // page):
            assert kv.read(index * page, 8) == bytes(8)
            marks.append(generator.randbytes(8))
            kv.write(marks[-1], index * page)
        assert [kv.read(index * page, 8) for index in range(len(marks))] == marks
        yield


def transfers(name):
    """Both go to the survivor, each to places of its own."""
    if name.endswith("survivor"):
        target = carpool.TransferEngine("127.0.0.1:0")
        region = target.register(carpool.alloc(16 * MIB), "kv", "rw")
        Path("new").write_text(target.address)
        os.rename("new", "address")
    while not Path("address").exists():
        time.sleep(0.01)
    size, engine, memory = 40_000, carpool.TransferEngine(), bytearray(80_000)
    place = 0 if name.endswith("survivor") else (1 + os.getpid() % 400) * size
    mine = engine.register(memory)
    for seed, transport in enumerate(itertools.cycle(["mapped", "tcp"])):
        memory[:size] = noise(seed, size)
        with engine.connect(Path("address").read_text(), transport=transport) as peer:
            region = peer.region("kv")
            peer.write(mine, region, [(0, place, size)]).wait(60)
            peer.read(mine, region, [(size, place, size)]).wait(60)
        assert memory[:size] == memory[size:]
        yield


def preemption(name):
    import opencl_programs as programs

    programs.set_up()
    kernel, expected = programs.kernel_of(programs.GROUPED), Path("native").read_bytes()
    if name.endswith("survivor"):  # the compiler's memory must be taken before any is measured
        carpool.set_job(max_share=99)
        for _ in range(12):
            programs.once(kernel)
        carpool.set_job(max_share=100)
    while True:
        assert programs.once(kernel) == expected
        yield


def openshmem(_):
    line = [Path(sys.executable).parent / "carpool-oshrun", "-np", "2", "./cases", "teams"]
    for transport in itertools.cycle(["mapped", "tcp"]):
        environment = {**os.environ, "CARPOOL_TRANSPORT": transport}
        assert b"teams" in subprocess.check_output(line, env=environment)
        yield


def main(folder, role, name):
    os.chdir(folder)
    rounds = globals()[role](name)
    with open(name, "ab", buffering=0) as progress, open("working") as working:
        while True:
            time.sleep(0.005)
            if not Path("pause").exists():
                fcntl.flock(working, fcntl.LOCK_SH)
                next(rounds)
                fcntl.flock(working, fcntl.LOCK_UN)
                progress.write(b".")


if __name__ == "__main__":
    main(*sys.argv[1:])
