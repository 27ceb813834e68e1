"""An even sample of the inputs of each matrix, drawn while they pass and kept on a spool.

Each row draws a *lot* between 0 and 1, and the sample is the rows with the least. How many rows will come is not known,
so one is written if it is in the sample so far, and reading leaves out those that have dropped out since.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from nybble.torch._calibration.moments import FEWEST_TOKENS
from nybble.torch._calibration.spool import Spool

MOST_TOKENS = 16384
_JUDGED_TOKENS = 256
_MOST_JUDGED_SHARE = 1 / 8


class Sample(NamedTuple):
    """Matrices that were given the same rows, such as Q, K and V, have equal samples, and so share their moments."""

    tokens: int = 0
    """How many rows it was drawn from."""
    keys: tuple[int, ...] = ()


def pooled(samples: Iterable[Sample]) -> Sample:
    distinct = dict.fromkeys(samples)
    return Sample(sum(each.tokens for each in distinct), tuple(key for each in distinct for key in each.keys))


class Samples:
    def __init__(self, spool: Spool, room_bytes: float) -> None:
        self.nbytes = 0
        """What the samples take, or would if there were room."""
        self._spool, self._room_bytes, self._count = spool, room_bytes, 0
        self._latest: tuple[int, torch.Tensor] | None = None
        spool.clear()

    @property
    def have_overflowed(self) -> bool:
        """If so they cannot be read, and only their size is still counted."""
        return self.nbytes > self._room_bytes

    def extended(self, sample: Sample, x: torch.Tensor) -> Sample:
        """The lots depend on the sample alone, so it is the same whichever other matrices are watched."""
        tokens, latest = sample.tokens + len(x), self._latest
        if latest is None or latest[0] != sample.tokens or not _are_equal(latest[1], x):
            lots = torch.rand(
                len(x), generator=torch.Generator().manual_seed(sample.tokens), dtype=torch.float32, device="cpu"
            )
            drawn = lots < MOST_TOKENS / tokens
            self._count, self._latest = self._count + 1, (sample.tokens, x.clone())
            self.nbytes += int(drawn.sum()) * x[0].nbytes
            if not self.have_overflowed:
                self._spool[self._count] = lots[drawn], x[drawn.to(x.device)].cpu()
        return Sample(tokens, (*sample.keys, self._count))

    def read(self, sample: Sample, device: torch.device) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields f32 rows to fit to, and rows to judge on. Where there are few, all of them serve for both."""
        drawn_below = min(MOST_TOKENS / sample.tokens, 1)
        judged_below = min(_JUDGED_TOKENS / sample.tokens, _MOST_JUDGED_SHARE)
        for key in sample.keys:
            lots, x = self._spool[key]
            if sample.tokens < 4 * FEWEST_TOKENS:
                fitted = judged = x
            else:
                fitted, judged = x[(lots >= judged_below) & (lots < drawn_below)], x[lots < judged_below]
            yield fitted.to(device, torch.float32), judged.to(device, torch.float32)


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return (first.dtype, first.device) == (second.dtype, second.device) and torch.equal(first, second)
