"""Tells a conversion which of its tensors were quantized in the checkpoint, and how to keep their codes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

import nybble as nb
from nybble._models.conversion.architectures.tensors import TensorSpec
from nybble._models.conversion.parts import InParts
from nybble._models.conversion.quantized import exact
from nybble._models.conversion.quantized.coded import Coded
from nybble._models.conversion.quantized.stored import QuantizedTensor
from nybble._models.conversion.scales import SCALED_FORMATS
from nybble._models.conversion.shards import StoredTensor
from nybble._models.conversion.source import SourceTensor


def as_stored(spec: TensorSpec, stored: StoredTensor | None) -> TensorSpec:
    """The spec by which to read a matrix. Quantizing has turned a Conv1D's weight as a GGUF file wants it."""
    if spec.row.transposed and isinstance(stored, QuantizedTensor) and stored.is_turned_for_conv1d:
        return replace(spec, row=replace(spec.row, transposed=False), parameter_shape=spec.oriented_shape)
    return spec


def with_codes(
    tensor: SourceTensor, spec: TensorSpec, stored: StoredTensor | Sequence[StoredTensor], is_adapted: bool
) -> SourceTensor:
    """`stored` is the parameter, or each expert's matrix. Where no format holds its codes, it is only marked."""
    each = [stored] if isinstance(stored, StoredTensor) else stored
    if not (quantized := [part for part in each if isinstance(part, QuantizedTensor)]):
        return tensor
    # A matrix is read whole, since each part of it would take all of its codes apart again.
    tensor = replace(
        tensor, read=tensor.read if spec.row.stack else partial(tensor.read), quantized_by=quantized[0].method
    )
    if is_adapted or len(quantized) < len(each) or not spec.moves_only_rows or spec.row.transposed:
        return tensor

    def matrix(index: int) -> Coded:
        if not isinstance(stored, StoredTensor):
            return quantized[index].coded(0)
        whole = quantized[0].coded(index)
        return whole if spec.rows is None else whole.take(spec.rows)

    formats, scales = [], []
    for coded in map(matrix, range(spec.shape[0] if spec.row.stack else 1)):
        formats.append(exact.exact_format(coded))
        scales.append(exact.further_scale(coded))
        if formats[-1] is None:
            return tensor
    if (format := exact.common_format(formats)) is None:
        return tensor

    def stack(experts: range) -> nb.Tensor:
        return nb.stack(exact.blocks_of(matrix(expert), format) for expert in experts)

    scale = np.array(scales, np.float32).reshape(*spec.shape[:-2], 1) if format in SCALED_FORMATS else None
    read = InParts(spec.shape[0], stack) if spec.row.stack else lambda: exact.blocks_of(matrix(0), format)
    return replace(tensor, exact=replace(tensor, format=format, read=read, scale=scale))
