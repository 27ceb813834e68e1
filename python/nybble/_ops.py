"""Operations on tensors."""

import numpy as np

from nybble import _arrays, _core
from nybble._arrays import Array
from nybble._formats import ACTIVATIONS, OUT_OF_RANGE
from nybble._tensor import Tensor, plain_tensor


def _weights(w: Tensor | Array) -> Tensor:
    return w if isinstance(w, Tensor) else plain_tensor(_arrays.floats(w, "w"))


def matmul(
    x: Array,
    w: Tensor | Array,
    bias: Array | None = None,
    activations: str = "auto",
    *,
    out: Array | None = None,
    out_dtype: object = None,
) -> Array:
    """`x[..., K] @ w[N, K].T + bias[N]`, in x's type unless `out` or `out_dtype` says otherwise.

    `activations` is how x takes part: rounded to "int8" (the fastest) or to "int16" (for models with outlier
    channels), or as "float". "auto" is "int8" for quantized weights, and otherwise "float".

    A row of the result has the same bits at any batch size, thread count, layout and instruction set.
    """
    inputs = _arrays.floats(x, "x")
    weights = _weights(w)
    addend = None if bias is None else _arrays.floats(bias, "bias")
    if out is None:
        dtype = inputs.dtype if out_dtype is None else _arrays.float_dtype(out_dtype, "out_dtype")
        result = np.empty(inputs.shape[:-1] + weights._shape[:1], dtype)
    else:
        result = _arrays.output(out, out_dtype)
    _core.matmul(inputs, weights._handle, addend, ACTIVATIONS.number(activations), result)
    return _arrays.like(x, result) if out is None else out


def gather(
    w: Tensor | Array,
    ids: Array,
    out_of_range: str = "error",
    *,
    out: Array | None = None,
    out_dtype: object = None,
) -> Array:
    """The rows `ids[...]` of `w[N, K]`, as `[..., K]` in f32 unless `out` or `out_dtype` says otherwise.

    An id below 0 or from N up is an "error", gives a row of "zero"s, or makes gather "skip" that row of `out`.
    """
    picks = _arrays.integers(ids, "ids")
    weights = _weights(w)
    if out is None:
        dtype = np.dtype(np.float32) if out_dtype is None else _arrays.float_dtype(out_dtype, "out_dtype")
        result = (np.zeros if out_of_range == "skip" else np.empty)(picks.shape + weights._shape[-1:], dtype)
    else:
        result = _arrays.output(out, out_dtype)
    _core.gather(weights._handle, picks, OUT_OF_RANGE.number(out_of_range), result)
    return _arrays.like(w if _arrays.is_torch(w) else ids, result) if out is None else out
