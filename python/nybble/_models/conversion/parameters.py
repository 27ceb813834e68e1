"""Matches a checkpoint's parameters, and its adapter's, with the tensors of a GGUF file."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from nybble._models.conversion import mxfp4
from nybble._models.conversion.adapter.settings import AdapterSettings
from nybble._models.conversion.adapter.weights import AdapterWeights
from nybble._models.conversion.architectures import drafting
from nybble._models.conversion.architectures.base import EMBEDDING, OUTPUT_PARAMETER, Architecture
from nybble._models.conversion.architectures.settings import Hyperparameters
from nybble._models.conversion.architectures.tensors import TensorSpec, by_parameter
from nybble._models.conversion.parts import InParts
from nybble._models.conversion.quantized import is_blank_bias
from nybble._models.conversion.quantized.sources import as_stored, with_codes
from nybble._models.conversion.reading import Read, StackReader, matrix_reader
from nybble._models.conversion.shards import StoredTensor
from nybble._models.conversion.source import SourceTensor


class Parameters:
    """The stored tensors, by their names in transformers' model."""

    def __init__(
        self,
        architecture: Architecture,
        model: Hyperparameters,
        folder: Path,
        tensors: Iterable[StoredTensor],
        adapter: AdapterSettings | None,
    ) -> None:
        self._architecture, self._model, self._folder = architecture, model, folder
        self._stored: dict[str, StoredTensor] = {}
        self._claimed: set[str] = set()
        self.notes: list[str] = []
        named = [(architecture.parameter_name(tensor.name), tensor) for tensor in tensors]
        drafts = drafting.checkpoint_prefixes((parameter for parameter, _ in named), model.layers)
        for parameter, tensor in named:
            note = drafting.NOTE if parameter.startswith(drafts) else architecture.why_dropped(parameter)
            if note is None:
                if self._stored.setdefault(parameter, tensor) is not tensor:
                    raise self._unexpected(parameter, tensor)
            elif note and note not in self.notes:
                self.notes.append(note)
        self._adapter = AdapterWeights(adapter, architecture) if adapter else None

    def __contains__(self, parameter: str) -> bool:
        return parameter in self._stored

    def settle_tying(self) -> None:
        """Leaves a tied pair stored once, as the embedding, unless llama.cpp or an adapter needs the two apart."""
        model, output = self._model, self._architecture.output
        embedding = next(spec for spec in self._architecture.tensors(model) if spec.name == EMBEDDING)
        model.tied = model.tied and self._drop_equal_output(embedding)
        modules = (parameter.removesuffix(".weight") for parameter in (embedding.parameter, OUTPUT_PARAMETER))
        is_adapted = self._adapter is not None and any(map(self._adapter.touches, modules))
        if model.tied and (is_adapted or output == "required") and embedding.parameter in self._stored:
            self._stored[OUTPUT_PARAMETER] = self._stored[embedding.parameter]
            model.tied = False
        if output == "tied" and not model.tied:
            raise ValueError(
                f"{self._folder}: the output layer is not the embedding (by tie_word_embeddings, a stored "
                f"{OUTPUT_PARAMETER} or an adapter), and llama.cpp has no other for {self._architecture.name}"
            )

    def _drop_equal_output(self, spec: TensorSpec) -> bool:
        """As in transformers, an embedding and an output layer that are both stored, and differ, are not tied."""
        if output := self._stored.get(OUTPUT_PARAMETER):
            embedding = self._stored.setdefault(spec.parameter, output)
            if embedding is not output and not self._are_equal(embedding, output, spec):
                return False
            del self._stored[OUTPUT_PARAMETER]
        return True

    def tensors(self) -> Iterator[SourceTensor]:
        """Yields the file's tensors, and refuses a stored one that is missing, has another shape or is left over."""
        for name, settings in self._architecture.setting_tensors(self._model).items():
            values = np.array(settings, np.float32)
            yield SourceTensor(name, values.shape, "f32", f"{self._folder / 'config.json'}: {name}", values.copy)
        specs = list(self._architecture.tensors(self._model))
        siblings = by_parameter(specs)
        # A checkpoint has its experts stacked in every layer or in none, so one stack says which names to ask for.
        stacked = any(spec.per_expert and spec.parameter in self._stored for spec in specs)
        for spec in specs:
            yield self._stack(spec, siblings[spec.parameter], stacked) if spec.row.stack else self._single(spec)
        for parameter in (parameter for parameter in self._stored if parameter not in self._claimed):
            if not is_blank_bias(parameter, self._stored):
                raise self._unexpected(parameter, self._stored[parameter])
        if self._adapter:
            self._adapter.refuse_unused()

    def _single(self, spec: TensorSpec) -> SourceTensor:
        own = as_stored(spec, self._stored.get(spec.parameter))
        stored = self._claim(own.parameter, own.parameter_shape)
        update = self._adapter.update(spec) if self._adapter else None
        tensor = _source_tensor(own, _origin(own, stored), update is not None, matrix_reader(own, stored, update))
        return with_codes(tensor, own, stored, update is not None)

    def _stack(self, spec: TensorSpec, siblings: Sequence[TensorSpec], stacked: bool) -> SourceTensor:
        if self._architecture.has_mxfp4 and spec.parameter + mxfp4.ENDINGS[0] in self._stored:
            return self._mxfp4_stack(spec)
        stored: StoredTensor | list[StoredTensor]
        if spec.per_expert and not stacked:
            names = (spec.per_expert.replace("*", str(expert)) for expert in range(spec.shape[0]))
            stored = [self._claim(name, spec.shape[1:]) for name in names]
            origin = f"{self._folder}: tensors {spec.per_expert} (stacked)"
        else:
            origin = _origin(spec, stored := self._claim(spec.parameter, spec.parameter_shape))
        whole = self._adapter.stack_update(siblings) if self._adapter else None
        each = self._adapter.expert_updates(spec) if self._adapter else {}
        read = InParts(spec.shape[0], StackReader(spec, stored, whole, each))
        return with_codes(_source_tensor(spec, origin, bool(whole or each), read), spec, stored, bool(whole or each))

    def _mxfp4_stack(self, spec: TensorSpec) -> SourceTensor:
        parts = []
        for ending, shape in zip(mxfp4.ENDINGS, mxfp4.stored_shapes(spec), strict=True):
            parts.append(self._take(spec.parameter + ending, spec.parameter))
            parts[-1].check_bytes(shape, self._config(spec.parameter))
        read = InParts(spec.shape[0], mxfp4.Mxfp4Reader(spec, *parts))
        return SourceTensor(spec.name, spec.shape, "mxfp4", _origin(spec, parts[0]), read)

    def _take(self, name: str, parameter: str) -> StoredTensor:
        """The stored tensor of this name, which holds the parameter or a part of it."""
        if name not in self._stored:
            raise ValueError(f"{self._folder}: tensor {name} is missing; {self._config(parameter)} calls for it")
        self._claimed.add(name)
        return self._stored[name]

    def _claim(self, parameter: str, shape: tuple[int, ...]) -> StoredTensor:
        original = self._take(parameter, parameter)
        stored = (self._adapter and self._adapter.replacement(parameter)) or original
        stored.check(shape, self._config(parameter) if stored.shape != shape else "")
        return stored

    def _are_equal(self, first: StoredTensor, second: StoredTensor, spec: TensorSpec) -> bool:
        for tensor in (first, second):
            tensor.check(spec.parameter_shape, self._config(spec.parameter))
        return first.dtype == second.dtype and not any(map(operator.ne, first.pieces(), second.pieces()))

    def _config(self, parameter: str) -> str:
        """Names config.json for a message, with the fields that have a say in this parameter."""
        return f"config.json ({', '.join(self._architecture.deciding_fields(parameter, self._model))})"

    def _unexpected(self, parameter: str, tensor: StoredTensor) -> ValueError:
        return ValueError(
            f"{tensor.path}: tensor {tensor.name} is unexpected; "
            f"the {self._architecture.name} model that {self._config(parameter)} describes has no such weight"
        )


def _source_tensor(spec: TensorSpec, origin: str, is_adapted: bool, read: Read) -> SourceTensor:
    return SourceTensor(spec.name, spec.shape, "f32", f"{origin}, with its adapter" if is_adapted else origin, read)


def _origin(spec: TensorSpec, stored: StoredTensor) -> str:
    """Says if a tensor was rearranged, since the indices in messages are into the rearranged tensor."""
    is_moved = spec.row.transposed or spec.rows is not None or not spec.moves_only_rows
    return f"{stored.path}: tensor {stored.name}" + (f" (rearranged as {spec.name})" if is_moved else "")
