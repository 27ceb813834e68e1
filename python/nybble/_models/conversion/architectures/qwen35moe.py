"""Qwen3.5 with Qwen3-Next's experts in place of each feed-forward layer."""

from nybble._models.conversion.architectures import common, qwen3next, qwen35
from nybble._models.conversion.architectures.base import Architecture
from nybble._models.conversion.architectures.settings import Count

QWEN35MOE = Architecture(
    name="qwen35moe",
    model_type="qwen3_5_moe_text",
    with_tower={"qwen3_5_moe": {}},
    defaults={
        **qwen3next.EXPERT_DEFAULTS,
        "vocab_size": 248320,
        "num_hidden_layers": 40,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    },
    settings=(
        *(row for row in common.DECODER if row is not common.FEED_FORWARD),
        *qwen35.SETTINGS,
        *common.expert_counts("num_experts"),
        Count("expert_width", "moe_intermediate_size", "expert_feed_forward_length"),
        qwen3next.SHARED_WIDTH,
    ),
    before=common.TOKENS,
    layer=(*qwen35.ATTENTION, *qwen3next.EXPERTS),
    after=qwen3next.FINAL_NORM,
)
