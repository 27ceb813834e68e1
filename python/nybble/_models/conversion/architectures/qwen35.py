"""Qwen3.5: Qwen3-Next's attention with a dense feed-forward layer, and positions that have several axes for images."""

from typing import Any

import numpy as np

from nybble._models.conversion.architectures import common, qwen3next
from nybble._models.conversion.architectures.base import Architecture
from nybble._models.conversion.architectures.rope import Rope, Rotation
from nybble._models.conversion.architectures.settings import Header, Hyperparameters
from nybble._models.conversion.architectures.tensors import Indices, weight
from nybble._models.conversion.fields import Fields

_SECTIONS_KEY = "rope.dimension_sections"


class _SectionedRotation(Rotation):
    """Sets `sections` too: how many frequencies follow time, height and width, which take them in turn.

    All three are the same for text, so any sections give transformers the same result. llama.cpp does not turn a
    frequency that they leave out.
    """

    def rope_of(self, config: Fields, rope: Fields, model: Hyperparameters) -> Rope:
        model.sections = rope.list_of("mrope_section", int, "a list of integers", [11, 11, 10])
        if not _turn_all(model.sections, model):
            model.sections = [len(range(axis, model.rotated // 2, 3)) for axis in range(3)]
        return super().rope_of(config, rope, model)

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        return {**super().to_metadata(model), _SECTIONS_KEY: np.array([*model.sections, 0], np.int32)}

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        super().from_metadata(header, model)
        found = header.get(key := model.key(_SECTIONS_KEY))
        is_four = isinstance(found, np.ndarray) and found.shape == (4,) and found.dtype.kind in "iu"
        if not is_four or found[3] or not _turn_all(found[:3].tolist(), model):
            raise header.invalid(key, "three counts of frequencies that leave none out, and a 0")
        model.sections = found[:3].tolist()

    def to_config(self, model: Hyperparameters) -> dict[str, Any]:
        return {"rope_parameters": super().to_config(model)["rope_parameters"] | {"mrope_section": model.sections}}


def _turn_all(sections: list[int], model: Hyperparameters) -> bool:
    if len(sections) != 3 or min(sections) < 0 or not 0 < sum(sections) <= model.head_size:
        return False
    return all(place < 3 * sections[place % 3] for place in range(min(model.rotated // 2, sum(sections))))


def _tiled(model: Hyperparameters, size: int) -> Indices:
    """Value heads that share a key head are neighbours in transformers. llama.cpp goes round the key heads."""
    return np.arange(model.value_heads * size).reshape(model.key_heads, -1, size).swapaxes(0, 1).ravel()


def _heads(model: Hyperparameters) -> Indices:
    return _tiled(model, 1)


def _values(model: Hyperparameters) -> Indices:
    return _tiled(model, model.state_size)


def _channels(model: Hyperparameters) -> Indices:
    return np.concatenate([np.arange(2 * model.linear_keys), 2 * model.linear_keys + _values(model)])


_PROJECTIONS = (
    *weight("attn_qkv", "linear_attn.in_proj_qkv", "channels", "width", rows=_channels),
    *weight("attn_gate", "linear_attn.in_proj_z", "linear_values", "width", rows=_values),
    *weight("ssm_beta", "linear_attn.in_proj_b", "value_heads", "width", rows=_heads),
    *weight("ssm_alpha", "linear_attn.in_proj_a", "value_heads", "width", rows=_heads),
)
SETTINGS = (*qwen3next.SETTINGS, _SectionedRotation(partial=True))
ATTENTION = qwen3next.attention(_PROJECTIONS, {"heads": _heads, "values": _values, "channels": _channels})

QWEN35 = Architecture(
    name="qwen35",
    model_type="qwen3_5_text",
    with_tower={"qwen3_5": {}},
    defaults={
        **qwen3next.DEFAULTS,
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_key_value_heads": 4,
    },
    settings=(*common.DECODER, *SETTINGS),
    before=common.TOKENS,
    layer=(*ATTENTION, *common.gated_mlp()),
    after=qwen3next.FINAL_NORM,
)
