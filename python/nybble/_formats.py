"""Formats and the other named choices, as the C API numbers them."""

from dataclasses import dataclass
from functools import cache

from nybble import _core


@dataclass(frozen=True)
class FormatInfo:
    name: str
    id: int
    block_size: int
    block_bytes: int
    computable: bool


@cache
def formats() -> tuple[FormatInfo, ...]:
    """Every GGUF type, whether or not nybble computes on it."""
    return tuple(FormatInfo(*fields) for fields in _core.formats())


def format_id(name: str) -> int:
    if not isinstance(name, str):
        raise TypeError(f"the format is {name!r}; it must be a name such as 'q4_k'")
    return _core.format_from_name(name.encode("unicode_escape").decode())


def format_info(name: str) -> FormatInfo:
    wanted = format_id(name)
    return next(info for info in formats() if info.id == wanted)


class Choice:
    """An argument that takes one of a few names, numbered from 0."""

    def __init__(self, argument: str, *names: str) -> None:
        self.argument = argument
        self.names = names

    def number(self, name: str) -> int:
        try:
            return self.names.index(name)
        except ValueError:
            accepted = ", ".join(map(repr, self.names))
            raise ValueError(f"{self.argument} is {name!r}; it must be one of {accepted}") from None


LAYOUTS = Choice("layout", "rows", "packed")
METHODS = Choice("method", "fast")
ACTIVATIONS = Choice("activations", "auto", "int8", "int16", "float")
OUT_OF_RANGE = Choice("out_of_range", "error", "zero", "skip")
