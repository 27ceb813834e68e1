"""A model whose parameters have no values yet, and where a file's matrices lie in them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import nybble as nb
from nybble._models.conversion.architectures.tensors import Floats, Indices
from nybble._models.conversion.parts import InParts, indices_from, of_experts, read_piece
from nybble._models.conversion.scales import Scaled
from nybble._models.conversion.source import Source, SourceTensor
from nybble._tensor import as_tensor
from nybble._text import blaming
from nybble.torch._vocabulary import Vocabulary


class Matrix(NamedTuple):
    """A matrix of the file: a tensor, or one expert or head of a stack."""

    name: str
    member: int | None = None


@dataclass(frozen=True, eq=False)
class Part:
    """Says that a matrix gives some or all of the outputs of a parameter. A parameter's parts give all of them."""

    matrix: Matrix
    parameter: str
    member: int | None = None
    """Which matrix of the parameter, if that is a stack."""
    transposed: bool = False
    """Whether the parameter is kept as [K, N]."""
    rows: Indices | None = None
    """The parameter's row for each of the part's, or None if the part is all of them in their order."""
    columns: Indices | None = None
    """The parameter's column for each of the matrix's."""
    own_rows: slice | None = None
    """Which of the matrix's rows are the part, where the file joins several parameters."""
    swapped: bool = False
    """Whether the file has the transpose, which an engine multiplies by other inputs than the model does."""
    fed_by: tuple[Matrix, Indices] | None = None
    """For a swapped part, the matrix whose outputs those inputs are, and its rows."""
    factors: Floats | None = None
    """What each of the part's outputs is multiplied by to give the parameter's, where the file has it scaled."""


class Network(ABC):
    """A subclass sets the attributes, and reads no weights until it is asked for one."""

    model: torch.nn.Module
    """Its parameters are f32 on the meta device, and its computed buffers have their values."""
    blocks: list[list[str]]
    """The modules that run one after the other, by name. An encoder and a decoder each have a list."""
    parts: list[Part]
    """Those of the blocks' matrices, the embedding and the output layer."""
    unhooked: list[str]
    """The other parameters, and the buffers that are stored."""
    output: str | None
    """The tensor that gives the logits, which may be the embedding. An encoder has none."""
    context: int
    vocabulary: Vocabulary
    tokens: int
    """How many tokens both the model and the file have a row for."""
    unmatched: Sequence[str] = ()
    """The weight matrices of the file that were not found in the model."""
    files: Sequence[Path] = ()
    """Those that decide what it computes, beside the source's."""

    def __init__(self, source: Source) -> None:
        self.tensors = {tensor.name: tensor for tensor in source.tensors}
        self.float_matrices: dict[str, str] = {}
        """For each unhooked parameter that is a matrix with the file's order of columns, its name in the file."""
        self._whole: tuple[str, NDArray[Any] | nb.Tensor] | None = None

    @abstractmethod
    def floats(self, parameter: str) -> torch.Tensor:
        """The values of one of the unhooked."""

    def prepare(self) -> None:  # noqa: B027  (Most have nothing left to do.)
        """Does what takes long, once all else has been checked. Only `context` and `vocabulary` are set before."""

    def call(self, ids: torch.Tensor, **options: Any) -> torch.Tensor:
        """The logits of `ids[windows, tokens]`, or an encoder's vectors."""
        return self.model(input_ids=ids, use_cache=False, **options)[0]  # type: ignore[no-any-return]

    def block_names(self) -> list[str]:
        return [name for blocks in self.blocks for name in blocks]

    def matrices_by_block(self) -> list[list[Matrix]]:
        places = {name: index for index, name in enumerate(self.block_names())}
        found: list[dict[Matrix, None]] = [{} for _ in places]
        for part in self.parts:
            if (block := block_of(part.parameter, places)) is not None:
                found[block][part.matrix] = None
        return [list(each) for each in found]

    def stored(self, matrix: Matrix) -> Scaled:
        """A matrix as the source has it, which may be quantized."""
        return self._scaled(matrix, as_tensor(self._read(matrix)))

    def values(self, matrix: Matrix) -> NDArray[Any]:
        """A matrix as floats, which are no wider than the source's."""
        values = self._read(matrix)
        return self._scaled(matrix, values).floats() if isinstance(values, nb.Tensor) else values

    def _scaled(self, matrix: Matrix, stored: nb.Tensor) -> Scaled:
        tensor, member = self.tensors[matrix.name], matrix.member or 0
        scale = of_experts(tensor.scale, tensor.shape, range(member, member + 1))
        return Scaled(stored, None if scale is None else scale.ravel())

    def _read(self, matrix: Matrix) -> NDArray[Any] | nb.Tensor:
        tensor, member = self.tensors[matrix.name], matrix.member
        if member is None:
            return read_finite(tensor, range(tensor.shape[0]))
        if isinstance(tensor.read, InParts):
            return read_finite(tensor, range(member, member + 1))[0]
        if self._whole is None or self._whole[0] != matrix.name:
            self._whole = matrix.name, read_finite(tensor, range(tensor.shape[0]))
        return self._whole[1][member]


def block_of(parameter: str, places: dict[str, int]) -> int | None:
    """The number of the block that a parameter is in, given the blocks' numbers by name."""
    words = parameter.split(".")
    return next((places[name] for end in range(1, len(words)) if (name := ".".join(words[:end])) in places), None)


def read_finite(tensor: SourceTensor, piece: range) -> NDArray[Any] | nb.Tensor:
    """Reads a range of the first axis, which must be all of it unless the tensor can be read in parts."""
    values = read_piece(tensor.read, piece)
    if isinstance(values, np.ndarray) and not np.isfinite(values).all():
        index = np.argwhere(~np.isfinite(values))[0].tolist()
        with blaming(tensor.origin), indices_from(piece.start):
            raise ValueError(f"the value at index {index} is {values[tuple(index)]}")
    return values


def names_of(matrices: Sequence[Matrix]) -> list[str]:
    return list(dict.fromkeys(matrix.name for matrix in matrices))
