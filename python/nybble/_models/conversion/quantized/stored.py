"""What the readers of all kinds of checkpoint share: a layer's tensors, checked, and the matrix that they make."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._dtypes import dtype_of
from nybble._models.conversion import limits
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.quantized.coded import Coded, Floats
from nybble._models.conversion.shards import StoredTensor

FLOATS = ("F32", "F16", "BF16")
FP8 = "F8_E4M3"
_WORD_BITS = 32


@dataclass(frozen=True)
class QuantizedTensor(StoredTensor):
    """A matrix, or a stack of them, that several stored tensors make up. It can be read like one of floats."""

    method: str
    """The kind of checkpoint, for messages."""
    coded: Callable[[int], Coded]
    """Gives the matrix with this index, which is 0 unless this is a stack."""

    @property
    def is_turned_for_conv1d(self) -> bool:
        """Whether a Conv1D's weight, which is [K, N] as floats, would be here as [N, K]. FP8 is stored like floats."""
        return self.method != "FP8"

    def read_into(self, array: NDArray[Any], first: int) -> NDArray[Any]:
        *_, outputs, depth = self.shape
        flat, done = array.reshape(-1), 0
        while done < flat.size:
            row, column = divmod(first + done, depth)
            index, row = divmod(row, outputs)
            rows = slice(row, row - (column + flat.size - done) // -depth)
            values = self.coded(index).take(rows).floats().reshape(-1)[column : column + flat.size - done]
            flat[done : done + values.size] = values
            done += values.size
        return array


class Layer:
    """The tensors whose names start with `prefix`. Those that a reader takes leave the checkpoint's `tensors`."""

    def __init__(self, tensors: dict[str, StoredTensor], prefix: str) -> None:
        self._tensors, self.prefix = tensors, prefix
        self._taken: list[StoredTensor] = []

    def __contains__(self, ending: str) -> bool:
        return self.prefix + ending in self._tensors

    def take(self, ending: str, dtypes: Collection[str], *shape: int | None) -> StoredTensor:
        """A size of None may be any, and no sizes at all stand for any shape."""
        if (tensor := self._tensors.pop(self.prefix + ending, None)) is None:
            first = self._taken[0]
            raise ValueError(f"{first.path}: tensor {self.prefix}{ending} is missing; {first.name} needs it")
        self._taken.append(tensor)
        if tensor.dtype not in dtypes:
            raise invalid(tensor, f"has type {tensor.dtype}; expected {' or '.join(dtypes)}")
        if shape:
            expect_shape(tensor, *shape)
        if 0 in tensor.shape:
            raise invalid(tensor, "is empty")
        return tensor

    def make(self, name: str, shape: tuple[int, ...], method: str, coded: Callable[[int], Coded]) -> None:
        """Puts the matrix in the place of the tensors that were taken."""
        first = self._taken[0]
        if name in self._tensors:
            raise invalid(first, f"and {name} both hold one weight; expected one of them")
        self._tensors[name] = QuantizedTensor(name, "F32", shape, first.path, first.offset, method, coded)


def layers_with(tensors: dict[str, StoredTensor], ending: str) -> list[Layer]:
    return [Layer(tensors, name.removesuffix(ending)) for name in tensors if name.endswith(ending)]


def invalid(tensor: StoredTensor, problem: str) -> ValueError:
    return ValueError(f"{tensor.path}: tensor {tensor.name} {problem}")


def expect_shape(tensor: StoredTensor, *shape: int | None) -> None:
    fits = len(shape) == len(tensor.shape) and all(
        size in (None, own) for size, own in zip(shape, tensor.shape, strict=True)
    )
    if not fits:
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise invalid(tensor, f"has shape {list(tensor.shape)}; its layer calls for [{wanted}]")


def raw(tensor: StoredTensor) -> NDArray[Any]:
    """The values. Those of a type of one byte come as uint8."""
    is_byte = tensor.dtype == "U8" or tensor.dtype.startswith("F8")
    return tensor.read_into(np.empty(tensor.shape, np.uint8 if is_byte else dtype_of(tensor.dtype.lower())), 0)


def finite(tensor: StoredTensor, values: NDArray[Any] | None = None, most: float = limits.SCALE) -> Floats:
    """A tensor of scales in f32, or the `values` that were worked out from it."""
    floats = np.asarray(raw(tensor) if values is None else values, np.float32)
    for value in floats[~(np.abs(floats) < most)][:1]:
        raise invalid(tensor, f"gives a scale of {value:g}; a scale must be finite, and below {limits.SCALE:g}")
    return floats


def unpacked(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """The fields of 4 or 8 bits in each row of words, from the lowest bits of the first word on."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets
    pairs = octets.astype("<u2")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // _WORD_BITS)


def signed(fields: NDArray[np.uint8], bits: int) -> NDArray[np.int8]:
    """Moves codes that count from 0 to the range around 0."""
    return (fields - np.uint8(1 << bits - 1)).view(np.int8)


def integers(
    bits: int,
    depth: int,
    codes: Callable[[], NDArray[np.int8]],
    scales: Floats,
    group_size: int,
    zeros: NDArray[np.int8] | None,
) -> Coded:
    """A matrix of signed codes. `scales` and `zeros` are [N, groups]."""
    kept = np.ascontiguousarray(zeros, np.int16) if zeros is not None and zeros.any() else None
    return Coded("int4" if bits == 4 else "int8", depth, codes, np.ascontiguousarray(scales), group_size, kept)


def group_size_of(scales: StoredTensor, groups: int, depth: int, named: Iterable[int]) -> int:
    """One of the sizes that the config has `named`, or else that of a layer with a setting of its own."""
    if groups == 1:
        return depth
    if len(fitting := {size for size in named if size > 0 and -(-depth // size) == groups}) == 1:
        return fitting.pop()
    if depth % groups:
        raise invalid(scales, f"has {groups} groups along {depth} weights, which fits no one group size of the config")
    return depth // groups


def in_activation_order(matrix: Coded, groups: StoredTensor) -> Coded:
    """Sorts the columns by the group that this tensor gives each, which makes the groups runs."""
    indices = raw(groups)
    order = np.argsort(indices, kind="stable")
    if not np.array_equal(indices[order], np.arange(matrix.depth) // matrix.group_size):
        raise invalid(groups, f"does not give each of the layer's groups its {matrix.group_size} columns")
    if np.array_equal(order, np.arange(matrix.depth)):
        return matrix
    return replace(matrix, codes=lambda: matrix.codes().take(order, 1), order=order)


def named_size(settings: Fields, key: str) -> int:
    """A group size from a config, in which -1 stands for a whole row."""
    return settings.typed(key, int, "the number of weights in a group, or -1", -1)
