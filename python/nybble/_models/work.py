"""Turns the finished steps of a long job into progress."""

from collections.abc import Callable
from dataclasses import dataclass

Progress = Callable[[float, str], None]
"""A callback that is given the share of the work that is done, and what was done last."""
Tell = Callable[[str], None]
"""A callback that is given a note which cannot wait for the end."""


@dataclass(frozen=True)
class Step:
    work: float
    """In seconds that a model is expected to run for, or in weights where none runs."""
    what: str


class Work:
    def __init__(self, progress: Progress, total: float) -> None:
        self._progress, self._done, self._total = progress, 0.0, total or 1
        progress(0, "starting")

    def advance(self, step: Step) -> None:
        self._done += step.work
        self._progress(min(self._done / self._total, 1), step.what)
