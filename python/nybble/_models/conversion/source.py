"""A model to be converted, in GGUF's terms, whatever it is stored as."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nybble as nb
from nybble._dtypes import FLOAT_FORMATS
from nybble._gguf import GgufFile, require_known_types
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.parts import InParts, of_experts, read_piece
from nybble._models.conversion.scales import Scale, Scaled, read_scales, without_scales
from nybble._tensor import as_tensor

Shapes = Iterable[tuple[str, tuple[int, ...]]]
"""Tensors' names, each with its shape."""


@dataclass(frozen=True)
class SourceTensor:
    name: str
    shape: tuple[int, ...]
    format: str
    """The format in which it is written, unless the mix chooses one for it."""
    origin: str
    """The file and the name that the user knows it by, for messages."""
    read: Callable[[], "NDArray[Any] | nb.Tensor"]
    """A function that reads its values, which take memory only until the result is dropped."""
    scale: Scale | None = None
    """What the values of a quantized matrix are to be multiplied by. A float one is read with its scale applied."""
    quantized_by: str | None = None
    """The kind of checkpoint, such as GPTQ, whose codes it is read from."""
    exact: "SourceTensor | None" = None
    """Those codes in a format that holds them without loss, if there is one."""

    @property
    def quantized_as(self) -> str | None:
        """The name of the rounding that its values have been through, if any."""
        return self.quantized_by or (None if self.format in FLOAT_FORMATS else self.format)

    def floats(self) -> NDArray[np.float32]:
        return Scaled(as_tensor(self.read()), self.scale).floats()

    def floats_of(self, piece: range) -> NDArray[np.float32]:
        return Scaled(as_tensor(read_piece(self.read, piece)), of_experts(self.scale, self.shape, piece)).floats()


@dataclass(frozen=True)
class Source:
    metadata: Fields
    tensors: list[SourceTensor]
    weight_files: list[Path]
    other_files: list[Path]
    """The other files that decide what the model computes."""
    notes: list[str]
    card: Path | None = None
    """The file that describes the model, if there is one."""

    @property
    def architecture(self) -> str:
        """The name that the file gives itself. Those of stable-diffusion.cpp give none."""
        return self.metadata.text("general.architecture") if "general.architecture" in self.metadata else "unknown"

    @property
    def files(self) -> list[Path]:
        """All the files that were read."""
        return [*self.weight_files, *self.other_files, *([self.card] if self.card else [])]


def open_gguf(path: Path) -> Source:
    file = nb.load(path)
    require_known_types(file)
    if not file.infos:
        raise ValueError(f"{path} holds no tensors; expected a model's weights")
    scales = read_scales(file, path)
    tensors = [_tensor_of(file, path, name, scales.get(name)) for name in without_scales(file.infos, scales)]
    return Source(Fields(file.metadata, path), tensors, list(file.paths), [], [])


def _tensor_of(file: GgufFile, path: Path, name: str, scale: Scale | None) -> SourceTensor:
    info = file.infos[name]
    in_parts = InParts(info.shape[0], lambda indices: file[name][indices.start : indices.stop])
    read = in_parts if len(info.shape) > 1 else partial(file.__getitem__, name)
    tensor = SourceTensor(name, info.shape, info.format, f"{path}: tensor {name}", read, scale)
    if scale is not None and info.format in FLOAT_FORMATS:
        return replace(tensor, format="f32", read=InParts(info.shape[0], tensor.floats_of), scale=None)
    return tensor
