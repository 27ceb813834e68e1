"""Turns texts and chats into tokens, with what a model expects before and after each."""

from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime
from functools import cached_property

from nybble._models.conversion.tokenizer.templates import stored_templates
from nybble.torch._chat import Chat, rendering
from nybble.torch._markers import PlainText
from nybble.torch._tokenizer import tokenizer_of
from nybble.torch._vocabulary import Vocabulary

_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>")
"""These separated documents in pretraining. A chat model's `eos` is often another token, which ends a turn."""
_NOW = datetime(2025, 1, 15, 12)
"""Some templates write the date, which would give another file each day."""


class Encoder(ExitStack):
    """Leaving it ends the process in which the chat template runs."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self._plain = PlainText(vocabulary)
        self.has_template = bool(stored_templates(vocabulary.metadata))
        self.start = vocabulary.before
        added = {token.content: index for index, token in vocabulary.added.items()}
        ends = [*(added.get(text) for text in _ENDS_OF_TEXT), vocabulary.roles.get("eos")]
        self.end = vocabulary.after or [index for index in ends if index is not None][:1] or self.text("\n\n")

    def text(self, text: str) -> list[int]:
        """The tokens of the text alone. What looks like a special token in it is not one."""
        return self._plain.encode(text)

    def chat(self, chat: Chat) -> list[int]:
        """The tokens of a chat, from the model's start on."""
        if not self.has_template:
            raise ValueError(f"it is a chat, and {self.vocabulary.metadata.origin} has no chat template; give it text")
        ids = self._plain.encode_chat(chat, self._render)
        return ids if ids[:1] == self.start[:1] else self.start + ids

    @cached_property
    def _render(self) -> Callable[[Chat], str]:
        return self.enter_context(rendering(tokenizer_of(self.vocabulary), _NOW))
