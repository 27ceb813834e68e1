"""Which rows of a data set are taken. It goes by their numbers alone, so every form of a set gives the same."""

from dataclasses import dataclass

_RUNS = 64
"""Rows are taken in at most this many runs, so that most row groups of a large Parquet file stay unread."""
_FEWEST_ROWS = 1 << 14


@dataclass(frozen=True)
class Choice:
    tokens: int
    """How many are wanted. A row that is not empty has at least two, and at least half as many rows are taken."""
    spread: bool
    """Whether the runs are spread over the set, or are its first."""

    @property
    def run(self) -> int:
        return max(self.tokens, _FEWEST_ROWS) // _RUNS

    @property
    def most_rows(self) -> int:
        return self.run * _RUNS

    def gap(self, count: int) -> int:
        """The distance between the starts of two runs in a set of `count` rows.

        It doubles as the set grows, so a reader that does not know the count only ever has to drop rows.
        """
        return self.run << (max(count - 1, 0) // self.most_rows).bit_length() if self.spread else self.run

    def rows(self, count: int) -> list[int]:
        starts = range(0, count, self.gap(count))[:_RUNS]
        return [index for start in starts for index in range(start, min(start + self.run, count))]
