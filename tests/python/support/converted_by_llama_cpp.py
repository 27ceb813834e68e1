"""Tiny random models of many architectures, as llama.cpp's own converter writes them in bf16.

`python converted_by_llama_cpp.py SOURCE FOLDER` makes them all. It is a program of its own because the converter brings
its own release of the gguf package.
"""

import json
import shutil
import sys
from pathlib import Path

SIZES = {
    "vocab_size": 288,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_UNGROUPED = {"num_key_value_heads": 8, "head_dim": None}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
_ROUTED = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "n_group": 1, "topk_group": 1}
_SHARED = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}
_LATENT = {"kv_lora_rank": 256, "q_lora_rank": 256, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
_LINEAR = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_MAMBA = {"mamba_n_heads": 16, "mamba_d_head": 32, "mamba_d_state": 16}
_NO_ATTENTION = dict.fromkeys(("num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size"))
_VISION = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 11, "num_attention_heads": 4}
_ONE_LAYER = SIZES | {"num_hidden_layers": 1}

# GGUF's name of the architecture: (transformers' class, what its config has beside SIZES). None removes a size.
MODELS = {
    "bert": ("BertModel", _UNGROUPED),
    "bloom": ("BloomForCausalLM", _UNGROUPED),
    "command-r": ("CohereForCausalLM", {"use_qk_norm": True}),
    "deepseek2": ("DeepseekV3ForCausalLM", _UNGROUPED | _ROUTED | _LATENT | {"first_k_dense_replace": 1}),
    "falcon": ("FalconForCausalLM", {"num_hidden_layers": 16, "multi_query": False} | _UNGROUPED),
    "falcon-h1": ("FalconH1ForCausalLM", _MAMBA | {"mamba_d_ssm": 512}),
    "gemma2": ("Gemma2ForCausalLM", {}),
    "gemma3": ("Gemma3ForCausalLM", {}),
    "gemma3n": (
        "Gemma3nForCausalLM",
        {"vocab_size_per_layer_input": 288, "hidden_size_per_layer_input": 256, "laurel_rank": 64}
        | {"num_hidden_layers": 10, "num_kv_shared_layers": 0},
    ),
    "glm4": ("Glm4ForCausalLM", {}),
    "glm4moe": ("Glm4MoeForCausalLM", _ROUTED),
    "granitehybrid": (
        "GraniteMoeHybridForCausalLM",
        _MAMBA
        | _EXPERTS
        | {"shared_intermediate_size": 256, "layer_types": ["linear_attention", "full_attention"] * 4},
    ),
    "granitemoe": ("GraniteMoeForCausalLM", _EXPERTS),
    "jamba": ("JambaForCausalLM", {"num_experts": 4, "attn_layer_period": 4, "attn_layer_offset": 2}),
    "lfm2": ("Lfm2ForCausalLM", {"layer_types": ["conv", "full_attention"] * 4, "block_auto_adjust_ff_dim": False}),
    "llama": ("MixtralForCausalLM", {"num_local_experts": 8, "intermediate_size": 64}),
    "mamba": ("MambaForCausalLM", _NO_ATTENTION),
    "mamba2": ("Mamba2ForCausalLM", _NO_ATTENTION | {"num_heads": 16, "head_dim": 32, "n_groups": 1, "state_size": 16}),
    "olmo": ("OlmoForCausalLM", {"num_hidden_layers": 80, "intermediate_size": 32, "head_dim": 4}),
    "olmo2": ("Olmo2ForCausalLM", {}),
    "phi2": ("PhiForCausalLM", _UNGROUPED),
    "phi3": ("Phi3ForCausalLM", {"original_max_position_embeddings": 128}),
    "qwen2moe": ("Qwen2MoeForCausalLM", _SHARED | {"num_hidden_layers": 16, "moe_intermediate_size": 32}),
    "qwen35": ("Qwen3_5ForCausalLM", _LINEAR),
    "qwen3next": ("Qwen3NextForCausalLM", _LINEAR | _SHARED),
    "smollm3": ("SmolLM3ForCausalLM", {}),
    "stablelm": ("StableLmForCausalLM", {}),
    "starcoder2": ("Starcoder2ForCausalLM", {}),
    "t5": (
        "T5ForConditionalGeneration",
        {
            "d_ff": 256,
            "num_layers": 11,
            "num_decoder_layers": 11,
            "num_hidden_layers": None,
            "decoder_start_token_id": 0,
        },
    ),
}
# These are the vision towers and projectors of models that also read images. Their architecture is "clip".
PROJECTORS = {
    "mmproj-gemma3": (
        "Gemma3ForConditionalGeneration",
        {
            "vision_config": _VISION | {"vision_use_head": False, "image_size": 56, "patch_size": 14},
            "mm_tokens_per_image": 1,
        },
    ),
    "mmproj-qwen2vl": (
        "Qwen2VLForConditionalGeneration",
        {"vision_config": {"depth": 3, "embed_dim": 256, "hidden_size": 256, "num_heads": 4, "mlp_ratio": 1}},
    ),
}
_PREPROCESSOR = '{"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5], "image_seq_length": 256}'


def save_checkpoint(folder, name, settings):
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    kind = getattr(transformers, name)
    with torch.device("meta"):
        model = kind(kind.config_class(**{key: value for key, value in settings.items() if value is not None}))
    model.to(torch.bfloat16).to_empty(device="cpu").tie_weights()
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(1 << 21, generator=generator).bfloat16()  # Drawing every weight anew would take seconds.
    for key, values in model.state_dict().items():
        start = int(torch.randint(1 << 20, (), generator=generator))
        is_gain = key.endswith("weight") and "norm" in key.lower() and "Gemma" not in name
        values.copy_(noise[start : start + values.numel()].view(values.shape) * 0.03 + is_gain)
    model.save_pretrained(folder)
    # Published checkpoints have a SigLIP tower one level deeper than transformers now saves it.
    weights = load_file(folder / "model.safetensors")
    renamed = {key.replace("vision_tower.", "vision_tower.vision_model."): each for key, each in weights.items()}
    if renamed.keys() != weights.keys():
        save_file({key: each.clone() for key, each in renamed.items()}, folder / "model.safetensors")
    tokenizer = {"model": {"vocab": dict.fromkeys(range(SIZES["vocab_size"]))}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))  # For Gemma 3, the converter counts its tokens.
    (folder / "preprocessor_config.json").write_text(_PREPROCESSOR)


def _add_bytes_as_vocabulary(converter):
    """Stands in for the converter's reading of a tokenizer, which knows only the published ones."""
    writer, spare = converter.gguf_writer, SIZES["vocab_size"] - 259
    writer.add_tokenizer_model("llama")
    writer.add_token_list(
        ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *(f"<{n}>" for n in range(spare))]
    )
    writer.add_token_types([2, 3, 3, *[6] * 256, *[5] * spare])
    writer.add_token_type_count(2)


def convert(source, kind, folder, path, is_projector=False):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import conversion
    import gguf

    converter = conversion.get_model_class(kind, is_projector)
    converter.set_vocab = _add_bytes_as_vocabulary
    converter.no_mtp = True
    writer = converter(folder, gguf.LlamaFileType.MOSTLY_BF16, path, eager=True)
    if kind == "GPTNeoXForCausalLM":  # The converter asks for a key that transformers has renamed.
        writer.hparams["rotary_pct"] = writer.hparams["rope_parameters"]["partial_rotary_factor"]
    writer.write()


def main(source, out, *names):
    for name in names or (*MODELS, *PROJECTORS):
        is_projector = name in PROJECTORS
        kind, settings = (MODELS | PROJECTORS)[name]
        folder = Path(out, name)
        save_checkpoint(folder, kind, ({"text_config": _ONE_LAYER} if is_projector else SIZES) | settings)
        convert(source, kind, folder, Path(out, f"{name}.gguf"), is_projector)
        shutil.rmtree(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
