"""Quantizes a model in place."""

import copy
import ctypes
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

import nybble as nb
from nybble._dtypes import FLOAT_FORMATS
from nybble._formats import ACTIVATIONS, METHODS, formats
from nybble._models.conversion import mixes
from nybble._models.conversion.low_bits import EXACT_ERROR, LOW_BITS, is_low, method_for
from nybble._models.conversion.scales import quantize_scaled
from nybble._text import blaming, counted
from nybble.torch import _experts
from nybble.torch._layers import Filter, Use, identity, is_plain, reason_to_leave, weights_of
from nybble.torch._memory import laid_out
from nybble.torch._outliers import output_importance
from nybble.torch._reach import refuse_compressed_tensors, warn_of_what_stays
from nybble.torch._report import LayerReport, QuantizationReport
from nybble.torch._roles import Roles
from nybble.torch._shortcuts import add_shortcuts
from nybble.torch._weight import QuantizedWeight, frozen

_Change = tuple[nn.Module, str, object]
"""A module, one of its attributes, and that attribute's new value."""


def quantize_(
    model: nn.Module,
    type: str = "q4_k_m",
    filter: Filter | None = None,
    activations: str = "auto",
    *,
    method: str = "best",
) -> QuantizationReport:
    """Quantizes the weights of a model's linear layers, embeddings and experts in place.

    Modules keep their classes, and tied weights stay tied. If this raises, the model is as it was. It warns if it
    must leave most of the bytes, or weights that are offloaded or in another quantizer's layers. It also warns
    if it rounds weights to fewer than 2.5 bits, which takes calibration to do well.

    Args:
        model: On the CPU or on CUDA devices, in f32, f16 or bf16.
        type: A format, or a mix such as "q4_k_m". A name that is both, such as "iq2_s", means the mix.
        filter: Called with a layer's module and its name. The layer is left as it is unless this gives true.
        activations: How a layer's input is represented in its product, as for `nybble.matmul`.
        method: As for `nybble.quantize`.

    Returns:
        What was done to each layer, and why any was left.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {model.__class__.__name__}; it must be a torch.nn.Module")
    if filter is not None and not callable(filter):
        raise TypeError(f"filter is {filter!r}; it must be a function of a module and its name")
    mix = _mix_named(type)
    ACTIVATIONS.number(activations)
    METHODS.number(method)
    refuse_compressed_tensors(model)

    roles, weights = Roles(model), weights_of(model)
    layers = _planned(model, weights, filter, mix, roles)
    warn_of_what_stays(model, weights, layers)
    results: dict[int, QuantizedWeight] = {}
    with torch.inference_mode(False):  # Weights made in inference mode could never take part in a backward pass.
        for index, (uses, layer) in enumerate(zip(weights, layers, strict=True)):
            if layer.format is not None:
                results[index], layers[index] = _quantized(model, roles, uses, layer, activations, method)
        _warn_of_low_bits(layers)
        if results:
            _unmap_floats(model, {id(use.weight) for index in results for use in weights[index]})
            _apply(list(_changes(model, [(weights[index], result) for index, result in results.items()])))
    add_shortcuts(model)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc would keep the floats' memory.
        trim(0)
    return QuantizationReport(type.lower(), tuple(layers))


def _mix_named(type: str) -> mixes.Mix:
    known = mixes.mixes() | {info.name: mixes.Mix(info.name) for info in formats() if info.family == "groups"}
    if not isinstance(type, str) or type.lower() not in known:
        raise ValueError(f"type is {type!r}; expected one of {', '.join(sorted(known))}")
    return known[type.lower()]


def _planned(
    model: nn.Module, weights: list[list[Use]], filter: Filter | None, mix: mixes.Mix, roles: Roles
) -> list[LayerReport]:
    """Reports each weight with the format that it will get, or with the reason why it gets none."""
    layers = []
    for uses in weights:
        weight = uses[0].weight
        nbytes = weight._memory.nbytes if isinstance(weight, QuantizedWeight) else weight.numel() * weight.itemsize
        layer = LayerReport(uses[0].name, tuple(use.name for use in uses[1:]), tuple(weight.shape), nbytes, nbytes)
        if reason := reason_to_leave(model, uses, filter):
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


def _quantized(
    model: nn.Module, roles: Roles, uses: list[Use], layer: LayerReport, activations: str, method: str
) -> tuple[QuantizedWeight, LayerReport]:
    """Quantizes one weight on the CPU, where the search runs, and completes its report."""
    weight, transposed = uses[0].weight.detach(), uses[0].transposed
    values = (weight.mT if transposed else weight).cpu()
    guesses = method == "best" and layer.format not in FLOAT_FORMATS and roles.is_output(uses)
    importance = output_importance(model, uses, values.shape[-1]) if guesses else None
    method = method if layer.format in FLOAT_FORMATS else method_for(method, layer.fallback_from)
    quantize = partial(nb.quantize, format=str(layer.format), method=method, importance=importance)
    with blaming(layer.name):
        q = quantize_scaled(values, str(layer.format), quantize)
    multiplied = not all(use.is_table for use in uses)
    result = QuantizedWeight(laid_out(q.stored, multiplied), transposed, activations, weight.dtype, scales=q.scale)
    mode = result.activations if multiplied else None
    return result, replace(layer, nbytes=result._memory.nbytes, activations=mode, error=q.error(values))


def _warn_of_low_bits(layers: list[LayerReport]) -> None:
    """Weights that were ternary or binary already have lost nothing."""
    if rough := [
        layer for layer in layers if layer.format and is_low(layer.format) and (layer.error or 0) > EXACT_ERROR
    ]:
        warnings.warn(
            f"rounding {counted(len(rough), 'weight')} to fewer than {LOW_BITS} bits without calibration ruins most "
            f"models ({rough[0].name} has {rough[0].error:.0%} RMS error as {rough[0].format}); "
            "use nybble.convert with calibrate=, and load its file with from_pretrained",
            stacklevel=3,
        )


def _unmap_floats(model: nn.Module, replaced: set[int]) -> None:
    """Copies the floats that stay, since a mapped checkpoint is resident while any norm or bias points into it."""
    copies: dict[object, torch.Tensor] = {}
    for tensor in (*model.parameters(), *model.buffers()):
        stays = id(tensor) not in replaced and is_plain(tensor) and tensor.is_cpu
        if stays and not (tensor.untyped_storage().resizable() or tensor.is_shared()):  # type: ignore[no-untyped-call]
            tensor.data = copies.setdefault(identity(tensor), tensor.data.clone())


def _changes(model: nn.Module, results: list[tuple[list[Use], QuantizedWeight]]) -> Iterator[_Change]:
    for uses, weight in results:
        parameter = frozen(weight.to(uses[0].weight.device))  # type: ignore[arg-type]
        yield from ((use.module, use.attribute, parameter) for use in uses)
    changed = {use.module for uses, _ in results for use in uses}
    for module in model.modules():
        if module in changed and _experts.is_experts(module):
            config: Any = copy.deepcopy(module.config)  # A float model may share the one that it has.
            config._experts_implementation = _experts.IMPLEMENTATION
            yield module, "config", config
        # torch's encoder asks only its first layer whether they all take nested tensors, which quantized ones do not.
        if isinstance(module, nn.TransformerEncoder) and not changed.isdisjoint(module.modules()):
            yield module, "use_nested_tensor", False


def _apply(changes: list[_Change]) -> None:
    """Makes all of the changes or none, even under Ctrl-C."""
    with ExitStack() as undo:
        for module, attribute, value in changes:
            undo.callback(setattr, module, attribute, getattr(module, attribute))
            setattr(module, attribute, value)
        undo.pop_all()
