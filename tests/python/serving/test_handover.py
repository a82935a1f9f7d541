"""The connector's offers and fetches, on caches that the tests fill. test_connector.py has vLLM."""

import math

import pytest
import torch

import carpool
from carpool.vllm._handover.cache import Cache
from carpool.vllm._handover.fetching import Fetches
from carpool.vllm._handover.offering import Offers
from carpool.vllm._handover.settings import Settings
from support import eventually


class Side:
    """Three layers in one buffer of a group, with a block's layers together or apart."""

    def __init__(self, blocks, together):
        self.group, self.engine = carpool.Group("side"), carpool.TransferEngine()
        memory = self.group.alloc(3 * blocks * 4096, on_sleep="discard")
        floats = torch.from_dlpack(memory).view(torch.float32).normal_()
        shape = (blocks, 3) if together else (3, blocks)
        self.layers = floats.view(*shape, 4, 256).movedim(int(together), 0)
        cache = Cache(self.engine, dict(zip("abc", self.layers, strict=True)), blocks, shown=True)
        self.offers = Offers(self.engine, cache, expiry=600, in_pool=True)
        self.fetches = Fetches(self.engine, cache, None, timeout=60)

    def offer(self, blocks, request="request"):
        return self.offers.make(request, blocks, [1, 2, 3], [])

    def fetch(self, offer, first, blocks):
        self.fetches.add("request", offer, first, blocks)
        self.fetches.begin()
        return eventually(self.fetches.take_ended, 90)["request"]


@pytest.fixture
def sides():
    pair = Side(8, together=False), Side(12, together=True)
    yield pair
    for each in pair:
        each.offers.close()
        each.engine.close()


def test_only_the_blocks_asked_for_move_between_unlike_layouts(sides):
    prefill, decode = sides
    expected = decode.layers.clone()
    expected[:, [11, 2]] = prefill.layers[:, [1, 6]]
    offer = prefill.offer([7, 1, 6])
    assert prefill.offers.release(math.inf) == set()
    assert decode.fetch(offer, 1, [11, 2]) and torch.equal(decode.layers, expected)
    assert prefill.offers.release(math.inf) == {"request"}


@pytest.mark.parametrize("is_linked", [False, True])
@pytest.mark.parametrize("parks", [False, True])
def test_an_offer_may_end_or_be_parked_just_as_it_is_read(sides, monkeypatch, parks, is_linked):
    prefill, decode = sides
    if is_linked:
        assert decode.fetch(prefill.offer([1], "earlier"), 0, [1])
    expected, offer, read = prefill.layers[:, 5].clone(), prefill.offer([5]), Fetches._read

    def read_too_late(*arguments):
        if prefill.offers.in_cache:
            prefill.offers._expiry = 600 if parks else 0
            assert "request" in prefill.offers.release(park_after=0)
            prefill.group.sleep() if parks else prefill.layers.zero_()
        return read(*arguments)

    monkeypatch.setattr(Fetches, "_read", read_too_late)
    assert decode.fetch(offer, 0, [3]) == parks
    assert torch.equal(decode.layers[:, 3], expected) == parks


def test_parked_offers_take_no_more_than_the_cache(sides, caplog):
    prefill, decode = sides
    offers = [prefill.offer([1, 2, 3, 4], name) for name in "abc"]
    assert prefill.offers.release(park_after=0) == set("abc")
    eventually(lambda: "nobody fetched it" in caplog.text)
    assert [decode.fetch(each, 0, [1]) for each in offers] == [False, True, True]


def test_a_layout_that_splits_a_block_is_refused():
    keys_then_values = torch.zeros(2, 8, 16).transpose(0, 1)
    with carpool.TransferEngine() as engine, pytest.raises(ValueError, match="layout of a's"):
        Cache(engine, {"a": keys_then_values}, 8, shown=False)


@pytest.mark.parametrize(
    "bad",
    [
        {"expires": 1},
        {"expiry": 0},
        {"timeout": "5"},
        {"transport": "nixl"},
        {"listen": 70},
        {"encrypt": "no"},
    ],
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Settings.read(bad)
