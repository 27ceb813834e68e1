"""Choosing formats so that a file fits a size."""

import re
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from nybble._dtypes import FLOAT_FORMATS
from nybble._formats import format_info
from nybble._gguf.sizes import FileSize
from nybble._models.conversion import mixes
from nybble._models.conversion.low_bits import bits_of, exact_formats, is_low
from nybble._models.conversion.plan import Item
from nybble._models.conversion.scales import SCALED_FORMATS
from nybble._models.conversion.splitting import most_added_bytes

_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
# The spare bytes are counted in this many units, and each tensor can waste part of one.
_UNITS = 1 << 17
# A format this many bits below those that the size allows for every matrix has 16 times their squared error, which
# hardly any matrix is dull enough to make up for. Codebooks, which are slow to try, and low formats are then left out.
_BITS_WORTH_TRYING = 2
_CODEBOOKS = ("iq1_", "iq2_", "iq3_")


def parse_size(size: object, what: str = "size") -> int:
    """A count of bytes, from a number or from text such as "90MB" or "4.5GiB"."""
    if isinstance(size, bool) or not isinstance(size, str | int | np.integer):
        raise TypeError(f"{what} is {size!r}; expected a whole number of bytes, or text such as '90MB' or '4.5GiB'")
    match = _SIZE.fullmatch(str(size))
    if not match or (not match[2] and "." in match[1]):
        raise ValueError(f"{what} is {size!r}; expected a number of bytes, or a size such as 90MB or 4.5GiB")
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(Fraction(match[1]) * (1024 if match[3] else 1000) ** power)


class Budget:
    """The formats from which each tensor may choose. The constructor refuses a size that no choice can meet."""

    def __init__(
        self,
        size: int,
        items: Sequence[Item],
        metadata: Mapping[str, Any],
        has_importance: bool,
        split_bytes: int | None,
        unmatched: Collection[str] = (),
    ) -> None:
        """The `unmatched` matrices have no importance, even if the others do."""
        self._unmatched = unmatched
        self._exact = exact_formats(items)
        self._options = [self._candidates(item, has_importance) for item in items]
        infos = [info for options in self._options for info in options[0].infos]
        file = FileSize(metadata, infos)
        self._alignment = file.alignment
        header = file.nbytes - file.data_bytes + most_added_bytes(metadata, size, split_bytes, len(infos))
        self._room = size - header
        if size < (least := header + sum(min(map(self._bytes, options)) for options in self._options)):
            lowest = sum(min(map(self._bytes, self._candidates(item, True))) for item in items)
            hint = f"; with an importance file or calibration it is about {header + lowest}" * (header + lowest < least)
            raise ValueError(
                f"size is {size} bytes, and the smallest file of this model is {least} bytes "
                f"({-(-least // 10**5) / 10}MB){hint}"
            )
        bits = self._bits_for_all()
        self.typical = [_widest(options, bits) for options in self._options]
        """A choice of about the right size, by which to plan before anything is measured."""
        self._options = [[item for item in each if self._is_worth_trying(item, each, bits)] for each in self._options]

    def formats(self) -> dict[str, list[str]]:
        """The formats among which to choose, by tensor. A tensor whose format is fixed has none."""
        return {
            options[0].info.name: [item.info.format for item in options if item.is_free] for options in self._options
        }

    def terms(self) -> tuple[object, ...]:
        """What decides the choice, beside the harms."""
        return self.formats(), self._room, self._alignment

    def choose(self, harms: Mapping[str, Mapping[str, float]]) -> list[Item]:
        priced = [
            [(self._bytes(item), harms[item.info.name][item.info.format] if item.is_free else 0) for item in options]
            for options in self._options
        ]
        return [options[pick] for options, pick in zip(self._options, cheapest(priced, self._room), strict=True)]

    def _bytes(self, item: Item) -> int:
        return sum(info.nbytes + -info.nbytes % self._alignment for info in item.infos)

    def _candidates(self, item: Item, has_importance: bool) -> list[Item]:
        """nvfp4 and f8_e4m3 are never among them, since iq4_nl and q6_k have less error in no more bytes."""
        if not item.is_free:
            return [item]
        blocks = (name for name in mixes.format_names() if name not in (*FLOAT_FORMATS, *SCALED_FORMATS))
        fitting = (name for name in blocks if item.info.shape[-1] % format_info(name).block_size == 0)
        exact = self._exact.get(item.info.name, [])
        is_informed = has_importance and item.info.name not in self._unmatched
        allowed = [name for name in fitting if is_informed or not is_low(name) or name in exact]
        if "q2_0" in allowed and exact != ["q2_0"]:  # Only the newest llama.cpp opens it.
            allowed.remove("q2_0")
        return [item.in_format(name) for name in (*allowed, "f16")]

    def _bits_for_all(self) -> float:
        """The most bits up to which every matrix can have its widest format, within the size."""
        steps = {bits_of(item.info.format) for options in self._options for item in options if item.is_free}
        for bits in sorted(steps, reverse=True):
            if sum(self._bytes(_widest(options, bits)) for options in self._options) <= self._room:
                return bits
        return 0

    def _is_worth_trying(self, item: Item, options: Sequence[Item], bits: float) -> bool:
        format = item.info.format
        if item is _widest(options, bits) or format in self._exact.get(item.info.name, ()):
            return True
        return not (is_low(format) or format.startswith(_CODEBOOKS)) or bits_of(format) > bits - _BITS_WORTH_TRYING


def _widest(options: Sequence[Item], bits: float) -> Item:
    """The largest option of at most so many bits, or else the smallest of all."""
    ordered = sorted(options, key=lambda item: item.info.nbytes)
    return next((item for item in ordered[:0:-1] if bits_of(item.info.format) <= bits), ordered[0])


def cheapest(options: Sequence[Sequence[tuple[int, float]]], budget: int) -> list[int]:
    """Picks one (bytes, harm) of each sequence, for the least harm within the budget, which the smallest must fit."""
    least = [min(size for size, _ in choices) for choices in options]
    spare = min(budget, sum(max(size for size, _ in choices) for choices in options) * 2) - sum(least)
    unit = spare // _UNITS + 1
    units = [[-((base - size) // unit) for size, _ in choices] for base, choices in zip(least, options, strict=True)]

    harm = np.zeros(spare // unit + 1)  # The least harm of the tensors so far, by the units that they may use.
    picks = np.zeros((len(options), len(harm)), np.uint8)
    for choices, costs, picked in zip(options, units, picks, strict=True):
        before, harm = harm, np.full(len(harm), np.inf)
        for index in np.argsort(costs, kind="stable"):
            if (cost := costs[index]) < len(harm):
                total = before[: len(harm) - cost] + choices[index][1]
                picked[cost:][total < harm[cost:]] = index
                np.minimum(harm[cost:], total, out=harm[cost:])

    chosen, left = [], len(harm) - 1
    for costs, picked in zip(units[::-1], picks[::-1], strict=True):
        chosen.append(int(picked[left]))
        left -= costs[chosen[-1]]
    return chosen[::-1]
