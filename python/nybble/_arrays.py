"""Brings NumPy, torch and DLPack arrays to the library as NumPy views, and results back in the caller's kind."""

import operator
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble._formats import format_id

Array: TypeAlias = Any
"""A NumPy array, a torch tensor or any other DLPack array, in the CPU's memory."""

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

DTYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": BFLOAT16,
    "f64": np.dtype(np.float64),
    "i8": np.dtype(np.int8),
    "i16": np.dtype(np.int16),
    "i32": np.dtype(np.int32),
    "i64": np.dtype(np.int64),
}
"""The GGUF types that are plain numbers."""

FORMATS = {dtype: name for name, dtype in DTYPES.items()}
_FLOATS = frozenset(DTYPES[name] for name in ("f32", "f16", "bf16"))
_IDS = frozenset(DTYPES[name] for name in ("i32", "i64"))

_core.array_types.update({dtype: format_id(name) for dtype, name in FORMATS.items()})


def is_torch(value: object) -> bool:
    """Whether it is a torch tensor or dtype. Only a program that has imported torch can have one."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, (torch.Tensor, torch.dtype))


def view(array: Array, name: str) -> NDArray[Any]:
    """The same memory as a NumPy array; anything that is not an array is converted to one."""
    if isinstance(array, np.ndarray):
        return array
    if is_torch(array):
        if not array.is_cpu:
            raise ValueError(f"{name} is on {array.device}; it must be on the CPU")
        torch = sys.modules["torch"]
        plain = array.detach() if array.requires_grad else array
        bfloat16 = plain.dtype is torch.bfloat16
        result = (plain.view(torch.int16) if bfloat16 else plain).numpy(force=plain.is_neg())
    elif hasattr(array, "__dlpack__"):
        result, bfloat16 = _core.view_dlpack(array)
    else:
        return np.asarray(array)
    shared: NDArray[Any] = result.view(BFLOAT16) if bfloat16 else result
    return shared


def floats(array: Array, name: str) -> NDArray[Any]:
    """An input as f32, f16 or bf16. Only f64 and foreign byte orders are copied."""
    result = array if type(array) is np.ndarray else view(array, name)
    if result.dtype in _FLOATS:
        return result
    native = result.dtype.newbyteorder("=")
    if native in _FLOATS:
        return result.astype(native)
    if native == np.float64:
        return result.astype(np.float32)
    found = type(array).__name__ if result.dtype == object else result.dtype
    raise TypeError(f"{name} has type {found}; it must be an array of float32, float16, bfloat16 or float64")


def integers(array: Array, name: str) -> NDArray[Any]:
    """An input as i32 or i64."""
    result = view(array, name)
    if result.dtype in _IDS:
        return result
    if result.dtype.kind not in "iu" and result.size > 0:
        raise TypeError(f"{name} has type {result.dtype}; it must hold integers")
    return result.astype(np.int64)


def extents(shape: int | Sequence[int]) -> tuple[int, ...]:
    result = tuple(map(operator.index, [shape] if isinstance(shape, int | np.integer) else shape))
    if any(abs(extent) >= 2**63 for extent in result):
        raise ValueError(f"shape {list(result)} is too large; the limit is 2^56 elements")
    return result


def float_dtype(dtype: object, name: str) -> np.dtype[Any]:
    spelled: Any = str(dtype).removeprefix("torch.") if is_torch(dtype) else dtype
    result: np.dtype[Any] = DTYPES[spelled] if isinstance(spelled, str) and spelled in DTYPES else np.dtype(spelled)
    if result not in _FLOATS:
        raise TypeError(f"{name} is {result}; it must be float32, float16 or bfloat16")
    return result


def output(out: Array, dtype: object) -> NDArray[Any]:
    """The caller's `out`, which must agree with `dtype` unless that is None."""
    if not hasattr(out, "__dlpack__"):
        raise TypeError(f"out has type {type(out).__name__}; it must be an array")
    result = out if type(out) is np.ndarray else view(out, "out")
    if result.dtype not in _FLOATS:
        raise TypeError(f"out has type {result.dtype}; it must be float32, float16 or bfloat16")
    if dtype is not None and float_dtype(dtype, "the output type") != result.dtype:
        raise TypeError(f"out has type {result.dtype}, but {dtype} was asked for")
    if not result.flags.writeable:
        raise ValueError("out is read-only; it must be writable")
    return result


def like(model: object, result: NDArray[Any]) -> Array:
    """`result` as a torch tensor if `model` is torch's."""
    if not is_torch(model):
        return result
    torch = sys.modules["torch"]
    if result.dtype == BFLOAT16:
        return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(result)
