"""The text and type of the token in each row of the embedding."""

import re
from dataclasses import replace
from pathlib import Path

from gguf import TokenType

from nybble._models.conversion import limits
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.tokenizer import classes
from nybble._models.conversion.tokenizer.definition import Definition, check_tokens
from nybble._models.conversion.tokenizer.settings import STANDARD_NAMES, AddedToken, Settings

# llama.cpp's converter makes such a token a control token even if the tokenizer does not call it special.
_LOOKS_SPECIAL = re.compile(r"<\|(.*\|)?>|<\uff5c(.*\uff5c)?>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]", re.DOTALL)
_LOOKS_LIKE_PADDING = re.compile(r"\W+pad(ding|_token)?\W+", re.IGNORECASE)


def filler(index: int) -> str:
    """The text of a row that the tokenizer does not use."""
    return f"[PAD{index}]"


class Table:
    def __init__(self, folder: Path, definition: Definition, settings: Settings, size: int) -> None:
        self._definition = definition
        self.tokens = [filler(index) for index in range(size)]
        self.types: list[int] = [TokenType.UNUSED] * size
        self.ids: dict[str, int] = {}
        self.added: dict[int, AddedToken] = {}
        self.notes: list[str] = []
        for text, index in definition.vocabulary.items():
            self._place(text, index, TokenType.NORMAL, "vocab")

        listed = self._listed_tokens(folder, settings)
        # tokenizers ignores the ids that its files give to added tokens, and numbers the new ones in turn.
        next_id = len(definition.vocabulary)
        for text, token in _with_special_tokens(listed, settings).items():
            if (index := definition.vocabulary.get(text, next_id)) == next_id:
                next_id += 1
            if index >= size and text not in listed:
                continue  # The model has no row for it. Such tokens are classes' defaults, and often harmless.
            if index >= size and (purpose := _optional_purpose(text, settings)):
                self.notes.append(f"the {purpose} token {text!r} was left out: the embedding has no row for it")
                continue
            _check(token)
            is_control = token.special or _LOOKS_SPECIAL.fullmatch(text)
            self._place(text, index, TokenType.CONTROL if is_control else TokenType.USER_DEFINED, token.origin)
            self.added[index] = token
        for index, text in enumerate(self.tokens):
            if self.ids.get(text, index) != index:
                raise definition.refuse(f"token {text!r} has two ids, {self.ids[text]} and {index}")

    def respell(self, index: int, text: str) -> None:
        if self.ids.setdefault(text, index) != index:
            raise self._definition.refuse(f"added_tokens {self.tokens[index]!r} and {text!r} match the same text")
        self.tokens[index] = text

    def _place(self, text: str, index: object, kind: TokenType, origin: str) -> None:
        if type(index) is not int or index < 0:
            raise self._definition.refuse(f"token {text!r} has id {index!r}; expected an integer from 0 up")
        if index >= len(self.tokens):
            raise self._definition.refuse(
                f"token {text!r} has id {index!r}, but config.json's vocab_size is {len(self.tokens)} (from {origin})"
            )
        if self.types[index] != TokenType.UNUSED and self.tokens[index] != text:
            raise self._definition.refuse(
                f"tokens {self.tokens[index]!r} and {text!r} share id {index} (from {origin})"
            )
        self.tokens[index], self.types[index], self.ids[text] = text, kind, index

    def _listed_tokens(self, folder: Path, settings: Settings) -> dict[str, AddedToken]:
        """The added tokens of all the files, by text, in the order in which transformers adds them."""
        entries = self._definition.file.objects("added_tokens")
        own = [(entry.typed("id", int, "a token's id"), AddedToken.read(entry)) for entry in entries]
        rebuilds = settings.tokenizer_class.rebuilds
        if settings.listed is None:
            by_id = _older_added_tokens(folder, settings) | dict(own)
        else:
            by_id = dict(own) | settings.listed if rebuilds else settings.listed
            if len(by_id) > len(settings.listed):
                self.notes.append(settings.contradiction("loses the tokens that added_tokens_decoder does not list"))
        tokens = {} if rebuilds else {token.text: token for _, token in own}
        named = {token.text for token in settings.named.values()}
        for _, token in sorted(by_id.items()):
            tokens[token.text] = replace(token, special=token.special or token.text in named)
        tokens.pop("", None)
        return tokens


def _older_added_tokens(folder: Path, settings: Settings) -> dict[int, AddedToken]:
    file = Fields.read(folder / "added_tokens.json", limits.TOKENIZER_BYTES, optional=True)
    special = {token.text for token in (*settings.named.values(), *settings.unnamed)}
    tokens = (AddedToken(text, text in special, text not in special, origin=file.origin) for text in file.values)
    return {file.typed(token.text, int, "a token's id"): token for token in tokens}


def _with_special_tokens(listed: dict[str, AddedToken], settings: Settings) -> dict[str, AddedToken]:
    """Adds the tokens that the settings only name."""
    tokens = dict(listed)
    for token in (*(replace(token, special=True) for token in settings.named.values()), *settings.unnamed):
        if settings.tokenizer_class is classes.QWEN2:  # It adds them all again, without their options.
            tokens[token.text] = AddedToken(token.text, special=True, normalized=False, origin=token.origin)
        else:
            tokens.setdefault(token.text, token)
    return tokens


def _optional_purpose(text: str, settings: Settings) -> str | None:
    """What a token is for, if no text needs it. Such a token is often added without resizing the embedding.

    That is so for padding, and for the like of `image_token`, which Gemma 3's models without vision share.
    """
    roles = [name for name, token in settings.named.items() if token.text == text]
    if roles == ["pad_token"] or (not roles and _LOOKS_LIKE_PADDING.fullmatch(text)):
        return "padding"
    return roles[0].removesuffix("_token") if roles and set(roles).isdisjoint(STANDARD_NAMES) else None


def _check(token: AddedToken) -> None:
    check_tokens([token.text], token.origin)
    if token.single_word:
        raise ValueError(
            f"{token.origin}: single_word is True; expected false, "
            f"since llama.cpp finds the token {token.text!r} inside a word too"
        )
