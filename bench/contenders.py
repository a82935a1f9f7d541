"""Ways to move blocks over TCP. Each is the same class at both ends, in processes of its own."""

import ctypes
import mmap
import os
import socket
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

import carpool
from harness import BUILD
from paths import Place

SIZE = 384 * 2**20
THREADS = min(len(os.sched_getaffinity(0)), 8)  # as many as an engine has
HUGE_PAGE = 2**21

Move = Callable[[], object]


@cache
def bare() -> ctypes.CDLL:
    return ctypes.CDLL(str(BUILD / "lib" / "libbench_bare.so"))


class End:
    """Ordinary memory in huge pages, the same for every contender."""

    def __init__(self, settings: dict[str, str], place: Place) -> None:
        place.enter()
        os.environ.update(settings, UCX_NET_DEVICES=place.device)
        self.host = place.host
        mapping = mmap.mmap(-1, SIZE + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        mapping.madvise(mmap.MADV_HUGEPAGE)
        whole = np.frombuffer(mapping, np.uint8)
        self.words = whole[-whole.ctypes.data % HUGE_PAGE :][:SIZE].view(np.int64)
        self.words[:] = 0
        self.address = self.words.ctypes.data

    def listen(self) -> Any:
        """At the target. Gives what connect() takes."""
        raise NotImplementedError

    def connect(self, target: Any) -> None:
        raise NotImplementedError

    def plan(self, write: bool, size: int, local: np.ndarray, remote: np.ndarray) -> Move:
        """Whatever can be done ahead, outside the timing."""
        raise NotImplementedError

    def prepare(self, *work: Any) -> None:
        self._move = self.plan(*work)

    def move(self, repeats: int) -> None:
        for _ in range(repeats):
            self._move()

    def fill(self) -> None:
        self.words[:] = np.arange(1, len(self.words) + 1)

    def holds(self, size: int, own: np.ndarray, source: np.ndarray) -> bool:
        blocks, ramp = self.words.reshape(-1, size // 8), np.arange(1, size // 8 + 1)
        steps = max(len(own) * size // 2**20, 1)
        parts = zip(np.array_split(own, steps), np.array_split(source, steps), strict=True)
        return all(np.array_equal(blocks[a], b[:, None] * (size // 8) + ramp) for a, b in parts)


class Carpool(End):
    def listen(self) -> str:
        self.engine = carpool.TransferEngine(f"{self.host}:0")
        self.mine = self.engine.register(self.words, "kv", "rw")
        return self.engine.address

    def connect(self, target: str) -> None:
        self.listen()
        self.peer = self.engine.connect(target)
        self.theirs = self.peer.region("kv")
        if self.theirs.transport != os.environ["CARPOOL_TRANSPORT"]:
            raise RuntimeError(f"the transport is {self.theirs.transport}")
        if self.peer.encrypted != ("CARPOOL_ENCRYPT" in os.environ):
            raise RuntimeError("it does not encrypt as it was told")

    def plan(self, write: bool, size: int, local: np.ndarray, remote: np.ndarray) -> Move:
        post = self.peer.write_blocks if write else self.peer.read_blocks
        ours, theirs = self.mine.blocks(size), self.theirs.blocks(size)
        return lambda: post(ours, local, theirs, remote).wait()


class Bare(End):
    """Both ends are told which blocks to move, and when."""

    function = "bare_stream"

    def listen(self) -> tuple[str, int]:
        self.server = socket.create_server((self.host, 0))
        return self.server.getsockname()

    def connect(self, target: tuple[str, int] | None) -> None:
        self.sockets = [
            socket.create_connection(target) if target else self.server.accept()[0]
            for _ in range(THREADS)
        ]
        for each in self.sockets:
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.streams = np.array([each.fileno() for each in self.sockets], np.intc)

    def plan(self, write: bool, size: int, local: np.ndarray, remote: np.ndarray) -> Move:
        stream = getattr(bare(), self.function)
        stream.argtypes = [*[ctypes.c_size_t] * 3, ctypes.c_bool, ctypes.c_size_t, ctypes.c_int]
        blocks = self.address + local * size
        return lambda: stream(
            blocks.ctypes.data, len(blocks), size, write, self.streams.ctypes.data, THREADS
        )


class BareTls(Bare):
    function = "tls_stream"

    def connect(self, target: tuple[str, int] | None) -> None:
        super().connect(target)
        bare().tls_open.restype = ctypes.c_void_p
        self.streams = np.array(
            [bare().tls_open(int(fd), bool(target)) for fd in self.streams], "P"
        )


class Words(Carpool):
    """Reads a word through its engine or over a second socket, perhaps beside a bulk read."""

    def open_socket(self, target: tuple[str, int] | None) -> tuple[str, int]:
        self.server = (
            socket.create_connection(target) if target else socket.create_server((self.host, 0))
        )
        return self.server.getsockname()

    def accept_socket(self, is_target: bool) -> None:
        self.socket = self.server.accept()[0] if is_target else self.server
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def begin_bulk(self) -> None:
        half = SIZE // 2
        self.bulk = self.peer.read(
            self.mine, self.theirs, [(half, half, half)] * 10_000, deadline=None
        )

    def end_bulk(self) -> None:
        if self.bulk.done():
            raise RuntimeError("the bulk transfer has ended too soon")
        self.bulk.cancel()

    def read(self, index: int, repeats: int) -> int:
        spans = [(0, 8 * index, 8)]
        for _ in range(repeats):
            self.peer.read(self.mine, self.theirs, spans).wait()
        return int(self.words[0])

    def trade(self, index: int, repeats: int, asks: bool, spins: bool) -> int:
        words, index = ctypes.c_void_p(self.address), ctypes.c_uint64(index)
        bare().trade_words(self.socket.fileno(), words, index, asks, spins, repeats)
        return int(self.words[0])


class NixlAgent:
    """The target has a progress thread and the initiator polls, which is NIXL's fastest way."""

    def __init__(self, address: int, size: int, is_target: bool) -> None:
        from nixl._api import nixl_agent, nixl_agent_config

        name = f"{'target' if is_target else 'initiator'} at {address}"
        self.agent = nixl_agent(name, nixl_agent_config(is_target, backends=["UCX"]))
        self.agent.register_memory([(address, size, 0, "")], "DRAM")
        self.address, self.size = address, size
        self.lists: dict[int, list[Any]] = {}

    def describe(self) -> tuple[bytes, int]:
        return self.agent.get_agent_metadata(), self.address

    def connect(self, target: tuple[bytes, int]) -> None:
        remote = self.agent.add_remote_agent(target[0])
        self.sides = ("NIXL_INIT_AGENT", self.address), (remote, target[1])

    def plan(self, write: bool, size: int, local: np.ndarray, remote: np.ndarray) -> Move:
        """The move gives a handle, to release."""
        agent, ids = self.agent, (local.astype(np.int32), remote.astype(np.int32))
        if size not in self.lists:  # as inference servers do, describe every block once
            offsets = range(0, min(self.size, size << 17), size)
            self.lists[size] = [
                agent.prep_xfer_dlist(name, [(base + at, size, 0) for at in offsets], "DRAM")
                for name, base in self.sides
            ]
        ours, theirs = self.lists[size]

        def move() -> object:
            verb = "WRITE" if write else "READ"
            handle = agent.make_prepped_xfer(verb, ours, ids[0], theirs, ids[1])
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            return handle

        return move


class Nixl(End):
    def listen(self) -> tuple[bytes, int]:
        self.nixl = NixlAgent(self.address, SIZE, is_target=True)
        return self.nixl.describe()

    def connect(self, target: tuple[bytes, int]) -> None:
        self.nixl = NixlAgent(self.address, SIZE, is_target=False)
        self.nixl.connect(target)

    def plan(self, write: bool, size: int, local: np.ndarray, remote: np.ndarray) -> Move:
        move = self.nixl.plan(write, size, local, remote)
        return lambda: self.nixl.agent.release_xfer_handle(move())


class Mooncake(End):
    def listen(self) -> tuple[str, int]:
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        if self.engine.initialize(self.host, "P2PHANDSHAKE", "tcp", "") or (
            self.engine.register_memory(self.address, SIZE)
        ):
            raise RuntimeError("Mooncake does not start")
        return f"{self.host}:{self.engine.get_rpc_port()}", self.address

    def connect(self, target: tuple[str, int]) -> None:
        self.listen()
        self.target, self.base = target

    def plan(self, write: bool, size: int, local: np.ndarray, remote: np.ndarray) -> Move:
        engine = self.engine
        post = engine.batch_transfer_sync_write if write else engine.batch_transfer_sync_read
        ours, theirs = (self.address + local * size).tolist(), (self.base + remote * size).tolist()
        lengths = [size] * len(ours)

        def move() -> None:
            if post(self.target, ours, theirs, lengths):
                raise RuntimeError("Mooncake's transfer has failed")

        return move
