"""Sums of products over tokens, such as x.T @ x. On the CPU they run on nybble's int8 kernels.

A block is 32 tokens of one column, so a column of outliers costs the others no precision. The rounding's noise averages
out over the tokens, and is far below the damping that the sums get.
"""

import math
from collections.abc import Iterable, Iterator

import torch
from torch.nn import functional

import nybble as nb

CHUNK_TOKENS = 1024
"""Each chunk of tokens takes one pass over the sums, which are too large for any cache."""
_BLOCK = 32
_PANEL = 512
# Q8_0's scales are f16. The largest value is moved up to this power of two, which leaves most room for small ones.
_TOP_EXPONENT = 22


def chunks(parts: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Joins matrices of few tokens, and cuts up those of many. No chunk is empty."""
    waiting: list[torch.Tensor] = []
    for piece in (piece for part in parts if len(part) for piece in torch.split(part, CHUNK_TOKENS)):
        waiting.append(piece)
        if sum(map(len, waiting)) >= CHUNK_TOKENS:
            whole, waiting = torch.cat(waiting) if len(waiting) > 1 else piece, []
            yield whole
    if waiting:
        yield torch.cat(waiting)


class Columns:
    """The columns of a finite f32 `x[tokens, K]`, ready to be multiplied."""

    def __init__(self, x: torch.Tensor) -> None:
        self._floats, self._codes, self._scale = _by_column(x), None, 1.0
        if x.is_cpu:
            largest = max(map(abs, map(float, self._floats.aminmax())))
            self._scale = 2.0 ** min(_TOP_EXPONENT - math.frexp(largest)[1], 60)
            self._codes = nb.quantize(self._floats.mul_(self._scale), "q8_0", layout="packed")

    def add_own_products(self, sums: torch.Tensor) -> None:
        """Adds x.T @ x to `sums` on and above the diagonal, in half the time of the whole. The rest is undefined."""
        for first in range(0, len(sums), _PANEL):
            rows = slice(first, first + _PANEL)
            if self._codes is None:
                sums[rows, first:].addmm_(self._floats[rows], self._floats[first:].T)
            else:
                # Values that are rounded already pass the kernel's rounding unchanged. So the sums are those of one
                # matrix with itself, which can always be factored.
                rounded = nb.dequantize(self._codes[rows], torch.float32).div_(self._scale**2)
                nb.matmul(rounded, self._codes[first:], activations="int8", out=sums[rows, first:], accumulate=True)

    def add_products(self, y: torch.Tensor, sums: torch.Tensor) -> None:
        """Adds y.T @ x to `sums`."""
        if self._codes is None:
            sums.addmm_(_by_column(y), self._floats.T)
        else:
            nb.matmul(_by_column(y).div_(self._scale), self._codes, activations="int8", out=sums, accumulate=True)


def squares_of(x: torch.Tensor) -> torch.Tensor:
    """The diagonal of x.T @ x, with no copy of x."""
    return torch.linalg.vector_norm(x, dim=0).square_()  # type: ignore[no-any-return]


def subtract_product(out: torch.Tensor, x: torch.Tensor, w: torch.Tensor) -> None:
    """Subtracts x @ w.T, with errors of under 1% of a typical term's size times the root of their number."""
    if not x.is_cpu:
        out.addmm_(x, w.T, alpha=-1)
    elif x.numel():
        negated = nb.quantize(w.neg().contiguous(), "int8", layout="packed")
        nb.matmul(x, negated, activations="int8", out=out, accumulate=True)


def _by_column(x: torch.Tensor) -> torch.Tensor:
    """A copy of x.T, with zeros for the tokens that its last block lacks."""
    padded = functional.pad(x, (0, 0, 0, -len(x) % _BLOCK)) if len(x) % _BLOCK else x
    return padded.T.clone(memory_format=torch.contiguous_format)
