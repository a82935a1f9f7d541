"""PyTorch in groups."""

import re
import subprocess
import sys

import pytest

import carpool
from devices import in_child
from support import MIB, ROOT, used

pytestmark = pytest.mark.slow


def awkward_module():
    import torch

    torch.manual_seed(0)
    module = torch.nn.Sequential(
        torch.nn.Embedding(2000, 512), torch.nn.LayerNorm(512), torch.nn.Linear(512, 2000)
    )
    module[2].weight = module[0].weight
    whole = torch.arange(40.0)
    module.register_buffer("tail", whole[7::3], persistent=False)
    module.register_buffer("bits", whole.view(torch.uint8)[5:])
    module.register_buffer("empty", torch.empty(0, 3))
    module.extras = [torch.ones(3, dtype=torch.bfloat16), torch.tensor(7)]
    return module


@pytest.mark.kinds("host", "cuda")
@in_child
def test_moved_modules_take_turns_and_can_be_trained(device, place):
    import torch

    tokens, reference = torch.arange(5, device=place), awkward_module().to(place)
    modules, groups = [awkward_module() for _ in range(2)], [carpool.Group(name) for name in "ab"]
    ballast = carpool.alloc(58 * MIB, device)
    for module, group in zip(modules, groups, strict=True):
        weight = module[0].weight
        with group.turn(30):
            assert carpool.torch.move(module, group, device) is module
            assert module[0].weight is module[2].weight is weight and weight.requires_grad
            assert {str(each.device) for each in (weight, module.empty, *module.extras)} == {place}
            assert module.tail.tolist() == reference.tail.tolist()
            assert module.bits.data_ptr() + 23 == module.tail.data_ptr()
    assert used(device) <= ballast.size + 4 * MIB
    for _ in range(2):
        for module, group in [*zip(modules, groups, strict=True), (reference, carpool.Group("c"))]:
            with group.turn(30):
                module.zero_grad()
                module(tokens).square().mean().backward()
                torch.optim.SGD(module.parameters(), lr=0.01).step()
    with groups[0].turn(30):
        torch.testing.assert_close(modules[0](tokens), reference(tokens))
        assert modules[0].extras[1].item() == 7

    with pytest.raises((BufferError, MemoryError)), pytest.warns(match="from another group"):
        carpool.torch.move(modules[1][1], carpool.Group("thief"), device)
    before = reference[0].weight.data_ptr()
    with pytest.raises(MemoryError):
        carpool.torch.move(reference, carpool.Group("no room"), device)
    reference.sparse = torch.eye(3).to_sparse()
    with pytest.raises(ValueError, match="cannot move sparse"):
        carpool.torch.move(reference)
    assert reference[0].weight.data_ptr() == before


@pytest.mark.kinds("host", "cuda")
@in_child
def test_tensors_are_published_shared_and_refreshed(device, place):
    import torch

    def publish(step):
        weight = torch.arange(12.0, device=place).reshape(3, 4) + step
        tensors = {"w": weight, "tied": weight.T, "gaps": torch.arange(9, device=place)[::2]}
        carpool.publish("w", tensors, device, replace=True).close()
        return tensors

    publish(0)
    segment = carpool.open("w")
    seen = {name: torch.from_dlpack(tensor) for name, tensor in segment.tensors().items()}
    expected = publish(1)
    assert segment.refresh()
    carpool.sleep()
    carpool.wake()
    torch.testing.assert_close(seen, expected)
    tokens = torch.arange(5, device=place)
    outputs = [carpool.torch.share("m", awkward_module, device)(tokens) for _ in range(2)]
    torch.testing.assert_close(outputs, [awkward_module().to(place)(tokens)] * 2)
    assert carpool.torch.private_bytes(carpool.torch.share("m", awkward_module, device)) == 0


@pytest.mark.kinds("cuda")
@in_child
def test_a_captured_graph_survives_sleep(device, place):
    import torch

    group = carpool.Group("model")
    weights = carpool.torch.MemPool(group, device, tag="weights")
    scratch = carpool.torch.MemPool(group, device, tag="graph", on_sleep="discard")
    with torch.cuda.use_mem_pool(weights):
        matrix, vector = torch.randn(1024, 1024, device=place), torch.ones(1024, device=place)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # so that cuBLAS takes this stream's workspace outside the pool
        expected = (matrix @ vector).relu()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, pool=scratch.id, stream=stream):
        result = (matrix @ vector).relu()
    for scale in 2, 4:
        graph.replay()
        group.sleep()
        assert used(device) == 0
        assert {each.tag for each in group.wake()} == {"graph"}
        vector.fill_(scale)
        graph.replay()
        torch.testing.assert_close(result, expected * scale)
    with pytest.raises(torch.OutOfMemoryError), torch.cuda.use_mem_pool(weights):
        torch.empty(100 * MIB, device=place)
    assert "free of 64 MiB" in weights.refusal


@pytest.mark.kinds("cuda")
@in_child
def test_work_on_any_stream_ends_before_a_sleep(device, place):
    import torch

    buffer = carpool.alloc(8 * MIB, device)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.from_dlpack(buffer)
        torch.cuda._sleep(500_000_000)
        tensor.fill_(3)
    carpool.sleep()
    carpool.wake()
    assert tensor.data_ptr() == buffer.address and buffer.read() == bytes([3]) * buffer.size


@pytest.mark.kinds("host")
def test_the_example_serves_three_models_from_a_pool_that_fits_one(device):
    example = [sys.executable, ROOT / "examples" / "turns.py", "--device", device]
    output = subprocess.check_output(example, text=True)
    replies = re.findall(r" ms  (.*)", output)
    assert int(output.split()[0]) > 790 and sorted(replies[:6]) == sorted(replies[6:])
    assert "'Wir teilen das Auto.'" in replies[1]
    assert [replies[2][-10:], replies[4][-10:]] == ["'POSITIVE'", "'NEGATIVE'"]


@pytest.mark.kinds("cuda")
def test_pytorchs_own_tensors_are_sent_after_their_stream(device, place, spawn):
    far, near = spawn(), spawn()
    start = "import torch, host_kernels; host_kernels.start(); engine = carpool.TransferEngine()"
    start += "; kv = torch.zeros(1 << 22, device='cuda')"
    far(start + "; torch.cuda.synchronize(); engine.register(kv, 'kv', 'rw')")
    near(start + "; mine = engine.register(kv); torch.cuda.synchronize()")
    near(
        """
peer, stream = engine.connect(address), torch.cuda.Stream()
theirs = peer.region("kv")
with torch.cuda.stream(stream):
    torch.cuda._sleep(500_000_000)
    kv.fill_(7)
peer.write(mine, theirs, [(0, 0, mine.size)], stream=stream).wait()
""",
        address=far("engine.address"),
    )
    assert (near("theirs.transport"), far("kv.min().item()")) == ("mapped", 7)
