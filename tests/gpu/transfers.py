"""Times scattered blocks between two processes' memory on a card, with the payload checked."""

import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))

import carpool
from support import KIB, MIB, Child

SIZE = 64 * MIB


def measure(far, peer, near, mine, place, block):
    theirs, data = peer.region(place), np.random.default_rng(block).bytes(SIZE)
    near.write(data)
    times = []
    for seed in range(3):
        ids = np.random.default_rng(seed).permutation(SIZE // block)
        began = time.perf_counter()
        peer.write_blocks(mine.blocks(block), ids, theirs.blocks(block), range(len(ids))).wait()
        times.append(time.perf_counter() - began)
    expected = np.frombuffer(data, np.uint8).reshape(-1, block)[ids].tobytes()
    assert far("memory[place].read()", place=place) == expected
    rate = SIZE / sorted(times)[1] / 1e9
    print(
        f"{block // KIB} KiB blocks from cuda:0 to {place}, by {theirs.transport}: {rate:.1f} GB/s"
    )


def main():
    far = Child()
    try:
        far("engine = carpool.TransferEngine('127.0.0.1:0')")
        far(
            "memory = {place: carpool.alloc(size, place) for place in ('cuda:0', 'host')}",
            size=SIZE,
        )
        far("for place in memory: engine.register(memory[place], place, 'rw')")
        engine, near = carpool.TransferEngine(), carpool.alloc(SIZE, "cuda:0")
        mine = engine.register(near)
        for forced, place in [(None, "cuda:0"), (None, "host"), ("tcp", "cuda:0")]:
            for block in (16 * KIB, MIB):
                measure(
                    far, engine.connect(far("engine.address"), forced), near, mine, place, block
                )
    finally:
        far.kill()


if __name__ == "__main__":
    main()
