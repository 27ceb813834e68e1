"""What torch's functions and operators do with a quantized weight."""

import warnings
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NoReturn, TypeVar

import torch
from torch.nn import functional

from nybble.torch import _memory, _ops, _writes
from nybble.torch._adapted import AdaptedStack
from nybble.torch._refusal import refuse
from nybble.torch._rows import read_only
from nybble.torch._splitting import as_stack, first_axis, joined, part_of
from nybble.torch._weight import FUNCTIONS, OPERATORS, Handler, QuantizedWeight, wrap

_aten = torch.ops.aten
_PROPERTIES = vars(torch._C.TensorBase)
_Handler = TypeVar("_Handler", bound=Handler)
_JOINED = "_nybble_joined"
"""The attribute that marks the memory of a result of `torch.cat`."""
_SWAPPED = "_nybble_swapped"
"""The attribute that is true of a view that, as floats, would not be contiguous."""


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
        refuse("a product in this orientation", x, weight, bias)
    if len(_memory.shape_of(weight._description)) != 2:
        _refuse_stack(weight)
    if weight._transposed != transposed:
        return _ops.linear(x, weight._memory, weight._description, bias, weight._activations)
    result = _ops.linear_backward(x, weight._memory, weight._description)
    return result if bias is None else result + bias.to(result.dtype)


def _refuse_stack(stack: QuantizedWeight) -> NoReturn:
    way_out = 'experts run only after model.set_experts_implementation("nybble"), and dequantize() gives a float copy'
    refuse("this use of a stack", stack, way_out=way_out)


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
        refuse("addmm with beta or alpha", input, mat1, mat2)
    if isinstance(mat2, QuantizedWeight) and input.shape == mat2.shape[1:]:
        return _product(mat1, mat2, input, False)
    product = _matmul(mat1, mat2)
    return product + input.to(product.dtype)


@_handles(torch.bmm, torch.Tensor.bmm)
def _bmm(input: torch.Tensor, mat2: torch.Tensor) -> torch.Tensor:
    """Llama 4 gives each expert every token, as zeros if it is not routed there. Such rows are skipped."""
    if isinstance(input, QuantizedWeight) or not (isinstance(mat2, QuantizedWeight) and mat2.transposed):
        refuse("a batched product in this orientation", input, mat2)
    if input.ndim != 3 or mat2.ndim != 3 or len(input) != len(mat2):
        raise ValueError(f"the input has shape {list(input.shape)}; {mat2} takes a matrix for each of its own")
    ids = torch.arange(len(mat2), device=input.device).unsqueeze(1).expand(input.shape[:2])
    if not (input.requires_grad and torch.is_grad_enabled()):  # Even a row of zeros has a gradient.
        ids = ids.masked_fill(~input.any(-1), len(mat2))
    rows, ids = input.flatten(0, 1), ids.reshape(-1, 1)
    result = _ops.expert_linear(rows, mat2._memory, mat2._description, None, mat2._activations, ids)
    return result.view(*input.shape[:2], mat2.shape[-1])


@_handles(_aten._grouped_mm.default)
def _grouped_mm(*operands: object, **_: object) -> NoReturn:
    """transformers' default implementation of experts ends here."""
    _refuse_stack(next(operand for operand in operands if isinstance(operand, QuantizedWeight)))


@_handles(torch.baddbmm)
def _adapt(stack: torch.Tensor, left: torch.Tensor, right: torch.Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    """PEFT puts a LoRA adapter on experts with this call, so the sum is kept unevaluated."""
    if not isinstance(stack, QuantizedWeight) or beta != 1 or stack.shape != (*left.shape[:2], right.shape[-1]):
        refuse("baddbmm", stack, left, right)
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
        refuse("a lookup in a transposed table", table, ids)
    if len(_memory.shape_of(table._description)) != 2:
        _refuse_stack(table)
    return _ops.embedding(ids, table._memory, table._description, table.dtype)


@_handles(functional.embedding)
def _embedding(
    input: torch.Tensor, weight: object, padding_idx: object = None, max_norm: object = None, *_: Any, **__: Any
) -> torch.Tensor:
    """Apart from `max_norm`, the options affect only gradients."""
    return _look_up(weight, input) if max_norm is None else refuse("embedding with max_norm", weight)


@_handles(torch.Tensor.__getitem__)
def _index(table: QuantizedWeight, key: Any) -> torch.Tensor:
    """Models index or slice a table of positions, and get floats. Slices of any other weight stay quantized."""
    rows, *rest = parts = key if isinstance(key, tuple) and key else (key,)
    is_table = table.ndim == 2 and not table.transposed and not _memory.is_packed(table._description)
    slices_table = is_table and isinstance(rows, slice) and rows != slice(None)
    if table.ndim == 3 and not rest and _is_one_id(rows):
        return table.select(0, int(rows))
    if not slices_table and all(isinstance(part, slice) for part in parts):
        with torch._C.DisableTorchFunctionSubclass():
            return table[key]
    values = _look_up(table, ids := _ids_of_rows(table, key, slices_table))[(..., *rest)]
    # Of a float table too, a list or a tensor of ids gives a copy, which is the caller's to change.
    return read_only(values) if isinstance(rows, slice) or ids.ndim == 0 else values


def _ids_of_rows(table: QuantizedWeight, key: Any, may_slice: bool) -> torch.Tensor:
    """The rows that an index picks. After them it may pick columns, by an integer or a slice."""
    rows, *rest = parts = key if isinstance(key, tuple) and key else (key,)
    picks_rows = isinstance(rows, torch.Tensor | list | int) or (may_slice and isinstance(rows, slice))
    picks_columns = len(rest) <= 1 and all(isinstance(columns, int | slice) for columns in rest)
    if not (picks_rows and picks_columns) or any(_only_resembles_ids(part) for part in parts):
        refuse("this kind of indexing", table)
    return torch.arange(len(table), device=table.device)[key[:1] if isinstance(key, tuple) else key]


def _is_one_id(index: object) -> bool:
    is_single = isinstance(index, int) or (isinstance(index, torch.Tensor) and index.ndim == 0)
    return is_single and not _only_resembles_ids(index)


def _only_resembles_ids(index: object) -> bool:
    """Whether torch would not take this index as ids: a lone bool adds an axis, and a list with a slice is a tuple."""
    if isinstance(index, torch.Tensor):
        return index.ndim == 0 and index.dtype in (torch.bool, torch.uint8)
    if isinstance(index, list):
        return any(item is None or item is ... or isinstance(item, slice) for item in index)
    return isinstance(index, bool)


# Splitting and joining


@_handles(_aten.slice.Tensor)
def _slice(
    weight: QuantizedWeight, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> QuantizedWeight:
    picked = range(weight.shape[dim])[start:end:step]
    if len(picked) == weight.shape[dim]:
        return _view(weight)
    if dim % weight.ndim != first_axis(weight) or step != 1 or not picked:
        refuse("a slice that is not a run of whole rows or experts", weight)
    return part_of(weight, picked.start, len(picked))


@_handles(_aten.split_with_sizes.default)
def _split_with_sizes(weight: QuantizedWeight, sizes: Sequence[int], dim: int = 0) -> list[QuantizedWeight]:
    if sum(sizes) != weight.shape[dim] or min(sizes) < 0:
        raise ValueError(f"{weight} cannot be split along axis {dim} into {list(sizes)}")
    return [_slice(weight, dim, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


@_handles(_aten.split.Tensor)
def _split(weight: QuantizedWeight, size: int, dim: int = 0) -> list[QuantizedWeight]:
    if size <= 0:
        raise ValueError(f"{weight} cannot be split into parts of {size}")
    return [_slice(weight, dim, start, start + size) for start in range(0, weight.shape[dim], size)]


@_handles(_aten.select.int)
def _select(stack: QuantizedWeight, dim: int, index: int) -> QuantizedWeight:
    if stack.ndim != 3 or dim % 3:
        refuse("selecting anything but an expert", stack)
    if not -len(stack) <= index < len(stack):
        raise IndexError(f"index {index} is out of range for {stack}")
    return part_of(stack, index % len(stack), None)


@_handles(_aten.view.default)
def _reshape(weight: QuantizedWeight, size: Sequence[int]) -> QuantizedWeight:
    """Some models keep their experts, or the groups of a projection, as one tall matrix."""
    shape = torch.empty(weight.shape, device="meta").view(size).shape
    if shape == weight.shape:
        return _view(weight)
    if weight.transposed or (weight.ndim, len(shape)) != (2, 3) or shape[-1] != weight.shape[-1]:
        refuse(f"reshaping to {list(shape)}", weight)
    return as_stack(weight, shape[0])


@_handles(_aten.cat.default)
def _cat(weights: Sequence[Any], dim: int = 0) -> QuantizedWeight:
    if not all(isinstance(weight, QuantizedWeight) for weight in weights):
        refuse("joining with floats", weights)
    if dim not in (first_axis(weights[0]), first_axis(weights[0]) - weights[0].ndim):
        refuse("joining anything but whole rows or experts", weights)
    result = joined(weights)
    setattr(result._memory, _JOINED, True)
    return result


# Views, copies and casts


@_handles(_aten.detach.default, _aten.alias.default)
def _view(weight: QuantizedWeight, swapped: bool = False) -> QuantizedWeight:
    with torch.inference_mode(weight.is_inference()):  # torch demands that a view be of its base's kind.
        view = wrap(
            (weight._memory, weight._description), weight.transposed != swapped, weight.activations, weight.dtype
        )
    setattr(view, _SWAPPED, getattr(weight, _SWAPPED, False) != swapped)
    return view


@_handles(torch.Tensor.contiguous)
def _contiguous(weight: QuantizedWeight, **_: object) -> torch.Tensor:
    """Of a transpose, floats give a copy, so a write to the result must not reach the weight."""
    return weight.clone() if getattr(weight, _SWAPPED, False) else weight


@_handles(_aten.t.default)
def _t(weight: QuantizedWeight) -> QuantizedWeight:
    return _view(weight, True) if weight.ndim == 2 else _refuse_stack(weight)


@_handles(_aten.transpose.int)
def _transpose(weight: QuantizedWeight, first: int, second: int) -> QuantizedWeight:
    axes = list(range(weight.ndim))
    axes[first], axes[second] = axes[second], axes[first]
    return _permute(weight, axes)


@_handles(_aten.permute.default)
def _permute(weight: QuantizedWeight, axes: Sequence[int]) -> QuantizedWeight:
    order = [axis % weight.ndim for axis in axes]
    if sorted(order) != list(range(weight.ndim)) or any(order[:-2]):
        refuse(f"ordering the axes as {list(axes)}", weight)
    return _view(weight, order[-1] < order[-2])


@_handles(_aten.clone.default, _aten._to_copy.default)
def _copy(
    weight: QuantizedWeight, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: object
) -> QuantizedWeight:
    held = _memory.copy(weight._memory, weight._description, device or weight.device)
    return wrap(held, weight.transposed, weight.activations, dtype or weight.dtype)


@_handles(_aten.equal.default)
def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not (isinstance(first, QuantizedWeight) and isinstance(second, QuantizedWeight)):
        refuse("comparing with a float tensor", first, second)
    return torch.equal(first.dequantize(), second.dequantize())


@_handles(torch.isfinite, torch.Tensor.isfinite)
def _isfinite(input: QuantizedWeight) -> torch.Tensor:
    """PEFT's safe merge asks this."""
    return input.dequantize().isfinite()


# Writes


@_handles(_aten.copy_.default)
def _copy_into(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    """This serves `load_state_dict`."""
    if not isinstance(target, QuantizedWeight):
        raise TypeError(
            "copying a quantized weight into a float tensor would expand it; quantize_ the model before loading it, "
            "load it with assign=True, or call dequantize()"
        )
    _writes.copy_into(target, source)
    return target


@_handles(torch.Tensor.copy_)
def _fill(target: torch.Tensor, other: Any, non_blocking: bool = False) -> torch.Tensor:
    """Code that fuses layers makes a new one of floats, and copies the joined weights into it."""
    is_joined = isinstance(other, QuantizedWeight) and hasattr(other._memory, _JOINED)
    if is_joined and type(target) is torch.nn.Parameter:
        _writes.become(target, other)
        return target
    with torch._C.DisableTorchFunctionSubclass():
        return target.copy_(other, non_blocking)


@_handles(torch.Tensor.__setitem__)
def _assign(table: torch.Tensor, key: Any, value: Any) -> None:
    """Only the rows that are assigned to are quantized again. Whole quantized rows are copied as they are."""
    if not isinstance(table, QuantizedWeight):
        refuse("assignment to a float tensor", value)
    if table.ndim != 2 or table.transposed:
        refuse("assignment to a part of a stack or a transposed matrix", table)
    key = slice(None) if key is ... else key
    ids, columns = _ids_of_rows(table, key, True), key[1:] if isinstance(key, tuple) else ()
    distinct, places = torch.unique(ids, return_inverse=True)
    if isinstance(value, QuantizedWeight):
        if value.shape != (len(distinct), table.shape[1]) or columns not in ((), (slice(None),)) or ids.ndim != 1:
            refuse("assigning quantized values to anything but as many whole rows", table)
        _writes.put_rows(table, ids, value)
    elif len(distinct):
        rows = _ops.embedding(distinct, table._memory, table._description, torch.float32)
        rows[(places, *columns)] = torch.as_tensor(value, dtype=rows.dtype, device=rows.device).detach()
        _writes.put_rows(table, distinct, _writes.quantized_like(table, rows))


def _in_place(operation: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Handler:
    """PEFT and diffusers merge an adapter with `weight.data += change`."""

    def update(weight: torch.Tensor, other: Any, *, alpha: float = 1) -> torch.Tensor:
        if not isinstance(weight, QuantizedWeight):
            _arithmetic(other)
        _writes.update(weight, operation, other if alpha == 1 else alpha * other)
        return weight

    return update


@_handles(_PROPERTIES["data"].__set__)
def _set_data(weight: torch.Tensor, data: torch.Tensor) -> None:
    """Handles `weight.data = data`, for which torch itself would replace only the shape and dtype."""
    if not (isinstance(weight, QuantizedWeight) and isinstance(data, QuantizedWeight)):
        refuse(
            "assigning .data between quantized and float tensors",
            weight,
            data,
            way_out="replace the parameter instead, or copy_ into it",
        )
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
        "a quantized weight has no floats to save or export; save its model with torch.save or "
        "save_pretrained, or a PEFT adapter with save_embedding_layers=False, or call dequantize() for a float copy"
    )


def _arithmetic(*operands: object) -> NoReturn:
    refuse("arithmetic that gives a new tensor", operands)


# torch's own operators would swallow a refusal, and leave Python to say "unsupported operand types".
_OPERATIONS: dict[str, Handler] = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "truediv": torch.div}
for _name, _operation in _OPERATIONS.items():
    FUNCTIONS[getattr(torch.Tensor, f"{_operation.__name__}_")] = _in_place(_operation)
    setattr(QuantizedWeight, f"__i{_name}__", _in_place(_operation))
    setattr(QuantizedWeight, f"__{_name}__", _arithmetic)
    setattr(QuantizedWeight, f"__r{_name}__", _arithmetic)
for _name, _method in {"pow": _arithmetic, "matmul": _matmul, "rmatmul": lambda w, x: _matmul(x, w)}.items():
    setattr(QuantizedWeight, f"__{_name}__", _method)
