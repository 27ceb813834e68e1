"""Qwen3-Next: most layers have linear attention (Gated DeltaNet), and every layer has experts and a shared one.

Linear attention keeps a state for each value head, and several of those share a key head. The other layers have Qwen
3's attention, with a gate on its output that is computed along with the queries.
"""

from typing import Any

import numpy as np

from nybble._models.conversion import limits
from nybble._models.conversion.architectures import common, qwen3moe
from nybble._models.conversion.architectures.attention import FULL, Attention, NoWindow, periodic
from nybble._models.conversion.architectures.base import Architecture
from nybble._models.conversion.architectures.drafting import DraftLayers
from nybble._models.conversion.architectures.rope import Rotation
from nybble._models.conversion.architectures.settings import (
    Check,
    Count,
    Derived,
    FixedField,
    FixedKey,
    Formula,
    Header,
    Hyperparameters,
    Setting,
)
from nybble._models.conversion.architectures.tensors import PLUS_ONE, Indices, Tensor, ValueMap, only_if, weight
from nybble._models.conversion.fields import Fields

_LINEAR = "linear_attention"
_INTERVAL, _LISTED_KEY = "full_attention_interval", "attention.recurrent_layers"
_USUAL_INTERVAL = 4
_DECAY = ValueMap(lambda values: -np.exp(values), lambda values: np.log(-values))


class _IgnoredWindow(NoWindow):
    """The model always lists its layers' types, and so transformers' cache takes no notice of a `sliding_window`."""

    def attention_of(self, config: Fields, layers: int) -> Attention:
        return Attention.with_window(config, None, ())


class _LinearLayers(Setting):
    """For each layer, whether it has linear attention. A list wins over an interval, in a config and in a file."""

    def from_config(self, config: Fields, model: Hyperparameters) -> None:
        if "layer_types" not in config:
            model.linear = periodic(config.count(_INTERVAL, _USUAL_INTERVAL), model.layers)
        elif len(types := config.strings("layer_types")) == model.layers and set(types) <= {_LINEAR, FULL}:
            model.linear = tuple(each == _LINEAR for each in types)
        else:
            raise config.invalid("layer_types", f"{_LINEAR!r} or {FULL!r} for each of the {model.layers} layers")
        if len(set(model.linear)) == 1:
            raise ValueError(
                f"{config.origin}: by num_hidden_layers, and layer_types or {_INTERVAL}, all layers have one kind of "
                "attention; llama.cpp needs some of each kind"
            )
        if model.linear != periodic(model.linear.index(False) + 1, model.layers):
            model.notes.append("layer_types is not periodic, which llama.cpp follows as of ggml 1.0; b9222 refuses it")

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        return {_LISTED_KEY: np.array(model.linear), _INTERVAL: np.uint32(model.linear.index(False) + 1)}

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        total = header.count(model.key("block_count"))  # The list has the draft layers too.
        if (listed := header.get(key := model.key(_LISTED_KEY))) is None:
            model.linear = periodic(header.count(model.key(_INTERVAL), _USUAL_INTERVAL), model.layers)
        elif isinstance(listed, np.ndarray) and listed.shape == (total,):
            model.linear = tuple(listed[: model.layers].astype(bool).tolist())
        else:
            raise header.invalid(key, f"a boolean for each of the {total} layers")

    def to_config(self, model: Hyperparameters) -> dict[str, Any]:
        return {"layer_types": [_LINEAR if each else FULL for each in model.linear]}


DEFAULTS = {
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
EXPERT_DEFAULTS = {
    **DEFAULTS,
    "hidden_size": 2048,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
SETTINGS = (
    common.SILU,
    common.NO_ATTENTION_BIAS,
    DraftLayers(),
    _IgnoredWindow(),
    _LinearLayers("linear", ("layer_types", _INTERVAL), _LISTED_KEY),
    common.InnerEpsilon("normalizing the queries and keys of linear attention"),
    Count("kernel", "linear_conv_kernel_dim", "ssm.conv_kernel", most=limits.HEAD_SIZE),
    Count("state_size", "linear_key_head_dim", "ssm.state_size", most=limits.HEAD_SIZE),
    Count("key_heads", "linear_num_key_heads", "ssm.group_count", most=limits.HEADS),
    Count("value_heads", "linear_num_value_heads", "ssm.time_step_rank", most=limits.HEADS),
    Check(
        "value_heads",
        lambda m: m.value_heads % m.key_heads == 0,
        lambda m: f"a multiple of the {m.key_heads} key heads (linear_num_key_heads)",
    ),
    FixedField(
        "linear_value_head_dim",
        lambda m: m.state_size,
        required=True,
        because="llama.cpp has one size for it and linear_key_head_dim",
    ),
    Derived("linear_keys", lambda m: m.key_heads * m.state_size),
    Derived("linear_values", lambda m: m.value_heads * m.state_size),
    Derived("channels", lambda m: 2 * m.linear_keys + m.linear_values),
    FixedKey("ssm.inner_size", lambda m: m.linear_values, written=np.uint32),
)
"""These follow the sizes that every decoder has."""
SHARED_WIDTH = Count("shared_width", "shared_expert_intermediate_size", "expert_shared_feed_forward_length")


def attention(projections: tuple[Tensor, ...], order: dict[str, Formula]) -> tuple[Tensor, ...]:
    """A layer's attention of either kind, with the norms around it.

    `projections` are those of linear attention's input. `order` may have the file's order of the value `heads`, of the
    `values` and of the convolution's `channels`.
    """
    heads, values, channels = (order.get(each) for each in ("heads", "values", "channels"))
    _, *keys_and_output = common.attention(norms=common.head_norms(values=PLUS_ONE))
    convolution = "ssm_conv1d.weight", "linear_attn.conv1d.weight", ("channels", 1, "kernel")
    return (
        common.norm("attn_norm", "input_layernorm", values=PLUS_ONE),
        *only_if(
            lambda m, layer: m.linear[layer],
            *projections,
            Tensor(*convolution, rows=channels, reshaped=("channels", "kernel")),
            Tensor("ssm_dt.bias", "linear_attn.dt_bias", ("value_heads",), rows=heads),
            Tensor("ssm_a", "linear_attn.A_log", ("value_heads",), rows=heads, values=_DECAY),
            common.norm("ssm_norm", "linear_attn.norm", "state_size"),
            *weight("ssm_out", "linear_attn.out_proj", "width", "linear_values", columns=values),
        ),
        *only_if(
            lambda m, layer: not m.linear[layer],
            *weight("attn_q", "self_attn.q_proj", lambda m: 2 * m.queries, "width"),
            *keys_and_output,
        ),
        common.norm("post_attention_norm", "post_attention_layernorm", values=PLUS_ONE),
    )


EXPERTS = (
    *common.routed_experts("expert_width"),
    *weight("ffn_gate_inp_shexp", "mlp.shared_expert_gate", 1, "width"),
    *common.gated_mlp("mlp.shared_expert", "shared_width", suffix="_shexp"),
)
FINAL_NORM = (common.norm("output_norm", "model.norm", values=PLUS_ONE),)


def _by_kind(model: Hyperparameters) -> Indices:
    """Sorts by kind the rows of a parameter that has a query, a key, values and gates for each key head in turn."""
    size, values = model.state_size, model.linear_values // model.key_heads
    rows = np.arange(model.channels + model.linear_values).reshape(model.key_heads, -1)
    return np.concatenate([kind.ravel() for kind in np.split(rows, [size, 2 * size, 2 * size + values], axis=1)])


def _projection(name: str, rows: Formula) -> tuple[Tensor, ...]:
    return weight(name, "linear_attn.in_proj_qkvz", lambda m: m.channels + m.linear_values, "width", rows=rows)


_PROJECTIONS = (
    *_projection("attn_qkv", lambda m: _by_kind(m)[: m.channels]),
    *_projection("attn_gate", lambda m: _by_kind(m)[m.channels :]),
    *weight("ssm_ba", "linear_attn.in_proj_ba", lambda m: 2 * m.value_heads, "width"),
)

QWEN3NEXT = Architecture(
    name="qwen3next",
    model_type="qwen3_next",
    defaults={
        **EXPERT_DEFAULTS,
        "vocab_size": 151936,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
    },
    settings=(*common.DECODER, *SETTINGS, Rotation(partial=True), *qwen3moe.EXPERTS, SHARED_WIDTH),
    before=common.TOKENS,
    layer=(*attention(_PROJECTIONS, {}), *EXPERTS),
    after=FINAL_NORM,
)
