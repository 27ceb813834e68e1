"""One product's operands as the library takes them, and its result as the caller expects it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble import _arrays, _core
from nybble._arrays import Array
from nybble._formats import ACTIVATIONS
from nybble._tensor import Tensor, frombuffer

_EXACT = len(ACTIVATIONS.names)  # The C API's number for it. In Python it follows from x.


def weights_of(w: Tensor | Array) -> Tensor:
    return w if isinstance(w, Tensor) else Tensor(_core.wrap_array(_arrays.floats(w, "w")))


def exact_scale(x: Tensor, w: Tensor) -> float:
    with np.errstate(over="ignore", under="ignore"):
        return float(np.float32(x.scale or 1) * np.float32(w.scale or 1))


def _codes_of(q: Tensor, name: str, scale: float) -> NDArray[Any]:
    if (q.format, q.scale) != ("qint32", scale):
        raise ValueError(f"{name} is {q}; it must be qint32 with the product of the two scales, {scale!r}")
    return q._handle.memory().view(np.int32).reshape(q.shape)


class Product:
    """`rows` is the shape of the result, but for its last axis. `zeroed` starts a new result as zeros."""

    def __init__(
        self,
        x: Tensor | Array,
        w: Tensor | Array,
        bias: Tensor | Array | None,
        activations: str,
        rows: tuple[int, ...],
        out: Tensor | Array | None = None,
        out_dtype: object = None,
        zeroed: bool = False,
    ) -> None:
        self._x, self._out, self._weights = x, out, weights_of(w)
        self._model = out_dtype if isinstance(x, Tensor) else x
        self.activations = ACTIVATIONS.number(activations)
        shape = rows + self._weights.shape[-2:-1]
        inputs: NDArray[Any] | _core.Tensor
        if isinstance(x, Tensor):
            if activations != "auto":
                raise ValueError(f"activations is {activations!r}, but x is quantized already; leave it as 'auto'")
            self.activations, inputs, scale = _EXACT, x._handle, exact_scale(x, self._weights)
            if bias is not None:
                bias = (
                    _codes_of(bias, "bias", scale)
                    if isinstance(bias, Tensor)
                    else _arrays.narrowed(bias, "bias", np.int32)
                )
            if out_dtype is not None and (str(out_dtype) == "qint32" or _arrays.dtype_named(out_dtype) == np.int32):
                out_dtype = None
            if out is None:
                self.array = _arrays.destination(None, out_dtype, shape, np.int32, zeroed)
            else:
                self.array = _arrays.output(
                    _codes_of(out, "out", scale) if isinstance(out, Tensor) else out, out_dtype, np.int32
                )
        else:
            inputs = _arrays.floats(x, "x")
            bias = None if bias is None else _arrays.floats(bias, "bias")
            self.array = _arrays.destination(out, out_dtype, shape, inputs.dtype, zeroed)
        self.operands = (inputs, self._weights._handle, bias, self.array)

    def result(self) -> Array:
        if self._out is not None:
            return self._out
        if isinstance(self._x, Tensor) and self.array.dtype == np.int32:
            return frombuffer(self.array, "qint32", self.array.shape, scale=exact_scale(self._x, self._weights))
        return _arrays.like(self._model, self.array)
