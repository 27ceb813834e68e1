"""A tiny model of each family. Its row here gives it all the tests of test_families.py and test_config_fields.py."""

from dataclasses import dataclass, field

GELU = 2e-3
"""The tolerance for a model with GELU, which ggml looks up in a table of f16."""


@dataclass(frozen=True)
class Family:
    model_type: str
    tokenizer: str
    """One of the styles of `tiny_models.save_tokenizer`."""
    config: dict = field(default_factory=dict)
    """What it changes in the sizes that `tiny_models.save_model` gives every model."""
    small: dict = field(default_factory=dict)
    """What it changes in those of `tiny_models.save_small_model`."""
    lacks: tuple = ()
    """The fields among those sizes that its config does not have."""
    tower: dict = field(default_factory=dict)
    """The outer config, if the model has a vision tower."""
    swept: bool = True
    """Whether each field of its config is changed in turn. One row of each table should be."""
    tolerance: float = 1e-4
    """The relative error of llama.cpp's logits."""
    converter_options: tuple = ()
    only_theirs: tuple = ()
    """The keys, less the architecture's name, and the tensors that llama.cpp's converter writes and nybble does not."""
    joined: dict = field(default_factory=dict)
    """The matrices that it makes by joining the rows of these of ours."""


_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True}
_GROUPED_EXPERTS = {
    **{"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
    **{"n_shared_experts": 2, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5},
}
_YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 64}
_DEEPSEEK = {
    **_GROUPED_EXPERTS,
    **{"q_lora_rank": 96, "kv_lora_rank": 64, "qk_rope_head_dim": 8, "qk_nope_head_dim": 32, "v_head_dim": 16},
    **{"num_key_value_heads": 8, "rms_norm_eps": 1e-6, "scoring_func": "sigmoid"},
    "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
}
_LINEAR_ATTENTION = {
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 8, "linear_key_head_dim": 32, "linear_value_head_dim": 32},
    **{"head_dim": 64, "rms_norm_eps": 1e-6, "layer_types": ["linear_attention", "full_attention"]},
    "full_attention_interval": 2,
}
_SMALL_LINEAR = {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 32}
_SHARED_EXPERT = {**_LINEAR_ATTENTION, **_QWEN_EXPERTS, "shared_expert_intermediate_size": 64}
_QWEN35_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "num_position_embeddings": 4}
_NO_MTP = ("--no-mtp",)

FAMILIES = {
    "llama": Family("llama", "llama2"),
    "mistral": Family("mistral", "mistral", {"sliding_window": None}),
    "qwen2": Family("qwen2", "qwen2", {"tie_word_embeddings": True}),
    "qwen3": Family("qwen3", "qwen2", {"head_dim": 64}),
    "qwen3moe": Family("qwen3_moe", "qwen2", _QWEN_EXPERTS),
    "qwen3next": Family(
        "qwen3_next", "qwen2", _SHARED_EXPERT, _SMALL_LINEAR | {"moe_intermediate_size": 32}, converter_options=_NO_MTP
    ),
    "qwen35": Family(
        "qwen3_5_text",
        "qwen35",
        _LINEAR_ATTENTION,
        _SMALL_LINEAR,
        converter_options=_NO_MTP,
        joined={"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")},
    ),
    "qwen35moe": Family(
        "qwen3_5_moe_text", "qwen35", _SHARED_EXPERT, _SMALL_LINEAR, ("intermediate_size",), converter_options=_NO_MTP
    ),
    "qwen35moe-vision": Family(
        "qwen3_5_moe_text",
        "qwen35",
        _SHARED_EXPERT,
        _SMALL_LINEAR,
        ("intermediate_size",),
        tower={"model_type": "qwen3_5_moe", "vision_config": _QWEN35_VISION, "tie_word_embeddings": True},
        swept=False,
        converter_options=_NO_MTP,
    ),
    "deepseek2": Family(
        "deepseek_v3", "deepseek-v3", _DEEPSEEK, {"num_key_value_heads": 4, "moe_intermediate_size": 32}, ("head_dim",)
    ),
    "glm4": Family("glm4", "glm4", {"head_dim": 32}),
    "glm4moe": Family(
        "glm4_moe", "glm4", {**_GROUPED_EXPERTS, "attention_bias": True, "use_qk_norm": True}, converter_options=_NO_MTP
    ),
    # llama.cpp takes no notice of a truncate that is false, as the published model's is. test_gpt_oss.py has that.
    "gpt-oss": Family(
        "gpt_oss",
        "gpt-oss",
        {
            **{"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 96, "sliding_window": 12},
            "rope_parameters": _YARN | {"truncate": True},
        },
    ),
    "gpt2": Family("gpt2", "gpt-2", {"n_ctx": 256}, tolerance=GELU),
}
