"""Qwen 3 with a mixture of experts in place of each feed-forward layer."""

from nybble._models.conversion.architectures import common, qwen2, qwen3
from nybble._models.conversion.architectures.attention import WindowInEveryLayer
from nybble._models.conversion.architectures.base import Architecture
from nybble._models.conversion.architectures.settings import Count, FixedField, Hyperparameters, Row
from nybble._models.conversion.fields import Fields


class _ExpertsInEveryLayer(Row):
    def from_config(self, config: Fields, model: Hyperparameters) -> None:
        reason = f"a {model.architecture} GGUF file has experts in every layer"
        config.choice("decoder_sparse_step", 1, because=reason)
        dense = config.get("mlp_only_layers", [])
        if not isinstance(dense, list) or any(layer in range(model.layers) for layer in dense):
            raise config.invalid("mlp_only_layers", f"[], because {reason}")


EXPERTS = (
    _ExpertsInEveryLayer(),
    FixedField("norm_topk_prob", True, required=True, because="llama.cpp always normalizes the experts' weights"),
    # Published checkpoints have the second name, and transformers 5 saves the first.
    *common.expert_counts("num_local_experts", "num_experts"),
    Count(
        "expert_width",
        "moe_intermediate_size",
        "expert_feed_forward_length",
        key_default=lambda m: m.feed_forward // m.experts_used,
    ),
)

QWEN3MOE = Architecture(
    name="qwen3moe",
    model_type="qwen3_moe",
    defaults={
        **qwen2.DEFAULTS,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 768,
        "num_experts_per_tok": 8,
        "num_experts": 128,
    },
    settings=(*qwen3.SETTINGS, WindowInEveryLayer(switch="use_sliding_window"), *EXPERTS),
    before=common.TOKENS,
    layer=(*qwen3.ATTENTION, common.FEED_FORWARD_NORM, *common.routed_experts("expert_width")),
    after=common.FINAL_NORM,
)
