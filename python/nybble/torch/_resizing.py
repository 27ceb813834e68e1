"""Lets transformers' `resize_token_embeddings` change the number of rows of a quantized weight.

Its two helpers compute on the old values and fill a new float layer, which no handler of an operation could keep
quantized. So they are wrapped: they see floats, and only the rows that they add are taken from their result.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from nybble.torch import _memory
from nybble.torch._refusal import refuse
from nybble.torch._splitting import joined, part_of
from nybble.torch._weight import QuantizedWeight, frozen, wrap
from nybble.torch._writes import as_stored, quantized_like


def _keeping_quantized(resize: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(resize)
    def resized(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        layer = next((given for given in (*args, *kwargs.values()) if isinstance(given, nn.Module)), None)
        if layer is None or not isinstance(weight := layer._parameters.get("weight"), QuantizedWeight):
            return resize(self, *args, **kwargs)
        layer._parameters["weight"] = nn.Parameter(weight.dequantize(), requires_grad=False)
        try:
            result = resize(self, *args, **kwargs)
            floats = result.weight
        finally:
            layer._parameters["weight"] = weight
        if result is not layer:
            result.weight = frozen(_with_rows_of(weight, floats))
        elif floats.shape != weight.shape:
            weight.data = _with_rows_of(weight, floats)  # A tied layer has the same parameter, and follows.
        return result

    return resized


def _with_rows_of(weight: QuantizedWeight, floats: torch.Tensor) -> QuantizedWeight:
    if weight.transposed or floats.shape[1:] != weight.shape[1:]:
        refuse("changing the length of the rows", weight, way_out="resize the float model, and then quantize it")
    stored, floats = as_stored(weight, floats)
    if len(floats) <= len(weight):
        result = joined([part_of(stored, 0, len(floats))])
    else:
        added: Any = quantized_like(stored, floats[len(weight) :]).to(weight.device)
        result = joined([stored, added])
    if stored is weight:
        return result
    q, tail = result.quantized, _memory.split(weight._memory, weight._description)[1]
    return wrap(_memory.copy_to(q, weight.device, q.layout, tail), *weight._settings())


for _name in ("_get_resized_embeddings", "_get_resized_lm_head"):
    setattr(PreTrainedModel, _name, _keeping_quantized(getattr(PreTrainedModel, _name)))
