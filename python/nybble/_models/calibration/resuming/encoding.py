"""Values as bytes: a line of JSON that describes one, and then the bytes of its tensors. Nothing is pickled."""

import json
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import torch

import nybble as nb
from nybble._models.conversion.scales import Scaled
from nybble.torch._calibration.spool import bytes_of


class NotPlainError(TypeError):
    """A value holds more than numbers, text, tensors, and the lists, tuples and dicts of those."""


def encoded(value: object) -> Iterator[bytes | memoryview]:
    tensors: list[torch.Tensor | nb.Tensor] = []
    yield json.dumps(_described(value, tensors)).encode() + b"\n"
    for tensor in tensors:
        yield tensor.tobytes() if isinstance(tensor, nb.Tensor) else bytes_of(tensor.detach().contiguous().cpu())


def decoded(file: BinaryIO, device: torch.device) -> Any:
    """Reads the next value. Those of torch's tensors that were not on the CPU go to `device`."""

    def read(description: Any) -> Any:
        match description:
            case ["list", *members]:
                return list(map(read, members))
            case ["tuple", *members]:
                return tuple(map(read, members))
            case ["dict", *pairs]:
                return dict(map(read, pairs))
            case ["torch", dtype, shape, is_cpu]:
                tensor = torch.empty(shape, dtype=getattr(torch, dtype))
                file.readinto(bytes_of(tensor))  # type: ignore[attr-defined]
                return tensor if is_cpu else tensor.to(device)
            case ["numpy", tensor]:
                return read(tensor).numpy()
            case ["quantized", format, shape, nbytes, scale]:
                return Scaled(nb.frombuffer(file.read(nbytes), format, shape), read(scale))
        return description

    return read(json.loads(file.readline()))


def _described(value: Any, tensors: list[torch.Tensor | nb.Tensor]) -> object:
    if value is None or isinstance(value, int | float | str):
        return value
    if type(value) in (list, tuple, dict):
        members = value.items() if isinstance(value, dict) else value
        return [type(value).__name__, *(_described(member, tensors) for member in members)]
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return ["torch", str(value.dtype).removeprefix("torch."), value.shape, value.is_cpu]
    if isinstance(value, np.ndarray):
        return ["numpy", _described(torch.from_numpy(value.copy()), tensors)]
    if isinstance(value, Scaled):
        tensors.append(stored := value.stored.to_layout("rows"))
        return ["quantized", stored.format, stored.shape, stored.nbytes, _described(value.scale, tensors)]
    raise NotPlainError(type(value).__name__)
