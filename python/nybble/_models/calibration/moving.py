"""Moves a block's exit so that it undoes the drift of the quantized model from the original."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch

from nybble._models.calibration.exits import Exit, without
from nybble._models.calibration.fitting import Fitting, Tally
from nybble._models.calibration.inputs import Batch, Inputs
from nybble._models.calibration.passes import Run, stream_of
from nybble._models.calibration.weights import Weights
from nybble.torch._calibration.outer_products import chunks, subtract_product
from nybble.torch._calibration.rounding import distance
from nybble.torch._calibration.spool import Spool

EXACT, DRIFTED = "exact", "drifted"
"""The two streams, the float model's and that of the model as quantized so far. With a batch's number, a key."""
_AIMED, _APPROACHED = "aimed", "approached"
# This share of the least-squares move left 0.81 times the KL divergence of no move, and a share of 0.8 left 0.85 times.
_CORRECTION = 0.5
_ROWS = 512
"""How many rows of the matrix are copied at a time."""


class Move:
    """The constructor and `aim` come before the exact stream passes the block, and the rest after, in their order."""

    def __init__(self, exit: Exit, weights: Weights, batches: Sequence[Batch], streams: Spool, inputs: Inputs) -> None:
        self.matrix, self._gain, self.later = exit
        self._weights, self._batches, self._streams, self._inputs = weights, batches, streams, inputs

    def aim(self, run: Run) -> Iterator[float]:
        """Notes where the exact stream stands after an exit that is not the block's end."""
        for number, batch in enumerate(self._batches if self.later else ()):
            state, _ = without(partial(run, batch.ids, self._streams[EXACT, number]), self._weights, self.later)
            self._inputs.spool[self.matrix, _AIMED, number] = stream_of(state)
            yield 1 / len(self._batches)

    def approach(self, run: Run) -> Iterator[float]:
        """Takes the drifted stream up to the matrix, through rounded ones, and records the matrix's inputs."""
        for number, batch in enumerate(self._batches):
            drifted = partial(run, batch.ids, self._streams[DRIFTED, number])
            state, given = without(drifted, self._weights, self.later | {self.matrix})
            self._inputs.spool[_APPROACHED, number] = state
            self._inputs.add(self.matrix, batch, given[self.matrix])
            del state, given
            yield 1 / len(self._batches)

    def fit(self, fitting: Fitting, format: str, tally: Tally) -> Iterator[float]:
        """Moves the matrix if that brings the judged text's stream closer to the exact one, and rounds it."""
        moments, (outputs, depth) = fitting.empty_moments(self.matrix), self._weights.held[self.matrix].shape
        move = torch.zeros(outputs, depth, device=self._weights.device)
        tokens = self._inputs.fitted_tokens(self.matrix)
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
        values = self._weights.network.values(self.matrix)
        if tally.step(self._helps(move)):
            for first in range(0, outputs, _ROWS):
                rows = slice(first, first + _ROWS)
                move[rows] += torch.from_numpy(np.array(values[rows], np.float32)).to(move.device)
            values = move.cpu().numpy()
        del move
        fitting.round(self.matrix, values, moments, self._inputs.judged(self.matrix))
        yield 1 / 4

    def leave(self) -> Iterator[float]:
        """Finishes the drifted stream's pass, for a matrix that ends its block and is held as it is rounded."""
        for judged in (False, True):
            for number, x in self._recorded(judged):
                stream = stream_of(state := self._inputs.spool[_APPROACHED, number])
                stream.add_(self._weights.multiply(self.matrix, x).view_as(stream), alpha=self._gain)
                self._streams[DRIFTED, number] = state
                yield 1 / len(self._batches)

    def _recorded(self, judged: bool) -> Iterator[tuple[int, torch.Tensor]]:
        numbers = [number for number, batch in enumerate(self._batches) if (batch.kind == "judged") == judged]
        return zip(numbers, self._inputs.of(self.matrix, judged), strict=True)

    def _exact(self, number: int) -> torch.Tensor:
        """The float model's stream just after the matrix."""
        if self.later:
            return self._inputs.spool[self.matrix, _AIMED, number]  # type: ignore[no-any-return]
        return stream_of(self._streams[EXACT, number])

    def _missed(self, number: int, x: torch.Tensor) -> torch.Tensor:
        """What the unmoved matrix's outputs lack to bring the drifted stream to the exact one."""
        lacking = self._exact(number).sub_(stream_of(self._inputs.spool[_APPROACHED, number]))
        return lacking.reshape(len(x), -1).div_(self._gain).sub_(self._weights.multiply(self.matrix, x))

    def _helps(self, move: torch.Tensor) -> bool:
        before, after, exact = [], [], []
        for number, x in self._recorded(judged=True):
            before.append(self._missed(number, x))
            after.append(before[-1].clone())
            exact.append(self._exact(number).reshape(len(x), -1))
            for first in range(0, len(move), _ROWS):
                subtract_product(after[-1][:, first : first + _ROWS], x, move[first : first + _ROWS])
        return distance(torch.cat(after), torch.cat(exact)) < distance(torch.cat(before), torch.cat(exact))
