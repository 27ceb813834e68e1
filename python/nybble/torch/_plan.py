"""Chooses the format of each of a model's weights, and rounds one to it."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

import nybble as nb
from nybble._dtypes import FLOAT_FORMATS
from nybble._formats import formats
from nybble._models.conversion import mixes
from nybble._models.conversion.low_bits import EXACT_ERROR, LOW_BITS, is_low, method_for
from nybble._models.conversion.scales import Scaled, quantize_scaled
from nybble._text import blaming, counted
from nybble.torch._layers import Filter, Use, reason_to_leave
from nybble.torch._outliers import output_importance
from nybble.torch._report import LayerReport
from nybble.torch._roles import Roles
from nybble.torch._weight import QuantizedWeight


class Rounded(NamedTuple):
    """A quantized matrix or stack, and what to multiply each of its columns by, if anything."""

    q: Scaled
    column_scales: torch.Tensor | None = None


def mix_named(type: str) -> mixes.Mix:
    known = mixes.mixes() | {info.name: mixes.Mix(info.name) for info in formats() if info.family == "groups"}
    if not isinstance(type, str) or type.lower() not in known:
        raise ValueError(f"type is {type!r}; expected one of {', '.join(sorted(known))}")
    return known[type.lower()]


def planned(
    model: nn.Module,
    weights: list[list[Use]],
    filter: Filter | None,
    mix: mixes.Mix,
    roles: Roles,
    loading: bool = False,
) -> list[LayerReport]:
    """Reports each weight with the format that it will get, or with the reason why it gets none."""
    layers = []
    for uses in weights:
        weight = uses[0].weight
        nbytes = weight._memory.nbytes if isinstance(weight, QuantizedWeight) else weight.numel() * weight.itemsize
        layer = LayerReport(uses[0].name, tuple(use.name for use in uses[1:]), tuple(weight.shape), nbytes, nbytes)
        if reason := reason_to_leave(model, uses, filter, loading):
            layers.append(replace(layer, reason=reason))
            continue
        depth = weight.shape[-2 if uses[0].transposed else -1]
        wanted, format = mix.formats_for(*roles.of(uses), depth)
        # One implementation runs all of a layer's stacks, so one that fits no blocks becomes f16 beside the others.
        if format != wanted and format in FLOAT_FORMATS and not uses[0].is_stack:
            reason = f"its rows of {depth} are not whole blocks of 32; the types int4 and int8 take any length"
            layers.append(replace(layer, reason=reason))
        else:
            layers.append(replace(layer, format=format, fallback_from=None if format == wanted else wanted))
    return layers


def importance_for(
    model: nn.Module,
    roles: Roles,
    uses: list[Use],
    layer: LayerReport,
    method: str,
    values_of: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.detach,
) -> torch.Tensor | None:
    """What the search is told of a weight's columns. `values_of` reads another of the model's parameters."""
    if method != "best" or layer.format in FLOAT_FORMATS or not roles.is_output(uses):
        return None
    return output_importance(model, uses, layer.shape[-2 if uses[0].transposed else -1], values_of)


def rounded(values: torch.Tensor, layer: LayerReport, method: str, importance: torch.Tensor | None) -> Scaled:
    """Quantizes values whose last axis is the layer's inputs. They are on the CPU, where the search runs."""
    method = method if layer.format in FLOAT_FORMATS else method_for(method, layer.fallback_from)
    quantize = partial(nb.quantize, format=str(layer.format), method=method, importance=importance)
    with blaming(layer.name):
        return quantize_scaled(values, str(layer.format), quantize)


def is_multiplied(uses: list[Use]) -> bool:
    return not all(use.is_table for use in uses)


def warn_of_low_bits(layers: list[LayerReport]) -> None:
    """Weights that were ternary or binary already have lost nothing."""
    low = (layer for layer in layers if layer.format and is_low(layer.format) and not layer.calibration_tokens)
    if rough := [layer for layer in low if (layer.error or 0) > EXACT_ERROR]:
        advice = "give quantize_ calibration=, or use nybble.convert with calibrate= and from_pretrained"
        warnings.warn(
            f"rounding {counted(len(rough), 'weight')} to fewer than {LOW_BITS} bits without calibration ruins most "
            f"models ({rough[0].name} has {rough[0].error:.0%} RMS error as {rough[0].format}); "
            f"{rough[0].uncalibrated or advice}",
            stacklevel=3,
        )
