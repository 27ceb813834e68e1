"""A linear layer whose quantized weights cannot be joined as transformers has them without rounding them again."""

from collections.abc import Sequence

import torch
from torch import nn


def _frozen_linear(weight: torch.Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


class JoinedLinear(nn.Module):
    """One layer of transformers that a file has as several matrices, in different formats.

    `order` says where each of the layer's outputs is among theirs.
    """

    order: torch.Tensor

    def __init__(self, weights: Sequence[torch.Tensor], order: torch.Tensor) -> None:
        super().__init__()
        self.parts = nn.ModuleList(map(_frozen_linear, weights))
        self.register_buffer("order", order)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([part(x) for part in self.parts], -1).index_select(-1, self.order)
