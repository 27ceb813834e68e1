"""A Hugging Face model folder as a source."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.conversion import shards
from nybble.conversion.architectures import architecture_of_config
from nybble.conversion.architectures.base import EMBEDDING, Architecture, Hyperparameters, TensorSpec
from nybble.conversion.fields import Fields
from nybble.conversion.rope import DIVISORS_TENSOR
from nybble.conversion.shards import StoredTensor
from nybble.conversion.source import Source, SourceTensor
from nybble.conversion.tokenizer import TOKENIZER_FILES, read_tokenizer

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
        if self._model.context < config.get("max_position_embeddings", 0):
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
        for spec in architecture.tensors(model):
            name = _stored_name(architecture, spec, stored)
            if name not in stored:
                raise ValueError(f"{self._folder}: tensor {spec.parameter} is missing; config.json calls for it")
            tensors.append(_source_tensor(spec, stored.pop(name)))
        for extra in stored.values():
            raise ValueError(
                f"{extra.path}: tensor {extra.name} is unexpected; "
                f"the {architecture.name} model that config.json describes has no such weight"
            )

        metadata = {"general.architecture": architecture.name, **architecture.to_metadata(model), **self._tokenizer}
        other_files = [path for pattern in SETTINGS_FILES for path in self._folder.glob(pattern)]
        return Source(metadata, tensors, weight_files, other_files, self._notes)


def _stored_name(architecture: Architecture, spec: TensorSpec, stored: dict[str, StoredTensor]) -> str:
    return spec.parameter if spec.parameter in stored else spec.parameter.removeprefix(architecture.base_prefix)


def _settle_tying(
    architecture: Architecture, model: Hyperparameters, stored: dict[str, StoredTensor]
) -> Hyperparameters:
    """Leaves a tied pair in `stored` once, as the embedding. As in transformers, two that differ are not tied."""
    if not model.tied or _OUTPUT_PARAMETER not in stored:
        return model
    spec = next(spec for spec in architecture.tensors(model) if spec.name == EMBEDDING)
    output = stored[_OUTPUT_PARAMETER]
    embedding = stored.setdefault(_stored_name(architecture, spec, stored), output)
    if embedding is not output:
        for tensor in (embedding, output):
            _check(spec, tensor)
        if embedding.digest() != output.digest():
            return replace(model, tied=False)
    del stored[_OUTPUT_PARAMETER]
    return model


def _check(spec: TensorSpec, stored: StoredTensor) -> None:
    where = f"{stored.path}: tensor {stored.name}"
    if stored.dtype not in _FLOAT_DTYPES:
        raise ValueError(f"{where} has type {stored.dtype}; expected unquantized weights: {', '.join(_FLOAT_DTYPES)}")
    if stored.shape != spec.parameter_shape:
        raise ValueError(f"{where} has shape {list(stored.shape)}; config.json calls for {list(spec.parameter_shape)}")


def _source_tensor(spec: TensorSpec, stored: StoredTensor) -> SourceTensor:
    _check(spec, stored)

    def read() -> NDArray[Any]:
        weights = stored.read()
        if spec.rotary_heads:
            return weights[spec.row_order()]
        return weights.T if spec.transposed else weights

    # An index in a message is one into the rearranged tensor.
    change = " (transposed)" if spec.transposed else " (in GGUF's row order)" if spec.rotary_heads else ""
    return SourceTensor(spec.name, spec.shape, "f32", f"{stored.path}: tensor {stored.name}{change}", read)
