"""The dense product, and gather."""

import numpy as np

from nybble import _arrays, _core
from nybble._arrays import Array
from nybble._formats import ACTIVATIONS, OUT_OF_RANGE
from nybble._product import Product, weights_of
from nybble._tensor import Tensor


def matmul(
    x: Tensor | Array,
    w: Tensor | Array,
    bias: Tensor | Array | None = None,
    activations: str = "auto",
    *,
    out: Array | None = None,
    out_dtype: object = None,
) -> Array:
    """`x[..., K] @ w[N, K].T + bias[N]`, in x's type unless `out` or `out_dtype` says otherwise.

    `activations` is how x takes part: rounded to "int8" (the fastest) or to "int16" (for models with outlier
    channels), or as "float". "auto" is "int8" for quantized weights, and otherwise "float".

    A row of the result has the same bits at any batch size, thread count, layout and instruction set.

    If x and w are both tensors of per-tensor types, the product is exact, and a qint32 tensor unless floats are asked
    for. The bias is then int32 codes at the result's scale.
    """
    if type(w) is Tensor and bias is None and activations == "auto" and out_dtype is None:
        usual = _core.usual_matmul(x, w._handle, out)
        if usual is not None:
            return usual
    if isinstance(x, Tensor):
        product = Product(x, w, bias, activations, x.shape[:-1], out, out_dtype)
        _core.exact_matmul(product.operands)
        return product.result()
    inputs = _arrays.floats(x, "x")
    weights = weights_of(w)
    addend = None if bias is None else _arrays.floats(bias, "bias")
    result = _arrays.destination(out, out_dtype, inputs.shape[:-1] + weights._shape[-2:-1], inputs.dtype)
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
    weights = weights_of(w)
    result = _arrays.destination(out, out_dtype, picks.shape + weights._shape[-1:], np.float32, out_of_range == "skip")
    _core.gather(weights._handle, picks, OUT_OF_RANGE.number(out_of_range), result)
    return _arrays.like(w if _arrays.is_torch(w) else ids, result) if out is None else out
