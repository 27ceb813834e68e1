"""Byte-level BPE, as in GPT-2, SmolLM, Qwen and Llama 3. A file names how text is split before the merges apply."""

from dataclasses import dataclass
from typing import Any

from gguf import Keys, TokenType

from nybble._conversion.tokenizer.definition import Definition

MODEL = "gpt2"
NFC_KEY = "tokenizer.ggml.normalizer.nfc"

_DIGIT = r"\p{N}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


@dataclass(frozen=True)
class PreTokenizer:
    """What llama.cpp does for a value of `tokenizer.ggml.pre`."""

    names: tuple[str, ...]
    """The values that select it. The first is the one written."""
    patterns: tuple[str, ...]
    """Each splits the pieces that the one before left."""
    ignore_merges: bool = False
    """Whether a piece that is a token is taken whole."""
    adds_bos: bool = False
    nfc: bool = False
    """This and `adds_bos` are the defaults for a file that does not say."""


PRE_TOKENIZERS = (
    PreTokenizer(("gpt-2", "phi-2", "olmo"), (_GPT2,)),
    PreTokenizer(("smollm", "starcoder", "refact"), (_DIGIT, _GPT2)),
    PreTokenizer(("qwen2", "deepseek-r1-qwen"), (_QWEN2,), nfc=True),
    PreTokenizer(("llama-bpe", "llama3", "llama-v3"), (_LLAMA3,), ignore_merges=True, adds_bos=True),
    PreTokenizer(("smaug-bpe", "dbrx"), (_LLAMA3,)),
)


def describe(definition: Definition, tokens: list[str], types: list[TokenType]) -> tuple[dict[str, Any], list[str]]:
    """This family's GGUF keys, and notes for the report."""
    for normalizer in definition.normalizers:
        if normalizer.get("type") != "NFC":
            raise definition.refuse(f"its normalizer is {normalizer.get('type')}; expected none or NFC")
    nfc = bool(definition.normalizers)
    metadata = {
        Keys.Tokenizer.MODEL: MODEL,
        Keys.Tokenizer.PRE: _pre_tokenizer(definition).names[0],
        Keys.Tokenizer.MERGES: [f"{left} {right}" for left, right in definition.merges],
        NFC_KEY: nfc,
    }
    note = "the tokenizer composes accents (Unicode NFC) and llama.cpp may not: give llama.cpp text in that form"
    return metadata, [note] if nfc else []


def _pre_tokenizer(definition: Definition) -> PreTokenizer:
    patterns = _patterns(definition)
    ignore_merges = definition.model.flag("ignore_merges", False)
    for known in PRE_TOKENIZERS:
        if (known.patterns, known.ignore_merges) == (patterns, ignore_merges):
            return known
    raise definition.refuse(
        f"it splits text by {' then '.join(patterns) or 'nothing'} with ignore_merges {str(ignore_merges).lower()}; "
        f"expected the pre-tokenizer of {', '.join(known.names[0] for known in PRE_TOKENIZERS)}"
    )


def _patterns(definition: Definition) -> tuple[str, ...]:
    """The pre-tokenizer as a series of regular expressions, however the file spells it."""
    if not definition.pre_tokenizers or definition.pre_tokenizers[-1].get("type") != "ByteLevel":
        raise definition.refuse("expected BPE that ends its pre-tokenizer with ByteLevel, or that has byte_fallback")
    *splits, to_bytes = definition.pre_tokenizers
    patterns = []
    for step in splits:
        match step.values:
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(_DIGIT)
            case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"}:
                patterns.append(pattern)
            case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True} if (
                pattern
                in (_GPT2, _QWEN2, _LLAMA3)  # These match all text, so keeping only the matches removes nothing.
            ):
                patterns.append(pattern)
            case _:
                raise definition.refuse(
                    f"its pre-tokenizer has the step {step.values}; expected single digits or a regex"
                )
    if to_bytes.flag("add_prefix_space", True):
        raise definition.refuse("its pre-tokenizer has add_prefix_space true; expected false")
    if to_bytes.flag("use_regex", True):
        patterns.append(_GPT2)
    return tuple(patterns)
