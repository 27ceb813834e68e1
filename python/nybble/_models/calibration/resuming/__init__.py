"""Saves each stage of a run as it ends, so that the same run, started again, goes on from there.

| Record | Holds |
|---|---|
| `about` | What the work is for. Its digest is the key of all the others. |
| `text`, `harms` | The text that the model wrote, and what measuring found |
| `block-N` | What block N finished. The output layer counts as the last block. |
| `streams-N` | What block N left for the next. Only the latest two are kept. |
"""

import hashlib
import itertools
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

import nybble as nb
from nybble import _core
from nybble._models.calibration.resuming.encoding import NotPlainError, decoded, encoded
from nybble._models.conversion.work_folder import Folder
from nybble._models.work import Tell

_ABOUT = "about"
_STAGES = {"harms": "the measuring", "text": "the writing of the text"}
"""What comes before the blocks, from last to first."""


class SavedWork:
    """Without a folder it has nothing and saves nothing."""

    def __init__(self, folder: Folder | None = None, device: torch.device | None = None) -> None:
        self.blocks = 0
        """How many are finished."""
        self.has_saved = False
        """Whether this run has added to the work."""
        self._folder, self._device = folder, device or torch.device("cpu")
        self._about, self._key = dict[str, object](), ""
        self._sound: set[str] = set()
        self._tell: Tell = lambda note: None

    def __contains__(self, name: str) -> bool:
        return name in self._sound

    def take_up(self, about: Mapping[str, object], stages: Collection[str], blocks: int, tell: Tell) -> None:
        """Finds what an earlier run with the same `about` has finished of the model's blocks and its output layer.

        The blocks rest on the `stages`, which another processor may not repeat exactly, and so go if one is lost.
        Other work stays until this run has something to save, so that a mistyped command can still be stopped.
        """
        assert self._folder
        self._about = {name: _digest(value) for name, value in about.items()}
        folder, self._key, self._tell = self._folder, _digest(self._about), tell
        names = folder.names()
        if _ABOUT not in names:
            return
        if not folder.is_sound(_ABOUT, ""):
            tell(f"the work saved in {folder.path} is damaged, and will be replaced")
            return
        with folder.reading(_ABOUT) as file:
            theirs = json.loads(file.readline())
        if other := [name for name, value in self._about.items() if theirs.get(name) != value]:
            tell(f"the work saved in {folder.path} is for {other[0]}, and will be replaced")
            return
        records = {name for name in names if name in _STAGES or name.startswith(("block-", "streams-"))}
        sound = {name for name in records if folder.is_sound(name, self._key)}
        if records - sound:
            tell(f"part of the work saved in {folder.path} is damaged, and will be done again")
        if not sound.issuperset(stages):
            sound.intersection_update(stages)
            folder.remove(records - sound)
        whole = next(count for count in itertools.count() if f"block-{count}" not in sound)
        ends = (count for count in range(whole, 0, -1) if count > blocks or f"streams-{count - 1}" in sound)
        self.blocks, self._sound = next(ends, 0), sound | {_ABOUT}
        if self.blocks or sound & set(_STAGES):
            tell(f"resuming after {self._place(blocks)}, from {folder.path}")

    @property
    def can_resume(self) -> bool:
        return bool(self.blocks or self._sound & set(_STAGES))

    def read(self, name: str) -> Iterator[Any]:
        """Yields the values of a record."""
        assert self._folder
        with self._folder.reading(name) as file:
            while decoded(file, self._device):
                yield decoded(file, self._device)

    def save(self, name: str, values: Iterable[object]) -> None:
        """Holds one of the values in memory at a time."""
        if not self._folder:
            return
        if _ABOUT not in self._sound:
            self._folder.remove(self._folder.names())
            self._folder.write(_ABOUT, "", [json.dumps(self._about).encode() + b"\n"])
            self._sound.add(_ABOUT)
        marked = itertools.chain(itertools.chain.from_iterable((True, value) for value in values), [False])
        self._folder.write(name, self._key, itertools.chain.from_iterable(map(encoded, marked)))
        self._sound.add(name)
        self.has_saved = True

    def save_block(self, finished: Iterable[object], streams: Iterable[object] | None) -> None:
        """Saves the next block. The one before is on the disk by now, and stands in if this one never is."""
        if not self._folder:
            return
        index = self.blocks
        self._folder.sync()
        self._folder.remove(f"streams-{earlier}" for earlier in range(index - 1))
        self.save(f"block-{index}", finished)
        try:
            if streams is not None:
                self.save(f"streams-{index}", streams)
        except NotPlainError as error:
            self._tell(f"this run cannot be resumed: the model passes a {error} from block to block")
            self.discard()
            self._folder = None
        else:
            self.blocks += 1

    def discard(self, *, other_work_too: bool = False) -> None:
        if self._folder and (self._sound or other_work_too):
            self._folder.remove(self._folder.names())
        self.blocks, self._sound = 0, set()

    def _place(self, blocks: int) -> str:
        if self.blocks:
            return "the output layer" if self.blocks > blocks else f"{self.blocks} of {blocks} blocks"
        return next(stage for name, stage in _STAGES.items() if name in self._sound)


@contextmanager
def saving(path: Path, device: torch.device, tell: Tell) -> Iterator[SavedWork]:
    """The work is removed when the run succeeds, or meets a bad input on which it would fail again.

    A run that is refused before it has saved anything, as for a mistyped key, leaves an earlier run's work alone.
    """
    with closing(Folder(path)) as folder:
        saved = SavedWork(folder, device)
        try:
            yield saved
        except BaseException as error:
            folder.stop()
            is_bad_input = isinstance(error, ValueError)
            if not saved.can_resume or (is_bad_input and saved.has_saved):
                saved.discard()
            elif not is_bad_input:
                tell(f"the work so far is saved in {path}; run the same command again to resume")
            raise
        saved.discard(other_work_too=True)


@cache
def code_digest() -> str:
    """Stands for nybble's code and built-in texts, which change between two releases while its version does not."""
    package = Path(nb.__file__).resolve().parent  # A build's package is made of links, which rglob would not follow.
    own = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".txt"))
    return _digest([hashlib.sha256(path.read_bytes()).hexdigest() for path in (*own, Path(_core.__file__))])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
