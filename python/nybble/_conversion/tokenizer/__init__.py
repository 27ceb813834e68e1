"""A folder's tokenizer as GGUF keys.

llama.cpp has its own tokenizers and a file only selects and feeds one, so each part of tokenizer.json is matched with
what llama.cpp would do. A part that it would not reproduce is refused.
"""

from pathlib import Path
from typing import Any

import numpy as np
from gguf import Keys, TokenType

from nybble._conversion import limits
from nybble._conversion.fields import Fields
from nybble._conversion.tokenizer import byte_level, sentencepiece, special
from nybble._conversion.tokenizer.definition import Definition, check_merges, check_tokens

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)


def read_tokenizer(folder: Path, config: Fields, vocabulary_size: int) -> tuple[dict[str, Any], list[str]]:
    """The `tokenizer.*` keys, and notes on the texts that llama.cpp will still tokenize differently."""
    path = folder / "tokenizer.json"
    if not path.exists():
        raise FileNotFoundError(
            f"{folder} has no tokenizer.json; transformers writes one with "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
        )
    settings = Fields.read(folder / "tokenizer_config.json", limits.TOKENIZER_BYTES, optional=True)
    definition = Definition.read(path, settings)
    family = sentencepiece if definition.model.flag("byte_fallback", False) else byte_level
    check_tokens(definition.vocabulary, path)
    check_tokens([token.text for token in definition.added], path)
    tokens, types = _token_table(definition, vocabulary_size)
    check_merges(definition.merges, definition.vocabulary, path)
    metadata = special.special_token_keys(folder, definition, settings, config, tokens, types)
    family_keys, notes = family.describe(definition, tokens, types)
    metadata |= {Keys.Tokenizer.LIST: tokens, Keys.Tokenizer.TOKEN_TYPE: np.array(types, np.int32)}
    return family_keys | metadata | special.chat_template_keys(folder, settings), notes


def _token_table(definition: Definition, size: int) -> tuple[list[str], list[TokenType]]:
    """The text and type for each row of the embedding. Rows that the tokenizer does not use get a filler."""
    tokens = [""] * size
    types = [TokenType.UNUSED] * size
    entries = [(text, index, TokenType.NORMAL) for text, index in definition.vocabulary.items()]
    entries += [
        (token.text, token.id, TokenType.CONTROL if token.special else TokenType.USER_DEFINED)
        for token in definition.added
    ]
    for text, index, kind in entries:
        if type(index) is not int or not 0 <= index < size:
            raise definition.refuse(f"token {text!r} has id {index!r}, but config.json's vocab_size is {size}")
        if types[index] != TokenType.UNUSED and tokens[index] != text:
            raise definition.refuse(f"tokens {tokens[index]!r} and {text!r} share id {index}")
        tokens[index], types[index] = text, kind
    first_ids: dict[str, int] = {}
    for index, text in enumerate(tokens):
        if types[index] == TokenType.UNUSED:
            text = tokens[index] = f"[PAD{index}]"
        if first_ids.setdefault(text, index) != index:
            raise definition.refuse(f"token {text!r} has two ids, {first_ids[text]} and {index}")
    return tokens, types
