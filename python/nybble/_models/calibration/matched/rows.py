"""Finds the rows of one matrix in another by their values, which a converter may have moved, scaled and rounded."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from nybble._models.conversion.architectures.tensors import Floats, Indices

Mask = NDArray[np.bool_]

_PIECE_VALUES = 1 << 18
_SKETCH_WIDTH = 64
_PROBES = 32
# Two sketches of unrelated rows have a cosine of about 1/8, and under 0.6 for the closest of a whole vocabulary.
_ALIKE = 0.9
# Falcon-H1's converter scales five runs of rows in one matrix. A factor for each row is a fine-tune's, such as IA3's.
_MOST_FACTORS = 8
# A factor is estimated, and its products may have been rounded in f32 first.
_LEAST_SCALED_ERROR = 1e-5


class Pairing(NamedTuple):
    own: slice
    """A run of the file's rows."""
    theirs: Indices
    """The original's row for each of them."""
    factors: Floats | None = None
    """What each is multiplied by to give the original's."""


class Rows:
    """A matrix in any type of float, of which only a piece at a time becomes f32."""

    def __init__(self, values: NDArray[Any]) -> None:
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def sketch(self) -> Floats:
        """A short unit vector for each row, or zeros. Rows that point the same way have the same."""
        depth = self.values.shape[1]
        directions = np.random.default_rng(0).standard_normal((depth, _SKETCH_WIDTH), np.float32)
        pieces = _pieces(len(self), depth)
        sketch = np.concatenate([self.values[piece].astype(np.float32) @ directions for piece in pieces])
        sizes = np.linalg.norm(sketch, axis=1, keepdims=True)
        return np.divide(sketch, sizes, out=np.zeros_like(sketch), where=sizes > 0)  # type: ignore[no-any-return]


def shifted(own: int, theirs: int, shift: int = 0) -> Pairing:
    """Pairs row i with row i + `shift`, as far as matrices of these many rows overlap."""
    first, end = max(-shift, 0), min(own, theirs - shift)
    return Pairing(slice(first, end), np.arange(first, end) + shift)


def guesses(own: Rows, theirs: Rows, own_free: Mask, their_free: Mask, may_permute: bool) -> Iterator[Pairing]:
    """Yields the likely pairings of the free rows, and none unless most of the smaller matrix is like the larger."""
    ours, others = own.sketch * own_free[:, None], theirs.sketch * their_free[:, None]
    is_smaller = len(own) <= len(theirs)
    few, many = (ours, others) if is_smaller else (others, ours)
    if not len(probes := np.flatnonzero(few.any(1))):
        return
    probes = probes[np.unique(np.arange(_PROBES) * len(probes) // _PROBES)]
    nearest, cosines = _nearest(few[probes], many)
    if np.mean(is_alike := cosines > _ALIKE) < 0.5:
        return
    shifts, counts = np.unique((nearest - probes)[is_alike], return_counts=True)
    yield shifted(len(own), len(theirs), int(shifts[counts.argmax()]) * (1 if is_smaller else -1))
    if may_permute and (places := _permutation(few, many, their_free if is_smaller else own_free)) is not None:
        if is_smaller:
            yield Pairing(slice(0, len(own)), places)
        elif np.ptp(places) == len(places) - 1:
            yield Pairing(slice(int(places.min()), int(places.max()) + 1), np.argsort(places))


def confirmed(own: Rows, theirs: Rows, pairing: Pairing) -> Pairing | None:
    """The pairing with its factors, if every value agrees within the rounding of the coarser type."""
    if _agree(own, theirs, pairing):
        return pairing
    if pairing.factors is not None or (factors := _factors(own, theirs, pairing)) is None:
        return None
    return scaled if _agree(own, theirs, scaled := pairing._replace(factors=factors)) else None


def _pieces(count: int, depth: int) -> list[slice]:
    step = max(_PIECE_VALUES // depth, 1)
    return [slice(first, first + step) for first in range(0, count, step)]


def _nearest(few: Floats, many: Floats) -> tuple[Indices, Floats]:
    products = (few[piece] @ many.T for piece in _pieces(len(few), len(many) // _PROBES + 1))
    nearest, cosines = zip(*((each.argmax(1), each.max(1)) for each in products), strict=True)
    return np.concatenate(nearest), np.concatenate(cosines)


def _permutation(few: Floats, many: Floats, is_free: Mask) -> Indices | None:
    """A row of `many` for each of `few`, and none twice. Of equal rows, such as zeros, each takes the next."""
    places, is_free = _nearest(few, many)[0], is_free.copy()
    is_settled = np.zeros(len(few), bool)
    is_settled[np.unique(places, return_index=True)[1]] = True
    is_settled &= few.any(1)
    is_free[places[is_settled]] = False
    if len(left := np.flatnonzero(is_free)) < (~is_settled).sum():
        return None
    others, penalties = many[left], np.square(many[left]).sum(1) / 2
    for row in np.flatnonzero(~is_settled):
        best = np.argmin(penalties - others @ few[row])
        places[row], penalties[best] = left[best], np.inf
    return places


def _paired(own: Rows, theirs: Rows, pairing: Pairing) -> Iterator[tuple[slice, NDArray[Any], NDArray[Any]]]:
    values = own.values[pairing.own]
    for piece in _pieces(*values.shape):
        yield piece, np.ascontiguousarray(values[piece]), np.ascontiguousarray(theirs.values[pairing.theirs[piece]])


def _rounding(own: Rows, theirs: Rows) -> tuple[float, float]:
    """The most that rounding changes a value, as a share of it, and near zero."""
    kinds = [ml_dtypes.finfo(each.values.dtype) for each in (own, theirs)]  # type: ignore[no-untyped-call]
    return max(float(kind.eps) for kind in kinds) / 2, max(float(kind.smallest_subnormal) for kind in kinds)


def _agree(own: Rows, theirs: Rows, pairing: Pairing) -> bool:
    relative, absolute = _rounding(own, theirs)
    for piece, ours, others in _paired(own, theirs, pairing):
        if pairing.factors is None and ours.dtype == others.dtype and ours.tobytes() == others.tobytes():
            continue
        ours, others, share = ours.astype(np.float32), others.astype(np.float32), relative
        if pairing.factors is not None:
            others, share = others / pairing.factors[piece, None], max(2 * relative, _LEAST_SCALED_ERROR)
        if not (np.abs(ours - others) <= share * np.maximum(np.abs(ours), np.abs(others)) + absolute).all():
            return False
    return True


def _factors(own: Rows, theirs: Rows, pairing: Pairing) -> Floats | None:
    """Each row's least-squares factor, made constant in runs. None if there are many runs, or the rows are unlike."""
    found = []
    for _, *pair in _paired(own, theirs, pairing):
        ours, others = (each.astype(np.float32) for each in pair)
        crossed, squares, sizes = (np.vecdot(*each) for each in ((ours, others), (ours, ours), (others, others)))
        if (crossed < _ALIKE * np.sqrt(squares) * np.sqrt(sizes)).any():
            return None
        found.append(np.divide(crossed, squares, out=np.zeros_like(crossed), where=squares > 0))
    each = np.concatenate(found)
    known, noise = np.flatnonzero(each), max(2 * _rounding(own, theirs)[0], _LEAST_SCALED_ERROR)
    starts = known[1:][np.abs(np.diff(each[known])) > noise * each[known[1:]]]
    if not len(known) or len(starts) >= _MOST_FACTORS:
        return None
    for first, end in pairwise((0, *starts, len(each))):
        each[first:end] = np.median(each[first:end][each[first:end] > 0])
    return each
