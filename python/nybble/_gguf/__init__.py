"""Reading and writing GGUF files. Pickles name `nybble._gguf.TensorInfo`, so this module stays here."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble._arguments import describe, extents
from nybble._arrays.operands import Array, Operand
from nybble._dtypes import PLAIN_FORMATS, dtype_of, format_of
from nybble._formats import format_id, format_info, formats
from nybble._gguf.hub import local_path
from nybble._gguf.metadata import add_metadata, encode_text, read_metadata
from nybble._tensor import Tensor, as_tensor
from nybble._text import blaming

PathLike: TypeAlias = str | os.PathLike[str]
_LONGEST_PORTABLE_NAME = 63
"""llama.cpp reads no longer name of a tensor. Files of diffusion models have them, and a conversion keeps those."""


def _checked(path: PathLike) -> str:
    name = os.fsdecode(path)
    if "\0" in name:
        raise ValueError(f"the path {name!r} has a null character")
    return name


@dataclass(frozen=True)
class TensorInfo:
    """A tensor of a GGUF file, without its data."""

    name: str
    format: str
    """A format's name, or words such as "type 77" for a number that this version does not know."""
    shape: tuple[int, ...]
    nbytes: int


def without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """ggml's tools drop a tensor's first axes while they have length 1, as that of a vector stored as [1, K]."""
    return tuple(dropwhile(lambda extent: extent == 1, shape))


def tensor_info(name: str, format: str, shape: Sequence[int]) -> TensorInfo:
    shape = extents(shape)
    with blaming(f"tensor {name!r}"):
        if not format_info(format).in_gguf:
            raise ValueError(f"GGUF cannot hold {format}; it holds the block formats, such as q4_0, and plain numbers")
        return TensorInfo(name, format.lower(), shape, describe(format, shape).nbytes)


class GgufFile(Mapping[str, Tensor | NDArray[Any]]):
    """A mapped model: each name gives a quantized tensor, or a read-only NumPy array for plain numbers.

    What it gives stays valid after the file object is gone, and stops counting as resident memory when dropped. A
    tensor of an unknown type is listed, and asking for it raises ValueError.
    """

    def __init__(self, path: PathLike) -> None:
        self._file = _core.GgufFile(_checked(path))
        self.metadata: dict[str, Any] = read_metadata(self._file)
        self.paths: list[Path] = self._file.paths()
        listed = (TensorInfo(*fields) for fields in self._file.tensors())
        self.infos: dict[str, TensorInfo] = {info.name: info for info in listed}
        self._indices = {name: index for index, name in enumerate(self.infos)}

    def __getitem__(self, name: str) -> Tensor | NDArray[Any]:
        tensor = Tensor(self._file.tensor(self._indices[name]))
        if tensor.format not in PLAIN_FORMATS:
            return tensor
        return tensor._handle.memory().view(dtype_of(tensor.format)).reshape(tensor.shape)

    def __contains__(self, name: object) -> bool:
        return name in self._indices

    def __iter__(self) -> Iterator[str]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)

    def __repr__(self) -> str:
        return f"nybble.GgufFile({str(self.paths[0])!r}, tensors={len(self)})"


def require_known_types(file: GgufFile) -> None:
    """Refuses a file that has a tensor of an unknown type, for work that needs all of its tensors."""
    known = {info.name for info in formats()}
    for name, info in file.infos.items():
        if info.format not in known:
            file[name]  # Asking for it raises the reader's own error.


def _stored_form(name: str, value: Tensor | Array) -> tuple[str, Tensor | NDArray[Any]]:
    """The format in which a value will be written, and the value as a tensor or a NumPy array."""
    if isinstance(value, Tensor):
        return value.format, value
    array = np.asarray(Operand(value, name).view)
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if (format := format_of(array.dtype)) is None:
        raise TypeError(f"{name} has type {array.dtype}; GGUF holds {', '.join(PLAIN_FORMATS)}")
    return format, array


def start_file(path: PathLike, metadata: Mapping[str, object], infos: Iterable[TensorInfo]) -> _core.GgufWriter:
    """A writer that waits for the tensors of `infos`. Only its `commit` touches `path`, and the caller closes it."""
    with ExitStack() as on_failure:
        writer = on_failure.enter_context(closing(_core.GgufWriter(_checked(path))))
        for key, value in metadata.items():
            add_metadata(writer, key, value)
        for info in infos:
            writer.declare(encode_text(info.name, "a tensor's name"), format_id(info.format), info.shape)
        on_failure.pop_all()
    return writer


def without_split_keys(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the keys that mark a file as a shard."""
    return {key: metadata[key] for key in metadata if key not in ("split.no", "split.count", "split.tensors.count")}


@contextmanager
def write_tensors(
    path: PathLike, metadata: Mapping[str, object], infos: Iterable[TensorInfo]
) -> Iterator[Callable[[Tensor | NDArray[Any]], None]]:
    """Gives a function to call with each tensor of `infos` in turn. Only leaving the block cleanly touches `path`."""
    with closing(start_file(path, without_split_keys(metadata), infos)) as writer:
        yield lambda values: writer.write(as_tensor(values)._handle)
        writer.commit()


def load(path: PathLike, *, revision: str | None = None) -> GgufFile:
    """Maps a GGUF file. Given one shard of a split model, it opens them all.

    A string OWNER/REPO/FILE.gguf names a file on Hugging Face, at the branch, tag or commit `revision`.
    """
    return GgufFile(local_path(path, revision))


def save(path: PathLike, tensors: Mapping[str, Tensor | Array], metadata: Mapping[str, object] | None = None) -> None:
    """Writes a GGUF file, replacing `path` atomically.

    In `metadata`, NumPy scalars and arrays choose a type, and plain numbers become u32, i32 or f32.
    """
    stored = {name: _stored_form(f"tensor {name!r}", value) for name, value in tensors.items()}
    for name in stored:
        if (size := len(encode_text(name, "a tensor's name"))) > _LONGEST_PORTABLE_NAME:
            raise ValueError(f"tensor name {name!r} has {size} bytes; GGUF allows {_LONGEST_PORTABLE_NAME}")
    infos = [tensor_info(name, format, value.shape) for name, (format, value) in stored.items()]
    with write_tensors(path, metadata or {}, infos) as write:
        for _, value in stored.values():
            write(value)
