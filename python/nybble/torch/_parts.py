"""What a module's parts compute, where that is certain and nothing is attached to them. Otherwise these give None."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules import module as modules
from transformers import activations

from nybble.torch._kernels import FLOAT_TYPES
from nybble.torch._memory import tail_of
from nybble.torch._ops import is_plain
from nybble.torch._weight import QuantizedWeight
from nybble.torch._whole import Matrix

CALL = "_compiled_call_impl"
"""The attribute that torch calls in place of a module's hooks and `forward`, unless it is None."""

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_FUNCTIONS = ((functional.silu, "silu"), (functional.gelu, "gelu"), (functional.relu, "relu"), (torch.relu, "relu"))
# These go by the function, not the class, so a subclass or a patch that computes something else is not among them.
_LINEAR = nn.Linear.forward
_GELU = nn.GELU.forward
_DELEGATING = (activations.GELUActivation.forward, activations.GELUTanh.forward)
_FIXED = {
    nn.SiLU.forward: "silu",
    nn.ReLU.forward: "relu",
    activations.SiLUActivation.forward: "silu",
    activations.NewGELUActivation.forward: "gelu_tanh",
}


def is_bare(module: nn.Module) -> bool:
    """Whether calling the module runs its class's `forward` and no more. Backward hooks matter only to gradients."""
    own = module.__dict__
    return not (
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or "forward" in own
        or CALL in own
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
    )


def member(module: nn.Module, name: str) -> Any:
    """`module.name`, for a name that its class lacks. This is several times quicker than torch's lookup."""
    own = module.__dict__
    return own[name] if name in own else own["_modules"].get(name)


def matrix_of(weight: object, bias: torch.Tensor | None = None, transposed: bool = False) -> Matrix | None:
    """A quantized weight as a whole layer takes it, if its inputs run along the axis that `transposed` says."""
    if type(weight) is not QuantizedWeight or weight._transposed != transposed or tail_of(weight._description):
        return None
    memory = weight._memory
    if type(memory) is not torch.Tensor or memory.is_meta:
        return None
    if bias is not None and not (is_plain(bias) and bias.dtype in FLOAT_TYPES):
        return None
    return Matrix(memory, (weight._description, weight._activations, memory.get_device()), bias)


def linear_of(layer: Any) -> Matrix | None:
    """The weight and bias of an ordinary linear layer."""
    if type(layer) is not nn.Linear or nn.Linear.forward is not _LINEAR or not is_bare(layer):
        return None
    own = layer.__dict__
    parameters = own["_parameters"]
    if "weight" in own or "bias" in own or "bias" not in parameters:
        return None
    return matrix_of(parameters.get("weight"), parameters["bias"])


def gating_of(activation: Any) -> str | None:
    """The library's name for an activation, which is a module or a function."""
    if isinstance(activation, nn.Module):
        kind = type(activation)
        if not is_bare(activation) or kind.__call__ is not nn.Module.__call__:
            return None
        if kind.forward is _GELU:
            return _GELUS.get(str(activation.approximate))
        return gating_of(activation.act) if kind.forward in _DELEGATING else _FIXED.get(kind.forward)
    if type(activation) is partial and not activation.args:
        if activation.func is functional.gelu and list(activation.keywords) == ["approximate"]:
            return _GELUS.get(activation.keywords["approximate"])
        return None if activation.keywords else gating_of(activation.func)
    return next((name for function, name in _FUNCTIONS if activation is function), None)
