"""Qwen 3: Llama with a norm on each head of Q and K."""

from nybble._models.conversion.architectures import common, qwen2
from nybble._models.conversion.architectures.base import Architecture
from nybble._models.conversion.architectures.rope import Rotation

SETTINGS = (common.SILU, common.NO_ATTENTION_BIAS, *common.DECODER, Rotation())
ATTENTION = (common.ATTENTION_NORM, *common.attention(norms=common.head_norms()))

QWEN3 = Architecture(
    name="qwen3",
    model_type="qwen3",
    defaults=qwen2.DEFAULTS | {"head_dim": 128},
    settings=(*SETTINGS, qwen2.QwenWindow()),
    before=common.TOKENS,
    layer=(*ATTENTION, common.FEED_FORWARD_NORM, *common.gated_mlp()),
    after=common.FINAL_NORM,
)
