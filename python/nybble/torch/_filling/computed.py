"""The tensors that a module computes when it is built. No file has them, and the meta device keeps no values."""

import copy
from collections.abc import Iterator

import torch
from torch import nn
from transformers import PreTrainedModel

from nybble.torch._layers import Use


def computed_buffers(model: nn.Module) -> Iterator[tuple[Use, torch.Tensor]]:
    """Yields a value for each such tensor on the meta device, and changes nothing."""
    for path, module in model.named_modules():
        # A hook may set a plain attribute anew before each call, as weight_norm's does.
        attributes = {} if module._forward_pre_hooks else vars(module)
        held = {name: module._buffers.get(name) for name in sorted(module._non_persistent_buffers_set)} | attributes
        empty = [name for name, value in held.items() if isinstance(value, torch.Tensor) and value.is_meta]
        if not empty:
            continue
        # What transformers computes is the same whatever the tensor held before.
        first, second = (_initialized(model, path, empty, fill) for fill in (0, 1))
        for name, value, again in zip(empty, first, second, strict=True):
            use = Use(module, path, name)
            if not torch.equal(value, again):
                raise ValueError(
                    f"{use.name} is on the meta device, and is not a tensor that files store; build the module under "
                    "accelerate.init_empty_weights(), which leaves such tensors their values"
                )
            yield use, value


def _initialized(model: nn.Module, path: str, names: list[str], fill: int) -> list[torch.Tensor]:
    """Fills the tensors, and has the innermost transformers model around them, if any, initialize a copy."""
    module, parts = model.get_submodule(path), path.split(".")
    tensors = [torch.full_like(getattr(module, name), fill, device="cpu") for name in names]
    owners = (model.get_submodule(".".join(parts[:count])) for count in range(len(parts), -1, -1))
    if (owner := next((each for each in owners if isinstance(each, PreTrainedModel)), None)) is None:
        return tensors
    # The copy's parameters are on the meta device, so that copying and initializing them costs nothing.
    memo = {id(each): torch.empty(each.shape, dtype=each.dtype, device="meta") for each in module.parameters()}
    twin = copy.deepcopy(module, memo)
    for name, tensor in zip(names, tensors, strict=True):
        setattr(twin, name, tensor)
    owner._init_weights(twin)  # type: ignore[no-untyped-call]
    return [getattr(twin, name) for name in names]
