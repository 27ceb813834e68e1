"""Mistral's Tekken: byte-level BPE whose own file, tekken.json, lists the tokens by rank."""

import base64
import binascii
from pathlib import Path
from typing import Any

from nybble._models.conversion import limits
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.tokenizer import classes, pre_tokenizers
from nybble._models.conversion.tokenizer.byte_level import spell_bytes
from nybble._models.conversion.tokenizer.definition import Definition, check_tokens, spellings
from nybble._models.conversion.tokenizer.settings import Settings
from nybble._text import blaming

FILE = "tekken.json"
ROLES = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
# The special tokens of a file that does not list them.
_EARLY_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_FEWEST_TOKENS = 100_000
"""transformers takes a larger vocabulary of Mistral's for Tekken."""


def read_definition(path: Path) -> Definition:
    """The tokenizer.json that is equivalent to a tekken.json."""
    file = Fields.read(path, limits.TOKENIZER_BYTES)
    special = _special_tokens(file)
    size = file.section("config").count("default_vocab_size", most=limits.VOCABULARY)
    with blaming(f"{path}: a token's token_bytes is not Base64", binascii.Error):
        entries = file.objects("vocab")[: max(size - len(special), 0)]
        ordinary = [
            spell_bytes(base64.b64decode(entry.text("token_bytes").encode(), validate=True)) for entry in entries
        ]
    check_tokens(ordinary, path)
    ranks = {text: rank for rank, text in enumerate(ordinary, len(special))}
    vocabulary = {text: index for index, text in enumerate(special)} | ranks
    if len(vocabulary) != len(special) + len(ordinary):
        raise ValueError(f"{path} lists a token twice")
    merges = sorted(spellings(ranks, path), key=lambda pair: (ranks["".join(pair)], ranks[pair[0]]))

    start = ROLES["bos_token"]
    pieces = [{"SpecialToken": {"id": start}}, {"Sequence": {"id": "A"}}]
    second = [{"SpecialToken": {"id": start, "type_id": 1}}, {"Sequence": {"id": "B", "type_id": 1}}]
    values = {
        "model": {"vocab": vocabulary, "merges": merges, "ignore_merges": True},
        "added_tokens": [{"id": index, "content": text, "special": True} for index, text in enumerate(special)],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _steps(file.section("config").text("pattern"))},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": pieces,
            "pair": pieces + second,
            "special_tokens": {start: {"ids": [vocabulary.get(start)]}},
        },
    }
    return Definition(Fields(values, path))


def correct_pattern(definition: Definition, settings: Settings, config: Fields, folder: Path) -> list[str]:
    """Some of Mistral's tokenizer.json files split as Llama 3 does, which is not how the model was trained.

    Gives such a definition Tekken's pattern where the folder shows that to be meant, and returns notes on it.
    """
    patterns = [step.get("pattern") for step in definition.pre_tokenizers]
    if config.get("model_type") not in classes.MISTRAL_TYPES or patterns != [{"Regex": pre_tokenizers.LLAMA3}, None]:
        return []
    is_large = len(definition.vocabulary) > _FEWEST_TOKENS
    if (folder / FILE).exists():
        pattern = Fields.read(folder / FILE, limits.TOKENIZER_BYTES).section("config").text("pattern")
        notes = [f"the file splits text as {FILE} does, since tokenizer.json has another model's pattern"]
    elif is_large and settings.fields.flag("fix_mistral_regex", False):
        pattern, notes = pre_tokenizers.TEKKEN, []
    else:
        advice = "if it is Tekken's vocabulary, set fix_mistral_regex to true in tokenizer_config.json"
        return [f"tokenizer.json splits text as Llama 3 does; {advice}"] if is_large else []
    definition.pre_tokenizers[0] = Fields(_steps(pattern)[0], definition.path)
    return notes


def _steps(pattern: str) -> list[dict[str, Any]]:
    return [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"},
        {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
    ]


def _special_tokens(file: Fields) -> list[str]:
    """The first rows of the vocabulary, which the file may name only in part."""
    entries = file.objects("special_tokens")
    by_rank = {entry.typed("rank", int, "a token's id"): entry.text("token_str") for entry in entries}
    named = by_rank if entries else dict(enumerate(_EARLY_SPECIAL_TOKENS))
    count = file.section("config").count("default_num_special_tokens", len(named), most=limits.VOCABULARY)
    if len(named) < len(entries) or not all(0 <= rank < count for rank in named):
        raise file.invalid("special_tokens", f"tokens with different ranks below {count}")
    return [named.get(rank, f"<SPECIAL_{rank}>") for rank in range(count)]
