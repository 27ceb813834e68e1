"""GGUF's typed metadata as Python values, and back."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from nybble import _core

_NUMBER_TYPES: dict[int, np.dtype[Any]] = {
    number: np.dtype(code)
    for number, code in {
        0: "u1", 1: "i1", 2: "u2", 3: "i2", 4: "u4", 5: "i4", 6: "f4", 7: "?", 10: "u8", 11: "i8", 12: "f8"
    }.items()
}  # fmt: skip
_TYPE_NUMBERS = {dtype: number for number, dtype in _NUMBER_TYPES.items()}


class KeyTaker(Protocol):
    """What encoded keys are given to: a writer, or a count of their bytes."""

    def add_numbers(self, key: bytes, type: int, is_array: bool, count: int, data: bytes, /) -> None: ...
    def add_strings(self, key: bytes, is_array: bool, strings: list[bytes], /) -> None: ...


def encode_text(text: str, name: str) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"{name} is {text!r}; it must be a string")
    return text.encode("utf-8", "surrogateescape")


def read_metadata(file: _core.GgufFile) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    sizes = {number: dtype.itemsize for number, dtype in _NUMBER_TYPES.items()}
    for key, number, is_array, data in file.metadata(sizes):
        values = np.frombuffer(data, _NUMBER_TYPES[number]) if isinstance(data, bytes) else data
        value = values if is_array else values[0]
        metadata[key] = bool(value) if isinstance(value, np.bool_) else value
    return metadata


def add_metadata(writer: KeyTaker, key: str, value: object) -> None:
    encoded_key = encode_text(key, "a metadata key")
    if isinstance(value, np.ndarray) and value.dtype.kind in "UT":
        value = value.tolist()
    is_array = isinstance(value, list | tuple)
    items: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    if all(isinstance(item, str) for item in items):
        writer.add_strings(encoded_key, is_array, [encode_text(item, key) for item in items])
        return
    if isinstance(value, np.ndarray):
        numbers, is_array = value.astype(value.dtype.newbyteorder("=")), value.ndim > 0
    else:
        numbers = typed_numbers(key, items)
    if numbers.dtype not in _TYPE_NUMBERS or numbers.ndim > 1:
        rank = f"{numbers.ndim}-D " if is_array else ""
        raise TypeError(f"metadata {key!r} is {rank}{numbers.dtype}, which GGUF cannot hold")
    writer.add_numbers(encoded_key, _TYPE_NUMBERS[numbers.dtype], is_array, numbers.size, numbers.tobytes())


def typed_numbers(key: str, items: Sequence[Any]) -> NDArray[Any]:
    """NumPy scalars choose their type. Plain numbers become u32, i32 or f32, and 64 bits wide only if they must."""
    kinds = set(map(type, items))
    if kinds == {bool} or (len(kinds) == 1 and isinstance(items[0], np.generic)):
        return np.array(items)
    if all(issubclass(kind, int | np.integer) for kind in kinds):
        low, high = min(map(int, items)), max(map(int, items))
        for dtype in map(np.dtype, ("u4", "i4", "u8", "i8")):
            if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
                return np.array(items, dtype)
        raise ValueError(f"metadata {key!r} has integers from {low} to {high}; they must fit in 64 bits")
    if all(issubclass(kind, int | float | np.integer | np.floating) for kind in kinds):
        wide = np.array(items, np.float64)
        sizes, f32 = np.abs(wide[np.isfinite(wide) & (wide != 0)]), np.finfo(np.float32)
        return wide if np.any((sizes > f32.max) | (sizes < f32.smallest_subnormal)) else wide.astype(np.float32)
    found = " and ".join(sorted(kind.__name__ for kind in kinds))
    raise TypeError(f"metadata {key!r} holds {found}; it must be a number, boolean or string, or a list of one of them")
