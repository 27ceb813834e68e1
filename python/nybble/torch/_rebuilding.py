"""Gives an empty model the modules that a saved one had in place of its class's own. The saved keys tell which."""

from collections.abc import Callable, Sequence
from itertools import count, takewhile

import torch
from torch import nn

from nybble._text import printable
from nybble.torch import _experts
from nybble.torch._rearranged import JoinedLinear

_REBUILT = (JoinedLinear,)


def require_rebuildable(model: nn.Module) -> None:
    """Refuses to save what would load as another model."""
    for path, module in model.named_modules():
        if type(module).__module__.startswith("nybble.") and type(module) not in _REBUILT:
            raise TypeError(
                f"{printable(path)} is a {type(module).__name__}, which from_pretrained could not build again; "
                "save the whole model with torch.save"
            )


def rebuild(model: nn.Module, is_saved: Callable[[str], bool]) -> None:
    """The new parameters are on the meta device. `is_saved` says whether the checkpoint has one of the model's keys."""
    for path, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and (layer := _linear_for(module, path, is_saved)):
            model.set_submodule(path, layer)
        elif _experts.is_experts(module) and hasattr(module, "gate_up_proj") and is_saved(f"{path}.gate_proj"):
            half = module.get_parameter("gate_up_proj").chunk(2, -1 if module.is_transposed else -2)[0]
            del module.gate_up_proj
            vars(module)["_is_hf_initialized"] = True  # transformers would look for that parameter, to initialize it.
            for name in _experts.UNFUSED:
                setattr(module, name, nn.Parameter(torch.empty_like(half)))


def _linear_for(layer: nn.Linear, path: str, is_saved: Callable[[str], bool]) -> nn.Module | None:
    if parts := list(takewhile(is_saved, (f"{path}.parts.{index}.weight" for index in count()))):
        order = torch.empty(layer.out_features, dtype=torch.int64, device="meta")
        return JoinedLinear([layer.weight[:0] for _ in parts], order)
    return None


def takes_any_rows(empty: Sequence[int], stored: Sequence[int]) -> bool:
    """Only its record knows the height of a part of a JoinedLinear, so that is built with no rows."""
    return empty[0] == 0 and empty[1:] == stored[1:]
