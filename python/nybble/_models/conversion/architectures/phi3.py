"""Phi-3 and Phi-4: Llama with fused projections, LongRoPE, and heads of which only a part may rotate."""

import math
from typing import Any

import numpy as np

from nybble._models.conversion import limits
from nybble._models.conversion.architectures import common, llama
from nybble._models.conversion.architectures.attention import WINDOW_KEY, Attention, WindowInEveryLayer
from nybble._models.conversion.architectures.base import Architecture
from nybble._models.conversion.architectures.rope import Rope, Rotation, rope_base
from nybble._models.conversion.architectures.settings import Count, Header, Hyperparameters
from nybble._models.conversion.architectures.tensors import weight
from nybble._models.conversion.fields import Fields

_DIVISORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
_GAIN_KEY, _WINDOW_KEY = "rope.scaling.attn_factor", "attention.sliding_window"


class _LongRope(Rotation):
    """Sets `divisors` of the frequencies for short and for long sequences, if there are any, and their `gain`."""

    def rope_of(self, config: Fields, rope: Fields, model: Hyperparameters) -> Rope:
        model.divisors, model.gain = {}, 1.0
        # transformers reads the last two as old names for LongRoPE.
        if (
            rope.choice("rope_type" if "rope_type" in rope else "type", "default", "longrope", "su", "yarn")
            != "default"
        ):
            model.divisors = {name: _divisors(rope, name, model.rotated // 2) for name in _DIVISORS}
            factor = max(rope.number("factor", model.original_context / model.short_context), 1)
            usual = math.sqrt(1 + math.log(factor) / math.log(max(model.short_context, 2)))
            model.gain = rope.number("attention_factor", usual)
            if model.divisors["long_factor"] != model.divisors["short_factor"]:
                model.notes.append(
                    f"the model switches its rope scaling when a sequence passes {model.short_context} tokens, and "
                    f"llama.cpp when its context does: give it -c {model.short_context} for shorter ones"
                )
        return Rope(rope_base(rope if "rope_theta" in rope else config, "rope_theta"))

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        return super().to_metadata(model) | ({_GAIN_KEY: np.float32(model.gain)} if model.divisors else {})

    def to_tensors(self, model: Hyperparameters) -> dict[str, tuple[float, ...]]:
        return {_DIVISORS[name]: values for name, values in model.divisors.items()}

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        self.read_rotated(header, model)
        header.choice(model.key("rope.scaling.type"), "none", "linear", "longrope")
        for key in ("rope.scaling.factor", "rope.scale_linear"):
            header.choice(model.key(key), 0, 1)
        model.rope = Rope(rope_base(header, model.key("rope.freq_base")))
        found = {name: header.positive_vector(tensor, model.rotated // 2) for name, tensor in _DIVISORS.items()}
        model.gain = header.number(model.key(_GAIN_KEY), 1.0)
        is_scaled = any(found.values()) or model.gain != 1
        model.divisors = {name: found[name] or (1.0,) * (model.rotated // 2) for name in found if is_scaled}

    def to_config(self, model: Hyperparameters) -> dict[str, Any]:
        parameters = super().to_config(model)["rope_parameters"]
        if model.divisors:
            parameters |= {name: list(values) for name, values in model.divisors.items()}
            factor = max(model.original_context / model.short_context, 1.0)
            parameters |= {"rope_type": "longrope", "factor": factor, "attention_factor": model.gain}
        return {"rope_parameters": parameters}


def _divisors(rope: Fields, name: str, count: int) -> tuple[float, ...]:
    values = rope.typed(name, list, f"{count} numbers, one for each frequency", valid=lambda each: len(each) == count)
    return tuple(Fields({name: value}, rope.origin).number(name) for value in values)


class _Window(WindowInEveryLayer):
    """GGUF has a key for this window, which llama.cpp reads and then does not apply."""

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        return {**super().to_metadata(model), _WINDOW_KEY: np.uint32(model.attention.window or 0)}

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        super().from_metadata(header, model)
        if WINDOW_KEY not in header and not np.array_equal(header.get(key := model.key(_WINDOW_KEY), 0), 0):
            window = header.count(key, most=limits.CONTEXT)
            model.attention = Attention(model.attention.causal, window, (True,) * model.layers)


PHI3 = Architecture(
    name="phi3",
    model_type="phi3",
    defaults={
        **llama.DEFAULTS,
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    settings=(
        common.SILU,
        *common.DECODER,
        common.HEADS_FILL_WIDTH,
        Count(
            "short_context",
            "original_max_position_embeddings",
            "rope.scaling.original_context_length",
            key_default=lambda m: m.context,
            most=limits.CONTEXT,
        ),
        _LongRope(partial=True),
        _Window(),
    ),
    before=common.TOKENS,
    layer=(
        common.ATTENTION_NORM,
        *weight("attn_qkv", "self_attn.qkv_proj", lambda m: m.queries + 2 * m.keys, "width"),
        *weight("attn_output", "self_attn.o_proj", "width", "queries"),
        common.FEED_FORWARD_NORM,
        *weight("ffn_up", "mlp.gate_up_proj", lambda m: 2 * m.feed_forward, "width"),
        *weight("ffn_down", "mlp.down_proj", "width", "feed_forward"),
    ),
    after=common.FINAL_NORM,
)
