"""A stack of quantized experts with a LoRA adapter. PEFT adds the two as weights, so the sum is put off until use."""

from typing import Any, NoReturn

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from nybble.torch import _kernels
from nybble.torch._bands import Bands
from nybble.torch._refusal import refuse
from nybble.torch._weight import QuantizedWeight


class AdaptedStack(torch.Tensor):
    """Stands for `base + left @ right`, in nybble's implementation of experts and in a model's own products."""

    base: QuantizedWeight
    left: torch.Tensor
    right: torch.Tensor

    @staticmethod
    def __new__(cls: type["AdaptedStack"], base: QuantizedWeight, left: torch.Tensor, right: torch.Tensor) -> Any:
        stack = torch.Tensor._make_wrapper_subclass(cls, base.shape, dtype=base.dtype, device=base.device)
        stack.base, stack.left, stack.right = base, left, right
        return stack

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        match args:
            case (x, AdaptedStack() as stack) if func in (torch.bmm, torch.Tensor.bmm) and not kwargs:
                return stack._with_change(torch.bmm(x, stack.base), x)
            case (x, AdaptedStack() as expert, *bias) if func is functional.linear and not kwargs:
                return expert._transposed()._with_change(functional.linear(x, expert.base, *bias), x)
            case (AdaptedStack() as stack, 1 | -2, 2 | -1) if func is torch.Tensor.transpose and stack.ndim == 3:
                return stack._transposed()
            case (AdaptedStack() as stack, int() as index) if func is torch.Tensor.__getitem__ and stack.ndim == 3:
                return cls(*(part[index] for part in (stack.base, stack.left, stack.right)))  # type: ignore[arg-type]
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def _transposed(self) -> "AdaptedStack":
        return AdaptedStack(self.base.mT, self.right.mT, self.left.mT)  # type: ignore[arg-type, no-any-return]

    def _with_change(self, product: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        """Makes `x @ base` into `x @ self`."""
        return product + (x.to(self.left.dtype) @ self.left @ self.right).to(product.dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *given: object, **_: object) -> NoReturn:  # type: ignore[override]
        refuse(func, [stack.base for stack in tree_leaves(given) if isinstance(stack, cls)])

    def change(self, x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """What the adapter adds to the experts' `[M, A, N]`. `x` is `[M, K]` or `[M, A, K]`."""
        first, second = (self.left, self.right) if self.base.transposed else (self.right.mT, self.left.mT)
        rows = (x if x.ndim == 3 else x.unsqueeze(1)).expand(*ids.shape, -1)
        if _kernels.on_gpu(x):
            bands = Bands(ids.to(x.device), len(first))
            first, second = first.index_select(0, bands.matrices), second.index_select(0, bands.matrices)
            return bands.collect(bands.spread(rows).to(first.dtype) @ first @ second).to(x.dtype)
        result = x.new_zeros((*ids.shape, second.shape[-1]))
        for expert in set(ids.flatten().tolist()) - {len(first)}:
            chosen = ids == expert
            result[chosen] = (rows[chosen].to(first.dtype) @ first[expert] @ second[expert]).to(x.dtype)
        return result
