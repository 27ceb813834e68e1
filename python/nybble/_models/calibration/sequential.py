"""Quantizes a model's matrices in the order in which text passes through them.

A block takes one pass of the float model, which records its matrices' inputs. If it has an exit to move, a second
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
from nybble._models.calibration.exits import Exit, find_exits
from nybble._models.calibration.fitting import Fitting, Tally
from nybble._models.calibration.inputs import Batch, Inputs
from nybble._models.calibration.moving import DRIFTED, EXACT, Move
from nybble._models.calibration.network import Matrix, names_of
from nybble._models.calibration.output import Output, output_inputs
from nybble._models.calibration.passes import Passes, Run
from nybble._models.conversion.importance import Importance
from nybble._models.conversion.importance_output import Sums
from nybble._models.conversion.low_bits import bits_of, holds_exactly
from nybble._models.conversion.plan import Item
from nybble._models.conversion.scales import Scaled
from nybble.torch._calibration.spool import Spool

# A matrix that gets fewer bits than this stands for the original in 8 bits, which have under a tenth of its error.
_QUICK_BELOW_BITS = 7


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
        is_thorough: bool,
    ) -> None:
        """The last batch should be one window, since each block is tried on it. `feedbacks` is for `Fitting`.

        If it `is_thorough`, it moves each exit of a block, and otherwise only one that ends the block.
        """
        self.tally = Tally()
        self.streams = streams
        self.has_drifted = False
        """Whether the spool has the drifted stream. Past a block that cannot be moved, it starts from the exact one."""
        self.sums: dict[str, Sums] | None = None
        """Unless it is None, it becomes what the latest block adds to an importance file."""
        self._passes, self._batches, self._items, self._records = passes, batches, items, records
        self._feedbacks, self._is_thorough = feedbacks, is_thorough
        for number in range(len(batches)):
            streams[EXACT, number] = []

    def block(self, index: int) -> Generator[float, None, Iterator[Scaled]]:
        """Returns the tensors that are rounded, in the order of the block's matrices."""
        weights, matrices = self._passes.weights, self._passes.matrices[index]
        inputs = Inputs(weights, matrices, self._records)
        fitting = Fitting(weights, self._items, inputs, self.tally, self._feedbacks)
        rounding = [matrix for matrix in matrices if self._items[matrix.name].rounds]
        with self._passes.block(index, self._is_quick) as run:
            moves = [Move(exit, weights, self._batches, self.streams, inputs) for exit in self._exits(run, matrices)]
            if moves and not self.has_drifted:
                for number in range(len(self._batches)):
                    self.streams[DRIFTED, number] = self.streams[EXACT, number]
            self.has_drifted, share = bool(moves), 0.25 if moves else 0.5
            for move in moves:
                yield from _scaled(move.aim(run), 0)
            kept = set(matrices) - {move.matrix for move in moves}
            products = sums.OtherProducts(weights.network, matrices)
            for number, batch in enumerate(self._batches):
                summing = products if self.sums is not None and batch.kind == "text" else nullcontext()
                with inputs.recording(batch, kept if rounding else ()), summing:
                    self.streams[EXACT, number] = run(batch.ids, self.streams[EXACT, number])
                yield share / len(self._batches)
            if self.sums is not None:
                self.sums = sums.of_block(weights.network, matrices, inputs) | products.sums()
            yield from _scaled(fitting.fit([matrix for matrix in rounding if matrix in kept]), share)
            if moves:
                yield from _scaled(self._move(run, moves, fitting, goes_on=index + 1 < len(self._passes.matrices)), 0.5)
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
        format = self._items[name].info.format
        return format not in FLOAT_FORMATS and bits_of(format) < _QUICK_BELOW_BITS

    def _exits(self, run: Run, matrices: Sequence[Matrix]) -> Iterator[Exit]:
        """Those to move. A matrix that loses nothing must keep its values."""
        last, weights = len(self._batches) - 1, self._passes.weights
        ids = self._batches[last].ids
        for exit in find_exits(lambda: run(ids, self.streams[EXACT, last]), weights, matrices, self._is_thorough):
            item = self._items[exit.matrix.name]
            if item.rounds and not holds_exactly(item.info.format, weights.network.values(exit.matrix)):
                yield exit

    def _move(self, run: Run, moves: Sequence[Move], fitting: Fitting, goes_on: bool) -> Iterator[float]:
        """Takes the drifted stream through a block, and to its end only if another block follows."""
        held = self._passes.weights.held
        fitting.hold_rounded(list(fitting.rounded))
        for move in moves:
            yield from _scaled(move.approach(run), 0.24 / len(moves))
            for matrix in [] if move.later else held.keys() - {move.matrix}:  # The moments need their room.
                del held[matrix]
            yield from _scaled(
                move.fit(fitting, self._items[move.matrix.name].info.format, self.tally), 0.68 / len(moves)
            )
            fitting.hold_rounded([move.matrix])
        if goes_on and not moves[-1].later:
            yield from _scaled(moves[-1].leave(), 0.08)
        elif goes_on:
            for number, batch in enumerate(self._batches):
                self.streams[DRIFTED, number] = run(batch.ids, self.streams[DRIFTED, number])
                yield 0.08 / len(self._batches)


def _scaled(shares: Iterator[float], whole: float) -> Iterator[float]:
    return (share * whole for share in shares)
