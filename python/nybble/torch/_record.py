"""A *record* is a quantized weight as one tensor of bytes, which safetensors can hold. docs/saving.md describes it.

A record describes itself, so it can be renamed, put in any shard or offloaded like any other tensor.
"""

import json
import reprlib
import struct
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from nybble._formats import ACTIVATIONS, LAYOUTS
from nybble._text import blaming, printable
from nybble.torch import _memory, _tails
from nybble.torch._weight import QuantizedWeight, wrap

VERSION = 1
_MAGIC = b"NYBW"
_HEAD = struct.Struct("<4sIII")
"""The magic, the version, the CRC-32 of all that follows the head, and the length of the JSON that comes next."""
_ALIGNMENT = 64
_LONGEST_JSON = 512
"""A bound in bytes. Real ones have under 256, and this many cannot nest past Python's stack."""


def require_version(version: object, subject: str) -> None:
    if type(version) is not int or version != VERSION:
        raise ValueError(
            f"{subject} has version {reprlib.repr(version)}, and this nybble reads version {VERSION}; "
            "a later one needs a later nybble"
        )


def is_record(tensor: torch.Tensor) -> bool:
    """Whether a tensor that is stored in place of a matrix or a stack is meant as a record."""
    return tensor.dtype is torch.uint8 and tensor.ndim == 1


def record_of(weight: QuantizedWeight) -> torch.Tensor:
    """Copies the weight to the CPU in the rows layout, since the packed layout is private."""
    if weight.is_meta:
        raise ValueError("a quantized weight on the meta device has no values to save")
    q, tail = weight.quantized, _memory.split(weight._memory, weight._description)[1]
    description = _memory.description_of(q, "rows", tail)
    text = json.dumps(json.loads(description) | {"transposed": weight.transposed, "activations": weight.activations})
    text += " " * (-(_HEAD.size + len(text)) % _ALIGNMENT)
    start = _HEAD.size + len(text)
    record = _memory.zeroed(start + _memory.sized(description, -1)[2])
    _memory.fill(record[start:], description, q, tail)
    view = record.numpy().data.cast("B")
    view[_HEAD.size : start] = text.encode()
    _HEAD.pack_into(view, 0, _MAGIC, VERSION, zlib.crc32(view[_HEAD.size :]), len(text))
    return record.view(torch.uint8)


def with_records(state: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict with a record for each quantized weight. Tied weights share theirs."""
    records: dict[int, torch.Tensor] = {}
    result = dict(state)
    for name, weight in state.items():
        if isinstance(weight, QuantizedWeight):
            if (key := weight.data_ptr()) not in records:
                with blaming(printable(name)):
                    records[key] = record_of(weight)
            result[name] = records[key]
    return result


def weight_in(record: torch.Tensor, dtype: torch.dtype, verify: bool = True) -> QuantizedWeight:
    """The weight over a record's own bytes, on the CPU. Without `verify`, only the record's start is read."""
    record = record.cpu()
    if record.data_ptr() % 4:  # A file puts it anywhere, and its floats must be aligned.
        record = record.clone()
    view = record.contiguous().numpy().data
    if len(view) < _HEAD.size or view[: len(_MAGIC)] != _MAGIC:
        raise ValueError(f"the tensor is damaged, or not one of nybble's: it does not start with {_MAGIC.decode()}")
    _, version, checksum, length = _HEAD.unpack_from(view)
    require_version(version, "the tensor")
    if verify and (found := zlib.crc32(view[_HEAD.size :])) != checksum:
        raise ValueError(f"the tensor is damaged: its CRC-32 is {found}, not {checksum}")
    start = _HEAD.size + length
    if length > _LONGEST_JSON or start % _ALIGNMENT:
        raise ValueError(f"the tensor is damaged: it says that its description has {length} bytes")
    description, transposed, activations = _parsed(bytes(view[_HEAD.size : start]))
    memory = record[start:].view(torch.int8)
    if _memory.checked(memory, description)[0].layout != LAYOUTS.number("rows"):
        raise ValueError(f"the tensor is {description}; expected the rows layout")
    if verify and (tail := _memory.split(memory, description)[1]) is not None:
        _check_tail(tail)
    return wrap((memory, description), transposed, activations, dtype)


def _check_tail(tail: torch.Tensor) -> None:
    if not tail.isfinite().all():
        raise ValueError("the tensor has a scale that is not finite")
    if _tails.is_order(tail) and (tail.sort().values != torch.arange(tail.shape[-1], device="cpu")).any():
        raise ValueError("the tensor's order of columns does not have each column once")


def _parsed(text: bytes) -> tuple[str, bool, str]:
    """The description of the memory, whether the weight is transposed, and its activations."""
    try:
        fields = {**json.loads(text)}
        transposed, activations = fields.pop("transposed"), fields.pop("activations")
        ACTIVATIONS.number(activations)
        if not isinstance(transposed, bool):
            raise TypeError("transposed must be true or false")
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the tensor's description is {text.rstrip()!r}: {printable(repr(error))}") from error
    return json.dumps(fields), transposed, activations
