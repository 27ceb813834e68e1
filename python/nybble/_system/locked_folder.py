"""A folder that one process has at a time, and that nobody can swap for another meanwhile.

On POSIX systems the folder itself is opened and locked, and its files are reached through that descriptor. Windows can
do neither, so there a file in it is locked. A folder with an open file in it cannot be renamed or removed.
"""

import os
import stat
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, Literal

from nybble._system.files import patiently

if sys.platform == "win32":
    import msvcrt

    _LOCK_FILE = "nybble.lock"
    _NO_FOLLOWING = 0

    def is_folder(found: os.stat_result) -> bool:
        """A junction is a link that passes for a folder."""
        return stat.S_ISDIR(found.st_mode) and found.st_reparse_tag != stat.IO_REPARSE_TAG_MOUNT_POINT

    def is_own(found: os.stat_result, parent: os.stat_result) -> bool:
        """Python tells no owner here. The permissions of the parent decide who could have made it."""
        return True

    def _lock(path: Path, on_failure: ExitStack) -> int:
        descriptor = os.open(path / _LOCK_FILE, os.O_RDWR | os.O_CREAT)
        on_failure.callback(os.close, descriptor)
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError as error:
            raise BlockingIOError from error
        return descriptor

    def _unlock(path: Path, descriptor: int) -> None:
        os.close(descriptor)
        with suppress(OSError):  # The file stays if the next process has opened it by now.
            (path / _LOCK_FILE).unlink()
            path.rmdir()

else:
    import fcntl

    _NO_FOLLOWING = os.O_NOFOLLOW

    def is_folder(found: os.stat_result) -> bool:
        return stat.S_ISDIR(found.st_mode)

    def is_own(found: os.stat_result, parent: os.stat_result) -> bool:
        """Some file systems give all their files one owner, whom the parent then has too. Anyone may write in /tmp."""
        return found.st_uid == os.geteuid() or (found.st_uid == parent.st_uid and not parent.st_mode & stat.S_ISVTX)

    def _lock(path: Path, on_failure: ExitStack) -> int:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        on_failure.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(descriptor), path.lstat()):
            raise FileNotFoundError
        return descriptor

    def _unlock(path: Path, descriptor: int) -> None:
        with suppress(OSError):
            path.rmdir()
        os.close(descriptor)


class LockedFolder:
    """The lock lasts until this is closed or the process ends.

    Raises:
        BlockingIOError: Another has the lock.
        FileNotFoundError: The folder is gone, as when the last to have it has just removed it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        with ExitStack() as on_failure:
            self._lock = _lock(self._path, on_failure)
            on_failure.pop_all()
        # A file is reached by `_prefix / name`, starting from the folder that `_start` has open.
        self._start = self._lock if os.open in os.supports_dir_fd else None
        self._prefix = self._path if self._start is None else Path()

    def files(self) -> list[str]:
        """The names of its ordinary files."""
        with os.scandir(self._prefix if self._start is None else self._start) as entries:
            return [entry.name for entry in entries if entry.is_file(follow_symlinks=False)]

    def open(self, name: str, mode: Literal["rb", "r+b", "xb"]) -> BinaryIO:
        def opener(path: str, flags: int) -> int:
            return os.open(path, flags | _NO_FOLLOWING, 0o600, dir_fd=self._start)

        return open(self._prefix / name, mode, opener=opener)

    def rename(self, name: str, new_name: str) -> None:
        """The file must be closed. It replaces any that has the new name."""
        old, new = self._prefix / name, self._prefix / new_name
        patiently(os.replace, old, new, src_dir_fd=self._start, dst_dir_fd=self._start)

    def remove(self, name: str) -> None:
        patiently(os.unlink, self._prefix / name, dir_fd=self._start)

    def close(self) -> None:
        """Removes the folder if it is empty."""
        _unlock(self._path, self._lock)
