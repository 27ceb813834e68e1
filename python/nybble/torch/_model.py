"""A transformers model filled from a GGUF file."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Literal

import numpy as np
import torch
from transformers import PreTrainedModel

import nybble as nb
from nybble._gguf import GgufFile, require_known_types
from nybble._models.conversion.architectures.base import EMBEDDING, TABLES
from nybble._models.conversion.architectures.tensors import Floats, TensorSpec, by_parameter, original_order, restored
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.fused import Place
from nybble._models.conversion.scales import Scale, Scaled, read_scales, without_scales
from nybble._system.memory import spare_bytes
from nybble._tensor import as_tensor
from nybble._text import counted
from nybble.torch import _experts
from nybble.torch._hosts import make_ready
from nybble.torch._memory import adopt, laid_out
from nybble.torch._rearranged import JoinedLinear
from nybble.torch._skeleton import empty_model
from nybble.torch._tokenizer import generation_config_of
from nybble.torch._weight import QuantizedWeight, _suited, over_mapping, wrap

_MOST_OF_SPARE_MEMORY = 0.8
"""A model that would take more than this share keeps its experts mapped. The rest is for the cache and activations."""


def load_gguf_model(
    path: str | os.PathLike[str],
    activations: str,
    map_experts: bool | Literal["auto"],
    revision: str | None,
    map_matrices: bool = False,
) -> PreTrainedModel:
    """Gives a model in f32 on the CPU. A tensor NAME.scale becomes the `scales` of NAME.weight.

    With `map_matrices`, each other quantized matrix stays in the file too, unless it must be rearranged.
    """
    require_known_types(file := nb.load(path, revision=revision))
    metadata = Fields(file.metadata, os.fspath(path))
    scales = read_scales(file, metadata.origin)
    infos = without_scales(file.infos, scales)
    model, architecture, sizes, specs, places = empty_model(
        metadata, infos, lambda name: nb.dequantize(as_tensor(file[name]))
    )
    tied = architecture.output is not None and sizes.tied
    if experts := [spec for spec in specs if _is_experts(spec)]:
        mapped = not _fits(file) if map_experts == "auto" else map_experts
        _fill_experts(model, file, scales, experts, places, activations, mapped)
    for parameter, parts in by_parameter(spec for spec in specs if not _is_experts(spec)).items():
        multiplied = parts[0].name not in TABLES or (tied and parts[0].name == EMBEDDING)
        stored = [_stored(file, scales, spec.name, places.get(spec.name)) for spec in parts]
        if layer := _rearranged_layer(parts, stored, activations):
            model.set_submodule(parameter.removesuffix(".weight"), layer.eval())
        else:
            assign(model, parameter, _weight(parts, stored, multiplied, activations, map_matrices))
    if tied:
        model.get_submodule("lm_head").weight = model.get_input_embeddings().weight
    if architecture.output:
        model.generation_config = generation_config_of(metadata, sizes.vocabulary)
    make_ready(model)
    return model


def float_parameter(specs: Sequence[TensorSpec], values: Iterable[Floats]) -> torch.Tensor:
    whole = torch.from_numpy(restored(list(zip(specs, values, strict=True))))
    return whole.mT if specs[0].row.transposed else whole


def assign(model: torch.nn.Module, parameter: str, weight: torch.Tensor) -> None:
    """Sets a parameter, or a buffer that a file stores."""
    name, _, attribute = parameter.rpartition(".")
    module = model.get_submodule(name)
    is_buffer = attribute in module._buffers
    setattr(module, attribute, weight if is_buffer else torch.nn.Parameter(weight, requires_grad=False))


def _is_experts(spec: TensorSpec) -> bool:
    """Whether it is a stack of matrices, and not of their biases."""
    return spec.row.stack and len(spec.shape) == 3


def _stored(file: GgufFile, scales: Mapping[str, Scale], name: str, place: Place | None = None) -> Scaled:
    if place:
        return Scaled(as_tensor(file[place.name])[place.rows], scales.get(place.name))
    return Scaled(as_tensor(file[name]), scales.get(name))


def _rearranged_layer(specs: list[TensorSpec], parts: list[Scaled], activations: str) -> torch.nn.Module | None:
    """What stands for a linear layer whose weight would otherwise have to be floats. Such layers have no bias."""
    if len(_formats(parts)) == 1 or len(specs[0].shape) != 2 or specs[0].row.stack:
        return None
    weights = [QuantizedWeight(nb.pack(part.stored), False, activations, scales=part.scale) for part in parts]
    order = original_order(specs)
    return JoinedLinear(weights, torch.arange(specs[0].parameter_shape[0]) if order is None else torch.tensor(order))


def _weight(
    specs: list[TensorSpec], parts: list[Scaled], multiplied: bool, activations: str, mapped: bool
) -> torch.Tensor:
    """A parameter stays quantized if its tensors hold the rows of a matrix as they are, or with other columns."""
    if (
        specs[0].columns is not None
        and parts[0].scale is None
        and _formats(parts) != {"f32"}
        and len(specs[0].shape) == 2
    ):
        # A block cannot be cut up, so the columns stay in the file's order, and the weight knows where each belongs.
        held = adopt(nb.pack(parts[0].stored), torch.tensor(specs[0].columns, dtype=torch.int32))
        return wrap(held, False, _suited(activations, parts[0].stored), torch.float32)
    are_rows = all(len(spec.shape) == 2 and spec.moves_only_rows and not spec.row.stack for spec in specs)
    if not are_rows or _formats(parts) == {"f32"} or parts[0].stored.shape != specs[0].shape:
        return float_parameter(specs, (part.floats() for part in parts))
    whole = _joined(specs, parts)
    if mapped and whole is parts[0] and whole.scale is None:
        return over_mapping(whole.stored, specs[0].row.transposed, activations)
    return QuantizedWeight(laid_out(whole.stored, multiplied), specs[0].row.transposed, activations, scales=whole.scale)


def _formats(parts: list[Scaled]) -> set[str]:
    return {part.stored.format for part in parts}


def _fits(file: GgufFile) -> bool:
    return sum(info.nbytes for info in file.infos.values()) <= _MOST_OF_SPARE_MEMORY * spare_bytes()


def _fill_experts(
    model: PreTrainedModel,
    file: GgufFile,
    scales: Mapping[str, Scale],
    specs: list[TensorSpec],
    places: Mapping[str, Place],
    activations: str,
    mapped: bool,
) -> None:
    """One implementation runs every layer, so f32 experts are ordinary tensors only if all the others are too."""
    names = {spec: places[spec.name].name if spec.name in places else spec.name for spec in specs}
    ordinary = not mapped and all(file.infos[name].format == "f32" for name in names.values())
    if not ordinary:
        model.set_experts_implementation(_experts.IMPLEMENTATION)
    if mapped and (scaled := [name for name in dict.fromkeys(names.values()) if name in scales]):
        warnings.warn(
            f"experts with scales cannot stay mapped, so {counted(len(scaled), 'stack')} such as {scaled[0]} "
            "will be copied into memory",
            stacklevel=4,
        )

    def weight_of(stack: Scaled, transposed: bool) -> torch.Tensor:
        if mapped and stack.scale is None:
            return over_mapping(stack.stored, transposed, activations)
        if ordinary:
            floats = torch.from_numpy(stack.floats())
            return floats.mT if transposed else floats
        return QuantizedWeight(nb.pack(stack.stored), transposed, activations, scales=stack.scale)

    for parameter, parts in by_parameter(specs).items():
        # Gate and up that the file has joined are one stack already.
        stacks = [_stored(file, scales, name) for name in dict.fromkeys(names[spec] for spec in parts)]
        transposed = parts[0].row.transposed
        if len(stacks) == 1 or (not mapped and len(_formats(stacks)) == 1):
            assign(model, parameter, weight_of(_joined(parts, stacks), transposed))
        else:
            module, _, attribute = parameter.rpartition(".")
            delattr(model.get_submodule(module), attribute)
            for name, stack in zip(_experts.UNFUSED, stacks, strict=True):
                assign(model, f"{module}.{name}", weight_of(stack, transposed))


def _joined(specs: list[TensorSpec], parts: list[Scaled]) -> Scaled:
    """Puts the rows of matrices or stacks of one format in their parameter's order."""
    order = original_order(specs)
    if len(parts) == 1 and order is None:
        return parts[0]
    *stack, _, depth = parts[0].stored.shape
    if len(parts) == 1 and order is not None and not stack:
        return Scaled(parts[0].stored.take(order), parts[0].scale)
    counts = [part.stored.shape[-2] for part in parts]
    whole = nb.zeros((*stack, sum(counts), depth), parts[0].stored.format)
    # Each matrix is filled where it lies, since small copies would stay in the heap.
    for index in range(stack[0] if stack else 1):
        matrix, *sources = (each[index] if stack else each for each in (whole, *(part.stored for part in parts)))
        for source, end in zip(sources, accumulate(counts), strict=True):
            matrix[end - source.shape[0] : end].copy_from(source)
        if order is not None:
            matrix.copy_from(matrix.take(order))
    if all(part.scale is None for part in parts):
        return Scaled(whole)
    own = [np.ones((*stack, 1), np.float32) if part.scale is None else part.scale for part in parts]
    by_row = np.concatenate(own, -1).repeat(counts, -1)
    return Scaled(whole, by_row if order is None else by_row[..., order])
