"""What a conversion learns by running the model."""

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import torch

from nybble._gguf import PathLike
from nybble._models.calibration import sensitivity
from nybble._models.calibration.family import FamilyNetwork
from nybble._models.calibration.gradients import Gradients
from nybble._models.calibration.inputs import Batch
from nybble._models.calibration.network import Network, names_of
from nybble._models.calibration.own_text import OwnText
from nybble._models.calibration.passes import Passes, batches
from nybble._models.calibration.sequential import Sequential
from nybble._models.calibration.text import read_windows, thinned
from nybble._models.conversion.architectures.base import EMBEDDING
from nybble._models.conversion.importance import Importance, output_importance
from nybble._models.conversion.options import is_auto
from nybble._models.conversion.plan import Item
from nybble._models.conversion.running import WITHOUT_RUNNING, CannotRunError, preparing_to_run
from nybble._models.conversion.scales import Scaled
from nybble._models.conversion.source import Source
from nybble._models.work import Step, Work
from nybble.torch._calibration.spool import Spool

_Result = TypeVar("_Result")

FEWEST_TOKENS = 256
# The sample is ordinary text of many kinds. Calibration is checked on it, and each format's effect measured.
_SAMPLE = Path(__file__).with_name("sample.txt")
_SAMPLE_TOKENS = 1280
# Only whole windows count, so the judge takes short ones, which leave out little of the sample.
_JUDGED_WINDOW = 128
# The unit of work is quantizing one weight, which takes as long as multiplying it by this many tokens.
_TOKENS_PER_UNIT = 1000
# Random tokens stir the inputs that the text leaves quiet, which keeps the model good at other kinds of text.
# They left 0.86 times the KL divergence of the text alone.
_WINDOWS_PER_RANDOM_ONE = 4


class Study:
    """A model and a text to run it on. The constructor checks both, and reads no weights.

    Activations wait in temporary files in `folder`.
    """

    def __init__(self, source: Source, text: PathLike | None, most_tokens: int, folder: Path | None = None) -> None:
        self.calibrates = text is not None
        self.notes: list[str] = []
        self._source, self._folder, self._device = source, folder, torch.device("cpu")
        try:
            with preparing_to_run():
                self._network: Network = FamilyNetwork(source)
            path, network = _SAMPLE if text is None else text, self._network
            self._own_text = OwnText(source, network, FEWEST_TOKENS, most_tokens, folder) if is_auto(text) else None
            if self._own_text:
                self._windows = torch.zeros(self._own_text.shape, dtype=torch.long)  # `write_text` fills them.
                self.notes += self._own_text.notes
            else:
                self._windows = read_windows(
                    path, network.vocabulary, network.context, FEWEST_TOKENS, most_tokens, spread=True
                )
        except CannotRunError as error:
            raise ValueError(f"{error}. {WITHOUT_RUNNING}") from error
        if self.calibrates and (tokens := self._windows.numel()) < most_tokens // 2:
            self.notes.append(f"the text gave {tokens} tokens; up to {most_tokens} would calibrate better")
        self._names = [names_of(matrices) for matrices in self._network.matrices_by_block()]
        self._made_passes: Passes | None = None

    def order(self) -> list[str]:
        """The tensors that `calibrate` yields if they are rounded, in its order."""
        output = self._network.output
        return [*(name for names in self._names for name in names), *([output] if output else [])]

    def write_text(self, work: Work) -> None:
        """Lets the model write its text, if it is to. It runs on the caller's thread, so that Ctrl-C unwinds it."""
        if not self._own_text:
            return
        done = 0.0
        with closing(self._own_text.write()) as updates:
            for update in updates:
                if isinstance(update, torch.Tensor):
                    self._windows = update
                else:
                    work.advance(Step((update - done) * self.writing_work(), "writing a text to calibrate on"))
                    done = update

    @torch.no_grad()
    def calibrate(self, items: Mapping[str, Item]) -> Iterator[Step | Scaled]:
        batches, output = self._batches(), self._network.output
        with closing(Spool(self._folder)) as streams, closing(Spool(self._folder)) as records:
            sequential = Sequential(self._passes(), batches, items, streams, records)
            for index, names in enumerate(self._names):
                steps = _steps(sequential.block(index), self._block_work(names), f"calibrating block {index}")
                yield from (yield from steps)
            if output and items[output].rounds:
                importance = output_importance(self._source).get(output)
                yield (yield from _steps(sequential.output(items[output], importance), self._output_work(), output))
        self.notes += sequential.tally.notes()

    @torch.no_grad()
    def measure(
        self, formats: Mapping[str, Sequence[str]], importance: Mapping[str, Importance], method: str
    ) -> Iterator[Step | tuple[str, sensitivity.Harm]]:
        trial = sensitivity.Trial(formats, self.calibrates, importance, method)
        windows = thinned(self._windows, sensitivity.TOKENS)
        if self.calibrates:  # By the user's text alone, a matrix that only other text needs would get the fewest bits.
            sample = self._sample(windows.shape[1])
            windows = torch.cat([thinned(self._windows, sensitivity.TOKENS - sample.numel()), sample])
        work = self.measuring_work()
        with closing(Spool(self._folder)) as states, closing(Spool(self._folder)) as records:
            for step in sensitivity.measure(Gradients(self._passes(), windows, states, records), trial):
                yield step if isinstance(step, tuple) else Step(step * work, "measuring each format's effect")

    def writing_work(self) -> float:
        return self._own_text.operations() / _TOKENS_PER_UNIT if self._own_text else 0

    def calibrating_work(self) -> float:
        return sum(map(self._block_work, self._names)) + self._output_work()

    def measuring_work(self) -> float:
        return self._size(self.order()) * 8 * min(self._windows.numel(), sensitivity.TOKENS) / _TOKENS_PER_UNIT

    def _passes(self) -> Passes:
        self._made_passes = self._made_passes or Passes(self._network, self._device, [b.ids for b in self._batches()])
        return self._made_passes

    def _batches(self) -> list[Batch]:
        count, length = self._windows.shape
        vocabulary, generator = self._network.tensors[EMBEDDING].shape[0], torch.Generator().manual_seed(0)
        random = torch.randint(vocabulary, (count // _WINDOWS_PER_RANDOM_ONE, length), generator=generator)
        random[:, 0] = self._windows[: len(random), 0]
        judged = self._sample(min(length, _JUDGED_WINDOW))
        return [
            *(Batch(ids, "text") for ids in batches(self._network, self._windows)),
            *(Batch(ids, "added") for ids in batches(self._network, random)),
            *(Batch(ids, "judged") for ids in (*batches(self._network, judged[1:]), judged[:1])),
        ]

    def _sample(self, length: int) -> torch.Tensor:
        return read_windows(_SAMPLE, self._network.vocabulary, length, FEWEST_TOKENS, _SAMPLE_TOKENS, spread=True)

    def _block_work(self, names: Sequence[str]) -> float:
        return self._size(names) * (10 + 2 * self._windows.numel() / _TOKENS_PER_UNIT)

    def _output_work(self) -> float:
        return 15 * self._size([self._network.output] if self._network.output else [])

    def _size(self, names: Sequence[str]) -> int:
        return sum(math.prod(self._network.tensors[name].shape) for name in names)


def _steps(shares: Generator[float, None, _Result], work: float, what: str) -> Generator[Step, None, _Result]:
    """Turns the shares that a generator yields into steps that add up to `work`, and returns what it returns."""
    left = 1.0
    while True:
        try:
            share = next(shares)
        except StopIteration as end:
            yield Step(max(left, 0) * work, what)
            return end.value  # type: ignore[no-any-return]
        left -= share
        yield Step(share * work, what)
