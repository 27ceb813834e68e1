"""How a quantized weight is pickled, as docs/saving.md describes it.

Saved files name `restore_memory` and `restore_weight`, so this module stays here and they keep their arguments. A
stranger's file may call them with any values, even under `weights_only=True`.
"""

import reprlib
import weakref
import zlib
from dataclasses import dataclass
from typing import Any

import torch

from nybble._formats import ACTIVATIONS, CPU, LAYOUTS
from nybble._tensor import fastest_layout
from nybble.torch import _memory
from nybble.torch._weight import QuantizedWeight, frozen, wrap


@dataclass(eq=False)
class _Held:
    """The bytes that tied weights share. A file can make one only through `restore_memory`."""

    memory: torch.Tensor
    description: str

    def __reduce__(self) -> tuple[Any, ...]:
        """Saves the bytes in the rows layout, since the packed layout is private."""
        if self.memory.is_meta:
            raise ValueError("a quantized weight on the meta device has no values to save")
        q = _memory.tensor_in(self.memory, self.description)
        rows, description = _memory.adopt(q.to("cpu", "rows"), _memory.split(self.memory, self.description)[1])
        return restore_memory, (rows.to(self.memory.device), description, q.layout != "rows", _crc(rows, description))


_being_saved: "weakref.WeakValueDictionary[int, _Held]" = weakref.WeakValueDictionary()


def _reduce(weight: QuantizedWeight, protocol: object) -> tuple[Any, ...]:
    """Weights that share their memory name one `_Held`, so they are stored once, and loaded as one."""
    held = _being_saved.setdefault(id(weight._memory), _Held(weight._memory, weight._description))
    return restore_weight, (held, *weight._settings(), isinstance(weight, torch.nn.Parameter))


def _crc(rows: torch.Tensor, description: str) -> int:
    return zlib.crc32(rows.cpu().numpy().data, zlib.crc32(description.encode()))


def _require(**arguments: tuple[object, type]) -> None:
    for name, (value, kind) in arguments.items():
        if not isinstance(value, kind):
            raise ValueError(f"a saved weight's {name} is {reprlib.repr(value)}; expected a {kind.__name__}")


def restore_memory(rows: torch.Tensor, description: str, packs: bool, checksum: int) -> _Held:
    _require(rows=(rows, torch.Tensor), description=(description, str), packs=(packs, bool), checksum=(checksum, int))
    desc, _ = _memory.checked(rows, description)
    if desc.layout != LAYOUTS.number("rows"):
        raise ValueError(f"a saved weight is {description}; expected the rows layout")
    if rows.is_meta:
        return _Held(rows, description)
    if (found := _crc(rows, description)) != checksum:
        # torch's format of before 1.6 fills a tensor only after this call. Such rows serve as they are, more slowly.
        if getattr(rows.untyped_storage(), "_torch_load_uninitialized", False):
            return _Held(rows, description)
        raise ValueError(f"the saved weight {description} is damaged: its CRC-32 is {found}, not {checksum}")
    q = _memory.tensor_in(rows, description)
    # Packing pads each matrix, which would let a stack of tiny ones take far more memory than its file.
    if not packs or _memory.parse(_memory.description_of(q, fastest_layout(q, CPU)))[0].nbytes > 2 * q.nbytes:
        return _Held(rows, description)
    return _Held(*_memory.copy_to(q, rows.device, "packed", _memory.split(rows, description)[1]))


def restore_weight(
    held: _Held, transposed: bool, activations: str, dtype: torch.dtype, is_parameter: bool
) -> QuantizedWeight:
    _require(memory=(held, _Held), transposed=(transposed, bool), activations=(activations, str))
    _require(dtype=(dtype, torch.dtype), is_parameter=(is_parameter, bool))
    ACTIVATIONS.number(activations)
    weight = wrap((held.memory, held.description), transposed, activations, dtype)
    return frozen(weight) if is_parameter else weight


QuantizedWeight.__reduce_ex__ = _reduce  # type: ignore[assignment]
torch.serialization.add_safe_globals([restore_memory, restore_weight])
