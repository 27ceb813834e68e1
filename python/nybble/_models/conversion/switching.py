"""Replaces several files at one instant, so that no fault leaves a model with some old shards and some new ones.

A rename replaces only one name. So each name first becomes a symbolic link that leads, through one shared link, to its
old file. Renaming the shared link switches them all, and then each new file takes the place of its link.

    NAME -> SWITCH/current/0        SWITCH/current -> old, then new        SWITCH/old/0 -> NAME.TOKEN.old
                                                                           SWITCH/new/0 -> NAME.TOKEN.new

A kill in between leaves these links behind, and a whole model under the names.

Without links, as on Windows or exFAT, the old files step aside and the new ones move in. The first shard is the first
to go and the last to come, so a mixed set can never be opened. A kill in between leaves every file, old or new.
"""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from nybble._system.files import HAS_CHEAP_LINKS, patiently, remove


def replace_together(new_files: Sequence[Path], targets: Sequence[Path]) -> None:
    """Renames each new file, NAME.TOKEN.new, to its target, which must exist and be in the same folder.

    After an error, the new files are gone and the targets are as they were, unless they were already switched.
    """
    old_files = [path.with_suffix(".old") for path in new_files]
    switch = new_files[0].with_suffix(".switch")
    links = [path.with_suffix(".link") for path in new_files]
    chosen: Sequence[Path] = ()
    try:
        if not (HAS_CHEAP_LINKS and _prepare(switch, targets, old_files, new_files, links)):
            leaving, old_files = old_files, []  # If undoing the moves fails, these are the only copies.
            _move_in_turn(targets, leaving, new_files)
            old_files = leaving
            return
        chosen = old_files
        for link, target in zip(links, targets, strict=True):
            os.replace(link, target)
        os.replace(switch / "next", switch / "current")
        chosen = new_files
    finally:
        # The first shard comes last. If a rename fails here, the links are still in use, and nothing is removed.
        for path, target in reversed(list(zip(chosen, targets, strict=False))):
            os.replace(path, target)
        for path in (*links, *old_files, *new_files):
            remove(path)
        shutil.rmtree(switch, ignore_errors=True)


def _move_in_turn(targets: Sequence[Path], old_files: Sequence[Path], new_files: Sequence[Path]) -> None:
    for path in old_files:
        remove(path)  # Preparing the links may have got this far.
    moves = [*zip(targets, old_files, strict=True), *reversed(list(zip(new_files, targets, strict=True)))]
    for done, (path, new_path) in enumerate(moves):
        try:
            patiently(os.replace, path, new_path)
        except BaseException:
            for earlier, moved in reversed(moves[:done]):
                patiently(os.replace, moved, earlier)
            raise


def _prepare(
    switch: Path, targets: Sequence[Path], old_files: Sequence[Path], new_files: Sequence[Path], links: Sequence[Path]
) -> bool:
    """Makes every link beforehand, so that the switch itself needs no room on the disk. Gives whether it could."""
    try:
        for side, files in (("old", old_files), ("new", new_files)):
            (switch / side).mkdir(parents=True)
            for index, path in enumerate(files):
                _link(switch / side / str(index), path)
        _link(switch / "current", switch / "old")
        _link(switch / "next", switch / "new")
        for index, (target, old, link) in enumerate(zip(targets, old_files, links, strict=True)):
            os.link(target, old)
            _link(link, switch / "current" / str(index))
    except OSError:
        return False
    return True


def _link(link: Path, target: Path) -> None:
    link.symlink_to(os.path.relpath(target, link.parent))
