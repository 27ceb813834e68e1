"""The memory, the disk and the time that running a model will take, from the shapes of its matrices.

Time is a count of each kind of operation, priced by `speeds`. Progress is counted in the same seconds.
"""

import math
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.filesize import decimal

from nybble._gguf import tensor_info
from nybble._models.calibration import sensitivity
from nybble._models.calibration.inputs import Batch
from nybble._models.calibration.speeds import CALL, FLOAT, INT8, VALUE, seconds_each
from nybble._models.conversion import floats, mixes
from nybble._models.conversion.architectures.base import EMBEDDING
from nybble._models.conversion.outline import first_count, layer_of
from nybble._models.conversion.parts import InParts
from nybble._models.conversion.plan import Item
from nybble._models.conversion.source import Shapes, Source
from nybble._models.conversion.work_folder import bytes_in
from nybble._text import counted
from nybble.torch._calibration.across_rows import WIDEST_BAND
from nybble.torch._calibration.outer_products import CHUNK_TOKENS
from nybble.torch._room import resident_bytes, spare_bytes

Count = Counter[str]
"""Operations by kind, as `speeds` names them."""

_SHARERS = ("*attn_[kv]", "*ffn_gate", "*ffn_gate_exps", "*ffn_gate_shexp")
"""The matrices that have the input of another, and so its moments."""
# Libraries' own buffers, freed memory that the allocator keeps, and the pieces that are on their way to the file.
_OTHER_BYTES = 250e6
_BYTES_PER_THREAD = 8e6
_CUDA_BYTES = 1e9
"""A guess at what CUDA's libraries and torch's allocator take, on each side."""
_CALLS_PER_PRODUCT = 150
_CALLS_PER_ROUNDING = 5000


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
class Needs:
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

    # Time

    def seconds(self) -> float:
        own = (self.writing_seconds(), self.measuring_seconds(), *self.calibrating_seconds())
        return sum(own) + sum(self.streaming_seconds().values())

    def writing_seconds(self) -> float:
        return self.writing.multiply_adds * seconds_each(INT8, torch.device("cpu"))

    def measuring_seconds(self) -> float:
        return self._priced(self._measuring_count(self.measuring)) if self.measuring else 0

    def calibrating_seconds(self) -> list[float]:
        """For each block, and then the output layer."""
        if not (tokens := self.calibrating):
            return [0] * (len(self.blocks) + 1)
        counts = (*(self._block_count(block, tokens) for block in self.blocks), self._output_count(tokens))
        return list(map(self._priced, counts))

    def streaming_seconds(self) -> dict[str, float]:
        """For reading each tensor, searching it unless calibration does, finding its error, and writing it."""
        fitted = {item.info.name for item in self._run_items()} if self.calibrating else set()
        return {
            item.info.name: self._priced(
                _count({VALUE: 4, item.info.format: item.rounds and item.info.name not in fitted}, _size(item))
            )
            for item in self.items
        }

    def _priced(self, count: Count) -> float:
        return sum(number * seconds_each(kind, self.device) for kind, number in count.items() if number)

    def _pass_count(self, items: Iterable[Item], tokens: int, batches: int, kind: str = INT8) -> Count:
        """The products, and the norms, attention and activations between them, which go by the values that flow."""
        count = Count()
        for item in items:
            members, rows, depth = _sides(item)
            count += _count({kind: rows * depth, VALUE: 3 * (rows + depth)}, tokens * self._uses(item))
            count += _count({CALL: _CALLS_PER_PRODUCT}, batches * members)
        return count

    def _fitting_count(self, item: Item, tokens: int) -> Count:
        """Summing the moments, factoring them, and rounding by them."""
        members, rows, depth = _sides(item)
        count = _count({item.info.format: rows * depth, FLOAT: rows * depth**2 / 2, CALL: _CALLS_PER_ROUNDING}, members)
        if not floats.matches(item.info.name, _SHARERS):
            count += _count({INT8: depth**2 / 2, VALUE: 8 * depth}, tokens * self._uses(item))
            count += _count({FLOAT: depth**3 / 6, VALUE: 16 * depth**2}, members)
        return count

    def _block_count(self, block: Sequence[Item], tokens: Tokens) -> Count:
        total = tokens.fitted + tokens.judged
        count = _count({VALUE: 10}, sum(map(_size, block)))
        for item in block:
            count += self._pass_count([item], total, tokens.batches, INT8 if _is_quick(item) else FLOAT)
            count += self._fitting_count(item, tokens.fitted) if item.rounds else Count()
        if moved := _moved(block):
            _, rows, depth = _sides(moved)
            count += self._pass_count([*block, moved, moved], total, tokens.batches)
            count += _count({INT8: rows * depth**2})
        return count

    def _output_count(self, tokens: Tokens) -> Count:
        if not ((item := self.output) and item.rounds):
            return Count()
        count = self._fitting_count(item, tokens.fitted) + _count({item.info.format: 1, VALUE: 8}, _size(item))
        count += self._pass_count([item], 3 * tokens.judged, 0, FLOAT)
        if item.info.name == EMBEDDING:
            count += self._pass_count(self._block_items(), 2 * tokens.judged, 4)
        return count

    def _measuring_count(self, tokens: Tokens) -> Count:
        """Two passes forward and one back, then each format on a sample of each matrix's rows."""
        total, items = tokens.fitted, self._run_items()
        count = self._pass_count(items, 2 * total, 2 * tokens.batches)
        count += self._pass_count(items, total, tokens.batches, FLOAT)
        count += _count({VALUE: 8 + tokens.batches}, sum(map(_size, items)))
        for item in (item for item in items if self.formats.get(item.info.name)):
            members, rows, depth = _sides(item)
            tried, own = min(members, sensitivity.EXPERTS), total * self._uses(item) / members
            for format in self.formats[item.info.name]:
                each = {format: 1, INT8: own, FLOAT: depth / 2 * bool(self.calibrating)}
                count += _count(each, tried * sensitivity.ROWS * depth)
                count += _count({VALUE: own * depth, CALL: _CALLS_PER_PRODUCT}, tried)
            if self.calibrating:
                band = min(rows, WIDEST_BAND)
                count += _count({INT8: total * band, FLOAT: 2 * band**2, VALUE: 8 * total}, rows * (members == 1))
                count += _count(
                    {INT8: own * depth**2 / 2, FLOAT: depth**3 / 6, VALUE: 8 * depth * (depth + own)}, tried
                )
        return count

    # Memory

    def memory_bytes(self) -> int:
        """The most that the process grows by. With a GPU, it still reads the matrices and holds the rounded ones."""
        working = self._working_bytes()
        if self.device.type == "cuda":
            rounded = max((sum(item.info.nbytes for item in block) for block in self.blocks), default=0)
            working = self._read_bytes() + 2 * rounded + _CUDA_BYTES
        other = _OTHER_BYTES + _BYTES_PER_THREAD * torch.get_num_threads()
        return int(other + max(working, self._read_bytes(), self.writing.memory))

    def gpu_bytes(self) -> int:
        """A GPU gets each matrix in f32, to search it or to multiply back by it."""
        largest = max(math.prod(_sides(item)[1:]) for item in self._run_items())
        return int(self._working_bytes() + 4 * largest + _CUDA_BYTES)

    def _read_bytes(self) -> float:
        return max(_one_read(item) + 2 * item.info.nbytes for item in self.items)

    def _working_bytes(self) -> float:
        width, stages = self._width(), [0.0]
        runs = list(filter(None, (self.calibrating, self.measuring)))
        source_bytes = max(_source_bytes(item) / _size(item) for item in self._run_items())
        rows = source_bytes * width * sum(tokens.fitted + tokens.judged for tokens in runs)  # Of the embedding.
        for tokens in runs:
            is_fitting = tokens is self.calibrating
            kept = rows + (0 if is_fitting else 4 * width * tokens.fitted)  # The gradients at those rows.
            stages += [kept + self._block_bytes(block, tokens, is_fitting) for block in self.blocks if block]
            stages += [kept + self._output_bytes(self.output, tokens, is_fitting)] if self.output else []
        return max(stages)

    def _block_bytes(self, block: Sequence[Item], tokens: Tokens, is_fitting: bool) -> float:
        """The block's weights and the rounded ones, and either a batch's activations or one matrix's moments."""
        held = sum(_held(item) + is_fitting * item.info.nbytes for item in block)
        moved = _moved(block)
        held += is_fitting * (sum if moved else max)(item.info.nbytes for item in block)  # Packed, or stacked.
        flowing = sum(sum(_sides(item)[1:]) * self._uses(item) for item in block) + 2 * self.heads * tokens.window
        passing = 4 * tokens.at_once * flowing * (1 if is_fitting else 2)
        return held + max(passing, *(self._matrix_bytes(item, tokens, is_fitting, moved) for item in block))

    def _matrix_bytes(self, item: Item, tokens: Tokens, is_fitting: bool, moved: Item | None = None) -> float:
        _, rows, depth = _sides(item)
        moments = 4 * depth**2 if self.calibrating else 0
        if not is_fitting:
            inputs, gradients = 4 * (3 * tokens.fitted + 4 * CHUNK_TOKENS) * depth, 8 * tokens.fitted * rows
            return moments + _one_read(item) + inputs + gradients
        chunk = min(CHUNK_TOKENS + min(tokens.at_once, CHUNK_TOKENS), tokens.fitted)
        summing, rounding = 4 * (3 * chunk + tokens.judged) * depth, _one_read(item) + 4 * 2 * tokens.judged * depth
        rounding += 4 * rows * depth * bool(self.measuring)  # The errors that rows feed to one another.
        return moments + 4 * rows * depth * (item is moved) + max(summing, rounding)

    def _output_bytes(self, item: Item, tokens: Tokens, is_fitting: bool) -> float:
        """It is rounded twice, and all three tables then predict, a few tokens at a time."""
        _, rows, depth = _sides(item)
        logits, block = 6 * 4 * 128 * rows, max((sum(map(_held, block)) for block in self.blocks), default=0)
        if not is_fitting:
            return _one_read(item) + _held(item) + logits + 4 * depth * (depth + 4 * tokens.fitted)
        tables = 2 * item.info.nbytes
        return tables + max(self._matrix_bytes(item, tokens, True), _held(item) + max(logits, _one_read(item)), block)

    # Disk

    def disk_bytes(self) -> int:
        """The spools and the saved work while they are largest, and the output."""
        output, width, stages = sum(item.info.nbytes for item in self.items), self._width(), [self.writing.disk]
        if tokens := self.measuring:
            flowing = max(sum(sum(_sides(item)[1:]) * self._uses(item) for item in block) for block in self.blocks)
            stages.append(int(4 * tokens.fitted * ((len(self.blocks) + 1) * width + flowing)))
        if tokens := self.calibrating:
            own = ([item for item in block if not floats.matches(item.info.name, _SHARERS)] for block in self.blocks)
            inputs = max(sum(_sides(item)[2] * self._uses(item) for item in block if item.rounds) for block in own)
            streams = 3 * width * (2 if any(map(_moved, self.blocks)) else 1)  # On the spool, and saved twice.
            saved = sum(item.info.nbytes for item in self._run_items() if item.rounds)
            stages.append(int(output + saved + 4 * (tokens.fitted + tokens.judged) * (inputs + streams)))
        return max(output, *stages) + 2 * 4 * WIDEST_BAND * self._fed_rows()  # On the spool, and saved.

    def _fed_rows(self) -> int:
        """How many rows are likely to get feedback from others: those of attention, and of the last matrices."""
        fed = (item for item in self._block_items() if floats.matches(item.info.name, ("*attn_*", "*ffn_down")))
        return sum(_sides(item)[1] for item in fed) if self.measuring and self.calibrating else 0

    def _uses(self, item: Item) -> float:
        """How many of a tensor's matrices a token is multiplied by."""
        return _sides(item)[0] * (self.active if floats.matches(item.info.name, mixes.EXPERTS) else 1)

    def _width(self) -> int:
        return max((min(_sides(item)[1:]) for item in self._block_items()), default=0)

    def _block_items(self) -> list[Item]:
        return [item for block in self.blocks for item in block]

    def _run_items(self) -> list[Item]:
        return [*self._block_items(), *filter(None, [self.output])]


def _check_spare(needed: int, bound: str) -> None:
    if (spare := spare_bytes()) is not None and needed > spare:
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


def _moved(block: Sequence[Item]) -> Item | None:
    """The matrix that calibration is likely to move. It finds out for certain by trying."""
    if any(floats.matches(item.info.name, mixes.EXPERTS) for item in block):
        return None
    return next((item for item in block if item.rounds and floats.matches(item.info.name, ("*ffn_down",))), None)


def _sides(item: Item) -> tuple[int, int, int]:
    """How many matrices a tensor has, and their rows and columns."""
    *stack, rows, depth = item.info.shape
    return math.prod(stack), rows, depth


def _size(item: Item) -> int:
    return math.prod(item.info.shape)


def _source_bytes(item: Item) -> int:
    return tensor_info(item.info.name, item.source.format, item.info.shape).nbytes


def _held(item: Item) -> float:
    """The passes multiply by a matrix in eight bits, or by the source's if it is to have nearly as many."""
    return max(_size(item) * 1.2, 0 if _is_quick(item) else _source_bytes(item))


def _is_quick(item: Item) -> bool:
    return item.info.nbytes < _size(item) * 7 / 8


def _one_read(item: Item) -> float:
    """One matrix, a copy if it is rearranged, a mask of its finite values, and f32 if it is decoded or scaled."""
    members = _sides(item)[0] if len(item.info.shape) > 1 else 1
    copies = 1 if isinstance(item.source.read, InParts) and members == 1 else 2
    in_f32 = item.source.quantized_as is not None or item.is_scaled
    return (copies * _source_bytes(item) + _size(item) * (1 + 8 * in_f32)) / members


def _count(each: Mapping[str, float], times: float = 1) -> Count:
    return Count({kind: round(number * times) for kind, number in each.items()})


def _duration(seconds: float) -> str:
    """Two figures are more than the estimate deserves."""
    unit, length = ("hour", 3600) if seconds >= 2 * 3600 else ("minute", 60) if seconds >= 120 else ("second", 1)
    return counted(max(int(float(f"{seconds / length:.2g}")), 1), unit)
