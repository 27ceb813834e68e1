"""Files' names, and renaming or removing files that are in use."""

import os
import re
import secrets
import stat
import sys
import time
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec

HAS_CHEAP_LINKS = sys.platform != "win32"
"""Few users of Windows may make a symbolic link, and there one that leads to a folder cannot be renamed over."""

# Windows drops dots and spaces from the end of a name, and has these devices in every folder.
_ODD_ON_WINDOWS = re.compile(r".*[. ]|(aux|con|conin\$|conout\$|nul|prn|(com|lpt)[0-9¹²³]) *(\..*)?", re.IGNORECASE)
_SHARING_VIOLATION = 32
_PAUSES, _PAUSE_SECONDS = 20, 0.1

_Arguments = ParamSpec("_Arguments")


def stays_in_folder(name: str) -> bool:
    """Whether a folder and this name make the path of something in it. No system's separators or drives pass."""
    if name in ("", ".", "..") or re.search(r"[/\\:]", name):
        return False
    return not (sys.platform == "win32" and _ODD_ON_WINDOWS.fullmatch(name))


def check_name(path: Path) -> None:
    """Windows would take what follows a colon for a hidden part of another file, and refuse only the final rename."""
    if sys.platform == "win32" and (re.search(r'[<>:"|?*]', path.name) or _ODD_ON_WINDOWS.fullmatch(path.name)):
        raise ValueError(f"cannot write {path}: Windows allows no file of that name")


def is_on_another_machine(path: str, known: Path) -> bool:
    r"""Whether a path is like \\HOST\SHARE, but for the share of `known`. Windows would sign in there to look at it."""
    is_remote = sys.platform == "win32" and re.match(r"[/\\][/\\?]", path) is not None
    return is_remote and Path(path).anchor.lower() != known.absolute().anchor.lower()


def folded(path: Path) -> str:
    """What is the same for all spellings of a path on the system's usual disks, whether or not the file exists."""
    return unicodedata.normalize("NFD", str(path)).casefold() if sys.platform == "darwin" else os.path.normcase(path)


def patiently(change: Callable[_Arguments, object], *args: _Arguments.args, **options: _Arguments.kwargs) -> None:
    """Calls what renames or removes a file. On Windows a virus scanner or an indexer may hold that for a moment."""
    for pauses_left in range(_PAUSES, -1, -1):
        try:
            change(*args, **options)
            return
        except OSError as error:
            if getattr(error, "winerror", None) != _SHARING_VIOLATION or not pauses_left:
                raise
        time.sleep(_PAUSE_SECONDS)


def check_removable(path: Path) -> None:
    """Windows keeps a file in place while a program has it open, unless that program allows more, as nybble does."""
    if sys.platform == "win32":
        try:
            patiently(os.rename, path, path)
        except OSError as error:
            if error.winerror == _SHARING_VIOLATION:
                raise PermissionError(f"cannot replace {path}: another program has it open") from error


def remove(path: Path, waiting_folder: Path | None = None) -> None:
    """Frees a file's name, if there is such a file. What has mapped it can go on reading it.

    On Windows a mapped file waits under another name until it is let go of, in `waiting_folder` or else its own.
    """
    if sys.platform == "win32" and path.is_file() and not path.is_symlink():
        aside = (waiting_folder or path.parent) / f"nybble-{secrets.token_hex(8)}.old"
        patiently(path.rename, aside)
        try:
            patiently(aside.unlink)
        except PermissionError:  # It is read-only or mapped. A mapped file can still be marked to go when it is closed.
            aside.chmod(stat.S_IWRITE)
            os.close(os.open(aside, os.O_RDONLY | os.O_TEMPORARY))
    else:
        path.unlink(missing_ok=True)
