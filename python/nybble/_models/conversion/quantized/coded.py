"""A matrix of another program's codes, in the one form that every kind of checkpoint is read into."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import nybble as nb

Floats = NDArray[np.float32]
Indices = NDArray[Any]
_FP4_LEVELS = np.array([sign * each for sign in (1, -1) for each in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)


@dataclass(frozen=True)
class Coded:
    """A weight is `(level - zero) * scale * row_scale`. The codes are read only when they are asked for.

    | `kind` | A code is | Its level is |
    |---|---|---|
    | int4, int8 | int8, signed | itself |
    | fp8 | uint8 | the E4M3 float of those bits |
    | fp4 | uint8, below 16 | the E2M1 float of those bits. Each scale is an E4M3 float, for a group of 16. |
    | table | uint8, below 16 | `table[code]` |
    """

    kind: Literal["int4", "int8", "fp8", "fp4", "table"]
    depth: int
    codes: Callable[[], NDArray[Any]]
    """Gives [N, K]."""
    scales: Floats
    """[N, groups]. A row's last group may be short."""
    group_size: int
    zeros: NDArray[np.int16] | None = None
    """[N, groups], for integers. They are signed like the codes, so None stands for the middle of the range."""
    row_scales: Floats | None = None
    """[N], for fp4."""
    table: Floats | None = None
    order: Indices | None = None
    """The column of the weight that each column of the codes stands for, if the groups are not runs of columns."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.scales), self.depth

    @property
    def levels(self) -> Floats | None:
        """The level of each code, if there are 16 that are not integers."""
        return _FP4_LEVELS if self.kind == "fp4" else self.table

    def floats(self) -> Floats:
        """The weights, as the checkpoint's own program decodes them in f32."""
        values: Floats
        if self.kind == "fp8":
            values = nb.dequantize(nb.frombuffer(np.ascontiguousarray(self.codes()), "f8_e4m3", self.shape))
        else:
            values = self.codes().astype(np.float32) if self.levels is None else self.levels[self.codes()]
        if self.zeros is not None:
            values -= self.spread(self.zeros, 1)
        values *= self.spread(self.whole_scales(), 1)
        return np.asarray(values if self.order is None else values.take(np.argsort(self.order), 1))

    def whole_scales(self) -> Floats:
        return self.scales if self.row_scales is None else self.scales * self.row_scales[:, None]

    def spread(self, qparams: NDArray[Any], size: int) -> NDArray[Any]:
        """Repeats the groups' scales or zeros for smaller groups, of which each lies within one of this matrix's."""
        if size == self.group_size:
            return qparams
        return qparams.take(np.arange(0, self.depth, size) // self.group_size, 1)

    def take(self, rows: Indices | slice) -> "Coded":
        return replace(
            self,
            codes=lambda: self.codes()[rows],
            scales=self.scales[rows],
            zeros=None if self.zeros is None else self.zeros[rows],
            row_scales=None if self.row_scales is None else self.row_scales[rows],
        )

    def transposed(self) -> "Coded":
        """For FP8, whose scales cover rectangles."""
        height = shared_height(self.scales)
        scales = np.ascontiguousarray(self.spread(self.scales[::height], 1).T)
        return Coded(self.kind, len(self.scales), lambda: self.codes().T, scales, height)

    def as_integers(self) -> "Coded":
        """The same codes as int8 levels. That is exact for fp4, and rounds the levels of a table."""
        if (levels := self.levels) is None:
            return self
        factor = np.float32(2) if self.kind == "fp4" else _best_factor(levels)
        integers = np.rint(levels * factor).astype(np.int8)
        return Coded("int8", self.depth, lambda: integers[self.codes()], self.whole_scales() / factor, self.group_size)


def _best_factor(levels: Floats) -> np.float32:
    """The factor that takes the levels nearest to integers of 8 bits, judged by the level that it serves worst."""
    factors = np.arange(96, 127.5, 1 / 16, dtype=np.float32)[:, None] / np.abs(levels).max()
    errors = np.abs(np.rint(levels * factors) / factors - levels).max(1)
    return np.float32(factors[errors.argmin(), 0])


def shared_height(scales: Floats) -> int:
    """The most rows that have the same scales, in bands of one height from the first row to the last."""
    changes = np.flatnonzero((scales[1:] != scales[:-1]).any(1)) + 1
    return int(np.gcd.reduce(changes, initial=len(scales)))


def alike(matrices: Sequence[Coded]) -> list[Coded] | None:
    """Gives matrices of one depth the same kind and groups, without loss. It is None if they are too different."""
    kinds = {each.kind for each in matrices}
    if len(kinds) > 1 and kinds != {"int4", "int8"}:
        return None
    kind, sizes = max(kinds), {each.group_size for each in matrices}
    size = math.gcd(*sizes)
    has_zeros = any(each.zeros is not None for each in matrices)

    def adjusted(matrix: Coded) -> Coded:
        zeros = np.zeros(matrix.scales.shape, np.int16) if has_zeros and matrix.zeros is None else matrix.zeros
        zeros = None if zeros is None else matrix.spread(zeros, size)
        return replace(matrix, kind=kind, group_size=size, scales=matrix.spread(matrix.scales, size), zeros=zeros)

    return [*map(adjusted, matrices)]


def joined(matrices: Sequence[Coded]) -> Coded | None:
    """The rows of matrices of one depth as one matrix, or None if no one matrix can hold them."""
    if len(matrices) == 1:
        return matrices[0]
    if (parts := alike(matrices)) is None:
        return None
    first = parts[0]
    if not all(np.array_equal(getattr(each, name), getattr(first, name)) for each in parts for name in _SHARED):
        return None
    by_row = {
        name: np.concatenate([getattr(each, name) for each in parts])
        for name in _BY_ROW
        if getattr(first, name) is not None
    }
    return replace(first, codes=lambda: np.concatenate([each.codes() for each in parts]), **by_row)  # type: ignore[arg-type]


_SHARED, _BY_ROW = ("order", "table"), ("scales", "zeros", "row_scales")
