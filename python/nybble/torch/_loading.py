"""Gives a model its quantized weights one at a time, while transformers or diffusers reads a checkpoint."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch
from torch import nn

from nybble._arguments import describe
from nybble._formats import CPU
from nybble._models.conversion.low_bits import is_low
from nybble._system.memory import release_freed_memory
from nybble._tensor import fastest_layout
from nybble._text import blaming, printable
from nybble.torch import _memory
from nybble.torch._config import NybbleConfig, is_within
from nybble.torch._kernels import layout_for
from nybble.torch._layers import Use, weights_of
from nybble.torch._placing import adjustments, apply, unmap_floats
from nybble.torch._plan import importance_for, is_multiplied, mix_named, planned, rounded, warn_of_low_bits
from nybble.torch._reach import warn_of_what_stays
from nybble.torch._rebuilding import takes_any_rows
from nybble.torch._record import weight_in
from nybble.torch._report import LayerReport
from nybble.torch._roles import Roles
from nybble.torch._shortcuts import add_shortcuts
from nybble.torch._weight import QuantizedWeight, _suited, wrap

_LARGE = 1 << 16
"""Freed matrices of this many weights leave holes in glibc's heap, which would add a quarter to the peak of memory."""


class Loading:
    """One call of `from_pretrained`, from the empty model to the full one.

    Args:
        model: Its parameters are on the meta device.
        config: How to quantize floats, or None if the checkpoint is quantized already and its floats are to stay.
        ties: The source of each parameter that will be tied to another when the loading is over.
        read: Reads a parameter from the checkpoint before its turn, or gives None.
    """

    def __init__(
        self,
        model: nn.Module,
        config: NybbleConfig | None,
        ties: Mapping[str, str],
        read: Callable[[str], torch.Tensor | None],
    ) -> None:
        self.model, self._config, self._read = model, config or NybbleConfig(None), read
        self._roles, weights = Roles(model), _tied(weights_of(model), ties)
        self.uses = {use.name: uses for uses in weights for use in uses}
        self.shapes = {name: weight.shape for name, weight in model.named_parameters(remove_duplicate=False)}
        self.plan = {} if config is None else self._plan(weights, config)
        """The weights that are to be quantized, under each of their names."""
        self._low: list[LayerReport] = []

    def _plan(self, weights: list[list[Use]], config: NybbleConfig) -> dict[str, LayerReport]:
        if config.type is None:
            raise ValueError("the NybbleConfig has no type; to quantize floats, give one such as 'q4_k_m'")
        paths, skip = [path for path, _ in self.model.named_modules(remove_duplicate=False)], config.skip or ()
        for name in (name for name in skip if not any(is_within(path, name) for path in paths)):
            warnings.warn(f"skip has {name!r}, which names no module of {type(self.model).__name__}", stacklevel=2)

        def is_wanted(_: nn.Module, path: str) -> bool:
            return not any(is_within(path, name) for name in skip)

        layers = planned(self.model, weights, is_wanted, mix_named(config.type), self._roles, loading=True)
        warn_of_what_stays(self.model, weights, layers, loading=True)
        return {name: layer for layer in layers if layer.format for name in (layer.name, *layer.tied)}

    def planned_bytes(self, name: str) -> int:
        *stack, first, second = (layer := self.plan[name]).shape
        shape = (*stack, second, first) if self.uses[name][0].transposed else layer.shape
        return describe(str(layer.format), shape).nbytes

    def quantized(
        self, name: str, floats: torch.Tensor | Iterable[torch.Tensor], dtype: torch.dtype
    ) -> QuantizedWeight:
        """Quantizes a weight into the CPU's memory. A stack may come as its matrices, so that it is never whole."""
        uses, layer, method = self.uses[name], replace(self.plan[name], name=name), self._config.method
        importance = importance_for(self.model, self._roles, uses, layer, method, self._values_of)
        stack, transposed, errors = layer.shape[:-2], uses[0].transposed, []
        matrices = iter([floats] if isinstance(floats, torch.Tensor) and not stack else floats)
        for index in range(stack[0] if stack else 1):
            matrix = next(matrices)  # `enumerate` would keep each matrix until it had the next.
            if matrix.shape != layer.shape[-2:]:
                found, expected = list(matrix.shape), list(layer.shape[-2:])
                raise ValueError(f"{name}: the checkpoint has a matrix of shape {found}; the model takes {expected}")
            values = (matrix.mT if transposed else matrix).to("cpu", dtype)
            q = rounded(values, replace(layer, name=f"{name}[{index}]") if stack else layer, method, importance)
            errors.append(q.error(values) if is_low(q.stored.format) else 0.0)
            del matrix, values
            scale = None if q.scale is None else torch.from_numpy(q.scale)
            if index == 0:
                layout = fastest_layout(q.stored, CPU) if is_multiplied(uses) else "rows"
                description = _memory.description_of(q.stored, layout, scale)
                description = _memory.stacked(description, *stack) if stack else description
                held = _memory.zeroed(_memory.sized(description, -1)[2]), description
                weight = wrap(held, transposed, _suited(self._config.activations, q.stored), dtype)
            (weight.quantized[index] if stack else weight.quantized).copy_from(q.stored)
            if weight.scales is not None and scale is not None:
                weight.scales[index if stack else ...] = scale
            del q
            if layer.shape[-2] * layer.shape[-1] >= _LARGE:
                release_freed_memory()
        self._low.append(replace(layer, error=max(errors)))
        return weight

    def _values_of(self, parameter: torch.Tensor) -> torch.Tensor:
        if not parameter.is_meta:
            return parameter.detach()
        values = self._read(next(name for name, each in self.model.named_parameters() if each is parameter))
        return parameter if values is None else values

    def stored(self, name: str, record: torch.Tensor, dtype: torch.dtype) -> QuantizedWeight:
        """The weight over a record's own bytes, once it is known to be sound and to suit the model."""
        with blaming(printable(name)):
            weight, shape = weight_in(record, dtype), self.shapes[name]
            if weight.shape != shape and not takes_any_rows(shape, weight.shape):
                raise ValueError(f"the checkpoint has shape {list(weight.shape)}; the model takes {list(shape)}")
        return weight

    def restored(self, name: str, record: torch.Tensor, dtype: torch.dtype, device: str | int) -> QuantizedWeight:
        """Copies a record's weight to a device, in the layout that suits its layers."""
        weight, target = self.stored(name, record, dtype), torch.empty(0, device=device).device
        if target.type != "cuda":
            target = torch.device("cpu")  # From there, `to` takes it to meta or refuses.
        q, tail = weight.quantized, _memory.split(weight._memory, weight._description)[1]
        held = _memory.copy_to(q, target, layout_for(q.shape, tail, is_multiplied(self.uses[name])), tail)
        return wrap(held, *weight._settings()).to(device)  # type: ignore[return-value]

    def finish(self) -> None:
        uses = (use for uses in self.uses.values() for use in uses)
        changed = {use.module for use in uses if isinstance(use.weight, QuantizedWeight)}
        if not changed and self._config.type is None:
            warnings.warn(
                "the checkpoint has nybble's quantization_config, but no quantized weight, so the model is one of "
                "floats; look for an older file of weights in its folder",
                stacklevel=2,
            )
        apply(adjustments(self.model, changed))
        unmap_floats(self.model)
        add_shortcuts(self.model)
        release_freed_memory()
        warn_of_low_bits(self._low)


def _tied(weights: list[list[Use]], ties: Mapping[str, str]) -> list[list[Use]]:
    """Groups the uses as they will be once the weights are tied."""
    first_names = {use.name: uses[0].name for uses in weights for use in uses}
    groups: dict[str, list[Use]] = {}
    for uses in weights:
        source = next((ties[use.name] for use in uses if use.name in ties), uses[0].name)
        groups.setdefault(first_names.get(source, source), []).extend(uses)
    return list(groups.values())
