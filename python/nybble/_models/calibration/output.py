"""Rounds the output layer by its inputs, and judges that by the KL divergence that it alone gives the float model."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch.nn import functional

from nybble._models.calibration.fitting import Tally
from nybble._models.calibration.inputs import Batch
from nybble._models.calibration.network import Matrix, Part
from nybble._models.calibration.passes import BrokenOff, Passes, State, positions_of
from nybble._models.conversion.architectures.base import EMBEDDING
from nybble._models.conversion.importance import Importance
from nybble._models.conversion.plan import Item
from nybble._models.conversion.scales import Scaled, quantize_scaled
from nybble._text import blaming
from nybble.torch import QuantizedWeight
from nybble.torch._calibration.moments import Moments
from nybble.torch._calibration.outer_products import chunks
from nybble.torch._calibration.rounding import TOLERANCE, plainly_rounded


def output_inputs(passes: Passes, ids: torch.Tensor, state: State) -> torch.Tensor:
    """What the output layer is given, as [tokens, K]."""
    given = []

    def watch(part: Part, x: torch.Tensor) -> None:
        given.append(x)
        raise BrokenOff

    with passes.weights.watched(watch), suppress(BrokenOff):
        passes.end(ids, state)
    return given[0]


class Output:
    """`state_of` gives the float model's state after the last block, for a batch's number."""

    def __init__(
        self,
        passes: Passes,
        batches: Sequence[Batch],
        state_of: Callable[[int], State],
        is_quick: Callable[[str], bool],
    ) -> None:
        self._passes, self._state_of, self._is_quick = passes, state_of, is_quick
        self._fitted = {number: batch for number, batch in enumerate(batches) if batch.kind != "judged"}
        self._judged = {number: batch.ids for number, batch in enumerate(batches) if batch.kind == "judged"}

    def fit(self, item: Item, importance: Importance | None, tally: Tally) -> Generator[float, None, Scaled]:
        """Yields the share of the work that each step did. `importance` is for the plain search."""
        passes, matrix, format = self._passes, Matrix(item.info.name), item.info.format
        moments = Moments(matrix.name, item.info.shape[-1], passes.weights.device)
        inputs = (
            output_inputs(passes, batch.ids, self._state_of(number)) * batch.weight**0.5
            for number, batch in self._fitted.items()
        )
        for chunk in chunks(inputs):
            moments.add(chunk)
            yield 0.0
        values = passes.network.values(matrix)
        with blaming(item.source.origin):
            fitted = quantize_scaled(values, format, partial(moments.quantize, format=format), item.is_scaled)
            yield 0.4
            plain = plainly_rounded(values, format, item.is_scaled, passes.weights.device, importance)
            yield 0.1
        del values, moments
        tables = [passes.weights.on_device(each, "float") for each in (fitted, plain)]
        states: list[Callable[[int], State]] = [self._state_of] * 2
        if matrix.name == EMBEDDING:
            embedded: list[dict[int, State]] = [{number: [] for number in self._judged} for _ in tables]
            yield from (share * 0.3 for share in self._embed(tables, embedded))
            states = [each.__getitem__ for each in embedded]
        by_fitted, by_plain = self._divergences(matrix, tables, states)
        return fitted if tally.step(by_fitted <= TOLERANCE * by_plain) else plain

    def _embed(self, tables: list[QuantizedWeight], states: list[dict[int, State]]) -> Iterator[float]:
        """Runs the float model with each table as its embedding, since a tied output layer serves as both."""
        passes = self._passes
        for index in range(len(passes.matrices)):
            with passes.block(index, self._is_quick) as run:
                for table, own in zip(tables, states, strict=True):
                    passes.weights.held[Matrix(EMBEDDING)] = table
                    own |= {number: run(ids, own[number]) for number, ids in self._judged.items()}
            yield 1 / len(passes.matrices)

    def _divergences(
        self, matrix: Matrix, tables: list[QuantizedWeight], states: list[Callable[[int], State]]
    ) -> list[float]:
        passes, held = self._passes, self._passes.weights.held
        passes.weights.load([matrix], self._is_quick)
        original, divergences = held[matrix], [0.0] * len(tables)
        for number, ids in self._judged.items():
            for positions in positions_of(ids):
                held[matrix] = original
                expected = passes.end(ids, self._state_of(number), positions).log_softmax(-1)
                for index, (held[matrix], state_of) in enumerate(zip(tables, states, strict=True)):
                    actual = passes.end(ids, state_of(number), positions).log_softmax(-1)
                    divergences[index] += float(functional.kl_div(actual, expected, reduction="sum", log_target=True))
        del held[matrix]
        return divergences
