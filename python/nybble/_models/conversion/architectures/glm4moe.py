"""GLM-4.5 and later: GLM-4's attention with DeepSeek-V3's experts, and only the usual norms."""

from nybble._models.conversion.architectures import common, glm4, shared_experts
from nybble._models.conversion.architectures.base import Architecture
from nybble._models.conversion.architectures.settings import Presence
from nybble._models.conversion.architectures.tensors import only_if

GLM4MOE = Architecture(
    name="glm4moe",
    model_type="glm4_moe",
    defaults={
        **glm4.DEFAULTS,
        "intermediate_size": 10944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "first_k_dense_replace": 1,
        "n_routed_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
        "n_shared_experts": 1,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
        "n_group": 1,
        "topk_group": 1,
    },
    settings=(
        *glm4.SETTINGS,
        Presence("head_norms", "use_qk_norm", "blk.0.attn_q_norm.weight", default=False),
        *shared_experts.settings(sigmoid_is_default=True),
    ),
    before=common.TOKENS,
    layer=(
        common.ATTENTION_NORM,
        *common.attention(bias="attention_bias", norms=only_if("head_norms", *common.head_norms())),
        common.norm("post_attention_norm", "post_attention_layernorm"),
        *shared_experts.FEED_FORWARD,
    ),
    after=common.FINAL_NORM,
)
