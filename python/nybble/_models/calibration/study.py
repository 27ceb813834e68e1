"""What a conversion learns by running the model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from nybble._gguf import PathLike
from nybble._models.calibration import sensitivity, sequential
from nybble._models.calibration.layers import Layers, matrices_of
from nybble._models.calibration.text import read_windows, thinned
from nybble._models.conversion.architectures.base import EMBEDDING
from nybble._models.conversion.importance import Importance, output_importance
from nybble._models.conversion.running import WITHOUT_RUNNING, CannotRunError, check_calibration, preparing_to_run
from nybble._models.conversion.scales import Scaled
from nybble._models.conversion.source import Source

FEWEST_TOKENS = 256
# The sample is ordinary text of many kinds. Calibration is checked on it, and each format's effect measured.
_SAMPLE = Path(__file__).with_name("sample.txt")
_SAMPLE_TOKENS = 1280
# Only whole windows count, so the judge takes short ones, which leave out little of the sample.
_JUDGED_WINDOW = 128
# The progress bar's unit of work is quantizing one weight, which takes as long as multiplying it by this many tokens.
_TOKENS_PER_UNIT = 300
# Random tokens stir the inputs that the text leaves quiet, which keeps the model good at other kinds of text.
# They left 0.86 times the KL divergence of the text alone.
_WINDOWS_PER_RANDOM_ONE = 4


class Study:
    """A model and a text to run it on. The constructor checks both, and reads no weights."""

    def __init__(self, source: Source, text: PathLike | None, most_tokens: int) -> None:
        self.calibrates = text is not None
        self.notes: list[str] = []
        check_calibration(source.metadata)
        try:
            with preparing_to_run():
                self._source, self._layers = source, Layers(source)
            path, context = _SAMPLE if text is None else text, self._layers.sizes.context
            self._windows = read_windows(path, source.metadata, context, FEWEST_TOKENS, most_tokens, spread=True)
        except CannotRunError as error:
            raise ValueError(f"{error}. {WITHOUT_RUNNING}") from error
        if self.calibrates and (tokens := self._windows.numel()) < most_tokens // 2:
            self.notes.append(f"the text gave {tokens} tokens; up to {most_tokens} would calibrate better")

    def order(self) -> list[str]:
        """The names of the matrices that `calibrate` yields, in its order."""
        return [*(name for specs in self._layers.branches for name in matrices_of(specs)), self._layers.output]

    def calibrate(self, formats: Mapping[str, str]) -> Iterator[Scaled]:
        count, length = self._windows.shape
        vocabulary, generator = self._layers.tensors[EMBEDDING].shape[0], torch.Generator().manual_seed(0)
        random = torch.randint(vocabulary, (count // _WINDOWS_PER_RANDOM_ONE, length), generator=generator)
        random[:, 0] = self._windows[: len(random), 0]
        windows, judged = torch.cat([self._windows, random]), self._sample(min(length, _JUDGED_WINDOW))
        importance = output_importance(self._source).get(self._layers.output)
        return sequential.calibrate(self._layers, windows, judged, formats, importance, self.notes)

    def measure(
        self, formats: Mapping[str, Sequence[str]], importance: Mapping[str, Importance], method: str
    ) -> Iterator[tuple[str, sensitivity.Harm]]:
        trial = sensitivity.Trial(formats, self.calibrates, importance, method)
        windows = self._windows
        if self.calibrates:  # By the user's text alone, a matrix that only other text needs would get the fewest bits.
            sample = self._sample(windows.shape[1])
            windows = torch.cat([thinned(windows, sensitivity.TOKENS - sample.numel()), sample])
        return sensitivity.measure(self._layers, windows, trial)

    def _sample(self, length: int) -> torch.Tensor:
        return read_windows(_SAMPLE, self._source.metadata, length, FEWEST_TOKENS, _SAMPLE_TOKENS, spread=True)

    def calibrating_work(self) -> dict[str, float]:
        work = self._work(2 * self._windows.numel() + 3 * _SAMPLE_TOKENS)
        return work | {self._layers.output: 4.0 * math.prod(self._layers.tensors[self._layers.output].shape)}

    def measuring_work(self) -> dict[str, float]:
        return {EMBEDDING: 0} | self._work(2 * min(self._windows.numel(), sensitivity.TOKENS))

    def _work(self, tokens: int) -> dict[str, float]:
        return {name: math.prod(self._layers.tensors[name].shape) * tokens / _TOKENS_PER_UNIT for name in self.order()}
