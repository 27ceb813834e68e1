"""Tells the caller of `quantize_`, before anything changes, when a model is out of its reach."""

import warnings
from collections.abc import Iterator

import torch
from rich import filesize
from torch import nn
from torch.utils._pytree import tree_leaves

from nybble._text import counted, printable
from nybble.torch._layers import FILTERED, Use, is_foreign
from nybble.torch._report import LayerReport
from nybble.torch._weight import QuantizedWeight

_PACKED_TYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2)


def refuse_compressed_tensors(model: nn.Module) -> None:
    """Refuses a model of compressed-tensors, whose first pass takes over all parameters, even those left as floats."""
    for path, module in model.named_modules():
        is_offloaded = type(module._parameters).__module__.startswith("compressed_tensors.")
        if is_offloaded or getattr(module, "quantization_scheme", None) is not None:
            raise ValueError(
                f"compressed-tensors manages {printable(path) or 'the model'}, and cannot run beside quantized weights "
                "of another kind; load the float original, or this checkpoint with "
                "quantization_config=CompressedTensorsConfig(dequantize=True)"
            )


def warn_of_what_stays(
    model: nn.Module, weights: list[list[Use]], layers: list[LayerReport], loading: bool = False
) -> None:
    """Warns if most bytes stay as they are, or any weight that another library holds. The filter's do not count."""
    staying = [
        (uses[0], layer)
        for uses, layer in zip(weights, layers, strict=True)
        if layer.reason and not layer.reason.endswith(FILTERED) and not isinstance(uses[0].weight, QuantizedWeight)
    ]
    # Some libraries keep their weights outside of parameters, so the report does not list them.
    packed = list(_packed_by_torch(model))
    unlisted = packed + list(_packed_in_tensors(model))
    left = [(layer.nbytes, layer.name, layer.reason) for _, layer in staying] + unlisted
    left_bytes = sum(nbytes for nbytes, *_ in left)
    all_bytes = sum(layer.source_bytes for layer in layers) + sum(nbytes for nbytes, *_ in unlisted)
    if (
        left_bytes > all_bytes / 2
        or packed
        or any(is_foreign(use) or (use.weight.is_meta and not loading) for use, _ in staying)
    ):
        _, name, reason = max(left, key=lambda entry: entry[0])
        warnings.warn(
            f"{'nybble' if loading else 'quantize_'} leaves {counted(len(left), 'weight')} unchanged, "
            f"{filesize.decimal(left_bytes)} of {filesize.decimal(all_bytes)}; the largest is "
            f"{printable(f'{name}: {reason}')}",
            stacklevel=3,
        )


def _packed_in_tensors(model: nn.Module) -> Iterator[tuple[int, str, str]]:
    """The bytes, name and reason of each buffer or plain attribute that looks like a packed weight."""
    held = {id(value): (name, value) for name, _, value in _attributes(model) if isinstance(value, torch.Tensor)}
    for name, tensor in held.values():
        if (
            (tensor.is_quantized or tensor.dtype in _PACKED_TYPES)
            and tensor.layout == torch.strided
            and tensor.ndim > 1
        ):
            yield tensor.nbytes, name, f"it is not a parameter, and its type is {tensor.dtype}"


def _packed_by_torch(model: nn.Module) -> Iterator[tuple[int, str, str]]:
    """The bytes, name and reason of each weight that a layer of torch.ao.quantization keeps in a C++ object."""
    for name, module, value in _attributes(model):
        if isinstance(value, torch.ScriptObject) and type(module).__module__.startswith("torch.ao."):
            yield _bytes_in(value), name, "torch.ao.quantization has packed it; start from the float model"


def _attributes(model: nn.Module) -> Iterator[tuple[str, nn.Module, object]]:
    for path, module in model.named_modules():
        for attribute, value in (*module.named_buffers(recurse=False), *vars(module).items()):
            yield Use(module, path, attribute).name, module, value


def _bytes_in(state: object) -> int:
    """The bytes of the matrices that a packed object would pickle. Those that it gives as floats, it keeps in f16."""
    if isinstance(state, torch.ScriptObject):
        return sum(_bytes_in(leaf) for leaf in tree_leaves(state.__getstate__()))
    if not isinstance(state, torch.Tensor) or state.ndim < 2:
        return 0
    return state.untyped_storage().nbytes() if state.is_quantized else 2 * state.numel()
