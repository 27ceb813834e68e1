"""A quickly quantized copy of a model, which computes from a temporary file."""

import math
import secrets
import tempfile
from collections.abc import Generator
from functools import partial
from pathlib import Path

from transformers import PreTrainedModel

from nybble._gguf import write_tensors
from nybble._models.conversion import floats, generation, mixes
from nybble._models.conversion.architectures.base import EMBEDDING, OUTPUT
from nybble._models.conversion.plan import AlreadyQuantizedError, plan
from nybble._models.conversion.source import Source
from nybble._models.conversion.streaming import Quantizing, stream
from nybble.torch._model import load_gguf_model

_LARGE_WEIGHTS = 2e9
"""From here on the copy has 4 bits, which halves the file. A smaller model's text would suffer from them."""
_SAMPLING_KEYS = ("general.sampling.", generation.EXTRAS_KEY)
"""The copy is sampled from in one way, so it must not be refused for asking for another."""


class QuickCopy:
    def __init__(self, source: Source, folder: Path | None) -> None:
        self._source, self._folder = source, folder or Path(tempfile.gettempdir())
        sizes = {tensor.name: math.prod(tensor.shape) for tensor in source.tensors}
        self.weights = sum(sizes.values())
        planned = partial(plan, source, mixes.mixes()["q8_0" if self.weights < _LARGE_WEIGHTS else "q4_k_s"], {}, False)
        try:
            self._items = planned()
        except AlreadyQuantizedError:
            self._items = planned(requantize=True)
        self._infos = [info for item in self._items for info in item.infos]
        self.nbytes = sum(info.nbytes for info in self._infos)

        self.weights_per_token = float(self.weights - (sizes[EMBEDDING] if OUTPUT in sizes else 0))
        if experts := sum(size for name, size in sizes.items() if floats.matches(name, mixes.EXPERTS)):
            used, count = (source.metadata.count(f"{source.architecture}.expert{key}_count") for key in ("_used", ""))
            self.weights_per_token -= experts * (1 - used / count)

    def make(self, whole: float) -> Generator[float, None, PreTrainedModel]:
        """Yields how much of `whole` is done, and returns the model. Its file has a name only while it is opened."""
        path, done = self._folder / f"nybble-{secrets.token_hex(8)}.partial", 0
        keys = {key: value for key, value in self._source.metadata.values.items() if not key.startswith(_SAMPLING_KEYS)}
        try:
            with write_tensors(path, keys, self._infos) as write:
                for item in self._items:
                    stream([item], Quantizing("fast", {}, lambda name: None), write, lambda name, share: None)
                    yield whole * (done := done + math.prod(item.info.shape)) / self.weights
            return load_gguf_model(path, "auto", True, None, map_matrices=True)
        finally:
            path.unlink(missing_ok=True)
