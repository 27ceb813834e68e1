"""Reading a user's files, whose sizes and contents are not to be trusted."""

import json
import reprlib
from pathlib import Path
from typing import Any

from nybble._conversion import limits

_LFS_POINTER = b"version https://git-lfs"
_PIECE_BYTES = 1 << 20


def check_model_file(path: Path) -> None:
    """Refuses what would wait or never end, and the placeholder that a clone without Git LFS leaves."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a folder, a pipe or a device; expected an ordinary file")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer, not the file itself; fetch it with 'git lfs pull'")


def read_bounded(path: Path, most_bytes: int) -> bytearray:
    """All of a file or a pipe. Only a pipe has to be read to find that it is too long."""
    data, size = bytearray(), path.stat().st_size
    with path.open("rb") as file:
        while max(size, len(data)) <= most_bytes:
            if not (piece := file.read(_PIECE_BYTES)):
                return data
            data += piece
    raise ValueError(f"{path} is larger than {most_bytes >> 20} MiB, the limit for such a file")


def parse_object(data: bytes | bytearray, origin: str | Path, most_bytes: int) -> dict[str, Any]:
    if sum(map(data.count, (b",", b"[", b"{"))) > (most_values := most_bytes // limits.BYTES_PER_JSON_VALUE):
        raise ValueError(f"{origin} has more than {most_values} JSON values, the limit for such a file")
    too_deep = ValueError(f"{origin} nests its JSON deeper than {limits.NESTING} levels, the limit")
    try:
        values = json.loads(data)
    except ValueError as error:
        raise ValueError(f"{origin} is not valid JSON: {error}") from error
    except RecursionError:
        raise too_deep from None
    if not isinstance(values, dict):
        raise ValueError(f"{origin} holds {reprlib.repr(values)}; expected a JSON object")
    level: list[Any] = [values]
    for _ in range(limits.NESTING):
        children = (parent.values() if type(parent) is dict else parent for parent in level)
        level = [item for items in children for item in items if type(item) in (dict, list)]
    if level:
        raise too_deep
    return values
