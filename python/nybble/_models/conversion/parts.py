"""Reading a tensor a part at a time, so that memory need not hold a whole stack of experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

_Values = TypeVar("_Values", covariant=True)


@dataclass(frozen=True)
class InParts(Generic[_Values]):
    """A function that reads a whole tensor, and can also read a range of its first axis: rows, or experts."""

    count: int
    """The length of that axis."""
    part: Callable[[range], _Values]

    def __call__(self) -> _Values:
        return self.part(range(self.count))
