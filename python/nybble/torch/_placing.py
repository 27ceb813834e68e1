"""Puts quantized weights into a model, with all that its modules need in order to run on them."""

import copy
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from nybble.torch import _experts
from nybble.torch._layers import identity, is_plain

Change = tuple[nn.Module, str, object]
"""A module, one of its attributes, and that attribute's new value."""


def adjustments(model: nn.Module, changed: set[nn.Module], experts: str = _experts.IMPLEMENTATION) -> Iterator[Change]:
    """What else must change when the modules in `changed` get quantized weights, or others that are not floats."""
    for module in model.modules():
        if module in changed and _experts.is_experts(module):
            config: Any = copy.deepcopy(module.config)  # A float model may share the one that it has.
            config._experts_implementation = experts
            yield module, "config", config
        # torch's encoder asks only its first layer whether they all take nested tensors, which quantized ones do not.
        if isinstance(module, nn.TransformerEncoder) and not changed.isdisjoint(module.modules()):
            yield module, "use_nested_tensor", False


def apply(changes: Iterable[Change]) -> None:
    """Makes all of the changes or none, even under Ctrl-C."""
    with ExitStack() as undo:
        for module, attribute, value in list(changes):
            undo.callback(setattr, module, attribute, getattr(module, attribute))
            setattr(module, attribute, value)
        undo.pop_all()


def unmap_floats(model: nn.Module, replaced: Collection[int] = ()) -> None:
    """Copies the floats that stay, since a mapped checkpoint is resident while any norm or bias points into it."""
    copies: dict[object, torch.Tensor] = {}
    for tensor in (*model.parameters(), *model.buffers()):
        stays = id(tensor) not in replaced and is_plain(tensor) and tensor.is_cpu
        if stays and not (tensor.untyped_storage().resizable() or tensor.is_shared()):  # type: ignore[no-untyped-call]
            tensor.data = copies.setdefault(identity(tensor), tensor.data.clone())
