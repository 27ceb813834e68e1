"""Moves a checkpoint's codes into the GGUF type that holds them exactly, where there is one.

| Codes | Type | If |
|---|---|---|
| int4, symmetric | q4_0 | The groups are whole runs of 32, and f16 holds the scales |
| int4 with zero points | q5_0, whose levels hold each code less its zero point | The same |
| int8, symmetric | q8_0 | The same |
| FP8 | f8_e4m3 | The matrix has one scale |
| FP4 | nvfp4 | The rows are whole runs of 64 |
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nybble as nb
from nybble._models.conversion.quantized.coded import Coded

_BLOCK, FP4_BLOCK, _FP4_GROUP = 32, 64, 16
_INTEGER_FORMATS = ("q4_0", "q5_0", "q8_0")
"""Each holds all that those before it hold."""


def exact_format(matrix: Coded) -> str | None:
    if matrix.order is not None or matrix.kind == "table":
        return None
    if matrix.kind == "fp8":
        return "f8_e4m3" if np.ptp(matrix.scales) == 0 else None
    if matrix.kind == "fp4":
        return "nvfp4" if matrix.depth % FP4_BLOCK == 0 else None
    with np.errstate(over="ignore"):
        fits_f16 = np.array_equal(matrix.scales.astype(np.float16), matrix.scales)
    if matrix.depth % _BLOCK or matrix.group_size % _BLOCK or not fits_f16:
        return None
    if matrix.kind == "int4":
        return "q4_0" if matrix.zeros is None else "q5_0"
    return "q8_0" if matrix.zeros is None else None


def common_format(formats: Iterable[str | None]) -> str | None:
    """The one format that holds matrices of these exact formats, if there is one."""
    found = set(formats)
    if found <= set(_INTEGER_FORMATS):
        return max(found, key=_INTEGER_FORMATS.index)
    return found.pop() if len(found) == 1 else None


def further_scale(matrix: Coded) -> float:
    """What the blocks of a matrix of f8_e4m3 or nvfp4 are to be multiplied by."""
    return float(matrix.scales.flat[0] if matrix.row_scales is None else matrix.row_scales[0])


def blocks_of(matrix: Coded, format: str) -> nb.Tensor:
    """The matrix in a format that holds it, without any further scale."""
    outputs, codes = len(matrix.scales), matrix.codes()
    if format == "f8_e4m3":
        parts = [codes]
    elif format == "nvfp4":
        factors = np.frombuffer(nb.quantize(matrix.scales, "f8_e4m3").tobytes(), np.uint8)
        nibbles = _paired(codes.reshape(-1, _FP4_GROUP))
        parts = [factors.reshape(-1, FP4_BLOCK // _FP4_GROUP), nibbles.reshape(-1, FP4_BLOCK // 2)]
    else:
        levels = codes.reshape(outputs, -1, _BLOCK)
        if matrix.zeros is not None:
            levels = levels - matrix.spread(matrix.zeros, _BLOCK).astype(np.int8)[..., None]
        halves = matrix.spread(matrix.scales, _BLOCK).astype("<f2")[..., None]
        parts = [halves.view(np.uint8), *_integer_fields(levels, format)]
    return nb.frombuffer(np.ascontiguousarray(np.concatenate(parts, -1)), format, matrix.shape)


def _integer_fields(levels: NDArray[np.int8], format: str) -> list[NDArray[np.uint8]]:
    if format == "q8_0":
        return [levels.view(np.uint8)]
    if format == "q4_0":
        return [_paired((levels + 8).view(np.uint8))]
    codes = (levels + 16).view(np.uint8)
    return [np.packbits(codes >> 4, -1, bitorder="little"), _paired(codes & 15)]


def _paired(codes: NDArray[Any]) -> NDArray[np.uint8]:
    """GGUF's bytes carry the first half of a group's codes in their low bits, and the rest in their high bits."""
    first, second = np.split(codes, 2, -1)
    pairs: NDArray[np.uint8] = first | second << 4
    return pairs
