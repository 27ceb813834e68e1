"""Says what running a model will take, and refuses a run for which there is no room."""

import math
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal

from nybble._models.calibration.needs.room import Room
from nybble._models.calibration.needs.timing import Timing
from nybble._models.conversion import floats
from nybble._models.conversion.outline import first_count, layer_of
from nybble._models.conversion.plan import Item
from nybble._models.conversion.source import Shapes, Source
from nybble._models.conversion.work_folder import bytes_in
from nybble._system.memory import resident_bytes, spare_bytes
from nybble._text import counted


class Needs(Timing, Room):
    @classmethod
    def of(
        cls, source: Source, items: Sequence[Item], blocks: Sequence[Sequence[str]], output: str | None, **others: Any
    ) -> "Needs":
        def count(key: str) -> int:
            return first_count(source.metadata, f"{source.architecture}.{key}", 1) or 1

        by_name = {item.info.name: item for item in items}
        own = [[by_name[name] for name in names] for names in blocks]
        active, heads = count("expert_used_count") / count("expert_count"), count("attention.head_count")
        return cls(own, by_name[output] if output else None, list(items), active, heads, **others)

    def describe(self, run: str) -> str:
        memory = f"{decimal(resident_bytes() + self.memory_bytes())} of memory"
        on_gpu = f", {decimal(self.gpu_bytes())} on {self.device}" * (self.device.type == "cuda")
        disk = f"{decimal(self.disk_bytes())} of disk with the output"
        return f"{run} takes about {_duration(self.seconds())}, up to {memory}{on_gpu}, and {disk}"

    def check_memory(self) -> None:
        _check_spare(self.memory_bytes(), "up to")
        if self.device.type == "cuda":
            kept = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
            if (needed := self.gpu_bytes()) > (free := torch.cuda.mem_get_info(self.device)[0] + kept):
                raise MemoryError(
                    f"running this model takes up to {decimal(needed)}, and {self.device} has {decimal(free)}"
                )

    def check_disk(self, saved: Path) -> None:
        """`saved` is the folder for the saved work, which is beside everything else."""
        free = shutil.disk_usage(saved.parent).free + bytes_in(saved)
        if (needed := self.disk_bytes()) > free:
            raise OSError(
                f"the output, the activations and the saved work take about {decimal(needed)} in {saved.parent}, "
                f"which has {decimal(free)} free"
            )


def _check_spare(needed: int, bound: str) -> None:
    if needed > (spare := spare_bytes()):
        held = resident_bytes()
        raise MemoryError(
            f"running this model takes {bound} {decimal(held + needed)}, and {decimal(held + max(spare, 0))} can be "
            "had; a type and an importance file (--imatrix) need next to none"
        )


def check_shapes(shapes: Shapes, *, with_moments: bool) -> None:
    """Refuses, before any weight is at hand, a model whose largest block does not fit even in eight bits."""
    weights, moments = Counter[int | None](), 0
    for name, shape in shapes:
        if (layer := layer_of(name)) is not None and floats.is_weight_matrix(name, shape):
            weights[layer] += math.prod(shape)
            moments = max(moments, 4 * shape[-1] ** 2 * with_moments)
    _check_spare(max(weights.values(), default=0) + moments, "at least")


def _duration(seconds: float) -> str:
    """Two figures are more than the estimate deserves."""
    unit, length = ("hour", 3600) if seconds >= 2 * 3600 else ("minute", 60) if seconds >= 120 else ("second", 1)
    return counted(max(int(float(f"{seconds / length:.2g}")), 1), unit)
