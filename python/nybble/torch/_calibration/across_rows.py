"""Error feedback from row to row of a matrix, on top of that from column to column.

The errors E of a matrix cost about tr(G E H E.T), where H has the second moments of its inputs, and G those of the
gradients at its outputs. Where G has strong correlations, as it has within a head's queries or keys, later rows can
make up for the errors of earlier ones. That left 0.34 times the KL divergence of rounding queries and keys, and about
0.92 times that of the matrices which write to the residual stream.

Rows are taken in bands, which are treated as independent. Each step rounds some rows of every band.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

import nybble as nb
from nybble._arrays.operands import Array
from nybble.torch._calibration.outer_products import Columns, chunks

# The first that divides the rows is taken. Multiples of a usual head's size come first.
_BANDS = (768, 640, 576, 512, 448, 384, 320, 256, 192, 128, 96, 64, 32)
WIDEST_BAND = max(_BANDS)
_DAMPING = 0.2
_FLOOR = 0.05
_WORTHWHILE = 0.98
"""Feedback is used if it leaves at most this share of the harm, on tokens that it was not fitted to."""


class RowFeedback(NamedTuple):
    order: torch.Tensor
    """[bands, rows]: the matrix's rows, in the order in which each band rounds its own."""
    carry: torch.Tensor
    """[bands, rows, rows], in that order: how far each row's target moves with the error of each earlier step's row."""

    def quantize(self, weights: Array, quantize: Callable[[torch.Tensor], nb.Tensor]) -> nb.Tensor:
        """`quantize` rounds any rows `[M, K]`, each by itself."""
        order, parts = self.order.cpu().numpy(), []
        (bands, rows), step = order.shape, _step(order.shape[1])
        errors = self.carry.new_empty(bands, rows, weights.shape[1])
        for first in range(0, rows, step):
            own = slice(first, first + step)
            exact = torch.from_numpy(np.asarray(weights[order[:, own]], np.float32)).to(errors.device)
            parts.append(quantize(exact.baddbmm(self.carry[:, own, :first], errors[:, :first]).flatten(0, 1)))
            errors[:, own] = exact - nb.dequantize(parts[-1], torch.float32).view_as(exact).to(errors.device)
        return nb.concatenate(parts).take(order.reshape(bands, -1, step).swapaxes(0, 1).ravel().argsort())


def row_feedback(gradient: torch.Tensor) -> tuple[RowFeedback | None, float]:
    """From `gradient[tokens, N]`, the feedback if it is worthwhile, and the share of the harm that it leaves."""
    rows = next((rows for rows in _BANDS if gradient.shape[1] % rows == 0), None)
    sizes = gradient.norm(dim=1, keepdim=True)
    if rows is None or len(gradient) < 2 or not sizes.any():
        return None, 1
    sizes += 0.1 * sizes[sizes > 0].median()  # A few tokens have most of the gradient, and would decide alone.
    orders, carries, before, after = [], [], 0.0, 0.0
    for number, band in enumerate(torch.split(gradient, rows, 1)):
        fitted, judged = map(_sums, (band / sizes).tensor_split(2))
        order, carry = _factored(fitted)
        # The rows' errors are spread @ (the search's own errors), which are independent and about equally large.
        spread = torch.linalg.solve_triangular(carry, torch.eye(rows).to(carry), upper=False, unitriangular=True)
        before += float(judged.trace())
        after += float((judged[order][:, order] @ spread * spread).sum())
        order, carry = _factored(fitted + judged)
        orders.append(order + number * rows)
        carries.append(carry)
    if not after < _WORTHWHILE * before:
        return None, 1
    return RowFeedback(torch.stack(orders), torch.stack(carries)), after / before


def _step(rows: int) -> int:
    """Smaller steps gain more, and the search takes 32 rows in the time of one."""
    return 32 if rows > 256 else 16


def _sums(gradient: torch.Tensor) -> torch.Tensor:
    sums = gradient.new_zeros(gradient.shape[1], gradient.shape[1])
    for chunk in chunks([gradient]):
        Columns(chunk).add_own_products(sums)
    return sums.triu() + sums.triu(1).T


def _factored(sums: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """One band's order and carry. The rows that matter most go first, while many are left to make up for them."""
    squares, step = sums.diagonal(), _step(len(sums))
    order = squares.argsort(descending=True, stable=True)
    damped = sums + torch.diag(_DAMPING * squares + _FLOOR * (squares[squares > 0].median() if squares.any() else 1))
    backwards = order.flip(0)
    factor = torch.linalg.cholesky(damped[backwards][:, backwards]).T.flip(0, 1)
    carry = torch.zeros_like(factor)
    for first in range(step, len(sums), step):
        own = slice(first, first + step)
        carry[own, :first] = torch.linalg.solve_triangular(factor[own, own], factor[own, :first], upper=False)
    return order, carry
