"""A nybble tensor as torch can hold it: its bytes in an int8 tensor, and a string that describes them.

Where the description says "scaled", an f32 for each row follows those bytes, and the weight is the product of the two.
So the scales go wherever the weight goes, and no cast of a model rounds them. Two other kinds of *tail* can take their
place, which `_tails` describes.
"""

import json
import math
import reprlib
import warnings
import weakref
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

import nybble as nb
from nybble import _core
from nybble._arguments import describe
from nybble._arrays.operands import Operand
from nybble._formats import CPU, CUDA_DEVICES, LAYOUTS, format_info
from nybble._runtime import device_number
from nybble._tensor import Tensor, fastest_layout
from nybble._text import printable
from nybble.torch import _tails

_LONGEST_DESCRIPTION = 256
"""A bound in characters. The longest real description has about 150, and this many cannot nest past Python's stack."""
_mapped: "weakref.WeakValueDictionary[int, NDArray[np.int8]]" = weakref.WeakValueDictionary()
"""The bytes of mapped files that torch holds, by address. torch cannot know that a write to them would be a crash."""


def description_of(q: Tensor, layout: str | None = None, tail: torch.Tensor | None = None) -> str:
    """The arguments of `nybble.zeros` for such a tensor, in JSON. Saved files hold it, so it may only gain keys."""
    fields = {"format": q.format, "shape": q.shape, "layout": layout or q.layout, **q._options()}
    return json.dumps(fields | _tails.keys_for(tail, q.shape))


@cache
def parse(description: str, device: int = CPU) -> tuple[_core.Desc, tuple[int, ...]]:
    """Parses a description into the library's form of it, and its shape."""
    if len(description) > _LONGEST_DESCRIPTION:
        raise ValueError(f"a weight's description is {reprlib.repr(description)}, which is too long to be one")
    try:
        fields = {**json.loads(description)}
        keys = {key: fields.pop(key) for key in _tails.KEYS if key in fields}
        desc = describe(**fields, device=device)
        _tails.form_of(keys, desc.shape)
    except (TypeError, ValueError) as error:
        raise ValueError(f"a weight's description is {description!r}: {printable(str(error))}") from error
    if not format_info(desc.format).computable or len(desc.shape) not in (2, 3) or 0 in desc.shape:
        raise ValueError(
            f"the weight is {description!r}; expected a matrix or a stack of them, not empty, in a computable format"
        )
    return desc, desc.shape


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def shape_of(description: str) -> tuple[int, ...]:
    return parse(description)[1]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_packed(description: str) -> bool:
    return parse(description)[0].layout == LAYOUTS.number("packed")


@cache
def tail_of(description: str) -> _tails.Form | None:
    return _tails.form_of(json.loads(description), parse(description)[1])


def stacked(description: str, count: int) -> str:
    """Describes a stack of `count` such matrices."""
    return json.dumps(json.loads(description) | {"shape": [count, *parse(description)[1]]})


@cache
def in_bands(description: str, count: int) -> str:
    """Describes the same bytes, without their tail, as a stack in which each matrix is cut into `count` by its rows."""
    *stack, outputs, depth = parse(description)[1]
    fields = {key: value for key, value in json.loads(description).items() if key not in _tails.KEYS}
    return json.dumps(fields | {"shape": [math.prod(stack) * count, outputs // count, depth]})


def split(memory: torch.Tensor, description: str) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Views of the nybble tensor's bytes, and of the tail if there is one. `adopt` and `copy_to` take any tail."""
    if (tail := tail_of(description)) is None:
        return memory, None
    desc, _ = checked(memory, description)
    return memory[: desc.nbytes], memory[-tail.nbytes :].view(tail.dtype).view(tail.shape)


def laid_out(q: Tensor, multiplied: bool) -> Tensor:
    """Packs a weight that is multiplied. A mere table stays in rows, since a packed row is read with its neighbours."""
    return nb.pack(q) if multiplied else q


def checked(memory: torch.Tensor, description: str) -> tuple[_core.Desc, tuple[int, ...]]:
    """Parses a description and checks that `memory` holds that much. Only then may its shape size an allocation."""
    desc, shape, nbytes = sized(description, memory.get_device())
    if memory.dtype is not torch.int8 or memory.shape != (nbytes,) or not memory.is_contiguous():
        found = f"{memory.dtype} of shape {list(memory.shape)}{'' if memory.is_contiguous() else ', with gaps'}"
        raise ValueError(f"the weight's memory is {found}; {description} takes {nbytes} contiguous bytes of int8")
    return desc, shape


@cache
def sized(description: str, cuda_index: int) -> tuple[_core.Desc, tuple[int, ...], int]:
    """Adds the size in bytes, since each kind of device packs to its own. The index is -1 for any but CUDA."""
    desc, shape = parse(description, device_number("cpu" if cuda_index < 0 else f"cuda:{cuda_index}"))
    if (tail := tail_of(description)) is None:
        return desc, shape, desc.nbytes
    return desc, shape, desc.nbytes + -desc.nbytes % 4 + tail.nbytes


def picked(memory: torch.Tensor, description: str, indices: torch.Tensor) -> tuple[torch.Tensor, str]:
    """Copies some of a stack's matrices into a new stack. In either layout, each matrix is one run of bytes."""
    count, *matrix = parse(description)[1]
    resized = json.dumps(json.loads(description) | {"shape": [len(indices), *matrix]})
    stored, scales = split(memory, description)
    stored = stored.view(count, -1)[indices].flatten()
    if scales is None:
        return stored, resized
    return torch.cat([stored, stored.new_zeros(-len(stored) % 4), scales[indices].flatten().view(torch.int8)]), resized


def tensor_in(memory: torch.Tensor, description: str) -> Tensor:
    """A nybble tensor that shares the bytes, and keeps them alive even if `memory` is given others."""
    if is_mapped(memory):
        return Tensor(_core.wrap(_mapped[memory.data_ptr()], checked(memory, description)[0]))
    operand = Operand(split(memory.detach(), description)[0], "the weight")
    return Tensor(_core.wrap(operand.view, parse(description, operand.device)[0]))


def adopt(q: Tensor, scales: torch.Tensor | None = None) -> tuple[torch.Tensor, str]:
    """Gives q's memory and description, in rows or else packed. Writable bytes on the CPU are shared, not copied."""
    if q.device.startswith(("opencl", "ascend")):
        raise ValueError(f"the tensor is on {q.device}; a torch weight must be on the CPU or a CUDA device")
    layout = "rows" if q.layout == "rows" else "packed"
    if scales is not None or q._device != CPU or q.layout != layout or not q._handle.memory().flags.writeable:
        return copy_to(q, torch.device(q.device), layout, scales)
    return torch.from_numpy(q._handle.memory().view(np.int8)), description_of(q)


def borrow(q: Tensor) -> tuple[torch.Tensor, str]:
    """Gives the memory and description of a tensor in a mapped file, without a copy."""
    values = _mapped.setdefault(q._handle.address, q._handle.memory().view(np.int8))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(values), description_of(q)


def is_mapped(memory: torch.Tensor) -> bool:
    return type(memory) is torch.Tensor and memory.is_cpu and memory.data_ptr() in _mapped


def make_writable(memory: torch.Tensor) -> None:
    """Gives a weight that lies in a mapped file a copy of its bytes, which every view of the weight then has."""
    if is_mapped(memory):
        with torch.inference_mode(memory.is_inference()):
            memory.data = memory.clone()


def copy_to(
    q: Tensor, device: torch.device, layout: str, scales: torch.Tensor | None = None
) -> tuple[torch.Tensor, str]:
    """Copies q. On the CPU the memory is nybble's, which has huge pages. On a GPU it is torch's, for its accounting."""
    number = device_number(device)
    if layout == "packed":
        layout = fastest_layout(q, number)
    if number == CPU and scales is None:
        return adopt(Tensor(q._handle.copy(LAYOUTS.number(layout), number, 0)))
    description = description_of(q, layout, scales)
    if number == CPU:
        memory = zeroed(sized(description, -1)[2])
    else:
        memory = torch.empty(sized(description, number - CUDA_DEVICES[0])[2], dtype=torch.int8, device=device)
    fill(memory, description, q, scales)
    return memory, description


def zeroed(nbytes: int) -> torch.Tensor:
    """Bytes on the CPU, in nybble's memory."""
    pages = nb.zeros((nbytes // 4096 + 1, 1024), "f32")._handle.memory()
    return torch.from_numpy(pages.view(np.int8)[:nbytes])


def fill(memory: torch.Tensor, description: str, q: Tensor, tail: torch.Tensor | None) -> None:
    tensor_in(memory, description).copy_from(q)
    if (room := split(memory, description)[1]) is not None and tail is not None:
        room.copy_(tail)


def copy(memory: torch.Tensor, description: str, device: torch.device) -> tuple[torch.Tensor, str]:
    """Copies a weight's memory to a device by way of the library, since each device has a packed layout of its own."""
    if device.type not in ("cpu", "cuda", "meta"):
        raise TypeError(f"a quantized weight cannot move to {device}; expected the CPU or a CUDA device")
    if type(memory) is not torch.Tensor or "meta" in (device.type, memory.device.type):  # There are no bytes.
        return memory.to(device, copy=True), description
    if device.type == "cpu" and is_mapped(memory):  # Nothing writes to these bytes, so copies can share them.
        return memory.data, description
    q, target = tensor_in(memory, description), torch.empty(0, device=device).device  # "cuda" alone is the current one.
    return copy_to(q, target, q.layout, split(memory, description)[1])
