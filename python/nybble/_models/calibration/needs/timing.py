"""The time of a run: a count of each kind of operation, priced by `speeds`. Progress is counted in the same seconds."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import torch

from nybble._models.calibration import sensitivity
from nybble._models.calibration.needs.job import SHARERS, Job, Tokens, moved_in, sides_of, size_of
from nybble._models.calibration.needs.speeds import CALL, FLOAT, INT8, VALUE, seconds_each
from nybble._models.conversion import floats
from nybble._models.conversion.architectures.base import EMBEDDING
from nybble._models.conversion.plan import Item
from nybble.torch._calibration.across_rows import WIDEST_BAND

Count = Counter[str]
"""Operations by kind, as `speeds` names them."""

_CALLS_PER_PRODUCT = 150
_CALLS_PER_ROUNDING = 5000


class Timing(Job):
    def seconds(self) -> float:
        own = (self.writing_seconds(), self.measuring_seconds(), *self.calibrating_seconds())
        return sum(own) + sum(self.streaming_seconds().values())

    def writing_seconds(self) -> float:
        return self.writing.multiply_adds * seconds_each(INT8, torch.device("cpu"))

    def measuring_seconds(self) -> float:
        return self._priced(self._measuring_count(self.measuring)) if self.measuring else 0

    def calibrating_seconds(self) -> list[float]:
        """For each block, and then the output layer."""
        if not (tokens := self.calibrating):
            return [0] * (len(self.blocks) + 1)
        counts = (*(self._block_count(block, tokens) for block in self.blocks), self._output_count(tokens))
        return list(map(self._priced, counts))

    def streaming_seconds(self) -> dict[str, float]:
        """For reading each tensor, searching it unless calibration does, finding its error, and writing it."""
        fitted = {item.info.name for item in self._run_items()} if self.calibrating else set()
        return {
            item.info.name: self._priced(
                _count({VALUE: 4, item.info.format: item.rounds and item.info.name not in fitted}, size_of(item))
            )
            for item in self.items
        }

    def _priced(self, count: Count) -> float:
        return sum(number * seconds_each(kind, self.device) for kind, number in count.items() if number)

    def _pass_count(self, items: Iterable[Item], tokens: int, batches: int, kind: str = INT8) -> Count:
        """The products, and the norms, attention and activations between them, which go by the values that flow."""
        count = Count()
        for item in items:
            members, rows, depth = sides_of(item)
            count += _count({kind: rows * depth, VALUE: 3 * (rows + depth)}, tokens * self._uses(item))
            count += _count({CALL: _CALLS_PER_PRODUCT}, batches * members)
        return count

    def _fitting_count(self, item: Item, tokens: int) -> Count:
        """Summing the moments, factoring them, and rounding by them."""
        members, rows, depth = sides_of(item)
        count = _count({item.info.format: rows * depth, FLOAT: rows * depth**2 / 2, CALL: _CALLS_PER_ROUNDING}, members)
        if not floats.matches(item.info.name, SHARERS):
            count += _count({INT8: depth**2 / 2, VALUE: 8 * depth}, tokens * self._uses(item))
            count += _count({FLOAT: depth**3 / 6, VALUE: 16 * depth**2}, members)
        return count

    def _block_count(self, block: Sequence[Item], tokens: Tokens) -> Count:
        total = tokens.fitted + tokens.judged
        count = _count({VALUE: 10}, sum(map(size_of, block)))
        for item in block:
            count += self._pass_count([item], total, tokens.batches, INT8 if self._is_quick(item) else FLOAT)
            count += self._fitting_count(item, tokens.fitted) if item.rounds else Count()
        if moved := moved_in(block):
            _, rows, depth = sides_of(moved)
            terms = 2 if self.measuring else 1  # With a size, the inputs have 16 bits.
            count += self._pass_count([*block, moved, moved], terms * total, tokens.batches)
            count += _count({INT8: rows * depth**2})
        return count

    def _output_count(self, tokens: Tokens) -> Count:
        if not ((item := self.output) and item.rounds):
            return Count()
        count = self._fitting_count(item, tokens.fitted) + _count({item.info.format: 1, VALUE: 8}, size_of(item))
        count += self._pass_count([item], 3 * tokens.judged, 0, FLOAT)
        if item.info.name == EMBEDDING:
            count += self._pass_count(self._block_items(), 2 * tokens.judged, 4)
        return count

    def _measuring_count(self, tokens: Tokens) -> Count:
        """Two passes forward and one back, then each format on a sample of each matrix's rows."""
        total, items = tokens.fitted, self._run_items()
        count = self._pass_count(items, 2 * total, 2 * tokens.batches)
        count += self._pass_count(items, total, tokens.batches, FLOAT)
        count += _count({VALUE: 8 + tokens.batches}, sum(map(size_of, items)))
        for item in (item for item in items if self.formats.get(item.info.name)):
            members, rows, depth = sides_of(item)
            tried, own = min(members, sensitivity.EXPERTS), total * self._uses(item) / members
            for format in self.formats[item.info.name]:
                each = {format: 1, INT8: own, FLOAT: depth / 2 * bool(self.calibrating)}
                count += _count(each, tried * sensitivity.ROWS * depth)
                count += _count({VALUE: own * depth, CALL: _CALLS_PER_PRODUCT}, tried)
            if self.calibrating:
                band = min(rows, WIDEST_BAND)
                count += _count({INT8: total * band, FLOAT: 2 * band**2, VALUE: 8 * total}, rows * (members == 1))
                count += _count(
                    {INT8: own * depth**2 / 2, FLOAT: depth**3 / 6, VALUE: 8 * depth * (depth + own)}, tried
                )
        return count


def _count(each: Mapping[str, float], times: float = 1) -> Count:
    return Count({kind: round(number * times) for kind, number in each.items()})
