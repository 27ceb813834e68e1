"""A layer of quantized experts, as one of the implementations that transformers can choose."""

from typing import Any

import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from nybble.torch import _kernels
from nybble.torch._weight import QuantizedWeight, refuse_gradients

IMPLEMENTATION = "nybble"
UNFUSED = ("gate_proj", "up_proj")
"""The parameters that replace `gate_up_proj` where its halves have different formats."""


def _forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """Sums each of M tokens' A experts: `hidden_states` is [M, K], and the others are [M, A]."""
    if module.has_bias or module.is_transposed or not module.has_gate or getattr(module, "has_post_expert_norm", False):
        raise TypeError(
            f"the {IMPLEMENTATION!r} implementation cannot run {type(module).__name__}; "
            "expected gated experts with [G, N, K] weights, and no biases or norms"
        )
    refuse_gradients(hidden_states)
    # An id one past the last means no expert. The kernel gives zeros for it, but would for any other bad id too.
    invalid = (top_k_index < 0) | (top_k_index > module.num_experts)
    if invalid.any():
        raise IndexError(
            f"an expert id is {int(top_k_index[invalid][0])}; "
            f"expected 0 to {module.num_experts - 1}, or {module.num_experts} for none"
        )

    def project(x: torch.Tensor, name: str) -> torch.Tensor:
        weight = getattr(module, name)
        if not isinstance(weight, QuantizedWeight):
            raise TypeError(f"{name} is an ordinary tensor; the {IMPLEMENTATION!r} experts need a QuantizedWeight")
        return _kernels.experts(x, weight.quantized, top_k_index, None, weight.activations, "zero")

    if hasattr(module, "gate_up_proj"):
        gate_up = project(hidden_states, "gate_up_proj")
    else:
        gate_up = torch.cat([project(hidden_states, name) for name in UNFUSED], dim=-1)
    outputs = project(module._apply_gate(gate_up), "down_proj")
    return (outputs * top_k_weights.unsqueeze(-1)).sum(dim=1).to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _forward)
