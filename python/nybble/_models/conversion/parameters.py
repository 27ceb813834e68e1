"""Turns a checkpoint's parameters, with its adapter's, into the tensors of a GGUF file."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._dtypes import dtype_of
from nybble._models.conversion.adapter.settings import AdapterSettings
from nybble._models.conversion.adapter.weights import AdapterWeights
from nybble._models.conversion.architectures.base import EMBEDDING, Architecture, Hyperparameters, TensorSpec
from nybble._models.conversion.parts import InParts
from nybble._models.conversion.rope import DIVISORS_TENSOR
from nybble._models.conversion.shards import StoredTensor
from nybble._models.conversion.source import SourceTensor

OUTPUT_PARAMETER = "lm_head.weight"


class Parameters:
    """The stored tensors, by their names in the whole model."""

    def __init__(
        self, architecture: Architecture, folder: Path, tensors: Iterable[StoredTensor], adapter: AdapterSettings | None
    ) -> None:
        self._architecture, self._folder = architecture, folder
        self._stored: dict[str, StoredTensor] = {}
        for tensor in (tensor for tensor in tensors if not tensor.name.endswith(architecture.buffers)):
            if self._stored.setdefault(self._full_name(tensor.name), tensor) is not tensor:
                raise self._unexpected(tensor)
        self._adapter = AdapterWeights(adapter, self._full_name) if adapter else None

    def __contains__(self, parameter: str) -> bool:
        return parameter in self._stored

    def settle_tying(self, model: Hyperparameters) -> Hyperparameters:
        """Leaves a tied pair stored once, as the embedding. As in transformers, two that differ are not tied."""
        if not model.tied:
            return model
        spec = next(spec for spec in self._architecture.tensors(model) if spec.name == EMBEDDING)
        if output := self._stored.get(OUTPUT_PARAMETER):
            embedding = self._stored.setdefault(spec.parameter, output)
            if embedding is not output and not self._are_equal(embedding, output, spec):
                return replace(model, tied=False)
            del self._stored[OUTPUT_PARAMETER]
        modules = (parameter.removesuffix(".weight") for parameter in (spec.parameter, OUTPUT_PARAMETER))
        if self._adapter and spec.parameter in self._stored and any(map(self._adapter.touches, modules)):
            self._stored[OUTPUT_PARAMETER] = self._stored[spec.parameter]  # The adapter changes each use by itself.
            return replace(model, tied=False)
        return model

    def tensors(self, model: Hyperparameters) -> Iterator[SourceTensor]:
        """Yields the file's tensors, and refuses a stored one that is missing, has another shape or is left over."""
        if model.rope and model.rope.divisors:
            divisors = np.array(model.rope.divisors, np.float32)
            yield SourceTensor(DIVISORS_TENSOR, divisors.shape, "f32", "the rope scaling", divisors.copy)
        specs, unused = list(self._architecture.tensors(model)), dict(self._stored)

        def claim(parameter: str, shape: tuple[int, ...]) -> StoredTensor:
            if parameter not in self._stored:
                raise ValueError(
                    f"{self._folder}: tensor {parameter} is missing; {self._config(parameter)} calls for it"
                )
            unused.pop(parameter, None)  # A fused parameter is claimed once for each half.
            stored = (self._adapter and self._adapter.replacement(parameter)) or self._stored[parameter]
            stored.check(shape, self._config(parameter))
            return stored

        # A checkpoint has its experts stacked in every layer or in none, so one stack says which names to ask for.
        stacked = any(spec.per_expert and spec.parameter in self._stored for spec in specs)
        for spec in specs:
            if spec.per_expert and not stacked:
                names = (spec.per_expert.replace("*", str(expert)) for expert in range(spec.shape[0]))
                read = partial(_read_stack, spec, [claim(name, spec.shape[1:]) for name in names])
                origin = f"{self._folder}: tensors {spec.per_expert} (stacked)"
            else:
                stored = claim(spec.parameter, spec.parameter_shape)
                read = partial(_read, spec, stored)
                origin = f"{stored.path}: tensor {stored.name}{_rearrangement(spec)}"
            yield self._source_tensor(spec, read, origin)
        for extra in unused.values():
            raise self._unexpected(extra)
        if self._adapter:
            self._adapter.refuse_unused()

    def _source_tensor(
        self, spec: TensorSpec, read_stored: Callable[[range], NDArray[Any]], origin: str
    ) -> SourceTensor:
        changes = self._adapter.changes(spec) if self._adapter else []

        def read(indices: range = range(spec.shape[0])) -> NDArray[Any]:
            weights = read_stored(indices)
            if changes:  # Merge in f32, since a change can be smaller than the gaps between narrower floats.
                weights = np.ascontiguousarray(weights, np.float32)
            for change in changes:
                change(weights, indices)
            return weights[spec.row_order()] if spec.rotary_heads else weights

        needs_all_rows = len(spec.shape) < 3 and (changes or spec.transposed or spec.rotary_heads)
        origin = f"{origin}, with its adapter" if changes else origin
        return SourceTensor(
            spec.name, spec.shape, "f32", origin, read if needs_all_rows else InParts(spec.shape[0], read)
        )

    def _are_equal(self, first: StoredTensor, second: StoredTensor, spec: TensorSpec) -> bool:
        for tensor in (first, second):
            tensor.check(spec.parameter_shape, self._config(spec.parameter))
        return first.dtype == second.dtype and not any(map(operator.ne, first.pieces(), second.pieces()))

    def _full_name(self, name: str) -> str:
        prefix = self._architecture.base_prefix
        return name if name.startswith((prefix, "lm_head.")) else prefix + name

    def _config(self, parameter: str) -> str:
        """Names config.json for a message, with the fields that have a say in this parameter."""
        deciding = self._architecture.deciding_fields
        fields = next(deciding[pattern] for pattern in deciding if re.search(pattern, parameter))
        return f"config.json (model_type, {fields})"

    def _unexpected(self, tensor: StoredTensor) -> ValueError:
        return ValueError(
            f"{tensor.path}: tensor {tensor.name} is unexpected; "
            f"the {self._architecture.name} model that {self._config(tensor.name)} describes has no such weight"
        )


def _read(spec: TensorSpec, stored: StoredTensor, indices: range) -> NDArray[Any]:
    if spec.half is None:
        return stored.read().T if spec.transposed else stored.read_part(indices)
    stack = stored.empty((len(indices), *spec.shape[1:]))
    for expert, matrix in zip(indices, stack, strict=True):
        stored.read_into(matrix, (2 * expert + spec.half) * matrix.size)
    return stack


def _read_stack(spec: TensorSpec, experts: list[StoredTensor], indices: range) -> NDArray[Any]:
    dtypes = {expert.dtype.lower() for expert in experts}
    stack = np.empty((len(indices), *spec.shape[1:]), dtype_of(dtypes.pop() if len(dtypes) == 1 else "f32"))
    for expert, matrix in zip(indices, stack, strict=True):
        matrix[...] = experts[expert].read()
    return stack


def _rearrangement(spec: TensorSpec) -> str:
    """Says how a tensor was rearranged, for messages whose indices are into the rearranged tensor."""
    if spec.half:
        return " (the second half of each expert's rows)"
    return " (transposed)" if spec.transposed else " (in GGUF's row order)" if spec.rotary_heads else ""
