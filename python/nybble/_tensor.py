"""The quantized tensor, and converting to and from it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nybble import _arrays, _core
from nybble._arrays import Array
from nybble._formats import LAYOUTS, METHODS, format_id, format_info


class Tensor:
    """Weights in a format and a layout. Made by `quantize`, `frombuffer`, `pack` and `load`."""

    __slots__ = ("__weakref__", "_handle", "_shape")

    def __init__(self, handle: _core.Tensor) -> None:
        self._handle = handle
        self._shape = handle.shape

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def format(self) -> str:
        return self._handle.format

    @property
    def layout(self) -> str:
        return LAYOUTS.names[self._handle.layout]

    @property
    def device(self) -> str:
        return "cpu"

    @property
    def nbytes(self) -> int:
        """The memory it takes. The packed layout rounds the rows up to a multiple of 16."""
        return self._handle.nbytes

    def tobytes(self) -> bytes:
        """The bytes that a GGUF file would hold."""
        return self.to_layout("rows")._handle.memory().tobytes()

    def copy(self) -> "Tensor":
        """The same tensor in memory of its own."""
        return Tensor(self._handle.copy(self._handle.layout))

    def to_layout(self, layout: str) -> "Tensor":
        """A lossless copy in another layout, or this tensor if it has that layout already."""
        number = LAYOUTS.number(layout)
        return self if number == self._handle.layout else Tensor(self._handle.copy(number))

    def take(self, rows: Array) -> "Tensor":
        """A lossless copy of these rows (or experts), in this order. As in NumPy, -1 is the last."""
        picks = _arrays.integers(rows, "rows")
        if len(self.shape) < 2 or picks.ndim != 1:
            raise ValueError(f"take needs a tensor of rank 2 or more and a list of rows, not {self} and {picks.shape}")
        row_bytes = _core.tensor_bytes(format_id(self.format), self.shape[1:])
        table = self.to_layout("rows")._handle.memory().reshape(self.shape[0], row_bytes)
        return frombuffer(table[picks], self.format, (len(picks), *self.shape[1:])).to_layout(self.layout)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.tobytes(), self.format, self.shape, self.layout)

    def __repr__(self) -> str:
        return f"nybble.Tensor(shape={self.shape}, format={self.format!r}, layout={self.layout!r})"


def _restore(data: bytes, format: str, shape: tuple[int, ...], layout: str) -> Tensor:
    """Pickles name this function, so it keeps its name and arguments."""
    return frombuffer(data, format, shape).to_layout(layout)


def _require_tensor(q: object) -> None:
    if not isinstance(q, Tensor):
        raise TypeError(f"expected a nybble.Tensor, not {type(q).__name__}; nybble.quantize makes one")


def quantize(w: Array, format: str, method: str = "fast", importance: Array | None = None) -> Tensor:
    """Quantizes `w`, of rank 1 to 4, in blocks along its last axis."""
    METHODS.number(method)
    if importance is not None:
        raise ValueError("this version cannot weight the error by importance; leave it as None")
    return Tensor(_core.quantize(_arrays.floats(w, "w"), format_id(format)))


def dequantize(q: Tensor, dtype: object = np.float32) -> Array:
    """The values that `q` stands for. A torch dtype gives a torch tensor."""
    _require_tensor(q)
    result = np.empty(q.shape, _arrays.float_dtype(dtype, "dtype"))
    _core.dequantize(q._handle, result)
    return _arrays.like(dtype, result)


def frombuffer(data: object, format: str, shape: int | Sequence[int], layout: str = "rows") -> Tensor:
    """A tensor over the bytes of `data`, which it keeps alive and does not copy."""
    if LAYOUTS.number(layout) != LAYOUTS.number("rows"):
        raise ValueError(f"the {layout} layout is never stored; read the 'rows' bytes, then call nybble.pack")
    if hasattr(data, "__dlpack__"):
        data = _arrays.view(data, "data")
    return Tensor(_core.wrap(data, format_id(format), _arrays.extents(shape)))


def pack(q: Tensor) -> Tensor:
    """`q` in this machine's fastest layout for matmul."""
    _require_tensor(q)
    return q.to_layout("packed") if format_info(q.format).block_size > 1 else q


def relative_error(q: Tensor, w: Array) -> float:
    """The root mean square of `dequantize(q) - w` over that of `w`."""
    _require_tensor(q)
    return _core.relative_error(q._handle, _arrays.floats(w, "w"))


def plain_tensor(array: np.ndarray[Any, Any]) -> Tensor:
    """An array of a GGUF type as a tensor. Only an array that is not contiguous is copied."""
    return frombuffer(np.ascontiguousarray(array), _arrays.format_of(array.dtype) or array.dtype.name, array.shape)
