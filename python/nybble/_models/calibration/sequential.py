"""Quantizes a model's matrices in the order in which text passes through them.

A block takes one pass of the float model, which records its matrices' inputs. If its last matrix can be moved, a second
stream, that of the model as quantized so far, then passes the block too.

Each rounding and each move is checked on ordinary text that none is fitted to. Windows held out of the user's text
would not do. Where that text is one digit or one sentence over and over, they are the same as those that were fitted,
and pass every step that ruins the model for other text.
"""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from nybble._dtypes import FLOAT_FORMATS
from nybble._models.calibration import sums
from nybble._models.calibration.fitting import Fitting, Tally
from nybble._models.calibration.inputs import Batch, Inputs
from nybble._models.calibration.moving import DRIFTED, EXACT, Exit, Move, find_exit
from nybble._models.calibration.network import names_of
from nybble._models.calibration.output import Output, output_inputs
from nybble._models.calibration.passes import Passes, Run
from nybble._models.conversion.importance import Importance
from nybble._models.conversion.importance_output import Sums
from nybble._models.conversion.low_bits import bits_of, holds_exactly
from nybble._models.conversion.plan import Item
from nybble._models.conversion.scales import Scaled
from nybble.torch._calibration.spool import Spool

_QUICK_BELOW_BITS = 7


def is_quick(item: Item, is_precise: bool) -> bool:
    """Whether eight bits stand for a matrix's original, since they have under a tenth of the error that it gets.

    Precision serves the moves. Experts have none, and take most of a block's memory.
    """
    if is_precise and len(item.info.shape) == 2:
        return False
    return item.info.format not in FLOAT_FORMATS and bits_of(item.info.format) < _QUICK_BELOW_BITS


class Sequential:
    """Its generators yield the share of a block's work that each step did, and return what they finished."""

    def __init__(
        self,
        passes: Passes,
        batches: Sequence[Batch],
        items: Mapping[str, Item],
        streams: Spool,
        records: Spool,
        feedbacks: Spool,
        is_precise: bool,
    ) -> None:
        """The last batch should be one window, since each block is tried on it. `feedbacks` is for `Fitting`.

        If it `is_precise`, the passes add no noise of their own by rounding weights or inputs to eight bits. With a
        size that left 0.93 times the KL divergence.
        """
        self.tally = Tally()
        self.streams = streams
        self.has_drifted = False
        """Whether the spool has the drifted stream. Past a block that cannot be moved, it starts from the exact one."""
        self.sums: dict[str, Sums] | None = None
        """Unless it is None, it becomes what the latest block adds to an importance file."""
        self._passes, self._batches, self._items, self._records = passes, batches, items, records
        self._feedbacks, self._is_precise = feedbacks, is_precise
        for number in range(len(batches)):
            streams[EXACT, number] = []

    def block(self, index: int) -> Generator[float, None, Iterator[Scaled]]:
        """Returns the tensors that are rounded, in the order of the block's matrices."""
        weights, matrices = self._passes.weights, self._passes.matrices[index]
        inputs = Inputs(weights, matrices, self._records)
        fitting = Fitting(weights, self._items, inputs, self.tally, self._feedbacks)
        rounding = [matrix for matrix in matrices if self._items[matrix.name].rounds]
        with self._passes.block(index, self._is_quick) as run:
            exit = self._exit(run)
            if exit and not self.has_drifted:
                for number in range(len(self._batches)):
                    self.streams[DRIFTED, number] = self.streams[EXACT, number]
            self.has_drifted, share = exit is not None, 0.25 if exit else 0.5
            kept = set(matrices) - ({exit.matrix} if exit else set())
            products = sums.OtherProducts(weights.network, matrices)
            for number, batch in enumerate(self._batches):
                summing = products if self.sums is not None and batch.kind == "text" else nullcontext()
                with inputs.recording(batch, kept if rounding else ()), summing:
                    self.streams[EXACT, number] = run(batch.ids, self.streams[EXACT, number])
                yield share / len(self._batches)
            if self.sums is not None:
                self.sums = sums.of_block(weights.network, matrices, inputs) | products.sums()
            yield from _scaled(fitting.fit([matrix for matrix in rounding if matrix in kept]), share)
            if exit:
                activations = "int16" if self._is_precise else "int8"
                fitting.hold_rounded(list(fitting.rounded), activations)
                move = Move(exit, weights, self._batches, self.streams, inputs)
                yield from _scaled(move.approach(run), 0.12)
                for matrix in kept:
                    del weights.held[matrix]
                yield from _scaled(move.fit(fitting, self._items[exit.matrix.name].info.format, self.tally), 0.34)
                if index + 1 < len(self._passes.matrices):  # The output layer is fitted to the exact stream.
                    fitting.hold_rounded([exit.matrix], activations)
                    yield from _scaled(move.leave(), 0.04)
        return map(fitting.take, names_of(rounding))

    def output(self, item: Item, importance: Importance | None) -> Generator[float, None, Scaled]:
        output = Output(self._passes, self._batches, lambda number: self.streams[EXACT, number], self._is_quick)
        return output.fit(item, importance, self.tally)

    def output_sums(self) -> Sums:
        text = ((number, batch.ids) for number, batch in enumerate(self._batches) if batch.kind == "text")
        return sums.of_inputs(output_inputs(self._passes, ids, self.streams[EXACT, number]) for number, ids in text)

    def carried(self) -> Iterator[object]:
        """All that the next block needs of those before it, as plain values."""
        yield self.has_drifted
        yield from ((key, self.streams[key]) for key in self.streams)

    def carry_on(self, carried: Iterator[Any]) -> None:
        self.has_drifted = next(carried)
        for key, state in carried:
            self.streams[key] = state

    def _is_quick(self, name: str) -> bool:
        return is_quick(self._items[name], self._is_precise)

    def _exit(self, run: Run) -> Exit | None:
        """A matrix that loses nothing must keep its values."""
        last = len(self._batches) - 1
        exit = find_exit(run, self._passes.weights, self._batches[last].ids, self.streams, (EXACT, last))
        if exit is None or not (item := self._items[exit.matrix.name]).rounds:
            return None
        return None if holds_exactly(item.info.format, self._passes.network.values(exit.matrix)) else exit


def _scaled(shares: Iterator[float], whole: float) -> Iterator[float]:
    return (share * whole for share in shares)
