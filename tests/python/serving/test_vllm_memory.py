"""The vLLM plug-in's handling of memory, which needs PyTorch but not vLLM."""

import contextlib

import pytest

import carpool
import carpool.vllm
from devices import in_child
from support import MIB, eventually, used

pytestmark = [pytest.mark.slow, pytest.mark.kinds("host", "cuda")]

NAME = "vllm/toy/0123456789ab/0123456789ab"


def evict_all(device):
    with (group := carpool.Group("rival")).turn(30):
        group.alloc(62 * MIB, device).close()


def load(name, loader):
    from carpool.vllm._weights import Weights

    group = carpool.Group("toy")
    with group.turn(30):
        weights = Weights(name, loader, group, loader.device)
    group.sleep()
    return weights, group


def answer_of(model, device):
    import torch

    return model(torch.arange(5, device=device)).cpu()


@in_child
def test_weights_are_loaded_once_then_shared_and_survive_eviction(device, place):
    import torch

    import vllm_toy as toy

    where = torch.device(place)
    expected = answer_of(toy.Loader(where, toy.checkpoint()).load(), where)
    ballast = carpool.alloc(20 * MIB, device)  # there is no room for two copies
    servers = [load(NAME, toy.Loader(where, toy.checkpoint())), load(NAME, toy.Loader(where))]
    ballast.close()
    assert [weights.was_attached for weights, _ in servers] == [False, True]
    for _ in range(2):
        for weights, group in servers:
            with group.turn(30):
                assert torch.equal(answer_of(weights.model, where), expected)
                assert type(weights.model.fused) is toy.FusedParameter
                assert weights.model.head.weight is weights.model.embed.weight
        assert toy.SIZE <= used(device) <= toy.SIZE + 4 * MIB
        evict_all(device)


@in_child
def test_weights_that_are_private_or_hidden_are_right_but_not_shared(device, place):
    import torch

    import vllm_toy as toy

    def hide(model):
        model.hidden = model.fused[:1].sum

    where = torch.device(place)
    expected = answer_of(toy.Loader(where, toy.checkpoint()).load(), where)
    for name, loader in [
        (None, toy.Loader(where, toy.checkpoint())),
        (NAME, toy.Loader(where, toy.checkpoint(), hide)),
    ]:
        weights, group = load(name, loader)
        assert weights.segment is None and carpool.segments() == []
        evict_all(device)
        with group.turn(30):
            assert torch.equal(answer_of(weights.model, where), expected)


def follow(weights, group):
    from carpool.vllm._turns import Turns
    from carpool.vllm._updater import Updater

    updater = Updater(weights, Turns(group, None), contextlib.nullcontext)
    updater.catch_up()
    updater.start()
    return updater


@in_child
def test_updates_add_up_and_reach_a_graph_and_a_later_load(device, place):
    import torch

    import vllm_toy as toy

    where, new = torch.device(place), toy.checkpoint(1)
    del new["embed.weight"], new["gate"]
    expected = answer_of(toy.Loader(where, toy.checkpoint() | new).load(), where)
    weights, group = load(NAME, toy.Loader(where, toy.checkpoint()))
    tokens, graph = torch.arange(5, device=where), None
    if device.is_card:
        with group.turn(30):
            weights.model(tokens)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                replayed = weights.model(tokens)
    updater = follow(weights, group)
    for name, tensor in new.items():
        carpool.vllm.publish("toy", {name: tensor.to(where)}, timeout=60)
    with pytest.raises(ValueError, match=r"up has the shape \[3\]"):
        carpool.vllm.publish("toy", {"scale": torch.tensor(9.0), "up": torch.ones(3)}, timeout=60)
    eventually(lambda: weights.segment.version == 3 and not updater.is_behind)
    with updater._turns.lock, group.turn(30):
        assert torch.equal(answer_of(weights.model, where), expected)
        if graph:
            graph.replay()
            torch.testing.assert_close(replayed.cpu(), expected)

    weights, group = load(NAME[:-1] + "c", toy.Loader(where, toy.checkpoint()))
    follow(weights, group)
    with group.turn(30):
        assert torch.equal(answer_of(weights.model, where), expected)


@in_child
def test_weights_that_processing_changes_attach_but_refuse_updates(device, place):
    import torch

    import vllm_toy as toy

    def process(model):
        model.fused = torch.nn.Parameter(model.fused * 2, requires_grad=False)
        model.up = model.fused[2048:]
        model.table = model.table + model.fused[0]

    where = torch.device(place)
    expected = answer_of(toy.Loader(where, toy.checkpoint(), process).load(), where)
    load(NAME, toy.Loader(where, toy.checkpoint(), process))
    weights, group = load(NAME, toy.Loader(where))
    follow(weights, group)
    with pytest.raises(ValueError, match="vLLM computes fused from the checkpoint"):
        carpool.vllm.publish("toy", {"scale": torch.tensor(9.0)}, timeout=60)
    with group.turn(30):
        assert torch.equal(answer_of(weights.model, where), expected)


@in_child
def test_weights_that_are_rearranged_in_place_refuse_updates(device, place):
    import torch

    import vllm_toy as toy

    def process(model):
        model.embed.weight.data.copy_(model.embed.weight.roll(2, 0))
        model.fused.data.copy_(model.fused.roll(2, 1))

    weights, group = load(NAME, toy.Loader(torch.device(place), toy.checkpoint(), process))
    assert weights.record["derived"] == ["fused", "embed.weight", "head.weight"]
    follow(weights, group)
    with pytest.raises(ValueError, match="vLLM computes fused from the checkpoint"):
        carpool.vllm.publish("toy", {"up": toy.checkpoint(1)["up"]}, timeout=60)


@in_child
def test_an_update_is_refused_if_it_does_not_fit_beside_the_cache(device, place):
    import torch

    import vllm_toy as toy

    weights, group = load(NAME, toy.Loader(torch.device(place), toy.checkpoint()))
    with group.turn(30):
        cache = group.alloc(20 * MIB, device, on_sleep="discard")
    follow(weights, group)
    with pytest.raises(ValueError, match="refused the update: cannot create"):
        carpool.vllm.publish("toy", {"scale": torch.tensor(9.0)}, timeout=60)
    cache.close()
    carpool.vllm.publish("toy", {"scale": torch.tensor(9.0)}, timeout=60)
    eventually(lambda: weights.segment.version == 2)


@in_child
def test_a_discarded_cache_gets_back_the_blocks_in_use_and_says_so(device, place):
    import torch

    from carpool.vllm._cache import FixedCache

    group, blocks, size = carpool.Group("toy"), 16, 8 * MIB
    with group.turn(30):
        cache = FixedCache(group, torch.device(place), size)
        with torch.inference_mode(), cache.allocation():
            other = torch.zeros(size - 1, dtype=torch.int8, device=place)
            memory = torch.zeros(size, dtype=torch.int8, device=place).view(torch.bfloat16)
        # Heads come before blocks, and a block is two rows.
        layers = list(memory.view(4, 2, blocks * 2, 16, -1).transpose(1, 2))
        with pytest.raises(RuntimeError, match="outside Carpool's pool"):
            cache.bind([other], blocks)
        cache.bind(layers, blocks)
        with torch.inference_mode():
            memory.normal_()
        before = torch.stack(layers).cpu()
        cache.save([3, 9])
    with group.turn(30):
        assert cache.restore() is None and torch.equal(torch.stack(layers).cpu(), before)
        cache.save([3, 10])
    evict_all(device)
    with group.turn(30) as turn:  # another thread's, say
        assert turn.lost
    with group.turn(30):
        assert cache.restore() == {3, 10} and cache.restore() is None
        expected = torch.zeros_like(before)
        expected[:, [6, 7, 20, 21]] = before[:, [6, 7, 20, 21]]
        assert torch.equal(torch.stack(layers).cpu(), expected)
