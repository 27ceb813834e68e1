"""GPTQ, as AutoGPTQ, GPTQModel and optimum write it.

A layer has `qweight` [K / fields, N] and `qzeros` [groups, N / fields], in words whose fields count from the lowest
bits; `scales` [groups, N]; and `g_idx` [K], the group of each column. The first version stores each zero point less 1.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from nybble._models.conversion.fields import Fields
from nybble._models.conversion.quantized import stored
from nybble._models.conversion.quantized.coded import Coded
from nybble._models.conversion.quantized.stored import FLOATS, Layer
from nybble._models.conversion.shards import StoredTensor

_FORMAT_KEYS = ("checkpoint_format", "format")


def check(settings: Fields) -> None:
    settings.choice("bits", 4, 8)
    _format(settings)
    settings.choice("pack_dtype", "int32")
    settings.absent("is_marlin_format", "nybble does not read Marlin's order of codes")
    for key in ("adapter", "rotation"):
        settings.absent(key, "the layers would need more than their weights")
    stored.named_size(settings, "group_size")


def _format(settings: Fields) -> str:
    formats = {settings.choice(key, "gptq", "gptq_v2") for key in _FORMAT_KEYS if key in settings}
    if len(formats) > 1:
        raise settings.invalid("format", "the same as checkpoint_format")
    return str(formats.pop()) if formats else "gptq"


def with_format_of(settings: Fields, second: Fields) -> Fields:
    """Adds the format that a second file of settings names. With the wrong one, every weight is off by a step."""
    if not any(key in second for key in _FORMAT_KEYS):
        return settings
    format = _format(second)
    for key in (key for key in _FORMAT_KEYS if key in settings):
        settings.choice(key, format, because=f"{second.origin} says so")
    return Fields({**settings.values, "checkpoint_format": format}, settings.origin)


def read(settings: Fields, tensors: dict[str, StoredTensor]) -> None:
    borrows = "gptqmodel" in str(settings.section("meta").get("quantizer"))
    needs_order = settings.get("desc_act") and not settings.get("static_groups")
    for layer in stored.layers_with(tensors, "qweight"):
        if needs_order and "g_idx" not in layer:
            raise settings.invalid("desc_act", f"false, because tensor {layer.prefix}g_idx is missing")
        sizes = [stored.named_size(settings, "group_size")]
        read_layer(layer, sizes, _format(settings) == "gptq", borrows, settings.get("sym") is True)


def read_layer(
    layer: Layer, sizes: Iterable[int], is_less_one: bool, borrows: bool = False, is_symmetric: bool = False
) -> None:
    """A layer may have other bits than the config says, so its shapes decide."""
    words = layer.take("qweight", ["I32"], None, None)
    outputs = words.shape[1]
    scales = layer.take("scales", FLOATS, None, outputs)
    zeros = layer.take("qzeros", ["I32"], scales.shape[0], None)
    if (bits := zeros.shape[1] * 32 / outputs) not in (4, 8):
        raise stored.invalid(
            zeros, f"has {bits:g} bits for each of {outputs} outputs; nybble reads GPTQ of 4 or 8 bits"
        )
    bits = int(bits)
    depth = words.shape[0] * 32 // bits
    groups = layer.take("g_idx", ["I32", "I64"], depth) if "g_idx" in layer else None
    size = stored.group_size_of(scales, scales.shape[0], depth, sizes)

    def codes() -> NDArray[np.int8]:
        return stored.signed(stored.unpacked(stored.raw(words).T, bits), bits)

    def coded(_: int) -> Coded:
        points = _zero_points(stored.raw(zeros), bits, is_less_one, borrows)
        # Points that vary are believed, since `sym` is a default that the configs of asymmetric weights have too.
        if is_symmetric and points.min() == points.max() != 1 << bits - 1:
            raise stored.invalid(
                zeros,
                f"makes every zero point {points.max()}, but sym says that it is {1 << bits - 1}; "
                "the config's checkpoint_format may name the wrong one of gptq and gptq_v2",
            )
        matrix = stored.integers(bits, depth, codes, stored.finite(scales).T, size, stored.signed(points, bits).T)
        return matrix if groups is None else stored.in_activation_order(matrix, groups)

    layer.make(f"{layer.prefix}weight", (outputs, depth), "GPTQ", coded)


def _zero_points(words: NDArray[np.int32], bits: int, is_less_one: bool, borrows: bool) -> NDArray[np.uint8]:
    """A zero point of 0 wraps around. GPTQModel subtracts from whole words, so there it borrows from the next field."""
    if is_less_one and borrows:
        return stored.unpacked(words + np.int32(0x11111111 if bits == 4 else 0x01010101), bits)
    return (stored.unpacked(words, bits) + np.uint8(is_less_one)) & np.uint8((1 << bits) - 1)
