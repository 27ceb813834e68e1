"""Tensors that wait in a temporary file, so that memory does not grow with the number of tokens."""

import os
import tempfile
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from nybble._gguf import PathLike
from nybble._models.conversion.outputs import writing


class _Place:
    def __init__(self, offset: int, tensor: torch.Tensor) -> None:
        self.offset, self.shape, self.dtype, self.device = offset, tensor.shape, tensor.dtype, tensor.device


class _Entry(NamedTuple):
    offset: int
    nbytes: int
    value: Any
    """With a `_Place` for each tensor."""


class Spool:
    """A mapping to tensors, or to lists and tuples of them. Reading gives a copy. Not even a kill leaves the file."""

    def __init__(self, folder: PathLike | None) -> None:
        self._folder = tempfile.gettempdir() if folder is None else os.fspath(folder)
        with writing(self._folder):
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115  (`close` closes it.)
        self._entries: dict[Hashable, _Entry] = {}
        self._end = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._entries)

    def __getitem__(self, key: Hashable) -> Any:
        return tree_map_only(_Place, self._read, self._entries[key].value)

    def __setitem__(self, key: Hashable, value: Any) -> None:
        """A value takes the room of the one that it replaces, if it fits."""
        nbytes = sum(leaf.nbytes for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))
        if (old := self._entries.get(key)) and nbytes <= old.nbytes:
            offset, nbytes = old.offset, old.nbytes
        else:
            offset, self._end = self._end, self._end + nbytes
        with writing(self._folder):
            self._file.seek(offset)
            self._entries[key] = _Entry(offset, nbytes, tree_map_only(torch.Tensor, self._write, value))
            self._file.flush()

    def clear(self) -> None:
        """The file keeps its size, since writing over pages is much faster than getting new ones."""
        self._entries, self._end = {}, 0

    def close(self) -> None:
        with writing(self._folder):
            self._file.close()

    def _write(self, tensor: torch.Tensor) -> _Place:
        place = _Place(self._file.tell(), tensor)
        self._file.write(bytes_of(tensor.detach().contiguous().cpu()))
        return place

    def _read(self, place: _Place) -> torch.Tensor:
        tensor = torch.empty(place.shape, dtype=place.dtype)
        self._file.seek(place.offset)
        self._file.readinto(bytes_of(tensor))
        return tensor.to(place.device)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """A view of a contiguous tensor. One of at most one element counts as that with any stride, which `view` minds."""
    flat = tensor.view(-1)
    return (flat if len(flat) > 1 else flat.as_strided(flat.shape, (1,))).view(torch.uint8).numpy().data
