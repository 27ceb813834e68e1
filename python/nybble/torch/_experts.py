"""A layer of quantized experts, as one of the implementations that transformers can choose."""

from typing import Any

import torch
from transformers.integrations import moe
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from nybble.torch import _ops
from nybble.torch._adapted import AdaptedStack
from nybble.torch._parts import gating_of, matrix_of
from nybble.torch._weight import QuantizedWeight
from nybble.torch._whole import Mlp

IMPLEMENTATION = "nybble"
UNFUSED = ("gate_proj", "up_proj")
"""The parameters that replace `gate_up_proj` where its halves have different formats, or stay in a mapped file."""
_USUAL_GATE = getattr(moe, "_default_apply_gate", None)
"""Computes `act_fn(gate) * up` from their concatenation."""


def is_experts(module: Any) -> bool:
    """Whether the module is a layer of experts, as transformers' `use_experts_implementation` makes them."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed") and hasattr(module, "config")


def stack_names(module: Any) -> tuple[str, ...]:
    """The names of the parameters that hold the experts' weights. The last is the down projection."""
    if not module.has_gate:
        return "up_proj", "down_proj"
    return ("gate_up_proj", "down_proj") if hasattr(module, "gate_up_proj") else (*UNFUSED, "down_proj")


def fused(module: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """Joins the outputs of gate and up as the module's own gate expects them: one after the other, or interleaved."""
    return torch.stack((gate, up), -2 if module.is_concatenated else -1).flatten(-2)


def _halves(module: Any, values: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Takes apart what `fused` joins."""
    return values.chunk(2, -1) if module.is_concatenated else (values[..., ::2], values[..., 1::2])


def _as_one_operation(module: Any, x: torch.Tensor, ids: torch.Tensor, factors: torch.Tensor) -> torch.Tensor | None:
    """The layer's result, if it is a plain gated MLP and nothing needs its parts."""
    if _ops.needs_parts() or not all(map(_ops.is_plain, (x, ids, factors))):
        return None
    if not module.has_gate or module.has_bias or getattr(module, "has_post_expert_norm", False):
        return None
    if type(module)._apply_gate is not _USUAL_GATE or "_apply_gate" in vars(module):
        return None
    stacks = [matrix_of(getattr(module, name), transposed=module.is_transposed) for name in stack_names(module)]
    gating = gating_of(module.act_fn)
    if gating is None or not all(stacks):
        return None
    mlp = Mlp.of([stack for stack in stacks if stack], gating, rank=3)
    return None if mlp is None else mlp.routed(x, ids, factors)


def _forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """Sums each of M tokens' A experts: `hidden_states` is [M, K], and the others are [M, A]."""
    if (whole := _as_one_operation(module, hidden_states, top_k_index, top_k_weights)) is not None:
        return whole
    *ups, down = stack_names(module)
    if not any(isinstance(getattr(module, name), QuantizedWeight | AdaptedStack) for name in (*ups, down)):
        # A model has one implementation, and a filter may have left this layer as it was.
        result: torch.Tensor = ALL_EXPERTS_FUNCTIONS["grouped_mm"](module, hidden_states, top_k_index, top_k_weights)
        return result

    def bias_of(name: str) -> torch.Tensor | None:
        if not module.has_bias:
            return None
        if name not in ups or len(ups) == 1:
            return getattr(module, f"{name}_bias")  # type: ignore[no-any-return]
        return _halves(module, module.gate_up_proj_bias)[ups.index(name)].contiguous()

    def project(x: torch.Tensor, name: str) -> torch.Tensor:
        stack = getattr(module, name)
        weight = stack.base if isinstance(stack, AdaptedStack) else stack
        if not isinstance(weight, QuantizedWeight) or weight.transposed != module.is_transposed:
            raise TypeError(
                f"{name} is an ordinary tensor, or is not quantized along its inputs; "
                f"the {IMPLEMENTATION!r} experts need a QuantizedWeight for every stack of a layer, or for none"
            )
        y = _ops.expert_linear(x, weight._memory, weight._description, bias_of(name), weight.activations, top_k_index)
        return y if stack is weight else y + stack.change(x, top_k_index).to(y.dtype)

    parts = [project(hidden_states, name) for name in ups]
    up = (parts[0] if len(parts) == 1 else fused(module, *parts)).flatten(0, 1)  # The gate takes a row for each id.
    hidden = module._apply_gate(up) if module.has_gate else module.act_fn(up)
    outputs = project(hidden.unflatten(0, top_k_index.shape), down)
    if getattr(module, "has_post_expert_norm", False):
        ids = top_k_index.flatten()
        normed = module._apply_post_expert_norm(outputs.flatten(0, 1), ids.clamp(0, module.num_experts - 1))
        outputs = normed.masked_fill((ids == module.num_experts).unsqueeze(-1), 0).unflatten(0, top_k_index.shape)
    return (outputs * top_k_weights.unsqueeze(-1)).sum(dim=1).to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _forward)
