"""`load_gguf_`: checks a module against a file, reads every tensor, and only then changes the module."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

import nybble as nb
from nybble._formats import ACTIVATIONS
from nybble._gguf import GgufFile, require_known_types
from nybble._models.conversion.scales import Scale, read_scales, without_scales
from nybble._text import blaming, printable
from nybble.torch._filling import values
from nybble.torch._filling.computed import computed_buffers
from nybble.torch._filling.sources import Source, find_sources
from nybble.torch._hosts import make_ready
from nybble.torch._kernels import FLOAT_TYPES
from nybble.torch._layers import Filter, Use, identity, is_foreign, is_plain, reason_to_leave
from nybble.torch._memory import laid_out
from nybble.torch._placing import adjustments, apply
from nybble.torch._plan import is_multiplied
from nybble.torch._weight import QuantizedWeight, frozen

_Module = TypeVar("_Module", bound=nn.Module)


def load_gguf_(
    module: _Module,
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    filter: Filter | None = None,
    activations: str = "auto",
    revision: str | None = None,
) -> _Module:
    """Fills a module's parameters and buffers from a GGUF file, and puts it in evaluation mode.

    The file's names are those of the module's `state_dict`. For FLUX and SD3 they may also be the original code's, and
    for a T5 encoder llama.cpp's. The weights that `quantize_` would take keep the file's quantized formats, and all
    others become ordinary tensors. Each keeps its device, or goes from the meta device to the CPU. If this raises,
    the module is as it was.

    Args:
        path: The file, or the first of its shards. One on Hugging Face is "OWNER/REPO/FILE.gguf".
        dtype: The type of the floats, but for layers that the module's class keeps in f32. By default each tensor keeps
            the type that it has in the module.
        filter: Called with a layer's module and its name. The layer is decoded to floats unless this gives true.
        activations: How a layer's input is represented in its product, as for `nybble.matmul`.
        revision: The branch, tag or commit of a file on Hugging Face.

    Returns:
        The module.

    Raises:
        OSError: The file cannot be read.
        ValueError: It is malformed, or a tensor is missing, left over or of another shape.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"the module is a {module.__class__.__name__}; it must be a torch.nn.Module")
    if filter is not None and not callable(filter):
        raise TypeError(f"filter is {filter!r}; it must be a function of a module and its name")
    if dtype is not None and dtype not in FLOAT_TYPES:
        raise TypeError(f"dtype is {dtype!r}; it must be None or one of {', '.join(map(str, FLOAT_TYPES))}")
    ACTIVATIONS.number(activations)
    groups = _tied_uses(module)
    shapes = {use.name: tuple(use.weight.shape) for uses in groups for use in uses}
    file, origin = nb.load(path, revision=revision), printable(os.fsdecode(path))
    require_known_types(file)
    # A tensor NAME.scale is a further scale of NAME.weight, unless the module has such names itself.
    scales = {} if any(key.endswith(".scale") for key in shapes) else read_scales(file, origin)
    with blaming(origin):
        ties = ([use.name for use in uses] for uses in groups)
        by_key = find_sources(module, shapes, ties, file, without_scales(file.infos, scales))
        sources = [_one_source(file, scales, uses, by_key) for uses in groups]

    # Weights made in inference mode could never take part in a backward pass.
    with torch.inference_mode(False), torch.device("cpu"):
        filled = list(computed_buffers(module))
        quantized = _staying_quantized(module, groups, sources, file, filter)
        for uses, source in zip(groups, sources, strict=True):
            with blaming(f"{origin}: tensor {printable(source.name)}"):
                mode = activations if uses[0] in quantized else None
                tensor = _read(file, source, scales.get(source.name), uses, _dtype_of(module, uses[0], dtype), mode)
            filled += [(use, tensor) for use in uses]
    changed = {use.module for use, tensor in filled if isinstance(tensor, QuantizedWeight)}
    apply([*((use.module, use.attribute, tensor) for use, tensor in filled), *adjustments(module, changed)])
    make_ready(module)
    return module.eval()


def _tied_uses(model: nn.Module) -> list[list[Use]]:
    """The uses of each tensor of the model's state. Tensors that are tied count as one."""
    found: dict[object, list[Use]] = {}
    for use in _state(model):
        found.setdefault((identity(use.weight), _is_parameter(use)), []).append(use)
    group_of = {use.name: key for key, uses in found.items() for use in uses}
    # accelerate's init_empty_weights undoes the ties that a transformers model declares.
    for tied, first in getattr(model, "all_tied_weights_keys", {}).items():
        kept, dropped = group_of.get(first), group_of.get(tied)
        if kept != dropped and kept in found and dropped in found and found[dropped][0].weight.is_meta:
            found[kept] += found.pop(dropped)
    return list(found.values())


def _is_parameter(use: Use) -> bool:
    return use.attribute in use.module._parameters


def _state(model: nn.Module) -> Iterator[Use]:
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and attribute not in module._non_persistent_buffers_set:
                _require_replaceable(use := Use(module, path, attribute))
                yield use


def _require_replaceable(use: Use) -> None:
    tensor = use.weight
    if nn.parameter.is_lazy(tensor):
        raise ValueError(f"{use.name} has no shape yet; call its lazy module once before loading")
    if is_foreign(use) or not (is_plain(tensor) or isinstance(tensor, QuantizedWeight)):
        raise ValueError(
            f"{use.name} is a {type(tensor).__name__} in a {type(use.module).__name__}, which another library manages; "
            "load into a module that was built from its config"
        )
    if tensor.is_meta and hasattr(use.module, "_hf_hook"):
        raise ValueError(
            f"{use.name} is offloaded, and accelerate would go on using its own copy; load first, and then offload"
        )


def _one_source(file: GgufFile, scales: Mapping[str, Scale], uses: list[Use], by_key: Mapping[str, Source]) -> Source:
    """The file may have a tied tensor under several names, if they agree."""
    first, *others = (by_key[use.name] for use in uses if use.name in by_key)
    for other in others:
        if not torch.equal(
            *(values.ordinary(file, each, scales.get(each.name), torch.float32) for each in (first, other))
        ):
            raise ValueError(
                f"tensors {printable(first.name)} and {printable(other.name)} differ, but the module ties them; "
                "build it without that tie"
            )
    return first


@dataclass(frozen=True)
class _Loaded(Use):
    """A use as it would be if it were loaded with floats, which is what `quantize_`'s rules are about."""

    @property
    def weight(self) -> torch.Tensor:
        return torch.empty((), dtype=super().weight.dtype).expand(super().weight.shape)


def _staying_quantized(
    model: nn.Module, groups: list[list[Use]], sources: list[Source], file: GgufFile, filter: Filter | None
) -> set[Use]:
    """The first use of each weight that keeps the file's format."""
    able = {
        uses[0]: source
        for uses, source in zip(groups, sources, strict=True)
        if len(source.shape) >= 2
        and values.has_whole_blocks(file, source)
        and not (uses[0].is_stack and uses[0].transposed)  # Its blocks would run along the outputs.
        and not reason_to_leave(model, [_Loaded(use.module, use.path, use.attribute) for use in uses], filter)
    }
    kept = {use for use, source in able.items() if values.is_quantized(file, source)}
    # One implementation runs all of a layer's stacks, so it keeps the file's formats for all of them or for none.
    stacks = {uses[0] for uses in groups if uses[0].is_stack}
    layers = {use.module for use in stacks & kept} - {use.module for use in stacks - able.keys()}
    return (kept - stacks) | {use for use in stacks if use.module in layers}


def _dtype_of(model: nn.Module, use: Use, dtype: torch.dtype | None) -> torch.dtype:
    """A class may list layers to keep in f32. diffusers always does so, and transformers only in place of f16."""
    if dtype is None or not use.weight.is_floating_point():
        return use.weight.dtype
    kept = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if dtype == torch.float16 or not isinstance(model, PreTrainedModel):
        kept += getattr(model, "_keep_in_fp32_modules", None) or ()
    return torch.float32 if any(f".{name}." in f".{use.name}." for name in kept) else dtype


def _read(
    file: GgufFile, source: Source, scale: Scale | None, uses: list[Use], dtype: torch.dtype, activations: str | None
) -> torch.Tensor:
    """What replaces the tensor of these uses. Without `activations` it is an ordinary tensor."""
    old = uses[0].weight
    device = "cpu" if old.is_meta else old.device
    if activations is None:
        tensor = values.ordinary(file, source, scale, dtype).to(device)
        return nn.Parameter(tensor, old.requires_grad) if _is_parameter(uses[0]) else tensor
    stored = laid_out(values.stored_rows(file, source), is_multiplied(uses))
    return frozen(QuantizedWeight(stored, False, activations, dtype, scales=scale).to(device))  # type: ignore[arg-type]
