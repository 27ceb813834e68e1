"""OLMo 2: Llama with its norms after each part of a layer, and with norms over all of Q and of K."""

from nybble._models.conversion.architectures import common, llama
from nybble._models.conversion.architectures.attention import NoWindow
from nybble._models.conversion.architectures.base import Architecture
from nybble._models.conversion.architectures.rope import Rotation
from nybble._models.conversion.architectures.settings import FixedKey

_NORMS = (
    common.norm("attn_q_norm", "self_attn.q_norm", "queries"),
    common.norm("attn_k_norm", "self_attn.k_norm", "keys"),
)

OLMO2 = Architecture(
    name="olmo2",
    model_type="olmo2",
    defaults=llama.DEFAULTS | {"vocab_size": 50304, "rms_norm_eps": 1e-5},
    settings=(
        common.SILU,
        common.NO_ATTENTION_BIAS,
        *common.DECODER,
        common.HEADS_FILL_WIDTH,
        Rotation(),
        NoWindow(),
        FixedKey("attention.sliding_window", 0),  # The files of OLMo 3 have this name too, and a window.
    ),
    output="required",
    before=common.TOKENS,
    layer=(
        *common.attention(norms=_NORMS),
        common.norm("post_attention_norm", "post_attention_layernorm"),
        *common.gated_mlp(),
        common.norm("post_ffw_norm", "post_feedforward_layernorm"),
    ),
    after=common.FINAL_NORM,
)
