"""Linear layers whose quantized weights cannot be put back as transformers has them without rounding them again."""

from collections.abc import Sequence

import torch
from torch import nn


def _frozen_linear(weight: torch.Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


class ReorderedLinear(nn.Linear):
    """The weight's columns are in the file's order, since a block cannot be cut up. So the inputs are reordered.

    `columns` is part of the state, so that an ordinary layer's weight is not loaded in its place unnoticed.
    """

    columns: torch.Tensor

    def __init__(self, weight: torch.Tensor, columns: torch.Tensor) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.register_buffer("columns", columns)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input.index_select(-1, self.columns))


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
