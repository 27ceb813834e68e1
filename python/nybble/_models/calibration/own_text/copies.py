"""Quickly quantized copies of a model, which write its text."""

import math
import secrets
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Generator
from functools import partial
from pathlib import Path

from transformers import PreTrainedModel

from nybble._gguf import write_tensors
from nybble._models.calibration.matched.original import Original
from nybble._models.conversion import floats, generation, mixes
from nybble._models.conversion.architectures.base import EMBEDDING, OUTPUT
from nybble._models.conversion.outline import first_count
from nybble._models.conversion.plan import AlreadyQuantizedError, plan
from nybble._models.conversion.source import Source
from nybble._models.conversion.streaming import Quantizing, stream
from nybble._system.files import remove
from nybble.torch._model import load_gguf_model

_LARGE_WEIGHTS = 2e9
"""From here on a copy has 4 bits, which halves it. A smaller model's text would suffer from them."""
_SAMPLING_KEYS = ("general.sampling.", generation.EXTRAS_KEY)
"""A copy is sampled from in one way, so it must not be refused for asking for another."""


class Copy(ABC):
    file_bytes: int
    memory_bytes: int

    def __init__(self, source: Source) -> None:
        sizes = {tensor.name: math.prod(tensor.shape) for tensor in source.tensors}
        self.weights = sum(sizes.values())
        self.type, bits = ("q8_0", 8.5) if self.weights < _LARGE_WEIGHTS else ("q4_k_s", 4.6)
        self.nbytes = int(self.weights * bits / 8)
        """Roughly."""
        experts = sum(size for name, size in sizes.items() if floats.matches(name, mixes.EXPERTS))
        used, count = (
            first_count(source.metadata, f"{source.architecture}.expert{key}_count", 1) for key in ("_used", "")
        )
        unused = experts * (1 - used / max(count, used, 1)) + (sizes[EMBEDDING] if OUTPUT in sizes else 0)
        self.weights_per_token = self.weights - unused

    @abstractmethod
    def make(self, whole: float) -> Generator[float, None, PreTrainedModel]:
        """Yields how much of `whole` is done, and returns the model."""


class MappedCopy(Copy):
    """It computes from a temporary file in `folder`, which has a name only while it is opened."""

    def __init__(self, source: Source, folder: Path | None) -> None:
        super().__init__(source)
        self._source, self._folder = source, folder or Path(tempfile.gettempdir())
        planned = partial(plan, source, mixes.mixes()[self.type], {}, False)
        try:
            self._items = planned()
        except AlreadyQuantizedError:
            self._items = planned(requantize=True)
        self._infos = [info for item in self._items for info in item.infos]
        self.file_bytes = sum(info.nbytes for info in self._infos)
        self.memory_bytes = self.file_bytes // 4  # The matrices whose rows must be put in another order.

    def make(self, whole: float) -> Generator[float, None, PreTrainedModel]:
        path, done = self._folder / f"nybble-{secrets.token_hex(8)}.partial", 0
        keys = {key: value for key, value in self._source.metadata.values.items() if not key.startswith(_SAMPLING_KEYS)}
        try:
            with write_tensors(path, keys, self._infos) as write:
                for item in self._items:
                    stream([item], Quantizing("fast", {}, lambda name: None), write, lambda name, share: None)
                    yield whole * (done := done + math.prod(item.info.shape)) / self.weights
            return load_gguf_model(path, "auto", True, None, map_matrices=True)
        finally:
            remove(path)


class OriginalsCopy(Copy):
    """Where nybble cannot run the file, its original is quantized into memory as it is read."""

    def __init__(self, source: Source, original: Original) -> None:
        super().__init__(source)
        self._original, self.file_bytes, self.memory_bytes = original, 0, self.nbytes

    def make(self, whole: float) -> Generator[float, None, PreTrainedModel]:
        model = self._original.quantized_model(self.type)
        yield whole
        return model
