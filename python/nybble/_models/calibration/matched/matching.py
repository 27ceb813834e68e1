"""Matches some of a file's tensors, such as those of one block, with some of the original's parameters.

Names only say what to try first. Values decide, so a tensor is found under any name.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import ml_dtypes
import numpy as np
import torch

from nybble._models.calibration.matched.original import Parameters
from nybble._models.calibration.matched.rows import Mask, Pairing, Rows, confirmed, guesses, shifted
from nybble._models.calibration.network import Matrix, Network, Part

_Way = Literal["rows", "columns", "swapped"]
"""What a converter did: it moved rows, or columns, or stored the transpose of some rows."""
_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")
_HELD_MATRICES = 8
_LEAST_TELLING_DEPTH = 32
"""Shorter rows are often alike by chance."""


@dataclass(frozen=True)
class Candidate:
    parameter: str
    shape: tuple[int, ...]
    """It ends in [N, K], however the model keeps it."""
    transposed: bool
    named: set[str]
    """The tensors that the name map gives for it."""


class DifferentValuesError(ValueError):
    """A tensor is much like a parameter, but not the same."""


class Matcher:
    def __init__(self, network: Network, parameters: Parameters) -> None:
        self._network, self._parameters = network, parameters
        self._usual: dict[tuple[str, str, _Way], Pairing] = {}
        """The latest pairing for each kind of tensor and parameter. The next block or expert mostly has the same."""
        self._own = lru_cache(_HELD_MATRICES)(self._read_own)
        self._theirs = lru_cache(_HELD_MATRICES)(self._read_theirs)

    def in_block(self, names: Sequence[str], candidates: Sequence[Candidate]) -> list[Part]:
        """The parts of those tensors and parameters that account for one another in full."""
        ledger = _Ledger({name: self._network.tensors[name].shape for name in names}, candidates)
        stages: list[tuple[_Way, bool]] = [("rows", True), ("rows", False), ("columns", False), ("swapped", False)]
        for way, by_name in stages:
            for name in names:
                self._place(name, [each for each in candidates if (name in each.named) or not by_name], way, ledger)
        self._forget()
        for name, parameter in ledger.alike:
            if not ledger.is_full(name) and not ledger.is_full(parameter):
                raise DifferentValuesError(f"{name} is close to its {parameter}, but differs by more than rounding")
        return ledger.whole_parts()

    def table(self, name: str, candidate: Candidate) -> Part | None:
        """A matrix with a row for each token keeps their order. Either side may have more rows at its end."""
        shape = self._network.tensors[name].shape
        if len(shape) != 2 or shape[1:] != candidate.shape[1:]:
            return None
        own, theirs = self._own(Matrix(name), False), self._theirs(candidate.parameter, None, candidate.transposed)
        self._forget()
        if pairing := confirmed(own, theirs, shifted(len(own), len(theirs))):
            own_rows = pairing.own if len(own) > len(theirs) else None
            factors = pairing.factors
            return Part(
                Matrix(name), candidate.parameter, None, candidate.transposed, own_rows=own_rows, factors=factors
            )
        for guess in guesses(own, theirs, np.ones(len(own), bool), np.ones(len(theirs), bool), False):
            if guess.theirs[0] == guess.own.start:
                raise DifferentValuesError(
                    f"{name} is close to its {candidate.parameter}, but differs by more than rounding"
                )
        return None

    def _place(self, name: str, candidates: Sequence[Candidate], way: _Way, ledger: "_Ledger") -> None:
        for member in ledger.members(name):
            matrix = Matrix(name, member)
            for candidate in candidates:
                if _may_hold(candidate, matrix, self._network.tensors[name].shape, way):
                    self._try(matrix, candidate, way, ledger)
            if ledger.free[name][member].all():  # The other members would fare no better.
                return

    def _try(self, matrix: Matrix, candidate: Candidate, way: _Way, ledger: "_Ledger") -> None:
        member = matrix.member if len(candidate.shape) == 3 else None
        own_free, their_free = ledger.free[matrix.name][matrix.member], ledger.free[candidate.parameter][member]
        if not (own_free.any() if way == "rows" else own_free.all()) or not their_free.any():
            return
        own = self._own(matrix, way != "rows")
        theirs = self._theirs(candidate.parameter, member, candidate.transposed != (way == "columns"))
        own_open = own_free if way == "rows" else np.ones(len(own), bool)
        their_open = np.full(len(theirs), their_free.all()) if way == "columns" else their_free
        kind = _NUMBER.sub("", matrix.name), _NUMBER.sub("", candidate.parameter), way
        for guess, is_alike in self._guesses(self._usual.get(kind), own, theirs, own_open, their_open):
            fits = guess.own.stop <= len(own) and guess.theirs.max() < len(theirs)
            if is_alike and own.values.shape[1] >= _LEAST_TELLING_DEPTH:
                ledger.alike.append((matrix.name, candidate.parameter))
            if not (fits and own_open[guess.own].all() and their_open[guess.theirs].all()):
                continue
            pairing = confirmed(own, theirs, guess)
            if pairing and (part := _part(matrix, candidate, member, way, pairing, len(own))):
                self._usual[kind] = guess
                own_free[pairing.own if way == "rows" else slice(None)] = False
                their_free[slice(None) if way == "columns" else pairing.theirs] = False
                ledger.parts.append(part)
                return

    @staticmethod
    def _guesses(
        usual: Pairing | None, own: Rows, theirs: Rows, own_free: Mask, their_free: Mask
    ) -> Iterator[tuple[Pairing, bool]]:
        """Yields the cheap guesses first, each with whether the rows were seen to be alike."""
        if usual:
            yield usual, False
        if len(own) == len(theirs):
            yield shifted(len(own), len(theirs)), False
        yield from ((guess, True) for guess in guesses(own, theirs, own_free, their_free, True))

    def _read_own(self, matrix: Matrix, turned: bool) -> Rows:
        values = self._network.values(matrix)
        return Rows(values.T if turned else values)

    def _read_theirs(self, parameter: str, member: int | None, turned: bool) -> Rows:
        tensor = self._parameters.read(parameter, member)
        if tensor.dtype == torch.bfloat16:
            values = tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        else:
            values = (tensor if tensor.dtype == torch.float16 else tensor.float()).numpy()
        return Rows(values.T if turned else values)

    def _forget(self) -> None:
        self._own.cache_clear()
        self._theirs.cache_clear()


class _Ledger:
    """Which rows of each tensor and parameter have no partner yet, by its name and member."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], candidates: Sequence[Candidate]) -> None:
        self.parts: list[Part] = []
        self.alike: list[tuple[str, str]] = []
        self.free: dict[str, dict[int | None, Mask]] = {
            name: {member: np.ones(shape[-2], bool) for member in (range(shape[0]) if len(shape) > 2 else [None])}
            for name, shape in (*shapes.items(), *((each.parameter, each.shape) for each in candidates))
        }

    def members(self, name: str) -> list[int | None]:
        return [member for member, rows in self.free[name].items() if rows.any()]

    def is_full(self, name: str) -> bool:
        return not self.members(name)

    def whole_parts(self) -> list[Part]:
        """Dropping a tensor leaves a gap in its parameters, and so in their other tensors."""
        parts, lacking = self.parts, {name for name in self.free if not self.is_full(name)}
        while dropped := [part for part in parts if not lacking.isdisjoint((part.matrix.name, part.parameter))]:
            lacking.update(name for part in dropped for name in (part.matrix.name, part.parameter))
            parts = [part for part in parts if part.parameter not in lacking]
        return parts


def _may_hold(candidate: Candidate, matrix: Matrix, shape: tuple[int, ...], way: _Way) -> bool:
    """A stack's member lies in the same member of a stack, in the expert of its number, or in one matrix with all."""
    if len(candidate.shape) == 3 and (len(shape) != 3 or shape[0] != candidate.shape[0]):
        return False
    expert = _NUMBER.findall(candidate.parameter)[-1] if ".experts." in candidate.parameter else None
    if len(candidate.shape) == 2 and matrix.member is not None and expert not in (None, str(matrix.member)):
        return False
    if way == "columns":
        return shape[-2:] == candidate.shape[-2:]
    return shape[-2 if way == "swapped" else -1] == candidate.shape[-1]


def _part(matrix: Matrix, to: Candidate, member: int | None, way: _Way, pairing: Pairing, count: int) -> Part | None:
    """None where a part cannot say it. `count` is the number of the rows that were to be paired."""
    is_all, factors = len(pairing.theirs) == count, pairing.factors
    if way != "rows" and not (is_all and (factors is None or np.ptp(factors) == 0)):
        return None
    if way == "columns":
        factors = None if factors is None else np.full(to.shape[-2], factors[0])
        return Part(matrix, to.parameter, member, to.transposed, columns=pairing.theirs, factors=factors)
    rows = None if np.array_equal(pairing.theirs, np.arange(to.shape[-2])) else pairing.theirs
    own_rows = None if is_all else pairing.own
    return Part(matrix, to.parameter, member, to.transposed, rows, None, own_rows, way == "swapped", factors=factors)
