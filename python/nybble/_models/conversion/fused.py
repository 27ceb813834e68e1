"""Matrices that take the same input, which a GGUF file may hold joined: the rows of one after those of the other.

llama.cpp's converter joins Qwen3.5's, and the experts' gate and up on request. nybble writes them apart, as every
release of llama.cpp reads them, and takes either form.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from nybble._gguf import TensorInfo, tensor_info
from nybble._models.conversion.architectures.tensors import TensorSpec
from nybble._models.conversion.parts import InParts
from nybble._models.conversion.source import SourceTensor

_PARTS = {
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight"),
    "ffn_gate_up_exps.weight": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
}


class Place(NamedTuple):
    """Where a matrix, or each matrix of a stack, lies within a larger one."""

    name: str
    rows: slice


def parts_among(name: str, names: Collection[str]) -> list[str]:
    """The matrices that `names` has in place of a joined one, or none."""
    if name in names or len(pieces := name.split(".", 2)) != 3:
        return []
    parts = [f"{pieces[0]}.{pieces[1]}.{part}" for part in _PARTS.get(pieces[2], ())]
    return parts if all(part in names for part in parts) else []


def counterparts(name: str, names: Collection[str]) -> list[str] | None:
    """Which of `names` take a matrix's importance, if they have the other form. A joined one takes its first part's."""
    for whole, parts in _PARTS.items():
        for part in (part for part in parts if name.endswith(f".{part}") and name not in names):
            if (joined := name.removesuffix(part) + whole) in names:
                return [joined] if part == parts[0] else []
    return parts_among(name, names) or None


def taken_apart(
    specs: Iterable[TensorSpec], infos: Mapping[str, TensorInfo], origin: str
) -> tuple[dict[str, TensorInfo], dict[str, Place]]:
    """A file's tensors, with the parts that `specs` call for in place of each joined one, and those parts' places."""
    shapes, apart, places = {spec.name: spec.shape for spec in specs}, dict(infos), {}
    for name, info in infos.items():
        if not (parts := parts_among(name, shapes)) or any(part in infos for part in parts):
            continue
        if info.shape != (shape := _joined_shape([shapes[part] for part in parts])):
            raise ValueError(
                f"{origin}: tensor {name} has shape {list(info.shape)}; its metadata calls for {list(shape)}"
            )
        del apart[name]
        start = 0
        for part in parts:
            apart[part] = tensor_info(part, info.format, shapes[part])
            places[part] = Place(name, slice(start, start := start + shapes[part][-2]))
    return apart, places


def joined_as(tensors: Mapping[str, SourceTensor], names: Iterable[str]) -> dict[str, SourceTensor]:
    """A model's tensors, with those joined that a file of these `names` has joined."""
    result = dict(tensors)
    for name in names:
        parts = [tensors[part] for part in parts_among(name, tensors)]
        if parts and all(len(part.shape) > 1 for part in parts) and len({_inputs(part) for part in parts}) == 1:
            result[name] = _joined(name, [result.pop(part.name) for part in parts])
    return result


def _inputs(tensor: SourceTensor) -> tuple[int, ...]:
    return *tensor.shape[:-2], tensor.shape[-1]


def _joined(name: str, parts: list[SourceTensor]) -> SourceTensor:
    shape = _joined_shape([part.shape for part in parts])
    by_expert = InParts(shape[0], lambda experts: np.concatenate([part.floats_of(experts) for part in parts], -2))
    read = by_expert if len(shape) > 2 else lambda: np.concatenate([part.floats() for part in parts])
    return SourceTensor(name, shape, "f32", parts[0].origin, read)


def _joined_shape(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    *stack, _, depth = shapes[0]
    return *stack, sum(shape[-2] for shape in shapes), depth
