"""Rounds the matrices of one block by their recorded inputs, with one set of moments in memory at a time."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

import nybble as nb
from nybble._arrays.operands import Array
from nybble._models.calibration.inputs import Inputs
from nybble._models.calibration.network import Matrix
from nybble._models.calibration.weights import Weights
from nybble._models.conversion.plan import Item
from nybble._models.conversion.scales import Scaled
from nybble._text import blaming, counted
from nybble.torch._calibration.across_rows import RowFeedback
from nybble.torch._calibration.moments import FEWEST_TOKENS, Moments
from nybble.torch._calibration.outer_products import chunks
from nybble.torch._calibration.rounding import plainly_rounded, rounded
from nybble.torch._calibration.spool import Spool

_POOLED_TOKENS = 16384


@dataclass
class Tally:
    """What the user may need to be told of the steps so far."""

    counts: Counter[str] = field(default_factory=Counter)
    unused: list[str] = field(default_factory=list)
    """The tensors that the model never multiplied by."""

    def step(self, is_kept: bool) -> bool:
        self.counts.update(steps=1, harmful=int(not is_kept))
        return is_kept

    def notes(self) -> Iterator[str]:
        counts = self.counts
        if counts["pooled"]:
            yield (
                f"{counts['pooled']} of {counts['experts']} experts' matrices saw fewer than {FEWEST_TOKENS} tokens, "
                "and were fitted to the inputs of all their layer's experts"
            )
        if self.unused:
            yield (
                f"the text never reached {counted(len(self.unused), 'tensor')}, such as {self.unused[0]}, "
                "which got the plain search"
            )
        if counts["harmful"] > counts["steps"] / 4:
            yield (
                f"{counts['harmful']} of {counts['steps']} steps of calibration did harm on ordinary text, and were "
                "left out; a longer or more varied text would do more good"
            )


class Fitting:
    def __init__(
        self, weights: Weights, items: Mapping[str, Item], inputs: Inputs, tally: Tally, feedbacks: Spool
    ) -> None:
        """`feedbacks` has the fields of a `RowFeedback` for some of the tensors, by name."""
        self._feedbacks = feedbacks
        self.rounded: dict[Matrix, Scaled] = {}
        self._weights, self._items, self._inputs, self._tally = weights, items, inputs, tally

    def fit(self, matrices: Sequence[Matrix]) -> Iterator[float]:
        """Rounds the matrices, and yields the share of them that each step did."""
        sharing: dict[Matrix, list[Matrix]] = defaultdict(list)
        for matrix in matrices:
            is_rare = matrix.member is not None and self._inputs.fitted_tokens(matrix) < FEWEST_TOKENS
            sharing[Matrix(matrix.name) if is_rare else self._inputs.first_user.get(matrix, matrix)].append(matrix)
            self._tally.counts.update(experts=int(matrix.member is not None), pooled=int(is_rare))
        total = sum(map(self._size, matrices))
        for user, users in sharing.items():
            moments, judged = self.empty_moments(user), self._inputs.judged(user)
            is_pool = user.member is None and users[0].member is not None and user.name == users[0].name
            for chunk in chunks(self._pooled(user.name) if is_pool else self._inputs.weighted(user)):
                moments.add(chunk)
                yield 0.0
            if user in self._inputs.starts:
                moments.stress(self._inputs.starts[user])
            if not moments.tokens:
                self._tally.unused.append(user.name)
            for matrix in sorted(users, key=lambda matrix: self._items[matrix.name].info.format):
                own = self._inputs.judged(matrix) if is_pool else judged
                self.round(matrix, self._weights.network.values(matrix), moments, own)
                yield self._size(matrix) / total
            del moments

    def empty_moments(self, matrix: Matrix) -> Moments:
        return Moments(matrix.name, self._weights.network.tensors[matrix.name].shape[-1], self._weights.device)

    def round(self, matrix: Matrix, values: Array, moments: Moments, judged: torch.Tensor) -> None:
        item = self._items[matrix.name]
        with blaming(item.source.origin):
            if moments.tokens:
                feedback = RowFeedback(*self._feedbacks[matrix.name]) if matrix.name in self._feedbacks else None
                self.rounded[matrix], is_kept = rounded(
                    values, item.info.format, item.is_scaled, moments, judged, feedback
                )
                self._tally.step(is_kept)
            else:
                self.rounded[matrix] = plainly_rounded(values, item.info.format, item.is_scaled, self._weights.device)
        self._weights.held.pop(matrix, None)

    def hold_rounded(self, matrices: Iterable[Matrix], activations: str) -> None:
        """Has the passes multiply by these matrices as they are rounded."""
        for matrix in matrices:
            result = self.rounded[matrix]
            packed = Scaled(nb.pack(result.stored), result.scale)
            self._weights.held[matrix] = self._weights.on_device(packed, activations)

    def take(self, name: str) -> Scaled:
        """A finished tensor, which is no longer held here."""
        if Matrix(name) in self.rounded:
            return self.rounded.pop(Matrix(name))
        members = [self.rounded.pop(Matrix(name, member)) for member in range(self._items[name].info.shape[0])]
        scales = [member.scale for member in members if member.scale is not None]
        return Scaled(nb.stack(member.stored for member in members), np.stack(scales) if scales else None)

    def _size(self, matrix: Matrix) -> int:
        return math.prod(self._items[matrix.name].info.shape[-2:])

    def _pooled(self, name: str) -> Iterator[torch.Tensor]:
        """An even sample of the inputs of all a stack's experts."""
        experts = [Matrix(name, member) for member in range(self._items[name].info.shape[0])]
        stride = sum(map(self._inputs.fitted_tokens, experts)) // _POOLED_TOKENS + 1
        return (x[::stride].clone() for expert in experts for x in self._inputs.weighted(expert))
