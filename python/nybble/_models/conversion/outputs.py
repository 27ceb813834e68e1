"""Checks an output's path before the long work starts, and names it in the errors of writing."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nybble._gguf import PathLike
from nybble._system.files import check_name

# The caches of Hugging Face and Ollama keep each download under its checksum, and never check it again.
_CACHED = re.compile(r".*/blobs/([0-9a-f]{2}/)?(sha256-)?([0-9a-f]{40}|[0-9a-f]{64})", re.DOTALL)


def check_output(out: PathLike) -> Path:
    path = Path(out)
    if path.is_dir() or os.fspath(out).endswith((os.sep, "/")):
        raise IsADirectoryError(f"the output {os.fspath(out)} is a folder; expected the name of a file")
    if path.exists() and not path.is_file():
        raise ValueError(f"the output {path} is a pipe or a device; expected the name of an ordinary file")
    check_name(path)
    if _CACHED.fullmatch((target := Path(os.path.realpath(path))).as_posix()):
        raise ValueError(
            f"the output {path} leads to {target}, a download in a cache, which other models may share; "
            "choose another path"
        )
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: the folder {path.parent} is read-only")
    return path


def refuse_overwriting(inputs: Iterable[PathLike], out: Path) -> None:
    for path in inputs:
        if out.exists() and out.samefile(path):
            raise ValueError(f"the output {out} is the same file as the input {path}; choose another path")


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Adds the path to errors that have none, such as that of a full disk."""
    try:
        yield
    except OSError as problem:
        raise OSError(problem.errno, problem.strerror, os.fspath(path)) from problem
