"""Passes a checkpoint's tensors through a `Reading`, by standing in for transformers' weight converters.

A quantizer's usual hook gets a weight once it is whole. A stack of experts is by then in memory twice, as floats.
"""

from collections.abc import Iterator
from typing import Any

import torch
from transformers.core_model_loading import Concatenate, ConversionOps, MergeModulelist, Transpose, WeightConverter

from nybble.torch._reading import Reading

_ANY = "any key"


def intercepted(conversions: list[Any], reading: Reading) -> list[Any]:
    """transformers tries converters in their order, so the last one gets every key that no other takes."""
    own = [_Converter.like(each, reading) if type(each) is WeightConverter else each for each in conversions]
    return [*own, _AsStored(reading)]


class _Converter(WeightConverter):
    """Does what one of transformers' converters does, for one expert at a time where that is possible."""

    def __init__(self, reading: Reading, sources: list[str], targets: list[str], operations: list[Any]) -> None:
        super().__init__(list(sources), list(targets), operations, force_cpu=False)
        self._reading = reading
        self._keys: dict[str, str] = {}
        """The checkpoint's last key for each source pattern."""

    @staticmethod
    def like(original: WeightConverter, reading: Reading) -> "_Converter":
        patterns = original._original_source_patterns, original._original_target_patterns
        converter = _Converter(reading, *patterns, original.operations)
        for name in ("scope_prefix", "base_model_prefix", "force_cpu"):
            setattr(converter, name, getattr(original, name))
        return converter

    def add_tensor(self, target_key: str, source_key: str, source_pattern: str, future: Any) -> None:
        """transformers calls this for every tensor before it converts any."""
        super().add_tensor(target_key, source_key, source_pattern, future)
        self._keys[source_pattern] = source_key
        self._reading.arriving[target_key] = None if self.operations else future

    def convert(self, layer_name: str, *_: Any, hf_quantizer: Any = None, **context: Any) -> dict[str, torch.Tensor]:
        self._reading.require_whole(layer_name)
        if parts := self._parts(layer_name):
            return self._reading.quantize(layer_name, self._matrices(layer_name, parts, context))
        results: dict[str, torch.Tensor] = {}
        for name, value in self._converted(layer_name, context).items():
            results |= self._reading.take(name, value, context["loading_info"], is_as_stored=not self.operations)
        return results

    def _converted(self, layer_name: str, context: dict[str, Any]) -> dict[str, torch.Tensor]:
        values = super().convert(layer_name, **context)
        return {
            name if self.operations else layer_name: value[0] if isinstance(value, list) else value
            for name, value in values.items()
        }

    def _parts(self, name: str) -> dict[str, list[Any]] | None:
        """For a stack that is to be quantized: what reads each expert's part of each source, if they can stay apart."""
        layer, operations = self._reading.loading.plan.get(name), self.operations
        if layer is None or len(layer.shape) != 3 or len(self.target_patterns) > 1:
            return None
        if operations and type(operations[0]) is MergeModulelist and operations[0].dim == 0:
            parts, operations = dict(self.collected_tensors), operations[1:]
        elif all(key in self._reading.slices for key in self._keys.values()):
            # These are views of the mapped file. transformers' own reading would cast or move all of the stack.
            stacks = {pattern: self._reading.slices[key][...] for pattern, key in self._keys.items()}
            parts = {pattern: list(stack.split(1)) for pattern, stack in stacks.items()}
            if len(operations) == 1 and type(swap := operations[0]) is Transpose and swap.check_dims:
                # This transposes only what does not have the stack's shape, which no single expert has.
                fits = all(stack.shape == layer.shape for stack in stacks.values())
                self.operations = operations = [] if fits else [Transpose(swap.dim0, swap.dim1)]
        else:
            return None
        is_complete = all(len(each) == layer.shape[0] for each in parts.values())
        return parts if is_complete and all(map(keeps_experts_apart, operations)) else None

    def _matrices(self, name: str, parts: dict[str, list[Any]], context: dict[str, Any]) -> Iterator[torch.Tensor]:
        for sources in zip(*parts.values(), strict=True):
            self.collected_tensors.update({pattern: [each] for pattern, each in zip(parts, sources, strict=True)})
            yield self._converted(name, context).popitem()[1][0]


def keeps_experts_apart(operation: ConversionOps) -> bool:
    if type(operation) is Transpose:
        return not operation.check_dims and operation.dim0 % 3 != 0 and operation.dim1 % 3 != 0
    return type(operation) is Concatenate and operation.dim % 3 != 0


class _AsStored(_Converter):
    """Takes a tensor that is stored as the model has it."""

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading, [_ANY], [_ANY], [QuantizeOperation(reading)])
        self.operations = []  # transformers refuses to make a converter without any.

    def rename_source_key(self, source_key: str) -> tuple[str, str]:
        return source_key, _ANY


class QuantizeOperation(ConversionOps):
    """The usual hook. It gets only a key that passed all converters by, as a renaming had misread it."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for name, value in input_dict.items():
            value = value[0] if isinstance(value, list) else value
            is_planned = name in self._reading.loading.plan
            results |= self._reading.quantize(name, value) if is_planned else {name: value}
        return results
