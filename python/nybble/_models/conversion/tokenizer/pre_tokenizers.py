"""The ways in which byte-level BPE splits a text before the merges apply. A GGUF file selects one by its name."""

from dataclasses import dataclass

DIGIT = r"\p{N}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_DIGITS = r"\p{N}{1,3}"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")


def _either(*patterns: str) -> str:
    return "|".join(patterns)


_QWEN2 = _either(_CONTRACTION, _LEAD + r"\p{L}+", DIGIT, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES)
_QWEN35 = _either(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES)
LLAMA3 = _either(_CONTRACTION, _LEAD + r"\p{L}+", _DIGITS, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES)
TEKKEN = _either(*_CASED_WORDS, DIGIT, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES)
_O200K = _either(*(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), _DIGITS, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES)
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_DEEPSEEK3 = _either(
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r" ?[\p{P}\p{S}]+[\r\n]*",
    _SPACES,
)

MATCH_ALL_TEXT = (GPT2, _QWEN2, _QWEN35, LLAMA3, TEKKEN, _O200K)
"""The patterns that leave nothing between their matches."""

_ASCII_CASE = (
    "the tokenizer splits a word where its case changes, which llama.cpp sees only from A to Z; "
    "llama.cpp b9222 also differs on combining marks, as in Hindi and Thai, and on some runs of blank lines"
)


@dataclass(frozen=True)
class PreTokenizer:
    """What a value of `tokenizer.ggml.pre` stands for."""

    names: tuple[str, ...]
    """The values of that key that select this pre-tokenizer. The first is the one written."""
    patterns: tuple[str, ...]
    """Regular expressions, each of which splits the pieces that the one before left."""
    ignore_merges: bool = False
    """Whether a piece that is a token is taken whole."""
    adds_bos: bool = False
    nfc: bool = False
    """This and `adds_bos` are the defaults for a file that does not say."""
    note: str = ""
    """Where llama.cpp only approximates the patterns."""


# Where two rows split and merge alike, the first is written.
PRE_TOKENIZERS = (
    PreTokenizer(("gpt-2", "phi-2", "olmo"), (GPT2,)),
    PreTokenizer(("smollm", "starcoder", "refact"), (DIGIT, GPT2)),
    PreTokenizer(("qwen2", "deepseek-r1-qwen"), (_QWEN2,), nfc=True),
    PreTokenizer(("qwen35",), (_QWEN35,), nfc=True),
    PreTokenizer(("llama-bpe", "llama3", "llama-v3"), (LLAMA3,), ignore_merges=True, adds_bos=True),
    PreTokenizer(("glm4",), (LLAMA3,), ignore_merges=True),  # llama.cpp b9222 merges here, so it is never written.
    PreTokenizer(("dbrx", "smaug-bpe", "chatglm-bpe"), (LLAMA3,)),
    PreTokenizer(("tekken", "pixtral"), (TEKKEN,), ignore_merges=True, adds_bos=True, note=_ASCII_CASE),
    PreTokenizer(("gpt-4o", "llama4"), (_O200K,), note=_ASCII_CASE),
    PreTokenizer(("deepseek-v3",), (_DIGITS, _HAN_AND_KANA, _DEEPSEEK3)),
)
BY_NAME = {name: known for known in PRE_TOKENIZERS for name in known.names}
