"""Puts another program's codes on nybble's kernels, as the weight of a linear layer or as a stack of experts."""

import math
from collections.abc import Sequence

import numpy as np
import torch

import nybble as nb
from nybble._models.conversion.quantized.coded import Coded, alike, shared_height
from nybble._models.conversion.quantized.exact import blocks_of, exact_format
from nybble.torch import _memory
from nybble.torch._kernels import layout_for


def held(matrices: Sequence[Coded], is_stack: bool, multiplied: bool) -> tuple[torch.Tensor, str] | None:
    """The memory and description of a weight, or None if the matrices are too different to be one stack."""
    on_kernels = [each if each.kind == "fp4" and exact_format(each) else each.as_integers() for each in matrices]
    if (parts := alike(on_kernels)) is None:
        return None
    tails = _tails(parts)
    layout = layout_for((len(parts), *parts[0].shape), tails, multiplied)
    first = _tensor_of(parts[0])
    whole = nb.zeros((len(parts), *first.shape), first.format, layout, **first._options())
    for index, part in enumerate(parts):
        whole[index].copy_from(_tensor_of(part) if index else first)
    if is_stack:
        return _memory.adopt(whole, tails)
    return _memory.adopt(whole[0], None if tails is None else tails[0])


def _tensor_of(matrix: Coded) -> nb.Tensor:
    if matrix.kind in ("fp8", "fp4"):
        return blocks_of(matrix, "f8_e4m3" if matrix.kind == "fp8" else "nvfp4")
    offsets = None if matrix.zeros is None else -matrix.zeros * matrix.scales
    bits = 4 if matrix.kind == "int4" else 8
    return nb.from_affine(np.ascontiguousarray(matrix.codes()), matrix.scales, offsets, bits, matrix.group_size)


def _tails(matrices: Sequence[Coded]) -> torch.Tensor | None:
    """The tail of a stack of these matrices, which are alike."""
    first = matrices[0]
    if any(each.order is not None for each in matrices):
        orders = [np.arange(first.depth) if each.order is None else each.order for each in matrices]
        return torch.from_numpy(np.array(orders, np.int32))
    if first.kind == "fp4":
        return torch.from_numpy(np.array([each.row_scales for each in matrices]))
    if first.kind != "fp8":
        return None
    if first.scales.shape[1] == 1:
        return torch.from_numpy(np.array([each.scales[:, 0] for each in matrices]))
    height = math.gcd(*(shared_height(each.scales) for each in matrices))
    width = math.gcd(first.group_size, first.depth)
    return torch.from_numpy(np.array([each.spread(each.scales[::height], width) for each in matrices]))
