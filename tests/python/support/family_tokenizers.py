"""Tiny tokenizers with the pipelines, added tokens and settings that each family of models is published with.

`tiny_models.save_tokenizer` takes their names as styles. Each has fewer than 640 tokens.
"""

import json
from dataclasses import dataclass, field

try:
    import tokenizers
    import transformers
except ModuleNotFoundError:  # The fixture `tiny_models` then skips the tests.
    tokenizers = transformers = None

AWKWARD = (
    "HTTPServer camelCaseWord's I'M a/b//\n/c x.y .NET 12345678 #tag @you\r\n\r\n \n\tend\t\t!\n\n\n"
    "日本語のテキスト123カタカナ \u00a0wide\u3000space ## a##b "
)
COMBINING = "नमस्ते दुनिया สวัสดี q\u0323\u0307"

_CL100K = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN35 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
_DEEPSEEK_BOS, _DEEPSEEK_EOS = (f"<\uff5c{word}▁of▁sentence\uff5c>" for word in ("begin", "end"))


@dataclass(frozen=True)
class Family:
    kind: str
    settings: dict
    """The members of tokenizer_config.json."""
    special: str
    """The special tokens, between spaces."""
    added: tuple = ()
    """The other added tokens."""
    options: dict = field(default_factory=dict)
    """The options of all added tokens, but those that the settings name as bos, unk or pad."""
    single: str = "$A"
    patterns: tuple = ()
    ignore_merges: bool = False


def _settings(name, **tokens):
    return {"tokenizer_class": name, **{f"{role}_token": text for role, text in tokens.items()}}


_GENERIC, _END = "PreTrainedTokenizerFast", "<|endoftext|>"
_BERT = _settings("BertTokenizer", unk="[UNK]", cls="[CLS]", sep="[SEP]", pad="[PAD]", mask="[MASK]")
_BERT_TOKENS = "[PAD] [UNK] [CLS] [SEP] [MASK]"
_GEMMA_RUNS = tuple(character * count for character in "\n▁\t" for count in range(1 + (character != "\n"), 9))
FAMILIES = {
    "bert": Family("wordpiece", _BERT | {"do_lower_case": True}, _BERT_TOKENS),
    "bert-cased": Family("wordpiece", _BERT | {"do_lower_case": False}, _BERT_TOKENS),
    "gemma": Family(
        "gemma",
        _settings("GemmaTokenizer", bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>"),
        "<pad> <eos> <bos> <unk> <start_of_turn> <end_of_turn>",
        ("<mask>", "<unused0>", *_GEMMA_RUNS, "<table>", "<b>", "</b>", "<s>", "</s>"),
        single="<bos> $A",
    ),
    "phi-3": Family(
        "llama2",
        _settings("LlamaTokenizer", bos="<s>", eos=_END, unk="<unk>", pad=_END) | {"legacy": False},
        f"<unk> <s> {_END} <|assistant|> <|system|> <|end|> <|user|>",
        ("</s>",),
        {"rstrip": True},
    ),
    "phi-4": Family(
        "bytes",
        _settings("GPT2Tokenizer", bos=_END, eos="<|im_end|>"),
        f"{_END} <|im_start|> <|im_end|> <|im_sep|>",
        options={"lstrip": True, "rstrip": True},
        patterns=(_CL100K,),
    ),
    "phi-4-mini": Family(
        "bytes",
        _settings("GPT2Tokenizer", bos=_END, eos=_END, unk=_END, pad=_END),
        f"{_END} <|assistant|> <|end|> <|user|> <|system|>",
        ("<|tool|>", "<|/tool|>"),
        {"rstrip": True},
        patterns=(_O200K,),
    ),
    "tekken": Family(
        "bytes",
        _settings(_GENERIC, bos="<s>", eos="</s>", unk="<unk>"),
        "<unk> <s> </s> [INST] [/INST] [TOOL_CALLS]",
        single="<s> $A",
        patterns=(TEKKEN,),
        ignore_merges=True,
    ),
    "gpt-oss": Family(
        "bytes",
        _settings(_GENERIC, bos="<|startoftext|>", eos="<|return|>", pad=_END),
        f"<|startoftext|> {_END} <|return|> <|constrain|> <|channel|> <|start|> <|end|> <|message|> <|call|>",
        patterns=(_O200K,),
        ignore_merges=True,
    ),
    "qwen35": Family(
        "bytes",
        _settings("Qwen3_5Tokenizer", eos="<|im_end|>", pad=_END, unk=None),
        f"{_END} <|im_start|> <|im_end|>",
        ("<think>", "</think>", "<tool_response>", "</tool_response>"),
        patterns=(_QWEN35,),
    ),
    "deepseek-v3": Family(
        "bytes",
        _settings("LlamaTokenizerFast", bos=_DEEPSEEK_BOS, eos=_DEEPSEEK_EOS, pad=_DEEPSEEK_EOS, unk=None),
        f"{_DEEPSEEK_BOS} {_DEEPSEEK_EOS}",
        ("<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>", "<think>", "</think>"),
        {"normalized": True},
        patterns=_DEEPSEEK,
    ),
    "glm4": Family(
        "bytes",
        _settings("PreTrainedTokenizer", eos=_END, pad=_END) | {"padding_side": "left"},
        f"{_END} [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
        ("<think>", "</think>", "/nothink"),
        single="[gMASK] <sop> $A",
        patterns=(_CL100K,),
        ignore_merges=True,
    ),
}


def _trained(texts, pre_tokenizer, size, alphabet=()):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, initial_alphabet=list(alphabet), show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def _bytes(family, texts):
    steps = tokenizers.pre_tokenizers
    to_bytes = steps.ByteLevel(add_prefix_space=False, use_regex=False)
    # Trained without splitting, so that merges cross every boundary and a wrong pre-tokenizer changes the tokens.
    tokenizer = _trained([(AWKWARD + COMBINING) * 3, *texts], to_bytes, 600, steps.ByteLevel.alphabet())
    tokenizer.model.ignore_merges = family.ignore_merges
    splits = [steps.Split(tokenizers.Regex(pattern), "isolated") for pattern in family.patterns]
    tokenizer.pre_tokenizer = steps.Sequence([*splits, to_bytes])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    if family.patterns == (_QWEN35,):
        tokenizer.normalizer = tokenizers.normalizers.NFC()
    return tokenizer


def _sentencepiece(family, texts):
    """Built as transformers converts a SentencePiece model, whose added tokens are pieces with the best score."""
    is_gemma = family.kind == "gemma"
    trained = _trained(texts[:1], tokenizers.pre_tokenizers.Metaspace(), 200)
    own = [*family.special.split(), *family.added] if is_gemma else ["<unk>", "<s>", "</s>"]
    scores = dict.fromkeys(own, 0.0) | {piece: -1.0 - rank for piece, rank in trained.get_vocab().items()}
    fallback = ["\t" if is_gemma and byte == 9 else f"<0x{byte:02X}>" for byte in range(256)]
    vocabulary = {text: index for index, text in enumerate(dict.fromkeys([*own, *fallback, *sorted(scores)]))}
    merges = transformers.tokenization_utils_base.generate_merges(vocabulary, scores)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if is_gemma:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _wordpiece(family, texts):
    """The characters of the texts, every other word, and the ends of all words."""
    lowercase = family.settings["do_lower_case"]
    normalizer = tokenizers.normalizers.BertNormalizer(lowercase=lowercase)
    splitter = tokenizers.pre_tokenizers.BertPreTokenizer()
    words = sorted({word for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(" ".join(texts)))})
    characters = sorted(set("".join(words)) - set("z7"))  # A word with one of those is unknown.
    pieces = [*characters, *(f"##{each}" for each in characters), *words[::2], *(f"##{w[2:]}" for w in words if w[2:])]
    texts = dict.fromkeys([*family.special.split(), *pieces])
    model = tokenizers.models.WordPiece({text: index for index, text in enumerate(texts)}, unk_token="[UNK]")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    return tokenizer


def save_family_tokenizer(folder, name, texts):
    family = FAMILIES[name]
    tokenizer = {"bytes": _bytes, "wordpiece": _wordpiece}.get(family.kind, _sentencepiece)(family, texts)
    plain = {family.settings.get(f"{role}_token") for role in ("bos", "unk", "pad")}
    for special, group in ((True, family.special.split()), (False, family.added)):
        for text in group:
            options = {"special": special, "normalized": False} | ({} if text in plain else family.options)
            tokenizer.add_tokens([tokenizers.AddedToken(text, **options)])
    ids = [(text, tokenizer.token_to_id(text)) for text in family.special.split()]
    if family.kind == "wordpiece":
        templates, ids = ("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"), ids[2:4]
    else:
        templates, ids = (family.single, f"{family.single} $B:1"), [pair for pair in ids if pair[0] in family.single]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(*templates, special_tokens=ids)
    tokenizer.save(str(folder / "tokenizer.json"))
    added = json.loads(tokenizer.to_str())["added_tokens"]
    listed = {"added_tokens_decoder": {token.pop("id"): token for token in added}}
    (folder / "tokenizer_config.json").write_text(json.dumps(family.settings | listed))
