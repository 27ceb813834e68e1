"""What a quantized file has lost against its original."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

import nybble as nb
from nybble._gguf import PathLike
from nybble._tensor import plain_tensor, relative_error
from nybble.conversion.locate import open_source
from nybble.conversion.report import TensorReport

_VOCABULARY_KEY = "tokenizer.ggml.tokens"


@dataclass(frozen=True)
class Estimate:
    value: float
    uncertainty: float
    """One standard error."""


@dataclass(frozen=True)
class Predictions:
    tokens: int
    """How many were scored."""
    kl_divergence: Estimate
    perplexity: Estimate
    original_perplexity: Estimate
    perplexity_ratio: Estimate
    top_token_agreement: Estimate


class Comparison:
    """Making one checks that the two are the same model."""

    def __init__(self, original: PathLike, quantized: PathLike) -> None:
        self.file = nb.load(quantized)
        self.original = open_source(original)
        other = f"{quantized} was not made from {original}"
        shapes = {tensor.name: tensor.shape for tensor in self.original.tensors}
        for name in {**shapes, **self.file.infos}:
            if name not in shapes or name not in self.file:
                raise ValueError(f"{other}: only one of them has tensor {name}")
            if (shape := self.file.infos[name].shape) != shapes[name]:
                raise ValueError(f"{other}: tensor {name} has shape {list(shape)} and not {list(shapes[name])}")
        vocabularies = (list(each.metadata.get(_VOCABULARY_KEY, ())) for each in (self.original, self.file))
        if next(vocabularies) != next(vocabularies):
            raise ValueError(f"{other}: their vocabularies differ")

    def tensors(self) -> Iterator[TensorReport]:
        for tensor in self.original.tensors:
            info, stored, values = self.file.infos[tensor.name], self.file[tensor.name], tensor.read()
            with tensor.blamed():
                error = relative_error(
                    plain_tensor(stored) if isinstance(stored, np.ndarray) else stored,
                    values if isinstance(values, np.ndarray) else nb.dequantize(values),
                )
            yield TensorReport(info.name, info.shape, info.format, info.nbytes, error, None)
