"""GLM-4: norms before and after each branch, a rotation of part of each head, and gate and up as one matrix."""

from nybble._models.conversion.architectures import common
from nybble._models.conversion.architectures.attention import NoWindow
from nybble._models.conversion.architectures.base import Architecture
from nybble._models.conversion.architectures.drafting import DraftLayers
from nybble._models.conversion.architectures.rope import Rotation
from nybble._models.conversion.architectures.settings import FixedKey, Presence
from nybble._models.conversion.architectures.tensors import weight

DEFAULTS = {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "max_position_embeddings": 131072,
    "partial_rotary_factor": 0.5,
}
SETTINGS = (
    common.SILU,
    *common.DECODER,
    DraftLayers(),
    Rotation(partial=True),
    FixedKey("rope.dimension_sections", None),  # The text part of GLM-4V has these, and rotates other pairs.
    NoWindow(),
    Presence("attention_bias", "attention_bias", "blk.0.attn_q.bias", default=False),
)

GLM4 = Architecture(
    name="glm4",
    model_type="glm4",
    defaults={
        **DEFAULTS,
        "intermediate_size": 13696,
        "num_hidden_layers": 40,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rms_norm_eps": 1.5625e-07,
        "attention_bias": True,
    },
    settings=SETTINGS,
    before=common.TOKENS,
    layer=(
        common.ATTENTION_NORM,
        *common.attention(bias="attention_bias"),
        common.norm("post_attention_norm", "post_self_attn_layernorm"),
        common.FEED_FORWARD_NORM,
        *weight("ffn_up", "mlp.gate_up_proj", lambda m: 2 * m.feed_forward, "width"),
        *weight("ffn_down", "mlp.down_proj", "width", "feed_forward"),
        common.norm("post_ffw_norm", "post_mlp_layernorm"),
    ),
    after=common.FINAL_NORM,
)
