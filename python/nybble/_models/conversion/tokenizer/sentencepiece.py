"""SentencePiece-style BPE, as in Llama 2, Mistral, Phi-3 and Gemma.

tokenizer.json ranks pairs to merge. llama.cpp instead joins any two neighbours that spell a token, the token with the
highest score first. The two agree when every way of spelling a token from two others is a merge.
"""

from pathlib import Path

import numpy as np
from gguf import Keys, TokenType

from nybble._models.conversion.tokenizer import classes
from nybble._models.conversion.tokenizer.definition import Definition, spellings
from nybble._models.conversion.tokenizer.description import Description
from nybble._models.conversion.tokenizer.settings import Settings
from nybble._models.conversion.tokenizer.table import Table

MODEL = "llama"
PREPEND_SCHEME_KEY = "tokenizer.ggml.metaspace.prepend_scheme"
SPACE = "\u2581"

_PREPEND = {"type": "Prepend", "prepend": SPACE}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_IDLE_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
"""Gemma's pre-tokenizer. It finds no space to split at, since the normalizer has replaced them all."""
_DECODERS = [
    {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
_STRIP = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


def implied_merges(
    tokens: list[str], types: list[int], scores: list[float], origin: str | Path
) -> list[tuple[str, str]]:
    """The merges with which tokenizers does what llama.cpp does with these scores."""
    ordinary = {
        text: score for text, score, kind in zip(tokens, scores, types, strict=True) if kind == TokenType.NORMAL
    }
    # Among equal scores, which runs of spaces have, SentencePiece merges leftmost first: the left part grows.
    return sorted(spellings(ordinary, origin), key=lambda pair: (-ordinary["".join(pair)], -len(pair[0])))


def scores_of(merges: list[tuple[str, str]], tokens: list[str]) -> list[float]:
    """Scores each token by minus the rank of the first merge that makes it."""
    ranks: dict[str, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))
    return [-ranks.get(text, len(ranks)) for text in tokens]


def describe(definition: Definition, settings: Settings, table: Table, result: Description) -> None:
    """Adds this family's keys to `result`, and corrects the types and texts in `table`."""
    prefix, scheme = _space_handling(definition)
    if settings.tokenizer_class is classes.LLAMA:  # That class builds its pipeline from these two settings alone.
        prefix = strips = settings.fields.flag("add_prefix_space", True)
        scheme = "never" if not prefix else "always" if settings.fields.flag("legacy", False) else "first"
    elif settings.tokenizer_class is classes.GEMMA:  # That one always builds the same.
        prefix, strips, scheme = False, False, None
    else:
        strips = _strips_prefix(definition) if definition.decoders else prefix
        _check_whole_pieces(definition, table, all_prefixed=prefix and scheme != "first")
        if settings.tokenizer_class.rebuilds:
            result.notes.append(settings.contradiction("takes it for another kind of tokenizer"))
    _correct_table(definition, settings, table, normalizes_spaces=scheme is None)
    _check_spellings(definition, table)

    scores = scores_of(definition.merges, table.tokens)
    result.keys |= {
        Keys.Tokenizer.MODEL: MODEL,
        Keys.Tokenizer.PRE: "default",
        Keys.Tokenizer.SCORES: np.array(scores, np.float32),
        Keys.Tokenizer.ADD_PREFIX: prefix,
    }
    if scheme:
        result.keys[PREPEND_SCHEME_KEY] = scheme
    if implied_merges(table.tokens, table.types, scores, definition.path) != definition.merges:
        # Scores cannot rank two merges that make the same token. llama.cpp ignores this key in this family.
        result.keys[Keys.Tokenizer.MERGES] = [f"{left} {right}" for left, right in definition.merges]
    if strips != prefix:
        result.extras["strips_prefix"] = strips
    if prefix and (scheme or any(token.normalized for token in table.added.values())):
        result.notes.append(
            "llama.cpp, like SentencePiece itself, puts a space before the text and after each special token; "
            "this tokenizer does not always, so the two can differ by a space there"
        )


def _space_handling(definition: Definition) -> tuple[bool, str | None]:
    """Whether a space goes before the text, and the scheme if a Metaspace step turns spaces into their mark."""
    normalizers = [step.values for step in definition.normalizers]
    pre_tokenizers = [step.values for step in definition.pre_tokenizers]
    if pre_tokenizers in ([], [_IDLE_SPLIT]) and normalizers in (
        [_PREPEND, _REPLACE],
        [_REPLACE, _PREPEND],
        [_REPLACE],
    ):
        return _PREPEND in normalizers, None
    match normalizers, pre_tokenizers:
        case [], [{"type": "Metaspace", "replacement": "\u2581", "split": False}]:
            scheme = definition.pre_tokenizers[0].choice("prepend_scheme", "always", "first", "never")
            return scheme != "never", scheme
    raise definition.refuse(
        f"its normalizer is {normalizers} and its pre_tokenizer {pre_tokenizers}; "
        f"with byte_fallback, expected them only to turn spaces into {SPACE}, without splitting"
    )


def _strips_prefix(definition: Definition) -> bool:
    """Whether decoding takes a space off the start."""
    decoders = [step.values for step in definition.decoders]
    if decoders not in (_DECODERS[:2], _DECODERS, [*_DECODERS, _STRIP]):
        raise definition.refuse(f"its decoder is {decoders}; expected Replace, ByteFallback, Fuse and perhaps Strip")
    return _STRIP in decoders


def _check_whole_pieces(definition: Definition, table: Table, all_prefixed: bool) -> None:
    """With `ignore_merges`, the text between two added tokens is looked up before it is merged."""
    if definition.model.flag("ignore_merges", False):
        ordinary = (text for text, index in table.ids.items() if index not in table.added)
        if not definition.merges_spell([text for text in ordinary if text.startswith(SPACE) or not all_prefixed]):
            raise definition.model.invalid("ignore_merges", "false, because llama.cpp always merges")


def _correct_table(definition: Definition, settings: Settings, table: Table, normalizes_spaces: bool) -> None:
    for index, token in table.added.items():
        if token.text == SPACE or (SPACE in token.text and token.text in definition.merged):
            table.types[index] = TokenType.NORMAL  # Merges make it from spaces, so llama.cpp must decode it so.
        elif table.types[index] == TokenType.USER_DEFINED and token.normalized and normalizes_spaces:
            table.respell(index, token.text.replace(SPACE, " "))  # llama.cpp matches it in the text as it came.
        elif token.text == definition.model.get("unk_token") and token.special and not settings.mentions(token.text):
            table.types[index] = TokenType.UNKNOWN
    for byte in range(256):
        text = f"<0x{byte:02X}>"
        if text in definition.vocabulary:
            table.types[definition.vocabulary[text]] = TokenType.BYTE
        elif not (byte < 0x80 and chr(byte) in definition.vocabulary):  # Gemma has a tab in the place of its byte.
            raise definition.refuse(f"it has byte_fallback but its vocab has no token {text}; expected all 256 bytes")


def _check_spellings(definition: Definition, table: Table) -> None:
    """Added tokens are cut out of the text before anything is joined, but spaces can spell one with the mark."""
    joinable = {
        text
        for text, kind in zip(table.tokens, table.types, strict=True)
        if kind == TokenType.NORMAL or (kind != TokenType.UNUSED and SPACE in text)
    }
    # llama.cpp starts from characters, whether or not they are tokens.
    pieces = dict.fromkeys(sorted(joinable | set("".join(joinable))))
    merges = set(definition.merges)
    cut_out = {token.text for token in table.added.values() if SPACE not in token.text}
    for left, right in spellings(pieces, definition.path):
        if (left, right) not in merges and cut_out.isdisjoint((left, right)):
            raise definition.refuse(
                f"it has the token {left + right!r} but no merge of {left!r} and {right!r}, which llama.cpp would "
                "join; expected merges for every way to spell each of vocab and added_tokens"
            )
