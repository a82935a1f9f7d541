"""Where PyTorch on a GPU could silently do other than its user meant."""

import gc
import warnings

import pytest

import carpool
from devices import POOL, in_child
from jobs import run
from support import MIB, eventually, listing, used

pytestmark = [pytest.mark.slow, pytest.mark.kinds("cuda")]


def is_in(group, tensor):
    """Whether its memory sleeps with the group."""
    group.sleep()
    try:
        return carpool._native.memory_is_asleep(tensor.data_ptr())
    finally:
        group.wake()


def saved():
    return sum(row["saved"] for row in listing("ps"))


def check_from_pretrained(torch, folder):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes)
    reference, tokens = transformers.LlamaForCausalLM(config), torch.arange(8)[None]
    reference.save_pretrained(folder / "model")
    with carpool.Group("model") as group:
        with torch.cuda.use_mem_pool(pool := carpool.torch.MemPool(group)):
            model = transformers.LlamaForCausalLM.from_pretrained(
                folder / "model", device_map="cuda", attn_implementation="eager"
            )
        assert all(is_in(group, each) for each in model.parameters())
        with torch.no_grad():
            logits, expected = model(tokens.cuda()).logits.cpu(), reference(tokens).logits
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)
        pool.close()


def check_freed_and_sleeping_pools(torch):
    with carpool.Group("pool") as group:
        with torch.cuda.use_mem_pool(pool := carpool.torch.MemPool(group)):
            kept, freed = (torch.full((3 * MIB,), value, device="cuda") for value in (1.0, 2.0))
            with pytest.raises(BufferError, match="inside use_mem_pool"):
                group.sleep()
        before = saved()
        del freed
        group.sleep()
        assert saved() - before == kept.nbytes
        with pytest.raises(BufferError, match="asleep"), torch.cuda.use_mem_pool(pool):
            pass
        group.wake()
        with torch.cuda.use_mem_pool(pool):
            reused = torch.full((3 * MIB,), 3.0, device="cuda")
        assert is_in(group, reused) and (kept.max().item(), reused.min().item()) == (1, 3)
        pool.close()


def check_a_second_card(torch):
    with carpool.Group("second") as group:
        pool = carpool.torch.MemPool(group, "cuda:1")
        with pytest.raises(
            (ValueError, RuntimeError), match=r"for cuda:1|on device 1"
        ):  # or its own
            torch.cuda.use_mem_pool(pool).__enter__()
        with torch.cuda.use_mem_pool(pool, 1):
            there = torch.arange(5, device="cuda:1")
        assert is_in(group, there) and there.to("cuda:0").tolist() == [0, 1, 2, 3, 4]
        pool.close()


def check_a_close_during_a_capture(torch):
    cycle, values = [carpool.alloc(4 * MIB, "cuda")], torch.ones(4, device="cuda")
    cycle.append(cycle)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        del cycle
        gc.collect()
        assert used("cuda:0") == 4 * MIB  # earlier work may still be using it
        doubled = values * 2
    graph.replay()
    assert doubled.tolist() == [2] * 4
    carpool.sleep()
    assert [row["asleep"] for row in listing("ps")] == [0]


@pytest.fixture
def large_cards(monkeypatch):
    """transformers keeps 1.2 GiB of a card free."""
    monkeypatch.setenv("CARPOOL_DOUBLE_MIB", "2048")


@in_child
def test_a_mem_pool_gets_what_was_meant_or_says_so(large_cards, device, place, folder):
    import torch

    check_a_close_during_a_capture(torch)
    check_freed_and_sleeping_pools(torch)
    check_from_pretrained(torch, folder)
    if torch.cuda.device_count() > 1:
        check_a_second_card(torch)


@in_child
def test_a_model_is_never_on_the_card_twice_and_never_silently_leaves_it(device, place):
    import torch

    warnings.filterwarnings("error", ".* stay ")

    def build():
        torch.manual_seed(0)
        return torch.nn.Linear(4096, 3072, bias=False).cuda()

    expected, size = build().weight.cpu(), 48 * MIB
    torch.cuda.empty_cache()
    outsider = torch.empty(
        torch.cuda.mem_get_info()[0] - size * 3 // 2, dtype=torch.uint8, device=place
    )
    with carpool.Group("moved") as group:
        moved = carpool.torch.move(build(), group)
        assert is_in(group, moved.weight) and torch.equal(moved.weight.cpu(), expected)
        del moved
    eventually(lambda: torch.cuda.mem_get_info()[0] > size)
    shared = carpool.torch.share("on the card", build, device)
    assert used(device) >= size and torch.equal(shared.weight.cpu(), expected)
    assert shared.weight.is_cuda
    del outsider
    with pytest.warns(match="cuda"):
        assert not carpool.torch.share("by default", build).weight.is_cuda


FILL = """
import torch
held = []
try:
    while len(held) < 9:
        held.append(torch.empty(20 << 20, dtype=torch.uint8, device="cuda"))
except torch.OutOfMemoryError:
    pass
"""


@pytest.mark.parametrize("setting", ["", "expandable_segments:True", "backend:cudaMallocAsync"])
def test_each_of_its_allocators_is_held_to_a_quota(device, place, spawn, setting):
    child = spawn(run("--memory", "64M"), PYTORCH_CUDA_ALLOC_CONF=setting)
    child(FILL)
    assert child("len(held), torch.cuda.mem_get_info()[1]") == (3, 64 * MIB)


def test_two_programs_that_do_not_fit_take_turns_under_swap(device, place, spawn):
    children = [spawn(run("--swap")) for _ in range(2)]
    for child in children:
        child.begin("import torch, host_kernels; host_kernels.start()")
    for child in children:
        child.finish()
        child("values = torch.zeros(size // 4, device='cuda')", size=POOL * 5 // 8)
    for step in 1, 2:
        for child in children:
            assert child("values.add_(1).min().item()") == step
    assert sorted(row["asleep"] >= POOL // 2 for row in listing("ps")) == [False, True]


SERVE = "import torch; engine = carpool.TransferEngine(); kv = torch.zeros(50 << 20).byte().cuda()"


def test_expandable_segments_are_mapped_across_cards_that_each_sees_alone(device, place, spawn):
    setting = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    far, near = (
        spawn(**setting, **{"CUDA_VISIBLE_DEVICES": card} if device.is_double else {})
        for card in "01"
    )
    near.begin(SERVE)
    far(SERVE + "; engine.register(kv[3 << 20 :], 'kv', 'rw')")
    near.finish()
    near(
        "peer = engine.connect(address); theirs = peer.region('kv')", address=far("engine.address")
    )
    near("data = torch.randint(256, kv.shape, generator=torch.manual_seed(1)).byte()")
    near("kv.copy_(data); torch.cuda.synchronize()")
    near("peer.write(engine.register(kv), theirs, [(0, 0, theirs.size)]).wait()")
    assert near("theirs.transport, theirs.transport_reason") == ("mapped", None)
    assert far("kv[3 << 20 :].cpu().numpy().tobytes()") == near(
        "data[: theirs.size].numpy().tobytes()"
    )
