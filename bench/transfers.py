"""Scattered blocks beside NIXL and a bare copy, and 8 bytes beside UCX."""

import ctypes
import mmap
import os
import subprocess
from collections.abc import Iterator

import numpy as np

import carpool
from harness import BUILD, OURS, Remote, Result, Samples, compare

BLOCK = 16 * 1024
MOVED = 8192
HELD = 4 * MOVED  # 512 MiB on each side, and other blocks in each run: so they are cold
THREADS = min(len(os.sched_getaffinity(0)), 8)  # as many as an engine has


def pattern(ids: np.ndarray) -> np.ndarray:
    return ids[:, None] * (BLOCK // 8) + np.arange(1, BLOCK // 8 + 1)


class Side:
    """One process's blocks. The same memory is registered with Carpool and with NIXL."""

    def __init__(self, name: str, pooled: bool) -> None:
        from nixl._api import nixl_agent, nixl_agent_config

        if pooled:  # a segment rather than a buffer, so that the bare copy can map it too
            memory = carpool.create(name, HELD * BLOCK, replace=True).publish(writable=True)
        else:
            memory = mmap.mmap(-1, HELD * BLOCK, flags=mmap.MAP_PRIVATE)
        self.blocks = np.frombuffer(memory, np.int64).reshape(HELD, -1)
        self.blocks[:] = 0
        self.address = self.blocks.ctypes.data
        self.engine = carpool.TransferEngine()
        self.region = self.engine.register(self.blocks, "kv", "rw")
        self.agent = nixl_agent(name, nixl_agent_config(backends=["UCX"]))
        self.agent.register_memory([(self.address, HELD * BLOCK, 0, "")], "DRAM")

    def introduce(self) -> tuple[str, bytes, int]:
        return self.engine.address, self.agent.get_agent_metadata(), self.address

    def fill(self) -> None:
        for ids in np.arange(HELD).reshape(-1, 256):
            self.blocks[ids] = pattern(ids)

    def holds(self, own_ids: np.ndarray, source_ids: np.ndarray) -> bool:
        parts = zip(own_ids.reshape(-1, 64), source_ids.reshape(-1, 64), strict=True)
        return all(np.array_equal(self.blocks[own], pattern(source)) for own, source in parts)


class Contest:
    def __init__(self, pooled: bool) -> None:
        self.pooled = pooled
        self.far, self.near = Remote(Side, "far", pooled), Side("near", pooled)
        address, metadata, self.far_address = self.far("introduce")
        self.peer = self.near.engine.connect(address)
        self.theirs = self.peer.region("kv")
        if self.theirs.transport != ("mapped" if pooled else "copy"):
            raise RuntimeError(f"the transport is {self.theirs.transport}")

        # As inference servers do, describe every block to NIXL once, outside the timing.
        agent = self.near.agent
        sides = (
            ("NIXL_INIT_AGENT", self.near.address),
            (agent.add_remote_agent(metadata), self.far_address),
        )
        self.lists = [
            agent.prep_xfer_dlist(name, [(base + i * BLOCK, BLOCK, 0) for i in range(HELD)], "DRAM")
            for name, base in sides
        ]
        self.bare = ctypes.CDLL(str(BUILD / "lib" / "libbench_bare.so")).bare_copy
        self.bare.argtypes = [*[ctypes.c_size_t] * 4, ctypes.c_bool, ctypes.c_int, ctypes.c_int]
        self.mapping = carpool.open("far", access="rw") if pooled else None
        self.generator = np.random.default_rng(0)
        self.write = True

    def choose_blocks(self) -> None:
        self.local, self.remote = (self.generator.permutation(HELD)[:MOVED] for _ in range(2))
        far_base = self.mapping.address if self.mapping else self.far_address
        self.addresses = self.near.address + self.local * BLOCK, far_base + self.remote * BLOCK
        self.nixl_ids = self.local.astype(np.int32), self.remote.astype(np.int32)

    def by_carpool(self) -> None:
        post = self.peer.write_blocks if self.write else self.peer.read_blocks
        post(
            self.near.region.blocks(BLOCK), self.local, self.theirs.blocks(BLOCK), self.remote
        ).wait()

    def by_bare_copy(self) -> None:
        pid = 0 if self.pooled else self.far.process.pid
        self.bare(
            *(each.ctypes.data for each in self.addresses), MOVED, BLOCK, self.write, pid, THREADS
        )

    def by_nixl(self) -> object:
        agent, (local, remote) = self.near.agent, self.nixl_ids
        verb = "WRITE" if self.write else "READ"
        handle = agent.make_prepped_xfer(verb, self.lists[0], local, self.lists[1], remote)
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        return handle

    def verify(self, handle: object) -> bool:
        if handle:
            self.near.agent.release_xfer_handle(handle)
        if self.write:
            return self.far("holds", self.remote, self.local)
        return self.near.holds(self.local, self.remote)

    def run(self, write: bool) -> Result:
        self.write = write
        if write:
            self.near.fill()
        else:
            self.far("fill")
        verb = "write" if write else "read"
        bare = "bare non-temporal copy" if self.pooled else f"bare process_vm_{verb}v"
        contenders = {OURS: self.by_carpool, bare: self.by_bare_copy, "NIXL": self.by_nixl}
        samples = compare(contenders, self.verify, 31, self.choose_blocks, [self.far.process.pid])
        work = f"{verb.title()} 8192 x 16 KiB, {'pool' if self.pooled else 'ordinary'} memory"
        return Result(work, samples, {bare: 0.9, "NIXL": 2.5 if self.pooled else 1}, MOVED * BLOCK)

    def run_both(self) -> list[Result]:
        results = [self.run(write=True), self.run(write=False)]
        self.far.close()
        for each in carpool.segments():
            carpool.remove(each.name)
        return results


def blocks() -> Iterator[Result]:
    for pooled in (True, False):
        yield from Contest(pooled).run_both()


def small() -> Iterator[Result]:
    samples: Samples = {OURS: []}
    for line in subprocess.check_output([BUILD / "bin" / "bench_small"], text=True).splitlines():
        name, wall, cpu = line.split("\t")
        samples.setdefault(name, []).append((float(wall), float(cpu)))
    yield Result("Write 8 bytes from C, pool memory", samples, {"UCX, registered memory": 3})
