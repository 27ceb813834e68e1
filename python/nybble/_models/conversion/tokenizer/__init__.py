"""Translates a folder's tokenizer and generation config to GGUF keys.

llama.cpp has its own tokenizers and a file only selects and feeds one, so each part of the tokenizer is matched with
what llama.cpp would do. A part that it would not reproduce is refused.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from gguf import Keys

from nybble._models.conversion import limits
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.generation import Generation
from nybble._models.conversion.tokenizer import byte_level, sentencepiece, special, stored, tekken, wordpiece
from nybble._models.conversion.tokenizer.definition import BY_WAY_OF_LLAMA_CPP, Definition, check_merges
from nybble._models.conversion.tokenizer.description import CLEAN_SPACES_KEY, EXTRAS_KEY, Description
from nybble._models.conversion.tokenizer.settings import FORCED_CLEAN_UP, Settings, read_options
from nybble._models.conversion.tokenizer.table import Table
from nybble._models.conversion.tokenizer.templates import NAMED_TEMPLATE_FILES, chat_template_keys

TOKENIZER_FILES = (
    "tokenizer.json",
    tekken.FILE,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    NAMED_TEMPLATE_FILES,
)


def read_tokenizer(
    folder: Path, config_folder: Path, config: Fields, vocabulary_size: int
) -> tuple[dict[str, Any], list[str]]:
    """The keys by which the model tokenizes, samples and stops, and notes on what llama.cpp will do differently."""
    definition, assumed = _read_definition(folder)
    settings = Settings(folder, config, definition, assumed)
    notes = settings.class_notes() + tekken.correct_pattern(definition, settings, config, folder)
    table = Table(folder, definition, settings, vocabulary_size)
    check_merges(definition.merges, definition.vocabulary, definition.path)
    generation = Generation(config_folder, config, vocabulary_size)

    result = Description(extras=read_options(settings.fields), notes=notes + table.notes)
    family = wordpiece if definition.is_wordpiece else byte_level if definition.is_byte_level else sentencepiece
    family.describe(definition, settings, table, result)
    result.notes += _stripping_notes(table, is_phi3=family is sentencepiece and config.get("model_type") == "phi3")
    # For BPE, whose decoding is exact, transformers ignores this setting unless it is forced.
    is_allowed = definition.is_wordpiece or settings.fields.flag(FORCED_CLEAN_UP, False)
    cleans = settings.fields.flag("clean_up_tokenization_spaces", False) and is_allowed
    result.keys |= {
        Keys.Tokenizer.LIST: table.tokens,
        Keys.Tokenizer.TOKEN_TYPE: np.array(table.types, np.int32),
        CLEAN_SPACES_KEY: cleans,
        **chat_template_keys(folder, settings.fields),
    }
    if assumed is tekken.ROLES and Keys.Tokenizer.CHAT_TEMPLATE not in result.keys:
        result.notes.append(
            f"{tekken.FILE} has no chat template; for a chat model, add chat_template.jinja to the folder"
        )
    special.describe(definition, settings, config, table, generation.ends, result)
    result.extras |= _added_token_extras(table)
    keys = result.keys | {EXTRAS_KEY: json.dumps(result.extras)} | generation.keys()
    return keys, result.notes + generation.notes()


def _read_definition(folder: Path) -> tuple[Definition, dict[str, str]]:
    """The definition, and the names of special tokens that go without saying for its kind of file."""
    if (folder / "tokenizer.json").exists():
        return Definition(Fields.read(folder / "tokenizer.json", limits.TOKENIZER_BYTES)), {}
    if (folder / tekken.FILE).exists():
        return tekken.read_definition(folder / tekken.FILE), tekken.ROLES
    raise FileNotFoundError(
        f"{folder} has no tokenizer.json or {tekken.FILE}. From vocab.txt, or vocab.json and merges.txt, transformers "
        "writes the first: AutoTokenizer.from_pretrained(folder).save_pretrained(folder). "
        f"From tokenizer.model, llama.cpp's {BY_WAY_OF_LLAMA_CPP}"
    )


def _stripping_notes(table: Table, is_phi3: bool) -> list[str]:
    """GGUF has no key for tokens that swallow the spaces beside them, and llama.cpp goes by the model's name."""
    by_name = "where general.name contains phi-3 or phi3"
    if stripping := [token.text for token in table.added.values() if token.lstrip or token.rstrip]:
        note = f"the tokenizer drops the spaces beside added tokens such as {stripping[-1]!r}, and llama.cpp"
        return [f"{note} does so only {by_name}" if is_phi3 else f"{note} keeps them"]
    return [f"{by_name}, llama.cpp drops the spaces after added tokens, which this tokenizer keeps"] if is_phi3 else []


def _added_token_extras(table: Table) -> dict[str, list[int]]:
    """The added tokens whose properties are not those that their type implies."""
    added, types = table.added, table.types
    opposite = {
        "added": [index for index in added if types[index] not in stored.ADDED_TYPES],
        "special": [index for index in added if added[index].special != (types[index] in stored.SPECIAL_TYPES)],
        **{
            name: [index for index in added if getattr(added[index], name)]
            for name in ("normalized", "lstrip", "rstrip")
        },
    }
    return {name: ids for name, ids in opposite.items() if ids}
