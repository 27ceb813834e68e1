"""Turns floats into a quantized tensor and back, and measures what that loses."""

import numpy as np

from nybble import _core
from nybble._arguments import describe, float_dtype, is_torch
from nybble._arrays import results
from nybble._arrays.operands import Array, Operand, View
from nybble._arrays.streams import Stream
from nybble._formats import CPU, METHODS, format_info
from nybble._tensor import Tensor, handle_of


def quantize(
    w: Array,
    format: str,
    method: str = "fast",
    importance: Array | None = None,
    *,
    layout: str = "rows",
    group_size: int | None = None,
    symmetric: bool | None = None,
    scale: float | None = None,
    zero_point: int | None = None,
    stream: object = None,
) -> Tensor:
    """Quantizes `w`, of rank 1 to 4, along its last axis and straight into `layout`, on the device where it is.

    `method="best"` searches for the least squared error. `importance`, [K] or [G, K], weights each column's
    squared error, and makes either method search. CUDA searches for the block formats, and the CPU for all else.

    int4 and int8 take `group_size` (128) and `symmetric` (True). The per-tensor types take `scale` and `zero_point`,
    which otherwise span the range of `w` and zero.
    """
    how, queue = METHODS.number(method), Stream(stream)
    source = Operand(w, "w", queue)
    values, device = source.floats(), source.device
    weights = None if importance is None else _importance(Operand(importance, "importance", queue))
    desc = describe(format, values.shape, layout, group_size, symmetric, scale, zero_point, device=device)
    if format_info(format).family == "per-tensor":
        desc.choose_scale(values, (scale is None) + 2 * (zero_point is None), queue.on(device))
    room = _room(desc.nbytes, source, queue)
    return Tensor(_core.quantize(values, desc, room, queue.on(device), how, weights, None, None))


def _importance(importance: Operand) -> View:
    """An importance may be given as integer counts, as well as in floats."""
    return np.asarray(importance.view, np.float32) if importance.view.dtype.kind in "biu" else importance.floats()


def quantize_with_feedback(w: Array, format: str, factor: Array, order: Array, *, stream: object = None) -> Tensor:
    """Quantizes a matrix's columns in `order`, so that each row's errors e, in that order, leave |factor @ e| small.

    Only the factor's lower triangle is read. The result is on w's device, and has the same bytes on any.
    """
    queue = Stream(stream)
    source = Operand(w, "w", queue)
    values, device = source.floats(), source.device
    feedback = Operand(factor, "factor", queue).floats(), Operand(order, "order", queue).integers()
    desc = describe(format, values.shape, device=device)
    room = _room(desc.nbytes, source, queue)
    return Tensor(_core.quantize(values, desc, room, queue.on(device), METHODS.number("best"), None, *feedback))


def _room(size: int, source: Operand, queue: Stream) -> View:
    """Memory for a result on the source's device. On the CPU, the library allocates it."""
    return None if source.device == CPU else results.new((size,), np.int8, None, source.device, source.is_torch, queue)


def dequantize(q: Tensor, dtype: object = np.float32, *, stream: object = None) -> Array:
    """The values that `q` stands for, on its device. A torch dtype gives a torch tensor."""
    handle, queue, for_torch = handle_of(q), Stream(stream), is_torch(dtype)
    result = results.new(q.shape, float_dtype(dtype, "dtype"), None, q._device, for_torch, queue)
    _core.dequantize(handle, result, queue.on(q._device))
    return results.returned(result, for_torch)


def relative_error(q: Tensor, w: Array) -> float:
    """The root mean square of `dequantize(q) - w` over that of `w`."""
    return _core.relative_error(handle_of(q), Operand(w, "w").floats())
