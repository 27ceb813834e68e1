"""Quantizes a model in place."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from nybble.torch._config import NybbleConfig
from nybble.torch._hosts import make_ready
from nybble.torch._layers import Filter, Use, weights_of
from nybble.torch._memory import laid_out
from nybble.torch._placing import Change, adjustments, apply, release_freed_memory, unmap_floats
from nybble.torch._plan import importance_for, is_multiplied, mix_named, planned, rounded, warn_of_low_bits
from nybble.torch._reach import refuse_compressed_tensors, warn_of_what_stays
from nybble.torch._report import LayerReport, QuantizationReport
from nybble.torch._roles import Roles
from nybble.torch._weight import QuantizedWeight, frozen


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
    mix = mix_named(type)
    config = NybbleConfig(type, activations=activations, method=method)
    refuse_compressed_tensors(model)

    roles, weights = Roles(model), weights_of(model)
    layers = planned(model, weights, filter, mix, roles)
    warn_of_what_stays(model, weights, layers)
    results: dict[int, QuantizedWeight] = {}
    with torch.inference_mode(False):  # Weights made in inference mode could never take part in a backward pass.
        for index, (uses, layer) in enumerate(zip(weights, layers, strict=True)):
            if layer.format is not None:
                results[index], layers[index] = _quantized(model, roles, uses, layer, activations, method)
        warn_of_low_bits(layers)
        if results:
            unmap_floats(model, {id(use.weight) for index in results for use in weights[index]})
            apply(_changes(model, [(weights[index], result) for index, result in results.items()]))
    make_ready(model, config)
    release_freed_memory()
    return QuantizationReport(type.lower(), tuple(layers))


def _quantized(
    model: nn.Module, roles: Roles, uses: list[Use], layer: LayerReport, activations: str, method: str
) -> tuple[QuantizedWeight, LayerReport]:
    """Quantizes one weight, and completes its report."""
    weight, transposed = uses[0].weight.detach(), uses[0].transposed
    values = (weight.mT if transposed else weight).cpu()
    q, multiplied = (
        rounded(values, layer, method, importance_for(model, roles, uses, layer, method)),
        is_multiplied(uses),
    )
    result = QuantizedWeight(laid_out(q.stored, multiplied), transposed, activations, weight.dtype, scales=q.scale)
    mode = result.activations if multiplied else None
    return result, replace(layer, nbytes=result._memory.nbytes, activations=mode, error=q.error(values))


def _changes(model: nn.Module, results: list[tuple[list[Use], QuantizedWeight]]) -> Iterator[Change]:
    for uses, weight in results:
        parameter = frozen(weight.to(uses[0].weight.device))  # type: ignore[arg-type]
        yield from ((use.module, use.attribute, parameter) for use in uses)
    yield from adjustments(model, {use.module for uses, _ in results for use in uses})
