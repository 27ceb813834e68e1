"""Runs a float model of any family with one layer's weights in memory at a time.

transformers' own code does all the computing. It is run three times with stand-ins for the layers: to see what the
layers are given, then each real layer by itself, and at last to turn the last layer's result into the model's.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from nybble._models.calibration.layers import read_finite, skeleton_of
from nybble._models.conversion.architectures.base import EMBEDDING, OUTPUT, OUTPUT_PARAMETER
from nybble._models.conversion.architectures.tensors import Floats, TensorSpec, by_parameter
from nybble._models.conversion.source import Source
from nybble.torch._model import assign, float_parameter


class Original:
    def __init__(self, source: Source) -> None:
        self._tensors = {tensor.name: tensor for tensor in source.tensors}
        self._model, architecture, sizes, self._specs, self._places = skeleton_of(source)
        self._layers = list(self._model.get_submodule(architecture.layers_module).children())
        self.context: int = sizes.context
        self.has_logits = architecture.output is not None
        self._states: list[torch.Tensor] = []
        """What goes from layer to layer, for each window."""

    def run(self, windows: torch.Tensor) -> Iterator[float]:
        """Takes the windows through all the layers, and yields the share of them that is done."""
        self._fill(spec for spec in self._specs if not spec.name.startswith(("blk.", EMBEDDING, OUTPUT)))
        arguments: dict[int, tuple[tuple[Any, ...], dict[str, Any]]] = {}

        def watch(index: int, states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            arguments[index] = args, kwargs  # The masks and positions are the same for every window.
            if index == 0:
                self._states.append(states.clone())
            return states

        with self._filled(spec for spec in self._specs if spec.name == EMBEDDING), self._standing_in(watch):
            for window in windows:
                self._model.base_model(input_ids=window[None], use_cache=False)
        for index, layer in enumerate(self._layers):
            args, kwargs = arguments[index]
            with self._filled(spec for spec in self._specs if spec.name.startswith(f"blk.{index}.")):
                for states in self._states:
                    states.copy_(layer(states, *args, **kwargs))
            yield (index + 1) / len(self._layers)

    def results(self, **options: Any) -> Iterator[torch.Tensor]:
        """After `run`, yields each window's logits, or an encoder's vectors. The options go to the model."""
        if self.has_logits:
            output = self._tensors[OUTPUT if OUTPUT in self._tensors else EMBEDDING]
            assign(self._model, OUTPUT_PARAMETER, read_finite(output))
        for states in self._states:
            with self._standing_in(lambda *_, last=states, **__: last):
                result = self._model(inputs_embeds=states, use_cache=False, **options)[0][0]
            yield result

    def _fill(self, specs: Iterable[TensorSpec]) -> list[str]:
        groups = by_parameter(specs)
        for parameter, parts in groups.items():
            assign(self._model, parameter, float_parameter(parts, (self._read(spec.name) for spec in parts)))
        return list(groups)

    def _read(self, name: str) -> Floats:
        place = self._places.get(name)
        values: Floats = read_finite(self._tensors[place.name if place else name]).numpy()
        return values[..., place.rows, :] if place else values

    @contextmanager
    def _filled(self, specs: Iterable[TensorSpec]) -> Iterator[None]:
        parameters = self._fill(specs)
        yield
        for parameter in parameters:
            assign(self._model, parameter, torch.empty(0))

    @contextmanager
    def _standing_in(self, function: Any) -> Iterator[None]:
        """Has each layer call `function` with its number and its arguments, in place of its own code."""
        for index, layer in enumerate(self._layers):
            layer.forward = partial(function, index)
        yield
        for layer in self._layers:
            del layer.forward
