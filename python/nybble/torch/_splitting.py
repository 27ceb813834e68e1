"""Splits and joins quantized weights without loss. Blocks run along a row, so only whole rows can be told apart."""

import json
from collections.abc import Sequence
from functools import reduce

import torch
from torch.library import custom_op

import nybble as nb
from nybble.torch import _memory
from nybble.torch._kernels import PANEL_ROWS
from nybble.torch._refusal import refuse
from nybble.torch._weight import QuantizedWeight, wrap

_PART = "_nybble_part"
"""The attribute that marks the memory of a part. It may be a copy, where a write would not reach the whole weight."""


def is_part(weight: QuantizedWeight) -> bool:
    return hasattr(weight._memory, _PART)


def first_axis(weight: QuantizedWeight) -> int:
    """The axis of the weight along which it has a matrix's rows, or a stack's matrices."""
    return int(weight.transposed and weight.ndim == 2)


def part_of(weight: QuantizedWeight, first: int, count: int | None) -> QuantizedWeight:
    """`count` rows of a matrix or matrices of a stack, or for None just one matrix. It shares memory where it can."""
    rest, end = _memory.parse(weight._description)[1][1:], first + (count or 1)
    scales = None if weight.scales is None else weight.scales[first:end]
    return _part(weight, _stored_bytes(weight, first, end), scales, rest if count is None else (count, *rest))


def as_stack(weight: QuantizedWeight, count: int) -> QuantizedWeight:
    """A matrix's rows as `count` matrices of one height. It shares memory where it can."""
    rows, depth = weight.shape
    height, scales = rows // count, weight.scales
    if _memory.is_packed(weight._description) and height % PANEL_ROWS:
        stored = torch.cat([_stored_bytes(weight, first, first + height) for first in range(0, rows, height)])
    else:
        stored = _stored_bytes(weight, 0, rows)
    return _part(weight, stored, scales, (count, height, depth))


def _stored_bytes(weight: QuantizedWeight, first: int, end: int) -> torch.Tensor:
    """The bytes of a run along the first axis, without scales."""
    memory, description = weight._memory, weight._description
    cuts_panel = first % PANEL_ROWS or (end % PANEL_ROWS and end != _memory.parse(description)[1][0])
    if weight.ndim == 2 and _memory.is_packed(description) and cuts_panel:
        copy: torch.Tensor = _copy_rows(memory, description, first, end)
        return copy
    stored = memory[_bytes_before(first, memory, description) : _bytes_before(end, memory, description)]
    return stored.clone() if _memory.is_mapped(memory) else stored  # Only a whole tensor is known to be in a file.


def _part(
    whole: QuantizedWeight, stored: torch.Tensor, scales: torch.Tensor | None, shape: Sequence[int]
) -> QuantizedWeight:
    if scales is not None:
        stored = torch.cat([stored, stored.new_zeros(-len(stored) % 4), scales.flatten().view(torch.int8)])
    setattr(stored, _PART, True)
    with torch.inference_mode(whole.is_inference()):  # torch demands that a view be of its base's kind.
        return wrap((stored, _reshaped(whole._description, shape)), *whole._settings())


def _reshaped(description: str, shape: Sequence[int]) -> str:
    return json.dumps(json.loads(description) | {"shape": shape})


def _bytes_before(index: int, memory: torch.Tensor, description: str) -> int:
    """The bytes that this many rows or matrices take on the memory's device, without their scales."""
    shorter = _reshaped(description, [index, *_memory.parse(description)[1][1:]])
    return _memory.sized(shorter, memory.get_device())[0].nbytes if index else 0


@custom_op("nybble::copy_rows", mutates_args=())
def _copy_rows(memory: torch.Tensor, description: str, first: int, end: int) -> torch.Tensor:
    """Packs some rows of a packed matrix anew."""
    rows = _memory.tensor_in(memory, description)[first - first % PANEL_ROWS :].to("cpu")
    picked = rows.take(torch.arange(end - first, device="cpu") + first % PANEL_ROWS)
    return _memory.copy_to(picked, memory.device, "packed")[0]


@_copy_rows.register_fake
def _(memory: torch.Tensor, description: str, first: int, end: int) -> torch.Tensor:
    return memory.new_empty(_bytes_before(end - first, memory, description))


def joined(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """The weights one after the other along their first axis, in new memory."""
    first = weights[0]
    for other in weights:
        if _kind_of(other) != _kind_of(first):
            refuse(
                f"joining {_kind_of(first)} and {_kind_of(other)}",
                other,
                way_out="leave the layers apart, or quantize them alike, as q4_0 or q8_0 does and a mix may not",
            )
    scales = None
    if any(weight.scales is not None for weight in weights):
        scales = torch.cat([_scales_of(weight) for weight in weights])
    stored = nb.concatenate(weight.quantized.to("cpu") for weight in weights)
    held = _memory.copy_to(stored, first.device, first.quantized.layout, scales)
    return wrap(held, first.transposed, first.activations, reduce(torch.promote_types, (w.dtype for w in weights)))


def _kind_of(weight: QuantizedWeight) -> str:
    """All that weights must have in common to be joined."""
    q = weight.quantized
    facts = {"shape": ["N", *q.shape[1:]], **q._options(), "activations": weight.activations, "device": q.device}
    listed = ", ".join(f"{name}={value}" for name, value in facts.items()).replace("'", "")
    return f"{'transposed ' if weight.transposed else ''}{q.format} ({listed})"


def _scales_of(weight: QuantizedWeight) -> torch.Tensor:
    ones = torch.ones(weight.quantized.shape[:-1], dtype=torch.float32, device=weight.device)
    return ones if weight.scales is None else weight.scales
