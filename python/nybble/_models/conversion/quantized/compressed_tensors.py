"""compressed-tensors, as llm-compressor writes it. A layer's tensors say which of the config's schemes it has.

| Layer | Tensors, beside `weight_scale` |
|---|---|
| Packed int4 and int8 | `weight_packed` [N, K / fields] in words, counting from 0; `weight_shape`; perhaps `weight_zero_point` [N / fields, groups] and `weight_g_idx` |
| Plain int8 | `weight`, and perhaps `weight_zero_point`, both signed |
| FP8 | `weight` |
| NVFP4 | `weight_packed` [N, K / 2] in bytes; `weight_global_scale`, which divides the scales |
"""  # noqa: E501

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nybble as nb
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.quantized import fp8, stored
from nybble._models.conversion.quantized.coded import Coded
from nybble._models.conversion.quantized.stored import FLOATS, FP8, Layer
from nybble._models.conversion.shards import StoredTensor

_METHOD = "compressed-tensors"
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized")
_FP4_GROUP = 16


def check(settings: Fields) -> None:
    settings.choice("format", *_FORMATS, "mixed-precision", required=True)
    settings.section("sparsity_config").choice("format", "dense", because="nybble does not read sparse storage")
    settings.absent("transform_config", "the layers would need their inputs rotated")
    for weights in _schemes(settings):
        is_float = weights.choice("type", "int", "float") == "float"
        if weights.choice("num_bits", 8, 4) == 4 and is_float:
            weights.choice("group_size", _FP4_GROUP, required=True, because="the only FP4 that nybble reads is NVFP4")
        else:
            weights.choice("strategy", "tensor", "channel", "block" if is_float else "group")
        if is_float:
            weights.choice("symmetric", True)
        stored.named_size(weights, "group_size")
        fp8.blocks_named(weights, "block_structure")


def _schemes(settings: Fields) -> list[Fields]:
    """The settings of each group of layers' weights."""
    section = settings.section("config_groups")
    groups = [section.section(name) for name in section.values]
    for group in groups:
        group.choice("format", *_FORMATS)
    return [group.section("weights") for group in groups if "weights" in group]


def read(settings: Fields, tensors: dict[str, StoredTensor]) -> None:
    schemes = _schemes(settings)
    for layer in stored.layers_with(tensors, "weight_packed"):
        if tensors[f"{layer.prefix}weight_packed"].dtype == "U8":
            _read_fp4(layer)
        else:
            _read_packed(layer, schemes)
    for layer in stored.layers_with(tensors, "weight_scale"):
        if "weight" in layer and tensors[f"{layer.prefix}weight"].dtype == "I8":
            _read_plain(layer, schemes)
    fp8.read_layers(tensors, [block for each in schemes for block in fp8.blocks_named(each, "block_structure")])


def _read_packed(layer: Layer, schemes: list[Fields]) -> None:
    words = layer.take("weight_packed", ["I32"], None, None)
    outputs, depth = map(int, stored.raw(layer.take("weight_shape", ["I64", "I32"], 2)))
    bits = 4 if words.shape[1] == stored.words_for(depth, 4) else 8
    stored.expect_shape(words, outputs, stored.words_for(depth, bits))

    def codes() -> NDArray[np.int8]:
        return stored.signed(stored.unpacked(stored.raw(words), bits)[:, :depth], bits)

    _read_integers(layer, schemes, bits, (outputs, depth), codes)


def _read_plain(layer: Layer, schemes: list[Fields]) -> None:
    weight = layer.take("weight", ["I8"], None, None)
    _read_integers(layer, schemes, 8, weight.shape, lambda: stored.raw(weight))


def _read_integers(
    layer: Layer, schemes: list[Fields], bits: int, shape: tuple[int, ...], codes: Callable[[], NDArray[np.int8]]
) -> None:
    outputs, depth = shape
    scales = layer.take("weight_scale", FLOATS)
    if is_per_row := scales.shape not in ((), (1,)):
        stored.expect_shape(scales, outputs, None)
    groups = scales.shape[1] if is_per_row else 1
    size = stored.group_size_of(scales, groups, depth, (stored.named_size(each, "group_size") for each in schemes))
    zeros = None
    if "weight_zero_point" in layer or not any(each.flag("symmetric", True) for each in schemes):
        zeros = layer.take("weight_zero_point", ["I8", "I32"])
        stored.expect_shape(
            zeros, *(scales.shape if zeros.dtype == "I8" else (stored.words_for(outputs, bits), groups))
        )
    order = layer.take("weight_g_idx", ["I32", "I64"], depth) if "weight_g_idx" in layer else None

    def by_group(values: NDArray[Any]) -> NDArray[Any]:
        return np.broadcast_to(values, (outputs, groups))

    def coded(_: int) -> Coded:
        points = None
        if zeros is not None and zeros.dtype == "I8":
            points = by_group(stored.raw(zeros))
        elif zeros is not None:
            points = stored.signed(stored.unpacked(stored.raw(zeros).T, bits), bits).T[:outputs]
        matrix = stored.integers(bits, depth, codes, by_group(stored.finite(scales)), size, points)
        # Groups of -1 were never set, which leaves the columns in order.
        return matrix if order is None or stored.raw(order).max() < 0 else stored.in_activation_order(matrix, order)

    layer.make(f"{layer.prefix}weight", shape, _METHOD, coded)


def _read_fp4(layer: Layer) -> None:
    pairs = layer.take("weight_packed", ["U8"], None, None)
    outputs, depth = pairs.shape[0], 2 * pairs.shape[1]
    scales = layer.take("weight_scale", [FP8], outputs, -(-depth // _FP4_GROUP))
    divisor = layer.take("weight_global_scale", FLOATS)
    stored.expect_shape(divisor, *(1,) * len(divisor.shape))

    def coded(_: int) -> Coded:
        factors = stored.finite(scales, nb.dequantize(nb.frombuffer(stored.raw(scales), "f8_e4m3", scales.shape)))
        if factors.min() < 0:
            raise stored.invalid(scales, "has a negative scale; NVFP4 has none")
        with np.errstate(divide="ignore", over="ignore"):
            rows = stored.finite(divisor, 1 / stored.finite(divisor, most=np.inf)).repeat(outputs)
        return Coded("fp4", depth, lambda: stored.unpacked(stored.raw(pairs), 4), factors, _FP4_GROUP, row_scales=rows)

    layer.make(f"{layer.prefix}weight", (outputs, depth), _METHOD, coded)
