"""Lets a model write the text on which it is calibrated. It is seeded, so the same run gives the same text."""

import math
from collections.abc import Generator
from pathlib import Path

import torch

from nybble._models.calibration.encoding import Encoder
from nybble._models.calibration.network import Network
from nybble._models.calibration.own_text.openings import Openings
from nybble._models.calibration.own_text.quick_copy import QuickCopy
from nybble._models.calibration.own_text.sampling import cache_bytes_of_row, sample
from nybble._models.calibration.text import window_length
from nybble._models.conversion.architectures.base import EMBEDDING
from nybble._models.conversion.running import check_generates
from nybble._models.conversion.source import Source
from nybble._models.conversion.tokenizer import ends

# A window is written as two rows. That halves the steps and the work of attention, and doubles the openings.
_ROWS_PER_WINDOW = 2
_MOST_ROWS_AT_ONCE = 64
# The cache may take this much, or a share of the copy's size. What is spare does not count, since torch's sums may
# differ with the size of a batch, and the text with them.
_CACHE_BYTES = 1 << 30
_CACHE_SHARE = 0.25
# The products of so few rows, and attention, take about this many times as long as those of whole windows.
_SLOWNESS = 3
_TOKENS_PER_QUANTIZING = 500
"""Making the copy takes as long as multiplying the weights by this many tokens."""


class OwnText:
    """The constructor checks that the model can write, and reads no weights. The copy will lie in `folder`."""

    def __init__(self, source: Source, network: Network, least: int, most: int, folder: Path | None) -> None:
        check_generates(source.metadata, "give calibration a text file")
        length = window_length(source.metadata, network.context, least, most)
        self.shape = most // length, length
        self._rows, self._row_length = self.shape[0] * _ROWS_PER_WINDOW, math.ceil(length / _ROWS_PER_WINDOW)
        self._copy = QuickCopy(source, folder)
        self.file_bytes = self._copy.nbytes
        self._vocabulary, self._width = next(tensor.shape for tensor in source.tensors if tensor.name == EMBEDDING)
        self._layers = source.metadata.count(f"{source.architecture}.block_count")
        self._cache_bytes = max(_CACHE_BYTES, int(_CACHE_SHARE * self._copy.nbytes))
        size = self._vocabulary
        with Encoder(network.vocabulary) as encoder:
            self._openings = Openings(encoder, self._row_length // 2)
            self._end = encoder.end
        self._ends = {*ends.end_token_ids(source.metadata, size), *ends.llama_cpp_ends(source.metadata, size)}
        self.notes = self._openings.notes

    def operations(self) -> float:
        """Roughly how many multiply-adds of a large product on nybble's kernels take as long as `write`."""
        return self._copying() + self._copy.weights_per_token * math.prod(self.shape) * _SLOWNESS

    def peak_bytes(self) -> int:
        """Roughly the most memory that `write` takes. Most of the copy stays in its file, and is not counted."""
        rows = min(self._rows, _MOST_ROWS_AT_ONCE)
        cache = min(rows * self._row_length * self._layers * 2 * self._width * 4, self._cache_bytes)
        return cache + self._copy.nbytes // 4 + 3 * rows * self._vocabulary * 4

    def write(self) -> Generator[float | torch.Tensor, None, None]:
        """Yields the share that is done, now and then, and at last [windows, tokens]."""
        copied = self._copying() / self.operations()
        model = yield from self._copy.make(copied)
        at_once = min(max(self._cache_bytes // cache_bytes_of_row(model, self._row_length), 1), _MOST_ROWS_AT_ONCE)
        rows = torch.empty(self._rows, self._row_length, dtype=torch.long)
        first = 0
        for batch in rows.tensor_split(math.ceil(self._rows / at_once)):
            openings = [self._openings.of_row(row) for row in range(first, first + len(batch))]
            for done in sample(model, batch, first, openings, self._ends, self._end):
                yield copied + (1 - copied) * (first + done * len(batch)) / self._rows
            first += len(batch)
        rows[:, -len(self._end) :] = torch.tensor(self._end)
        yield rows.view(self.shape[0], -1)[:, : self.shape[1]].contiguous()

    def _copying(self) -> float:
        return self._copy.weights * _TOKENS_PER_QUANTIZING
