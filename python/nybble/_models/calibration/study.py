"""What a conversion learns by running the model."""

import weakref
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TypeVar

import torch
import transformers

import nybble as nb
from nybble._gguf import PathLike
from nybble._models.calibration import sensitivity
from nybble._models.calibration.choosing import network_of
from nybble._models.calibration.fitting import Tally
from nybble._models.calibration.gpu import exactly, torch_device
from nybble._models.calibration.gradients import Gradients
from nybble._models.calibration.inputs import Batch
from nybble._models.calibration.needs import Needs
from nybble._models.calibration.needs.job import Extra, Tokens
from nybble._models.calibration.network import names_of
from nybble._models.calibration.own_text import OwnText
from nybble._models.calibration.passes import Passes, batches
from nybble._models.calibration.resuming import SavedWork, code_digest, saving
from nybble._models.calibration.sequential import Sequential
from nybble._models.calibration.text import read_windows, thinned
from nybble._models.conversion.importance import Importance, output_importance
from nybble._models.conversion.importance_output import Sums
from nybble._models.conversion.options import is_auto
from nybble._models.conversion.overwriting import Fingerprint
from nybble._models.conversion.plan import Item
from nybble._models.conversion.scales import Scaled
from nybble._models.conversion.source import Source
from nybble._models.work import Step, Tell, Work
from nybble.torch._calibration.spool import Spool

_Result = TypeVar("_Result")

FEWEST_TOKENS = 256
# The sample is ordinary text of many kinds. Calibration is checked on it, and a size alone is measured on it.
_SAMPLE = Path(__file__).with_name("sample.txt")
_SAMPLE_TOKENS = 1280
# Only whole windows count, so the judge takes short ones, which leave out little of the sample.
_JUDGED_WINDOW = 128
# A second built-in text, of code, fiction, markup and many languages, stirs the inputs that the user's leaves quiet.
# Beside news it left 0.88 times the KL divergence that as many random tokens do, and 0.70 times on code.
_VARIED = Path(__file__).with_name("varied.txt")
_VARIED_TOKENS = 4096
_VARIED_WEIGHT = 0.5
"""What all of it counts for, beside all of the user's text."""


class Study:
    """A model and a text to run it on. The constructor checks both, and reads weights only to find them in `original`.

    Activations wait in temporary files in `folder`.
    """

    needs: Needs
    """Set by `estimate`, which comes before any of the work."""

    def __init__(
        self,
        source: Source,
        text: PathLike | None,
        most_tokens: int,
        folder: Path | None = None,
        device: str = "cpu",
        original: PathLike | None = None,
    ) -> None:
        self.calibrates = text is not None
        self.notes: list[str] = []
        self.sums: dict[str, Sums] | None = None
        """Set it to a dict, and `calibrate` fills that for an importance file."""
        self._source, self._folder, self._device = source, folder, torch_device(device)
        self._saved = SavedWork()
        self._network = network = network_of(source, original)
        path = _SAMPLE if text is None else text
        self._own_text = OwnText(source, network, FEWEST_TOKENS, most_tokens, folder) if is_auto(text) else None
        if self._own_text:
            self._windows = torch.zeros(self._own_text.shape, dtype=torch.long)  # `write_text` fills them.
            self.notes += self._own_text.notes
        else:
            self._windows = read_windows(
                path, network.vocabulary, network.context, FEWEST_TOKENS, most_tokens, spread=True
            )
        network.prepare()
        self.unmatched, self.original_files = network.unmatched, network.files
        length, vocabulary = self._windows.shape[1], network.vocabulary
        self._varied = read_windows(_VARIED, vocabulary, length, length, _VARIED_TOKENS, spread=True)
        length = min(length, _JUDGED_WINDOW)
        self._judged = read_windows(_SAMPLE, vocabulary, length, FEWEST_TOKENS, _SAMPLE_TOKENS, spread=True)
        for origin, windows in ((path, self._windows), (_VARIED, self._varied), (_SAMPLE, self._judged)):
            if (last := int(windows.max())) >= network.tokens:
                raise ValueError(f"{origin} has the token of id {last}, and the model has only {network.tokens}")
        if self.calibrates and (tokens := self._windows.numel()) < most_tokens // 2:
            self.notes.append(f"the text gave {tokens} tokens; up to {most_tokens} would calibrate better")
        self._names = [names_of(matrices) for matrices in self._network.matrices_by_block()]
        self._made_passes: Passes | None = None

    def order(self) -> list[str]:
        """The tensors that `calibrate` yields if they are rounded, in its order."""
        output = self._network.output
        return [*(name for names in self._names for name in names), *([output] if output else [])]

    @property
    def windows(self) -> tuple[int, ...]:
        """How many the text has, and their length."""
        return tuple(self._windows.shape)

    def estimate(self, items: Sequence[Item], formats: Mapping[str, Sequence[str]] | None) -> None:
        """`formats` has those that `measure` will try, if it is to be called."""
        own = self._own_text
        measured = [] if formats is None else batches(self._network, self._measured_windows())
        self.needs = Needs.of(
            self._source,
            items,
            self._names,
            self._network.output,
            device=self._device,
            calibrating=Tokens.of(self._batches() if self.calibrates else []),
            measuring=Tokens.of([Batch(ids, "text") for ids in measured]),
            formats=formats or {},
            writing=Extra(own.operations(), own.peak_bytes(), own.file_bytes) if own else Extra(),
        )

    def seconds_left(self, *, calibrating: bool) -> float:
        needs, saved = self.needs, self._saved
        stages = {"text": needs.writing_seconds(), "harms": needs.measuring_seconds()}
        left = sum(seconds for name, seconds in stages.items() if name not in saved)
        return left + calibrating * sum(needs.calibrating_seconds()[saved.blocks :])

    @contextmanager
    def resuming(self, path: Path, weights: str, options: object, tell: Tell) -> Iterator[None]:
        """Saves the work in the folder `path`, and takes up what is there if it was for the same of everything."""
        versions = [code_digest(), *(each.__version__ for each in (nb, torch, transformers))]
        with closing(Fingerprint(replace(self._source, weight_files=[], other_files=[*self.original_files]))) as files:
            original = files.wait()
        about = {
            "another version of nybble, torch or transformers": versions,
            "another device": self._device.type,
            "other weights": weights,
            "another original": original,
            "another text": (self.calibrates, bool(self._own_text), self._windows.tolist()),
            "other options": (options, self.sums is None),
        }
        stages = ["text"] * bool(self._own_text) + ["harms"] * bool(self.needs.measuring)
        with saving(path, self._device, tell) as self._saved:
            self._saved.take_up(about, stages, len(self._names), tell)
            yield

    def write_text(self, work: Work) -> None:
        """Lets the model write its text, if it is to. It runs on the caller's thread, so that Ctrl-C unwinds it."""
        if not self._own_text:
            return
        if "text" in self._saved:
            (self._windows,) = self._saved.read("text")
            return
        done, seconds = 0.0, self.needs.writing_seconds()
        with closing(self._own_text.write()) as updates:
            for update in updates:
                if isinstance(update, torch.Tensor):
                    self._windows = update
                else:
                    work.advance(Step((update - done) * seconds, "writing a text to calibrate on"))
                    done = update
        self._saved.save("text", [self._windows])

    @torch.no_grad()
    def calibrate(self, items: Mapping[str, Item]) -> Iterator[Step | Scaled]:
        saved, seconds, blocks = self._saved, self.needs.calibrating_seconds(), len(self._names)
        with exactly(self._device), closing(Spool(self._folder)) as streams, closing(Spool(self._folder)) as records:
            is_sized = self.needs.measuring is not None
            sequential = Sequential(self._passes(), self._batches(), items, streams, records, self._feedbacks, is_sized)
            sequential.sums = None if self.sums is None else {}
            if 0 < saved.blocks <= blocks:
                sequential.carry_on(saved.read(f"streams-{saved.blocks - 1}"))
            for index in range(blocks + 1):
                if index < saved.blocks:
                    tally, sums, *finished = saved.read(f"block-{index}")
                    sequential.tally = Tally(Counter(tally[0]), tally[1])
                else:
                    what = f"calibrating block {index}" if index < blocks else "calibrating the output layer"
                    sums, finished = yield from _steps(self._finish(sequential, index, items), seconds[index], what)
                    tally = dict(sequential.tally.counts), sequential.tally.unused
                    saved.save_block([tally, sums, *finished], sequential.carried() if index < blocks else None)
                if self.sums is not None:
                    self.sums |= sums
                while finished:
                    yield finished.pop(0)
        self.notes += sequential.tally.notes()

    @torch.no_grad()
    def measure(
        self, formats: Mapping[str, Sequence[str]], importance: Mapping[str, Importance], method: str
    ) -> Iterator[Step | tuple[str, sensitivity.Harm]]:
        if "harms" in self._saved:
            record = self._saved.read("harms")
            yield from next(record)
            for name, fields in record:
                self._feedbacks[name] = fields
            return
        trial, harms = sensitivity.Trial(formats, self.calibrates, importance, method, self._feedbacks), []
        work = self.needs.measuring_seconds()
        with exactly(self._device), closing(Spool(self._folder)) as states, closing(Spool(self._folder)) as records:
            gradients = Gradients(self._passes(), self._measured_windows(), states, records)
            for step in sensitivity.measure(gradients, trial):
                if isinstance(step, tuple):
                    harms.append(step)
                else:
                    yield Step(step * work, "measuring each format's effect")
        self._saved.save("harms", chain([harms], ((name, self._feedbacks[name]) for name in self._feedbacks)))
        yield from harms

    def _finish(
        self, sequential: Sequential, index: int, items: Mapping[str, Item]
    ) -> Generator[float, None, tuple[dict[str, Sums], list[Scaled]]]:
        """Calibrates a block or, after the last one, the output layer."""
        if index < len(self._names):
            finished = list((yield from sequential.block(index)))
            return sequential.sums or {}, finished
        if not (name := self._network.output):
            return {}, []
        sums = {} if self.sums is None else {name: sequential.output_sums()}
        importance = output_importance(self._source).get(name)
        return sums, [(yield from sequential.output(items[name], importance))] if items[name].rounds else []

    def _measured_windows(self) -> torch.Tensor:
        windows = thinned(self._windows, sensitivity.TOKENS)
        if self.calibrates:  # By the user's text alone, a matrix that only other text needs would get the fewest bits.
            own = thinned(self._windows, sensitivity.TOKENS // 2)
            windows = torch.cat([own, thinned(self._varied, max(own.numel(), _SAMPLE_TOKENS))])
        return windows

    @cached_property
    def _feedbacks(self) -> Spool:
        """What measuring leaves for calibration, which may never follow."""
        weakref.finalize(self, (spool := Spool(self._folder)).close)
        return spool

    def _passes(self) -> Passes:
        self._made_passes = self._made_passes or Passes(self._network, self._device, [b.ids for b in self._batches()])
        return self._made_passes

    def _batches(self) -> list[Batch]:
        varied, judged = thinned(self._varied, self._windows.numel()), self._judged
        weight = _VARIED_WEIGHT * len(self._windows) / len(varied)
        return [
            *(Batch(ids, "text") for ids in batches(self._network, self._windows)),
            *(Batch(ids, "added", weight) for ids in batches(self._network, varied)),
            *(Batch(ids, "judged") for ids in (*batches(self._network, judged[1:]), judged[:1])),
        ]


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
