"""Keeps a small change to a quantized weight from being rounded away.

Decoded weights lie exactly on their format's grid. If each moves by less than half a step, as under most adapters,
quantizing them again gives the same codes, and the change is gone. So a small change is made by chance instead: few
weights move, by about a whole step, and each is right on average. This is stochastic rounding for any format, since it
leaves the rounding itself to the quantizer, and needs the step only roughly.
"""

import zlib
from collections import Counter
from collections.abc import Callable

import torch
from torch.nn import functional

_SMALL = 0.4
"""In steps. Rounding keeps 1 - 2 exp(-2 pi^2 s^2) of a normal change whose RMS is s steps, which here is 92%."""
_MEAN_MOVE = 0.75
"""In steps. A move is uniform from 0 to twice this. Rounding then keeps 89% or more of its mean, as long as the true
step is less than twice the estimate."""
_SAMPLED_ROWS = 16
_SIGNS = 128
"""How many signs tell one change from another. Unlike its values, they stay when it is scaled or cast."""


def generator_for(row: torch.Tensor, counts: Counter[int]) -> torch.Generator:
    """The random numbers for a change, of which `row` is the first row that is not all zeros.

    Changes with the same numbers would all move the same few weights, which would grow into outliers. So each has its
    own, but one that undoes another has that one's, and moves the same weights back. This updates `counts`, which says
    how often the weight has had each change, less how often it has had its opposite.
    """
    signs = row[row != 0][:_SIGNS] > 0
    key = zlib.crc32((signs == signs[0]).numpy().tobytes())
    before = counts[key]
    counts[key] += 1 if signs[0] else -1
    return torch.Generator().manual_seed(key + max(abs(before), abs(counts[key])))


def surviving(
    change: torch.Tensor,
    values: torch.Tensor,
    group: int,
    rounded: Callable[[torch.Tensor], torch.Tensor],
    generator: torch.Generator,
) -> torch.Tensor:
    """What to add to `values` so that `rounded` gives `values + change` on average. `group` weights share a scale."""
    step = _steps(values, group, rounded)
    is_small = _of_each_group(change.square(), group, torch.mean) < (_SMALL * step).square()
    move = _MEAN_MOVE * step
    chance, size = (torch.empty_like(change).uniform_(generator=generator) for _ in range(2))
    moves = change.sign() * (2 * size * move) * (chance * move < change.abs())
    return torch.where(is_small & (change.abs() < move), moves, change)


def _steps(values: torch.Tensor, group: int, rounded: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Estimates the distance between levels at each weight, as a share of the largest magnitude in its group."""
    peaks = _of_each_group(values.abs(), group, torch.amax)
    rows = values[peaks.amax(-1).topk(min(_SAMPLED_ROWS, len(values))).indices]
    # Mixed with their neighbours, the values are as large as before, but off the grid.
    sample = 0.8 * rows + 0.6 * rows.roll(1, -1)
    share = (rounded(sample) - sample).norm() / _of_each_group(sample.abs(), group, torch.amax).norm()
    steps: torch.Tensor = peaks * (12**0.5 * share.nan_to_num())  # The RMS error of rounding is a step over sqrt(12).
    return steps


def _of_each_group(values: torch.Tensor, group: int, reduce: Callable[..., torch.Tensor]) -> torch.Tensor:
    """Gives every weight the result of its group. A row's last group may be short."""
    groups = functional.pad(values, (0, -values.shape[-1] % group)).view(len(values), -1, group)
    return reduce(groups, -1, keepdim=True).expand_as(groups).flatten(-2)[:, : values.shape[-1]]
