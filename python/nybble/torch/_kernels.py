"""nybble's kernels on torch's tensors and stream, and on its threads: two pools that spin on one core ruin each other.

A weight is its `memory` and its `description`, as `_memory` has them.
"""

import ctypes
import math
from collections.abc import Callable

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from nybble import _core
from nybble._formats import ACTIVATIONS
from nybble.torch._memory import parse

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_ID_TYPES = (torch.int64, torch.int32)
_DECODED_WEIGHTS = 2 << 20
"""How many a backward pass holds as floats at a time."""
_BAND_ROWS = 16
"""Any layout that can be cut can be cut here."""

# A torch without OpenMP has no such function. nybble's own pool then does the work.
_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
_KERNELS = _core.TorchKernels(ctypes.cast(_parallel, ctypes.c_void_p).value or 0)


def _run(
    kernel: Callable[..., None], memory: torch.Tensor, desc: _core.Desc, out: torch.Tensor, *own: object
) -> torch.Tensor:
    stream = torch.cuda.current_stream(memory.device).cuda_stream if memory.is_cuda else 0
    kernel(to_dlpack(memory), desc, to_dlpack(out), torch.get_num_threads(), stream, *own)
    return out


def _operand(tensor: torch.Tensor | None, name: str, types: tuple[torch.dtype, ...] = FLOAT_TYPES) -> object:
    if tensor is None:
        return None
    if tensor.dtype not in types:
        raise TypeError(f"{name} has type {tensor.dtype}; a quantized weight takes {', '.join(map(str, types))}")
    return to_dlpack(tensor)


def linear(
    x: torch.Tensor, memory: torch.Tensor, description: str, bias: torch.Tensor | None, activations: str
) -> torch.Tensor:
    """`x[..., K] @ W.T + bias[N]`."""
    desc, shape = parse(description)
    own = _operand(x, "the input"), _operand(bias, "the bias"), ACTIVATIONS.number(activations)
    return _run(_KERNELS.linear, memory, desc, x.new_empty((*x.shape[:-1], shape[0])), *own)


def expert_linear(
    x: torch.Tensor,
    memory: torch.Tensor,
    description: str,
    bias: torch.Tensor | None,
    activations: str,
    ids: torch.Tensor,
) -> torch.Tensor:
    """As `nybble.expert_matmul`. An id one past the last means no expert, and gives zeros."""
    desc, (count, outputs, _) = parse(description)
    own = _operand(x, "the input"), _operand(bias, "the bias"), ACTIVATIONS.number(activations)
    picks = _operand(ids, "the ids", _ID_TYPES)
    # The kernel gives zeros for any bad id. On a GPU that has to do, since looking would wait for the device.
    for extreme in map(int, ids.aminmax() if ids.is_cpu and ids.numel() else ()):
        if not 0 <= extreme <= count:
            raise IndexError(f"an expert id is {extreme}; expected 0 to {count - 1}, or {count} for none")
    return _run(_KERNELS.expert_linear, memory, desc, x.new_empty((*ids.shape, outputs)), *own, picks)


def embedding(ids: torch.Tensor, memory: torch.Tensor, description: str, dtype: torch.dtype) -> torch.Tensor:
    """The rows `ids[...]`, as `[..., K]`."""
    desc, shape = parse(description)
    out = memory.new_empty((*ids.shape, shape[-1]), dtype=dtype)
    return _run(_KERNELS.embedding, memory, desc, out, _operand(ids, "the ids", _ID_TYPES))


def dequantize(
    memory: torch.Tensor, description: str, dtype: torch.dtype, first: int = 0, count: int | None = None
) -> torch.Tensor:
    """All the rows or experts, or `count` from `first` on."""
    desc, shape = parse(description)
    out = memory.new_empty((shape[0] if count is None else count, *shape[1:]), dtype=dtype)
    return _run(_KERNELS.dequantize, memory, desc, out, first)


def linear_backward(grad: torch.Tensor, memory: torch.Tensor, description: str) -> torch.Tensor:
    """`grad[..., N] @ W`. Blocks run the wrong way for the kernels, so torch multiplies a band of rows at a time."""
    outputs, depth = parse(description)[1]
    if grad.shape[-1:] != (outputs,):
        raise ValueError(f"the input has shape {list(grad.shape)}; the weight takes {outputs} columns")
    rows = grad.reshape(math.prod(grad.shape[:-1]), outputs)
    total = rows.new_zeros((len(rows), depth), dtype=torch.float32)
    band = (_DECODED_WEIGHTS // (depth * _BAND_ROWS + 1) + 1) * _BAND_ROWS
    with torch.autocast(grad.device.type, enabled=False):
        for first in range(0, outputs, band):
            part = rows[:, first : first + band]
            total += part @ dequantize(memory, description, grad.dtype, first, part.shape[1])
    return total.to(grad.dtype).view(*grad.shape[:-1], depth)


def expert_linear_backward(
    grad: torch.Tensor, memory: torch.Tensor, description: str, ids: torch.Tensor
) -> torch.Tensor:
    """`grad[..., N] @ W[ids[...]]`, an expert at a time."""
    count, _, depth = parse(description)[1]
    result = grad.new_zeros((*ids.shape, depth))
    with torch.autocast(grad.device.type, enabled=False):
        for expert in ids[(ids >= 0) & (ids < count)].unique().tolist():  # type: ignore[no-untyped-call]
            chosen = ids == expert
            result[chosen] = grad[chosen] @ dequantize(memory, description, grad.dtype, expert, 1)[0]
    return result
