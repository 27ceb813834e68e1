"""Upper bounds on the memory and the disk that a run takes."""

import math
from collections.abc import Sequence

import torch

from nybble._gguf import tensor_info
from nybble._models.calibration.needs.job import SHARERS, Job, Tokens, moved_in, sides_of, size_of
from nybble._models.conversion import floats
from nybble._models.conversion.parts import InParts
from nybble._models.conversion.plan import Item
from nybble.torch._calibration.across_rows import WIDEST_BAND
from nybble.torch._calibration.outer_products import CHUNK_TOKENS

# Libraries' own buffers, freed memory that the allocator keeps, and the pieces that are on their way to the file.
_OTHER_BYTES = 250e6
_BYTES_PER_THREAD = 8e6
_CUDA_BYTES = 1e9
"""A guess at what CUDA's libraries and torch's allocator take, on each side."""
_SEARCH_BYTES = 3.5e9
"""The local memory that an H100 reserves for the threads of a search with a codebook, which needs the most."""


class Room(Job):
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
        largest = max(math.prod(sides_of(item)[1:]) for item in self._run_items())
        return int(self._working_bytes() + 4 * largest + _CUDA_BYTES + _SEARCH_BYTES)

    def _read_bytes(self) -> float:
        return max(_one_read(item) + 2 * item.info.nbytes for item in self.items)

    def _working_bytes(self) -> float:
        width, stages = self._width(), [0.0]
        runs = list(filter(None, (self.calibrating, self.measuring)))
        source_bytes = max(_source_bytes(item) / size_of(item) for item in self._run_items())
        rows = source_bytes * width * sum(tokens.fitted + tokens.judged for tokens in runs)  # Of the embedding.
        for tokens in runs:
            is_fitting = tokens is self.calibrating
            kept = rows + (0 if is_fitting else 4 * width * tokens.fitted)  # The gradients at those rows.
            stages += [kept + self._block_bytes(block, tokens, is_fitting) for block in self.blocks if block]
            stages += [kept + self._output_bytes(self.output, tokens, is_fitting)] if self.output else []
        return max(stages)

    def _block_bytes(self, block: Sequence[Item], tokens: Tokens, is_fitting: bool) -> float:
        """The block's weights and the rounded ones, and either a batch's activations or one matrix's moments."""
        held = sum(self._held(item) + is_fitting * item.info.nbytes for item in block)
        moved = moved_in(block)
        held += is_fitting * (sum if moved else max)(item.info.nbytes for item in block)  # Packed, or stacked.
        flowing = sum(sum(sides_of(item)[1:]) * self._uses(item) for item in block) + 2 * self.heads * tokens.window
        passing = 4 * tokens.at_once * flowing * (1 if is_fitting else 2)
        return held + max(passing, *(self._matrix_bytes(item, tokens, is_fitting, moved) for item in block))

    def _matrix_bytes(self, item: Item, tokens: Tokens, is_fitting: bool, moved: Item | None = None) -> float:
        _, rows, depth = sides_of(item)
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
        _, rows, depth = sides_of(item)
        logits, block = 6 * 4 * 128 * rows, max((sum(map(self._held, block)) for block in self.blocks), default=0)
        if not is_fitting:
            return _one_read(item) + self._held(item) + logits + 4 * depth * (depth + 4 * tokens.fitted)
        tables = 2 * item.info.nbytes
        return tables + max(
            self._matrix_bytes(item, tokens, True), self._held(item) + max(logits, _one_read(item)), block
        )

    def disk_bytes(self) -> int:
        """The spools and the saved work while they are largest, and the output."""
        output, width, stages = sum(item.info.nbytes for item in self.items), self._width(), [self.writing.disk]
        if tokens := self.measuring:
            flowing = max(sum(sum(sides_of(item)[1:]) * self._uses(item) for item in block) for block in self.blocks)
            stages.append(int(4 * tokens.fitted * ((len(self.blocks) + 1) * width + flowing)))
        if tokens := self.calibrating:
            own = ([item for item in block if not floats.matches(item.info.name, SHARERS)] for block in self.blocks)
            inputs = max(sum(sides_of(item)[2] * self._uses(item) for item in block if item.rounds) for block in own)
            streams = 3 * width * (2 if any(map(moved_in, self.blocks)) else 1)  # On the spool, and saved twice.
            saved = sum(item.info.nbytes for item in self._run_items() if item.rounds)
            stages.append(int(output + saved + 4 * (tokens.fitted + tokens.judged) * (inputs + streams)))
        return max(output, *stages) + 2 * 4 * WIDEST_BAND * self._fed_rows()  # On the spool, and saved.

    def _held(self, item: Item) -> float:
        """The passes multiply by a matrix in eight bits, or else by the source's."""
        return max(size_of(item) * 1.2, 0 if self._is_quick(item) else _source_bytes(item))

    def _fed_rows(self) -> int:
        """How many rows are likely to get feedback from others: those of attention, and of the last matrices."""
        fed = (item for item in self._block_items() if floats.matches(item.info.name, ("*attn_*", "*ffn_down")))
        return sum(sides_of(item)[1] for item in fed) if self.measuring and self.calibrating else 0


def _source_bytes(item: Item) -> int:
    return tensor_info(item.info.name, item.source.format, item.info.shape).nbytes


def _one_read(item: Item) -> float:
    """One matrix, a copy if it is rearranged, a mask of its finite values, and f32 if it is decoded or scaled."""
    members = sides_of(item)[0] if len(item.info.shape) > 1 else 1
    copies = 1 if isinstance(item.source.read, InParts) and members == 1 else 2
    in_f32 = item.source.quantized_as is not None or item.is_scaled
    return (copies * _source_bytes(item) + size_of(item) * (1 + 8 * in_f32)) / members
