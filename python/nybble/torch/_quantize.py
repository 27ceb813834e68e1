"""Quantizes a model in place."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from nybble._dtypes import FLOAT_FORMATS
from nybble._models.conversion.scales import Scaled
from nybble._system.memory import release_freed_memory
from nybble._tensor import as_tensor
from nybble._text import counted, printable
from nybble.torch._calibration.batches import Batches
from nybble.torch._calibration.module import calibrate
from nybble.torch._config import NybbleConfig
from nybble.torch._hosts import make_ready
from nybble.torch._layers import Filter, Use, weights_of
from nybble.torch._memory import adopt, laid_out
from nybble.torch._placing import Change, adjustments, apply, unmap_floats
from nybble.torch._plan import Rounded, importance_for, is_multiplied, mix_named, planned, rounded, warn_of_low_bits
from nybble.torch._reach import refuse_compressed_tensors, warn_of_what_stays
from nybble.torch._report import LayerReport, QuantizationReport
from nybble.torch._roles import Roles
from nybble.torch._weight import QuantizedWeight, frozen, wrap


def quantize_(
    model: nn.Module,
    type: str = "q4_k_m",
    filter: Filter | None = None,
    activations: str = "auto",
    *,
    method: str = "best",
    calibration: Iterable[Any] | None = None,
) -> QuantizationReport:
    """Quantizes the weights of a model's linear layers, embeddings and experts in place.

    Modules keep their classes, and tied weights stay tied. If this raises, the model is as it was. It warns if it
    must leave most of the bytes, or weights that are offloaded or in another quantizer's layers. It also warns
    if it rounds weights to fewer than 2.5 bits without calibration, or if calibration misses most of the weights.

    Args:
        model: On the CPU or on CUDA devices, in f32, f16 or bf16.
        type: A format, or a mix such as "q4_k_m". A name that is both, such as "iq2_s", means the mix.
        filter: Called with a layer's module and its name. The layer is left as it is unless this gives true.
        activations: How a layer's input is represented in its product, as for `nybble.matmul`.
        method: As for `nybble.quantize`.
        calibration: Batches of typical inputs, each a tensor, a tuple or a dict of the model's arguments. The model is
            run on them, and rounding errors are made up for where they matter.

    Returns:
        What was done to each layer, and why any was left.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {model.__class__.__name__}; it must be a torch.nn.Module")
    if filter is not None and not callable(filter):
        raise TypeError(f"filter is {filter!r}; it must be a function of a module and its name")
    mix = mix_named(type)
    config = NybbleConfig(type, activations=activations, method=method)
    if calibration is not None and method != "best":
        raise ValueError(f"the method is {method!r}; calibration is a search, and needs 'best'")
    batches = None if calibration is None else Batches(model, calibration)
    refuse_compressed_tensors(model)

    roles, weights = Roles(model), weights_of(model)
    layers = planned(model, weights, filter, mix, roles)
    warn_of_what_stays(model, weights, layers)
    results: dict[int, QuantizedWeight] = {}
    with torch.inference_mode(False):  # Weights made in inference mode could never take part in a backward pass.
        if batches is not None:
            results = _calibrated(model, batches, weights, layers, activations)
            _warn_of_missed(weights, layers)
        for index, (uses, layer) in enumerate(zip(weights, layers, strict=True)):
            if layer.format is not None and index not in results:
                results[index], layers[index] = _quantized(model, roles, uses, layer, activations, method)
        warn_of_low_bits(layers)
        if results:
            unmap_floats(model, {id(use.weight) for index in results for use in weights[index]})
            apply(_changes(model, [(weights[index], result) for index, result in results.items()]))
    make_ready(model, config)
    release_freed_memory()
    return QuantizationReport(type.lower(), tuple(layers))


def _calibrated(
    model: nn.Module, batches: Batches, weights: list[list[Use]], layers: list[LayerReport], activations: str
) -> dict[int, QuantizedWeight]:
    """Quantizes the weights that calibration serves and completes their reports. The others' reports say why not."""
    formats = {index: each.format for index, each in enumerate(layers) if each.format not in (None, *FLOAT_FORMATS)}
    results = {}
    with closing(calibrate(model, batches, weights, formats, activations)) as outcomes:
        for index, outcome in outcomes:
            if isinstance(outcome, str):
                layers[index] = replace(layers[index], uncalibrated=outcome)
            else:
                layer = replace(layers[index], calibration_tokens=outcome.tokens)
                results[index], layers[index] = _finished(weights[index], layer, outcome.weight, outcome.activations)
    return results


def _warn_of_missed(weights: list[list[Use]], layers: list[LayerReport]) -> None:
    """A table that is only looked up has no inputs, and does not count."""
    missed = [layer for uses, layer in zip(weights, layers, strict=True) if layer.uncalibrated and is_multiplied(uses)]
    if sum(layer.source_bytes for layer in missed) > sum(
        each.source_bytes for each in layers if each.calibration_tokens
    ):
        largest = max(missed, key=lambda layer: layer.source_bytes)
        warnings.warn(
            f"{counted(len(missed), 'weight')}, with most of the bytes, got no calibration; "
            f"the largest is {printable(largest.name)}: {largest.uncalibrated}",
            stacklevel=3,
        )


def _quantized(
    model: nn.Module, roles: Roles, uses: list[Use], layer: LayerReport, activations: str, method: str
) -> tuple[QuantizedWeight, LayerReport]:
    values = _values_of(uses)
    q = rounded(values, layer, method, importance_for(model, roles, uses, layer, method))
    return _finished(uses, layer, Rounded(q), activations, values)


def _finished(
    uses: list[Use], layer: LayerReport, weight: Rounded, activations: str, values: torch.Tensor | None = None
) -> tuple[QuantizedWeight, LayerReport]:
    """Makes the weight, and completes its report. `values` saves a second copy from a GPU."""
    (q, columns), multiplied = weight, is_multiplied(uses)
    stored, settings = laid_out(q.stored, multiplied), (uses[0].transposed, activations, uses[0].weight.dtype)
    if columns is None:
        result = QuantizedWeight(stored, *settings, scales=q.scale)
    else:
        result = wrap(adopt(stored, columns[None]), *settings)  # They are a grid of scales that has one row.
        q = Scaled(as_tensor(q.floats() * columns.numpy()))
    error, mode = q.error(_values_of(uses) if values is None else values), result.activations if multiplied else None
    return result, replace(
        layer, nbytes=result._memory.nbytes, activations=mode, error=error, column_scales=columns is not None
    )


def _values_of(uses: list[Use]) -> torch.Tensor:
    weight = uses[0].weight.detach()
    return (weight.mT if uses[0].transposed else weight).cpu()


def _changes(model: nn.Module, results: list[tuple[list[Use], QuantizedWeight]]) -> Iterator[Change]:
    for uses, weight in results:
        parameter = frozen(weight.to(uses[0].weight.device))  # type: ignore[arg-type]
        yield from ((use.module, use.attribute, parameter) for use in uses)
    yield from adjustments(model, {use.module for uses, _ in results for use in uses})
