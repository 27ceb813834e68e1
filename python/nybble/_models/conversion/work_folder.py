"""The folder of saved work beside an output. Each record in it is a file that is whole and checked, or is not used."""

import hashlib
import os
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from nybble._models.conversion.outputs import writing
from nybble._system.locked_folder import LockedFolder, is_folder, is_own

_ENDING = ".nybble"
_UNFINISHED = "unfinished"
_LONGEST_NAME = 255
_CHECKSUM_BYTES = 4
_READ_BYTES = 1 << 20


def folder_for(out: Path) -> Path:
    name = os.fsencode(out.name)
    if len(name + b".resume") > _LONGEST_NAME:
        name = name[:200].decode(errors="ignore").encode() + b"-" + hashlib.sha256(name).hexdigest()[:16].encode()
    return out.with_name(os.fsdecode(name + b".resume"))


def check_folder(path: Path) -> None:
    """Refuses what is in the way. Another user could fill a folder with wrong weights, and a link leads anywhere."""
    with suppress(FileNotFoundError):
        found = path.lstat()
        if not (is_folder(found) and is_own(found, path.parent.stat())):
            what = "belongs to another user" if is_folder(found) else "is not a folder"
            raise FileExistsError(f"the work would be saved in {path}, which {what}; move it, or choose another output")


def bytes_in(path: Path) -> int:
    """What the records of an earlier run take."""
    return sum(each.lstat().st_size for each in path.glob(f"*{_ENDING}"))


class Folder:
    """One run has it at a time. Only ordinary files with the records' ending are touched, and no link is followed.

    A record ends in a CRC-32 of its name, its content and a key, so it is not sound under any other name or key.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._turn = threading.Lock()  # After Ctrl-C, the thread that works may still be here while another closes.
        self._is_stopped = self._is_closed = False
        self._unsynced: set[str] = set()
        self._folder = _locked(path)

    def names(self) -> set[str]:
        with self._open():
            files = self._folder.files()
        return {name.removesuffix(_ENDING) for name in files if name.endswith(_ENDING)}

    def is_sound(self, name: str, key: str) -> bool:
        with self.reading(name) as file:
            checksum, left = zlib.crc32(f"{key}/{name}".encode()), os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES
            while left > 0 and (piece := file.read(min(left, _READ_BYTES))):
                checksum, left = zlib.crc32(piece, checksum), left - len(piece)
            return file.read() == checksum.to_bytes(_CHECKSUM_BYTES, "little")

    def reading(self, name: str) -> BinaryIO:
        with self._open():
            return self._folder.open(name + _ENDING, "rb")

    def write(self, name: str, key: str, pieces: Iterable[bytes | memoryview]) -> None:
        """The record is safe from the process's end when this returns, and from the machine's after `sync`."""
        self._check_running()
        self.remove([_UNFINISHED])
        unfinished = _UNFINISHED + _ENDING
        with self._open():
            file = self._folder.open(unfinished, "xb")
            try:
                with file:
                    checksum = zlib.crc32(f"{key}/{name}".encode())
                    for piece in pieces:
                        self._check_running()
                        file.write(piece)
                        checksum = zlib.crc32(piece, checksum)
                    file.write(checksum.to_bytes(_CHECKSUM_BYTES, "little"))
                self._folder.rename(unfinished, name + _ENDING)
                self._unsynced.add(name)
            finally:
                with suppress(FileNotFoundError):
                    self._folder.remove(unfinished)

    def sync(self) -> None:
        """Waits for the disk, which takes no time if the records were written a while ago."""
        for name in self._unsynced & self.names():
            with self._open():
                file = self._folder.open(name + _ENDING, "r+b")  # Windows flushes only what may be written.
            with file, writing(self.path):
                os.fsync(file.fileno())
        self._unsynced.clear()

    def remove(self, names: Iterable[str]) -> None:
        for name in self.names().intersection(names):
            # On exFAT and the like, macOS keeps a file's attributes in ._NAME, and removes that with the file.
            with self._open(), suppress(FileNotFoundError):
                self._folder.remove(name + _ENDING)

    def stop(self) -> None:
        """Cuts short a record that another thread is writing, and lets it start no other."""
        self._is_stopped = True
        with self._turn:
            pass

    def close(self) -> None:
        """Removes the folder if it is empty."""
        self.stop()
        with self._turn:
            self._is_closed = True
            self._folder.close()

    @contextmanager
    def _open(self) -> Iterator[None]:
        with self._turn, writing(self.path):
            if self._is_closed:  # The descriptor's number may be another file's by now.
                raise RuntimeError("the conversion has ended")
            yield

    def _check_running(self) -> None:
        if self._is_stopped:
            raise RuntimeError("the conversion has been stopped")


def _locked(path: Path) -> LockedFolder:
    """Makes the folder if need be."""
    while True:
        with suppress(FileExistsError):
            path.mkdir(0o700)
        check_folder(path)
        try:
            with suppress(FileNotFoundError):  # Another run may remove it at any moment.
                return LockedFolder(path)
        except BlockingIOError:
            raise BlockingIOError(
                f"another run is saving its work in {path}; wait for it, or choose another output"
            ) from None
