"""Tiny checkpoints of architectures that have no table, each with the GGUF file that llama.cpp's converter makes of it.

`python originals.py SOURCE FOLDER` makes them all. Both sides have a token for each byte.
"""

import json
import sys
from pathlib import Path

from converted_by_llama_cpp import MODELS, SIZES, convert, save_checkpoint

_UNGROUPED = {"num_key_value_heads": None, "head_dim": None}
_TWO = {"num_hidden_layers": 2}
_T5 = {"num_hidden_layers": None, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 4, "d_kv": 32}


def _like(name, **changes):
    kind, settings = MODELS[name]
    return kind, settings | _TWO | changes


# Each has transformers' class, and what its config has beside SIZES.
ORIGINALS = {
    "bloom": _like("bloom"),
    "command-r": _like("command-r"),
    "falcon": _like("falcon", new_decoder_architecture=True, num_kv_heads=2),
    "falcon-h1": _like(
        "falcon-h1",
        ssm_multipliers=[0.35, 0.25, 0.18, 0.5, 0.7],
        mlp_multipliers=[0.7, 1.3],
        embedding_multiplier=5.6,
        lm_head_multiplier=0.8,
        key_multiplier=0.4,
        mamba_chunk_size=16,
    ),
    "gemma3n": _like(
        "gemma3n",
        num_hidden_layers=4,
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"] * 2,
        activation_sparsity_pattern=[0.0] * 4,
    ),
    "gptneox": ("GPTNeoXForCausalLM", _TWO | _UNGROUPED),
    "granitehybrid": _like("granitehybrid", layer_types=["linear_attention", "full_attention"], mamba_chunk_size=16),
    "jamba": _like("jamba", attn_layer_period=2, attn_layer_offset=1),
    "lfm2": _like("lfm2", layer_types=["conv", "full_attention"]),
    "mamba": _like("mamba", state_size=4, time_step_rank=32),
    "mamba2": _like("mamba2", chunk_size=16),
    "olmo": ("OlmoForCausalLM", _TWO),
    "exaone4": ("Exaone4ForCausalLM", _TWO | {"sliding_window": None, "layer_types": ["full_attention"] * 2}),
    "phi2": _like("phi2"),
    "qwen2moe": _like("qwen2moe"),
    "t5": _like("t5", **_T5, feed_forward_proj="gated-gelu"),
    "t5encoder": ("T5EncoderModel", _like("t5", **_T5)[1]),
    # These have tables. Here they stand for what their converters do: swap heads, move columns, transpose.
    "bert": _like("bert"),
    "deepseek2": _like("deepseek2"),
    "gpt2": ("GPT2LMHeadModel", _TWO | _UNGROUPED | {"n_ctx": 128}),
    "qwen35": _like("qwen35", layer_types=["linear_attention", "full_attention"]),
}


def save_byte_tokenizer(folder):
    from tokenizers import Tokenizer, models, normalizers, processors

    texts = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({text: index for index, text in enumerate(texts)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.add_special_tokens(texts[:3])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def main(source, out, *names):
    for name in names or ORIGINALS:
        kind, settings = ORIGINALS[name]
        save_checkpoint(folder := Path(out, name), kind, SIZES | settings)
        convert(source, kind, folder, Path(out, f"{name}.gguf"))
        save_byte_tokenizer(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
