"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a clamped gate."""

from typing import Any

import numpy as np

from nybble._models.conversion.architectures import common
from nybble._models.conversion.architectures.attention import NativeWindow
from nybble._models.conversion.architectures.base import Architecture
from nybble._models.conversion.architectures.rope import USUAL_RAMP, Rope, Rotation
from nybble._models.conversion.architectures.settings import Count, FixedField, FixedKey, Header, Hyperparameters
from nybble._models.conversion.architectures.tensors import Size, Tensor, weight
from nybble._models.conversion.fields import Fields

_TRUNCATE_KEY = "rope.scaling.yarn_truncate"
_DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class _UntruncatedRotation(Rotation):
    """Sets `truncates` too, which is whether YaRN rounds the ends of its ramp to whole frequencies.

    gpt-oss is published without that rounding. GGUF has a key for it, which llama.cpp writes and does not yet read.
    """

    def section(self, config: Fields) -> Fields:
        is_named = config.get("rope_scaling") or "rope_parameters" in config
        return super().section(config) if is_named else Fields(_DEFAULT_ROPE, config.origin)

    def rope_of(self, config: Fields, rope: Fields, model: Hyperparameters) -> Rope:
        found = super().rope_of(config, Fields({**rope.values, "truncate": True}, rope.origin), model)
        model.truncates = found.scaling != "yarn" or bool(rope.values.get("truncate", True))
        if not model.truncates:
            for key, usual in USUAL_RAMP.items():
                rope.choice(key, usual, because="that is the only value that llama.cpp runs")
            model.notes.append(
                "truncate is false, and the file says so; llama.cpp, as of ggml 1.0, rounds the ends of YaRN's ramp "
                "all the same, as it does for every file of this model"
            )
        return found

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        truncation = {_TRUNCATE_KEY: model.truncates} if model.rope.scaling == "yarn" else {}
        return {**super().to_metadata(model), **truncation}

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        super().from_metadata(header, model)
        model.truncates = model.rope.scaling != "yarn" or header.flag(model.key(_TRUNCATE_KEY), True)

    def to_config(self, model: Hyperparameters) -> dict[str, Any]:
        truncation = {} if model.truncates else {"truncate": False}
        return {"rope_parameters": super().to_config(model)["rope_parameters"] | truncation}


def _experts(name: str, parameter: str, outputs: Size, inputs: Size, half: int | None = None) -> tuple[Tensor, ...]:
    """A stack and its biases. Gate is the even outputs of its parameter, and up the odd ones."""
    rows = None if half is None else lambda m: np.arange(half, 2 * m.expert_width, 2)
    name, parameter = f"ffn_{name}_exps", f"mlp.experts.{parameter}"
    return (
        Tensor(f"{name}.weight", parameter, ("experts", inputs, outputs), stack=True, transposed=True, rows=rows),
        Tensor(f"{name}.bias", f"{parameter}_bias", ("experts", outputs), stack=True, rows=rows),
    )


GPT_OSS = Architecture(
    name="gpt-oss",
    model_type="gpt_oss",
    defaults={
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "sliding_window": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    },
    settings=(
        FixedField("attention_bias", True, because="llama.cpp needs the biases"),
        FixedField("swiglu_alpha", 1.702, because="llama.cpp has no other"),
        FixedField("swiglu_limit", 7.0, because="llama.cpp has no other"),
        *common.DECODER,
        *common.expert_counts("num_experts", "num_local_experts"),
        Count("expert_width", "intermediate_size", "expert_feed_forward_length"),
        _UntruncatedRotation(),
        FixedKey("rope.freq_base_swa", lambda m: m.rope.base),
        NativeWindow(period=2, key_default=128),
    ),
    before=common.TOKENS,
    layer=(
        common.ATTENTION_NORM,
        Tensor("attn_sinks.weight", "self_attn.sinks", ("heads",)),
        *common.attention(bias=True, output_bias=True),
        common.norm("post_attention_norm", "post_attention_layernorm"),
        *weight("ffn_gate_inp", "mlp.router", "experts", "width", bias=True),
        *_experts("gate", "gate_up_proj", lambda m: 2 * m.expert_width, "width", half=0),
        *_experts("up", "gate_up_proj", lambda m: 2 * m.expert_width, "width", half=1),
        *_experts("down", "down_proj", "width", "expert_width"),
    ),
    after=common.FINAL_NORM,
    output="required",
    has_mxfp4=True,
)
