"""Below 2.5 bits, rounding without knowing a matrix's inputs ruins a model, unless there is nothing to round."""

from collections.abc import Iterable, Sequence

import nybble as nb
from nybble._arrays.operands import Array
from nybble._formats import format_info
from nybble._models.conversion.outline import ENDS
from nybble._models.conversion.parts import indices_from, pieces_of
from nybble._models.conversion.plan import Item
from nybble._ops.quantize import relative_error
from nybble._text import blaming

LOW_BITS = 2.5
EXACT_ERROR = 2**-10
"""The most that a ternary or binary matrix loses, when its scales are rounded to f16."""
_TERNARY_OR_BINARY = ("q1_0", "tq1_0", "tq2_0", "q2_0")


def bits_of(format: str) -> float:
    """The bits for each weight in a GGUF format."""
    info = format_info(format)
    return 8 * info.block_bytes / info.block_size


def is_low(format: str) -> bool:
    return format_info(format).in_gguf and bits_of(format) < LOW_BITS


def holds_exactly(format: str, weights: Array) -> bool:
    """Whether the format is a ternary or binary one, and the weights are of its kind."""
    return format in _TERNARY_OR_BINARY and relative_error(nb.quantize(weights, format), weights) <= EXACT_ERROR


def method_for(method: str, fallback_from: str | None) -> str:
    """Ternary weights that fall back to q4_0 need the search: its fast rule shrinks one of their signs to 7/8."""
    return "best" if fallback_from in _TERNARY_OR_BINARY else method


def needs_importance(item: Item) -> bool:
    """As in llama.cpp, the embedding and the output layer need none."""
    return item.rounds and is_low(item.info.format) and item.info.name not in ENDS


def refuse_blind_rounding(items: Iterable[Item], are_unmatched: bool = False) -> None:
    """For a conversion with no importance, or for the matrices that calibration will not reach."""
    remedy = "a conversion needs an importance file (--imatrix) or a text to calibrate on (--calibrate)"
    if are_unmatched:
        remedy = "it must be calibrated, and it has no match in the original; give it a wider format with --override"
    for item in filter(needs_importance, items):
        format = item.info.format
        could_be_exact = format in _TERNARY_OR_BINARY
        if not (could_be_exact and _exact_formats(item, [format])):
            cause = "does not hold its values exactly" if could_be_exact else f"has {bits_of(format):.2f} bits a weight"
            raise ValueError(f"{item.info.name} would be {format}, which {cause}; below {LOW_BITS} bits {remedy}")


def exact_formats(items: Sequence[Item]) -> dict[str, list[str]]:
    """The formats that hold each free matrix of a ternary or binary model. Of any other model, this reads one."""
    found = {}
    for item in sorted((item for item in items if item.is_free), key=lambda item: item.info.name in ENDS):
        if fitting := [each for each in _TERNARY_OR_BINARY if item.info.shape[-1] % format_info(each).block_size == 0]:
            found[item.info.name] = _exact_formats(item, fitting)
            if not any(found.values()):
                break
    return found


def _exact_formats(item: Item, formats: Iterable[str]) -> list[str]:
    exact = list(formats)
    for piece in pieces_of(item.source.read, item.source.shape):
        weights = item.source.floats_of(piece)
        with blaming(item.source.origin), indices_from(piece.start):
            if not (exact := [format for format in exact if holds_exactly(format, weights)]):
                break
    return exact
