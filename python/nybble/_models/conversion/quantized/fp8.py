"""FP8, as DeepSeek, transformers, AutoFP8 and FBGEMM write it.

A weight NAME is E4M3 floats, and is to be multiplied by NAME_scale_inv or NAME_scale, in spite of the first name. That
has one number, one for each row, or one for each block. A stack of experts has those for each of its matrices.
"""

import math
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from nybble._models.conversion.fields import Fields
from nybble._models.conversion.quantized import stored
from nybble._models.conversion.quantized.coded import Coded, Floats
from nybble._models.conversion.quantized.stored import FLOATS, FP8, Layer
from nybble._models.conversion.shards import StoredTensor

_EXPONENTS = "F8_E8M0"
_NAN = 0x7F
Block = tuple[int, int]


def check(settings: Fields) -> None:
    settings.choice("fmt", "e4m3", "float8_e4m3fn")
    settings.choice("expert_dtype", "fp8")
    blocks_named(settings, "weight_block_size")


def blocks_named(settings: Fields, key: str) -> list[Block]:
    sizes = settings.list_of(key, int, "a block's rows and columns", [])
    if sizes and (len(sizes) != 2 or min(sizes) < 1):
        raise settings.invalid(key, "a block's rows and columns")
    return [(sizes[0], sizes[1])] if sizes else []


def read(settings: Fields, tensors: dict[str, StoredTensor]) -> None:
    read_layers(tensors, blocks_named(settings, "weight_block_size") or [(128, 128)])


def read_layers(tensors: dict[str, StoredTensor], blocks: Collection[Block]) -> None:
    for name in [name for name, tensor in tensors.items() if tensor.dtype == FP8]:
        if name in tensors and not name.endswith("_zero_point"):
            _read_layer(Layer(tensors, name), blocks)


def _read_layer(layer: Layer, blocks: Collection[Block]) -> None:
    weight = layer.take("", [FP8])
    if len(weight.shape) not in (2, 3):
        raise stored.invalid(weight, f"is FP8 of shape {list(weight.shape)}; expected a matrix or a stack of them")
    *stack, outputs, depth = weight.shape
    scales = layer.take("_scale" if "_scale" in layer else "_scale_inv", [*FLOATS, _EXPONENTS])
    if "_zero_point" in layer and (stored.raw(zeros := layer.take("_zero_point", [FP8])) & _NAN).any():
        raise stored.invalid(zeros, "is not all zeros; nybble reads FP8 that is symmetric")
    grid, (height, width) = grid_of(scales, weight.shape, blocks)

    def coded(index: int) -> Coded:
        def codes() -> NDArray[np.uint8]:
            values = weight.read_into(np.empty((outputs, depth), np.uint8), index * outputs * depth)
            if (values & _NAN).max() == _NAN:
                raise stored.invalid(weight, "holds a NaN")
            return values

        own = _scales(scales).reshape(-1, *grid)[index]
        return Coded("fp8", depth, codes, own[np.arange(outputs) // height], width)

    layer.make(weight.name, (*stack, outputs, depth), "FP8", coded)


def grid_of(scales: StoredTensor, shape: tuple[int, ...], blocks: Collection[Block]) -> tuple[Block, Block]:
    """How many scales a matrix of this weight has along each axis, and how many weights each of them covers."""
    *stack, outputs, depth = shape
    if scales.shape[: len(stack)] == tuple(stack):
        own = scales.shape[len(stack) :]
        if math.prod(own) == 1:
            return (1, 1), (outputs, depth)
        if own in ((outputs,), (outputs, 1)):
            return (outputs, 1), (1, depth)
        if len(fitting := {block for block in blocks if own == (-(-outputs // block[0]), -(-depth // block[1]))}) == 1:
            height, width = fitting.pop()
            return (own[0], own[1]), (min(height, outputs), min(width, depth))
    kinds = "".join(f", for each block of {height} x {width}" for height, width in blocks)
    raise stored.invalid(
        scales,
        f"has shape {list(scales.shape)}; a weight of shape {list(shape)} has a scale for each matrix{kinds}, "
        "or for each row",
    )


def _scales(tensor: StoredTensor) -> Floats:
    if tensor.dtype != _EXPONENTS:
        return stored.finite(tensor)
    with np.errstate(over="ignore"):  # The largest exponent stands for NaN, and is refused as an infinity.
        return stored.finite(tensor, np.ldexp(np.float32(1), stored.raw(tensor).astype(np.int32) - 127))
