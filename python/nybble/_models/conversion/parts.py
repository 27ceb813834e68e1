"""Reading a tensor a part at a time, so that memory need not hold a whole stack of experts."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

_Values = TypeVar("_Values", covariant=True)
# A conversion holds about three pieces. Even 64 threads search one for much longer than Python takes to hand it on.
_PIECE_VALUES = 1 << 23


@dataclass(frozen=True)
class InParts(Generic[_Values]):
    """A function that reads a whole tensor, and can also read a range of its first axis: rows, or experts."""

    count: int
    """The length of that axis."""
    part: Callable[[range], _Values]

    def __call__(self) -> _Values:
        return self.part(range(self.count))


def pieces_of(read: Callable[[], object], shape: tuple[int, ...]) -> list[range]:
    """Cuts the first axis of a tensor into even pieces of whole rows or experts, if it can be read in parts."""
    count, wanted = shape[0], -(-math.prod(shape) // _PIECE_VALUES)
    if not isinstance(read, InParts) or len(shape) == 1 or wanted <= 1:
        return [range(count)]
    step = -(-count // wanted)
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


def read_piece(read: Callable[[], _Values], piece: range) -> _Values:
    values: _Values = read.part(piece) if isinstance(read, InParts) else read()
    return values


def of_experts(rows: NDArray[np.float32] | None, shape: tuple[int, ...], piece: range) -> NDArray[np.float32] | None:
    """The part of a tensor's scale or importance that a piece needs. A stack has a row of them for each expert."""
    return rows[piece.start : piece.stop] if rows is not None and len(shape) > 2 else rows


@contextmanager
def indices_from(start: int) -> Iterator[None]:
    """Makes the index of a bad value, in an error about a piece, an index into the whole tensor."""
    try:
        yield
    except ValueError as error:
        raise ValueError(re.sub(r"(?<=index \[)\d+", lambda first: str(start + int(first[0])), str(error))) from error
