"""Lets a model write the text on which it is calibrated. It is seeded, so the same run gives the same text."""

import math
from collections.abc import Generator
from pathlib import Path

import torch

from nybble._models.calibration.encoding import Encoder
from nybble._models.calibration.matched.network import MatchedNetwork
from nybble._models.calibration.network import Network
from nybble._models.calibration.own_text.copies import MappedCopy, OriginalsCopy
from nybble._models.calibration.own_text.openings import Openings
from nybble._models.calibration.own_text.sampling import cache_bytes_of_row, sample
from nybble._models.calibration.text import window_length
from nybble._models.conversion.architectures.base import EMBEDDING
from nybble._models.conversion.running import check_generates
from nybble._models.conversion.source import Source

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
_ADVICE = "give calibration a text file"


class OwnText:
    """The constructor checks that the model can write, and reads no weights. The copy will lie in `folder`."""

    def __init__(self, source: Source, network: Network, least: int, most: int, folder: Path | None) -> None:
        check_generates(source.metadata, _ADVICE)
        if any(tensor.name.startswith("enc.") for tensor in source.tensors):
            raise ValueError(f"{source.metadata.origin} has an encoder, so it cannot write a text alone; {_ADVICE}")
        length = window_length(source.metadata, network.context, least, most)
        self.shape = most // length, length
        self._rows, self._row_length = self.shape[0] * _ROWS_PER_WINDOW, math.ceil(length / _ROWS_PER_WINDOW)
        self._copy = (
            OriginalsCopy(source, network.original)
            if isinstance(network, MatchedNetwork)
            else MappedCopy(source, folder)
        )
        self.file_bytes, self._network = self._copy.file_bytes, network
        self._cache_bytes = max(_CACHE_BYTES, int(_CACHE_SHARE * self._copy.nbytes))
        with Encoder(network.vocabulary) as encoder:
            self._openings, self._end = Openings(encoder, self._row_length // 2), encoder.end
        self.notes = self._openings.notes

    def operations(self) -> float:
        """Roughly how many multiply-adds of a large product on nybble's kernels take as long as `write`."""
        return self._copying() + self._copy.weights_per_token * math.prod(self.shape) * _SLOWNESS

    def peak_bytes(self) -> int:
        """Roughly the most memory that `write` takes, which leaves out the pages of a mapped file."""
        rows, (tokens, width) = min(self._rows, _MOST_ROWS_AT_ONCE), self._network.tensors[EMBEDDING].shape
        cache = rows * self._row_length * len(self._network.block_names()) * 2 * width * 4
        return min(cache, self._cache_bytes) + self._copy.memory_bytes + 3 * rows * tokens * 4

    def write(self) -> Generator[float | torch.Tensor, None, None]:
        """Yields the share that is done, now and then, and at last [windows, tokens]."""
        copied = self._copying() / self.operations()
        model = yield from self._copy.make(copied)
        stops = model.generation_config.eos_token_id
        ends = {*self._end, *(stops if isinstance(stops, list) else [stops])}
        at_once = min(max(self._cache_bytes // cache_bytes_of_row(model, self._row_length), 1), _MOST_ROWS_AT_ONCE)
        rows = torch.empty(self._rows, self._row_length, dtype=torch.long)
        first = 0
        for batch in rows.tensor_split(math.ceil(self._rows / at_once)):
            openings = [self._openings.of_row(row) for row in range(first, first + len(batch))]
            for done in sample(model, batch, first, openings, ends, self._end, self._network.tokens):
                yield copied + (1 - copied) * (first + done * len(batch)) / self._rows
            first += len(batch)
        rows[:, -len(self._end) :] = torch.tensor(self._end)
        yield rows.view(self.shape[0], -1)[:, : self.shape[1]].contiguous()

    def _copying(self) -> float:
        return self._copy.weights * _TOKENS_PER_QUANTIZING
