"""What torch's functions and operators do with a quantized weight."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch.nn import functional

import nybble as nb
from nybble._models.conversion.scales import quantize_scaled
from nybble.torch import _memory, _ops
from nybble.torch._adapted import AdaptedStack
from nybble.torch._rows import read_only
from nybble.torch._weight import FUNCTIONS, OPERATORS, Handler, QuantizedWeight, refuse, wrap

_aten = torch.ops.aten
_PROPERTIES = vars(torch._C.TensorBase)
_Handler = TypeVar("_Handler", bound=Handler)


def _handles(*keys: object) -> Callable[[_Handler], _Handler]:
    def register(handler: _Handler) -> _Handler:
        for key in keys:
            (OPERATORS if isinstance(key, torch._ops.OpOverload) else FUNCTIONS)[key] = handler
        return handler

    return register


# Products and lookups


def _product(x: torch.Tensor, weight: object, bias: torch.Tensor | None, transposed: bool) -> torch.Tensor:
    """Computes `x @ weight + bias`, or `x @ weight.T + bias` if `transposed`."""
    if not isinstance(weight, QuantizedWeight) or isinstance(x, QuantizedWeight) or isinstance(bias, QuantizedWeight):
        refuse("a product in this orientation")
    if len(_memory.shape_of(weight._description)) != 2:
        _refuse_stack()
    if weight._transposed != transposed:
        return _ops.linear(x, weight._memory, weight._description, bias, weight._activations)
    result = _ops.linear_backward(x, weight._memory, weight._description)
    return result if bias is None else result + bias.to(result.dtype)


def _refuse_stack() -> NoReturn:
    raise TypeError(
        'quantized experts run only after model.set_experts_implementation("nybble"); dequantize() gives a float copy'
    )


@_handles(functional.linear)
def _linear(input: torch.Tensor, weight: object, bias: torch.Tensor | None = None) -> torch.Tensor:
    return _product(input, weight, bias, True)


@_handles(torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__, _aten.mm.default)
def _matmul(input: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if isinstance(other, QuantizedWeight):
        return _product(input, other, None, False)
    return _product(other, input, None, True) if other.ndim == 1 else _product(other.mT, input, None, True).mT


@_handles(torch.addmm, _aten.addmm.default)
def _addmm(input: torch.Tensor, mat1: torch.Tensor, mat2: Any, *, beta: float = 1, alpha: float = 1) -> torch.Tensor:
    """As in GPT-2's Conv1D, `input` is usually the bias."""
    if beta != 1 or alpha != 1:
        refuse("addmm with beta or alpha")
    if isinstance(mat2, QuantizedWeight) and input.shape == mat2.shape[1:]:
        return _product(mat1, mat2, input, False)
    product = _matmul(mat1, mat2)
    return product + input.to(product.dtype)


@_handles(torch.baddbmm)
def _adapt(stack: torch.Tensor, left: torch.Tensor, right: torch.Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    """PEFT puts a LoRA adapter on experts with this call, so the sum is kept unevaluated."""
    if not isinstance(stack, QuantizedWeight) or beta != 1 or stack.shape != (*left.shape[:2], right.shape[-1]):
        refuse("baddbmm")
    return AdaptedStack(stack, left * alpha, right)


@_handles(functional.multi_head_attention_forward)
def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any, **options: Any) -> Any:
    """Makes the inputs contiguous, since for other strides torch would ask for a batch of copies of the weight."""
    inputs = {id(tensor): tensor.contiguous() for tensor in (query, key, value)}
    query, key, value = inputs[id(query)], inputs[id(key)], inputs[id(value)]  # Identical inputs stay identical.
    with torch._C.DisableTorchFunctionSubclass():
        return functional.multi_head_attention_forward(query, key, value, *rest, **options)


@_handles(_aten.embedding.default)
def _look_up(table: object, ids: torch.Tensor, *_: Any) -> torch.Tensor:
    if not isinstance(table, QuantizedWeight) or table.transposed:
        refuse("a lookup in a transposed table")
    if len(_memory.shape_of(table._description)) != 2:
        _refuse_stack()
    return _ops.embedding(ids, table._memory, table._description, table.dtype)


@_handles(functional.embedding)
def _embedding(
    input: torch.Tensor, weight: object, padding_idx: object = None, max_norm: object = None, *_: Any, **__: Any
) -> torch.Tensor:
    """Apart from `max_norm`, the options affect only gradients."""
    return _look_up(weight, input) if max_norm is None else refuse("embedding with max_norm")


@_handles(torch.Tensor.__getitem__)
def _index(table: QuantizedWeight, key: Any) -> torch.Tensor:
    """Models index or slice a table of positions. A slice of a packed weight, or of a whole table, would expand it."""
    rows, *rest = parts = key if isinstance(key, tuple) and key else (key,)
    is_part = isinstance(rows, slice) and rows != slice(None) and not _memory.is_packed(table._description)
    picks_rows = is_part or isinstance(rows, torch.Tensor | list | int)
    picks_columns = len(rest) <= 1 and all(isinstance(columns, int | slice) for columns in rest)
    if not (picks_rows and picks_columns) or any(_only_resembles_ids(part) for part in parts):
        refuse("this kind of indexing")
    ids = torch.arange(len(table), device=table.device)[key[:1] if isinstance(key, tuple) else key]
    values = _look_up(table, ids)[(..., *rest)]
    # Of a float table too, a list or a tensor of ids gives a copy, which is the caller's to change.
    return read_only(values) if isinstance(rows, slice) or ids.ndim == 0 else values


def _only_resembles_ids(index: object) -> bool:
    """Whether torch would not take this index as ids: a lone bool adds an axis, and a list with a slice is a tuple."""
    if isinstance(index, torch.Tensor):
        return index.ndim == 0 and index.dtype in (torch.bool, torch.uint8)
    if isinstance(index, list):
        return any(item is None or item is ... or isinstance(item, slice) for item in index)
    return isinstance(index, bool)


# Views, copies and casts


@_handles(_aten.detach.default, _aten.alias.default)
def _view(weight: QuantizedWeight, swapped: bool = False) -> QuantizedWeight:
    with torch.inference_mode(weight.is_inference()):  # torch demands that a view be of its base's kind.
        return wrap(
            (weight._memory, weight._description), weight.transposed != swapped, weight.activations, weight.dtype
        )


@_handles(_aten.t.default)
def _t(weight: QuantizedWeight) -> QuantizedWeight:
    return _view(weight, True) if weight.ndim == 2 else _refuse_stack()


@_handles(_aten.transpose.int)
def _transpose(weight: QuantizedWeight, first: int, second: int) -> Any:
    return _view(weight) if first % weight.ndim == second % weight.ndim else _t(weight)


@_handles(_aten.permute.default)
def _permute(weight: QuantizedWeight, axes: Sequence[int]) -> Any:
    return _view(weight) if [axis % weight.ndim for axis in axes] == list(range(weight.ndim)) else _t(weight)


@_handles(_aten.clone.default, _aten._to_copy.default)
def _copy(
    weight: QuantizedWeight, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: object
) -> QuantizedWeight:
    held = _memory.copy(weight._memory, weight._description, device or weight.device)
    return wrap(held, weight.transposed, weight.activations, dtype or weight.dtype)


@_handles(_aten.copy_.default)
def _copy_into(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    """This serves `load_state_dict`. A quantized source's bytes are copied as they are, and floats are quantized."""
    if not isinstance(target, QuantizedWeight):
        raise TypeError(
            "copying a quantized weight into a float tensor would expand it; quantize_ the model before loading it, "
            "load it with assign=True, or call dequantize()"
        )
    if source.shape != target.shape:
        raise ValueError(f"a tensor of shape {list(source.shape)} cannot be copied into {target}")
    if target.is_meta:
        return target
    _memory.make_writable(target._memory)
    if _memory.tail_of(target._description) and _are_alike(source, target):
        target._memory.copy_(source._memory)  # type: ignore[attr-defined]
        return target
    room, scales = target.quantized, target.scales
    if not isinstance(source, QuantizedWeight):
        warnings.warn(
            "floats that are loaded into a quantized model are quantized with no care for outlier channels; "
            "for the best result, load them first and then call quantize_",
            stacklevel=1,
        )
        values = (source.mT if target.transposed else source).cpu()
        quantize = partial(nb.quantize, format=room.format, method="best", **room._options())
        result = quantize_scaled(values, room.format, quantize, may_scale=scales is not None)
        stored, given = result.stored, None if result.scale is None else torch.from_numpy(result.scale)
    elif (source.format, source.transposed) == (target.format, target.transposed):
        stored, given = source.quantized, source.scales
    else:
        raise TypeError(f"{source} cannot be copied into {target} without loss; expected one format and orientation")
    if scales is None and given is not None:
        raise TypeError(f"{source} has scales, for which {target} has no room; load it with assign=True")
    room.copy_from(stored)
    if scales is not None:
        scales.copy_(torch.ones(()) if given is None else given)
    torch.autograd.graph.increment_version(target._memory)
    return target


def _are_alike(source: torch.Tensor, target: QuantizedWeight) -> bool:
    """Whether the bytes of one, as they are, mean the same in the other."""
    return isinstance(source, QuantizedWeight) and all(
        getattr(source, name) == getattr(target, name) for name in ("_description", "transposed", "device")
    )


@_handles(_aten.equal.default)
def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not (isinstance(first, QuantizedWeight) and isinstance(second, QuantizedWeight)):
        refuse("comparing with a float tensor")
    return torch.equal(first.dequantize(), second.dequantize())


@_handles(_PROPERTIES["data"].__set__)
def _set_data(weight: torch.Tensor, data: torch.Tensor) -> None:
    """Handles `weight.data = data`, for which torch itself would replace only the shape and dtype."""
    if not (isinstance(weight, QuantizedWeight) and isinstance(data, QuantizedWeight)):
        refuse("assigning .data between quantized and float tensors (replace the parameter instead)")
    with torch._C.DisableTorchFunctionSubclass():
        weight.data = data
    weight._memory, weight._description = data._memory, data._description
    weight._transposed, weight._activations = data.transposed, data.activations


@_handles(torch.Tensor.share_memory_)
def _share_memory(weight: QuantizedWeight) -> QuantizedWeight:
    """Shares a copy of the bytes, since torch would free them under any `weight.quantized` that is still in use."""
    if not weight._memory.is_shared():  # type: ignore[no-untyped-call]
        weight._memory.data = weight._memory.clone().share_memory_()  # type: ignore[no-untyped-call]
    return weight


@_handles(torch.Tensor.requires_grad_, _PROPERTIES["requires_grad"].__set__)
def _stay_frozen(weight: QuantizedWeight, requires_grad: bool = True) -> QuantizedWeight:
    """Ignores the request. Only a parameter warns, since `load_state_dict(assign=True)` asks this of plain weights."""
    if requires_grad and isinstance(weight, torch.nn.Parameter):
        warnings.warn(
            "a quantized weight stays frozen; to train its layer, leave that out with quantize_'s filter", stacklevel=1
        )
    return weight


@_handles(
    torch.Tensor.storage, torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__, torch.Tensor.__dlpack__
)
def _export(*_: Any, **__: Any) -> NoReturn:
    """Refuses to export, since torch would hand out the address of floats that do not exist."""
    raise TypeError(
        "a quantized weight has no floats to save or export; save its model with torch.save or, after quantize_, with "
        "save_pretrained, or a PEFT adapter with save_embedding_layers=False, or call dequantize() for a float copy"
    )


def _arithmetic(*_: object) -> NoReturn:
    refuse("arithmetic, as in merging an adapter,")


# torch's own operators would swallow the refusal, and leave Python to say "unsupported operand types".
for _name in ("add", "sub", "mul", "truediv"):
    for _side in ("", "r", "i"):
        setattr(QuantizedWeight, f"__{_side}{_name}__", _arithmetic)
