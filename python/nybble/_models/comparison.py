"""What a quantized file has lost against its original."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nybble as nb
from nybble._conversion.report import TensorReport
from nybble._dtypes import FLOAT_FORMATS, PLAIN_FORMATS, format_of
from nybble._formats import format_info
from nybble._gguf import PathLike, require_known_types, without_leading_ones
from nybble._models.conversion.architectures import drafting
from nybble._models.conversion.architectures.base import EMBEDDING, OUTPUT
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.fused import joined_as
from nybble._models.conversion.locate import open_source
from nybble._models.conversion.parts import InParts
from nybble._models.conversion.scales import Scale, Scaled, idle_scales, read_scales, sum_of_squares, without_scales
from nybble._models.conversion.source import SourceTensor
from nybble._models.conversion.tokenizer.stored import rows_left_by_cutting, same_vocabulary
from nybble._models.conversion.unsupported_keys import unsupported_keys
from nybble._tensor import as_tensor
from nybble._text import blaming


@dataclass(frozen=True)
class Estimate:
    value: float
    uncertainty: float
    """One standard error."""


@dataclass(frozen=True)
class Predictions:
    tokens: int
    """How many tokens were scored."""
    kl_divergence: Estimate
    perplexity: Estimate
    original_perplexity: Estimate
    perplexity_ratio: Estimate
    top_token_agreement: Estimate


@dataclass(frozen=True)
class Vectors:
    """How near an encoder's vector for each token is to the original's."""

    tokens: int
    cosine_similarity: Estimate
    relative_error: Estimate


class Comparison:
    """An original model and a quantized file. The constructor checks that the two are the same model."""

    def __init__(self, original: PathLike, quantized: PathLike, revision: str | None = None) -> None:
        self.file = nb.load(quantized)
        require_known_types(self.file)
        self.original = open_source(original, revision)
        other = f"{quantized} was not made from {original}"
        self._scales = read_scales(self.file, quantized)
        both = self.original.metadata, Fields(self.file.metadata, os.fspath(quantized))
        # Reading a checkpoint leaves out its draft layers, which another converter's file may have.
        drafts = drafting.file_prefixes(both[1]) if drafting.NOTE in self.original.notes else ()
        infos = without_scales(self.file.infos, self._scales)
        infos = {name: info for name, info in infos.items() if not name.startswith(drafts)}
        self._tensors = joined_as({tensor.name: tensor for tensor in self.original.tensors}, infos)
        for tensors in (infos, self._tensors):
            for name in list(idle_scales(tensors)):
                del tensors[name]
        if OUTPUT in self.file and EMBEDDING in self._tensors:  # Some converters store a tied matrix twice.
            self._tensors.setdefault(OUTPUT, self._tensors[EMBEDDING])
        self.rows = rows_left_by_cutting(*both)
        """How many tokens are compared, if not all."""
        for name in {**self._tensors, **infos}:
            if name not in self._tensors or name not in self.file:
                raise ValueError(f"{other}: only one of them has tensor {name}")
            shape, expected = self.file.infos[name].shape, self._tensors[name].shape
            if self._compared_shape(name, shape) != self._compared_shape(name, expected):
                raise ValueError(f"{other}: tensor {name} has shape {list(shape)} and not {list(expected)}")
            for path, format in ((quantized, self.file.infos[name].format), (original, self._tensors[name].format)):
                if not (format_info(format).computable or format in PLAIN_FORMATS):
                    raise ValueError(f"{path}: tensor {name} is {format}, a format that nybble cannot decode")
        for own, others in (both, both[::-1]):
            # The same weights mean something else under such a key, so they compare only if both files have it.
            for key, meaning in unsupported_keys(own):
                if not np.array_equal(own.get(key), others.get(key)) and not (
                    drafts and key == drafting.count_key(own)
                ):
                    raise ValueError(f"{own.origin}: {key} stands for {meaning}, and {others.origin} differs in it")
        if not same_vocabulary(*both, self.rows):
            raise ValueError(f"{other}: their vocabularies differ")

    def __len__(self) -> int:
        return len(self._tensors)

    def tensors(self) -> Iterator[TensorReport]:
        for name, tensor in self._tensors.items():
            info, stored = self.file.infos[name], Scaled(_decodable(self.file[name]), self._scales.get(name))
            if rows := self._compared_rows(name, info.shape):
                stored, tensor = Scaled(stored.stored[:rows], stored.scale), _first_rows(tensor, rows)
            with blaming(tensor.origin):
                error = _error(stored, tensor)
            yield TensorReport(info.name, info.shape, info.format, info.nbytes, error, None)

    def _compared_rows(self, name: str, shape: tuple[int, ...]) -> int | None:
        return self.rows if name in (EMBEDDING, OUTPUT) and len(shape) == 2 else None

    def _compared_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        rows = self._compared_rows(name, shape)
        return (min(rows, shape[0]), shape[1]) if rows else without_leading_ones(shape)


def _first_rows(tensor: SourceTensor, rows: int) -> SourceTensor:
    return replace(tensor, shape=(min(rows, tensor.shape[0]), tensor.shape[1]), read=lambda: tensor.read()[:rows])


def _error(stored: Scaled, tensor: SourceTensor) -> float:
    """The relative error of a tensor. Memory holds one expert of a stack at a time."""
    shape, read = stored.stored.shape, tensor.read
    if not (isinstance(read, InParts) and len(shape) > 2 and shape == tensor.shape):
        return stored.error(_floats(read(), tensor.scale).reshape(shape))
    squared_error = squares = 0.0
    for expert in range(len(stored.stored)):
        scale = None if tensor.scale is None else tensor.scale[expert]
        original = np.asarray(_floats(read.part(range(expert, expert + 1))[0], scale), np.float32)
        squared_error += sum_of_squares(stored[expert].floats() - original)
        squares += sum_of_squares(original)
    return math.sqrt(squared_error / squares) if squares else math.inf if squared_error else 0.0


def _floats(values: nb.Tensor | NDArray[Any], scale: Scale | None) -> NDArray[Any]:
    if isinstance(values, np.ndarray) and format_of(values.dtype) in FLOAT_FORMATS:
        return values
    return Scaled(_decodable(values), scale).floats()


def _decodable(values: nb.Tensor | NDArray[Any]) -> nb.Tensor:
    """Integers, such as a table of each token's experts, are compared as floats."""
    is_other = isinstance(values, np.ndarray) and format_of(values.dtype) not in FLOAT_FORMATS
    return as_tensor(np.asarray(values, np.float32) if is_other else values)
