"""What a conversion did. Pickles name this module, so it stays here."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class TensorReport:
    """One tensor of the output file."""

    name: str
    shape: tuple[int, ...]
    format: str
    nbytes: int
    error: float
    """RMS(stored - original) / RMS(original). It is NaN after a dry run, which does not measure it."""
    fallback_from: str | None
    """The format that was wanted, if its blocks do not divide this tensor's rows."""


@dataclass(frozen=True)
class ConversionReport:
    """The result of `convert`."""

    path: Path
    """The file to open: the output, or its first shard."""
    architecture: str
    type: str
    source_bytes: int
    """The size of the files that held the original weights."""
    output_bytes: int
    """The size of the output, over all its shards."""
    tensors: tuple[TensorReport, ...] = field(repr=False)
    notes: tuple[str, ...]
    """Ways in which the file, or llama.cpp's reading of it, departs from the original model."""
    shards: tuple[Path, ...] = ()
    """All the files of a split output, and otherwise none. A pickle from before this field gets the default."""

    @property
    def fallbacks(self) -> tuple[TensorReport, ...]:
        """The tensors whose rows did not fit the format that was wanted."""
        return tuple(tensor for tensor in self.tensors if tensor.fallback_from is not None)
