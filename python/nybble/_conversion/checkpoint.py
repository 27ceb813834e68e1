"""A Hugging Face model folder as a source."""

import operator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._conversion import shards
from nybble._conversion.architectures import architecture_of_config
from nybble._conversion.architectures.base import EMBEDDING, Architecture, Hyperparameters, TensorSpec
from nybble._conversion.fields import Fields
from nybble._conversion.rope import DIVISORS_TENSOR
from nybble._conversion.shards import StoredTensor
from nybble._conversion.source import Source, SourceTensor
from nybble._conversion.tokenizer import TOKENIZER_FILES, read_tokenizer
from nybble._dtypes import dtype_of

SETTINGS_FILES = ("config.json", shards.INDEX_FILE, *TOKENIZER_FILES)
"""Glob patterns for everything that is read apart from the weights."""

_FLOAT_DTYPES = ("F32", "F16", "BF16")
_OUTPUT_PARAMETER = "lm_head.weight"


class Checkpoint:
    """Checks the config and tokenizer at once, so that a model can be refused before its weights are fetched."""

    def __init__(self, folder: Path) -> None:
        if not (folder / "config.json").exists():
            raise FileNotFoundError(f"{folder} has no config.json; expected a model as transformers saves it")
        config = Fields.read(folder / "config.json")
        self._folder = folder
        self._architecture = architecture_of_config(config)
        if "quantization_config" in config:
            method = config.section("quantization_config").get("quant_method", "quantization_config")
            raise ValueError(f"{config.origin}: the model is already quantized ({method}); convert the float original")
        self._model = self._architecture.from_config(config)
        self._tokenizer, self._notes = read_tokenizer(folder, config, self._model.vocabulary)
        if self._model.rope and self._model.context < config.count("max_position_embeddings", 1):
            self._notes.append(f"the context is limited to the model's sliding window, {self._model.context} tokens")

    def open(self) -> Source:
        architecture = self._architecture
        stored = shards.list_tensors(self._folder)
        weight_files = sorted({tensor.path for tensor in stored.values()})
        stored = {name: tensor for name, tensor in stored.items() if not name.endswith(architecture.buffers)}
        model = _settle_tying(architecture, self._model, stored)

        tensors = []
        if model.rope and model.rope.divisors:
            divisors = np.array(model.rope.divisors, np.float32)
            tensors.append(SourceTensor(DIVISORS_TENSOR, divisors.shape, "f32", "the rope scaling", divisors.copy))
        unused = dict(stored)

        def claim(parameter: str, shape: tuple[int, ...]) -> StoredTensor:
            name = _stored_name(architecture, parameter, stored)
            if name not in stored:
                raise ValueError(f"{self._folder}: tensor {parameter} is missing; config.json calls for it")
            _check(stored[name], shape)
            unused.pop(name, None)  # A fused parameter is claimed once for each half.
            return stored[name]

        # A checkpoint has its experts stacked in every layer or in none, so one stack says which names to ask for.
        stacked = any(
            spec.per_expert and _stored_name(architecture, spec.parameter, stored) in stored
            for spec in architecture.tensors(model)
        )
        for spec in architecture.tensors(model):
            if spec.per_expert and not stacked:
                names = (spec.per_expert.replace("*", str(expert)) for expert in range(spec.shape[0]))
                tensors.append(_stack(spec, [claim(name, spec.shape[1:]) for name in names], self._folder))
            else:
                tensors.append(_source_tensor(spec, claim(spec.parameter, spec.parameter_shape)))
        for extra in unused.values():
            raise ValueError(
                f"{extra.path}: tensor {extra.name} is unexpected; "
                f"the {architecture.name} model that config.json describes has no such weight"
            )

        metadata = {"general.architecture": architecture.name, **architecture.to_metadata(model), **self._tokenizer}
        other_files = [path for pattern in SETTINGS_FILES for path in sorted(self._folder.glob(pattern))]
        return Source(Fields(metadata, self._folder), tensors, weight_files, other_files, self._notes)


def _stored_name(architecture: Architecture, parameter: str, stored: dict[str, StoredTensor]) -> str:
    return parameter if parameter in stored else parameter.removeprefix(architecture.base_prefix)


def _settle_tying(
    architecture: Architecture, model: Hyperparameters, stored: dict[str, StoredTensor]
) -> Hyperparameters:
    """Leaves a tied pair in `stored` once, as the embedding. As in transformers, two that differ are not tied."""
    if not model.tied or _OUTPUT_PARAMETER not in stored:
        return model
    spec = next(spec for spec in architecture.tensors(model) if spec.name == EMBEDDING)
    output = stored[_OUTPUT_PARAMETER]
    embedding = stored.setdefault(_stored_name(architecture, spec.parameter, stored), output)
    if embedding is not output:
        for tensor in (embedding, output):
            _check(tensor, spec.parameter_shape)
        if embedding.dtype != output.dtype or any(map(operator.ne, embedding.pieces(), output.pieces())):
            return replace(model, tied=False)
    del stored[_OUTPUT_PARAMETER]
    return model


def _check(stored: StoredTensor, shape: tuple[int, ...]) -> None:
    where = f"{stored.path}: tensor {stored.name}"
    if stored.dtype not in _FLOAT_DTYPES:
        raise ValueError(f"{where} has type {stored.dtype}; expected unquantized weights: {', '.join(_FLOAT_DTYPES)}")
    if stored.shape != shape:
        raise ValueError(f"{where} has shape {list(stored.shape)}; config.json calls for {list(shape)}")


def _source_tensor(spec: TensorSpec, stored: StoredTensor) -> SourceTensor:
    def read() -> NDArray[Any]:
        if spec.half is not None:
            stack = stored.empty(spec.shape)
            for expert, matrix in enumerate(stack):
                stored.read_into(matrix, (2 * expert + spec.half) * matrix.size)
            return stack
        weights = stored.read()
        if spec.rotary_heads:
            return weights[spec.row_order()]
        return weights.T if spec.transposed else weights

    # An index in a message is one into the rearranged tensor.
    change = " (transposed)" if spec.transposed else " (in GGUF's row order)" if spec.rotary_heads else ""
    if spec.half:
        change = " (the second half of each expert's rows)"
    return SourceTensor(spec.name, spec.shape, "f32", f"{stored.path}: tensor {stored.name}{change}", read)


def _stack(spec: TensorSpec, experts: list[StoredTensor], folder: Path) -> SourceTensor:
    def read() -> NDArray[Any]:
        dtypes = {expert.dtype.lower() for expert in experts}
        stack = np.empty(spec.shape, dtype_of(dtypes.pop() if len(dtypes) == 1 else "f32"))
        for index, expert in enumerate(experts):
            stack[index] = expert.read()
        return stack

    return SourceTensor(spec.name, spec.shape, "f32", f"{folder}: tensors {spec.per_expert} (stacked)", read)
