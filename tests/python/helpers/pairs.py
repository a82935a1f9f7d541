"""An engine in this process and one in a child, joined by each transport in turn."""

import numpy as np

import carpool
from support import MIB

SIZE = 32 * MIB

# For each route: whether the target's memory is the pool's, where it listens, the transport to
# force, and the one to expect.
ROUTES = {
    "mapped": (True, None, None, "mapped"),
    "copy": (False, "127.0.0.1:0", None, "copy"),
    "tcp": (True, "127.0.0.1:0", "tcp", "tcp"),
    "tcp-ipv6": (False, "[::1]:0", "tcp", "tcp"),
    "tcp-unix": (False, None, "tcp", "tcp"),
    "tcp-tls": (False, "127.0.0.1:0", "tcp", "tcp"),
    "ucx": (True, "127.0.0.1:0", "ucx", "ucx"),
}
MAIN_ROUTES = ["mapped", "copy", "tcp", "ucx"]

SERVE = """
import zlib
engine = carpool.TransferEngine(listen, **globals().get("options", {}))
memory = np.from_dlpack(carpool.alloc(size)) if pooled else np.zeros(size, np.uint8)
region = engine.register(memory, "kv", "rw")
"""


def noise(seed, size=SIZE):
    return np.random.default_rng(seed).integers(0, 2**63, size // 8).view(np.uint8)


class Pair:
    """`far` is the child, where `engine`, `memory` and `region` are the target's."""

    def __init__(self, far, route):
        pooled, listen, self.forced, transport = ROUTES[route]
        self.far = far
        self.options = {"encrypt": route == "tcp-tls"}
        far(SERVE, listen=listen, size=SIZE, pooled=pooled, options=self.options)
        self.engine = carpool.TransferEngine(**self.options)
        self.memory = noise(1)
        self.mine = self.engine.register(self.memory)
        self.peer = self.engine.connect(far("engine.address"), transport=self.forced)
        self.theirs = self.peer.region("kv")
        assert (self.theirs.transport, self.theirs.size) == (transport, SIZE)
        assert self.peer.encrypted == self.options["encrypt"]

    def write(self, spans, **options):
        return self.peer.write(self.mine, self.theirs, spans, **options)

    def read(self, spans, **options):
        return self.peer.read(self.mine, self.theirs, spans, **options)

    def far_memory(self):
        return self.far("memory")


ENDLESS = [(0, 0, SIZE)] * 100_000  # three terabytes
