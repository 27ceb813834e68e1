"""Calls the library on torch's tensors, stream and threads. Two pools that spin on one core would ruin each other.

A weight is its `memory` and its `description`, as `_memory` has them. A weight with scales gives its result in f32
first, because f16 could not hold it before it is scaled.
"""

import math
from collections.abc import Callable
from typing import NoReturn

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from nybble import _core
from nybble._formats import ACTIVATIONS
from nybble._system.openmp import kernels_on, openmp_of
from nybble.torch import _tails
from nybble.torch._bands import Bands
from nybble.torch._memory import checked, in_bands, picked, split

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_ID_TYPES = (torch.int64, torch.int32)
_DECODED_ON_CPU = 2 << 20
"""How many weights of a matrix a backward pass on the CPU holds as floats at a time."""
_DECODED_ON_GPU = 128 << 20
"""How many weights of a stack one on a GPU holds, unless one matrix has more. Launches cost little beside so many."""
_SCALED_INPUTS = 4 << 20
"""How many scaled copies of input values a product with a grid of scales holds at a time, unless one row needs more."""
PANEL_ROWS = 16
"""A view of a packed matrix starts at a multiple of this many rows, as docs/formats.md promises."""

_KERNELS = kernels_on(openmp_of(torch._C.__file__))


def on_gpu(tensor: torch.Tensor) -> bool:
    """Whether to take the paths that never read a tensor on the host. Tests replace this to run those on the CPU."""
    return tensor.is_cuda


def _run(
    kernel: Callable[..., None], memory: torch.Tensor, desc: _core.Desc, out: torch.Tensor, *own: object
) -> torch.Tensor:
    kernel(to_dlpack(memory), desc, to_dlpack(out), torch.get_num_threads(), stream_of(memory), *own)
    return out


def stream_of(tensor: torch.Tensor) -> int:
    return torch.cuda.current_stream(tensor.device).cuda_stream if tensor.is_cuda else 0


def _operand(tensor: torch.Tensor | None, name: str, types: tuple[torch.dtype, ...] = FLOAT_TYPES) -> object:
    if tensor is None:
        return None
    if tensor.dtype not in types:
        _refuse_type(name, tensor.dtype, types)
    return to_dlpack(tensor)


def _refuse_type(name: str, dtype: torch.dtype, types: tuple[torch.dtype, ...]) -> NoReturn:
    raise TypeError(f"the type of {name} is {dtype}; a quantized weight takes {', '.join(map(str, types))}")


def _weight(memory: torch.Tensor, description: str, rank: int) -> tuple[_core.Desc, tuple[int, ...]]:
    desc, shape = checked(memory, description)
    if len(shape) != rank:
        raise ValueError(f"the weight has shape {list(shape)}; this operator takes one of {rank} axes")
    return desc, shape


def _rows_of(x: torch.Tensor, columns: int) -> list[int]:
    """Gives x's axes but the last, which is checked first: an x of no columns could claim any number of rows."""
    *rows, found = x.shape or (None,)
    if found != columns:
        raise ValueError(f"the input has shape {list(x.shape)}; the weight takes {columns} columns")
    return rows


def _new_values(memory: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    if dtype not in FLOAT_TYPES:
        _refuse_type("the result", dtype, FLOAT_TYPES)
    return memory.new_empty(shape, dtype=dtype)


def _checked_bias(bias: torch.Tensor, *shape: int) -> torch.Tensor:
    """Checks a bias that the library will not see, since it is added after the scales."""
    if bias.shape != shape:
        raise ValueError(f"the bias has shape {list(bias.shape)}; the weight takes {list(shape)}")
    return bias


def _cast(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype not in FLOAT_TYPES:
        _refuse_type("the result", dtype, FLOAT_TYPES)
    return values.to(dtype)


def layout_for(shape: tuple[int, ...], tail: torch.Tensor | None, multiplied: bool) -> str:
    """A grid of scales cuts a matrix into bands that are multiplied apart, so packed ones must be whole panels."""
    cuts_panels = tail is not None and tail.ndim == len(shape) and shape[-2] // tail.shape[-2] % PANEL_ROWS > 0
    return "packed" if multiplied and not cuts_panels else "rows"


def _grid_product(
    x: torch.Tensor, stored: torch.Tensor, description: str, grids: torch.Tensor, ids: torch.Tensor | None, mode: int
) -> torch.Tensor:
    """`x[M, K]` times the matrices `ids[M]` of a stack, or times a matrix, in f32, where each has a grid of scales.

    The rows that share their scales count as an expert, which is given its own copy of x with those scales applied.
    """
    *_, bands, groups = grids.shape
    desc, (_, height, depth) = checked(stored, in_bands(description, bands))
    y = x.new_empty((len(x), bands, height), dtype=torch.float32)
    places = torch.arange(bands, device=stored.device)
    places = places.expand(len(x), -1) if ids is None else ids.unsqueeze(-1) * bands + places
    at_once = max(1, _SCALED_INPUTS // (bands * depth))
    for first in range(0, len(x), at_once):
        part = slice(first, first + at_once)
        scales = grids if ids is None else grids[ids[part].clamp(0, len(grids) - 1)]
        inputs = (x[part].float().reshape(-1, 1, groups, depth // groups) * scales.unsqueeze(-1)).flatten(-2)
        picks = to_dlpack(places[part].contiguous())
        _run(_KERNELS.expert_linear, stored, desc, y[part], to_dlpack(inputs.contiguous()), None, mode, picks)
    return y


def linear(
    x: torch.Tensor, memory: torch.Tensor, description: str, bias: torch.Tensor | None, activations: str
) -> torch.Tensor:
    """`x[..., K] @ W.T + bias[N]`."""
    desc, (outputs, depth) = _weight(memory, description, 2)
    source, addend, mode = _operand(x, "the input"), _operand(bias, "the bias"), ACTIVATIONS.number(activations)
    (stored, tail), shape = split(memory, description), (*_rows_of(x, depth), outputs)
    if tail is None or _tails.is_order(tail):
        source = source if tail is None else to_dlpack(x.index_select(-1, tail))
        return _run(_KERNELS.linear, stored, desc, x.new_empty(shape), source, addend, mode)
    if tail.ndim == 2:
        y = _grid_product(x.reshape(-1, depth), stored, description, tail, None, mode).view(shape)
    else:
        y = _run(_KERNELS.linear, stored, desc, x.new_empty(shape, dtype=torch.float32), source, None, mode).mul_(tail)
    return (y if bias is None else y.add_(_checked_bias(bias, outputs))).to(x.dtype)


def expert_linear(
    x: torch.Tensor,
    memory: torch.Tensor,
    description: str,
    bias: torch.Tensor | None,
    activations: str,
    ids: torch.Tensor,
) -> torch.Tensor:
    """As `nybble.expert_matmul`. An id one past the last means no expert, and gives zeros."""
    desc, (count, outputs, depth) = _weight(memory, description, 3)
    source, addend, mode = _operand(x, "the input"), _operand(bias, "the bias"), ACTIVATIONS.number(activations)
    picks = expert_ids(ids, count)
    (stored, tail), shape = split(memory, description), (*ids.shape, outputs)
    if tail is None:
        return _run(_KERNELS.expert_linear, stored, desc, x.new_empty(shape), source, addend, mode, picks)
    ids = ids.to(x.device)
    within = ids.clamp(0, count - 1)
    if _tails.is_order(tail):
        source = to_dlpack(_for_each_id(x, ids, depth).gather(-1, _rows_at(tail, within).long()))
        return _run(_KERNELS.expert_linear, stored, desc, x.new_empty(shape), source, addend, mode, picks)
    if tail.ndim == 3:
        rows = _for_each_id(x, ids, depth).reshape(-1, depth)
        y = _grid_product(rows, stored, description, tail, ids.flatten().long().clamp(-1, count), mode).view(shape)
    else:
        y = x.new_empty(shape, dtype=torch.float32)
        _run(_KERNELS.expert_linear, stored, desc, y, source, None, mode, picks).mul_(_rows_at(tail, within))
    if bias is not None:
        y += _rows_at(_checked_bias(bias, count, outputs), within).masked_fill_((within != ids).unsqueeze(-1), 0)
    return y.to(x.dtype)


def _for_each_id(x: torch.Tensor, ids: torch.Tensor, depth: int) -> torch.Tensor:
    """A view of x with a row for each id, where it may have had one for each token."""
    if (rows := tuple(_rows_of(x, depth))) not in (ids.shape, ids.shape[:-1]):
        raise ValueError(f"the input has shape {list(x.shape)}; expected a row for each of {list(ids.shape)} ids")
    return x if rows == ids.shape else x.unsqueeze(-2).expand(*ids.shape, depth)


def expert_ids(ids: torch.Tensor, count: int) -> object:
    picks = _operand(ids, "the ids", _ID_TYPES)
    # The kernel gives zeros for any bad id. On a GPU that has to do: looking would take a wait, or a launch of its own.
    for extreme in map(int, ids.aminmax() if ids.numel() and not on_gpu(ids) else ()):
        if not 0 <= extreme <= count:
            raise IndexError(f"an expert id is {extreme}; expected 0 to {count - 1}, or {count} for none")
    return picks


def _rows_at(table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """`table[ids]`, but always a copy, and with no wait for an id of no axes."""
    return table.index_select(0, ids.flatten()).view((*ids.shape, *table.shape[1:]))


def embedding(ids: torch.Tensor, memory: torch.Tensor, description: str, dtype: torch.dtype) -> torch.Tensor:
    """The rows `ids[...]`, as `[..., K]`."""
    desc, (rows, depth) = _weight(memory, description, 2)
    stored, tail = split(memory, description)
    out = _new_values(memory, (*ids.shape, depth), dtype if tail is None else torch.float32)
    _run(_KERNELS.embedding, stored, desc, out, _operand(ids, "the ids", _ID_TYPES))
    if tail is None:
        return out
    picks = ids.to(out.device).clamp(0, rows - 1).flatten()
    return _cast(_tails.finished(out.view(-1, depth), tail, picks, rows), dtype).view(out.shape)


def dequantize(
    memory: torch.Tensor, description: str, dtype: torch.dtype, first: int = 0, count: int | None = None
) -> torch.Tensor:
    """Decodes all the rows or experts, or `count` of them from `first` on."""
    desc, (whole, *rest) = checked(memory, description)
    count = whole if count is None else count
    if not 0 <= first <= first + count <= whole:
        raise IndexError(f"{count} rows or experts from {first} on do not lie within the weight's {whole}")
    stored, tail = split(memory, description)
    out = _new_values(memory, (count, *rest), dtype if tail is None else torch.float32)
    _run(_KERNELS.dequantize, stored, desc, out, first)
    if tail is None:
        return out
    if len(rest) == 1:
        return _cast(_tails.finished(out, tail, torch.arange(first, first + count, device=out.device), whole), dtype)
    return _cast(
        _tails.finished(out, tail[first : first + count], torch.arange(rest[0], device=out.device), rest[0]), dtype
    )


def linear_backward(grad: torch.Tensor, memory: torch.Tensor, description: str) -> torch.Tensor:
    """`grad[..., N] @ W`. Blocks run the wrong way for the kernels, so torch multiplies decoded weights."""
    outputs, depth = _weight(memory, description, 2)[1]
    rows = grad.reshape(math.prod(_rows_of(grad, outputs)), outputs)
    with torch.autocast(grad.device.type, enabled=False):
        if on_gpu(memory):
            total = rows @ dequantize(memory, description, grad.dtype)
        else:
            total = rows.new_zeros((len(rows), depth), dtype=torch.float32)
            count = (_DECODED_ON_CPU // (depth * PANEL_ROWS + 1) + 1) * PANEL_ROWS
            for first in range(0, outputs, count):
                part = rows[:, first : first + count]
                total += part @ dequantize(memory, description, grad.dtype, first, part.shape[1])
    return total.to(grad.dtype).view(*grad.shape[:-1], depth)


def expert_linear_backward(
    grad: torch.Tensor, memory: torch.Tensor, description: str, ids: torch.Tensor
) -> torch.Tensor:
    """`grad[..., N] @ W[ids[...]]`. The CPU decodes one expert at a time, and a GPU as many as fit a fixed bound."""
    count, outputs, depth = _weight(memory, description, 3)[1]
    if ids.dtype not in _ID_TYPES:
        _refuse_type("the ids", ids.dtype, _ID_TYPES)
    if _rows_of(grad, outputs) != list(ids.shape):
        raise ValueError(f"the input has shape {list(grad.shape)}; expected a row for each of {list(ids.shape)} ids")
    with torch.autocast(grad.device.type, enabled=False):
        if on_gpu(memory):
            bands = Bands(ids.to(grad.device), count)
            rows = bands.spread(grad)
            products = rows.new_empty((*rows.shape[:2], depth))
            at_once = max(1, _DECODED_ON_GPU // (outputs * depth))
            for first in range(0, len(rows), at_once):
                part = slice(first, first + at_once)
                # The floats get no name, so that they are freed before the next ones are made.
                matrices = picked(memory, description, bands.matrices[part])
                torch.bmm(rows[part], dequantize(*matrices, grad.dtype), out=products[part])
            return bands.collect(products)
        result = grad.new_zeros((*ids.shape, depth))
        for expert in ids[(ids >= 0) & (ids < count)].unique().tolist():  # type: ignore[no-untyped-call]
            chosen = ids == expert
            result[chosen] = grad[chosen] @ dequantize(memory, description, grad.dtype, expert, 1)[0]
    return result
