"""The text parts of Mistral 3: Mistral Small's, which is a plain Mistral, and Ministral 3."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from nybble._models.conversion.architectures import common, llama, mistral
from nybble._models.conversion.architectures.attention import WindowInEveryLayer
from nybble._models.conversion.architectures.rope import USUAL_RAMP, Rope, Rotation, yarn_attention_factor
from nybble._models.conversion.architectures.settings import FixedKey, Header, Hyperparameters
from nybble._models.conversion.fields import Fields

_GROWTH_FIELD, _GROWTH_KEY = "llama_4_scaling_beta", "attention.temperature_scale"
_DAMPING_KEY = "rope.scaling.yarn_log_multiplier"
_RAMP_KEYS = {field: f"rope.scaling.yarn_{field}" for field in USUAL_RAMP}
"""llama.cpp heeds these for this architecture, and not for the others."""
_USUAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _GROWTH_FIELD: 0.1,
}
_TOWER = {"mistral3": {"tie_word_embeddings": True}}


class _Yarn(Rotation):
    """Also sets the `growth` of the queries with each original context that passes, and YaRN's `ramp` and `damping`.

    llama.cpp divides YaRN's attention factor by another, for which `damping` is the strength.
    """

    def section(self, config: Fields) -> Fields:
        is_given = "rope_parameters" in config or config.get("rope_scaling")
        return super().section(config) if is_given else Fields(_USUAL_ROPE, config.origin)

    def rope_of(self, config: Fields, rope: Fields, model: Hyperparameters) -> Rope:
        rope.choice("type" if "rope_type" not in rope and "type" in rope else "rope_type", "yarn", required=True)
        model.growth = 0.0 if rope.get(_GROWTH_FIELD) == 0 else rope.number(_GROWTH_FIELD)
        model.damping = rope.number("mscale_all_dim") if rope.get("mscale_all_dim") else 0.0
        model.ramp = _ramp(rope, *USUAL_RAMP)
        return super().rope_of(config, Fields({**rope.values, **USUAL_RAMP}, rope.origin), model)

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        gain = model.rope.attention_gain * yarn_attention_factor(model.rope.factor, model.damping)
        keys = replace(model.rope, attention_gain=1.0 if math.isclose(gain, 1) else gain).to_metadata()
        own = {_GROWTH_KEY: np.float32(model.growth), _DAMPING_KEY: np.float32(model.damping)}
        ramp = {_RAMP_KEYS[field]: np.float32(turns) for field, turns in model.ramp.items()}
        return {"rope.dimension_count": np.uint32(model.rotated), **keys, **own, **ramp}

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        header.choice(model.key("rope.scaling.type"), "yarn", required=True)
        super().from_metadata(header, model)
        keys = map(model.key, (_GROWTH_KEY, _DAMPING_KEY))
        numbers = (0.0 if np.array_equal(header.get(key, 0), 0) else header.number(key) for key in keys)
        model.growth, model.damping = numbers
        gain = model.rope.attention_gain / yarn_attention_factor(model.rope.factor, model.damping)
        model.rope = replace(model.rope, attention_gain=gain)
        model.ramp = _ramp(header, *map(model.key, _RAMP_KEYS.values()))

    def to_config(self, model: Hyperparameters) -> dict[str, Any]:
        own = {_GROWTH_FIELD: model.growth, **model.ramp}
        return {"rope_parameters": super().to_config(model)["rope_parameters"] | own}


def _ramp(fields: Fields, fast_key: str, slow_key: str) -> dict[str, float]:
    """How often the frequencies at the two ends of YaRN's blend turn within the original context."""
    fast, slow = map(fields.number, (fast_key, slow_key), USUAL_RAMP.values())
    if fast < slow:
        raise ValueError(f"{fields.origin}: {fast_key} is {fast}; expected at least {slow_key}, which is {slow}")
    return {"beta_fast": fast, "beta_slow": slow}


MISTRAL_SMALL = replace(
    mistral.MISTRAL,
    name="mistral3",
    claims=lambda metadata: f"mistral3.{_GROWTH_KEY}" not in metadata,
    with_tower=_TOWER,
    settings=(
        *mistral.MISTRAL.settings,
        FixedKey(_DAMPING_KEY, 0),
        *(FixedKey(key, USUAL_RAMP[field]) for field, key in _RAMP_KEYS.items()),
    ),
)
MINISTRAL3 = replace(
    MISTRAL_SMALL,
    model_type="ministral3",
    claims=lambda metadata: True,
    defaults={
        **mistral.DEFAULTS,
        "vocab_size": 131072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
    },
    settings=(
        common.SILU,
        *common.DECODER,
        _Yarn(("yarn",)),
        llama.USUAL_SCALE,
        WindowInEveryLayer(),
    ),
)
