"""A stand-in for a weight, which hands each product with it to a hook.

A hook on a module would miss the code that multiplies by a weight itself, as stacks of experts, state-space layers and
torch's own attention do. However that code spells a product, torch ends in one of a few operators, which come here.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch.utils._pytree import tree_map_only

_aten = torch.ops.aten


class Hook(Protocol):
    """W is [N, K], however the model keeps it. `index` picks a matrix of a stack, and is None outside one."""

    def multiply(self, index: int | None, x: torch.Tensor) -> torch.Tensor:
        """`x[M, K] @ W.T`."""

    def multiply_back(self, index: int | None, gradient: torch.Tensor) -> torch.Tensor:
        """`gradient[M, N] @ W`, which a backward pass asks for."""

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        """`W[ids]`."""

    def floats(self) -> torch.Tensor:
        """The whole weight, as [N, K] or [G, N, K], for any other use."""


@runtime_checkable
class FullHook(Protocol):
    """A hook that takes x in any float type, and also a run of rows, such as the Q of a joint Q, K and V."""

    def multiply_rows(self, index: int | None, rows: range, x: torch.Tensor) -> torch.Tensor:
        """`x[M, K] @ W[rows].T`."""


class _Whole(NamedTuple):
    hook: Hook
    shape: tuple[int, ...]
    transposed: bool


class HookedWeight(torch.Tensor):
    """It has no values. A view of it, such as one expert's matrix or a transpose, is hooked too."""

    _whole: _Whole
    _view: torch.Tensor
    """A tensor on the meta device with the same shape and strides, and the same offset into the whole weight."""

    @staticmethod
    def __new__(cls, whole: _Whole, view: torch.Tensor, device: torch.device) -> "HookedWeight":
        weight = torch.Tensor._make_wrapper_subclass(
            cls, view.shape, view.stride(), view.storage_offset(), dtype=view.dtype, device=device
        )
        weight._whole, weight._view = whole, view
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"HookedWeight(shape={tuple(self.shape)})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.embedding:  # Autograd lies below here, and so sees what the hook does.
            return args[1]._whole.hook.look_up(args[0])
        if torch.is_inference_mode_enabled():  # In it, torch would not break `linear` and the like into products.
            with torch.inference_mode(False), torch.no_grad():
                return cls.__torch_function__(func, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.is_view:
            weight, *rest = args
            views = func(weight._view, *rest, **kwargs)
            return tree_map_only(torch.Tensor, lambda view: cls(weight._whole, view, weight.device), views)
        if func is _aten._to_copy.default and (cast := _cast(args[0], **kwargs)) is not None:
            return cast
        if func is _aten.mv.default:
            return _product(args[0], _values(args[1])[:, None])[:, 0]
        if func is _aten.mm.default:
            return _product(*args)
        if func is _aten.addmm.default and not kwargs:
            return _product(*args[1:]).add_(args[0])
        if func is _aten.bmm.default:
            return _products(*args)
        args, kwargs = tree_map_only(cls, _values, (args, kwargs))
        return func(*args, **kwargs)


def hooked(
    hook: Hook, shape: Sequence[int], transposed: bool, device: torch.device, dtype: torch.dtype = torch.float32
) -> HookedWeight:
    """`shape` is the weight's as the model keeps it, which ends in [K, N] if it is `transposed`."""
    return HookedWeight(_Whole(hook, tuple(shape), transposed), torch.empty(shape, dtype=dtype, device="meta"), device)


def _cast(weight: HookedWeight, dtype: Any = None, device: Any = None, **_: object) -> HookedWeight | None:
    """A weight stays hooked in another float type, as under autocast, if its hook takes inputs of any."""
    if not (isinstance(weight._whole.hook, FullHook) and dtype and dtype.is_floating_point):
        return None
    view = torch.empty(weight._whole.shape, dtype=dtype, device="meta")
    view = view.as_strided(weight.shape, weight.stride(), weight.storage_offset())
    return HookedWeight(weight._whole, view, weight.device) if device in (None, weight.device) else None


def _products(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """torch repeats a weight to make a batch of products out of one whose input is not contiguous."""
    if isinstance(right, HookedWeight) and right.stride(0) == 0:
        return _product(left.flatten(0, 1), _matrix(right, 0)).view(*left.shape[:2], -1)
    return torch.stack([_product(_matrix(left, index), _matrix(right, index)) for index in range(len(left))])


def _matrix(stack: torch.Tensor, index: int) -> torch.Tensor:
    if isinstance(stack, HookedWeight):
        return HookedWeight(stack._whole, stack._view[index], stack.device)
    return stack[index]


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if isinstance(right, HookedWeight):
        return _times(_values(left), right)
    assert isinstance(left, HookedWeight)
    return _times(right.T, HookedWeight(left._whole, left._view.T, left.device)).T.contiguous()


def _times(x: torch.Tensor, weight: HookedWeight) -> torch.Tensor:
    """`x @ weight`. The hook gets it if the weight is one whole matrix, either way round."""
    hook, (*stack, rows, columns), transposed = weight._whole
    index, rest = divmod(int(weight.storage_offset()), rows * columns)
    as_kept = weight.shape == (rows, columns) and weight.stride() == (columns, 1)
    if rest or not (as_kept or (weight.shape == (columns, rows) and weight.stride() == (1, columns))):
        first, count = rest // columns, weight.shape[1]
        are_rows = not transposed and len(weight) == columns and weight.stride() == (1, columns) and not rest % columns
        if are_rows and first + count <= rows and isinstance(hook, FullHook):
            return hook.multiply_rows(index if stack else None, range(first, first + count), x)
        return x @ _values(weight)
    return (hook.multiply if as_kept == transposed else hook.multiply_back)(index if stack else None, x)


def _values(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, HookedWeight):
        return tensor
    floats = tensor._whole.hook.floats()
    floats = (floats.mT if tensor._whole.transposed else floats).contiguous().to(tensor.dtype)
    return floats.as_strided(tensor.shape, tensor.stride(), floats.storage_offset() + tensor.storage_offset())
