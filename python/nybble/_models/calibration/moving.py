"""Moves a block's last matrix so that it undoes the drift of the quantized model from the original.

That needs a matrix whose outputs are added straight to the residual stream. Whether the last one is such a matrix is
found by trying it, so a block that ends in a norm or in experts is left alone. Moving the attention's last matrix too
gained nothing.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from nybble._models.calibration.fitting import Fitting, Tally
from nybble._models.calibration.inputs import Batch, Inputs
from nybble._models.calibration.network import Matrix, Part
from nybble._models.calibration.passes import Run, stream_of
from nybble._models.calibration.weights import Watcher, Weights
from nybble.torch._calibration.outer_products import chunks, subtract_product
from nybble.torch._calibration.rounding import distance
from nybble.torch._calibration.spool import Spool

EXACT, DRIFTED = "exact", "drifted"
"""The two streams, the float model's and that of the model as quantized so far. With a batch's number, a key."""
# This share of the least-squares move left 0.81 times the KL divergence of no move, and a share of 0.8 left 0.85 times.
_CORRECTION = 0.5
_ADDITIVE_WITHIN = 1e-3
_ROWS = 512
"""How many rows of the matrix are copied at a time."""


class Exit(NamedTuple):
    """A block gives what it would give without this matrix, plus the matrix's outputs times the gain."""

    matrix: Matrix
    gain: float


def find_exit(run: Run, weights: Weights, ids: torch.Tensor, streams: Spool, key: object) -> Exit | None:
    """Tries the block on the state of that key."""
    calls: list[tuple[Part, torch.Tensor]] = []
    with weights.watched(lambda part, x: calls.append((part, x))):
        whole = stream_of(run(ids, streams[key]))
    if not calls:
        return None
    *earlier, (part, x) = calls
    is_plain = part.matrix.member is None and part.rows is None and part.own_rows is None and not part.swapped
    if not is_plain or any(other.matrix == part.matrix or seen.data_ptr() == x.data_ptr() for other, seen in earlier):
        return None
    y = weights.multiply(part.matrix, x).flatten().double()
    with weights.watched(_left_out(weights, part.matrix, [])):
        added = (whole - stream_of(run(ids, streams[key]))).flatten().double()
    if len(added) != len(y) or not y.any() or not (gain := float(added @ y / (y @ y))):
        return None
    return Exit(part.matrix, gain) if (added / gain - y).norm() <= _ADDITIVE_WITHIN * y.norm() else None


def _left_out(weights: Weights, matrix: Matrix, inputs: list[torch.Tensor]) -> Watcher:
    """Has a matrix give zeros, and puts what it is given on the list."""

    def watch(part: Part, x: torch.Tensor) -> torch.Tensor | None:
        if part.matrix != matrix:
            return None
        inputs.append(x)
        return x.new_zeros(len(x), len(weights.held[matrix]))

    return watch


class Move:
    """Takes the drifted stream through a block whose other matrices are rounded. The exact one has passed it."""

    def __init__(self, exit: Exit, weights: Weights, batches: Sequence[Batch], streams: Spool, inputs: Inputs) -> None:
        self._matrix, self._gain = exit
        self._weights, self._batches, self._streams, self._inputs = weights, batches, streams, inputs

    def approach(self, run: Run) -> Iterator[float]:
        """Runs all of the block but the matrix, and records that one's inputs."""
        for number, batch in enumerate(self._batches):
            given: list[torch.Tensor] = []
            with self._weights.watched(_left_out(self._weights, self._matrix, given)):
                self._streams[DRIFTED, number] = run(batch.ids, self._streams[DRIFTED, number])
            self._inputs.add(self._matrix, batch, given.pop())
            yield 1 / len(self._batches)

    def fit(self, fitting: Fitting, format: str, tally: Tally) -> Iterator[float]:
        """Moves the matrix if that brings the judged text's stream closer to the exact one, and rounds it."""
        moments, (outputs, depth) = fitting.empty_moments(self._matrix), self._weights.held[self._matrix].shape
        move = torch.zeros(outputs, depth, dtype=torch.float32, device=self._weights.device)
        tokens = self._inputs.fitted_tokens(self._matrix)
        pairs = (
            torch.cat([x, self._missed(number, x)], 1).mul_(self._batches[number].weight ** 0.5)
            for number, x in self._recorded(judged=False)
        )
        for chunk in chunks(pairs):
            moments.add(chunk[:, :depth]).add_products(chunk[:, depth:], move)
            yield len(chunk) / tokens / 2
        del chunk
        moments.solve_(move, format)
        move *= _CORRECTION
        yield 1 / 4
        values = self._weights.network.values(self._matrix)
        if tally.step(self._helps(move)):
            for first in range(0, outputs, _ROWS):
                rows = slice(first, first + _ROWS)
                move[rows] += torch.from_numpy(np.array(values[rows], np.float32)).to(move.device)
            values = move.cpu().numpy()
        del move
        fitting.round(self._matrix, values, moments, self._inputs.judged(self._matrix))
        yield 1 / 4

    def leave(self) -> Iterator[float]:
        """Adds the rounded matrix's outputs to the drifted stream."""
        for judged in (False, True):
            for number, x in self._recorded(judged):
                stream = stream_of(state := self._streams[DRIFTED, number])
                stream.add_(self._weights.multiply(self._matrix, x).view_as(stream), alpha=self._gain)
                self._streams[DRIFTED, number] = state
                yield 1 / len(self._batches)

    def _recorded(self, judged: bool) -> Iterator[tuple[int, torch.Tensor]]:
        numbers = [number for number, batch in enumerate(self._batches) if (batch.kind == "judged") == judged]
        return zip(numbers, self._inputs.of(self._matrix, judged), strict=True)

    def _missed(self, number: int, x: torch.Tensor) -> torch.Tensor:
        """What the unmoved matrix's outputs lack to bring the drifted stream to the exact one."""
        exact, drifted = (stream_of(self._streams[stream, number]) for stream in (EXACT, DRIFTED))
        return exact.sub_(drifted).view(len(x), -1).div_(self._gain).sub_(self._weights.multiply(self._matrix, x))

    def _helps(self, move: torch.Tensor) -> bool:
        before, after, exact = [], [], []
        for number, x in self._recorded(judged=True):
            before.append(self._missed(number, x))
            after.append(before[-1].clone())
            exact.append(stream_of(self._streams[EXACT, number]).view(len(x), -1))
            for first in range(0, len(move), _ROWS):
                subtract_product(after[-1][:, first : first + _ROWS], x, move[first : first + _ROWS])
        return distance(torch.cat(after), torch.cat(exact)) < distance(torch.cat(before), torch.cat(exact))
