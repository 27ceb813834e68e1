"""bitsandbytes' NF4 and FP4.

A weight NAME has two codes in each byte, the first in the high bits. NAME.quant_map has the 16 levels, and NAME.absmax
a scale for each run of weights, which goes on across the ends of rows. Nested scales are bytes that index
NAME.nested_quant_map, with scales of their own and an offset. A tensor of JSON holds the sizes.
"""

import math

import numpy as np
from numpy.typing import NDArray

from nybble._models.conversion import limits
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.quantized import stored
from nybble._models.conversion.quantized.coded import Coded, Floats
from nybble._models.conversion.quantized.stored import FLOATS, Layer
from nybble._models.conversion.shards import StoredTensor

_STORAGE_BYTES = {"U8": 1, "I8": 1, "F16": 2, "BF16": 2, "F32": 4}
"""Training with FSDP disguises the codes as floats."""


def check(settings: Fields) -> None:
    settings.absent("load_in_8bit", "nybble reads bitsandbytes' 4 bits, and not LLM.int8")
    settings.choice("bnb_4bit_quant_type", "fp4", "nf4")


def read(_: Fields, tensors: dict[str, StoredTensor]) -> None:
    for ending in (f".quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")):
        for layer in stored.layers_with(tensors, ending):
            _read_layer(layer, _state(layer.take(ending, ["U8"], None)))


def _state(tensor: StoredTensor) -> Fields:
    if tensor.shape[0] > limits.SETTINGS_BYTES:
        raise stored.invalid(tensor, f"has {tensor.shape[0]} bytes of JSON; the limit is {limits.SETTINGS_BYTES}")
    return Fields.parse(stored.raw(tensor).tobytes(), f"{tensor.path}: tensor {tensor.name}")


def _read_layer(layer: Layer, state: Fields) -> None:
    pairs, shape = layer.take("", _STORAGE_BYTES), state.list_of("shape", int, "a list of sizes")
    if (
        len(shape) != 2
        or min(shape) < 1
        or -(-math.prod(shape) // 2) != math.prod(pairs.shape) * _STORAGE_BYTES[pairs.dtype]
    ):
        raise state.invalid("shape", f"that of the matrix whose codes {pairs.name} holds")
    (outputs, depth), run = shape, state.count("blocksize")
    runs, is_nested = -(-outputs * depth // run), "nested_blocksize" in state
    table = layer.take(".quant_map", FLOATS, 16)
    largest = layer.take(".absmax", ["U8"] if is_nested else FLOATS, runs)
    if is_nested:
        nested_run, offset = state.count("nested_blocksize"), state.typed("nested_offset", float, "a number")
        nested_table = layer.take(".nested_quant_map", FLOATS, 256)
        nested_largest = layer.take(".nested_absmax", FLOATS, -(-runs // nested_run))

    def run_scales() -> Floats:
        if not is_nested:
            return stored.finite(largest)
        outer = stored.finite(nested_largest)[np.arange(runs) // nested_run]
        with np.errstate(all="ignore"):
            return stored.finite(largest, stored.finite(nested_table)[stored.raw(largest)] * outer + np.float32(offset))

    def codes() -> NDArray[np.uint8]:
        octets = stored.raw(pairs).reshape(-1).view(np.uint8)
        return stored.unpacked(octets >> 4 | octets << 4, 4)[: outputs * depth].reshape(shape)

    def coded(_: int) -> Coded:
        if np.abs(levels := stored.finite(table)).max() < 1 / limits.SCALE:
            raise stored.invalid(table, "is all zeros, or nearly; expected the 16 levels")
        size = math.gcd(depth, run)  # A group of this size lies within one row and one run.
        scales = run_scales()[np.arange(0, outputs * depth, size) // run].reshape(outputs, -1)
        return Coded("table", depth, codes, scales, size, table=levels)

    layer.make(layer.prefix, (outputs, depth), "bitsandbytes", coded)
