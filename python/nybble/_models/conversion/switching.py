"""Replaces several files at one instant, so that no fault leaves a model with some old shards and some new ones.

A rename replaces only one name. So each name first becomes a symbolic link that leads, through one shared link, to its
old file. Renaming the shared link switches them all, and then each new file takes the place of its link.

    NAME -> SWITCH/current/0        SWITCH/current -> old, then new        SWITCH/old/0 -> NAME.TOKEN.old
                                                                           SWITCH/new/0 -> NAME.TOKEN.new

A kill in between leaves these links behind, and a whole model under the names.
"""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path


def replace_together(new_files: Sequence[Path], targets: Sequence[Path]) -> None:
    """Renames each new file, NAME.TOKEN.new, to its target, which must exist and be in the same folder.

    After an error, the new files are gone and the targets are as they were, unless they were already switched.
    """
    old_files = [path.with_suffix(".old") for path in new_files]
    switch = new_files[0].with_suffix(".switch")
    links = [path.with_suffix(".link") for path in new_files]
    chosen: Sequence[Path] = ()
    try:
        try:
            _prepare(switch, targets, old_files, new_files, links)
        except OSError:  # A file system without links, such as exFAT, can only keep a mixed set from being opened.
            targets[0].unlink()
            chosen = new_files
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
            path.unlink(missing_ok=True)
        shutil.rmtree(switch, ignore_errors=True)


def _prepare(
    switch: Path, targets: Sequence[Path], old_files: Sequence[Path], new_files: Sequence[Path], links: Sequence[Path]
) -> None:
    """Makes every link beforehand, so that the switch itself needs no room on the disk."""
    for side, files in (("old", old_files), ("new", new_files)):
        (switch / side).mkdir(parents=True)
        for index, path in enumerate(files):
            _link(switch / side / str(index), path)
    _link(switch / "current", switch / "old")
    _link(switch / "next", switch / "new")
    for index, (target, old, link) in enumerate(zip(targets, old_files, links, strict=True)):
        os.link(target, old)
        _link(link, switch / "current" / str(index))


def _link(link: Path, target: Path) -> None:
    link.symlink_to(os.path.relpath(target, link.parent))
