"""A run of a model, as far as the shapes of its matrices and the counts of its tokens tell."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from nybble._models.calibration.inputs import Batch
from nybble._models.calibration.sequential import is_quick
from nybble._models.conversion import floats, mixes
from nybble._models.conversion.plan import Item

SHARERS = ("*attn_[kv]", "*ffn_gate", "*ffn_gate_exps", "*ffn_gate_shexp")
"""The matrices that have the input of another, and so its moments."""


class Tokens(NamedTuple):
    fitted: int
    judged: int
    batches: int
    at_once: int
    """The most in one batch."""
    window: int

    @classmethod
    def of(cls, batches: Sequence[Batch]) -> "Tokens | None":
        if not batches:
            return None
        sizes = [batch.ids.numel() for batch in batches]
        judged = sum(batch.ids.numel() for batch in batches if batch.kind == "judged")
        return cls(sum(sizes) - judged, judged, len(sizes), max(sizes), batches[0].ids.shape[1])


class Extra(NamedTuple):
    """What writing the model's own text takes, on the CPU."""

    multiply_adds: float = 0
    memory: int = 0
    disk: int = 0


@dataclass(frozen=True)
class Job:
    """With a size, the items have the formats that the size allows for all."""

    blocks: Sequence[Sequence[Item]]
    output: Item | None
    items: Sequence[Item]
    active: float
    """The share of the experts that a token takes."""
    heads: int
    device: torch.device
    calibrating: Tokens | None
    measuring: Tokens | None
    formats: Mapping[str, Sequence[str]]
    """Those that measuring tries, by tensor."""
    writing: Extra

    def _uses(self, item: Item) -> float:
        """How many of a tensor's matrices a token is multiplied by."""
        return sides_of(item)[0] * (self.active if floats.matches(item.info.name, mixes.EXPERTS) else 1)

    def _is_quick(self, item: Item) -> bool:
        return is_quick(item, is_precise=bool(self.calibrating and self.measuring))

    def _width(self) -> int:
        return max((min(sides_of(item)[1:]) for item in self._block_items()), default=0)

    def _block_items(self) -> list[Item]:
        return [item for block in self.blocks for item in block]

    def _run_items(self) -> list[Item]:
        return [*self._block_items(), *filter(None, [self.output])]


def moved_in(block: Sequence[Item]) -> Item | None:
    """The matrix that calibration is likely to move. It finds out for certain by trying."""
    if any(floats.matches(item.info.name, mixes.EXPERTS) for item in block):
        return None
    return next((item for item in block if item.rounds and floats.matches(item.info.name, ("*ffn_down",))), None)


def sides_of(item: Item) -> tuple[int, int, int]:
    """How many matrices a tensor has, and their rows and columns."""
    *stack, rows, depth = item.info.shape
    return math.prod(stack), rows, depth


def size_of(item: Item) -> int:
    return math.prod(item.info.shape)
