"""Times sleep, wake and swaps of PyTorch's memory beside bare pinned copies, and serves three
transformers models from a pool that fits one. The weights are random: there may be no network."""

import os
import statistics
import time

import torch

import carpool
import host_kernels
from support import MIB, Child, command

REHEARSAL = "CARPOOL_DOUBLE_FOLDER" in os.environ
ROUNDS, EXTENTS, EXTENT, WIDTH = (2, 3, 12 * MIB, 64) if REHEARSAL else (5, 150, 40 * MIB, 2048)


def seconds(action):
    torch.cuda.synchronize()
    began = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def show(work, times, size):
    typical = statistics.median(times[1:])
    rate = size / typical / 1e9
    print(f"{work}: {typical * 1e3:.0f} ms, {rate:.1f} GB/s; the first {times[0] * 1e3:.0f} ms")
    return typical


def fill(group, count, size):
    with group.turn(60), torch.cuda.use_mem_pool(pool := carpool.torch.MemPool(group)):
        parts = [
            torch.full((size // 4,), i, dtype=torch.int32, device="cuda") for i in range(count)
        ]
    pool.close()
    return parts


def check(parts):
    assert all(part.min() == part.max() == i for i, part in enumerate(parts))


def sleep_and_wake(count, size):
    with carpool.Group("many") as group:
        parts = fill(group, count, size)
        pinned = torch.empty(count, size // 4, dtype=torch.int32, pin_memory=True)
        pairs = list(zip(pinned, parts, strict=True))
        spare, side = torch.empty_like(pinned[0], device="cuda"), torch.cuda.Stream()

        def copy_both_ways():
            for far, near in pairs:
                far.copy_(near, non_blocking=True)
                with torch.cuda.stream(side):
                    spare.copy_(far, non_blocking=True)

        actions = {
            "sleep": group.sleep,
            "wake": group.wake,
            "bare copies out": lambda: [far.copy_(near, non_blocking=True) for far, near in pairs],
            "bare copies in": lambda: [near.copy_(far, non_blocking=True) for far, near in pairs],
            "bare copies both ways": copy_both_ways,
        }
        times = [[seconds(action) for action in actions.values()] for _ in range(ROUNDS)]
        check(parts)
    sleep, wake, out, back, _ = (
        show(f"{count} x {size // MIB} MiB, {name}", each, count * size)
        for name, each in zip(actions, zip(*times, strict=True), strict=True)
    )
    print(f"Of the bare copies' speed: sleep {out / sleep:.2f}, wake {back / wake:.2f}; target 0.9")
    return wake


TAKE_A_TURN = """
began = time.perf_counter()
with group.turn(60):
    took = time.perf_counter() - began
    turns.check(parts)
"""


def swap(count, size, wake):
    command("set", "turns", "--memory", f"cuda:0={count * size * 9 // 8}")
    children = [Child() for _ in range(2)]
    for child in children:
        child.begin("import host_kernels, turns; host_kernels.start()")
    for child in children:
        child.finish()
        child(f"parts = turns.fill(group := carpool.Group(str(os.getpid())), {count}, {size})")
    times = [child(TAKE_A_TURN) or child("took") for _ in range(ROUNDS) for child in children]
    took = show(f"{count} x {size // MIB} MiB, a swap between two processes", times, count * size)
    print(f"A swap takes {took / wake:.2f} times one wake; target 1.25")
    for child in children:
        child.kill()


def segment(size):
    """Read-only weights, whose room is taken while they sleep."""
    with carpool.Group("segment") as group:
        with carpool.create("weights", size, "cuda", group=group) as draft:
            torch.from_dlpack(draft).fill_(7)
            draft.publish()
        weights, times = group.open("weights"), []
        for _ in range(ROUNDS):
            group.sleep()
            carpool.alloc(size, "cuda").close()
            carpool.sleep()
            times.append(seconds(group.wake))
            assert all(each == 7 for each in torch.from_dlpack(weights).aminmax())
        carpool.remove("weights")
    show(f"a segment of {size // MIB} MiB, wake", times, size)


def three_models():
    import transformers

    def build(seed):
        torch.manual_seed(seed)
        config = transformers.LlamaConfig(
            hidden_size=WIDTH,
            intermediate_size=4 * WIDTH,
            num_hidden_layers=WIDTH // 128 + 1,
            num_attention_heads=WIDTH // 64,
        )
        with torch.device("cuda"):
            options = {"dtype": "bfloat16", "attn_implementation": "eager"}
            return transformers.AutoModelForCausalLM.from_config(config, **options).eval()

    def answer(model):
        with torch.no_grad():
            return model(torch.arange(16, device="cuda")[None]).logits.cpu()

    served, times = [], []
    for seed in range(3):
        model, group = build(seed), carpool.Group(f"model {seed}")
        served.append((group, model, answer(model)))
        size = sum(each.nbytes for each in model.parameters())
        command("set", "turns", "--memory", f"cuda:0={size * 3 // 2}")
        with group.turn(60):
            carpool.torch.move(model, group, on_sleep="constant")
    for group, model, expected in served * ROUNDS:
        began = time.perf_counter()
        with group.turn(60):
            times.append(time.perf_counter() - began)
            assert torch.equal(answer(model), expected)
    show(f"three Llamas of {size / 2**30:.1f} GiB by turns, a swap", times, size)


if __name__ == "__main__":
    os.environ["CARPOOL_JOB"] = "turns"
    host_kernels.start()
    one_wake = sleep_and_wake(EXTENTS, EXTENT)
    sleep_and_wake(1, EXTENTS * EXTENT)
    swap(EXTENTS, EXTENT, one_wake)
    segment(EXTENTS * EXTENT)
    three_models()
