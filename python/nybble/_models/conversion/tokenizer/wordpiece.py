"""WordPiece, as in BERT.

tokenizer.json marks the pieces that continue a word, as in "##ing". GGUF marks those that start one, with the sign
that SentencePiece has for a space.
"""

from gguf import Keys, TokenType

from nybble._models.conversion.tokenizer import classes
from nybble._models.conversion.tokenizer.definition import Definition
from nybble._models.conversion.tokenizer.description import Description
from nybble._models.conversion.tokenizer.sentencepiece import SPACE
from nybble._models.conversion.tokenizer.settings import Settings
from nybble._models.conversion.tokenizer.table import Table

MODEL = "bert"
LOWERCASE_KEY = "tokenizer.ggml.normalizer.lowercase"
STRIP_ACCENTS_KEY = "tokenizer.ggml.normalizer.strip_accents"
CONTINUES = "##"
LONGEST_WORD = "max_input_chars_per_word"
USUAL_LONGEST_WORD = 100


def stored_text(piece: str) -> str:
    """An ordinary token's text as GGUF spells it."""
    return piece.removeprefix(CONTINUES) if piece.startswith(CONTINUES) and piece != CONTINUES else SPACE + piece


def original_text(stored: str) -> str:
    """An ordinary token's text as tokenizer.json spells it."""
    return stored.removeprefix(SPACE) if stored.startswith(SPACE) and stored != SPACE else CONTINUES + stored


def describe(definition: Definition, settings: Settings, table: Table, result: Description) -> None:
    """Adds this family's keys to `result`, and corrects the texts in `table`."""
    if settings.tokenizer_class is classes.BERT:  # That class builds its pipeline from its settings alone.
        settings.fields.choice("tokenize_chinese_chars", True)
        lowercase = settings.fields.flag("do_lower_case", True)
        strips_accents = settings.fields.flag("strip_accents", lowercase)
        unknown, longest = settings.required("unk_token"), USUAL_LONGEST_WORD
    else:
        lowercase, strips_accents = _check_pipeline(definition)
        unknown, longest = definition.model.text("unk_token"), definition.model.count(LONGEST_WORD)
        if settings.tokenizer_class.rebuilds:
            result.notes.append(settings.contradiction("takes it for BPE"))
    if unknown not in definition.vocabulary:
        raise definition.refuse(f"its vocab lacks the unk_token {unknown!r}")
    result.roles["unk"] = definition.vocabulary[unknown]
    _respell(definition, table)

    result.keys |= {
        Keys.Tokenizer.MODEL: MODEL,
        Keys.Tokenizer.PRE: "default",
        Keys.Tokenizer.ADD_SEP: False,  # llama-server would put a second separator after a query.
        LOWERCASE_KEY: lowercase,
        STRIP_ACCENTS_KEY: strips_accents,
    }
    if longest != USUAL_LONGEST_WORD:
        result.extras[LONGEST_WORD] = longest
    result.notes.append(
        f"llama.cpp splits a word of over {longest} characters, which the tokenizer takes as unknown"
        + (", and it normalizes Korean and the vowel signs of Indian scripts differently" if strips_accents else "")
    )
    if not (lowercase and strips_accents):
        result.notes.append("the tokenizer keeps capitals or accents, which llama.cpp b9222 drops and later ones keep")
    if words := [token.text for token in table.added.values() if token.normalized and (lowercase or strips_accents)]:
        result.notes.append(f"llama.cpp may miss added tokens such as {words[0]!r} where capitals or accents differ")


def _check_pipeline(definition: Definition) -> tuple[bool, bool]:
    """Checks that the pipeline is BERT's, and says whether it lowers the case and whether it strips accents."""
    for stage, steps, expected in (
        ("normalizer", definition.normalizers, "BertNormalizer"),
        ("pre_tokenizer", definition.pre_tokenizers, "BertPreTokenizer"),
        ("decoder", definition.decoders, "WordPiece"),
    ):
        if (kinds := [step.get("type") for step in steps]) != [expected] and (kinds or stage != "decoder"):
            raise definition.refuse(f"its {stage} is {kinds}; with WordPiece, expected {expected}")
    definition.model.choice("continuing_subword_prefix", CONTINUES)
    for decoder in definition.decoders:
        decoder.choice("prefix", CONTINUES)
        decoder.choice("cleanup", True)
    normalizer = definition.normalizers[0]
    normalizer.choice("clean_text", True)
    normalizer.choice("handle_chinese_chars", True)
    lowercase = normalizer.flag("lowercase", True)
    return lowercase, normalizer.flag("strip_accents", lowercase)


def _respell(definition: Definition, table: Table) -> None:
    """Added tokens keep their text, since llama.cpp looks for them in the text as it came."""
    originals: dict[str, str] = {}
    for index, (text, kind) in enumerate(zip(table.tokens, table.types, strict=True)):
        spelled = stored_text(text) if kind == TokenType.NORMAL else text
        if kind == TokenType.NORMAL and original_text(spelled) != text:
            raise definition.refuse(f"its vocab has the token {text!r}, which GGUF cannot spell")
        if (other := originals.setdefault(spelled, text)) != text:
            raise definition.refuse(f"GGUF would spell {other!r} and {text!r} of its vocab and added_tokens alike")
        table.tokens[index] = spelled
