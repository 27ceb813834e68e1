"""Reads, quantizes and writes the planned tensors piece by piece, with a thread for each of the three."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nybble as nb
from nybble._arrays.operands import Array
from nybble._conversion.report import TensorReport
from nybble._dtypes import FLOAT_FORMATS
from nybble._models.conversion.importance import Importance
from nybble._models.conversion.low_bits import method_for
from nybble._models.conversion.parts import indices_from, of_experts, pieces_of, read_piece
from nybble._models.conversion.plan import Item
from nybble._models.conversion.scales import Scaled, quantize_scaled, sum_of_squares
from nybble._models.waiting import THREAD_POOL, in_background, one_ahead
from nybble._tensor import as_tensor
from nybble._text import blaming


@dataclass(frozen=True)
class Quantizing:
    """How the tensors get their values."""

    method: str
    importance: Mapping[str, Importance]
    calibrated: Callable[[str], Scaled | None]
    """Gives the finished tensor of that name, if calibration makes it. It is asked for each name once, in order."""
    device: str = "cpu"
    """Where the search runs. Rounding by a fixed rule takes less time than the way to a GPU."""


def stream(
    items: Sequence[Item], how: Quantizing, write: Callable[[nb.Tensor], None], advance: Callable[[str, float], None]
) -> list[TensorReport]:
    """Calls `write` with each piece, and `advance` with its tensor's name and the share of that tensor that it is."""
    errors = []
    reads = (_read(item, piece) for item in items for piece in _pieces(item))
    with closing(one_ahead(reads)) as pieces, in_background(write) as write_later:
        for item in items:
            errors.append(_convert(item, how, pieces, write_later, advance))
    return [report for item, error in zip(items, errors, strict=True) for report in reports_of(item, error)]


def reports_of(item: Item, error: float) -> list[TensorReport]:
    """The reports of a tensor and of its scale."""
    own, *scales = item.infos
    return [
        TensorReport(own.name, own.shape, own.format, own.nbytes, error, item.fallback_from),
        *(TensorReport(info.name, info.shape, info.format, info.nbytes, 0.0, None) for info in scales),
    ]


def _pieces(item: Item) -> list[range]:
    """A matrix that gets a scale stays whole, since that depends on all of its values."""
    shape = item.info.shape
    return [range(shape[0])] if item.is_scaled and len(shape) == 2 else pieces_of(item.source.read, shape)


def _read(item: Item, piece: range) -> NDArray[Any] | nb.Tensor:
    values = read_piece(item.source.read, piece)
    # Values in a mapped file are read-only. Copying them makes this thread wait for the disk, and frees their pages.
    if isinstance(values, np.ndarray) and not values.flags.writeable:
        return np.ascontiguousarray(values).view(np.uint8).copy().view(values.dtype)
    return values


def _convert(
    item: Item,
    how: Quantizing,
    reads: Iterator[NDArray[Any] | nb.Tensor],
    write: Callable[[nb.Tensor], None],
    advance: Callable[[str, float], None],
) -> float:
    """Writes one tensor with its scale, and gives its relative error."""
    pieces, calibrated = _pieces(item), how.calibrated(item.info.name)
    is_copied = item.keeps_format and item.source.format not in FLOAT_FORMATS
    scales, squared_error, squares = [], 0.0, 0.0
    for piece in pieces:
        values = next(reads)
        if is_copied:
            result = Scaled(as_tensor(values), of_experts(item.source.scale, item.info.shape, piece))
        else:
            with THREAD_POOL, blaming(item.source.origin), indices_from(piece.start):
                if isinstance(values, nb.Tensor):
                    values = Scaled(values, of_experts(item.source.scale, item.info.shape, piece)).floats()
                result = _quantized(item, piece, values, how, calibrated)
                error, weight = result.error(values), sum_of_squares(values) if len(pieces) > 1 else 1.0
            squared_error, squares = squared_error + error**2 * weight, squares + weight
        write(result.stored)
        if result.scale is not None:
            scales.append(result.scale.ravel())
        advance(item.info.name, len(piece) / item.info.shape[0] if len(pieces) > 1 else 1)
    if scales:
        write(as_tensor(np.concatenate(scales).reshape(item.infos[1].shape)))
    return math.sqrt(squared_error / squares) if squared_error else 0.0


def _quantized(item: Item, piece: range, values: NDArray[Any], how: Quantizing, calibrated: Scaled | None) -> Scaled:
    if calibrated is not None:
        return Scaled(calibrated.stored[piece.start : piece.stop], of_experts(calibrated.scale, item.info.shape, piece))
    importance = of_experts(how.importance.get(item.info.name), item.info.shape, piece) if item.rounds else None
    method = method_for(how.method, item.fallback_from) if item.rounds else how.method
    device = how.device if item.rounds and (method == "best" or importance is not None) else "cpu"

    def quantize(floats: Array) -> nb.Tensor:
        if device == "cpu":
            return nb.quantize(floats, item.info.format, method, importance)
        own = None if importance is None else nb.to_device(importance, device)
        return nb.quantize(nb.to_device(floats, device), item.info.format, method, own).to("cpu")

    return quantize_scaled(values, item.info.format, quantize, item.is_scaled)
