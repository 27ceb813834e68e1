"""SentencePiece-style BPE, as in Llama 2 and Mistral.

tokenizer.json ranks pairs to merge. llama.cpp instead joins any two neighbours that spell a token, the token with the
highest score first. The two agree when every way of spelling a token from two others is a merge.
"""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gguf import Keys, TokenType

from nybble._conversion import limits
from nybble._conversion.tokenizer.definition import Definition

MODEL = "llama"
PREPEND_SCHEME_KEY = "tokenizer.ggml.metaspace.prepend_scheme"
SPACE = "\u2581"

_PREPEND = {"type": "Prepend", "prepend": SPACE}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}


def spellings(tokens: Collection[str], origin: str | Path) -> Iterator[tuple[str, str]]:
    """Every way to spell each token from two others."""
    characters = 0
    for token in tokens:
        for cut in range(1, len(token)):
            if token[:cut] in tokens and token[cut:] in tokens:
                if (characters := characters + len(token)) > limits.SPELLING_CHARACTERS:
                    raise ValueError(
                        f"{origin}: the merges that its tokens imply have more than "
                        f"{limits.SPELLING_CHARACTERS} characters in all, the limit"
                    )
                yield token[:cut], token[cut:]


def describe(definition: Definition, tokens: list[str], types: list[TokenType]) -> tuple[dict[str, Any], list[str]]:
    """This family's GGUF keys, and notes for the report. Marks the byte and unknown tokens in `types`."""
    definition.model.choice("ignore_merges", False)
    prefix, scheme = _space_handling(definition)
    for byte in range(256):
        text = f"<0x{byte:02X}>"
        if text not in definition.vocabulary:
            raise definition.refuse(f"it has byte_fallback but no token {text}; expected one for each of the 256 bytes")
        types[definition.vocabulary[text]] = TokenType.BYTE
    if "unk_token" in definition.model and definition.model.text("unk_token") in definition.vocabulary:
        types[definition.vocabulary[definition.model.text("unk_token")]] = TokenType.UNKNOWN

    metadata: dict[str, Any] = {
        Keys.Tokenizer.MODEL: MODEL,
        Keys.Tokenizer.PRE: "default",
        Keys.Tokenizer.SCORES: np.array(_scores(definition, tokens, types), np.float32),
        Keys.Tokenizer.ADD_PREFIX: prefix,
    }
    notes = []
    if scheme:
        metadata[PREPEND_SCHEME_KEY] = scheme
    if prefix and (scheme or any(token.normalized for token in definition.added)):
        notes.append(
            "llama.cpp, like SentencePiece itself, puts a space before the text and after each special token; "
            "tokenizer.json does not always, so the two can differ by a space there"
        )
    return metadata, notes


def _space_handling(definition: Definition) -> tuple[bool, str | None]:
    """Whether a space goes before the text, and the scheme if a Metaspace step puts it there."""
    normalizers = [step.values for step in definition.normalizers]
    pre_tokenizers = [step.values for step in definition.pre_tokenizers]
    if not pre_tokenizers and normalizers in ([_PREPEND, _REPLACE], [_REPLACE]):
        return _PREPEND in normalizers, None
    match normalizers, pre_tokenizers:
        case [], [{"type": "Metaspace", "replacement": "\u2581", "split": False}]:
            scheme = definition.pre_tokenizers[0].choice("prepend_scheme", "always", "first", "never")
            return (False, None) if scheme == "never" else (True, scheme)
    raise definition.refuse(
        f"its normalizer is {normalizers} and its pre-tokenizer {pre_tokenizers}; "
        f"with byte_fallback, expected them only to turn spaces into {SPACE}, without splitting"
    )


def _scores(definition: Definition, tokens: list[str], types: list[TokenType]) -> list[int]:
    """Minus the rank of the first merge that makes each token."""
    ordinary = dict.fromkeys(text for text, kind in zip(tokens, types, strict=True) if kind == TokenType.NORMAL)
    merges = set(definition.merges)
    for left, right in spellings(ordinary, definition.path):
        if (left, right) not in merges:
            raise definition.refuse(
                f"it has the token {left + right!r} but no merge of {left!r} and {right!r}, which llama.cpp would join"
            )
    ranks: dict[str, int] = {}
    for left, right in definition.merges:
        ranks.setdefault(left + right, len(ranks))
    return [-ranks.get(text, len(ranks)) for text in tokens]
