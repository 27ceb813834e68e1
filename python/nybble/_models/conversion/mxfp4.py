"""Moves a checkpoint's MXFP4 experts into GGUF's blocks. Both have the same codes and scales, so nothing is rounded.

A checkpoint has a stack NAME as NAME_blocks, in which byte i of a block carries codes 2i and 2i + 1, and NAME_scales,
with an exponent for each block. GGUF puts the exponent first, and its byte i carries codes i and i + 16.
"""

from dataclasses import dataclass

import numpy as np

import nybble as nb
from nybble._models.conversion.architectures.tensors import TensorSpec
from nybble._models.conversion.shards import StoredTensor

ENDINGS = ("_blocks", "_scales")
_BLOCK, _CODE_BYTES = 32, 16
_LARGEST_EXPONENT = 252
"""The largest code is 6, and 6 x 2^(253 - 127) is past f32's range. 255 stands for NaN."""


def stored_shapes(spec: TensorSpec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the blocks and of the scales. Unlike the float parameter, these are never transposed."""
    *rows, depth = spec.oriented_shape
    # A depth that is no whole number of blocks then fits no stored shape.
    blocks = depth // _BLOCK if depth % _BLOCK == 0 else 0
    return (*rows, blocks, _CODE_BYTES), (*rows, blocks)


@dataclass(frozen=True)
class Mxfp4Reader:
    spec: TensorSpec
    blocks: StoredTensor
    scales: StoredTensor

    def __call__(self, experts: range) -> nb.Tensor:
        _, outputs, depth = self.spec.shape
        rows = slice(None) if self.spec.rows is None else self.spec.rows
        stack = np.empty((len(experts), outputs, depth // _BLOCK, 1 + _CODE_BYTES), np.uint8)
        for expert, matrix in zip(experts, stack, strict=True):
            codes, exponents = (each.read_part(range(expert, expert + 1))[0] for each in (self.blocks, self.scales))
            for index in np.argwhere(exponents > _LARGEST_EXPONENT)[:1].tolist():
                raise ValueError(
                    f"{self.scales.path}: tensor {self.scales.name} has {exponents[tuple(index)]} at index "
                    f"{[expert, *index]}; an exponent above {_LARGEST_EXPONENT} gives weights that are not finite"
                )
            first, second = np.split(codes[rows], 2, axis=-1)
            matrix[..., 0] = exponents[rows]
            matrix[..., 1::2] = (first & 0x0F) | (second << 4)
            matrix[..., 2::2] = (first >> 4) | (second & 0xF0)
        return nb.frombuffer(stack, "mxfp4", (len(experts), outputs, depth))
