"""Deals a conversion's tensors out to its files: one, or shards of a limited size."""

import math
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nybble import _core
from nybble._gguf import TensorInfo, start_file
from nybble._gguf.metadata import add_metadata
from nybble._gguf.shard_names import MOST_SHARDS, shard_names
from nybble._gguf.sizes import ALIGNMENT_KEY, FileSize
from nybble._models.conversion.overwriting import FINGERPRINT_KEY
from nybble._tensor import Tensor
from nybble._text import counted


@dataclass(frozen=True)
class PlannedFile:
    path: Path
    metadata: Mapping[str, Any]
    infos: Sequence[TensorInfo]
    nbytes: int


class OpenFiles:
    """The planned files, with their headers checked. When `stack` ends, those that are not committed leave no trace."""

    def __init__(self, files: Sequence[PlannedFile], stack: ExitStack) -> None:
        self.files, self._stack = files, stack
        self.targets = [file.path.resolve() for file in files]
        token = secrets.token_hex(4)
        beside = [
            path.with_name(f"{file.path.name}.{token}.new") for file, path in zip(files, self.targets, strict=True)
        ]
        self.paths = beside if len(files) > 1 else [files[0].path]
        """Where the writers commit. Shards are completed under other names, and then take their own together."""
        self.writers = [self._start(index, file.metadata) for index, file in enumerate(files)]
        self._tensors = ((index, info) for index, file in enumerate(files) for info in file.infos)
        self._index, self._values_left = 0, 0

    def write(self, rows: Tensor) -> None:
        """Takes the next tensor, or its next rows."""
        if not self._values_left:
            self._index, info = next(self._tensors)
            self._values_left = math.prod(info.shape)
        self.writers[self._index].write(rows._handle)
        self._values_left -= math.prod(rows.shape)

    def record(self, fingerprint: str) -> None:
        """Puts the fingerprint in the place of its stand-in, in every file."""
        for index, file in enumerate(self.files):
            if file.infos:
                add_metadata(self.writers[index], FINGERPRINT_KEY, fingerprint)
            else:  # A writer replaces a value only after a tensor.
                self.writers[index] = self._start(index, {**file.metadata, FINGERPRINT_KEY: fingerprint})

    def _start(self, index: int, metadata: Mapping[str, Any]) -> _core.GgufWriter:
        return self._stack.enter_context(closing(start_file(self.paths[index], metadata, self.files[index].infos)))


def plan_files(
    out: Path, metadata: Mapping[str, Any], infos: Sequence[TensorInfo], split_bytes: int | None
) -> list[PlannedFile]:
    """As with llama.cpp's converter, a model that fits in one file is not a shard, and keeps the name `out`."""
    whole = PlannedFile(out, metadata, infos, FileSize(metadata, infos).nbytes)
    if split_bytes is None or whole.nbytes <= split_bytes:
        return [whole]
    groups = _deal(metadata, infos, split_bytes)
    if len(groups) > MOST_SHARDS:
        raise ValueError(f"a split size of {split_bytes} bytes gives {len(groups)} shards; the limit is {MOST_SHARDS}")
    files = []
    for index, (name, group) in enumerate(zip(shard_names(out.name, len(groups)), groups, strict=True)):
        keys = _shard_keys(metadata, index, len(groups), len(infos))
        files.append(PlannedFile(out.with_name(name), keys, group, FileSize(keys, group).nbytes))
    return files


def most_added_bytes(metadata: Mapping[str, Any], total_bytes: int, split_bytes: int | None, tensors: int) -> int:
    """A bound on what the shards' own headers add to a model of at most `total_bytes`."""
    if split_bytes is None or total_bytes <= split_bytes:
        return 0
    later = FileSize(_shard_keys(metadata, 1, 1, 1))
    shards = min(2 * total_bytes // split_bytes + 1, tensors + 1)  # Any two neighbours together pass the split size.
    return shards * (later.nbytes + later.alignment)


def oversize_notes(files: Sequence[PlannedFile], split_bytes: int | None) -> Iterator[str]:
    if large := [file for file in files if split_bytes is not None and file.nbytes > split_bytes]:
        largest = max(large, key=lambda file: file.nbytes)
        yield (
            f"the split size is passed by {counted(len(large), 'shard')}, since a tensor or the metadata cannot be "
            f"cut: {largest.infos[0].name if largest.infos else 'the metadata'} needs {largest.nbytes} bytes"
        )


def _deal(metadata: Mapping[str, Any], infos: Sequence[TensorInfo], split_bytes: int) -> list[list[TensorInfo]]:
    """Fills each shard in turn, header included. The first may hold the metadata alone."""
    groups: list[list[TensorInfo]] = [[]]
    size = FileSize(_shard_keys(metadata, 0, 1, 1))
    for info in infos:
        size.add_tensor(info)
        if size.nbytes > split_bytes:
            groups.append([])
            size = FileSize(_shard_keys(metadata, 1, 1, 1), [info])
        groups[-1].append(info)
    return groups


def _shard_keys(metadata: Mapping[str, Any], index: int, count: int, tensors: int) -> dict[str, Any]:
    """Every shard starts with its place and the fingerprint, where `overwriting` looks for it."""
    own = {"split.no": np.uint16(index), "split.count": np.uint16(count), "split.tensors.count": np.int32(tensors)}
    own |= {key: metadata[key] for key in (FINGERPRINT_KEY, ALIGNMENT_KEY) if key in metadata}
    return {**own, **metadata} if index == 0 else own
