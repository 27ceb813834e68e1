"""A weight's tail: the numbers that follow its nybble tensor [..., N, K] in its memory, and complete its values.

| Key in the description | Tail | The weight is |
|---|---|---|
| "scaled": true | f32 [..., N] | each row times its scale |
| "scaled": [R, C] | f32 [..., R, C] | each cell of an even grid of R by C times its scale, as in block FP8 |
| "reordered": true | int32 [..., K] | the tensor with column i moved to column tail[i], as in GPTQ's activation order |

A tail's type and rank say which of these it is, so code that only moves one need not know.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch

KEYS = ("scaled", "reordered")
MEANINGS = {"rows": "scales for its rows", "grid": "scales that differ along its rows", "order": "reordered columns"}


class Form(NamedTuple):
    kind: Literal["rows", "grid", "order"]
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


def is_order(tail: torch.Tensor) -> bool:
    return tail.dtype is torch.int32


def keys_for(tail: torch.Tensor | None, shape: tuple[int, ...]) -> dict[str, object]:
    """What a description says of this tail, behind a tensor of this shape."""
    if tail is None:
        return {}
    if is_order(tail):
        return {"reordered": True}
    return {"scaled": list(tail.shape[-2:]) if tail.ndim == len(shape) else True}


def form_of(fields: Mapping[str, Any], shape: tuple[int, ...]) -> Form | None:
    """The tail that a description's fields call for, behind a tensor of this shape."""
    match {key: fields[key] for key in KEYS if key in fields}:
        case {"scaled": True, **others} if not others:
            return Form("rows", torch.float32, shape[:-1])
        case {"reordered": True, **others} if not others:
            return Form("order", torch.int32, (*shape[:-2], *shape[-1:]))
        case {"scaled": [int(), int()] as grid, **others} if not others and _divides(grid, shape[-2:]):
            return Form("grid", torch.float32, (*shape[:-2], *grid))
        case keys if keys:
            raise ValueError(
                "expected at most one of scaled, as true or a grid that divides it, and reordered, as true"
            )
    return None


def _divides(grid: list[int], sizes: tuple[int, ...]) -> bool:
    return all(count > 0 and size % count == 0 for count, size in zip(grid, sizes, strict=True))


def finished(values: torch.Tensor, tail: torch.Tensor, rows: torch.Tensor, outputs: int) -> torch.Tensor:
    """The weight's values, from the tensor's own in f32, which it may overwrite.

    `values` has these `rows` of a matrix that has `outputs` of them, or of each matrix of a stack.
    """
    if is_order(tail):
        return torch.zeros_like(values).scatter_(-1, tail.long().unsqueeze(-2).expand_as(values), values)
    grid = tail if tail.ndim == values.ndim else tail.unsqueeze(-1)
    scales = grid.index_select(-2, rows // (outputs // grid.shape[-2]))
    cells = values.view(*scales.shape, values.shape[-1] // grid.shape[-1])
    return cells.mul_(scales.unsqueeze(-1)).flatten(-2)
