"""The second moments of a matrix's inputs, and quantizing by them.

Using them to make up for each rounding error left 0.92 times the KL divergence of using them as an importance alone.
Weighting tokens by the size of the residual stream was worse, and by that of their gradients no better.
"""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import torch

import nybble as nb
from nybble._arrays.operands import Array
from nybble._formats import format_info
from nybble._ops.quantize import quantize_with_feedback
from nybble.torch._calibration.outer_products import Columns, squares_of, subtract_product

FEWEST_TOKENS = 32
"""Moments of fewer tokens are not used."""
# Other text has other correlations. So each column's own square is raised by a share of itself, which is larger where
# there are few tokens for many columns, and by a share of a typical column's, for inputs that this text left quiet.
# Damping by about 0.3 in all left 0.81 times the KL divergence of 0.03, which fits the text too closely.
_DAMPING = 0.25
_SAMPLE_DAMPING = 0.1
_FLOOR = 0.3
_CODEBOOKS = ("iq1_", "iq2_", "iq3_")
"""The formats that quantize eight columns at a time."""
_PANEL = 256
_SOLVED_PANEL = 512


class Moments:
    """They take four bytes each. One square holds the sums above its diagonal, and their factor in the rest."""

    def __init__(self, name: str, depth: int, device: torch.device) -> None:
        self.tokens = 0
        self._name = name
        self._square = torch.zeros(depth, depth, dtype=torch.float32, device=device)
        self._squares = torch.zeros(depth, dtype=torch.float32, device=device)
        """The sums on the diagonal."""
        self._stressed = torch.zeros_like(self._squares)
        """What `stress` has added to the diagonal, which damping leaves out."""
        self._least_runs: set[int] = set()
        self._runs: list[int] | None = None
        """The sizes of the runs of columns that the factor's order keeps together, or None if there is no factor."""

    def add(self, x: torch.Tensor) -> Columns:
        """Takes f32 `x[tokens, K]`, and gives its columns for any other sums."""
        self.tokens, self._runs = self.tokens + len(x), None
        self._squares += squares_of(x)
        if not self._squares.isfinite().all():
            raise ValueError(f"the inputs of {self._name} overflow in calibration; the model's weights are not sound")
        (columns := Columns(x)).add_own_products(self._square)
        return columns

    def stress(self, direction: torch.Tensor) -> None:
        """Has one input count as much as all typical columns together, so that the errors all but cancel on it.

        Most heads of attention rest on a window's first token, so an error in its key or value reaches every other
        token. Stressing it left 0.44 times the harm of rounding the values, and 0.80 times that of a whole block.
        """
        x = torch.nn.functional.normalize(direction, dim=0) * (len(direction) ** 0.5 * self._typical() ** 0.5)
        self._square.addr_(x, x)
        self._stressed, self._runs = self._stressed + x.square(), None

    def rms(self) -> torch.Tensor:
        """The root mean square of each column of the inputs."""
        return (self._squares / self.tokens).sqrt()

    def share_factor(self, formats: Iterable[str]) -> None:
        """Has one factor serve all these formats, in an order that suits each a little less than its own would."""
        self._least_runs = {size for format in formats for size in _runs_of(format)}

    def quantize(self, weights: Array, format: str) -> nb.Tensor:
        """Rounds `weights[N, K]` where the moments are, and gives the result on the CPU."""
        weights = on_device(weights, self._square.device)
        if self.tokens < FEWEST_TOKENS or not _runs_of(format):
            # int4 and int8 have no error feedback, but their search takes an importance.
            is_weighted = self.tokens >= FEWEST_TOKENS and format_info(format).family == "groups"
            return nb.quantize(weights, format, "best", self._damped_squares() if is_weighted else None).to("cpu")
        self._factor(format)
        return quantize_with_feedback(weights, format, self._square, self._order).to("cpu")

    def solve_(self, crossed: torch.Tensor, format: str) -> None:
        """Turns the sum of y.T @ x into the damped least-squares W for y = x @ W.T, by that format's factor.

        The result is within about 2% of the exact one, since most of the work is done in eight bits.
        """
        self._factor(format)
        square, sizes = self._square, self._damped_squares()[self._order].div_(self._unit).sqrt_()
        panels = [slice(first, first + _SOLVED_PANEL) for first in range(0, len(square), _SOLVED_PANEL)]
        for rows in torch.split(crossed, _PANEL):
            rows.copy_(rows.index_select(1, self._order).div_(self._unit))
        for panel in reversed(panels):
            later, own = slice(panel.stop, None), crossed[:, panel]
            subtract_product(own, crossed[:, later], square[later, panel].T)
            own.copy_(torch.linalg.solve_triangular(square[panel, panel], own, upper=False, left=False))
        # The second half solves for W times the inputs' sizes, whose columns are alike enough to share a scale.
        for panel in panels:
            earlier, own = slice(panel.start), crossed[:, panel]
            subtract_product(own, crossed[:, earlier], square[panel, earlier] / sizes[earlier])
            corner = square[panel, panel].tril().div_(sizes[panel])
            own.copy_(torch.linalg.solve_triangular(corner.T, own, upper=True, left=False))
        for rows in torch.split(crossed, _PANEL):
            rows.copy_((rows / sizes).index_select(1, self._order.argsort()))

    def _typical(self) -> float:
        return float(self._squares[self._squares > 0].median()) if self._squares.any() else 1

    def _damped_squares(self) -> torch.Tensor:
        share = _DAMPING + _SAMPLE_DAMPING * len(self._squares) / self.tokens
        return self._squares * (1 + share) + _FLOOR * self._typical() + self._stressed

    def _factor(self, format: str) -> None:
        """Finds the lower triangular F for which F.T @ F is the damped moments, in the format's order of columns.

        This is Cholesky's method, from the last panel of rows to the first. Damping bounds the condition of the
        correlations, so f32 is enough.
        """
        if (runs := sorted(self._least_runs | _runs_of(format))) == self._runs:
            return
        square, squares = self._square, self._damped_squares()
        self._order, self._unit = _order_of(squares, runs), squares.max()
        for first in reversed(range(0, len(square), _PANEL)):
            columns = self._order[first : (end := first + _PANEL)]
            panel = self._rows_of_sums(columns).index_select(1, self._order[:end])
            panel[:, first:].diagonal().copy_(squares[columns])
            panel.div_(self._unit).addmm_(square[end:, first:end].T, square[end:, :end], alpha=-1)
            corner = torch.linalg.cholesky(panel[:, first:].flip(0, 1)).T.flip(0, 1)
            square[first:end, :first] = torch.linalg.solve_triangular(corner.T, panel[:, :first], upper=True)
            square[first:end, first:end].triu_(1).add_(corner)
        self._runs = runs

    def _rows_of_sums(self, rows: torch.Tensor) -> torch.Tensor:
        """Whole rows of the symmetric sums, but for their entries on the diagonal."""
        is_above = torch.arange(len(self._square), device=rows.device) > rows[:, None]
        return torch.where(is_above, self._square[rows], self._square.index_select(1, rows).T)


def on_device(values: Array, device: torch.device) -> Array:
    """The library reads any array on the CPU as it is."""
    if isinstance(values, torch.Tensor):
        return values.to(device)
    return values if device == torch.device("cpu") else torch.from_numpy(np.array(values, np.float32)).to(device)


def _runs_of(format: str) -> set[int]:
    """The sizes of the runs of columns that a format rounds together. A float format has none."""
    info = format_info(format)
    if not info.group_size:
        return set()
    return {info.group_size, info.block_size} | ({8} if info.name.startswith(_CODEBOOKS) else set())


def _order_of(squares: torch.Tensor, runs: list[int]) -> torch.Tensor:
    """The largest inputs go first, while most other columns are left to make up for them. Each run stays together."""
    order = torch.arange(len(squares), device=squares.device)
    for inner, outer in pairwise((1, *runs, len(squares))):
        parts = order.view(-1, outer // inner, inner)
        ranks = squares[parts].sum(2, keepdim=True).argsort(dim=1, descending=True, stable=True)
        order = parts.take_along_dim(ranks, 1).flatten()
    return order
