"""Gives PyTorch right results on the doubles, whose kernels are only recorded.

Each operator is first launched as usual, so PyTorch allocates and calls the driver as on a GPU. Its
inputs are also copied from the card, computed on the CPU, and copied to its outputs. So memory that
is asleep, read-only or stale fails or gives a wrong answer, as it would for a kernel."""

import ctypes
import os
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

_runtime = ctypes.CDLL(None)
_runtime.cudaMemcpyAsync.argtypes = *[ctypes.c_uint64] * 3, ctypes.c_int, ctypes.c_uint64
_NO_KERNEL = ("empty", "new_empty", "set_", "resize_", "_local_scalar", "record_stream", "is_")
_NO_KERNEL += ("_unsafe_view", "_pin_memory")
_NEEDS_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_captured = weakref.WeakKeyDictionary()  # for each graph, its operators
_capturing = []


def _is_on_card(value):
    return isinstance(value, torch.Tensor) and value.is_cuda


def _span(tensor):
    """The elements from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() and 1 + sum((size - 1) * stride for size, stride in steps)


def _copy(to, source, like):
    with torch.cuda.device(like.device):
        stream, size = torch.cuda.current_stream().cuda_stream, _span(like) * like.element_size()
        failed = _runtime.cudaMemcpyAsync(to.data_ptr(), source.data_ptr(), size, 4, stream)
        assert not failed, f"an operator cannot use the memory at {like.data_ptr():#x}"


def _fetch(value):
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if not _is_on_card(value):
        return None if isinstance(value, torch.Generator) else value
    _copy(mirror := torch.empty(_span(value), dtype=value.dtype, device="cpu"), value, value)
    return mirror.as_strided(value.shape, value.stride())


def _store(tensor, values):
    mirror = _fetch(tensor)  # for the gaps between its elements
    _copy(tensor, mirror.copy_(values), tensor)


def _written(func, args, kwargs):
    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    names = [each.name for each in func._schema.arguments if each.is_write]
    return tree_leaves([given.get(name) for name in names])


def _compute(func, args, kwargs):
    """On the CPU. Gives the values of what it writes to, and of its results."""
    args, kwargs = tree_map(_fetch, (args, kwargs))
    results = func(*args, **kwargs)
    return _written(func, args, kwargs), results


def _deliver(targets, computed):
    for target, values in zip(tree_leaves(targets), tree_leaves(computed), strict=True):
        if _is_on_card(target):
            _store(target, values)
        elif isinstance(target, torch.Tensor) and target is not values:
            target.copy_(values)


def _run(func, args, kwargs):
    if _capturing:
        results = func(*args, **kwargs)
        _capturing[-1].append((func, args, kwargs, results))
        return results
    try:
        written, computed = _compute(func, args, kwargs)
    except NotImplementedError:  # the CPU has no such operator
        return func(*args, **kwargs)
    if _NEEDS_DATA & set(func.tags):  # its launch would read rubbish
        device = next(each.device for each in tree_leaves(args) if _is_on_card(each))

        def make_room(value):
            is_tensor = isinstance(value, torch.Tensor)
            return torch.empty_like(value, device=device) if is_tensor else value

        results = tree_map(make_room, computed)
    else:
        results = func(*args, **kwargs)
    _deliver((_written(func, args, kwargs), results), (written, computed))
    return results


class Computing(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # importing it takes seconds

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_for_card = any(map(_is_on_card, tree_leaves((args, kwargs))))
        is_for_card |= str(kwargs.get("device")).startswith("cuda")
        has_kernel = not func.is_view and not func.__name__.startswith(_NO_KERNEL)
        return _run(func, args, kwargs) if is_for_card and has_kernel else func(*args, **kwargs)


def _replay(graph):
    with _disable_current_modes(), torch.no_grad():
        for func, args, kwargs, results in _captured[graph]:
            _deliver((_written(func, args, kwargs), results), _compute(func, args, kwargs))


def start():
    """For this thread, from now on. On a real GPU it does nothing."""
    if "CARPOOL_DOUBLE_FOLDER" not in os.environ:
        return
    graphs = torch.cuda.graphs
    graphs.register_graph_capture_start_hook(
        lambda graph: _capturing.append(_captured.setdefault(graph, []))
    )
    graphs.register_graph_capture_end_hook(lambda graph: _capturing.pop())
    graphs.register_graph_replay_end_hook(_replay)
    Computing().__enter__()
