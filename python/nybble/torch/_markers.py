"""Tokenizes a user's text as text, and says which markers belong in a printed answer.

A *marker* is an added token that gives a text its structure, such as `<|im_end|>` or `<think>`. Other added tokens,
such as words and runs of spaces, are how the model reads ordinary text.
"""

import re
import secrets
from collections.abc import Callable
from functools import cached_property

from tokenizers import Tokenizer

from nybble._models.conversion.tokenizer import byte_level, stored
from nybble._models.conversion.tokenizer.templates import stored_templates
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

    def markers_in(self, text: str) -> list[str]:
        return [marker for marker in self._markers.values() if marker in text]

    def encode(self, text: str) -> list[int]:
        """The tokens of `text`, in which whatever looks like a marker is spelled out. Nothing is added around them."""
        return list(self._vocabulary.pipeline(self._markers).encode(text).ids)

    def encode_chat(self, prompt: str, render: Callable[[str], str]) -> list[int]:
        """The tokens of `render(prompt)`, whose only markers are those that the chat template writes itself.

        A template can trim, repeat or rewrite the prompt, so the prompt cannot be found in the result. Instead, the
        characters with which markers start or end are disguised as others, and put back once the markers are known.
        """
        disguises = self._disguises(prompt)
        chat = render(prompt.translate(disguises))
        markers = self._find_markers(chat)
        if not self.markers_in(prompt):
            # The template may act on those characters, as by escaping them. It is free to, if that makes no marker.
            plain = render(prompt) if disguises else chat
            if [index for index, _ in self._find_markers(plain)] == [index for index, _ in markers]:
                return list(self._ordinary.encode(plain).ids)

        # The whole chat is tokenized at once, since tokens depend on their neighbours. So the template's markers go by
        # aliases, which the prompt cannot know.
        secret = secrets.token_hex(16)
        aliases = {index: f"\0{secret}{index}\0" for index, _ in markers}
        pieces, done = [], 0
        for index, (start, end) in markers:
            pieces += [chat[done:start], chat[start:end].replace(self._markers[index], aliases[index])]
            done = end
        chat = "".join([*pieces, chat[done:]]).translate({disguise: real for real, disguise in disguises.items()})
        pipeline = self._vocabulary.pipeline(self._markers, {alias: index for index, alias in aliases.items()})
        return [index % len(self._vocabulary.tokens) for index in pipeline.encode(chat).ids]

    @cached_property
    def _ordinary(self) -> Tokenizer:
        return self._vocabulary.pipeline()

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

    def _disguises(self, prompt: str) -> dict[int, int]:
        """A table for `str.translate`. It covers both cases of a letter, which a template could change."""
        edges = {(text.strip() or text)[end].lower() for text in self._markers.values() for end in (0, -1)}
        inner = prompt.strip().lower()
        if any(inner in text.lower() for text in self._markers.values()):
            edges.add(inner[:1])  # The template could supply both ends of a marker.
        taken = {*prompt, *self._source, *"".join(self._markers.values())}
        free = (code for code in _PRIVATE_USE if chr(code) not in taken)
        risky = [ord(character) for character in sorted(set(prompt)) if character.lower() in edges]
        return dict(zip(risky, free, strict=False))
