"""Tells the caller of `quantize_`, before anything changes, when a model is out of its reach."""

import warnings

import torch
from torch import nn

from nybble._text import counted, printable, size_text
from nybble.torch._layers import FILTERED, Use, is_foreign
from nybble.torch._report import LayerReport
from nybble.torch._weight import QuantizedWeight

_PACKED_TYPES = (torch.uint8, torch.int8, torch.int16, torch.int32)


def refuse_compressed_tensors(model: nn.Module) -> None:
    """That library takes over all of a model's parameters on the first pass, even those that it left as floats."""
    for path, module in model.named_modules():
        is_offloaded = type(module._parameters).__module__.startswith("compressed_tensors.")
        if is_offloaded or getattr(module, "quantization_scheme", None) is not None:
            raise ValueError(
                f"compressed-tensors manages {printable(path) or 'the model'}, and cannot run beside quantized weights "
                "of another kind; load the float original, or this checkpoint with "
                "quantization_config=CompressedTensorsConfig(dequantize=True)"
            )


def warn_of_what_stays(model: nn.Module, weights: list[list[Use]], layers: list[LayerReport]) -> None:
    """If that is most of the bytes, or any weight that another library holds. What the caller chose does not count."""
    staying = [
        (uses[0], layer)
        for uses, layer in zip(weights, layers, strict=True)
        if layer.reason and not layer.reason.endswith(FILTERED) and not isinstance(uses[0].weight, QuantizedWeight)
    ]
    # Some libraries keep their packed weights in buffers, which the report does not list.
    buffers = [
        (buffer.nbytes, name, "it is a buffer of integers")
        for name, buffer in model.named_buffers()
        if buffer.dtype in _PACKED_TYPES and buffer.layout == torch.strided and buffer.ndim >= 2
    ]
    left = [(layer.nbytes, layer.name, layer.reason) for _, layer in staying] + buffers
    left_bytes = sum(nbytes for nbytes, *_ in left)
    all_bytes = sum(layer.source_bytes for layer in layers) + sum(nbytes for nbytes, *_ in buffers)
    if left_bytes > all_bytes / 2 or any(is_foreign(use) or use.weight.is_meta for use, _ in staying):
        _, name, reason = max(left, key=lambda entry: entry[0])
        warnings.warn(
            f"quantize_ leaves {counted(len(left), 'weight')} unchanged, {size_text(left_bytes)} of "
            f"{size_text(all_bytes)}; the largest is {printable(f'{name}: {reason}')}",
            stacklevel=3,
        )
