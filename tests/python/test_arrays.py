"""DLPack and the buffer protocol, in both directions."""

import array
import hashlib

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import carpool
from support import MIB, used

TORCH_DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32),
    *(torch.uint64, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.float8_e4m3fnuz),
    *(torch.float8_e5m2, torch.float8_e5m2fnuz, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2),
]


class OldProducer:
    """Offers only the capsule from before DLPack 1.0."""

    def __init__(self, source):
        self.source = source

    def __dlpack__(self, stream=None):
        return self.source.__dlpack__()


def test_every_dtype_of_pytorch_goes_in_and_out():
    raw = torch.arange(96, dtype=torch.uint8).reshape(3, 32) % 2
    stored = carpool.publish("name", {str(each): raw.view(each) for each in TORCH_DTYPES}).tensors()
    for dtype in TORCH_DTYPES:
        back = torch.from_dlpack(stored[str(dtype)])
        assert back.dtype == dtype
        assert torch.equal(back.view(torch.uint8), raw)
    assert stored["torch.float4_e2m1fn_x2"].shape == (3, 64)


def test_other_kinds_of_array_go_in():
    sources = {
        "bytes": b"ab",
        "array": array.array("l", [1, 2]),
        "bfloat16": np.ones(2, ml_dtypes.bfloat16),
        "scalar": np.float32(2),
        "old": OldProducer(np.arange(2.0)),
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "ours": carpool.alloc(2),
        "negated": torch.tensor([1 + 2j]).conj().imag,
    }
    stored = carpool.publish("name", sources, metadata={"step": "7"})
    assert {
        name: (t.dtype, torch.from_dlpack(t).tolist()) for name, t in stored.tensors().items()
    } == {
        "bytes": ("U8", [97, 98]),
        "array": ("I64", [1, 2]),
        "bfloat16": ("BF16", [1, 1]),
        "scalar": ("F32", 2),
        "old": ("F64", [0, 1]),
        "parameter": ("F32", [1, 1]),
        "ours": ("U8", [0, 0]),
        "negated": ("F32", [-2]),
    }
    assert list(stored.tensors()) == list(sources)
    assert carpool.open("name").metadata == {"step": "7"}


@pytest.mark.parametrize(
    "value",
    [np.array([None]), np.array(["a"]), np.ones(2, ">f4"), [1.0], torch.ones(2, device="meta")],
)
def test_what_is_not_an_array_of_numbers_is_refused(value):
    with pytest.raises((TypeError, ValueError), match="tensor 'bad'"):
        carpool.publish("name", {"good": np.ones(2), "bad": value})
    assert used() == 0


def test_tied_weights_and_views_are_stored_once():
    whole = np.arange(MIB, dtype=np.float32).reshape(1024, -1)
    views = {
        "a": whole,
        "tied": whole,
        "turned": whole.T,
        "rows": whole[5:9],
        "column": whole[:, 3],
    }
    segment = carpool.publish("name", views)
    assert segment.size == whole.nbytes
    assert carpool.publish("slice", {"column": whole[:, 3], "tied": whole[:, 3]}).size == 4096


@st.composite
def views(draw, base):
    view = base.view(draw(st.sampled_from(["u1", "i2", "u8"])))
    view = view[draw(st.integers(0, 7)) :][:24].reshape(
        draw(st.sampled_from([(24,), (4, 6), (2, 3, 4)]))
    )
    view = view[tuple(draw(st.slices(length)) for length in view.shape)]
    view = view.transpose(draw(st.permutations(range(view.ndim))))
    return np.broadcast_to(view, (2, *view.shape)) if draw(st.booleans()) else view


@given(st.lists(views(np.arange(256, dtype=np.uint8)), max_size=5))
def test_any_views_of_one_array_arrive_equal_and_aligned(sources):
    stored = carpool.publish("name", {str(i): view for i, view in enumerate(sources)}, replace=True)
    for tensor, source in zip(stored.tensors().values(), sources, strict=True):
        for back in (np.from_dlpack(tensor), np.asarray(tensor)):
            np.testing.assert_array_equal(back, source, strict=True)
            assert back.flags.aligned


def test_a_view_stays_aligned_inside_bytes_that_begin_at_an_odd_address():
    words = np.arange(8)
    stored = carpool.publish("name", {"bytes": words.view("u1")[3:], "words": words[1:]}).tensors()
    assert stored["words"].address == stored["bytes"].address + 5
    assert stored["words"].address % 8 == 0


def test_numpy_gets_the_memory_itself_and_cannot_write_it():
    tensor = carpool.publish("name", {"a": np.ones((2, 3))}).tensors()["a"]
    view = np.from_dlpack(tensor)
    assert (view.ctypes.data, view.flags.writeable) == (tensor.address, False)
    copy = np.from_dlpack(tensor, copy=True)
    copy += 1
    assert view.sum() == 6


@pytest.mark.parametrize("take", [torch.from_dlpack, lambda t: torch.from_dlpack(t.__dlpack__())])
def test_pytorch_may_write_to_a_sealed_segment_in_private(take):
    carpool.publish("name", {"a": np.ones(4)})
    assert take(carpool.open("name").tensors()["a"]).add_(1).sum() == 8
    assert np.from_dlpack(carpool.open("name").tensors()["a"]).sum() == 4


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_pytorch_can_read_a_sealed_segment_as_a_buffer():
    assert torch.frombuffer(carpool.publish("name", {"a": b"ab"}), dtype=torch.uint8)[1] == ord("b")


def test_both_capsules_are_offered_and_an_unused_one_lets_go():
    buffer = carpool.alloc(MIB, torch.device("cpu"))
    capsules = [buffer.__dlpack__(), buffer.__dlpack__(max_version=(1, 0))]
    assert ['"dltensor"' in repr(capsules[0]), "dltensor_versioned" in repr(capsules[1])] == [
        True
    ] * 2
    with pytest.raises(BufferError):
        buffer.__dlpack__(dl_device=(2, 0))
    buffer.close()
    assert used() == MIB
    capsules.clear()
    assert used() == 0


@pytest.mark.parametrize("take", [np.from_dlpack, torch.from_dlpack, memoryview])
def test_arrays_keep_their_memory_after_close(take):
    with carpool.alloc(MIB) as buffer:
        kept = take(buffer)
    kept[-1] = 9
    assert (kept[-1], used()) == (9, MIB)
    del kept
    assert used() == 0


def test_a_consumer_of_flat_bytes_is_refused_a_strided_tensor():
    tensors = carpool.publish("name", {"a": np.eye(3), "b": np.ones((2, 3)).T}).tensors()
    assert hashlib.md5(tensors["a"]).digest() == hashlib.md5(np.eye(3)).digest()
    with pytest.raises(BufferError, match="contiguous"):
        hashlib.md5(tensors["b"])
