"""Tokenizes a user's text as text, and says which markers belong in a printed answer.

A *marker* is an added token that gives a text its structure, such as `<|im_end|>` or `<think>`. Other added tokens,
such as words and runs of spaces, are how the model reads ordinary text.
"""

import re
import secrets
from collections.abc import Callable
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from nybble._models.conversion.tokenizer import byte_level, stored
from nybble._models.conversion.tokenizer.templates import stored_templates
from nybble.torch._chat import Chat
from nybble.torch._vocabulary import Vocabulary

_BRACKETED = re.compile(r"\s*[^\w\s].*[^\W\d].*[^\w\s]\s*", re.DOTALL)
_WORD_OR_SIGN = re.compile(r"\s*([A-Z]?[a-z]+|[!-~]?)\s*")
"""Matches the words and signs that any template's source contains without meaning a token by them."""
_HTML_TAG = re.compile(
    "</?(html|body|div|span|footer|iframe|img|a|b|i|u|em|strong|sub|sup|code|blockquote|ul|li|h[1-6]"
    "|table|caption|thead|tbody|tfoot|tr|th|td)>"
)
"""Matches the tags that Gemma has as added tokens, and reads as the ordinary text of a web page."""
_THINKING = ("<think>", "</think>", "[THINK]", "[/THINK]")
_HARMONY = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
"""The tokens that divide an answer of gpt-oss into messages."""
_PRIVATE_USE = range(0x10FFFD, 0xEFFFF, -1)


def unprinted_tokens(vocabulary: Vocabulary) -> set[int]:
    """The special tokens that an answer is printed without. Those that set its reasoning apart from the rest stay."""
    special = {token.content: index for index, token in vocabulary.added.items() if token.special}
    dividers = (*_THINKING, *(_HARMONY if "<|channel|>" in special else ()))
    return {index for text, index in special.items() if text not in dividers}


class PlainText:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        templates = stored_templates(vocabulary.metadata) or ""
        self._source = templates if isinstance(templates, str) else templates.get("default", "")
        self._markers = {index: vocabulary.tokens[index] for index in vocabulary.added if self._is_marker(index)}
        self._all_markers = "\0".join(self._markers.values())
        self._edges = {(text.strip() or text)[end].lower() for text in self._markers.values() for end in (0, -1)}
        secret = secrets.token_hex(16)
        self._aliases = {index: f"\0{secret}{index}\0" for index in self._markers}

    def markers_in(self, text: str) -> list[str]:
        return [marker for marker in self._markers.values() if marker in text]

    def encode(self, text: str) -> list[int]:
        """The tokens of `text`, in which whatever looks like a marker is spelled out. Nothing is added around them."""
        return list(self._spelling.encode(text).ids)

    def encode_chat(self, chat: Chat, render: Callable[[Chat], str]) -> list[int]:
        """The tokens of `render(chat)`, whose only markers are those that the chat template writes itself.

        A template can trim, repeat or rewrite a message, so that cannot be found in the result. Instead, the
        characters with which markers start or end are disguised as others, and put back once the markers are known.
        """
        texts: list[str] = []
        _with_texts(chat, texts.append)
        said = "\n".join(texts)
        disguises = self._disguises(said, {edge for text in texts for edge in self._edges_of(text)})

        def disguised(text: str) -> str:
            edges = self._edges_of(text)
            return text.translate({real: other for real, other in disguises.items() if chr(real).lower() in edges})

        text = render(_with_texts(chat, disguised))
        markers = self._find_markers(text)
        if not self.markers_in(said):
            # The template may act on those characters, as by escaping them. It is free to, if that makes no marker.
            ids: list[int] = self._ordinary.encode(render(chat) if disguises else text).ids
            if [index for index in ids if index in self._markers] == [index for index, _ in markers]:
                return ids

        # The whole chat is tokenized at once, since tokens depend on their neighbours. So the template's markers go by
        # aliases, which the messages cannot know.
        pieces, done = [], 0
        for index, (start, end) in markers:
            pieces += [text[done:start], text[start:end].replace(self._markers[index], self._aliases[index])]
            done = end
        text = "".join([*pieces, text[done:]]).translate({other: real for real, other in disguises.items()})
        return [index % len(self._vocabulary.tokens) for index in self._aliased.encode(text).ids]

    @cached_property
    def _ordinary(self) -> Tokenizer:
        return self._vocabulary.pipeline()

    @cached_property
    def _spelling(self) -> Tokenizer:
        return self._vocabulary.pipeline(self._markers)

    @cached_property
    def _aliased(self) -> Tokenizer:
        return self._vocabulary.pipeline(self._markers, {alias: index for index, alias in self._aliases.items()})

    def _is_marker(self, index: int) -> bool:
        vocabulary, text = self._vocabulary, self._vocabulary.tokens[index]
        if vocabulary.family == byte_level.MODEL and re.fullmatch("[!-~]", text):
            return False  # Some models pad with "!", and no other token can spell that.
        if vocabulary.added[index].special or vocabulary.types[index] in stored.SPECIAL_TYPES:
            return True
        if text in self._source and not _WORD_OR_SIGN.fullmatch(text):
            return True
        return bool(_BRACKETED.fullmatch(text)) and not _HTML_TAG.fullmatch(text)

    def _find_markers(self, text: str) -> list[tuple[int, tuple[int, int]]]:
        """The id and the place of each marker in a text. The place may take in spaces beside the marker."""
        encoding = self._ordinary.encode(text)
        return [found for found in zip(encoding.ids, encoding.offsets, strict=True) if found[0] in self._markers]

    def _edges_of(self, text: str) -> set[str]:
        """The characters to disguise in a text, in lower case."""
        inner = text.strip().lower()  # If this lies within a marker, the template could supply both ends.
        return self._edges | {inner[:1]} if inner in self._all_markers.lower() else self._edges

    def _disguises(self, said: str, edges: set[str]) -> dict[int, int]:
        """A table for `str.translate`. It covers both cases of a letter, which a template could change."""
        taken = {*said, *self._source, *self._all_markers}
        free = (code for code in _PRIVATE_USE if chr(code) not in taken)
        risky = [ord(character) for character in sorted(set(said)) if character.lower() in edges]
        return dict(zip(risky, free, strict=False))


def _with_texts(value: Any, change: Callable[[str], object]) -> Any:
    """A chat with each of its texts changed. The words that a template looks for stay: keys, roles and types."""
    if isinstance(value, list):
        return [_with_texts(each, change) for each in value]
    if not isinstance(value, dict):
        return change(value) if isinstance(value, str) else value
    changed = {}
    for key, each in value.items():
        stays = key in ("role", "type") and isinstance(each, str) and each.isidentifier()
        changed[key if key.isidentifier() else change(key)] = each if stays else _with_texts(each, change)
    return changed
