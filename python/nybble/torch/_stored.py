"""How a quantized weight is pickled. Files name these functions, so they keep their names and arguments."""

import weakref
import zlib
from typing import Any

import torch

from nybble.torch import _memory


class StoredMemory:
    """Unpickles as a weight's memory and description. The file has its rows, since the packed layout is private."""

    def __init__(self, memory: torch.Tensor, description: str) -> None:
        self._memory, self._description = memory, description

    def __reduce__(self) -> tuple[Any, ...]:
        if self._memory.is_meta:
            return restore_memory, (self._memory, self._description, "rows", 0)
        q = _memory.tensor_in(self._memory, self._description)
        rows, description = _memory.adopt(q.to("cpu", "rows"))
        return restore_memory, (rows.to(self._memory.device), description, q.layout, _checksum(rows))


_in_use: "weakref.WeakValueDictionary[int, StoredMemory]" = weakref.WeakValueDictionary()


def stored(memory: torch.Tensor, description: str) -> StoredMemory:
    """Weights that share their memory get the same one, so they are stored once, and loaded as one."""
    return _in_use.setdefault(id(memory), StoredMemory(memory, description))


def _checksum(rows: torch.Tensor) -> int:
    return zlib.crc32(rows.cpu().numpy().data)


def restore_memory(rows: torch.Tensor, description: str, layout: str, checksum: int) -> tuple[torch.Tensor, str]:
    """torch's format of before 1.6 fills a tensor only after this call. Such rows serve as they are, more slowly."""
    if rows.is_meta:
        return rows, description
    q = _memory.tensor_in(rows, description)
    if layout == "rows" or _checksum(rows) != checksum:
        return rows, description
    return _memory.copy_to(q, rows.device, layout)


torch.serialization.add_safe_globals([restore_memory])
