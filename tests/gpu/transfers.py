"""Times scattered blocks between two processes' memory on a card, beside one contiguous copy by the
driver, with the payload checked. Then the same while a third process keeps the card busy."""

import os
import statistics
import time

import numpy as np

import carpool
import cuda_programs
from support import KIB, MIB, Child

REHEARSAL = "CARPOOL_DOUBLE_FOLDER" in os.environ
SIZE, ROUNDS = (2 * MIB, 2) if REHEARSAL else (64 * MIB, 15)
SERVE = """
engine = carpool.TransferEngine("127.0.0.1:0")
memory = {place: carpool.alloc(size, place) for place in ("cuda:0", "host")}
for place in memory:
    engine.register(memory[place], place, "rw")
"""
KEEP_BUSY = """
import cuda_programs
cuda_programs.set_up()
function, values = cuda_programs.load(), cuda_programs.Values()
"""


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def measure(far, peer, near, mine, place, block, bare):
    theirs, data = peer.region(place), np.random.default_rng(block).bytes(SIZE)
    near.write(data)
    times, ordered = [], np.arange(SIZE // block)
    for seed in range(ROUNDS):
        ids = np.random.default_rng(seed).permutation(ordered)
        blocks = mine.blocks(block), ids, theirs.blocks(block), ordered
        ours = seconds(lambda blocks=blocks: peer.write_blocks(*blocks).wait())
        times.append((ours, seconds(lambda: cuda_programs.copy(bare, near.address, SIZE))))
    expected = np.frombuffer(data, np.uint8).reshape(-1, block)[ids].tobytes()
    assert far("memory[place].read()", place=place) == expected
    ours, whole = (statistics.median(each) for each in zip(*times, strict=True))
    print(
        f"{len(ids)} x {block // KIB} KiB from cuda:0 to {place}, by {theirs.transport}: "
        f"{ours * 1e6:.0f} us, {SIZE / ours / 1e9:.1f} GB/s; {whole / ours:.2f} of one copy's speed"
    )


def main():
    far, busy = Child(), Child()
    try:
        far.begin(SERVE, size=SIZE)
        busy.begin(KEEP_BUSY)
        cuda_programs.set_up()
        engine, near = carpool.TransferEngine(), carpool.alloc(SIZE, "cuda:0")
        mine = engine.register(near)
        bare = {
            "cuda:0": cuda_programs.made("cuMemAlloc_v2", SIZE),
            "host": cuda_programs.made("cuMemHostAlloc", SIZE, 0),
        }
        far.finish(), busy.finish()
        for forced, place in [(None, "cuda:0"), (None, "host"), ("tcp", "cuda:0")]:
            peer = engine.connect(far("engine.address"), forced)
            for block in (16 * KIB, MIB, SIZE):
                measure(far, peer, near, mine, place, block, bare[place])
        print("Beside a busy card:")
        busy.begin("while True: values.launch(function)")
        peer = engine.connect(far("engine.address"))
        for place in bare:
            measure(far, peer, near, mine, place, 16 * KIB, bare[place])
    finally:
        far.kill()
        busy.kill()


if __name__ == "__main__":
    main()
