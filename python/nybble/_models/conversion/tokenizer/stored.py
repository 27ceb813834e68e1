"""Reads the tokens of a GGUF file and their roles, with llama.cpp's defaults."""

from typing import Any

import numpy as np
from gguf import Keys, TokenType
from numpy.typing import NDArray

from nybble._models.conversion import limits
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.tokenizer import sentencepiece, wordpiece
from nybble._models.conversion.tokenizer.definition import check_tokens
from nybble._models.conversion.tokenizer.description import EXTRAS_KEY
from nybble._models.conversion.tokenizer.table import filler

ROLE_KEYS = {
    "bos": Keys.Tokenizer.BOS_ID,
    "eos": Keys.Tokenizer.EOS_ID,
    "unk": Keys.Tokenizer.UNK_ID,
    "sep": Keys.Tokenizer.SEP_ID,
    "pad": Keys.Tokenizer.PAD_ID,
    "mask": Keys.Tokenizer.MASK_ID,
}
SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
ADDED_TYPES = (*SPECIAL_TYPES, TokenType.USER_DEFINED)

_DEFAULT_ROLES = {
    sentencepiece.MODEL: {"unk": 0, "bos": 1, "eos": 2},
    wordpiece.MODEL: {"pad": 0, "unk": 100, "bos": 101, "sep": 102, "mask": 103},
}


def token_texts(metadata: Fields) -> list[str]:
    """The text of each token, or an empty list for a file without a tokenizer."""
    tokens = metadata.strings(Keys.Tokenizer.LIST) if Keys.Tokenizer.LIST in metadata else []
    check_tokens(tokens, metadata.origin)
    return tokens


def rows_left_by_cutting(one: Fields, other: Fields) -> int | None:
    """How many tokens two files share if one has lost its last, which are all spare or added. Otherwise None.

    llama.cpp's converter cuts those off Gemma 3's embedding, and off no other.
    """
    lists = [each.get(Keys.Tokenizer.LIST) for each in (one, other)]  # They need not be valid UTF-8.
    if str(one.get(Keys.General.ARCHITECTURE)) != "gemma3" or not all(isinstance(each, list) for each in lists):
        return None
    shared, size = sorted(map(len, lists))
    longer = one if len(lists[0]) == size else other
    return shared if 0 < shared < size and TokenType.NORMAL not in token_types(longer, size)[shared:] else None


def same_vocabulary(one: Fields, other: Fields, rows: int | None = None) -> bool:
    """Whether two files have the same tokens, but for spare rows, spaces and tabs, in which converters differ.

    With `rows`, only so many tokens count.
    """
    lists = [each.get(Keys.Tokenizer.LIST) for each in (one, other)]
    if all(isinstance(tokens, list) for tokens in lists) and lists[0] == lists[1]:  # They need not be valid UTF-8.
        return True
    first, second = token_texts(one)[:rows], token_texts(other)[:rows]
    return len(first) == len(second) and all(
        filler(index) in texts
        or len({text.replace(sentencepiece.SPACE, " ").replace("<0x09>", "\t") for text in texts}) == 1
        for index, texts in enumerate(zip(first, second, strict=True))
    )


def token_types(metadata: Fields, size: int) -> list[int]:
    if Keys.Tokenizer.TOKEN_TYPE not in metadata:
        return [TokenType.NORMAL] * size
    return list(per_token(metadata, Keys.Tokenizer.TOKEN_TYPE, size).tolist())


def per_token(metadata: Fields, key: str, size: int) -> NDArray[Any]:
    expected = f"a number for each of the {size} tokens"
    return metadata.typed(key, np.ndarray, expected, valid=lambda values: values.shape == (size,))


def token_id(metadata: Fields, key: str, size: int) -> int | None:
    """Reads a token's id. As in llama.cpp, one that is out of range counts as absent."""
    index = metadata.typed(key, int, "a token's id", size)
    return index if 0 <= index < size else None


def role_ids(metadata: Fields, size: int) -> dict[str, int]:
    """The ids of the tokens of `ROLE_KEYS`, where the file has them."""
    kind = metadata.text(Keys.Tokenizer.MODEL) if Keys.Tokenizer.MODEL in metadata else ""
    defaults = _DEFAULT_ROLES.get(kind, {})
    ids = {role: index for role, key in ROLE_KEYS.items() if (index := token_id(metadata, key, size)) is not None}
    return {role: index for role, index in defaults.items() if index < size} | ids


def extras_of(metadata: Fields) -> Fields:
    return metadata.embedded(EXTRAS_KEY, limits.TOKENIZER_BYTES)


def id_list(extras: Fields, key: str, size: int) -> list[int]:
    ids = extras.list_of(key, int, expected := f"a list of ids of the {size} tokens", [])
    if not all(0 <= index < size for index in ids):
        raise extras.invalid(key, expected)
    return ids
