"""Byte-level BPE, as in GPT-2, SmolLM, Qwen and Llama 3."""

from gguf import Keys, TokenType
from gguf.vocab import bytes_to_unicode

from nybble._models.conversion.fields import Fields
from nybble._models.conversion.tokenizer import pre_tokenizers
from nybble._models.conversion.tokenizer.definition import BY_WAY_OF_LLAMA_CPP, Definition
from nybble._models.conversion.tokenizer.description import Description
from nybble._models.conversion.tokenizer.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from nybble._models.conversion.tokenizer.settings import Settings
from nybble._models.conversion.tokenizer.table import Table

MODEL = "gpt2"
NFC_KEY = "tokenizer.ggml.normalizer.nfc"

_ALPHABET = bytes_to_unicode()
"""The visible character that stands for each byte in a byte-level vocabulary."""


def spell_bytes(data: bytes) -> str:
    """`data` as the vocabulary spells it."""
    return "".join(_ALPHABET[byte] for byte in data)


def is_misread(text: str) -> bool:
    """Whether decoding takes the characters of this added token, such as those of "café", to stand for other bytes."""
    return not text.isascii() and set(text).issubset(_ALPHABET.values())


def describe(definition: Definition, settings: Settings, table: Table, result: Description) -> None:
    """Adds this family's keys to `result`, and corrects the types in `table`."""
    nfc, pre_tokenizer = bool(definition.normalizers), _pre_tokenizer(definition, table)
    for normalizer in definition.normalizers:
        if normalizer.get("type") != "NFC":
            raise definition.refuse(f"its normalizer is {normalizer.get('type')}; expected none or NFC")
    if (decoders := [step.get("type") for step in definition.decoders]) not in ([], ["ByteLevel"]):
        raise definition.refuse(f"its decoder is {decoders}; expected ByteLevel")
    _check_missing_bytes(definition)
    if name := settings.tokenizer_class.pre_tokenizer:
        settings.fields.choice("add_prefix_space", False)
        built = pre_tokenizers.BY_NAME[name]
        if (built, built.nfc) != (pre_tokenizer, nfc):
            result.notes.append(settings.contradiction("splits text in its own way"))
    elif settings.tokenizer_class.rebuilds:
        result.notes.append(settings.contradiction("does not take it for byte-level BPE"))
    if pre_tokenizer.note:
        result.notes.append(pre_tokenizer.note)

    for index, token in table.added.items():
        reached = len(token.text) == 1 or pre_tokenizer.ignore_merges
        if (
            is_misread(token.text)
            and token.text in definition.vocabulary
            and (reached or token.text in definition.merged)
        ):
            if not token.special:
                raise ValueError(
                    f"{token.origin}: the added token {token.text!r} has id {index}, which also stands for other "
                    "bytes, so text with it cannot be decoded"
                )
            table.types[index] = TokenType.NORMAL  # An example is "Ċ", the newline, which llama.cpp must decode.

    result.keys |= {
        Keys.Tokenizer.MODEL: MODEL,
        Keys.Tokenizer.PRE: pre_tokenizer.names[0],
        Keys.Tokenizer.MERGES: [f"{left} {right}" for left, right in definition.merges],
        NFC_KEY: nfc,
    }
    if nfc:
        result.notes.append(
            "the tokenizer composes accents (Unicode NFC) and llama.cpp may not: give llama.cpp text in that form"
        )


def _check_missing_bytes(definition: Definition) -> None:
    """Both libraries drop a byte that has no token, unless tokenizers is told to put something in its place."""
    in_utf8 = (byte for byte in range(0xF5) if byte not in (0xC0, 0xC1))
    if (byte := next((byte for byte in in_utf8 if _ALPHABET[byte] not in definition.vocabulary), None)) is not None:
        for key in ("unk_token", "byte_fallback"):
            if definition.model.get(key):
                raise definition.refuse(f"its vocab lacks the byte {byte:#04x}, which llama.cpp drops despite {key}")


def _pre_tokenizer(definition: Definition, table: Table) -> PreTokenizer:
    patterns = _patterns(definition)
    ignore_merges = definition.model.flag("ignore_merges", False)
    alike = {known.ignore_merges: known for known in reversed(PRE_TOKENIZERS) if known.patterns == patterns}
    if ignore_merges in alike:
        return alike[ignore_merges]
    if alike and definition.merges_spell([text for text, index in table.ids.items() if index not in table.added]):
        return alike[not ignore_merges]
    if alike:
        raise definition.refuse(
            f"it has ignore_merges {str(ignore_merges).lower()}, and llama.cpp's pre_tokenizer "
            f"{alike[not ignore_merges].names[0]} has the opposite, which gives other tokens with these merges"
        )
    raise ValueError(
        f"{definition.path}: its pre_tokenizer splits text by {' then '.join(patterns) or 'nothing'}; expected that of "
        f"{', '.join(known.names[0] for known in PRE_TOKENIZERS)}. llama.cpp knows more: {BY_WAY_OF_LLAMA_CPP}"
    )


def _patterns(definition: Definition) -> tuple[str, ...]:
    """The pre-tokenizer as a series of regular expressions, however the file spells it."""
    if not definition.pre_tokenizers or definition.pre_tokenizers[-1].get("type") != "ByteLevel":
        raise definition.refuse("expected BPE that ends its pre_tokenizer with ByteLevel, or that has byte_fallback")
    *splits, to_bytes = definition.pre_tokenizers
    patterns = []
    for step in splits:
        match step.values:
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(pre_tokenizers.DIGIT)
            case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"}:
                patterns.append(pattern.replace("\r", r"\r").replace("\n", r"\n"))
            case {"type": "Split", "pattern": {"Regex": str(pattern)}} if _acts_as_isolated(step, pattern):
                patterns.append(pattern)
            case _:
                raise definition.refuse(
                    f"its pre_tokenizer has the step {step.values}; expected single digits or a regex"
                )
    if to_bytes.flag("add_prefix_space", True):
        raise definition.refuse("its pre_tokenizer has add_prefix_space true; expected false")
    if to_bytes.flag("use_regex", True):
        patterns.append(pre_tokenizers.GPT2)
    return tuple(patterns)


def _acts_as_isolated(split: Fields, pattern: str) -> bool:
    """These patterns match all text, so there is nothing between the matches to remove or to join to them."""
    behavior = split.get("behavior")
    is_harmless = behavior in ("MergedWithPrevious", "MergedWithNext") or (
        behavior == "Removed" and split.get("invert")
    )
    return pattern in pre_tokenizers.MATCH_ALL_TEXT and bool(is_harmless)
