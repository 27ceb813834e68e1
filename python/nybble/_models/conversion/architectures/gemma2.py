"""Gemma 2: a norm before and after each part of a layer, a window in every other layer, and capped logits."""

from typing import Any

from nybble._models.conversion.architectures import common
from nybble._models.conversion.architectures.attention import NativeWindow
from nybble._models.conversion.architectures.base import Architecture
from nybble._models.conversion.architectures.rope import Rotation
from nybble._models.conversion.architectures.settings import FixedField, FixedKey, Hyperparameters, Number, Row
from nybble._models.conversion.architectures.tensors import PLUS_ONE, Tensor

DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
FINAL_NORM = (common.norm("output_norm", "model.norm", values=PLUS_ONE),)


def settings(layers_of_27b: int) -> tuple[Row, ...]:
    """llama.cpp has no key for the scale of attention. It knows the one model that differs by its number of layers."""

    def scalar(model: Hyperparameters) -> Any:
        return model.width // model.heads if model.layers == layers_of_27b else model.head_size

    return (
        FixedField("hidden_activation", *dict.fromkeys(("gelu_pytorch_tanh", *common.TANH_GELUS))),
        FixedField("use_bidirectional_attention", False),
        common.NO_ATTENTION_BIAS,
        *common.DECODER,
        FixedField("query_pre_attn_scalar", scalar, because="llama.cpp derives it from head_dim and the other sizes"),
    )


def layer(head_norms: tuple[Tensor, ...] = ()) -> tuple[Tensor, ...]:
    return (
        common.norm("attn_norm", "input_layernorm", values=PLUS_ONE),
        *common.attention(norms=head_norms),
        common.norm("post_attention_norm", "post_attention_layernorm", values=PLUS_ONE),
        common.norm("ffn_norm", "pre_feedforward_layernorm", values=PLUS_ONE),
        *common.gated_mlp(),
        common.norm("post_ffw_norm", "post_feedforward_layernorm", values=PLUS_ONE),
    )


GEMMA2 = Architecture(
    name="gemma2",
    model_type="gemma2",
    defaults=DEFAULTS | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    settings=(
        *settings(layers_of_27b=46),
        Rotation(),
        FixedKey("rope.freq_base_swa", lambda m: m.rope.base),
        NativeWindow(period=2, key_default=4096),
        Number("attention_cap", "attn_logit_softcapping", "attn_logit_softcapping", key_default=50.0),
        Number("logit_cap", "final_logit_softcapping", "final_logit_softcapping", key_default=30.0),
    ),
    output="tied",
    before=common.TOKENS,
    layer=layer(),
    after=FINAL_NORM,
)
