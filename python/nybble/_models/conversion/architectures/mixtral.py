"""Mixtral: Mistral with a mixture of experts in place of each feed-forward layer. Its files call themselves llama."""

import numpy as np

from nybble._models.conversion.architectures import common, llama, mistral
from nybble._models.conversion.architectures.attention import WindowInEveryLayer
from nybble._models.conversion.architectures.base import Architecture

MIXTRAL = Architecture(
    name="llama",
    model_type="mixtral",
    claims=lambda metadata: not np.array_equal(metadata.get("llama.expert_count", 0), 0),
    defaults={
        **mistral.DEFAULTS,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    settings=(*llama.SETTINGS, WindowInEveryLayer(), *common.expert_counts("num_experts", "num_local_experts")),
    renames={r"\.block_sparse_moe\.": ".mlp."},
    before=common.TOKENS,
    layer=(
        common.ATTENTION_NORM,
        *common.attention(interleaved=True),
        common.FEED_FORWARD_NORM,
        *common.routed_experts("feed_forward", ("w1", "w3", "w2")),
    ),
    after=common.FINAL_NORM,
)
