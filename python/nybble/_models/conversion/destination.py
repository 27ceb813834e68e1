"""Where a conversion goes: checks what it would replace, and gives its files their names once all are complete."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path

from nybble._gguf import PathLike
from nybble._gguf.shard_names import existing_shards, whole_name
from nybble._models.conversion import overwriting
from nybble._models.conversion.outputs import check_output, refuse_overwriting
from nybble._models.conversion.splitting import OpenFiles, PlannedFile
from nybble._models.conversion.switching import replace_together
from nybble._system.files import check_removable, remove
from nybble._text import counted


class Destination:
    """The name `out`. If the output may be split, the names of all its shards belong to it too, of any count."""

    def __init__(self, out: PathLike, origin: str, *, splits: bool, overwrite: bool) -> None:
        self.path = check_output(out)
        self._origin, self._splits, self._overwrite = origin, splits, overwrite
        self._removed: list[Path] = []
        if splits and (whole := whole_name(self.path.name)):
            raise ValueError(
                f"the output {self.path} is named as a shard, and splitting adds the numbers itself; "
                f"expected a name such as {self.path.with_name(whole)}"
            )
        self.check_inputs(())

    def check_inputs(self, inputs: Sequence[PathLike]) -> None:
        for path in self._names():
            refuse_overwriting(inputs, check_output(path))

    def check_replaceable(self, fingerprint: str | None = None) -> None:
        """Refuses to replace what was not converted from the source. Without a fingerprint, any conversion passes."""
        self._check(names := self._names(), fingerprint)
        for path in names:
            check_removable(path)

    def notes(self, files: Sequence[PlannedFile], *, dry_run: bool) -> Iterator[str]:
        """Yields a note on the files under the output's other names."""
        if removed := self._outdated(files) if dry_run else self._removed:
            others = f" and {counted(len(removed) - 1, 'more file')}" * (len(removed) > 1)
            done = "a real run would remove" if dry_run else "removed"
            yield f"{done} {removed[0]}{others}, since the new output has other names"
        if not self._splits and (shards := existing_shards(self.path)):
            yield f"{shards[0]} and its fellow shards are left as they are, beside the new file"

    def commit(self, opened: OpenFiles, fingerprint: str) -> None:
        with ThreadPoolExecutor(1) as worker:  # Ctrl-C reaches only the main thread, so it cannot cut this short.
            worker.submit(self._commit, opened, fingerprint).result()

    def _commit(self, opened: OpenFiles, fingerprint: str) -> None:
        outdated = self._outdated(opened.files)
        opened.record(fingerprint)
        if len(opened.files) > 1:
            self._commit_shards(opened, outdated, fingerprint)
        else:
            self._check(outdated, fingerprint)
            with nullcontext() if self._overwrite else self._claimed(self.path, fingerprint):
                opened.writers[0].commit()
        for path in outdated:
            remove(path)
        self._removed = outdated

    def _commit_shards(self, opened: OpenFiles, outdated: list[Path], fingerprint: str) -> None:
        with ExitStack() as claims:
            try:
                for writer in reversed(opened.writers):  # Only the last may still have much to send to the disk.
                    writer.commit()
                self._check(outdated, fingerprint)
                for file, new in zip(opened.files, opened.paths, strict=True):
                    claims.enter_context(self._claimed(check_output(file.path), fingerprint))
                    with suppress(PermissionError):  # Some file systems have no permissions to set.
                        shutil.copymode(file.path, new)
            except BaseException:
                for new in opened.paths:
                    remove(new)
                raise
            replace_together(opened.paths, opened.targets)

    def _claimed(self, path: Path, fingerprint: str) -> AbstractContextManager[None]:
        return overwriting.claimed(path, lambda: self._check([path], fingerprint))

    def _names(self) -> list[Path]:
        """Links must not join two of them, since replacing or removing one would then undo the writing of another."""
        names: dict[str, Path] = {}
        for path in (self.path, *(existing_shards(self.path) if self._splits else ())):
            if (other := names.setdefault(os.path.realpath(path), path)) != path:
                raise ValueError(
                    f"{other} and {path} are both names of the output, and lead to one file; remove the link"
                )
        return list(names.values())

    def _outdated(self, files: Sequence[PlannedFile]) -> list[Path]:
        needed = {file.path for file in files}
        return [path for path in self._names() if path not in needed and os.path.lexists(path)]

    def _check(self, paths: Iterable[Path], fingerprint: str | None) -> None:
        for path in () if self._overwrite else paths:
            overwriting.check_replaceable(path, self._origin, fingerprint, is_shard=path != self.path)
