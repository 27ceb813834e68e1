"""Replaces each `Unread` of a loaded model with a quantized weight, or with floats where its layer takes no other."""

from collections.abc import Sequence

import torch
from torch import nn

import nybble as nb
from nybble._dtypes import PLAIN_FORMATS
from nybble._models.conversion.quantized.coded import Coded, joined
from nybble.torch import _experts
from nybble.torch._coded import held
from nybble.torch._layers import Use, reason_to_leave, weights_of
from nybble.torch._placing import adjustments, apply
from nybble.torch._unread import Unread
from nybble.torch._weight import QuantizedWeight, frozen, wrap


def read_codes(model: nn.Module, activations: str) -> list[Unread]:
    """Gives the stand-ins whose codes were kept."""
    kept, changed = [], set()
    for uses in weights_of(model):
        if isinstance(unread := uses[0].weight, Unread):
            _set(uses, torch.empty(unread.shape, dtype=unread.dtype, device="meta"))  # An ordinary tensor is judged.
            if reason_to_leave(model, uses, None, loading=True) is None and _keep_codes(uses, unread, activations):
                kept.append(unread)
                changed |= {use.module for use in uses}
            else:
                _set(uses, unread.floats())
    for module in model.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if isinstance(tensor, Unread):
                tensor = tensor.floats()
                setattr(module, name, tensor if name in module._buffers else nn.Parameter(tensor))
        if module in changed and _experts.is_experts(module):
            _wrap_float_stacks(module)
    apply(adjustments(model, changed))
    return kept


def _set(uses: Sequence[Use], weight: torch.Tensor) -> None:
    parameter = frozen(weight) if isinstance(weight, QuantizedWeight) else nn.Parameter(weight)
    for use in uses:
        setattr(use.module, use.attribute, parameter)


def _keep_codes(uses: list[Use], unread: Unread, activations: str) -> bool:
    use = uses[0]

    def weight_of(rows: Unread) -> QuantizedWeight | None:
        matrices = _matrices(rows, use.is_stack, use.transposed)
        memory = matrices and held(matrices, use.is_stack, not all(each.is_table for each in uses))
        return wrap(memory, use.transposed, activations, unread.dtype) if memory else None

    if (whole := weight_of(unread)) is not None:
        _set(uses, whole)
        return True
    if use.attribute != "gate_up_proj" or not _experts.is_experts(use.module) or unread.transposed != use.transposed:
        return False
    # Gate and up differ, as in their activation order, so each is a stack of its own.
    if not (use.module.is_concatenated and len(uses) == 1):
        return False
    halves = [weight_of(unread.with_rows(rows)) for rows in unread.rows.chunk(2, 1)]
    if any(half is None for half in halves):
        return False
    del use.module.gate_up_proj
    for name, half in zip(_experts.UNFUSED, halves, strict=True):
        setattr(use.module, name, frozen(half))  # type: ignore[arg-type]
    return True


def _matrices(unread: Unread, is_stack: bool, transposed: bool) -> list[Coded] | None:
    """Each matrix with its inputs along its last axis, or None if the codes cannot be had that way."""
    found = []
    for index in range(len(unread) if is_stack else 1):
        matrix = joined(unread.runs(index if is_stack else None))
        if matrix is None or (unread.transposed != transposed and matrix.kind != "fp8"):
            return None
        found.append(matrix if unread.transposed == transposed else matrix.transposed())
    return found


def _wrap_float_stacks(module: nn.Module) -> None:
    """One implementation runs all of a layer's stacks, so one of floats joins the others with its values unchanged."""
    for name in _experts.stack_names(module):
        if not isinstance(stack := getattr(module, name), QuantizedWeight):
            format = next(key for key, each in PLAIN_FORMATS.items() if stack.dtype == getattr(torch, each))
            transposed = bool(module.is_transposed)
            floats = nb.quantize(stack.detach().mT if transposed else stack.detach(), format)
            setattr(module, name, frozen(QuantizedWeight(floats, transposed, dtype=stack.dtype)))
