"""Finds the matrices of a block whose outputs are added straight to the residual stream, by trying them.

So a matrix that a norm or a gate follows is no exit, and nor is an expert's.
"""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch

from nybble._models.calibration.network import Matrix, Part
from nybble._models.calibration.passes import State, stream_of
from nybble._models.calibration.weights import Weights

_ADDITIVE_WITHIN = 1e-3


class Exit(NamedTuple):
    """Without the later matrices, a block gives what it would without this one too, plus its outputs times the gain."""

    matrix: Matrix
    gain: float
    later: frozenset[Matrix]
    """The block's matrices that are not used before it."""


def find_exits(run: Callable[[], State], weights: Weights, matrices: Collection[Matrix], every: bool) -> Iterator[Exit]:
    """Yields them in the order of their use. Unless `every` is set, only the block's last product is tried."""
    calls: list[tuple[Part, torch.Tensor]] = []
    with weights.watched(lambda part, x: calls.append((part, x))):
        whole = stream_of(run())
    for place in range(len(calls))[0 if every else -1 :]:
        part, x = calls[place]
        is_plain = part.matrix.member is None and part.rows is None and part.own_rows is None and not part.swapped
        is_alone = sum(other.matrix == part.matrix or seen.data_ptr() == x.data_ptr() for other, seen in calls) == 1
        if not (is_plain and is_alone and len(x) * len(weights.held[part.matrix]) == whole.numel()):
            continue
        used = {other.matrix.name for other, _ in calls[: place + 1]}  # Other tokens go to a stack's other experts.
        later = frozenset(matrix for matrix in matrices if matrix.name not in used)
        reached = stream_of(without(run, weights, later)[0]) if later else whole
        added = (reached - stream_of(without(run, weights, later | {part.matrix})[0])).flatten().double()
        y = weights.multiply(part.matrix, x).flatten().double()
        gain = float(added @ y / (y @ y)) if y.any() else 0
        if gain and (added / gain - y).norm() <= _ADDITIVE_WITHIN * y.norm():
            yield Exit(part.matrix, gain, later)


def without(
    run: Callable[[], State], weights: Weights, matrices: Collection[Matrix]
) -> tuple[State, dict[Matrix, torch.Tensor]]:
    """Runs a block in which these matrices give zeros, and also gives what each of them was last given."""
    given = {}

    def watch(part: Part, x: torch.Tensor) -> torch.Tensor | None:
        if part.matrix not in matrices:
            return None
        given[part.matrix] = x
        return x.new_zeros(len(x), weights.held[part.matrix].shape[part.swapped])

    with weights.watched(watch):
        return run(), given
