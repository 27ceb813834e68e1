"""Reading a user's files, whose sizes and contents are not to be trusted."""

import json
from pathlib import Path
from typing import Any

from nybble._models.conversion import limits
from nybble._system.files import stays_in_folder

_LFS_POINTER = b"version https://git-lfs"


def check_model_file(path: Path) -> None:
    """Refuses what would wait or never end, and the placeholder that a clone without Git LFS leaves."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a folder, a pipe or a device; expected an ordinary file")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer, not the file itself; fetch it with 'git lfs pull'")


def read_bounded(path: Path, most_bytes: int) -> bytes:
    """Reads all of a file or a pipe, up to a limit. Only a pipe has to be read to find that it is too long."""
    with path.open("rb") as file:
        if path.stat().st_size > most_bytes or len(data := file.read(most_bytes + 1)) > most_bytes:
            raise ValueError(f"{path} is larger than {most_bytes >> 20} MiB, the limit for such a file")
    return data


def is_file_name(name: object) -> bool:
    """Whether a name from a model's files stays in their folder. The file may be a link, as in the Hub's cache."""
    if not isinstance(name, str) or not stays_in_folder(name) or not name.isprintable():
        return False
    return len(name.encode()) <= limits.NAME_BYTES


def read_model_file(path: Path, most_bytes: int = limits.SETTINGS_BYTES) -> bytes:
    check_model_file(path)
    return read_bounded(path, most_bytes)


def parse_json(data: str | bytes, origin: str | Path) -> Any:
    """Nesting that the parser survives could still overflow the stack of code that walks it, so it is bounded."""
    too_deep = ValueError(f"{origin} nests its JSON deeper than {limits.NESTING} levels, the limit")
    try:
        level = [values := json.loads(data)]
    except ValueError as error:
        raise ValueError(f"{origin} is not valid JSON: {error}") from error
    except RecursionError:
        raise too_deep from None
    for _ in range(limits.NESTING + 1):
        if not (containers := [each for each in level if type(each) in (dict, list)]):
            return values
        level = [item for each in containers for item in (each.values() if type(each) is dict else each)]
    raise too_deep
