"""The safetensors files of a model folder."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from nybble._conversion.fields import Fields, refuse_lfs_pointer
from nybble._dtypes import dtype_of

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path

    def read(self, part: tuple[int | slice, ...] = ()) -> NDArray[Any]:
        """The whole tensor, or what indexing it with `part` gives."""
        if self.dtype == "BF16":
            dtype_of("bf16")  # Teaches NumPy the name by which safetensors asks for the type.
        with _open(self.path) as file:
            array: NDArray[Any] = file.get_slice(self.name)[part] if part else file.get_tensor(self.name)
        return array

    def digest(self) -> bytes:
        """Lets two tensors be compared with only one of them in memory."""
        return hashlib.sha256(self.read().view(np.uint8).data).digest()


def shard_names(folder: Path) -> list[str]:
    """The names of the files that should hold the weights. As in transformers, a single file wins over an index."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    index = Fields.read(folder / INDEX_FILE)
    weight_map = index.section("weight_map")
    if not weight_map.values:
        raise index.invalid("weight_map", "the name of a file for each tensor")
    return sorted({weight_map.text(tensor) for tensor in weight_map.values})


def no_weights(model: str | Path) -> FileNotFoundError:
    return FileNotFoundError(
        f"{model} has neither {SINGLE_FILE} nor {INDEX_FILE}; weights must be safetensors "
        "(pytorch_model.bin is not read, because a pickle can run code)"
    )


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Reads the headers alone."""
    tensors: dict[str, StoredTensor] = {}
    for path in (folder / name for name in shard_names(folder)):
        if not path.exists():
            if path.name == SINGLE_FILE:
                raise no_weights(folder)
            raise FileNotFoundError(f"{path} is missing; it is one of the shards that {INDEX_FILE} lists")
        with _open(path) as file:
            for name in file.offset_keys():
                if name in tensors:
                    raise ValueError(f"{path}: tensor {name} is also in {tensors[name].path}; expected it once")
                entry = file.get_slice(name)
                tensors[name] = StoredTensor(name, entry.get_dtype(), tuple(entry.get_shape()), path)
    return tensors


def _open(path: Path) -> Any:
    refuse_lfs_pointer(path)
    try:
        # A mapping would keep each tensor resident twice, since the reader copies it.
        return safe_open(path, framework="numpy", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off or is not a safetensors file ({error})") from error
