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
_SMALL_LINEAR = {"linear_num_value_heads": 4, "head_dim": 32}
_SHARED_EXPERT = {**_LINEAR_ATTENTION, **_QWEN_EXPERTS, "shared_expert_intermediate_size": 64}
_QWEN35_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "num_position_embeddings": 4}
_NO_MTP = ("--no-mtp",)
# llama.cpp b9222 leaves out the epsilon with which transformers normalizes linear attention's queries and keys.
_LINEAR = {"converter_options": _NO_MTP, "tolerance": 1e-3}
_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 20, "final_logit_softcapping": 4.0}
_SMALL_GEMMA = {"query_pre_attn_scalar": 8, "sliding_window": 6, "num_hidden_layers": 2}
_SMALL_GEMMA3 = {**_SMALL_GEMMA, "sliding_window_pattern": 2}
_GEMMA3 = {
    **_GEMMA,
    "hidden_size": 64,
    "num_hidden_layers": 7,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 3e4, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
_LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + index / 8 for index in range(12)],
    "long_factor": [1.0 + index for index in range(12)],
}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4, "logits_scaling": 2.0}
_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_IMAGES = {"image_token_index": 639, "vision_config": {**_TOWER, "image_size": 16, "patch_size": 4}}

FAMILIES = {
    "llama": Family("llama", "llama2"),
    "mistral": Family("mistral", "mistral", {"sliding_window": None}),
    "qwen2": Family("qwen2", "qwen2", {"tie_word_embeddings": True}),
    "qwen3": Family("qwen3", "qwen2", {"head_dim": 64}),
    "qwen3moe": Family("qwen3_moe", "qwen2", _QWEN_EXPERTS),
    "qwen3next": Family(
        "qwen3_next", "qwen2", _SHARED_EXPERT, _SMALL_LINEAR | {"moe_intermediate_size": 32}, **_LINEAR
    ),
    "qwen35": Family(
        "qwen3_5_text",
        "qwen35",
        _LINEAR_ATTENTION,
        _SMALL_LINEAR,
        joined={"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")},
        **_LINEAR,
    ),
    "qwen35moe": Family("qwen3_5_moe_text", "qwen35", _SHARED_EXPERT, _SMALL_LINEAR, ("intermediate_size",), **_LINEAR),
    "qwen35moe-vision": Family(
        "qwen3_5_moe_text",
        "qwen35",
        _SHARED_EXPERT,
        _SMALL_LINEAR,
        ("intermediate_size",),
        tower={"model_type": "qwen3_5_moe", "vision_config": _QWEN35_VISION, "tie_word_embeddings": True},
        swept=False,
        **_LINEAR,
    ),
    "deepseek2": Family(
        "deepseek_v3", "deepseek-v3", _DEEPSEEK, {"num_key_value_heads": 4, "moe_intermediate_size": 32}, ("head_dim",)
    ),
    "glm4": Family("glm4", "glm4", {"head_dim": 32}),
    "glm4moe": Family(
        "glm4_moe", "glm4", {**_GROUPED_EXPERTS, "attention_bias": True, "use_qk_norm": True}, converter_options=_NO_MTP
    ),
    # llama.cpp takes no notice of a truncate that is false, as it is by default. The tolerance leaves room for that.
    "gpt-oss": Family(
        "gpt_oss",
        "gpt-oss",
        {
            **{"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 96, "sliding_window": 12},
            "rope_parameters": _YARN | {"truncate": True},
        },
        tolerance=3e-4,
    ),
    "gpt2": Family("gpt2", "gpt-2", {"n_ctx": 256}, tolerance=GELU),
    "gemma2": Family("gemma2", "gemma", {**_GEMMA, "attn_logit_softcapping": 2.0}, _SMALL_GEMMA, tolerance=GELU),
    "gemma3": Family("gemma3_text", "gemma", _GEMMA3, _SMALL_GEMMA3, tolerance=GELU),
    "gemma3-vision": Family(
        "gemma3_text",
        "gemma",
        {**_GEMMA3, "final_logit_softcapping": None},
        _SMALL_GEMMA3,
        tower={"model_type": "gemma3", "mm_tokens_per_image": 4, **_IMAGES},
        swept=False,
        tolerance=GELU,
    ),
    "phi3": Family(
        "phi3", "phi-3", {"original_max_position_embeddings": 256}, {"original_max_position_embeddings": 16}
    ),
    "phi4-mini": Family(
        "phi3",
        "phi-4-mini",
        {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 48, "tie_word_embeddings": True},
        swept=False,
    ),
    "mixtral": Family("mixtral", "mistral", {"num_local_experts": 6, "intermediate_size": 96}),
    "mistral3-vision": Family(
        "mistral",
        "tekken",
        {"sliding_window": None},
        tower={"model_type": "mistral3", "tie_word_embeddings": False, **_IMAGES},
        swept=False,
    ),
    "ministral3": Family("ministral3", "tekken", {"head_dim": 16, "rope_parameters": _MINISTRAL_ROPE}),
    "granite": Family("granite", "smollm", {**_GRANITE, "attention_bias": True, "tie_word_embeddings": True}),
    "smollm3": Family(
        "smollm3",
        "llama-bpe",
        {"hidden_size": 64, "num_hidden_layers": 5},
        {"num_hidden_layers": 4},
        only_theirs=("attention.rope_pattern",),  # llama.cpp does not read it for this architecture.
    ),
    "olmo2": Family("olmo2", "smaug-bpe"),
    "bert": Family(
        "bert",
        "bert",
        {"layer_norm_eps": 1e-3},
        lacks=("num_key_value_heads", "head_dim", "rms_norm_eps"),
        tolerance=GELU,
    ),
}
