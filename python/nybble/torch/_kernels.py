"""nybble's operations for torch models, on torch's own threads: two pools that spin on one core ruin each other."""

import ctypes

import numpy as np
import torch

from nybble import _arrays, _core
from nybble._formats import ACTIVATIONS, OUT_OF_RANGE
from nybble._product import Product, out_of_range_number
from nybble._tensor import Tensor


def _torch_threads() -> _core.OpenMpThreads | None:
    """None for a torch built without OpenMP. nybble's own pool then does the work."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return None if parallel is None else _core.OpenMpThreads(ctypes.cast(parallel, ctypes.c_void_p).value or 0)


_THREADS = _torch_threads()


def linear(x: torch.Tensor, q: Tensor, bias: torch.Tensor | None = None, activations: str = "auto") -> torch.Tensor:
    inputs = _arrays.floats(x, "x")
    addend = None if bias is None else _arrays.floats(bias, "bias")
    out = np.empty(inputs.shape[:-1] + q._shape[:1], inputs.dtype)
    _core.matmul(inputs, q._handle, addend, ACTIVATIONS.number(activations), out, 0, _THREADS, torch.get_num_threads())
    result: torch.Tensor = _arrays.like(x, out)
    return result


def embedding(q: Tensor, ids: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    picks = _arrays.integers(ids, "ids")
    out = np.empty(picks.shape + q._shape[-1:], _arrays.float_dtype(dtype, "dtype"))
    _core.gather(q._handle, picks, OUT_OF_RANGE.number("error"), out, 0, _THREADS, torch.get_num_threads())
    result: torch.Tensor = _arrays.like(ids, out)
    return result


def experts(
    x: torch.Tensor,
    q: Tensor,
    ids: torch.Tensor,
    bias: torch.Tensor | None = None,
    activations: str = "auto",
    out_of_range: str = "error",
) -> torch.Tensor:
    picks = _arrays.integers(ids, "ids")
    product = Product(x, q, bias, activations, picks.shape)
    missing = out_of_range_number(out_of_range, None)
    _core.expert_matmul(product.operands, picks, missing, product.activations, 0, _THREADS, torch.get_num_threads())
    result: torch.Tensor = product.result()
    return result
