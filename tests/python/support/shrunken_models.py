"""A tiny random model of any of transformers' architectures for text, made by shrinking its default config."""

import re

from tiny_models import torch, transformers

VOCABULARY = 160
_TASKS = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SEQUENCE_CLASSIFICATION")
_MOST_WEIGHTS = 6_000_000

# A field of a config takes the value of the first pattern that matches its name, unless it is smaller already.
_SIZES = {
    r".*vocab(ulary)?_size.*|n_words": VOCABULARY,
    r"rotary_dim": 16,
    r"qk_head_dim": 64,
    r".*head_?(dim|size)|d_kv|(mamba_)?d_head|kv_channels|dim_head": 32,
    r"mamba_n_heads": 4,
    r".*(heads?|head_kv)": 2,
    r".*(n_groups?|num_expert_group|topk_group|first_k_dense_replace|num_dense_layers)": 1,
    r".*(experts_per_tok(en)?|top_?k|moe_k|selected_experts)": 2,
    r".*experts|.*expert_num": 4,
    r".*(hidden_size|d_model|n_embd|embed(ding)?_(dim|size)|emb_dim|d_embed)|dim": 64,
    r"lru_width|intra_bottleneck_size|d_latents": 64,
    r".*(intermediate|ffn|_ff|inner|mlp|feed_forward).*(size|dim)(_mlp)?|d_ff|dff|[nd]_inner|hidden_dim": 96,
    r".*_rank": 32,
    r".*(state_size|d_state)|(mamba_)?chunk_size": 16,
    r".*(max_position_embeddings|n_positions|max_seq_len|max_(source|target)_positions)": 128,
}
_DEPTH = re.compile(r"(.*_)?(num_hidden_layers|num_layers|n_layers?|(en|de)coder_layers|num_blocks)|depth")

# What the rules above get wrong. A dict for a part's config is laid over that part's fields.
_HEAD = {"head_dim": 32}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 4}
_THREE_LAYERS = ["sliding_attention", "full_attention", "sliding_attention"]
_DOTS3 = {"per_layer_config": {2: {"head_dim": 64}}}
_QWEN4 = {**_INDEXER, "indexer_compress_ratio": 2}
_CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {
        "encoder_hash_byte_group_vocab": 64,
        "use_cache": False,
        "encoder_config": {"hidden_size_global": 64},
        "decoder_config": {"hidden_size_global": 64},
    },
    "cohere_compass_text": {"rope_parameters": {"full_attention": None}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1, "layer_types": _THREE_LAYERS},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "dots3_note": _DOTS3,
    "dots3_note_text": _DOTS3,
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": 32},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_layers_per_stack": None},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": [2], "kv_source_layers": [0, 1, 2], "index_num_heads": 1},
    "layoutlmv3": {"coordinate_size": 8, "shape_size": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lilt": {"hidden_size": 96},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "ministral": _HEAD,
    "mistral4": {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "qk_head_dim": 32},
    "mobilebert": {"embedding_size": 32},
    "musicgen": {"num_codebooks": 1},
    "musicgen_melody": {"num_codebooks": 1},
    "nemo_speechlm": {"text_config": {"layers_block_type": ["linear_attention", "moe", "full_attention"]}},
    "nemotron": {"num_key_value_heads": 2},
    "perceiver": {"num_self_attends_per_block": 1, "num_latents": 8},
    "qwen4_exp": _QWEN4,
    "qwen4_exp_text": _QWEN4,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["hybrid", "linear_attention", "hybrid"], "attention_hidden_size": 128},
    "zamba2": {"hybrid_layer_ids": [2], "mamba_headdim": 64, "attention_hidden_size": 128, "attention_head_dim": 64},
}


def text_architectures():
    """The class of model for each `model_type` that has a head for one of the tasks, the first of which it takes."""
    names = {}
    for task in reversed(_TASKS):
        names |= getattr(transformers.models.auto.modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
    return dict(sorted(names.items()))


def shrunken_model(kind):
    """Raises whatever transformers does if the config is no good, and ValueError if the model would be large."""
    model_class = getattr(transformers, text_architectures()[kind])
    config_class = model_class.config_class
    changes = _CHANGES.get(kind, {})
    config = config_class(**_laid_over(_shrunken(config_class().to_dict()), changes))
    with torch.device("meta"):
        sizes = {name: tensor.numel() for name, tensor in model_class(config).state_dict().items()}
    if sum(sizes.values()) > _MOST_WEIGHTS:
        raise ValueError(f"it has {sum(sizes.values())} weights, the most in {max(sizes, key=sizes.get)}")
    torch.manual_seed(0)
    model = model_class(config).float().eval().requires_grad_(False)
    # Some architectures start with matrices of zeros, or so small that a wrong product would not show.
    for weight in model.parameters():
        if weight.ndim > 1 and weight.is_floating_point() and min(weight.shape[-2:]) > 4:
            weight.normal_(0, 0.04)
    return model


def _laid_over(fields, changes):
    nested = {name for name, value in changes.items() if isinstance(value, dict) and isinstance(fields.get(name), dict)}
    return fields | changes | {name: _laid_over(fields[name], changes[name]) for name in nested}


def _shrunken(fields):
    depth = next((value for name, value in fields.items() if _DEPTH.fullmatch(str(name)) and type(value) is int), 0)
    by_layer = {name: value for name, value in fields.items() if isinstance(value, list) and len(value) == depth > 2}
    # Two layers stay, and the first of each other kind.
    kinds = list(zip(*(value for value in by_layer.values() if isinstance(value[0], str)), strict=True))
    layers = sorted({0, 1, *map(kinds.index, kinds)})
    result = {name: _field(str(name), value, len(layers)) for name, value in fields.items()}
    if own := fields.get("per_layer_config"):
        own = {int(layer): changes for layer, changes in own.items()}
        result["per_layer_config"] = {new: _shrunken(own[old]) for new, old in enumerate(layers) if old in own}
    return result | {name: [_field(name, value[layer], 0) for layer in layers] for name, value in by_layer.items()}


def _field(name, value, depth):
    if isinstance(value, dict):
        return _shrunken(value)
    if name.endswith(("token_id", "token_index")) and isinstance(value, list):
        return [_field(name, item, depth) for item in value]
    if type(value) is not int:
        return value
    if name.endswith(("token_id", "token_index")):
        return value if value < VOCABULARY else VOCABULARY - 1 - value % 32
    if _DEPTH.fullmatch(name):
        return min(value, depth)
    return min(value, next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), value))


def _inputs():
    ids = torch.randint(10, 30, (2, 8), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def prompt_logits(model):
    inputs = _inputs()
    decoding = {"decoder_input_ids": inputs["input_ids"]} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(**inputs, **decoding).logits


def generated_logits(model):
    """The logits of two steps, whose tokens are forced. Many models have other code for a step with a cache."""
    options = {"max_new_tokens": 2, "do_sample": False, "num_beams": 1, "forced_eos_token_id": None}
    options |= {"prefix_allowed_tokens_fn": lambda *_: [9], "output_logits": True, "return_dict_in_generate": True}
    start = {"decoder_start_token_id": 8} if model.config.is_encoder_decoder else {}
    return torch.stack(model.generate(**_inputs(), **options, **start).logits)
