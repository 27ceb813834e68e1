"""Small random checkpoints and tokenizers, made and saved by transformers and tokenizers themselves."""

import json
import random
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy

import family_tokenizers
import nybble as nb
from families import FAMILIES, Family

try:
    import tokenizers
    import torch
    import transformers

    import nybble.torch as nybble_torch
except ModuleNotFoundError:  # The fixture `tiny_models` then skips the tests.
    tokenizers = torch = transformers = nybble_torch = None

PROSE = (
    "The ferry left the harbour at 6:45, and by noon we'd counted 1234567 gulls. "
    "She said it's the seventh crossing this week; they're running late, and I'll be there when the tide turns. "
    "On the other shore the lighthouse keeper wrote down the weather, the wind and the number of boats."
)
TEXTS = [
    PROSE,
    "Hello world",
    " a leading space, and trailing ones   ",
    "def f(x):\n        return x  **  2\n\n\n\tpass\r\n",
    "1 12 123 1234 12345 3.14159   2024-01-02 x1y22   7",
    "DON'T shout, we'VE heard... (really?!)\n\n",
    "naïve café, Straße, Привет, 你好世界, ½ ٣ 🦙🚀",
    "a" + " " * 23 + "b" + " " * 6 + "c",
]
CHAT_TEMPLATE = (
    "{% for message in messages %}\n<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}\n"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = 640  # More than any tokenizer here needs, as in real models.

_QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTE_LEVEL_STYLES = ("gpt-2", "smollm", "qwen2", "llama-bpe", "smaug-bpe")
TOKENIZER_STYLES = (*BYTE_LEVEL_STYLES, "llama2", "mistral", "no-prefix")


def _byte_level(style):
    steps = tokenizers.pre_tokenizers
    split = {"qwen2": _QWEN_SPLIT, "llama-bpe": _LLAMA3_SPLIT, "smaug-bpe": _LLAMA3_SPLIT}.get(style)
    before = [steps.Split(tokenizers.Regex(split), "isolated")] if split else []
    before += [steps.Digits(individual_digits=True)] if style == "smollm" else []
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=style == "llama-bpe"))
    # Trained without splitting, so that merges cross every boundary and a wrong pre-tokenizer changes the tokens.
    tokenizer.pre_tokenizer = steps.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=steps.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    tokenizer.pre_tokenizer = steps.Sequence([*before, steps.ByteLevel(add_prefix_space=False, use_regex=not split)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    if style == "qwen2":
        tokenizer.normalizer = tokenizers.normalizers.NFC()
    return tokenizer


def _sentencepiece(style):
    """Built as transformers converts a SentencePiece model: pieces with scores, and every merge that they imply."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trained.train_from_iterator([PROSE], tokenizers.trainers.BpeTrainer(vocab_size=200, show_progress=False))
    pieces = sorted(trained.get_vocab(), key=trained.token_to_id)
    scores = {piece: -float(rank) for rank, piece in enumerate(pieces)} | {"▁" * n: -1e9 for n in range(2, 9)}
    # Sorted by text, so that the order of the ids says nothing about the order of the merges.
    texts = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(scores)]
    vocabulary = {text: index for index, text in enumerate(texts)}
    merges = transformers.tokenization_utils_base.generate_merges(vocabulary, scores)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    replace = tokenizers.normalizers.Replace(" ", "▁")
    if style == "mistral":
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    elif style == "llama2":
        tokenizer.normalizer = tokenizers.normalizers.Sequence([tokenizers.normalizers.Prepend("▁"), replace])
    else:
        tokenizer.normalizer = replace
    decoders = tokenizers.decoders
    strip = [] if style == "no-prefix" else [decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return tokenizer


def save_tokenizer(folder, style):
    if style in family_tokenizers.FAMILIES:
        family_tokenizers.save_family_tokenizer(folder, style, TEXTS)
        return
    tokenizer = _byte_level(style) if style in BYTE_LEVEL_STYLES else _sentencepiece(style)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    if style in ("llama-bpe", "llama2", "mistral"):
        bos = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def original_tokenizer(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


_LLAMA_SIZES = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
}
_GPT2_SIZES = {"n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": 256, "layer_norm_epsilon": 1e-3}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 64}

# The most common families, and variants of them.
MODELS = {name: FAMILIES[name] for name in ("llama", "mistral", "qwen2", "qwen3", "qwen3moe", "gpt2")}
# name: (model_type, tokenizer style, config)
_VARIANTS = {
    "llama-biases": ("llama", "smollm", {"attention_bias": True, "mlp_bias": True, "head_dim": 64}),
    "llama-3": ("llama", "llama-bpe", {"rope_parameters": _LLAMA3_ROPE, "tie_word_embeddings": True}),
    "llama-linear": ("llama", "llama2", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
    "llama-dynamic": (
        "llama",
        "llama2",
        {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e3, "factor": 2.0}},
    ),
    "qwen2-yarn": ("qwen2", "qwen2", {"rope_parameters": _YARN}),
    "qwen3-yarn": ("qwen3", "qwen2", {"head_dim": 16, "rope_parameters": {**_YARN, "attention_factor": 1.5}}),
    "qwen3moe-all-used": (
        "qwen3_moe",
        "qwen2",
        {
            **FAMILIES["qwen3moe"].config,
            "num_experts": 3,
            "num_experts_per_tok": 3,
            "head_dim": 64,
            "tie_word_embeddings": True,
        },
    ),
    "gpt2-untied": ("gpt2", "gpt-2", {"tie_word_embeddings": False, "n_inner": 512}),
}
MODELS |= {name: Family(*row) for name, row in _VARIANTS.items()}


def family_of(name):
    return (FAMILIES | MODELS)[name]


def auto_class(config):
    if "vision_config" in config.sub_configs:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModel if config.model_type == "bert" else transformers.AutoModelForCausalLM


def save_model(folder, name, dtype=None, shard_size="1GB", stacked=False, seed=0, **changes):
    """Every parameter is random, norms and biases too, and large enough for attention to depend on position.

    Experts are saved one by one, as they are published, or `stacked` as transformers 5 keeps them in memory.
    """
    family = family_of(name)
    sizes = _GPT2_SIZES if family.model_type == "gpt2" else _LLAMA_SIZES
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    options = {"model_type": family.model_type, **tokens, **sizes, **family.config, **changes}
    options = {key: value for key, value in options.items() if key not in family.lacks}
    options = {**family.tower, "text_config": options} if family.tower else options
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(options)))
    model = auto_class(config).from_config(config)
    generator = torch.Generator().manual_seed(seed)
    stored_buffers = [(key, buffer) for key, buffer in model.named_buffers() if key in model.state_dict()]
    for parameter_name, parameter in (*model.named_parameters(), *stored_buffers):
        is_scale = parameter.ndim == 1 and parameter_name.endswith("weight")
        mean = float(parameter.data.mean()) if is_scale else 0.0  # Some norms multiply by 1 + their weight.
        parameter.data.normal_(mean, 0.2 if parameter.ndim == 1 else 0.07, generator=generator)
    model.to(dtype or torch.float32).save_pretrained(
        folder, max_shard_size=shard_size, save_original_format=not stacked
    )
    save_tokenizer(folder, family.tokenizer)
    return folder


def save_small_model(folder, name, context, **changes):
    """A model with a width of 32, for tests that load hundreds."""
    if (family := family_of(name)).model_type == "gpt2":
        sizes = {"n_embd": 32, "n_positions": context}
    else:
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "head_dim": 8}
        sizes |= {"max_position_embeddings": context} | ({"moe_intermediate_size": 32} if "moe" in name else {})
    return save_model(folder, name, **sizes | family.small | changes)


def save_text(path, seed, lines=150):
    """The words of PROSE in a random order."""
    words, generator = [*PROSE.split(), "café"], random.Random(seed)
    path.write_bytes("".join(" ".join(generator.choices(words, k=20)) + "\n" for _ in range(lines)).encode())
    return path


def original_model(folder, **options):
    is_adapter_alone = Path(folder, "adapter_config.json").exists() and not Path(folder, "config.json").exists()
    kind = transformers.AutoModelForCausalLM
    if not is_adapter_alone:
        kind = auto_class(transformers.AutoConfig.from_pretrained(folder))
    return kind.from_pretrained(folder, dtype=torch.float32, **options)


def decoded_by_gguf(path, tmp_path):
    """The same model with its weights decoded by the gguf package and multiplied by torch."""
    tensors = {
        tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(path).tensors
    }
    nb.save(tmp_path / "decoded.gguf", tensors, nb.load(path).metadata)
    return nybble_torch.from_pretrained(tmp_path / "decoded.gguf")


def logits(model, ids):
    """Each token's logits, or an encoder's vector for it."""
    with torch.no_grad():
        return model(torch.tensor([list(ids)]))[0][0].numpy()


def logits_of_each_step(model, prompt, **options):
    settings = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 0, **options}
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), output_logits=True, return_dict_in_generate=True, **settings
    )
    return torch.cat(output.logits).numpy()


def mean_divergence(expected, actual):
    expected, actual = (torch.log_softmax(torch.from_numpy(values), -1) for values in (expected, actual))
    return float((expected.exp() * (expected - actual)).sum(-1).mean())


def divergence(folder, path, text):
    """A file's KL divergence from the checkpoint that it was made of, on the first four windows of a text."""
    windows = np.reshape(original_tokenizer(folder).encode(text.read_text()).ids[:1024], (4, 256)).tolist()
    models = original_model(folder), nybble_torch.from_pretrained(path, activations="float")
    return np.mean([mean_divergence(*(logits(model, ids) for model in models)) for ids in windows])


def relative_rms(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def with_metadata(path, tmp_path, changes):
    file = nb.load(path)
    nb.save(tmp_path / "changed.gguf", dict(file), file.metadata | changes)
    return tmp_path / "changed.gguf"


def content_of(path):
    """A GGUF file's keys and tensors, without those keys that name and identify its source."""
    reader = gguf.GGUFReader(path)
    naming = ("general.name", "general.basename", "general.finetune", "general.version", "nybble.source_fingerprint")
    kept = (field for field in reader.fields.values() if field.name not in (*naming, "GGUF.kv_count"))
    keys = [(field.name, field.types, field.contents()) for field in kept]
    return keys, [(each.name, each.tensor_type, each.shape.tolist(), each.data.tobytes()) for each in reader.tensors]


def edit_json(path, change):
    """`change` is a dict of keys to set, or a function that edits the object in place."""
    content = json.loads(path.read_bytes())
    change(content) if callable(change) else content.update(change)
    path.write_text(json.dumps(content))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    weights = {name: array.copy() for name, array in safetensors.numpy.load_file(path).items()}
    change(weights)
    safetensors.numpy.save_file(weights, path, metadata={"format": "pt"})
