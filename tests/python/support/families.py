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


_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True}

FAMILIES = {
    "llama": Family("llama", "llama2"),
    "mistral": Family("mistral", "mistral", {"sliding_window": None}),
    "qwen2": Family("qwen2", "qwen2", {"tie_word_embeddings": True}),
    "qwen3": Family("qwen3", "qwen2", {"head_dim": 64}),
    "qwen3moe": Family("qwen3_moe", "qwen2", _QWEN_EXPERTS),
    "gpt2": Family("gpt2", "gpt-2", {"n_ctx": 256}, tolerance=GELU),
}
