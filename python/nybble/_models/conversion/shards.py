"""Finds and reads the safetensors files of a model folder."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from nybble._dtypes import dtype_of
from nybble._models.conversion import limits
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.inputs import check_model_file, is_file_name

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_WEIGHTS_KEY = "transformers_weights"
_FLOAT_DTYPES = ("F32", "F16", "BF16")
_LENGTH_BYTES = 8
_PIECE_VALUES = 1 << 22


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file. Its floats are read here, since the library's reader is deaf to Ctrl-C."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    offset: int
    """The place of its first byte in the file."""

    def check(self, shape: tuple[int, ...], wanted_by: str) -> None:
        where = f"{self.path}: tensor {self.name}"
        if self.dtype not in _FLOAT_DTYPES:
            raise ValueError(f"{where} has type {self.dtype}; expected unquantized weights: {', '.join(_FLOAT_DTYPES)}")
        if self.shape != shape:
            raise ValueError(f"{where} has shape {list(self.shape)}; {wanted_by} calls for {list(shape)}")

    def check_bytes(self, shape: tuple[int, ...], wanted_by: str) -> None:
        """As `check`, for the codes or exponents of quantized weights."""
        if (self.dtype, self.shape) != ("U8", shape):
            raise ValueError(
                f"{self.path}: tensor {self.name} is {self.dtype} of shape {list(self.shape)}; "
                f"{wanted_by} calls for U8 of shape {list(shape)}"
            )

    def read(self) -> NDArray[Any]:
        return self.read_into(self.empty(self.shape), 0)

    def read_part(self, indices: range) -> NDArray[Any]:
        """Reads a range of the first axis."""
        return self.read_into(self.empty((len(indices), *self.shape[1:])), indices.start * math.prod(self.shape[1:]))

    def empty(self, shape: tuple[int, ...]) -> NDArray[Any]:
        return np.empty(shape, np.uint8 if self.dtype == "U8" else dtype_of(self.dtype.lower()))

    def read_into(self, array: NDArray[Any], first: int) -> NDArray[Any]:
        """Fills a contiguous array of the tensor's type with its values, starting from the flat index `first`."""
        flat = array.reshape(-1)
        with self.path.open("rb") as file:
            file.seek(self.offset + first * flat.itemsize)
            for start in range(0, flat.size, _PIECE_VALUES):
                piece = flat[start : start + _PIECE_VALUES].view(np.uint8)
                if file.readinto(piece.data) != piece.size:
                    raise ValueError(f"{self.path} was cut off while tensor {self.name} was being read")
        return array

    def pieces(self) -> Iterator[bytes]:
        """Yields the bytes in pieces, so that two tensors can be compared with neither of them in memory."""
        size = math.prod(self.shape)
        for first in range(0, size, _PIECE_VALUES):
            yield self.read_into(self.empty((min(_PIECE_VALUES, size - first),)), first).tobytes()


def shard_names(folder: Path, config: Fields) -> list[str]:
    """The names of the files that should hold the weights. As in transformers, a single file wins over an index."""
    if (name := config.get(_WEIGHTS_KEY)) not in (None, INDEX_FILE):
        if not is_file_name(name) or not name.endswith(".safetensors"):
            raise config.invalid(_WEIGHTS_KEY, f"the name of a safetensors file in the same folder, or {INDEX_FILE}")
        return [name]
    if ((folder / SINGLE_FILE).exists() and name is None) or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    index = Fields.read(folder / INDEX_FILE, limits.TENSOR_LIST_BYTES)
    weight_map = index.section("weight_map")
    if not weight_map.values:
        raise index.invalid("weight_map", "the name of a file for each tensor")
    names = {weight_map.text(tensor): tensor for tensor in weight_map.values}
    if len(names) > limits.SHARDS:
        raise ValueError(f"{index.origin} lists {len(names)} shards; expected at most {limits.SHARDS}")
    for name, tensor in names.items():
        if not is_file_name(name):
            raise weight_map.invalid(tensor, "the name of a file in the same folder")
    return sorted(names)


def list_tensors(folder: Path, config: Fields) -> dict[str, StoredTensor]:
    """Lists the tensors of all the shards, reading only their headers."""
    tensors: dict[str, StoredTensor] = {}
    for path in (folder / name for name in shard_names(folder, config)):
        if not path.exists():
            if path.name == SINGLE_FILE:
                raise FileNotFoundError(
                    f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}; weights must be safetensors "
                    "(pytorch_model.bin is not read, because a pickle can run code)"
                )
            if path.name == config.get(_WEIGHTS_KEY):
                raise FileNotFoundError(f"{path} is missing; {_WEIGHTS_KEY} in config.json names it")
            raise FileNotFoundError(f"{path} is missing; it is one of the shards that {INDEX_FILE} lists")
        for tensor in tensors_of(path):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise ValueError(
                    f"{path}: tensor {tensor.name} is also in {tensors[tensor.name].path}; expected it once"
                )
    return tensors


def tensors_of(path: Path) -> Iterator[StoredTensor]:
    """Lists a file's tensors. The library checks that they fill it without gaps, so their sizes give their offsets."""
    check_model_file(path)
    not_one = f"{path} is cut off or is not a safetensors file"
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if length > limits.TENSOR_LIST_BYTES:
        raise ValueError(f"{not_one}: it claims a header of {length} bytes; the limit is {limits.TENSOR_LIST_BYTES}")
    offset = _LENGTH_BYTES + length
    try:
        with safe_open(path, framework="numpy", backend="pread") as header:
            for name in header.offset_keys():
                entry = header.get_slice(name)
                yield (tensor := StoredTensor(name, entry.get_dtype(), tuple(entry.get_shape()), path, offset))
                # The first number in the name of a type is its bits, as in F8_E4M3.
                bits = 8 if tensor.dtype == "BOOL" else int(re.findall(r"\d+", tensor.dtype)[0])
                offset += math.prod(tensor.shape) * bits // 8
    except SafetensorError as error:
        raise ValueError(f"{not_one} ({error})") from error
