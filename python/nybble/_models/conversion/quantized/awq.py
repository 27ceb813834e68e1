"""AWQ, in the GEMM form that AutoAWQ and its successors write.

A layer has `qweight` [K, N / 8], `qzeros` [groups, N / 8] and `scales` [groups, N]. From its lowest bits on, a word has
the outputs 0, 2, 4, 6, 1, 3, 5 and 7 of its eight.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from nybble._models.conversion.fields import Fields
from nybble._models.conversion.quantized import stored
from nybble._models.conversion.quantized.coded import Coded
from nybble._models.conversion.quantized.stored import FLOATS, Layer
from nybble._models.conversion.shards import StoredTensor

_OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)


def check(settings: Fields) -> None:
    settings.choice("bits", 4)
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, "gemm", "GEMM", because="the other forms of AWQ order their codes differently")
    if settings.get("backend") == "llm-awq":
        raise settings.invalid("backend", "any other, because llm-awq orders its codes differently")
    stored.named_size(settings, "group_size")


def read(settings: Fields, tensors: dict[str, StoredTensor]) -> None:
    for layer in stored.layers_with(tensors, "qweight"):
        read_layer(layer, [stored.named_size(settings, "group_size")])


def read_layer(layer: Layer, sizes: Iterable[int]) -> None:
    words = layer.take("qweight", ["I32"], None, None)
    depth, outputs = words.shape[0], words.shape[1] * len(_OUTPUTS)
    scales = layer.take("scales", FLOATS, None, outputs)
    zeros = layer.take("qzeros", ["I32"], scales.shape[0], words.shape[1])
    size = stored.group_size_of(scales, scales.shape[0], depth, sizes)

    def coded(_: int) -> Coded:
        return stored.integers(4, depth, lambda: _by_output(words), stored.finite(scales).T, size, _by_output(zeros))

    layer.make(f"{layer.prefix}weight", (outputs, depth), "AWQ", coded)


def _by_output(tensor: StoredTensor) -> NDArray[np.int8]:
    """The signed fields, with a row for each output."""
    words = np.ascontiguousarray(stored.raw(tensor).T)
    fields = np.empty((len(words), len(_OUTPUTS), words.shape[1]), np.uint8)
    for place, output in enumerate(_OUTPUTS):
        fields[:, output] = (words >> 4 * place) & 15
    return stored.signed(fields.reshape(-1, words.shape[1]), 4)
