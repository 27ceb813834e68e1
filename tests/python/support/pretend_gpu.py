"""A second device for torch, which computes on the CPU and refuses what a GPU would refuse.

Its tensors do not mix with the CPU's, and give their values neither to NumPy nor to a call of the library that has not
been told of them. torch's modes belong to one thread, so all the work must be on the caller's.
"""

from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import nybble as nb
from nybble.torch import _kernels, _memory
from nybble.torch._calibration import moments

DEVICE = torch.device("cpu", 1)
_aten = torch.ops.aten
_INDEXING = (_aten.index.Tensor, _aten.index_put_.default, _aten.index_put.default, _aten._index_put_impl_.default)


class OnGpu(torch.Tensor):
    is_cpu = False
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        layout = inner.shape, inner.stride(), inner.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=inner.dtype, device=DEVICE)
        tensor.inner = inner
        return tensor

    def data_ptr(self):
        return self.inner.data_ptr()

    def tolist(self):
        return self.inner.tolist()

    def __dlpack__(self, **_):
        raise TypeError("the library was given a tensor on the GPU")

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if set(types) - {cls, torch.Tensor}:
            return NotImplemented
        if func is _aten.copy_.default:
            _inner(args[0]).copy_(_inner(args[1]))
            return args[0]
        operands = (args[0], args[2:]) if func in _INDEXING else (args, kwargs)  # The CPU's indices serve a GPU too.
        _refuse_mixing(func, operands)
        return _computed(func, args, kwargs or {}, is_there=True)


class _Placing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor}:
            return NotImplemented
        return _computed(func, args, kwargs or {}, is_there=False)


def _inner(values):
    return tree_map_only(OnGpu, lambda tensor: tensor.inner, values)


def _refuse_mixing(func, operands):
    for leaf in tree_leaves(operands):
        if isinstance(leaf, torch.Tensor | np.ndarray) and not isinstance(leaf, OnGpu) and leaf.ndim:
            raise RuntimeError(f"{func} was given values on the GPU, and some of shape {leaf.shape} on the CPU")


def _computed(func, args, kwargs, is_there):
    if kwargs.get("device") is not None and (is_there := kwargs["device"] == DEVICE):
        kwargs = kwargs | {"device": torch.device("cpu")}
    results = func(*_inner(args), **_inner(kwargs))
    given = {id(leaf.inner): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, OnGpu)}
    if not is_there:
        return results
    return tree_map_only(torch.Tensor, lambda each: given[id(each)] if id(each) in given else OnGpu(each), results)


def _in_the_library(calls, function, *args, **kwargs):
    if not any(isinstance(leaf, OnGpu) for leaf in tree_leaves((args, kwargs))):
        return function(*args, **kwargs)
    _refuse_mixing(function.__name__, (args, kwargs))
    calls.add(function.__name__)
    return tree_map_only(torch.Tensor, OnGpu, function(*_inner(args), **_inner(kwargs)))


@contextmanager
def pretending(monkeypatch):
    """Gives the names of the library's functions that have run on the device."""
    calls, new_tensor, copy = set(), torch.tensor, _memory.copy
    kernels = [(_kernels, name) for name in ("linear", "linear_backward", "embedding", "dequantize")]
    with monkeypatch.context() as patch, _Placing():
        for module, name in (*kernels, (nb, "quantize"), (moments, "quantize_with_feedback")):
            patch.setattr(module, name, partial(_in_the_library, calls, getattr(module, name)))
        patch.setattr(torch, "tensor", lambda data, device=None, **options: new_tensor(data, **options).to(device))
        patch.setattr(
            _memory,
            "copy",
            lambda memory, about, to: (OnGpu(_inner(memory)), about) if to == DEVICE else copy(memory, about, to),
        )
        yield calls
