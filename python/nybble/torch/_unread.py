"""Stands in for a checkpoint's quantized matrix while transformers renames, splits, stacks and joins it.

So transformers' own loader, which knows every architecture, decides which rows make up each parameter. The codes are
read only afterwards.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from nybble._models.conversion.quantized.coded import Coded
from nybble._models.conversion.quantized.stored import QuantizedTensor

_aten = torch.ops.aten
_SAME = (_aten.detach.default, _aten.alias.default, _aten.clone.default, _aten._to_copy.default)
_VIEWS = (_aten.view.default, _aten._unsafe_view.default)
_AXIS_ARGUMENTS = {
    _aten.cat.default: 1,
    _aten.stack.default: 1,
    _aten.select.int: 1,
    _aten.slice.Tensor: 1,
    _aten.split.Tensor: 2,
    _aten.split_with_sizes.default: 2,
}
"""The operators that move things along one axis, each with the place of the argument that names it."""
_ROW_BITS = 32


@dataclass
class Matrices:
    """All the quantized matrices of a checkpoint, by number."""

    places: list[tuple[QuantizedTensor, int]] = field(default_factory=list)
    """Each one's tensor, and its index in that."""
    decoded: set[int] = field(default_factory=set)
    """Those of which floats have been made."""


class Unread(torch.Tensor):
    """Rows of quantized matrices, [..., K], or those with the last two axes swapped.

    Any operator that does more than move whole rows is given the decoded floats.
    """

    rows: torch.Tensor
    """[..., 1]: the number of each row's matrix, and below that in `_ROW_BITS` bits, the row's own."""
    depth: int
    transposed: bool
    matrices: Matrices

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(tensor: QuantizedTensor, transposed: bool, dtype: torch.dtype, matrices: Matrices) -> "Unread":
        *stack, outputs, depth = tensor.shape
        first = len(matrices.places)
        matrices.places += [(tensor, index) for index in range(stack[0] if stack else 1)]
        rows = (torch.arange(first, len(matrices.places)) << _ROW_BITS).unsqueeze(-1) + torch.arange(outputs)
        return _made(rows.view(*stack, outputs, 1), depth, transposed, dtype, matrices)

    def with_rows(self, rows: torch.Tensor, swapped: bool = False, dtype: torch.dtype | None = None) -> "Unread":
        return _made(rows, self.depth, self.transposed != swapped, dtype or self.dtype, self.matrices)

    def sources(self) -> set[int]:
        """The numbers of the matrices that its rows come from."""
        return set(np.unique(self.rows.numpy() >> _ROW_BITS).tolist())

    def runs(self, index: int | None = None) -> list[Coded]:
        """The rows of one matrix of a stack, or else all rows, as runs that each come from one stored matrix."""
        rows = (self.rows if index is None else self.rows[index]).flatten().numpy()
        found = []
        for run in np.split(rows, np.flatnonzero(np.diff(rows >> _ROW_BITS)) + 1):
            tensor, place = self.matrices.places[run[0] >> _ROW_BITS]
            whole, own = tensor.coded(place), run & ((1 << _ROW_BITS) - 1)
            found.append(whole if np.array_equal(own, np.arange(whole.shape[0])) else whole.take(own))
        return found

    def floats(self) -> torch.Tensor:
        self.matrices.decoded |= self.sources()
        parts = [torch.from_numpy(run.floats()).to(self.dtype) for run in self.runs()]
        values = torch.cat(parts).view(*self.rows.shape[:-1], self.depth)
        return values.mT.contiguous() if self.transposed else values

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Unread(shape={tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (moved := _moved(func, args, kwargs)) is not None:
            return moved
        args, kwargs = tree_map_only(Unread, Unread.floats, (args, kwargs))
        return func(*args, **kwargs)


def _made(rows: torch.Tensor, depth: int, transposed: bool, dtype: torch.dtype, matrices: Matrices) -> Unread:
    shape = (*rows.shape[:-2], depth, rows.shape[-2]) if transposed else (*rows.shape[:-1], depth)
    made = torch.Tensor._make_wrapper_subclass(Unread, shape, dtype=dtype, device=rows.device)
    made.rows, made.depth, made.transposed, made.matrices = rows, depth, transposed, matrices
    return made


def _moved(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The operator's result if it only moves whole rows, and otherwise None."""
    first, *others = tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
    if not all(isinstance(each, Unread) for each in tensors) or not isinstance(first, Unread):
        return None
    if func in _SAME:
        return first.with_rows(first.rows, dtype=kwargs.get("dtype"))
    last = first.ndim - 1
    if func is _aten.transpose.int and {axis % first.ndim for axis in args[1:]} == {last - 1, last}:
        return first.with_rows(first.rows, swapped=True)
    if first.transposed or any(each.transposed or each.depth != first.depth for each in others):  # type: ignore[attr-defined]
        return None
    if func in _VIEWS and len(args[1]) > 1 and args[1][-1] == first.depth:
        return first.with_rows(first.rows.reshape(*args[1][:-1], 1))
    if func is _aten.transpose.int:
        axes = args[1:]
    elif func in _AXIS_ARGUMENTS:
        axes = args[_AXIS_ARGUMENTS[func] :][:1] or [kwargs.get("dim", 0)]
    else:
        return None
    if not all(0 <= axis < last or axis < -1 for axis in axes):
        return None
    return tree_map_only(
        torch.Tensor, first.with_rows, func(*tree_map_only(Unread, lambda each: each.rows, args), **kwargs)
    )
