"""Further scales: a matrix NAME.weight stands for its stored values times NAME.scale, which has one for each expert.

NVFP4 and FP8 models need them, since typical weights lie at the very bottom of those formats' ranges.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nybble as nb
from nybble._arrays.operands import Array, Operand
from nybble._dtypes import FLOAT_FORMATS
from nybble._gguf import GgufFile, TensorInfo, tensor_info
from nybble._models.conversion.architectures.base import EMBEDDING, OUTPUT
from nybble._models.conversion.floats import is_weight_matrix
from nybble._ops.quantize import relative_error
from nybble._tensor import as_tensor

Scale = NDArray[np.float32]
"""An array that broadcasts over the rows. From a file it is [1] for a matrix, and [G, 1] for a stack."""

SCALED_FORMATS = {"nvfp4": 6 * 448, "f8_e4m3": 448}
"""The formats that are written with a scale, each with the largest value that it holds."""
# The architectures in which llama.cpp applies every matrix's scale, each with whether that holds for experts too. In
# others, such as gemma2 or a Mixtral's llama, it loads some of the scales and then ignores them.
_SCALED_ARCHITECTURES = {"llama": False, "qwen2": False, "qwen3": False, "qwen3moe": True, "gpt2": False}

# These say how to round a layer's input, or the cache of keys and values, to FP8. llama.cpp computes the same without
# them, unless it is asked for such a cache.
_IDLE_ENDINGS = ("input_scale", "k_scale", "v_scale")


@dataclass(frozen=True)
class Scaled:
    """A stored tensor, and the scale that it is to be multiplied by, if it has one."""

    stored: nb.Tensor
    scale: Scale | None = None

    def __getitem__(self, expert: int) -> "Scaled":
        return Scaled(self.stored[expert], None if self.scale is None else self.scale[expert])

    def floats(self) -> NDArray[np.float32]:
        values: NDArray[np.float32] = nb.dequantize(self.stored)
        if self.scale is not None:
            values *= self.scale[..., None]
        return values

    def error(self, original: Array) -> float:
        """As `relative_error`."""
        return relative_error(self.stored if self.scale is None else as_tensor(self.floats()), original)


def sum_of_squares(values: NDArray[Any]) -> float:
    """What a part of a tensor weighs in the relative error of the whole.

    NumPy would sum on one thread. The library uses all of them to measure the distance from a constant that is all but
    zero. Zeros are at a relative distance of 1 from it.
    """
    least = np.finfo(np.float32).tiny
    distance = relative_error(as_tensor(values), np.broadcast_to(np.full(values.shape[-1], least), values.shape))
    return max(distance**2 - 1, 0) * float(least) ** 2 * values.size


def quantize_scaled(
    values: Array, format: str, quantize: Callable[[Array], nb.Tensor], may_scale: bool = True
) -> Scaled:
    """Calls `quantize` on the values, after moving each matrix up into the range of a format that needs that.

    The scale is a power of two, so dividing by it loses nothing. It leaves the upper half of the range free, as room
    for the search and for error feedback.
    """
    if format not in SCALED_FORMATS or not may_scale:
        return Scaled(quantize(values))
    floats = np.array(Operand(values, "w").floats(), np.float32)
    largest = np.maximum(floats.max((-2, -1), initial=0), -floats.min((-2, -1), initial=0))[..., None]
    exponents = np.frexp(largest / np.float32(SCALED_FORMATS[format]))[1] + 1
    scale = np.ldexp(np.float32(1), np.maximum(exponents, np.finfo(np.float32).minexp))
    floats /= scale[..., None]
    return Scaled(quantize(floats), scale)


def applies_scales(architecture: str, has_experts: bool) -> bool:
    """Whether llama.cpp is known to apply all the scales of such a model."""
    return _SCALED_ARCHITECTURES.get(architecture) in (True, has_experts)


def llama_cpp_scales(name: str) -> bool:
    """Whether llama.cpp takes a scale for this weight matrix. It has none for a table, even one that is tied."""
    return name == OUTPUT or name.startswith("blk.")


def scale_info(name: str, shape: tuple[int, ...]) -> TensorInfo:
    """The tensor that holds the scale of a weight matrix."""
    return tensor_info(name.removesuffix("weight") + "scale", "f32", shape[:-2] or (1,))


def read_scales(file: GgufFile, origin: object) -> dict[str, Scale]:
    """The file's scales, by the names of their weight matrices. Beside other names, NAME.scale is any tensor."""
    scales = {}
    in_llama_cpp = (info for name, info in file.infos.items() if name.startswith(("blk.", EMBEDDING, OUTPUT)))
    for weight in (info for info in in_llama_cpp if is_weight_matrix(info.name, info.shape)):
        if (info := file.infos.get(weight.name.removesuffix("weight") + "scale")) is None:
            continue
        shape = weight.shape[:-2] or (1,)
        if info.shape != shape or info.format not in FLOAT_FORMATS:
            raise ValueError(
                f"{origin}: tensor {info.name} is {info.format} of shape {list(info.shape)}; "
                f"expected floats of shape {list(shape)}, one for each matrix of {weight.name}"
            )
        values = np.array(file[info.name], np.float32)
        for value in values[~np.isfinite(values)][:1]:
            raise ValueError(f"{origin}: tensor {info.name} holds {value}; a scale must be finite")
        scales[weight.name] = values.reshape(*weight.shape[:-2], 1)
    return scales


def without_scales(infos: Mapping[str, TensorInfo], scaled: Collection[str]) -> dict[str, TensorInfo]:
    """Leaves out the tensors that hold the scales of the `scaled` matrices."""
    names = {name.removesuffix("weight") + "scale" for name in scaled}
    return {name: info for name, info in infos.items() if name not in names}


def idle_scales(names: Collection[str]) -> Iterator[str]:
    """Yields the names of the scales that have no part in what the model computes."""
    for name in names:
        layer, _, ending = name.rpartition(".")
        if ending in _IDLE_ENDINGS and f"{layer}.weight" in names:
            yield name
